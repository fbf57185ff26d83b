"""All that the leader knows of the cluster, as the plugins read it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from msgspec import structs

from workers.model import (
    Labels,
    Namespace,
    Node,
    Pod,
    PodDisruptionBudget,
    PodSelector,
    Record,
    Service,
)
from workers.model.groups import NAMESPACE_NAME
from workers.state.changes import Listener
from workers.state.containers import add_count
from workers.state.indexes import Index, Indexes
from workers.state.moves import MoveLog
from workers.state.overrun import Unlimited
from workers.state.pod_index import Placement, PodIndex
from workers.state.selector_index import SelectorIndex
from workers.state.shards import Layout, shard_of
from workers.state.table import ABSENT, Change, Ints, NodeInfo, NodeTable

R = TypeVar("R", bound=Record)
NOMINATIONS = "Nomination"
"""Counts as a kind for `version_of`, and changes when a nomination is withdrawn."""
STUCK_AFTER = 300.0
"""Seconds beyond its grace period, after which a terminating pod is waited for no longer."""
_LOST = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


class HoldView(Protocol):
    """What plugins know of a hold. `holds.py` documents and keeps it."""

    @property
    def is_made(self) -> bool: ...

    @property
    def victims(self) -> Mapping[str, str]: ...


class Cluster:
    def __init__(
        self,
        indexes: Iterable[type[Index]] = (),
        limit: Unlimited | None = None,
        scheduler_names: Collection[str] = (),
    ) -> None:
        self.limit = limit or Unlimited()
        self.objects: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.scheduler_names = frozenset(scheduler_names)
        self.served: set[str] = set()
        """The kinds that the API server lets the scheduler read."""
        self.unread: set[str] = set()
        """The kinds that it has asked for in vain."""
        self.now = 0.0
        """The wall clock, as the leader last gave it."""
        self.term_began = 0.0
        """Earlier readings of `now` are worth nothing, since a standby is not given the time."""
        self.nominees: dict[str, Pod] = {}
        """By UID, the pods that hold room by a nomination."""
        self.nominated_to: Mapping[str, str] = {}
        """By the same UIDs, their nodes."""
        self.holds: Mapping[str, HoldView] = {}
        """By UID, pods' holds. Unlike `nominees`, it also has those that a trial hides."""
        self.ranks: dict[str, int] = {}
        """By UID, the priorities that stand in for pods' own."""
        self.evicted: set[str] = set()
        """The UIDs of the victims of plans that are being carried out."""
        self.held_back: Collection[str] = ()
        """The UIDs of the pending pods that a gate holds back."""
        self.backfilled: dict[str, float] = {}
        """By UID, when each pod that has used held room said that it would end."""
        self.has_a_limit: Callable[[Pod], bool] = lambda pod: False
        """Whether a queue, a quota or some other limit applies to the pod."""
        self.planning = 0
        """While a plan for devices is sought, a number that no other search has had."""
        self.supposed: Collection[Node] = ()
        """The nodes that exist only for a trial of some advice."""
        self.moves = MoveLog()
        self.next_alarm = math.inf
        self.table = NodeTable()
        self.layout = Layout(self.table)
        self.pods = PodIndex(self.table, self.namespace_labels)
        self.image_counts: dict[str, int] = {}
        self.term_keys: dict[str, int] = {}
        """The label keys that some pod's affinity terms read, be it placed or pending."""
        self.term_keys_added = 0
        self.version = 0
        """Moves with every change that a filter's or a score's state could notice."""
        self.listener = Listener()
        self._versions: defaultdict[str, int] = defaultdict(int)
        self._quiet = False
        self._selecting: dict[str, SelectorIndex[str]] = {
            Service.kind: SelectorIndex(),
            PodDisruptionBudget.kind: SelectorIndex(),
        }
        self.indexes = Indexes(self, self.limit)
        self.index, self.tell_indexes = self.indexes.get, self.indexes.tell
        self.indexes.add(indexes)

    def set_served(self, kind: str, *, served: bool, listed: bool = True) -> None:
        before = kind in self.served, kind in self.unread
        (self.served.add if served else self.served.discard)(kind)
        (self.unread.discard if served and listed else self.unread.add)(kind)
        if before != (kind in self.served, kind in self.unread):
            self.count_change(kind)

    def is_awaited(self, kind: str) -> bool:
        """Whether there may be such objects, though the first list of them has not come."""
        return kind in self.unread and kind in self.served

    def set_time(self, now: float) -> None:
        self.now = now
        if self.next_alarm <= now:
            self.next_alarm = math.inf

    def alarm(self, when: float) -> None:
        """Ask for a cycle by then. Only the earliest is kept, so ask again in every cycle."""
        self.next_alarm = min(self.next_alarm, when)

    def waits(self, pod: Pod) -> bool:
        """Whether the pod is still pending, holds no room, and is not held back."""
        current: Pod | None = self.objects[Pod.kind].get(pod.key)
        if current is None or current.uid != pod.uid or current.terminating:
            return False
        return pod.uid not in self.pods.by_uid and pod.uid not in self.held_back

    def version_of(self, kinds: Iterable[str] | None) -> int:
        """Moves with each lasting change to an object of these kinds, or with None of any kind."""
        versions = self._versions
        return sum(versions.values() if kinds is None else map(versions.__getitem__, kinds))

    def count_change(self, kind: str) -> None:
        if not self._quiet:
            self._versions[kind] += 1

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For changes that are about to be undone: only the indexes hear of them."""
        before = self.listener, self._quiet
        self.listener, self._quiet = Listener(), True
        try:
            yield
        finally:
            self.listener, self._quiet = before

    @contextmanager
    def planning_ahead(self) -> Iterator[None]:
        """Filters may count on what pods leave behind coming free. No placement may outlast it."""
        self.planning = self.version = self.version + 1
        try:
            yield
        finally:
            self.planning, self.version = 0, self.version + 1

    @contextmanager
    def supposing(self, nodes: Collection[Node]) -> Iterator[None]:
        """For a trial on nodes that do not exist. No index or listener hears of them."""
        records = self.objects[Node.kind]
        try:
            for node in nodes:
                records[node.name] = node
                self.table.set_node(node.name, node)
            self.supposed = nodes
            self.version += 1
            yield
        finally:
            self.supposed = ()
            for node in nodes:
                records.pop(node.name, None)
                self.table.set_node(node.name, ABSENT)
            self.version += 1

    @contextmanager
    def rebuilding(self, reserved: Collection[str]) -> Iterator[None]:
        """Forget all that follows from the pods, and give the indexes every object again.

        The caller then places the pods. Rows keep their numbers and are all marked as changed, so
        whatever follows the table's journal, as the workers' copies do, comes right by itself.
        """
        self._quiet = False  # a trial may have been cut short
        with self.quietly():
            self.pods.clear()
            self.nominees.clear()
            self.term_keys.clear()
            self.table.forget_pods()
            self._replay(reserved)
            yield
        for name in list(self.table.row_of):
            self.table.vacate(name)
        self.version += 1
        self.term_keys_added += 1
        for kind in (*self.objects, NOMINATIONS):
            self.count_change(kind)
        for node in self.nodes():
            self.listener.object_changed(None, node)

    def _replay(self, reserved: Collection[str]) -> None:
        """As at a start, an index finds in the cluster only the objects that it has heard of."""
        known = [(records, records.copy()) for records in self.objects.values()]
        try:
            for records, _ in known:
                records.clear()
            self.indexes.start_over(reserved)
            for records, before in known:
                for key, record in before.items():
                    records[key] = record
                    if isinstance(record, Pod):
                        self.tell_indexes("pod_changed", record, None, record)
                        self.count_term_keys(record, Change.ADD)
                    else:
                        self.tell_indexes("object_changed", record, None, record)
        finally:
            for records, before in known:
                records.update(before)

    @property
    def node_version(self) -> int:
        return self.table.node_changes.clock

    def nodes(self) -> Iterable[Node]:
        return self.objects[Node.kind].values()

    def get(self, kind: str, key: str) -> Record | None:
        return self.objects[kind].get(key) if kind in self.objects else None

    def records(self, kind: str) -> Mapping[str, Record]:
        return self.objects[kind]

    def namespace_labels(self, name: str) -> Labels:
        namespace: Namespace | None = self.objects[Namespace.kind].get(name)
        return namespace.labels if namespace else {NAMESPACE_NAME: name}

    def selecting(self, kind: type[R], pod: Pod) -> list[R]:
        """The Services, or the disruption budgets, that select the pod."""
        records = self.objects[kind.kind]
        keys = self._selecting[kind.kind].candidates(pod.namespace, pod.labels)
        return [records[key] for key in keys if records[key].selector.matches(pod.labels)]

    def free(self, resource: str, priority: int, but_for: Collection[str] = ()) -> Ints:
        """By row, what is neither used nor held against that priority, except by those pods."""
        table = self.table
        free = table.allocatable(resource) - table.requested(resource)
        for uid, pod in self.nominees.items():
            row = table.row_of.get(self.nominated_to[uid])
            if row is not None and pod.priority >= priority and uid not in but_for:
                free[row] = max(0, free.item(row) - pod.held.get(resource))
        return free.clip(min=0)

    def lowest_priorities(self) -> Ints:
        """By row, the lowest priority among its pods. An empty row's is above every priority."""

        def lowest(info: NodeInfo) -> int:
            return min([placed.priority for placed in self.pods.on(info.row)], default=2**40)

        return self.table.column("lowest priority", lowest, self.table.changes)

    def is_lost(self, node: str) -> bool:
        """Whether its kubelet is gone or silent, so that its pods cannot be counted on to stop."""
        record: Node | None = self.objects[Node.kind].get(node)
        return record is None or any(taint.key in _LOST for taint in record.taints)

    def is_doomed(self, pod: Pod) -> bool:
        """Evicted, and not terminating yet. So its disruption budget does not show the loss."""
        return pod.uid in self.evicted and not pod.terminating

    def doomed(self) -> list[Pod]:
        placements = filter(None, map(self.pods.by_uid.get, self.evicted))
        return [each.pod for each in placements if self.is_doomed(each.pod)]

    def residents(self, nodes: Iterable[str]) -> Iterator[Placement]:
        rows = (self.table.row_of.get(node) for node in dict.fromkeys(nodes))
        return (each for row in rows if row is not None for each in self.pods.on(row))

    def is_stuck(self, placement: Placement) -> bool:
        """Whether a pod that is leaving, or were it evicted, cannot be counted on to stop."""
        pod = placement.pod
        overdue = pod.terminating and 0 < pod.stops_by < self.now - STUCK_AFTER
        return overdue or self.is_lost(placement.node)

    def priority_of(self, pod: Pod) -> int:
        return self.ranks.get(pod.uid, pod.priority)

    def rank(self, pod: Pod, priority: int) -> None:
        """Give a pod its group's priority. For `Index.settle`."""
        if priority != self.priority_of(pod):
            self.ranks[pod.uid] = priority
            if placement := self._restate(pod.uid):
                self.listener.room_freed(placement.node)  # for those who now outrank it

    def set_evicted(self, uid: str, *, evicted: bool) -> None:
        (self.evicted.add if evicted else self.evicted.discard)(uid)
        self._restate(uid)

    def _restate(self, uid: str) -> Placement | None:
        """Tell the indexes what a pod now counts as. The sums of its node stay as they are."""
        if (placement := self.pods.by_uid.get(uid)) is None:
            return None
        pod = placement.pod
        priority, leaving = self.priority_of(pod), pod.terminating or uid in self.evicted
        if (priority, leaving) != (placement.priority, placement.leaving):
            self.tell_indexes("pod_moved", pod, placement, Change.REMOVE)
            add_count(self.pods.priorities, placement.priority, Change.REMOVE)
            add_count(self.pods.priorities, priority, Change.ADD)
            placement.priority, placement.leaving = priority, leaving
            self.table.changes.touch(placement.row)
            self.tell_indexes("pod_moved", pod, placement, Change.ADD)
        return placement

    def settle(self) -> None:
        self.tell_indexes("settle", None)

    def store(self, kind: str, key: str, new: Record | None) -> None:
        """Keep or drop an object other than a pod. A new resourceVersion alone is no change."""
        records = self.objects[kind]
        old = records.pop(key, None) if new is None else records.get(key)
        if new is not None:
            records[key] = new
            if old and structs.replace(old, resource_version=new.resource_version) == new:
                return
        elif old is None:
            return

        self.version += 1
        if new is not None:
            self.served.add(kind)
        if kind == Node.kind:
            self._store_node(key, old or ABSENT, new if isinstance(new, Node) else ABSENT)
        elif kind == Namespace.kind:
            self.pods.namespace_relabelled()
        elif (selectors := self._selecting.get(kind)) is not None:
            selectors.remove(key)
            if isinstance(new, Service | PodDisruptionBudget):
                selectors.add(key, PodSelector(new.selector, (new.namespace,)))
        self.tell_indexes("object_changed", new or old, old, new)
        self.announce(old, new)

    def announce(self, old: Record | None, new: Record | None) -> None:
        for record in filter(None, (old, new)):
            self.count_change(record.kind)
        self.listener.object_changed(old, new)

    def _store_node(self, name: str, old: Node, new: Node) -> None:
        for image in old.images.keys() ^ new.images.keys():
            add_count(
                self.image_counts, image, Change.ADD if image in new.images else Change.REMOVE
            )
        self.table.set_node(name, new)
        if new is ABSENT:
            self.layout.last_removal[shard_of(name)] = self.table.changes.clock

    def count_term_keys(self, pod: Pod, change: Change) -> None:
        known = len(self.term_keys)
        for term in pod.spec.affinity_terms:
            for requirement in term.pods.labels.requirements:
                add_count(self.term_keys, requirement.key, change)
        if len(self.term_keys) > known and not self._quiet:
            self.term_keys_added += 1

    def place(self, pod: Pod, node: str) -> Placement:
        leaving = pod.terminating or pod.uid in self.evicted
        placement = Placement(pod, node, self.table.row_for(node), self.priority_of(pod), leaving)
        self.pods.add(placement)
        self._count(placement, Change.ADD)
        return placement

    def unplace(self, placement: Placement) -> None:
        self.pods.remove(placement)
        self._count(placement, Change.REMOVE)
        self.table.vacate(placement.node)

    def _count(self, placement: Placement, change: Change) -> None:
        self.version += 1
        self.table.infos[placement.row].add(placement.pod, change)
        self.table.changes.touch(placement.row)
        self.tell_indexes("pod_moved", placement.pod, placement, change)
        self.announce_move(placement, change)

    def announce_move(self, placement: Placement, change: Change) -> None:
        self.count_change(Pod.kind)
        self.listener.pod_moved(placement, change)
