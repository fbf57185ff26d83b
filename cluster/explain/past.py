"""Finds in Jaeger the stories of a pod's name or of a workload, and lays them out."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from cluster.explain.ranking import ranking
from cluster.explain.section import Section, counted
from cluster.explain.story import Story, story_of
from cluster.explain.target import POD, Target
from cluster.observe.pod_trace import trace_id
from cluster.traces.jaeger import UNLIMITED, Jaeger, JaegerError, Traces
from cluster.traces.times import when

LOOK_BACK = 7 * 86_400
_NAMESAKES_READ, _NAMESAKES_SHOWN = 20, 5
_PODS_READ, _PODS_SHOWN = 100, 20
_FIRST_STEPS, _LAST_STEPS = 10, 30


class Past(Struct, kw_only=True):
    namespace: str
    name: str
    workload: str | None = None
    since: float
    stories: list[Story] = []
    """The latest first."""
    uid: str = ""
    """Of the pod that has the name now, if one is known to."""
    cut_short: bool = False
    error: str | None = None
    unchecked_url: str | None = None
    """After an error, where the pod's trace is if it has one."""

    @property
    def current(self) -> Story | None:
        return next((story for story in self.stories if story.uid == self.uid), None)


class Archive:
    """Raises JaegerError for an address that is none. A search that fails is part of its answer."""

    def __init__(
        self, url: str, query_url: str, service: str, patience: float, most_bytes: int = UNLIMITED
    ) -> None:
        self._links = Jaeger(url or query_url).url
        self._jaeger = Jaeger(query_url or url, service, patience, most_bytes)

    def look_up(self, readings: Sequence[Target], since: float, uid: str = "") -> Past:
        """For the first of the readings that Jaeger knows."""
        missed = None
        for target in readings:
            past = Past(namespace=target.namespace, name=target.name, since=since, uid=uid)
            if target.kind != POD:
                past.workload = f"{target.kind.name}/{target.name}"
            try:
                traces = (_of_workload if past.workload else _of_pod)(self._jaeger, past)
            except JaegerError as error:
                past.error = str(error)
                past.unchecked_url = f"{self._links}/trace/{trace_id(uid)}" if uid else None
                return past
            for story in filter(None, (story_of(*each) for each in traces.items())):
                story.trace_url = f"{self._links}/trace/{story.trace_id}"
                past.stories.append(story)
            if past.stories:
                past.stories.sort(key=lambda story: (story.uid == uid, story.began), reverse=True)
                return past
            if target.kind.is_built_in:  # any other may be only a namespace's name
                missed = past
        return missed or past


def _of_pod(jaeger: Jaeger, past: Past) -> Traces:
    tags = {"k8s.namespace.name": past.namespace, "k8s.pod.name": past.name}
    traces = jaeger.search("", past.since, _NAMESAKES_READ, tags=tags)
    past.cut_short = len(traces) >= _NAMESAKES_READ
    if past.uid and (own := trace_id(past.uid)) not in traces:  # it may be older than the search
        traces[own] = jaeger.trace(own)
    return traces


def _of_workload(jaeger: Jaeger, past: Past) -> Traces:
    """Its evictions are asked for by themselves, or later pods would crowd them out."""
    traces: Traces = {}
    for tag in ("berth.workload", "berth.controller"):
        tags = {"k8s.namespace.name": past.namespace, tag: past.workload or ""}
        if traces := jaeger.search("", past.since, _PODS_READ, tags=tags):
            if len(traces) >= _PODS_READ:
                past.cut_short = True
                traces |= jaeger.search("evicted", past.since, _PODS_READ, tags=tags)
            break
    return traces


def sections(past: Past, *, with_ranking: bool = True) -> Iterator[Section]:
    """Without `with_ranking`, the caller shows that of the pod that exists now."""
    if past.error:
        link = (
            ["If it has a trace, that is here:", past.unchecked_url] if past.unchecked_url else []
        )
        yield Section("Its story", [f"Jaeger could not be asked: {past.error}.", *link])
    elif past.workload:
        yield from _workload(past)
    else:
        yield from _pods(past, with_ranking=with_ranking)


def _nothing(past: Past) -> str:
    what = "any of its pods" if past.workload else "it"
    return (
        f"Jaeger has no trace of {what} since {when(past.since)}. A pod has none before its first "
        "attempt, if it was not sampled, or once Jaeger has dropped it."
    )


def _pods(past: Past, *, with_ranking: bool) -> Iterator[Section]:
    stories, current = past.stories, past.current
    if not stories or (past.uid and not current):
        yield Section("Its story", [_nothing(past)])
    if len(stories) > 1:
        many = f"{'At least ' if past.cut_short else ''}{len(stories)} pods have had this name."
        cut = f" The latest {_NAMESAKES_SHOWN} follow." if len(stories) > _NAMESAKES_SHOWN else ""
        yield Section(lines=[many + cut])
    for story in stories[:_NAMESAKES_SHOWN]:
        is_earlier = story is not current and (past.uid or story is not stories[0])
        title = "An earlier pod of this name" if is_earlier else "Its story"
        lines = [f"UID {story.uid}" + (f", of {story.workload}." if story.workload else ".")]
        if not story.sampled:
            lines.append("Its wait is not in Jaeger: it was not sampled, or has been dropped.")
        lines += [story.trace_url] if story.trace_url else []
        yield Section(title, lines, ("when", "what happened"), _steps(story))
        if story.decision and story.decision.ranking and (with_ranking or story is not current):
            yield ranking(story.decision, "Why the earlier pod got its node" if is_earlier else "")


def _steps(story: Story) -> list[tuple[str, str]]:
    rows = [(when(step.at), step.text) for step in story.steps]
    if (left_out := len(rows) - _FIRST_STEPS - _LAST_STEPS) > 1:
        rows[_FIRST_STEPS:-_LAST_STEPS] = [("", f"{left_out:,} more steps are in the trace.")]
    return rows


def _workload(past: Past) -> Iterator[Section]:
    if not (stories := past.stories):
        yield Section("Its pods in Jaeger", [_nothing(past)])
        return
    outcomes = ", ".join(f"{n:,} {what}" for what, n in Counter(s.outcome for s in stories).items())
    which = f"{'The latest ' if past.cut_short else ''}{counted(len(stories), 'pod')}"
    lines = [f"{which} since {when(past.since)}: {outcomes}. Name one for its whole story."]
    rows = [
        (when(story.began), story.name, story.steps[-1].text if story.steps else "")
        for story in stories
        if not story.eviction
    ]
    yield Section(
        "Its pods in Jaeger", lines + _cut(rows), ("began", "pod", "last"), rows[:_PODS_SHOWN]
    )
    evicted = sorted((s.eviction for s in stories if s.eviction), key=lambda e: e.at, reverse=True)
    if rows := [(when(e.at), e.name, f"From {e.node}. {e.why()}") for e in evicted]:
        yield Section("Its evictions", _cut(rows), ("when", "pod", "why"), rows[:_PODS_SHOWN])


def _cut(rows: Sequence[object]) -> list[str]:
    return [f"The latest {_PODS_SHOWN} of {len(rows):,} follow."] if len(rows) > _PODS_SHOWN else []
