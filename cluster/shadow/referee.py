"""Holds each bind against Berth's decision. It differs only if no order of events excuses it."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import combinations

from msgspec.structs import replace

from cluster.shadow import devices
from cluster.shadow.findings import Difference, Findings, SamplingCost, Unsupported, WouldPlace
from cluster.shadow.timeline import WINDOW, Event, Timeline
from cluster.shadow.twins import Twins
from workers.engine import Engine, Failed, Placed, PluginError, SchedulerConfig
from workers.engine.comparison import Comparison, ScoredNode
from workers.model import Node, PersistentVolumeClaim, Pod, Record
from workers.model.claims import ResourceClaim
from workers.model.kinds import DEVICE_KINDS

OUT_OF_ORDER = "other changes landed too close to it"
UNKNOWN_NODE = "its node was not known yet"
UNKNOWN_CLAIM = "its ResourceClaim was not known yet"
UNSUPPORTED = "Berth cannot try the pod"
HELD_UP = "its devices were allocated long before its bind"
_MOST_IN_DOUBT = 3  # pods on the chosen node; every subset of them is tried
_THEIR_BACKOFF = 10.0
_WEIGHED = ("uid", "labels", "spec", "held", "held_by_version", "terminating")


class Referee:
    def __init__(self, config: SchedulerConfig, timeline: Timeline) -> None:
        self.engine = Engine(config)
        self.findings = Findings()
        self._profiles = config.profiles
        self._timeline = timeline
        self._unsupported: dict[str, str] = {}
        self._changed_at: dict[str, float] = {}  # by node
        self._awaiting_volumes: dict[str, str] = {}  # the node of each claim that is being made
        self._allocations = devices.Allocations(self.engine)
        self._twins = Twins(self.engine.state.table)

    def take(self, event: Event, *, judged: bool = True) -> None:
        if judged and event.pending_since:
            self._judge(event)
        engine, version = self.engine, self.engine.state.table.changes.clock
        objects_version = engine.state.cluster.version
        if event.new is None:
            engine.delete(event.kind, event.key)
        else:
            engine.apply(self._as_ours(event.new))
        self._allocations.note(event)
        self._twins.note(event)
        changed = version != engine.state.table.changes.clock and not _only_reports(event)
        if (changed and not event.pending_since) or event.kind == ResourceClaim.kind:
            self._changed_at[event.node] = event.at
        if event.kind == PersistentVolumeClaim.kind:
            self._awaiting_volumes.pop(event.key, None)
            claim = event.new
            if isinstance(claim, PersistentVolumeClaim) and claim.selected_node and not claim.bound:
                self._awaiting_volumes[event.key] = claim.selected_node
        matters = changed or objects_version != engine.state.cluster.version
        self._timeline.applied(event, matters=matters)

    def _as_ours(self, record: Record) -> Record:
        """A pod is judged by the profile of its scheduler's name, or else by the first."""
        if isinstance(record, Pod) and record.scheduler_name not in self._profiles:
            return replace(record, scheduler_name=next(iter(self._profiles)))
        return record

    def _judge(self, bind: Event) -> None:
        findings, pod = self.findings, self.engine.get(Pod.kind, bind.key)
        assert isinstance(pod, Pod)
        findings.observed += 1
        verdict: Difference | str | None = UNKNOWN_NODE
        try:
            if problem := devices.unreadable(pod, self._timeline):
                self._unsupported[pod.key], verdict = problem, UNSUPPORTED
            elif not all(self.engine.get(ResourceClaim.kind, key) for key in devices.claims(pod)):
                verdict = UNKNOWN_CLAIM
            elif self.engine.get(Node.kind, bind.node):
                with self._allocations.taken_back(pod):
                    verdict = self._verdict(pod, bind)
        except PluginError as error:
            self._unsupported[pod.key], verdict = str(error), UNSUPPORTED
        if verdict is None:
            findings.agreed += 1
        elif isinstance(verdict, str):
            findings.not_judged[verdict] = findings.not_judged.get(verdict, 0) + 1
        else:
            findings.differed.append(verdict)

    def _verdict(self, pod: Pod, bind: Event) -> Difference | str | None:
        """None for agreement, and a text for why the bind cannot be judged."""
        node = bind.node
        seen = Comparison(self.engine.state, pod, node)
        best = seen.best()
        if not seen.rule and best:
            theirs = seen.of(node)
            if theirs.total == best.total or pod.nominated_node == node:
                return None

        if any(event.at < bind.at - WINDOW for event in self._allocations.made_for(pod)):
            return HELD_UP
        doubts = [
            event
            for event in self._timeline.in_doubt(bind)
            if event.kind not in DEVICE_KINDS or self._allocations.had_a_say(event, pod, bind)
        ]
        if pod.spec.volumes and doubts:
            return OUT_OF_ORDER
        touched = {event.node for event in doubts}.union(
            self._awaiting_volumes.values(), self._allocations.nodes(but_for=pod)
        )
        if any(_reaches_every_node(event, pod, seen) for event in doubts):
            if twin := self._twins.better_than(node, pod, seen, doubts, touched):
                return _difference(pod, node, twin, seen, self.engine.state.table.count)
            return OUT_OF_ORDER
        # Which of two like pods came first to a node makes no difference to either's verdict.
        here = [event for event in doubts if event.node == node and not _is_like(event, pod)]
        sure_rival = seen.best(without=touched | {node})
        if not (seen.rule or _beats(sure_rival, seen.of(node))):
            return OUT_OF_ORDER
        difference = _difference(pod, node, best, seen, self.engine.state.table.count)
        if len(here) > _MOST_IN_DOUBT or not all(event.pending_since for event in here):
            return OUT_OF_ORDER
        for count in range(1, len(here) + 1):
            for swapped in combinations(here, count):
                with self._the_other_way_round(swapped):
                    other = Comparison(self.engine.state, pod, node)
                    rival = other.best(without=touched | {node})
                    if not (other.rule or _beats(rival, other.of(node))):
                        return OUT_OF_ORDER
        return difference

    @contextlib.contextmanager
    def _the_other_way_round(self, binds: Sequence[Event]) -> Iterator[None]:
        """Those that have landed are taken back, and those that have not are made."""
        before = [self.engine.get(Pod.kind, bind.key) for bind in binds]
        for bind, known in zip(binds, before, strict=True):
            landed = isinstance(known, Pod) and known.node_name
            if other := bind.old if landed else bind.new:
                self.engine.apply(self._as_ours(other))
        try:
            yield
        finally:
            for bind, known in zip(binds, before, strict=True):
                self.engine.apply(known) if known else self.engine.delete(Pod.kind, bind.key)

    def finish(self, now: float) -> Findings:
        findings = self.findings
        findings.nodes = self.engine.state.table.count
        self._look_at_pending_pods(now)
        findings.unsupported = [Unsupported(*item) for item in sorted(self._unsupported.items())]
        if points := [each.points for each in findings.differed if each.sampling]:
            findings.sampling = SamplingCost(len(points), sum(points) / len(points), max(points))
        return findings

    def _look_at_pending_pods(self, now: float) -> None:
        """They are placed one after another, so that no room is counted twice."""
        refused = [
            pod
            for pod in self.engine.state.pods.pending.values()
            if pod.scheduled_condition and not (pod.terminating or pod.gated)
        ]
        for pod in refused:
            if problem := devices.unreadable(pod, self._timeline):
                self._unsupported[pod.key] = problem
        refused.sort(key=lambda pod: (-pod.priority, pod.created, pod.key))
        for decision in self.engine.place(self.engine.plan(refused)):
            pod = decision.pod
            if isinstance(decision, Failed):
                self._unsupported[pod.key] = decision.message
            elif isinstance(decision, Placed) and pod.scheduled_condition:
                # The other scheduler may be about to use room that has only just come free.
                fresh = now - self._changed_at.get(decision.node, float("-inf")) < _THEIR_BACKOFF
                if not (fresh or decision.waits or pod.nominated_node):
                    message = pod.scheduled_condition.message
                    self.findings.would_place.append(WouldPlace(pod.key, decision.node, message))


def _only_reports(event: Event) -> bool:
    """A kubelet's news of a bound pod, such as that it runs, changes no node's verdict."""
    old, new = event.old, event.new
    return (
        isinstance(old, Pod)
        and isinstance(new, Pod)
        and bool(old.node_name)
        and all(getattr(old, field) == getattr(new, field) for field in _WEIGHED)
    )


def _reaches_every_node(event: Event, pod: Pod, seen: Comparison) -> bool:
    other = event.new or event.old
    if event.kind in DEVICE_KINDS:
        return not event.node or event.key in devices.claims(pod)
    if isinstance(other, Pod):
        related = other.namespace == pod.namespace or bool(pod.spec.affinity_terms)
        return bool(other.spec.affinity_terms) or (seen.reads_other_nodes and related)
    if isinstance(other, Node):
        return seen.reads_other_nodes
    return other is not None and other.namespace in ("", pod.namespace) and seen.reads_other_nodes


def _is_like(event: Event, pod: Pod) -> bool:
    other = event.new
    return bool(event.pending_since) and isinstance(other, Pod) and other.spec == pod.spec


def _beats(rival: ScoredNode | None, theirs: ScoredNode) -> bool:
    return rival is not None and rival.total > theirs.total


def _difference(
    pod: Pod, node: str, best: ScoredNode | None, seen: Comparison, nodes: int
) -> Difference:
    if seen.rule or best is None:
        return Difference(pod=pod.key, theirs=node, ours=best and best.node, rule=seen.rule)
    theirs = seen.of(node)
    return Difference(
        pod=pod.key,
        theirs=node,
        ours=best.node,
        their_scores=theirs.scores,
        our_scores=best.scores,
        points=round((best.total - theirs.total) / seen.total_weight, 2),
        sampling=seen.no_better_than(theirs.total) >= sample_size(nodes),
    )


def sample_size(nodes: int) -> int:
    """How many feasible nodes kube-scheduler scores by default."""
    return max(100, nodes * max(5, 50 - nodes // 125) // 100)
