"""The Group extension point: pods that are placed in one transaction, or not at all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import structs

from workers.framework.extension import UNSCHEDULABLE, Extension
from workers.framework.limits import Shortfall
from workers.model import Pod, Record
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement
from workers.state.table import Mask, Rows

MAX_GROUP_SIZE = 2000


class PodSet(NamedTuple):
    """Members that belong in one topology domain, such as a rack."""

    uids: Collection[str]
    levels: Sequence[tuple[str, ...]]
    """The node labels that tell its domains apart, the narrowest last. Then each wider level's."""
    required: bool
    anchors: Sequence[int] = ()
    """The rows of the set's pods that are placed already. They fix the domain."""


class PodGroup(NamedTuple):
    name: str
    """Unique among the plugin's groups, and shown to people."""
    members: Sequence[Pod]
    """Pending pods, those that are most wanted first."""
    minimum: int
    """Unless this many of them fit, none is placed."""
    priority: int | None = None
    """With which the members preempt, in place of their own."""
    source: Record | None = None
    """The object that defines the group. If its kind is watched, the leader reads it again."""
    timeout: float = 0
    """Binds are not atomic. For this long, leaders see to it that the rest follow the first."""
    roll_back: bool = False
    """Whether to delete the bound members if the group is still short after that."""
    parts: Sequence[tuple[Collection[str], int]] = ()
    """Minimums within the minimum: of these UIDs, that many. No pod is in two."""
    sets: Sequence[PodSet] = ()
    at_least: Mapping[str, int] = {}
    """Resources that limits must leave it, even if its members ask for less."""
    may_preempt: bool = True
    has_its_minimum: bool = False
    """Enough members are placed already, so these are spare."""


class Rank(NamedTuple):
    """A group's place in the queue, which all its members share."""

    priority: int
    created: float
    name: str
    urgent: bool = False
    """It goes before the others of its priority, and without backoff."""


class GroupProgress(NamedTuple):
    missing: int
    """How many more members must be bound."""
    bound: Sequence[Pod]
    pending: Sequence[Pod]


class Plan(NamedTuple):
    nodes: Mapping[str, str]
    """By members' UIDs."""
    victims: Sequence[Pod]


class GroupTrial(Protocol):
    """Places and removes pods tentatively. The members' own nominations hold no room in it."""

    cluster: Cluster
    only_asking: bool
    """For `berth explain`: nothing will come of the result."""
    awaits_victims: bool
    """Pods that were evicted for a member are still leaving."""

    @property
    def placed(self) -> Mapping[str, str]:
        """Members' nodes, by UID."""

    @property
    def removed(self) -> Sequence[Pod]: ...

    @property
    def has_a_limit(self) -> bool:
        """Whether some `Limit` applies to the group."""

    @property
    def running_out_of_time(self) -> bool: ...

    def fit(self) -> "GroupRefusal | None":
        """Berth's own search: place the minimum on free room, then all other members that fit."""

    def may_evict(self, placement: Placement) -> bool:
        """Whether some policy lets the group evict that pod."""

    def plan_without(
        self, leaves: Callable[[Placement], bool], ends: Callable[[Placement], float]
    ) -> "Plan | None":
        """Where the minimum would fit soonest if such pods left, counting on as few as it can."""

    def nominated_node(self, pod: Pod) -> str: ...

    def admit(self, pods: Sequence[Pod], at_least: Mapping[str, int]) -> None:
        """Raises `Rejected` if a cluster-wide filter could never take them all, as with a quota."""

    def feasible(self, pod: Pod) -> Rows: ...

    def resolvable(self, pod: Pod) -> Rows:
        """For a pod that fits nowhere, the nodes on which removing pods might help."""

    def place(self, pod: Pod, within: Mask | None = None) -> bool: ...

    def make_room(self, pod: Pod, rest: Sequence[Pod], within: Mask | None = None) -> bool:
        """As `place`, removing the victims that PostFilters name. `rest` are still to come."""

    def remove(self, pod: Pod) -> None: ...

    def why_not(self) -> str:
        """Names a member that did not fit, with its FailedScheduling message."""

    def mark(self) -> int: ...

    def roll_back(self, mark: int = 0) -> None: ...


class GroupRefusal(NamedTuple):
    message: str
    reason: str = UNSCHEDULABLE
    nominations: Mapping[str, str] | None = None
    """Nodes by members' UIDs. None leaves them all as they are."""
    victims: Sequence[Pod] = ()
    unannounced: bool = False
    """The nominations hold room, and stay out of the pods' status, where autoscalers look."""
    retry_after: float = 0
    """Seconds after which to try again even if nothing changes."""
    until: Sequence[Shortfall] = ()
    """Sums that would also be worth another attempt."""
    starts_by: float = 0
    """When the room that it keeps will all be free. Units that end by then may use it."""


class Group(Extension, ABC):
    @abstractmethod
    def group_of(self, pod: Pod, cluster: Cluster) -> PodGroup | None:
        """The pods, this one among them, to place in one transaction."""

    def name_of(self, pod: Pod, cluster: Cluster) -> str | None:
        """The name that `group_of` would give, or "" if the pod would be its only member.

        It is asked for every pending pod, so it pays to make it quicker than `group_of`.
        """
        group = self.group_of(pod, cluster)
        return group and group.name

    def place(self, group: PodGroup, trial: GroupTrial) -> GroupRefusal | None:
        """None keeps the trial's placements. A refusal undoes them without trace.

        Evictions are planned only for a group that `trial.fit` has refused.
        """
        return trial.fit()

    def rank(self, pod: Pod, cluster: Cluster) -> Rank | None:
        return None

    def progress(self, name: str, cluster: Cluster) -> GroupProgress | None:
        """For a group with a `timeout`. None if there is no such group any more."""
        return None

    def is_current(self, source: Record, read: Record) -> bool:
        """Whether a decision by `source` stands, now that the API server has shown `read`."""
        return structs.replace(source, resource_version=read.resource_version) == read
