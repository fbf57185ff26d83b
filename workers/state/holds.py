"""Holds: room that is kept for a unit which cannot take it yet."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

from msgspec import structs

from workers.model import Pod
from workers.state.cluster import NOMINATIONS, Cluster
from workers.state.containers import SetsByKey, add_count
from workers.state.pod_index import Placement
from workers.state.table import Change, Mask, NodeInfo

_NOBODY = -(2**40)


class Reason(Enum):
    NOMINATION = "its victims are making way for it"
    STARVATION = "it has waited long"
    BINDING = "its bind has failed"
    MOVE = "it replaces a pod that was moved"


class Entitlement(IntEnum):
    """To the room that a unit asks for."""

    NONE = 0
    SHARE = 1
    """It may take that from borrowers."""
    GUARANTEE = 2
    """And also from those who only hold it."""


class Standing(NamedTuple):
    """What a unit is, to the limits that apply to it."""

    priority: int = 0
    scopes: Hashable = ()
    entitlement: Entitlement = Entitlement.NONE

    def outranks(self, other: "Standing") -> bool:
        return self.scopes == other.scopes and self.priority > other.priority


@dataclass(eq=False, slots=True)
class Hold:
    """It ends whole: when any of its pods is placed, leaves, is gated or is refused anew."""

    nodes: dict[str, str]
    """By the UIDs of its owners, which are pods of one unit."""
    reason: Reason
    priority: int
    """The room is kept from units of this priority or lower."""
    victims: dict[str, str] = field(default_factory=dict)
    """The nodes, by UID, of the pods that are being evicted for it."""
    owner: Standing = Standing()  # noqa: RUF009
    starts_by: float = 0
    """When its room will all be free, if that is known. Units that end by then may use it."""

    def gives_way_to(self, unit: Standing) -> bool:
        owner = self.owner
        if unit.outranks(owner):  # but reclaimed room goes to no borrower, or evictions could loop
            return unit.priority > self.priority or unit.entitlement > Entitlement.NONE
        if self.announced and owner.outranks(unit):  # as its victims' replacements are
            return False
        if self.starts_by and owner.scopes and unit.scopes != owner.scopes:
            # Time limits prolong a turn, and a borrower's own pods could set them.
            return unit.entitlement > owner.entitlement
        return unit.entitlement is Entitlement.GUARANTEE > owner.entitlement

    @property
    def announced(self) -> bool:
        """Whether the pods' status names the nodes. Autoscalers add no node for such pods."""
        return self.reason is Reason.NOMINATION

    @property
    def is_made(self) -> bool:
        """Whether pods were evicted or moved over it, which is in vain unless its unit starts."""
        return self.reason in (Reason.NOMINATION, Reason.MOVE)


class Holds:
    """Follows the pods' nominations, and this leader's decisions that they do not show yet."""

    def __init__(self, cluster: Cluster, waiting: Callable[[str], Pod | None]) -> None:
        """`waiting` gives the pod of a UID, if it may hold room by a nomination."""
        self.of: dict[str, Hold] = {}
        """By the UID of each of its pods."""
        self.inherited: set[str] = set()
        """The UIDs of pods whose hold is known only from their status."""
        self.stand_ins: dict[str, Pod] = {}
        """By UID, pods that do not exist, and hold room for ones that are about to."""
        self.passable: dict[Hold, None] = {}
        """Those against starvation, and those of units with limits. Some units may pass them."""
        self.node_of: dict[str, str] = {}
        """As `of`, but for the holds that are lifted."""
        cluster.nominated_to, cluster.holds = self.node_of, self.of
        self.priorities: dict[int, int] = {}
        """How many pods hold room at each."""
        self._cluster, self._waiting = cluster, waiting
        self._by_node: dict[str, dict[str, Pod]] = {}
        """The pods have their hold's priority."""
        self._with_victims_on: SetsByKey[str, Hold] = SetsByKey()
        self._evicted_for: SetsByKey[str, Hold] = SetsByKey()
        self._unwritten: dict[str, str] = {}
        """By UID, decisions that the watch has not shown yet. They outrank the pod's status."""
        self._lifted: set[str] = set()

    # Changes

    def begin(self, hold: Hold) -> None:
        for uid in hold.nodes:
            if old := self.of.get(uid):
                self._close(old, but_for=hold.nodes)
        self._unwritten.update(hold.nodes)
        self._enter(hold)
        for uid in hold.nodes:
            self.sync(uid)

    def end(self, uid: str) -> None:
        """End the hold that the pod has a part in, if any."""
        if hold := self.of.get(uid):
            self._close(hold)

    def spare_victims(self, uid: str) -> None:
        """The evictions for the pod's hold have stopped, so its victims are not leaving."""
        if hold := self.of.get(uid):
            self._spare(hold)

    def sync(self, uid: str) -> None:
        """Make the pod hold the room that its status, or a newer decision, nominates it for."""
        if uid in self._lifted:
            return
        pod, node = self._waiting(uid) or self.stand_ins.get(uid), ""
        hold = self.of.get(uid)
        if pod:
            node = self._unwritten.get(uid, pod.nominated_node)
            # A status that agrees with an unannounced hold is about to be cleared.
            if node == pod.nominated_node and (hold is None or hold.announced):
                self._unwritten.pop(uid, None)
        if hold and hold.nodes[uid] != node:
            self._unwritten.pop(uid, None)
            self._close(hold, but_for=(uid,))
        if pod and node and uid not in self.of:
            self.of[uid] = Hold({uid: node}, Reason.NOMINATION, self._cluster.priority_of(pod))
            self.inherited.add(uid)
        left = self._withdraw(uid)
        if pod and node:
            self._nominate(pod, node)
        if left not in ("", node):
            self._announce_free(left)

    def forget(self, uid: str) -> None:
        """The pod is bound or gone."""
        self._unwritten.pop(uid, None)
        self.sync(uid)

    def dismiss(self, stand_in: str) -> None:
        self.stand_ins.pop(stand_in, None)
        self.forget(stand_in)

    def forget_decisions(self) -> None:
        """Keep only what the pods' status shows."""
        uids = {*self.of, *self._unwritten}
        for uid in uids:
            self.end(uid)
        self._unwritten.clear()
        for uid in uids:
            self.sync(uid)

    def count_again(self, uids: Iterable[str]) -> None:
        """While the cluster is `rebuilding`, for the pending pods. Drops a hold left half made."""
        holds = dict.fromkeys(self.of.values())
        whole = [hold for hold in holds if all(self.of.get(uid) is hold for uid in hold.nodes)]
        for derived in (self.of, self.node_of, self.priorities, self._by_node, self._lifted):
            derived.clear()
        self._with_victims_on.clear()
        self._evicted_for.clear()
        self.passable.clear()
        for uid in list(self._cluster.evicted):
            self._cluster.set_evicted(uid, evicted=False)
        for hold in whole:
            self._enter(hold)
        self.inherited.intersection_update(self.of)
        for uid in (*uids, *self.stand_ins):
            self.sync(uid)

    @contextmanager
    def lifted(self, uids: Iterable[str]) -> Iterator[dict[str, str]]:
        """Hide these pods' own room while they are judged. Gives their nodes by UID."""
        nodes = {uid: self._withdraw(uid) for uid in uids if uid in self.node_of}
        self._lifted.update(nodes)
        try:
            yield nodes
        finally:
            self._lifted.difference_update(nodes)
            for uid, node in nodes.items():
                self.sync(uid)
                if self.node_of.get(uid) != node:
                    self._announce_free(node)

    def _enter(self, hold: Hold) -> None:
        self.of.update(dict.fromkeys(hold.nodes, hold))
        if hold.reason is Reason.STARVATION or hold.owner.scopes:
            self.passable[hold] = None
        for uid, node in hold.victims.items():
            self._with_victims_on.add(node, hold)
            self._evicted_for.add(uid, hold)
            self._cluster.set_evicted(uid, evicted=True)

    def _close(self, hold: Hold, but_for: Collection[str] = ()) -> None:
        self._spare(hold)
        self.passable.pop(hold, None)
        for uid in hold.nodes:
            del self.of[uid]
            self.inherited.discard(uid)
        for uid in hold.nodes:
            if uid not in but_for:
                self._unwritten[uid] = ""
                self.sync(uid)
                self._cluster.listener.hold_ended(uid)

    def _spare(self, hold: Hold) -> None:
        victims, hold.victims = hold.victims, {}
        for uid, node in victims.items():
            self._with_victims_on.remove(node, hold)
            self._evicted_for.remove(uid, hold)
            self._cluster.set_evicted(uid, evicted=uid in self._evicted_for)

    def _nominate(self, pod: Pod, node: str) -> None:
        if (priority := self.of[pod.uid].priority) != pod.priority:
            pod = structs.replace(pod, priority=priority)
        self.node_of[pod.uid] = node
        self._by_node.setdefault(node, {})[pod.uid] = self._cluster.nominees[pod.uid] = pod
        self._count(pod, node, Change.ADD)

    def _withdraw(self, uid: str) -> str:
        if node := self.node_of.pop(uid, ""):
            pod = self._by_node[node].pop(uid)
            del self._cluster.nominees[uid]
            if not self._by_node[node]:
                del self._by_node[node]
            self._count(pod, node, Change.REMOVE)
        return node

    def _count(self, pod: Pod, node: str, change: Change) -> None:
        add_count(self.priorities, pod.priority, change)
        self._cluster.tell_indexes("nomination_changed", pod, pod, change)
        if (row := self._cluster.table.row_of.get(node)) is not None:
            self._cluster.table.changes.touch(row)

    def _announce_free(self, node: str) -> None:
        self._cluster.count_change(NOMINATIONS)
        self._cluster.listener.room_freed(node)

    # Questions

    def on(self, node: str) -> Collection[Pod]:
        pods = self._by_node.get(node)
        return pods.values() if pods else ()

    def ahead_of(self, priority: int, node: str) -> list[Pod]:
        """The pods whose room a unit of this priority must leave alone."""
        return [pod for pod in self.on(node) if pod.priority >= priority]

    def rows_ahead_of(self, priority: int) -> Mask:
        def highest(info: NodeInfo) -> int:
            return max((pod.priority for pod in self.on(info.node.name)), default=_NOBODY)

        table = self._cluster.table
        return table.column("top nominee", highest, table.changes) >= priority

    def rows_with(self, key: Hashable, test: Callable[[Pod], bool]) -> Mask:
        """The rows held for a pod that passes the test. The key names the test."""

        def found(info: NodeInfo) -> bool:
            return any(map(test, self.on(info.node.name)))

        table = self._cluster.table
        return table.column(("nominee", key), found, table.changes).astype(bool)

    def concerning(self, node: str) -> set[Hold]:
        """Those that keep room on the node, or wait for a victim there."""
        return {self.of[pod.uid] for pod in self.on(node)}.union(
            self._with_victims_on.get(node, ())
        )

    def stranded(self) -> set[Hold]:
        """Those that count on a victim whose node is lost."""
        on, is_lost = self._with_victims_on, self._cluster.is_lost
        return {hold for node, holds in on.items() if is_lost(node) for hold in holds}

    def awaits_victims(
        self, hold: Hold, *, only_its_own: bool = False, reach: float | None = None
    ) -> bool:
        """Whether pods are on their way out for it. One that is stuck may never get there.

        If the hold is inherited, its victims' marks are judged by the unit's `reach`.
        """
        cluster, placements = self._cluster, self._cluster.pods.by_uid
        if any(uid in placements and not cluster.is_stuck(placements[uid]) for uid in hold.victims):
            return True
        if not hold.announced:
            return False
        inherited = not self.inherited.isdisjoint(hold.nodes)
        priority = reach if inherited and reach is not None else hold.priority
        return any(
            is_marked_victim(each, priority, or_moved=inherited)
            # For another unit, whose room counts twice meanwhile. A gang's member ranks as its
            # gang did only until it terminates, so the rule above may miss it.
            or (each.pod.uid in cluster.evicted and (each.pod.membership or not only_its_own))
            for each in cluster.residents(hold.nodes.values())
            if not cluster.is_stuck(each)
        )


def is_marked_victim(placement: Placement, priority: float, *, or_moved: bool) -> bool:
    """Whether its `DisruptionTarget` says that it may be leaving for a nominee of this priority.

    Without `or_moved` this is kube-scheduler's rule. Only the leader that chose a hold's victims
    knows them, so anyone else also takes the Eviction API's mark for that of a move.
    """
    pod = placement.pod
    return pod.terminating and (
        (pod.preempted and placement.priority < priority)
        or (or_moved and pod.evicted_by_api and placement.priority <= priority)
    )
