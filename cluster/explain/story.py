"""What happened to one pod, read from its trace and put into sentences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from cluster.coordination.queues import RecordedDecision
from cluster.explain.ranking import why_unscored
from cluster.explain.section import counted, duration, some
from cluster.observe.evictions import Eviction
from cluster.traces.losses import eviction_in
from cluster.traces.replies import Span
from cluster.traces.stages import parked_where_refused
from cluster.traces.times import when
from workers.engine import RankedNode
from workers.framework.messages import without_counts

_WORTH_TELLING = 1.0  # seconds of waiting
_WAITS = {"bind volumes": "its volumes", "pre-bind": "a PreBind plugin", "activeQ": "its turn"}
_FAILURES = {
    "attempt": "Berth could not decide",
    "bind": "Its bind failed",
    "extenders": "An extender failed",
    "preempt": "Its preemption failed",
}


class Step(Struct, frozen=True):
    at: float
    text: str


class Story(Struct, kw_only=True):
    namespace: str
    name: str
    uid: str
    workload: str
    trace_id: str
    trace_url: str | None = None
    began: float
    outcome: Literal["waiting", "bound", "deleted", "evicted", "unknown"]
    """The last that is known. A pod that ran to its end, or that a user deleted, stays bound."""
    node: str
    steps: list[Step]
    decision: RecordedDecision | None
    eviction: Eviction | None
    sampled: bool
    """If not, the story has only its evictions."""


class _Told(NamedTuple):
    at: float
    text: str
    gist: str = ""  # steps in a row that share it are told once


def story_of(trace_id: str, spans: Sequence[Span]) -> Story | None:
    """None if no span names a pod."""
    spans = sorted(parked_where_refused(spans), key=lambda span: (span.start, span.end))
    named = [span for span in spans if "k8s.pod.uid" in span.attributes]
    if not named:
        return None
    tags = {tag: value for span in named for tag, value in span.attributes.items()}
    root = next((span for span in named if span.name == "schedule"), None)
    placed = [span for span in named if span.attributes.get("berth.result") == "placed"]
    eviction = eviction_in(named)
    sampled = any(span.name not in ("evicted", "preempt") for span in named)
    node = root.attributes.get("k8s.node.name", "") if root else ""
    # An earlier placement ended without a bind, and the last one's span may have been lost.
    decision = _decision(placed[-1]) if placed else None
    story = Story(
        namespace=tags.get("k8s.namespace.name", ""),
        name=tags.get("k8s.pod.name", ""),
        uid=tags["k8s.pod.uid"],
        workload=tags.get("berth.workload", ""),
        trace_id=trace_id,
        began=named[0].start,
        outcome="waiting" if sampled and not placed else "unknown",
        node=eviction.node if eviction else node,
        steps=[],
        decision=decision if decision and (root is None or decision.node == node) else None,
        eviction=eviction,
        sampled=sampled,
    )
    told = [*_verdicts(spans), *_incidents(spans)]
    if root:
        story.outcome, waited = "bound" if node else "deleted", _lasted(root.end - story.began)
        end = f"It was bound to {node}" if node else "It was deleted while it was pending"
        told.append(_Told(root.end, f"{end}, after waiting {waited}."))
    if eviction:
        story.outcome = "evicted"
        told.append(_Told(eviction.at, f"{_evicted(eviction)} {eviction.why()}"))
    story.steps = list(_without_repeats(sorted(told, key=lambda each: each.at)))
    return story


def _verdicts(spans: Sequence[Span]) -> Iterator[_Told]:
    epoch, held_for = "", None
    for span in spans:
        tags, reasons = span.attributes, span.attributes.get("berth.reasons", "").rstrip(".")
        if span.name == "held back" and reasons != held_for:  # each leader marks a gate anew
            held_for = reasons
            yield _Told(span.start, f"{tags.get('berth.plugins')} held it back: {reasons}.")
        if span.name != "attempt":
            continue
        if held_for is not None:
            yield _Told(span.start, "It was no longer held back.")
        if epoch not in ("", tags.get("berth.epoch")):
            leader = tags.get("service.instance.id", "another replica")
            yield _Told(span.start, f"The leader had changed, to {leader}.")
        epoch, held_for = tags.get("berth.epoch", ""), None
        if tags.get("berth.result") == "unschedulable":
            yield _Told(span.start, f"It was refused: {reasons}.", without_counts(reasons))
        elif tags.get("berth.result") == "placed":
            yield _Told(span.start, _chosen(_decision(span)))


def _incidents(spans: Sequence[Span]) -> Iterator[_Told]:
    victims_told: set[str] = set()
    for span in spans:
        tags = span.attributes
        victims = [name for name in tags.get("berth.victims", "").split(", ") if name]
        if not victims_told.issuperset(victims):  # a successor lists them again
            victims_told.update(victims)
            yield _Told(span.start, f"It evicted {some(victims, _number(tags, 'berth.pods'))}.")
        if span.name in _WAITS and span.seconds >= _WORTH_TELLING:
            yield _Told(span.start, f"It waited {duration(span.seconds)} for {_WAITS[span.name]}.")
        if error := tags.get("berth.error"):
            failure = _FAILURES.get(span.name, "It gave up its node")
            yield _Told(span.end, f"{failure}: {error.rstrip('.')}.", error)


def _without_repeats(told: Iterable[_Told]) -> Iterator[Step]:
    for _, alike in groupby(told, key=lambda each: each.gist or object()):
        first, *more = alike
        times = (
            f" This happened {len(more) + 1:,} times, the last at {when(more[-1].at)}."
            if more
            else ""
        )
        yield Step(first.at, (more[-1] if more else first).text + times)


def _chosen(decision: RecordedDecision) -> str:
    if not decision.ranking:
        return f"Berth gave it {decision.node}. {why_unscored(decision)}"
    if decision.feasible == 1:
        return f"Berth chose {decision.node}, the only node that could take it."
    others = counted(decision.feasible, "node")
    return f"Berth chose {decision.node}, the best of {others} that could take it."


def _evicted(eviction: Eviction) -> str:
    ran = eviction.ran_seconds
    since = (
        "before a kubelet had started it" if ran is None else f"after running for {_lasted(ran)}"
    )
    return f"It was evicted from {eviction.node}, {since}."


def _lasted(seconds: float) -> str:
    return duration(seconds) if seconds >= 1 else "less than a second"


def _decision(attempt: Span) -> RecordedDecision:
    tags = attempt.attributes
    try:
        best = msgspec.json.decode(tags.get("berth.ranking", ""), type=tuple[RankedNode, ...])
        weights = msgspec.json.decode(tags.get("berth.weights", ""), type=dict[str, int])
    except msgspec.DecodeError:  # release 0.2 wrote none, and a collector may cut long tags
        best, weights = (), {}
    return RecordedDecision(
        tags.get("k8s.node.name", ""),
        attempt.end,
        _number(tags, "berth.epoch"),
        _number(tags, "berth.attempt"),
        _number(tags, "berth.feasible_nodes"),
        best,
        weights=weights,
        unscored="" if best else tags.get("berth.unscored", "lost"),
    )


def _number(tags: Mapping[str, str], tag: str) -> int:
    text = tags.get(tag, "")
    return int(text) if text.isdecimal() else 0
