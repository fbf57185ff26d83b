"""Room that preemptors were promised, and the victims that are making way for them."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager

from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.containers import add_count
from workers.state.table import Change, Mask, NodeInfo

_NOBODY = -(2**40)


class Nominations:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.node_of: dict[str, str] = {}
        self.priorities: dict[int, int] = {}
        """How many nominees have each."""
        self._by_node: dict[str, dict[str, Pod]] = {}
        self.unwritten: dict[str, str] = {}
        """By UID, decisions that the watch has not shown yet. They outrank the pod's status."""
        self.victims: dict[str, frozenset[str]] = {}
        """By preemptor's UID, the UIDs of the pods that the leader was told to evict."""

    def clear(self) -> None:
        """Forget what follows from the pods' status and from `unwritten`."""
        self.node_of.clear()
        self.priorities.clear()
        self._by_node.clear()

    def set(self, pod: Pod, node: str) -> str:
        """Nominate the pod, or with "" withdraw it. Returns the node that it leaves, if any."""
        cluster, old = self._cluster, self.node_of.pop(pod.uid, "")
        if old:
            held = self._by_node[old].pop(pod.uid)
            del cluster.nominees[pod.uid]
            add_count(self.priorities, held.priority, Change.REMOVE)
            cluster.tell_indexes("nomination_changed", held, held, Change.REMOVE)
            if not self._by_node[old]:
                del self._by_node[old]
        if node:
            self.node_of[pod.uid] = node
            self._by_node.setdefault(node, {})[pod.uid] = cluster.nominees[pod.uid] = pod
            add_count(self.priorities, pod.priority, Change.ADD)
            cluster.tell_indexes("nomination_changed", pod, pod, Change.ADD)
        table = cluster.table
        for name in {old, node}:
            if name in table.row_of:
                table.changes.touch(table.row_of[name])
        return old if old != node else ""

    @contextmanager
    def lifted(self, pod: Pod) -> Iterator[str]:
        """Hide the pod's own nomination while it is judged, and give its node's name."""
        node = self.node_of.get(pod.uid, "")
        if not node:
            yield node
            return
        held = self._by_node[node][pod.uid]
        self.set(held, "")
        try:
            yield node
        finally:
            self.set(held, node)

    def on(self, node: str) -> Collection[Pod]:
        pods = self._by_node.get(node)
        return pods.values() if pods else ()

    def ahead_of(self, priority: int, node: str) -> list[Pod]:
        """The nominees whose room a pod of this priority must leave alone."""
        return [pod for pod in self.on(node) if pod.priority >= priority]

    def rows_ahead_of(self, priority: int) -> Mask:
        def highest(info: NodeInfo) -> int:
            return max((pod.priority for pod in self.on(info.node.name)), default=_NOBODY)

        table = self._cluster.table
        return table.column("top nominee", highest, table.changes) >= priority

    def rows_with(self, key: Hashable, test: Callable[[Pod], bool]) -> Mask:
        """The rows with a nominee that passes the test. The key names the test."""

        def found(info: NodeInfo) -> bool:
            return any(map(test, self.on(info.node.name)))

        table = self._cluster.table
        return table.column(("nominee", key), found, table.changes).astype(bool)

    def evict(self, preemptor: Pod, victims: Iterable[Pod]) -> None:
        self.victims[preemptor.uid] = frozenset(victim.uid for victim in victims)

    def awaits_victims(self, pod: Pod, node: str) -> bool:
        """Whether a pod is on its way out of that node to make room for this one."""
        row = self._cluster.table.row_of.get(node, -1)
        chosen = self.victims.get(pod.uid, ())
        return any(
            other.uid in chosen
            or (other.terminating and other.preempted and other.priority < pod.priority)
            for other in (placement.pod for placement in self._cluster.pods.on(row))
        )
