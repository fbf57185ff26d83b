"""Limits on what a unit may have, wherever it would go, such as a quota."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from workers.framework.evictions import Demand, Victims
from workers.framework.extension import Extension, Rejected
from workers.framework.statements import Debit, Statement
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.holds import Entitlement
from workers.state.pod_index import Placement


class Gauge(Hashable, Protocol):
    """How much of something is to be had. Units that wait on equal gauges share one reading."""

    def read(self, cluster: Cluster) -> int: ...


class Shortfall(NamedTuple):
    """A unit is not worth another attempt until the gauge reads this much."""

    gauge: Gauge
    needed: int


Relief = Callable[[int], Iterable[tuple[Placement, int]]]
"""The pods below a priority whose leaving would lessen an excess, each with by how much."""


class OverLimit(Rejected):
    """A rejection that says what would end it."""

    def __init__(
        self, message: str, until: Sequence[Shortfall], excess: int, relief: Relief
    ) -> None:
        super().__init__(message)
        self.until = until
        """Any one of these may do."""
        self.excess, self.relief = excess, relief


class Limit(Extension, ABC):
    """Stands at `filter`, and is asked about a whole unit before any node is looked at.

    Gauges are read when its `wake_token` moves.
    """

    def scope_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        """What the pod counts against, such as its queue, or None if it has no limit.

        It is asked for every pod. Pods of one namespace and scope are taken to be treated alike.
        """
        return pod.namespace

    def entitlement(self, demand: Demand, cluster: Cluster) -> Entitlement:
        """It decides whose held room the unit may take."""
        return Entitlement.NONE

    @abstractmethod
    def admit(self, demand: Demand, victims: Victims, cluster: Cluster) -> None:
        """Raises `Rejected`. The unit holds no room yet, and its victims count as gone."""

    def statements(self, cluster: Cluster) -> Iterable[Statement]:
        """Its accounts, each after its parent, for `berth queues`, the status page and metrics."""
        return ()

    def rules_out(self, pods: Sequence[Pod], cluster: Cluster) -> bool:
        """Whether no free room would let a waiting unit start. It then has no place in line."""
        return False

    def debit(self, pods: Sequence[Pod], cluster: Cluster) -> Debit | None:
        """Which of those a waiting unit stands in line for."""
        return None
