"""Queues' limits: no bind passes one, and no pod waits on a queue that has room."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cluster.lab.audit import on_node, resources
from cluster.lab.audit.history import NEVER, History
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.stays import Decision, Placements, Stay
from cluster.lab.audit.tree import Path, Tree

_Use = defaultdict[str, Counter[str]]  # by queue, with its descendants'


def _use(pods: Iterable[tuple[Pod, Path | None]]) -> _Use:
    used: _Use = defaultdict(Counter)
    for pod, path in pods:
        for queue in path or ():
            used[queue.name].update(pod.requests)
    return used


def _excess(tree: Tree, path: Path, asked: Iterable[str], used: _Use) -> Iterator[str]:
    """`used` includes the pod. What its siblings are guaranteed counts as used too."""
    for name in asked:
        for queue in path:
            if name in queue.capability:
                steady = (c for c in tree.children.get(queue.name, ()) if tree.path(c.name))
                idle = (c.guarantee.get(name, 0) - used[c.name][name] for c in steady)
                taken = used[queue.name][name] + sum(max(0, each) for each in idle)
                if taken > (most := queue.capability[name]):
                    yield f"Queue {queue.name} has given out {resources.excess(name, taken, most)}"
            if used[queue.name][name] <= queue.guarantee.get(name, 0):
                break  # so much was kept free for it, whatever its ancestors say


class QueueBinds:
    def __init__(self, history: History, placements: Placements) -> None:
        self.judged = 0
        self._history, self._placements = history, placements

    def check_binds(self) -> Iterator[Violation]:
        """Running sums find the suspects, which are then judged by what cannot have changed."""
        history = self._history
        if not history.queues.versions:
            return
        bind_of = {id(decision.stay): decision for decision in self._placements.decisions}
        bound = (stay for stay in self._placements.stays if stay.start != NEVER)
        present: list[tuple[int, int, Stay, Path]] = []  # a heap, by end
        used: _Use = defaultdict(Counter)
        for number, stay in enumerate(sorted(bound, key=lambda stay: stay.start)):
            while present and present[0][0] <= stay.start:
                *_, ended, its_path = heapq.heappop(present)
                for queue in its_path:
                    used[queue.name].subtract(ended.pod.requests)
            at = max(stay.start, history.queues.blind[0].end)
            if path := Tree(history, at, at).path_of(stay.pod):
                heapq.heappush(present, (stay.end, number, stay, path))
                for queue in path:
                    used[queue.name].update(stay.pod.requests)
            decision = bind_of.get(id(stay))
            if decision and Check.QUEUE_LIMIT not in decision.profile.unchecked:
                others = (each for _, _, each, _ in present)
                if problem := self._problem(decision, used, others):
                    yield on_node.violation(Check.QUEUE_LIMIT, decision, problem)

    def _problem(self, decision: Decision, used: _Use, present: Iterable[Stay]) -> str:
        pod = decision.stay.pod
        tree = Tree(self._history, decision.view.rest, decision.stay.start)
        if not (path := tree.path(tree.named_by(pod) or "")):
            return ""
        self.judged += 1
        if queue := tree.forbids(path, pod.namespace):
            return f"Queue {queue.name} does not list its namespace"
        if closed := next((queue for queue in path if not queue.is_open), None):
            return f"Queue {closed.name} is not open"
        if not any(_excess(tree, path, pod.requests, used)):
            return ""
        # The scheduler may not yet have seen pods that others bound.
        known = [stay.pod for stay in present if stay.own or stay.start <= decision.view.pods]
        surely = _use((each, tree.path_of(each)) for each in known)
        return ", ".join(_excess(tree, path, pod.requests, surely))


class QueueRoom:
    """The present state."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._unknown = "Queue" not in history.unserved and not history.queues.blind
        self._tree = tree = Tree(history, NEVER - 1, NEVER - 1)
        self._guaranteed = resources.total(queue.guarantee for queue in tree.versions)
        pods = history.pods.current.values() if tree.versions else ()
        holders = [(pod, tree.path_of(pod)) for pod in pods if pod.may_hold_room]
        self._used = _use(holders)
        # One that names a queue which it may not use counts in its namespace's.
        self._astray = resources.total(pod.requests for pod, path in holders if path is None)

    def has_a_queue(self, pod: Pod) -> bool:
        return bool(self._tree.versions) and self._tree.path_of(pod) != ()

    def may_refuse(self, pods: Sequence[Pod]) -> bool:
        """Whether their queue may keep these pods from all being bound."""
        pod, tree = pods[0], self._tree
        if not self.has_a_queue(pod):
            return self._unknown and pod.reason == "QuotaExceeded"
        path = tree.path_of(pod)
        if not path or path[0].name in tree.children or not all(each.is_open for each in path):
            return True
        asked = resources.total(each.requests for each in pods)
        limits: list[Mapping[str, int]] = [self._guaranteed, *(each.capability for each in path)]
        if may_count_devices(self._history, pods, limits) or asked.keys() & self._guaranteed:
            return True
        return any(
            self._used[queue.name][name] + self._astray[name] + asked[name] > most
            for queue in path
            for name, most in queue.capability.items()
            if name in asked
        )


def may_count_devices(
    history: History, pods: Iterable[Pod], limits: Iterable[Iterable[str]]
) -> bool:
    """Limits count claims' devices, under names that the audit does not work out."""
    return (
        bool(history.device_classes.current)
        and any("/" in name for limit in limits for name in limit)
        and any(pod.device_claims or any("/" in name for name in pod.requests) for pod in pods)
    )
