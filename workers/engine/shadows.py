"""The node table as a pod of some priority must see it, so that filters can run on it whole."""

from dataclasses import dataclass

from workers.engine.nominations import Nominations
from workers.model.base import Pool
from workers.state.cluster import Cluster
from workers.state.table import NodeInfo, NodeTable, Rows

WORTH_A_SHADOW = 32
"""Fewer rows than this are quicker to judge one by one."""


@dataclass
class _Shadow:
    table: NodeTable
    as_of: int
    stale: set[int]


class Shadows:
    def __init__(self, cluster: Cluster, nominations: Nominations) -> None:
        self._cluster, self._nominations = cluster, nominations
        self._shadows: Pool[tuple[int, bool], _Shadow] = Pool(6)

    def without_lower(self, row: int, priority: int) -> NodeInfo:
        info = self._cluster.table.infos[row].copy()
        for placement in self._cluster.pods.on(row):
            if placement.pod.priority < priority:
                info.add(placement.pod, -1)
        return info

    def table(self, rows: Rows, priority: int, *, evicted: bool) -> NodeTable:
        """With the nominees that rank no lower, and if `evicted` without the pods that do.

        It is right for these rows. The others may be out of date.
        """
        real, key = self._cluster.table, (priority, evicted)
        shadow = self._shadows.get(key) or self._shadows.put(
            key, _Shadow(NodeTable(), real.changes.clock, set(range(len(real.infos))))
        )
        shadow.stale.update(real.changes.since(shadow.as_of))
        shadow.as_of = real.changes.clock
        table = shadow.table
        table.infos += real.infos[len(table.infos) :]
        table.row_of, table.count = real.row_of, real.count
        for row in shadow.stale.intersection(rows.tolist()) if shadow.stale else ():
            info = self.without_lower(row, priority) if evicted else real.infos[row].copy()
            for nominee in self._nominations.ahead_of(priority, info.node.name):
                info.add(nominee)
            table.replace(info)
            shadow.stale.remove(row)
        return table
