"""The extension points around filtering and scoring. All of them run on the leader.

For one pod they are called in this order: PreEnqueue, Group, the filters and scores, and then
either Reserve and PreBind, or PostFilter. None does I/O: writes are returned as data.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from workers.framework.claim_writes import ClaimWrite
from workers.framework.cluster_rules import FilterState
from workers.framework.evictions import ANY_PRIORITY
from workers.framework.extension import Extension
from workers.model import Pod, Record
from workers.state.cluster import Cluster
from workers.state.table import Mask, Rows


class Held(NamedTuple):
    """A gate whose `reason` goes into the pod's PodScheduled condition."""

    reason: str
    message: str


class PreEnqueue(Extension, ABC):
    @abstractmethod
    def pre_enqueue(self, pod: Pod, cluster: Cluster) -> str | Held | None:
        """Why the pod is not yet worth trying. Every replica asks, whenever the pod changes."""

    def warning(self, pod: Pod, cluster: Cluster) -> str:
        """Something that the pod asks for and will not get. It becomes an event."""
        return ""


class Write(Protocol):
    """A JSON merge patch, which fails unless its target is still the same object."""

    @property
    def target(self) -> Record: ...

    @property
    def patch(self) -> Mapping[str, Any]: ...

    @property
    def subresource(self) -> str: ...

    @property
    def same_version(self) -> bool:
        """Whether the target must also have the resourceVersion at which it was read."""


class Patch(Struct, frozen=True):
    """The plain `Write`."""

    target: Record
    patch: Mapping[str, Any]
    subresource: str = ""
    same_version: bool = True


class Reserve(Extension, ABC):
    """Holds more than room for a pod. What it holds in memory ends with the leader's term."""

    @abstractmethod
    def reserve(
        self, pod: Pod, node: str, state: FilterState | None, cluster: Cluster
    ) -> Sequence[Write]:
        """The writes to make before the bind. `state` is the plugin's own cluster-wide filter's."""

    def unreserve(self, pod: Pod, cluster: Cluster) -> Sequence[Record]:
        """The pod is bound, deleted or given up. Returns the objects that others may now use."""
        return ()


class Ready(Struct, frozen=True):
    """The pod may be bound."""


class Waiting(Struct, frozen=True):
    what: str
    """Follows "waiting for"."""
    timeout: float = 600
    """Seconds after which the attempt fails, and the pod's room is given up."""
    span: str = "pre-bind"
    """The wait's name in the pod's trace."""
    plugin: str = ""
    """Filled in by the engine."""
    for_claim_write: bool = False
    """The leader hears when such a wait ends, so it need not keep asking."""


class Failure(Struct, frozen=True):
    """The attempt ends in a SchedulerError."""

    message: str


Progress = Ready | Waiting | Failure
READY = Ready()


class PreBind(Extension, ABC):
    @abstractmethod
    def pre_bind(self, pod: Pod, node: str, cluster: Cluster) -> Progress:
        """Asked when the pod is placed, and several times a second while the answer is to wait."""


class Verdict(Protocol):
    """The first filter that a node fails."""

    @property
    def reasons(self) -> tuple[str, ...]: ...

    def __hash__(self) -> int: ...


class DryRun(Protocol):
    """One node, with pods taken off it and put back. Nothing outlasts it."""

    def add(self, pod: Pod) -> None: ...
    def remove(self, pod: Pod) -> None: ...

    def verdict(self) -> Verdict | None:
        """None if the incoming pod would fit now."""


class VictimRules(Protocol):
    """All the profile's rules at once, for one preemptor."""

    def concern(self, victims: Iterable[Pod]) -> bool: ...
    def priority_of(self, victim: Pod) -> int: ...
    def protect(self, victim: Pod) -> bool: ...
    def is_spare(self, victim: Pod) -> bool: ...
    def entailed(self, victims: Sequence[Pod]) -> list[Pod]: ...

    @property
    def active(self) -> bool:
        """False if no rule has anything to say about any pod."""


class NodeVictims(NamedTuple):
    """Those on one node, as an extender sees them."""

    pods: tuple[Pod, ...]
    budget_violations: int


class FailedAttempt(Protocol):
    """A pod that no node fits, with the means to find out what would help."""

    pod: Pod
    cluster: Cluster
    resolvable: Rows
    """The nodes on which removing pods might help."""
    rest: Sequence[Pod] | None
    """For a member of a group, the members that must fit after it. None for any other pod."""

    @property
    def victim_rules(self) -> "VictimRules": ...

    @property
    def awaits_victims(self) -> bool:
        """The pod is nominated to one of those nodes, and its victims there are still leaving."""

    @property
    def running_out_of_time(self) -> bool: ...

    @property
    def needs_review(self) -> bool:
        """An extender has a say in the pod's victims, so candidates must go through `review`."""

    def review(self, candidates: Mapping[str, NodeVictims]) -> Mapping[str, NodeVictims]:
        """By node, the candidates that are left, perhaps with other victims."""

    def rejected_by(self, plugin: str) -> Rows:
        """The nodes for which this plugin's filter was the first to fail."""

    def dry_run(self, row: int) -> AbstractContextManager[DryRun]: ...

    def screen(self, rows: Rows) -> tuple[Rows, Mapping[Verdict, int]]:
        """Quickly drop and count rows that fail even without their pods of lower priority."""

    def shuffled(self, rows: Rows) -> Rows:
        """In the pod's own random order, which the seed fixes."""

    def repeatable(self) -> tuple[Hashable, Mask]:
        """A key, and the rows on which dry runs under that key agree until the row changes."""


class PostFilterResult(NamedTuple):
    node: str | None = None
    """The node to nominate. "" withdraws the pod's nomination, and None leaves it alone."""
    victims: tuple[Pod, ...] = ()
    message: str = ""
    """Added to the FailedScheduling message."""
    unfinished: bool = False
    """It ran out of time, so the pod is to be tried again even if nothing changes."""
    note: str = ""
    """As `message`, from a plugin that does not look for victims."""
    claim_writes: tuple[ClaimWrite, ...] = ()


class PostFilter(Extension, ABC):
    """For a remedy of the plugin's own. To say who may be evicted, write an `EvictionPolicy`."""

    @abstractmethod
    def post_filter(self, attempt: FailedAttempt) -> PostFilterResult:
        """Changes nothing. The first plugin that names a node is the last to be asked."""

    def victims_below(self, pod: Pod, cluster: Cluster) -> int | None:
        """Its victims have less than this priority. None if it would evict no pod for this one.

        A parked pod is woken when a node changes so that it would fit there without such pods.
        """
        return ANY_PRIORITY


class StatusWriter(Extension, ABC):
    @abstractmethod
    def writes(self, cluster: Cluster) -> Iterable[Write]:
        """What would bring objects' status up to date. Asked again until nothing is left."""
