"""Placing one pod from the workers' best nodes, at a cost that does not grow with the cluster.

Each worker lists the best nodes of its shards for that pod, in order. The leader judges only the
nodes that have changed since, and the first few of each list that have not. No other node can be
among the best: it is as it was, and so still ranks below those of its list.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workers.engine.classes import PodClass
from workers.framework.cluster_rules import ClusterRule
from workers.framework.queries import RuleStep
from workers.state.cluster import Cluster
from workers.state.shards import ALL_SHARDS
from workers.state.table import Mask, Rows

RANKED = 3
"""How many nodes a decision names: the winner and its closest rivals."""
Ladder = tuple[Sequence[int], bool]
"""Of the feasible nodes that share their raw values in every normalised score, the positions of
the best, in order. Then whether those are all of them."""


class Listing(NamedTuple):
    """One worker's answer, as of a clock of the table's changes."""

    shards: frozenset[int]
    rows: Rows
    """By position."""
    positions: Rows
    """By row, with -1 for the rows of other shards and for one beyond the last."""
    clock: int
    ladders: Sequence[Ladder]
    feasible: int
    fits: bytes
    """A bit for each position, or nothing if all fit."""

    def feasible_but_for(self, rows: Rows) -> int:
        positions = self.positions.take(rows, mode="clip")
        if not self.fits:
            return self.feasible - int(np.count_nonzero(positions >= 0))
        positions = positions[positions >= 0]
        bits = np.frombuffer(self.fits, np.uint8).take(positions >> 3) & (128 >> (positions & 7))
        return self.feasible - int(np.count_nonzero(bits))


class Contenders(NamedTuple):
    rows: Rows
    """In order. The pod's best nodes are among them."""
    listed: list[int]
    """Those of them that a worker has found feasible, and that have not changed since."""
    feasible_elsewhere: int


@dataclass(eq=False, slots=True)
class Shortlist:
    """A question to the workers about one pod, and their answers so far."""

    cls: PodClass
    new_steps: frozenset[RuleStep]
    """Those whose queries are new, so that the leader has no values for them."""
    tie_key: int
    ahead: int
    """How many pods may be placed before this one's turn."""
    listings: list[Listing] = field(default_factory=list)

    def is_for(self, cls: PodClass) -> bool:
        """The pod may have been prepared again since, with other inputs."""
        return cls is self.cls or _keys(cls) == _keys(self.cls)

    def contenders(self, cluster: Cluster, live: Mask, held: Rows | None) -> Contenders | None:
        """None if no list is of use. `held` are rows that a worker could not judge."""
        journal, layout = cluster.table.changes, cluster.layout
        clock = min([listing.clock for listing in self.listings], default=journal.clock)
        doubtful, passed_over = journal.array_since(clock), set[int]()
        if held is not None:
            doubtful, passed_over = np.union1d(doubtful, held), set(held.tolist())
        listed: list[int] = []
        covered, feasible = frozenset[int](), 0
        for listing in self.listings:
            if covered.isdisjoint(listing.shards):  # they may have been dealt anew in between
                found = _best_unchanged(listing, journal.touched_at, clock, passed_over)
                if found is not None:
                    listed += found
                    covered |= listing.shards
                    feasible += listing.feasible_but_for(doubtful)
        if not covered:
            return None
        rows = np.concatenate((doubtful[live.take(doubtful)], np.array(listed, np.intp)))
        if len(covered) < len(ALL_SHARDS):
            rows = np.union1d(rows, layout.rows(ALL_SHARDS - covered))
        rows.sort()
        return Contenders(rows, listed, feasible - len(listed))


def _keys(cls: PodClass) -> list[object]:
    return [cls.pipeline, *[query.key for query in cls.filters + cls.scores]]


def _best_unchanged(
    listing: Listing, touched_at: Sequence[int], clock: int, held: Collection[int]
) -> list[int] | None:
    """The first few of each ladder. None if one is used up, so that an unlisted node may win."""
    found: list[int] = []
    for best, whole in listing.ladders:
        enough = len(found) + RANKED
        for position in best:
            row = listing.rows.item(position)
            if touched_at[row] <= clock and row not in held:
                found.append(row)
                if len(found) == enough:
                    break
        else:
            if not whole:
                return None
    return found


def can_be_shortlisted(cls: PodClass, cluster: Cluster) -> bool:
    """Whether two nodes' order depends on those two alone, once they are on one ladder.

    Built-in scores are normalised by the highest raw value only. An outside plugin promises no
    such thing, and may be too slow for the leader to run on every node that has changed.
    """
    for query in cls.filters + cls.scores:
        step = query.step
        if step.external:
            return False
        if not step.local:
            assert isinstance(step.rule, ClusterRule)
            if not step.call(step.rule.is_idle, query.input, cluster):
                return False
    return True
