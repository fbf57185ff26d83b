"""Spares a lone pod the dry runs on nodes that cannot beat the best one so far.

The least that evictions can harm a node is to take one pod: the youngest of its lowest priority.
So nodes are tried in that order, until one does no more harm than the next could at best.
"""

import math

import numpy as np

from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning.evictable import Evictable, Harm, started
from workers.model import HUGE
from workers.state.cluster import Cluster
from workers.state.table import Ints, NodeInfo, Rows

Ranked = tuple[Harm, int, int]
"""A harm, the row's turn among those of equal harm, and the row."""


def is_bounded(attempt: FailedAttempt, evictable: Evictable) -> bool:
    """Whether priority alone picks the victims, and only the least harmful node is of interest."""
    return (
        evictable.as_kube_scheduler
        and not evictable.rules.active
        and all(permit.only is None for permit in evictable.permits)
        and not (attempt.consultation or attempt.cluster.has_a_limit(attempt.pod))
    )


class Prospects:
    """Rows that have had no dry run, by the least harm that one could find."""

    def __init__(self, cluster: Cluster, rows: Rows) -> None:
        """The rows are in the order of their turns, which count from 1."""
        self._rows = rows
        self._priorities = cluster.lowest_priorities().take(rows)
        self._starts = _latest_starts(cluster).take(rows)
        self._left: list[int] = np.lexsort((-self._starts, self._priorities))[::-1].tolist()

    def take_if_better(self, rival: Ranked | None) -> Ranked | None:
        if not self._left:
            return None
        i = self._left[-1]
        priority, start = self._priorities.item(i), self._starts.item(i)
        least = Harm(
            highest_priority=priority,
            pods_by_priority=priority + 2**31,
            pods=1,
            not_spare=1,
            work_lost=-math.inf if start == HUGE else -start,
        )
        ranked = least, i + 1, self._rows.item(i)
        if rival and rival < ranked:
            return None
        self._left.pop()
        return ranked


def _latest_starts(cluster: Cluster) -> Ints:
    """By row, of its pods of the lowest priority."""

    def latest(info: NodeInfo) -> int:
        ranks = ((-each.priority, started(each.pod)) for each in cluster.pods.on(info.row))
        _, start = max(ranks, default=(0, 0))
        return math.ceil(min(start, HUGE))

    return cluster.table.column("latest start", latest, cluster.table.changes)
