"""How nodes divide into shards, and the order in which both ends list a shard's nodes."""

import zlib

import numpy as np

from workers.state.table import ABSENT, NodeTable, Rows

SHARDS = 64
ALL_SHARDS = frozenset(range(SHARDS))


def shard_of(node_name: str) -> int:
    return zlib.crc32(node_name.encode()) % SHARDS


class Layout:
    """The table's rows in the order of node names, which does not depend on arrival."""

    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._membership = -1
        self._rows: dict[frozenset[int], Rows] = {}
        self._positions: dict[frozenset[int], Rows] = {}
        self.last_removal = [0] * SHARDS
        """By shard, the clock of `table.changes` when it last lost a node."""

    def shards(self) -> Rows:
        """Each row's shard."""
        return self._table.column("shard", lambda info: shard_of(info.node.name))

    def rows(self, shards: frozenset[int] = ALL_SHARDS) -> Rows:
        table = self._table
        if self._membership != table.membership or len(self._rows) > 2 * SHARDS:
            names = sorted(info.node.name for info in table.infos if info.node is not ABSENT)
            self._rows = {ALL_SHARDS: np.array([table.row_of[name] for name in names], np.intp)}
            self._positions = {}
            self._membership = table.membership
        rows = self._rows.get(shards)
        if rows is None:
            everything = self._rows[ALL_SHARDS]
            wanted = np.zeros(SHARDS, np.bool_)
            wanted[list(shards)] = True
            rows = self._rows[shards] = everything[wanted[self.shards()[everything]]]
        return rows

    def positions(self, shards: frozenset[int] = ALL_SHARDS) -> Rows:
        """Each row's position in `rows`. It is -1 for other rows, and for one beyond the last."""
        rows = self.rows(shards)
        positions = self._positions.get(shards)
        if positions is None:
            positions = self._positions[shards] = np.full(len(self._table.infos) + 1, -1)
            positions[rows] = np.arange(len(rows))
        return positions
