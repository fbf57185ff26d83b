"""Choosing among nodes of equal score, in a way that batches, shards and arrival cannot affect."""

from bisect import bisect_right
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from workers.framework.profile import SchedulerConfig
from workers.model import Pod
from workers.state.shards import Layout
from workers.state.table import Ints, NodeInfo, NodeTable, Rows


def _odd_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True) | 1


def tie_key(seed: int, pod_key: str) -> int:
    return _odd_hash(f"{seed}/{pod_key}")


def tie_rank(seed: int, pod_key: str, node_name: str) -> int:
    """Of tied nodes, the one with the highest rank wins: a multiplicative hash of the three."""
    return tie_key(seed, pod_key) * _odd_hash(node_name) % 2**64


def random_ranks(table: NodeTable, rows: Rows, key: int) -> NDArray[np.uint64]:
    """`tie_rank` for each row, of the pod with that `tie_key`."""
    ranks = table.column("name hash", _name_hash).take(rows)
    ranks *= key
    return ranks.view(np.uint64)


def _name_hash(info: NodeInfo) -> int:
    return _odd_hash(info.node.name)


class Ties:
    def __init__(self, config: SchedulerConfig, table: NodeTable, layout: Layout) -> None:
        self._seed = config.seed
        self.round_robin = config.tie_break == "round-robin"
        self._table, self._layout = table, layout
        self.last_chosen = ""

    def key_of(self, pod: Pod) -> int:
        return tie_key(self._seed, pod.key)

    def random_ranks(self, pod: Pod, rows: Rows) -> NDArray[np.uint64]:
        return random_ranks(self._table, rows, self.key_of(pod))

    def _rotation_ranks(self, rows: Rows) -> Ints:
        """Highest for the first name after the last choice, wrapping around."""
        by_name, infos = self._layout.rows(), self._table.infos
        start = bisect_right(by_name, self.last_chosen, key=lambda row: infos[row].node.name)
        return len(by_name) - (self._layout.positions().take(rows) - start) % len(by_name)

    def best(self, pod: Pod, rows: Rows, totals: Ints, count: int) -> list[tuple[int, int]]:
        """The best nodes' positions in `rows` and totals, winner first. Overwrites `totals`."""
        chosen: list[tuple[int, int]] = []
        count = min(count, len(rows))
        while True:
            total = totals.item(totals.argmax())
            tied = (totals == total).nonzero()[0]
            if len(tied) == 1:
                chosen.append((tied.item(), total))
            else:
                # Feasible rows are in order, so if all are feasible a position is a row.
                rivals = tied if len(rows) == len(self._table.infos) else rows.take(tied)
                ranks = (
                    self._rotation_ranks(rivals)
                    if self.round_robin
                    else self.random_ranks(pod, rivals)
                )
                for _ in range(min(count - len(chosen), len(tied))):
                    top = ranks.argmax()
                    chosen.append((tied.item(top), total))
                    ranks[top] = 0  # below every rank
            if len(chosen) == count:
                return chosen
            totals[tied] = -1
