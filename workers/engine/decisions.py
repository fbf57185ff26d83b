"""What the engine says about a pod."""

from collections.abc import Mapping

from msgspec import Struct

from workers.engine.consultation import Question
from workers.framework.claim_writes import ClaimWrite
from workers.framework.evictions import Grounds
from workers.framework.extension import UNSCHEDULABLE
from workers.framework.points import Write
from workers.model import Pod


class GroupRef(Struct, frozen=True):
    """What the leader must know of the group that a pod was decided with. See `PodGroup`."""

    plugin: str
    name: str
    timeout: float = 0
    roll_back: bool = False


class RankedNode(Struct, frozen=True, gc=False):
    node: str
    total: float
    """The weighted mean of the scores, from 0 to 100. A plugin that sat out counts as 0."""
    scores: Mapping[str, int]


class Placed(Struct, frozen=True):
    """The pod holds room on the node from now on."""

    pod: Pod
    node: str
    ranking: tuple[RankedNode, ...]
    """The winner and up to two more. Empty if the pod took its nominated node, unscored."""
    feasible: int
    writes: tuple[Write, ...] = ()
    """What its Reserve plugins ask to have written before the bind."""
    waits: bool = False
    """It must not be bound until its writes are made and `Engine.pre_bind` finds it ready."""
    group: GroupRef | None = None
    was_held: bool = False
    """It has taken room that was held for it."""


class Unschedulable(Struct, frozen=True):
    """Its unit cannot start, and is parked until a change could help it."""

    pod: Pod
    message: str
    plugins: frozenset[str]
    """Those that rejected it. Empty only if there are no nodes."""
    nominated_node: str | None = None
    """None keeps the pod's nomination, and "" clears it."""
    victims: tuple[Pod, ...] = ()
    grounds: Mapping[str, Grounds] = {}
    """By each victim's UID."""
    displaced: tuple[Pod, ...] = ()
    """Pods of lower priority that lose their nominations to it."""
    preemption_tried: bool = False
    reason: str = UNSCHEDULABLE
    """For the pod's PodScheduled condition."""
    retry_after: float = 0
    """Seconds after which to wake it even if nothing changes."""
    claim_writes: tuple[ClaimWrite, ...] = ()
    """What PostFilter plugins ask to have written."""
    group: GroupRef | None = None


class Failed(Struct, frozen=True):
    """A SchedulerError: more nodes would not help. The pod has lost any nomination."""

    pod: Pod
    message: str
    overran: bool = False
    """It used up its time, and would do so again."""


class Gated(Struct, frozen=True):
    """A PreEnqueue plugin holds the pod back again. `Engine.regated` will return it."""

    pod: Pod
    message: str


class Asking(Struct, frozen=True):
    """Extenders must be asked first. Give `Engine.reply` their reply, and place the pod again."""

    pod: Pod
    question: Question
    """All the members of a group wait for the same one."""


class Unfinished(Struct, frozen=True):
    """The unit's plan needs more time. Try it again after others, with no backoff and no report."""

    pod: Pod


Decision = Placed | Unschedulable | Failed | Gated | Asking | Unfinished


class Evaluation(Struct, frozen=True):
    """Every node's result, by name."""

    reasons: Mapping[str, tuple[str, ...]]
    """For each rejected node, the reasons of the first filter that it fails."""
    scores: Mapping[str, Mapping[str, int]]
    """For each feasible node, the weighted score of each plugin that did not sit out."""
