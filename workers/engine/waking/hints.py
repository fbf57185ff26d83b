"""Whether changes could help a class of parked pods.

A plugin's hint only widens the search from the nodes that changed to all of them. Whether the
pods could go there is asked of the filters themselves, so the two cannot drift. Doubt wakes.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass, PodRejection, Tokens
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.planning.evictable import Evictable
from workers.engine.results import FEW_ROWS
from workers.engine.state import EngineState
from workers.framework.api import Filter
from workers.framework.calls import Step
from workers.framework.cluster_rules import ClusterFilter
from workers.framework.evictions import ANY_PRIORITY, Demand
from workers.framework.limits import Limit
from workers.framework.queries import Query
from workers.model import Node, Pod, Record
from workers.state.holds import Hold
from workers.state.pod_index import Placement
from workers.state.table import ABSENT, Change, Mask, NodeInfo, NodeTable

_MAX_DRY_RUNS = 64
_MAX_CHANGES = 4096


class QueueingHint(Enum):
    SKIP = auto()
    QUEUE = auto()
    QUEUE_TO_EVICT = auto()


@dataclass(eq=False)
class ParkedClass:
    """Parked pods of one namespace that the filters cannot tell apart."""

    cls: PodClass
    key: Hashable
    demand: Demand
    """That of any of their units."""
    limit: Step[Limit] | None
    by_nodes: bool
    tokens: Tokens = field(default_factory=dict)
    own_tokens: dict[Step[Any], Hashable] = field(default_factory=dict)
    """The finer ones of its limit and its remedies."""
    permit_keys: dict[Step[Any], Hashable] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    rejection: PodRejection | None = None
    had_no_nodes: bool = False
    cluster_wide: bool = False
    """A cluster-wide filter has had a say, so a change in one place may open a node elsewhere."""
    needs_another_node: bool = False
    """Every node fails a filter that ignores its pods, so only a change to a node can help."""
    kept: Collection[str] = ()
    """If it is one unit that keeps room, the UIDs that hold it. It is judged with that lifted."""
    stride: int = 1
    """At least so many of its pods are woken at a time."""

    def __post_init__(self) -> None:
        self.steps = {query.step for query in self.cls.filters}
        self.local = [query for query in self.cls.filters if query.step.local]
        self.by_room = [
            query
            for query in self.local
            if isinstance(query.step.rule, Filter) and query.step.rule.reads_only_free_room
        ]


@dataclass(eq=False)
class Changes:
    nodes: set[str] = field(default_factory=set)
    """The names of nodes that changed, or on which room came free."""
    moves: dict[Hashable, tuple[Pod, Change]] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    edited: set[str] = field(default_factory=set)
    """The names of nodes that changed themselves."""
    everywhere: bool = False
    """The topology changed, or more than is worth listing. No hint is needed."""

    def note_object(self, old: Record | None, new: Record | None) -> None:
        if isinstance(node := new or old, Node):
            self.nodes.add(node.name)
            self.edited.add(node.name)
            self.everywhere |= not (
                isinstance(old, Node)
                and isinstance(new, Node)
                and (old.labels, old.taints) == (new.labels, new.taints)
            )
        self.records += filter(None, (old, new))
        self._bound()

    def note_move(self, pod: Pod, node: str, change: Change) -> None:
        if change is Change.REMOVE:
            self.nodes.add(node)
        alike = (pod.namespace, id(pod.labels), pod.spec, pod.terminating, pod.claim_names())
        self.moves[alike, change] = (pod, change)
        self._bound()

    def __or__(self, other: "Changes") -> "Changes":
        both = Changes(
            self.nodes | other.nodes,
            self.moves | other.moves,
            self.records + other.records,
            self.edited | other.edited,
            self.everywhere or other.everywhere,
        )
        both._bound()
        return both

    def __bool__(self) -> bool:
        return bool(self.nodes or self.moves or self.records or self.everywhere)

    def _bound(self) -> None:
        if self.everywhere or len(self.moves) + len(self.records) > _MAX_CHANGES:
            self.moves, self.records, self.everywhere = {}, [], True


class _Victims(NamedTuple):
    """Those that some remedy might evict for a class."""

    below: int
    may_go: Callable[[Placement], bool]


class _ChangedNodes:
    """The changed nodes as a table of their own, perhaps without the pods that could be evicted."""

    def __init__(self, infos: list[NodeInfo]) -> None:
        self._table = NodeTable.of(infos)
        self._passes: dict[Hashable, Mask] = {}
        free: dict[str, int] = {}
        for info in infos:
            for name, whole in info.node.allocatable.items():
                used = info.pods if name == "pods" else info.requested.get(name, 0)
                free[name] = max(free.get(name, 0), whole - used)
        self.roomiest = NodeInfo(structs.replace(ABSENT, allocatable=free), 0)
        """As much of each resource as any of the nodes has free. It settles most classes."""

    def passing(self, local: Sequence[Query]) -> list[int]:
        """The rows, in the real table, that pass these node-local filters."""
        infos = self._table.infos
        if len(infos) <= FEW_ROWS:
            return [info.row for info in infos if not any(q.on_node(info) for q in local)]
        mask = np.ones(len(infos), np.bool_)
        for query in local:
            if query.step.on_demand:
                rows = mask.nonzero()[0]
                mask[rows] = query.on_rows(self._table, rows) == 0
                continue
            if query.key not in self._passes:
                self._passes[query.key] = query.on_rows(self._table, np.arange(len(infos))) == 0
            mask &= self._passes[query.key]
        return [infos[i].row for i in mask.nonzero()[0].tolist()]


class Hints:
    """For one set of changes. The cluster may move on while it is in use.

    What it remembers can then only be too hopeful, since room that comes free later is in the
    next set of changes. The last word is always with the filters, on the cluster as it is.
    """

    def __init__(self, state: EngineState, changes: Changes) -> None:
        self.changes = changes
        self._state = state
        self._priorities: list[int] | None = None
        self._changed: dict[int | None, _ChangedNodes] = {}
        self._hinted: dict[Hashable, bool] = {}

    def looks_everywhere(self, parked: ParkedClass) -> bool:
        if not parked.cluster_wide or parked.cls.rejection:
            return False
        return any(self._is_hinted(query) for query in parked.cls.filters if not query.step.local)

    def hint(self, parked: ParkedClass, *, everywhere: bool) -> QueueingHint:
        self._state.limit.check()
        if parked.had_no_nodes:
            return QueueingHint.QUEUE if self._state.table.count else QueueingHint.SKIP
        if parked.cls.rejection:
            return QueueingHint.SKIP
        if parked.needs_another_node:
            static = [query for query in parked.local if not query.step.dynamic]
            if not (self.changes.edited and self._changed_nodes(None).passing(static)):
                return QueueingHint.SKIP
            parked.needs_another_node = False
        try:
            return self._anywhere(parked) if everywhere else self._on_changed_nodes(parked)
        except PodRejected as rejected:
            parked.cluster_wide = True
            # A new reason is worth an attempt, since the pod's status shows the old one.
            same = rejected.rejection == parked.rejection
            return QueueingHint.SKIP if same else QueueingHint.QUEUE

    def _is_hinted(self, query: Query) -> bool:
        if (hinted := self._hinted.get(query.key)) is None:
            rule, cluster, changes = query.step.rule, self._state.cluster, self.changes
            assert isinstance(rule, ClusterFilter)
            hinted = self._hinted[query.key] = changes.everywhere or query.step.call(
                lambda: (
                    any(rule.may_be_helped_by(query.input, cluster, r) for r in changes.records)
                    or any(
                        rule.may_be_helped_by_pod(query.input, cluster, pod, change)
                        for pod, change in changes.moves.values()
                    )
                )
            )
        return hinted

    def _victims(self, parked: ParkedClass) -> _Victims | None:
        demand, pipeline, cluster = parked.demand, parked.cls.pipeline, self._state.cluster
        steps = pipeline.outside_post_filters
        said = (step.call(step.extension.victims_below, demand.pods[0], cluster) for step in steps)
        other = max((priority for priority in said if priority is not None), default=None)
        evictable = Evictable.by_policy(demand, pipeline, cluster)
        if evictable.below is None or not evictable.has_any():
            return None if other is None else _Victims(other, lambda each: each.priority < other)
        if other is None:
            return _Victims(evictable.below, evictable.may_go)
        below = max(other, evictable.below)
        return _Victims(below, lambda each: each.priority < below)

    def _changed_nodes(self, without_below: int | None) -> _ChangedNodes:
        state = self._state
        if without_below is not None:  # priorities with the same victims share a table
            if self._priorities is None:
                self._priorities = [*sorted(state.cluster.pods.priorities), ANY_PRIORITY]
            position = bisect_left(self._priorities, min(without_below, ANY_PRIORITY))
            without_below = self._priorities[position]
        if without_below not in self._changed:
            rows = (state.table.row_of.get(name) for name in self.changes.nodes)
            infos = [state.table.infos[row] for row in rows if row is not None]
            infos = [info for info in infos if info.node is not ABSENT]
            if without_below is None:
                infos = [info.copy() for info in infos]
            else:
                infos = [state.what_if.without_lower(info.row, without_below) for info in infos]
            self._changed[without_below] = _ChangedNodes(infos)
        return self._changed[without_below]

    def _on_changed_nodes(self, parked: ParkedClass) -> QueueingHint:
        if not self.changes.nodes:
            return QueueingHint.SKIP
        victims = self._victims(parked)
        changed = self._changed_nodes(victims.below if victims else None)
        if any(query.on_node(changed.roomiest) for query in parked.by_room):
            return QueueingHint.SKIP
        if not (rows := changed.passing(parked.local)):
            return QueueingHint.SKIP
        batch = BatchState(self._state)
        runner = FilterRunner(parked.cls, batch)
        parked.cluster_wide |= runner.has_cluster_wide_say()
        return self._try(runner, [row for row in rows if batch.live[row]], victims)

    def _anywhere(self, parked: ParkedClass) -> QueueingHint:
        batch = BatchState(self._state)
        runner, feasibility = FilterRunner(parked.cls, batch), Feasibility(parked.cls, batch)
        if parked.rejection or len(feasibility.rows(runner)):
            return QueueingHint.QUEUE  # if it is no longer rejected, its status is out of date
        parked.cluster_wide |= runner.has_cluster_wide_say()
        if (victims := self._victims(parked)) is None:
            return QueueingHint.SKIP
        rows = feasibility.diagnose(runner, "").resolvable
        rows = rows[self._state.cluster.lowest_priorities().take(rows) < victims.below]
        rows, _ = runner.screen(rows, victims.below)
        return self._try(runner, rows.tolist(), victims)

    def _try(self, runner: FilterRunner, rows: list[int], victims: _Victims | None) -> QueueingHint:
        if len(rows) > _MAX_DRY_RUNS and runner.checks:
            return QueueingHint.QUEUE
        if any(not runner.verdict(row) for row in rows):
            return QueueingHint.QUEUE
        if victims and any(self._fits_without(runner, row, victims) for row in rows):
            return QueueingHint.QUEUE_TO_EVICT
        return QueueingHint.SKIP

    def _fits_without(self, runner: FilterRunner, row: int, victims: _Victims) -> bool:
        """For a row that the filters refuse as it is."""
        if not (leaving := list(filter(victims.may_go, self._state.cluster.pods.on(row)))):
            return False
        with runner.dry_run(row) as dry_run:
            for placement in leaving:
                dry_run.remove(placement.pod)
            return not dry_run.verdict()


def is_settled(state: EngineState, hold: Hold) -> bool:
    """Whether a hold's owner has anything better to do than to wait for its room."""
    holds, table = state.holds, state.table
    if hold.announced and not holds.awaits_victims(hold, only_its_own=True):
        return True
    for uid, node in hold.nodes.items():
        if node not in table.row_of:
            return True
        info = table.infos[table.row_of[node]].copy()
        for nominee in holds.ahead_of(hold.priority, node):
            info.add(nominee)
        allocatable = info.node.allocatable
        # A resource that the node does not have is served by devices, or is ignored.
        asked = (
            name for name, _ in state.cluster.nominees[uid].held.resources if name in allocatable
        )
        if any(info.requested.get(name, 0) > allocatable[name] for name in asked):
            return False
    return True
