"""Whether changes could help a group of parked pods.

A plugin's hint only widens the search from the nodes that changed to all of them. Whether the
pods could go there is asked of the filters themselves, so the two cannot drift. Doubt wakes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from msgspec import structs

from workers.engine.classes import PodClass
from workers.engine.diagnosis import NO_NODES, is_ruled_out
from workers.engine.judge import Judge, RuledOut
from workers.engine.preemption import Preemption
from workers.engine.queries import FEW_ROWS, PluginError, Query
from workers.engine.round import Round, World
from workers.engine.view import View
from workers.framework.cluster_rules import ClusterFilter
from workers.model import Node, Pod, Record
from workers.plugins.node_resources_fit import Fit
from workers.state.table import ABSENT, Mask, NodeInfo, NodeTable

_MAX_TRIALS = 64


class Prospect(Enum):
    NONE = auto()
    PREEMPTION = auto()
    ROOM = auto()


@dataclass(eq=False)
class Group:
    cls: PodClass
    key: Hashable
    pods: dict[str, Pod] = field(default_factory=dict)
    message: str = ""
    far_sighted: bool = False
    """A cluster-wide filter has had a say, so a change in one place may open a node elsewhere."""
    looked_everywhere: bool = False
    """In the latest probe."""
    misfit: bool = False
    """Every node fails a filter that ignores its pods, so only a change to a node can help."""

    def __post_init__(self) -> None:
        filters = self.cls.filters
        self.fit = next((query for query in filters if isinstance(query.step.rule, Fit)), None)
        self.local = [query for query in filters if query.step.local]
        self.cluster_wide = [query for query in filters if not query.step.local]


@dataclass
class Changes:
    nodes: set[str] = field(default_factory=set)
    """The names of nodes that changed, or on which room came free."""
    pods: dict[Hashable, tuple[Pod, int]] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    topology: bool = False
    new_term_key: bool = False

    def note(self, old: Record | None, new: Record | None) -> None:
        for record in filter(None, (old, new)):
            self.records.append(record)
            if isinstance(record, Node):
                self.nodes.add(record.name)
                self.topology |= not (
                    isinstance(old, Node)
                    and isinstance(new, Node)
                    and (old.labels, old.taints) == (new.labels, new.taints)
                )

    def __bool__(self) -> bool:
        return bool(self.nodes or self.pods or self.records or self.new_term_key)


class _Sample:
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
        """As much of each resource as any of the nodes has free. It settles most groups."""

    def passing(self, local: list[Query]) -> list[int]:
        """The rows, in the real table, that pass these node-local filters."""
        infos = self._table.infos
        if len(infos) <= FEW_ROWS:
            return [info.row for info in infos if not any(q.on_node(info) for q in local)]
        mask = np.ones(len(infos), np.bool_)
        for query in local:
            if query.key not in self._passes:
                self._passes[query.key] = query.on_rows(self._table, np.arange(len(infos))) == 0
            mask &= self._passes[query.key]
        return [infos[i].row for i in mask.nonzero()[0].tolist()]


class Probe:
    def __init__(self, world: World, preemption: Preemption, changes: Changes) -> None:
        self._world, self._preemption, self._changes = world, preemption, changes
        self._round = Round(world)
        rows = (world.table.row_of.get(name) for name in changes.nodes)
        self._rows = [row for row in rows if row is not None and self._round.live[row]]
        self._samples: dict[int | None, _Sample] = {}
        self._nodes_changed = any(isinstance(record, Node) for record in changes.records)
        self._hints: dict[Hashable, bool] = {}

    def prospect(self, group: Group) -> Prospect:
        group.looked_everywhere = False
        if group.misfit and not self._nodes_changed:
            return Prospect.NONE
        if group.message == NO_NODES:
            return Prospect.ROOM if self._world.table.count else Prospect.NONE
        if group.cls.rejection:
            return Prospect.NONE
        try:
            if group.misfit:
                static = [query for query in group.local if not query.step.dynamic]
                group.misfit = not self._sample(None).passing(static)
            if group.far_sighted and any(map(self._hinted, group.cluster_wide)):
                group.looked_everywhere = True
                return self._anywhere(group)
            return self._on_changed_rows(group) if self._rows else Prospect.NONE
        except RuledOut as out:
            group.far_sighted = True
            # A new reason is worth an attempt, since the pod's status shows the old one.
            return Prospect.NONE if f": {out}." in group.message else Prospect.ROOM
        except Exception:  # the attempt will meet it again, and report it
            return Prospect.ROOM

    def _hinted(self, query: Query) -> bool:
        hint = self._hints.get(query.key)
        if hint is None:
            rule, cluster, changes = query.step.rule, self._world.cluster, self._changes
            assert isinstance(rule, ClusterFilter)
            hint = self._hints[query.key] = (
                changes.topology
                or any(rule.may_be_helped_by(query.input, cluster, r) for r in changes.records)
                or any(
                    rule.may_be_helped_by_pod(query.input, cluster, pod, sign)
                    for pod, sign in changes.pods.values()
                )
            )
        return hint

    def _sample(self, without_below: int | None) -> _Sample:
        if without_below not in self._samples:
            world = self._world
            infos = [world.table.infos[row] for row in self._rows]
            if without_below is not None:
                infos = [world.shadows.without_lower(row, without_below) for row in self._rows]
            self._samples[without_below] = _Sample(infos)
        return self._samples[without_below]

    def _on_changed_rows(self, group: Group) -> Prospect:
        cls = group.cls
        sample = self._sample(cls.priority if self._preemption.is_possible(cls) else None)
        if group.fit and group.fit.on_node(sample.roomiest):
            return Prospect.NONE
        if not (rows := sample.passing(group.local)):
            return Prospect.NONE
        group.far_sighted = True
        return self._try(Judge(cls, self._round), rows)

    def _anywhere(self, group: Group) -> Prospect:
        judge = Judge(group.cls, self._round)
        view = View(group.cls, self._round)
        if len(view.feasible(judge)):
            return Prospect.ROOM
        if is_ruled_out(group.message):
            return Prospect.ROOM  # no longer, so the pod's status is out of date
        if not self._preemption.is_possible(group.cls):
            return Prospect.NONE
        rows = self._preemption.with_victims(
            view.diagnose(judge, "").resolvable, group.cls.priority
        )
        return self._try(judge, judge.screen(rows, evicted=True)[0].tolist())

    def _try(self, judge: Judge, rows: list[int]) -> Prospect:
        if len(rows) > _MAX_TRIALS and judge.checks:
            return Prospect.ROOM
        if any(not judge.verdict(row) for row in rows):
            return Prospect.ROOM
        preemption = self._preemption
        if preemption.is_possible(judge.cls) and any(preemption.helps(judge, r) for r in rows):
            return Prospect.PREEMPTION
        return Prospect.NONE

    def nomination_settled(self, pod: Pod, cls: PodClass) -> bool:
        """Whether the pod has anything better to do than to wait for its victims."""
        world = self._world
        with world.nominations.lifted(pod) as node:
            if not world.nominations.awaits_victims(pod, node):
                return True
            row = world.table.row_of[node]
            try:
                if not self._round.live[row]:
                    return True
                verdict = Judge(cls, self._round).verdict(row)
                return not (verdict and verdict.query.resolvable(verdict.code))
            except (RuledOut, PluginError):
                return True
