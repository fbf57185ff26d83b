"""The node table as a pod of some priority must see it, so that filters can run on it whole."""

from dataclasses import dataclass

from cachetools import LRUCache

from workers.state.cluster import Cluster
from workers.state.nominations import Nominations
from workers.state.table import Change, NodeInfo, NodeTable, Rows

WORTH_A_TABLE = 32
"""Fewer rows than this are quicker to filter one by one."""


@dataclass
class _WhatIf:
    table: NodeTable
    as_of: int
    stale: set[int]


class WhatIfTables:
    def __init__(self, cluster: Cluster, nominations: Nominations) -> None:
        self._cluster, self._nominations = cluster, nominations
        self._tables: LRUCache[tuple[int, bool], _WhatIf] = LRUCache(12)

    def without_lower(self, row: int, priority: int) -> NodeInfo:
        info = self._cluster.table.infos[row].copy()
        for placement in self._cluster.pods.on(row):
            if placement.pod.priority < priority:
                info.add(placement.pod, Change.REMOVE)
        return info

    def table(self, rows: Rows, priority: int, *, evicted: bool) -> NodeTable:
        """With the nominees that rank no lower, and if `evicted` without the pods that do.

        It is right for these rows. The others may be out of date.
        """
        real, key = self._cluster.table, (priority, evicted)
        if key not in self._tables:
            everything = set(range(len(real.infos)))
            self._tables[key] = _WhatIf(NodeTable(), real.changes.clock, everything)
        what_if = self._tables[key]
        what_if.stale.update(real.changes.since(what_if.as_of))
        what_if.as_of = real.changes.clock
        table = what_if.table
        table.infos += real.infos[len(table.infos) :]
        table.row_of, table.count = real.row_of, real.count
        for row in what_if.stale.intersection(rows.tolist()) if what_if.stale else ():
            info = self.without_lower(row, priority) if evicted else real.infos[row].copy()
            for nominee in self._nominations.ahead_of(priority, info.node.name):
                info.add(nominee)
            table.replace(info)
            what_if.stale.remove(row)
        return table
