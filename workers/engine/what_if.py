"""The node table as a pod of some priority must see it, so that filters can run on it whole."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from workers.framework.evictions import ANY_PRIORITY
from workers.state.cluster import Cluster
from workers.state.holds import Holds
from workers.state.table import Change, Mask, NodeInfo, NodeTable, Rows

WORTH_A_TABLE = 32
"""Fewer rows than this are quicker to filter one by one."""


@dataclass
class _WhatIf:
    table: NodeTable
    as_of: int
    stale: Mask


class WhatIfTables:
    def __init__(self, cluster: Cluster, holds: Holds) -> None:
        self._cluster, self._holds = cluster, holds
        self._tables: LRUCache[tuple[int | None, int], _WhatIf] = LRUCache(12)

    def without_lower(self, row: int, priority: int) -> NodeInfo:
        info = self._cluster.table.infos[row].copy()
        for placement in self._cluster.pods.on(row):
            if placement.priority < priority:
                info.add(placement.pod, Change.REMOVE)
        return info

    def table(self, rows: Rows, priority: int, below: int | None) -> NodeTable:
        """With the nominees that rank no lower, and without the pods of a priority `below`.

        It is right for these rows. The others may be out of date.
        """
        real = self._cluster.table
        # Priorities with no pod's between them see the same table, however many they are.
        victims_below = None if below is None else _next_up(below, self._cluster.pods.priorities)
        nominees_from = _next_up(priority, self._holds.priorities)
        key = (victims_below, nominees_from)
        if key not in self._tables:
            self._tables[key] = _WhatIf(NodeTable(), real.changes.clock, np.zeros(0, np.bool_))
        what_if = self._tables[key]
        table = what_if.table
        if added := real.infos[len(table.infos) :]:
            table.infos += added
            what_if.stale = np.append(what_if.stale, np.ones(len(added), np.bool_))
        what_if.stale[real.changes.array_since(what_if.as_of)] = True
        what_if.as_of = real.changes.clock
        table.row_of, table.count = real.row_of, real.count
        for row in rows[what_if.stale.take(rows)].tolist():
            if victims_below is None:
                info = real.infos[row].copy()
            else:
                info = self.without_lower(row, victims_below)
            for nominee in self._holds.ahead_of(nominees_from, info.node.name):
                info.add(nominee)
            table.replace(info)
            what_if.stale[row] = False
        return table


def _next_up(priority: int, in_use: Iterable[int]) -> int:
    return min((other for other in in_use if other >= priority), default=ANY_PRIORITY)
