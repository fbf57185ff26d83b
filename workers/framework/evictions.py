"""Who may be evicted for whom. Plugins say only that: one planner finds the least harmful plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from workers.framework.extension import Extension
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement

ANY_PRIORITY = 2**31
"""Above the priority of every pod."""
SYSTEM_PRIORITY = 2_000_000_000
"""That of system-cluster-critical. Only Kubernetes' own classes reach it."""

Victims = Sequence[Sequence[Pod]]
"""Pods to evict, in sets that go together: a lone pod, or all that is left of a gang."""
Guard = Callable[[Victims, Collection[str]], bool]
"""Whether these may all go, from a node that is short of those resources."""

PREEMPTION, RECLAIM, MOVE, OVERTIME = "preemption", "reclaim", "move", "overtime"


class Grounds(NamedTuple):
    """Why a pod is evicted."""

    cause: str = PREEMPTION
    queue: str = ""
    """The victim's queue or quota."""
    facts: Mapping[str, str] = {}
    """For the victim's trace, such as `victim.used` and `preemptor.share`."""


class Demand(NamedTuple):
    """The pods that must start together, and what they ask for."""

    pods: Sequence[Pod]
    total: Mapping[str, int]
    priority: int
    may_preempt: bool

    @classmethod
    def of(
        cls, pods: Sequence[Pod], at_least: Mapping[str, int] = {}, *, may_preempt: bool = True
    ) -> "Demand":
        """The pods have their unit's priority."""
        total: dict[str, int] = {}
        for pod in pods:
            for name, amount in pod.spec.requests.resources:
                if amount:
                    total[name] = total.get(name, 0) + amount
        total.update(
            (name, least) for name, least in at_least.items() if least > total.get(name, 0)
        )
        may_preempt = may_preempt and all(pod.spec.may_preempt for pod in pods)
        return cls(pods, total, pods[0].priority, may_preempt)

    @property
    def namespace(self) -> str:
        return self.pods[0].namespace


class Permit(NamedTuple):
    """The pods that one policy lets one unit evict."""

    below: int
    """All of them have a lower priority than this."""
    only: Callable[[Placement], bool] | None = None
    """Which of those. Without it, priority is the sole ground, and a `VictimRule` may protect."""
    enough_nodes: Callable[[int], int] = lambda nodes: 100
    """Of this many nodes, how many with a possible plan to compare."""
    cause: str = PREEMPTION
    """For victims' events, traces and metrics."""
    key: Hashable = None
    """While it stays equal, only a change to a node, or `Parked.reopen`, adds to those pods."""
    forfeit: bool = False
    """They have forfeited their protection, so no guard is asked about them."""
    first: Callable[[Placement], bool] | None = None
    """Some of `only`. The others are a last resort, for when no plan can do with these."""


class Parked(Protocol):
    """The units that could not start."""

    def wake(self, uid: str) -> None:
        """Try the pod's unit again."""

    def reopen(self, node: str) -> None:
        """More of the node's pods may be evicted now, though none has changed."""

    def in_queue_order(self, units: Iterable[Sequence[Pod]]) -> Iterator[Sequence[Pod]]: ...


class Remedy(Extension):
    """Helps units that do not fit."""

    def between_batches(self, parked: Parked, cluster: Cluster) -> None:
        """Called while any unit is parked, for what comes with time. See `Cluster.alarm`."""


class EvictionPolicy(Remedy, ABC):
    """Stands at `post_filter`. A plan may take victims from all of a profile's policies."""

    @abstractmethod
    def permit(self, demand: Demand, cluster: Cluster) -> Permit | None:
        """Asked only for a unit that may preempt. Its own hold does not count meanwhile."""

    def keeps_room_from(self, demand: Demand, victims: Sequence[Pod], cluster: Cluster) -> int:
        """The highest priority that must leave the unit's nominated room alone.

        It must cover every victim's, or their replacements would take the room back.
        """
        return demand.priority


class VictimRule(Extension):
    """Has a say in every choice of victims."""

    def is_active(self, cluster: Cluster) -> bool:
        return True

    def concerns(self, victim: Pod, cluster: Cluster) -> bool:
        """Whether any method but `protects` has anything to say about the pod."""
        return False

    def priority_of(self, victim: Pod, cluster: Cluster) -> int | None:
        """The priority that a preemptor must be above, if it is more than the victim's own."""
        return None

    def protects(self, victim: Pod, preemptor: Pod, cluster: Cluster) -> bool:
        """Whether priority alone must not make this pod a victim of that one."""
        return False

    def guard(self, demand: Demand, cluster: Cluster) -> Guard | None:
        """For limits on victims taken together. When it is called they are still on their nodes."""
        return None

    def facts(self, victim: Pod, demand: Demand, cluster: Cluster) -> Mapping[str, str]:
        """What bore on the eviction, for the record. `victim.queue` also labels its metric."""
        return {}

    def size_of(self, victim: Pod, cluster: Cluster) -> int:
        """Of plans with the same highest priority, the one whose victims' sizes add up to least."""
        return 0

    def is_spare(self, victim: Pod, cluster: Cluster) -> bool:
        """Such a pod goes before the others of its priority."""
        return False

    def entailed(self, victims: Sequence[Pod], cluster: Cluster) -> Iterable[Pod]:
        """The pods, on any node, that must go if these do."""
        return ()

    def together(self, victims: Sequence[Pod], cluster: Cluster) -> Iterable[Sequence[Pod]]:
        """`entailed`, in sets that have nothing to do with each other."""
        if entailed := list(self.entailed(victims, cluster)):
            yield [*entailed, *(pod for pod in victims if self.concerns(pod, cluster))]


class WholeGroup(tuple[Pod, ...]):
    """Victims that go together, of whose replacements `needs` can start without the others."""

    needs: int

    @property
    def minimum(self) -> Sequence[Pod]:
        """The smallest, which a quota would be the first to guarantee."""
        if self.needs >= len(self):
            return self
        total = Demand.of(self).total

        def size(pod: Pod) -> float:
            return sum(
                amount / total[name] for name, amount in pod.spec.requests.resources if amount
            )

        return sorted(self, key=size)[: max(self.needs, 1)]
