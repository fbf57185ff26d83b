"""Rules whose verdict on one node depends on the rest of the cluster. They run on the leader.

Each builds a state when a pod's turn comes, and the state then follows pods that are placed,
nominated or, in preemption's trials, taken away.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from workers.model import Pod, Record
from workers.plugins.api import Gate, Input, Obstacle, Rule
from workers.plugins.cluster import Cluster
from workers.plugins.table import Domains, Ints, Mask, Rows

Checks = Sequence[tuple[int, Mask]]
"""Pairs of a code and the rows that pass. A row fails with the code of the first it misses."""


class FilterState(ABC):
    reads_storage: ClassVar[bool] = False
    """Such a state is built anew after a pod with volumes is placed."""

    @abstractmethod
    def checks(self) -> Checks:
        """Empty if every node passes and would still pass with any pods taken away."""

    def reject_row(self, row: int) -> int:
        return next((code for code, passes in self.checks() if not passes[row]), 0)

    def add(self, pod: Pod, row: int, sign: int) -> None:  # noqa: B027
        """Follow a pod onto the row, or with a sign of -1 off it."""

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        return ()


class ScoreState(ABC):
    @abstractmethod
    def scores(self, rows: Rows) -> Ints | None:
        """From 0 to 100 for the feasible rows, or None if the rule has nothing to say."""

    @abstractmethod
    def add(self, pod: Pod, row: int, sign: int) -> None: ...


class ClusterFilter(Gate[Input], ABC):
    @abstractmethod
    def start(self, input: Input, cluster: Cluster) -> FilterState:
        """May raise `Rejected`."""

    def may_be_helped_by_pod(self, input: Input, cluster: Cluster, pod: Pod, sign: int) -> bool:
        """Whether that pod's arrival or departure could open a node other than its own."""
        return False

    def may_be_helped_by(self, input: Input, cluster: Cluster, record: Record) -> bool:
        """The same for a change to an object that is neither a pod nor a node."""
        return False


class ClusterScore(Rule[Input], ABC):
    @abstractmethod
    def start(self, input: Input, cluster: Cluster) -> ScoreState: ...


class DomainCounts:
    """A sum for each domain of a topology. Nodes outside every domain add to none."""

    def __init__(self, domains: Domains) -> None:
        self.codes = domains.codes
        self.counts = np.zeros(domains.size, np.int64)

    def add(self, row: int, amount: int) -> None:
        if code := self.codes.item(row):
            self.counts[code] += amount

    def add_rows(self, amounts: Ints) -> None:
        self.counts += np.bincount(self.codes, amounts, len(self.counts)).astype(np.int64)
        self.counts[0] = 0

    def at(self, row: int) -> int:
        count: int = self.counts.item(self.codes.item(row))
        return count
