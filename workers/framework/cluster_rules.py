"""Rules whose verdict on one node depends on the rest of the cluster. They run on the leader.

Each builds a state when a pod's turn comes, and the state then follows pods that are placed,
nominated or, in a dry run, taken away.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from workers.framework.api import BaseFilter, Floats, Input, Obstacle, Rule
from workers.model import Pod, Record
from workers.state.cluster import Cluster
from workers.state.table import Change, Domains, Ints, Mask, Rows

Checks = Sequence[tuple[int, Mask]]
"""Pairs of a code and the rows that pass. A row fails with the code of the first it misses."""
_FEW_DOMAINS = 8


class State:
    def add(self, pod: Pod, row: int, change: Change) -> None:
        """Follow a pod onto the row, or off it."""

    def outdated_by(self, pod: Pod) -> bool:
        """Whether `add` cannot follow this pod's placement, so that the state must start anew."""
        return False


class FilterState(State):
    def checks(self) -> Checks:
        """Empty if every node passes and would still pass with any pods taken away."""
        raise NotImplementedError

    def reject_row(self, row: int) -> int:
        return next((code for code, passes in self.checks() if not passes[row]), 0)

    def confirm(self, rows: Rows) -> None:
        """These rows pass every filter. Raise if one that it could not judge is among them."""

    def copies(self, rows: Rows) -> Ints | None:
        """About how many such pods each of these rows, which pass, would take. It ranks domains."""
        return None

    def lacks(self, row: int) -> Iterable[str]:
        """What evictions must free on the row besides the pod's requests, as limits name it."""
        return ()

    def held_by(self, pod: Pod) -> int:
        """How much of that a pod holds. It ranks victims."""
        return 0

    def is_clearing(self, row: int) -> bool:
        """Whether pods that have left the row still hold some of that, and soon will not."""
        return False

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        return ()

    def distances(self, rows: Rows) -> Floats | None:
        """As `Advice.distances`. The rows fail with one code. None if they are equally far."""
        return None


class ScoreState(State):
    def scores(self, rows: Rows) -> Ints | None:
        """From 0 to 100 for the feasible rows, or None if the rule has nothing to say."""
        raise NotImplementedError


class ClusterRule(Rule[Input]):
    def is_idle(self, input: Input, cluster: Cluster) -> bool:
        """True promises that its state would have nothing to say, as the cluster is now.

        A rule that has an input for every pod should say so, or it keeps the leader from placing
        any pod from the workers' best nodes alone. Only built-in rules are asked.
        """
        return False


class ClusterFilter(BaseFilter[Input], ClusterRule[Input], ABC):
    @abstractmethod
    def start(self, input: Input, cluster: Cluster) -> FilterState:
        """May raise `Rejected`."""

    def admit(self, pods: Sequence[Pod], at_least: Mapping[str, int], cluster: Cluster) -> None:
        """Raise `Rejected` if no nodes could ever make it pass all these pods of one group."""

    def reacts_to(self, pod: Pod) -> bool:
        """Whether adding that pod could give a state that has no checks something to say."""
        return True

    def may_be_helped_by_pod(
        self, input: Input, cluster: Cluster, pod: Pod, change: Change
    ) -> bool:
        """A finer hint than `woken_by`: whether that pod's move could open another node."""
        return False

    def may_be_helped_by(self, input: Input, cluster: Cluster, record: Record) -> bool:
        """The same for a change to an object that is not a pod."""
        return False


class DeviceFilter(ClusterFilter[Input]):
    """Chooses among devices, which the planner may then free for a pod."""

    def likeness(self, input: Input, cluster: Cluster) -> Hashable:
        """Equal for pods that the same devices would serve."""
        return input


class ClusterScore(ClusterRule[Input], ABC):
    @abstractmethod
    def start(self, input: Input, cluster: Cluster) -> ScoreState: ...


def by_table(raw: Ints, low: int, high: int, formula: Callable[[Ints], Ints]) -> Ints:
    """`formula` of raw scores from `low` to `high`, worked out once for each distinct value."""
    if high - low >= len(raw):
        return formula(raw)
    return formula(np.arange(low, high + 1)).take(raw - low if low else raw)


class DomainCounts:
    """A sum for each domain of a topology. Nodes outside every domain add to none."""

    def __init__(self, domains: Domains) -> None:
        self.codes = domains.codes
        self.counts = np.zeros(domains.size, np.int64)
        self._masks: dict[bytes, Mask] = {}

    def add(self, row: int, amount: int) -> None:
        if code := self.codes.item(row):
            self.counts[code] += amount

    def add_rows(self, amounts: Ints) -> None:
        rows = (amounts != 0).nonzero()[0]
        np.add.at(self.counts, self.codes.take(rows), amounts.take(rows))
        self.counts[0] = 0

    def rows_with_at_most(self, count: int) -> Mask:
        passing = self.counts <= count
        if len(passing) > _FEW_DOMAINS:
            return passing.take(self.codes)
        # Zones take turns at being full, so the same few masks come round again.
        key = passing.tobytes()
        if (mask := self._masks.get(key)) is None:
            mask = self._masks[key] = passing.take(self.codes)
        return mask

    def at(self, row: int) -> int:
        count: int = self.counts.item(self.codes.item(row))
        return count
