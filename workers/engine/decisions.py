"""What the engine says about a pod."""

from collections.abc import Mapping

from msgspec import Struct

from workers.model import Pod
from workers.state.storage import VolumeWrite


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
    waits_for_volumes: bool = False
    volume_writes: tuple[VolumeWrite, ...] = ()


class Unschedulable(Struct, frozen=True):
    """No node fits. The pod is parked until a change could help it."""

    pod: Pod
    message: str
    plugins: frozenset[str]
    nominated_node: str | None = None
    """None keeps the pod's nomination, and "" clears it."""
    victims: tuple[Pod, ...] = ()
    displaced: tuple[Pod, ...] = ()
    """Pods of lower priority that lose their nomination to the same node."""
    preemption_tried: bool = False


class Failed(Struct, frozen=True):
    """A SchedulerError: more nodes would not help. The pod has lost any nomination."""

    pod: Pod
    message: str


Decision = Placed | Unschedulable | Failed


class Evaluation(Struct, frozen=True):
    """Every node's result, by name."""

    reasons: Mapping[str, tuple[str, ...]]
    """For each rejected node, the reasons of the first filter that it fails."""
    scores: Mapping[str, Mapping[str, int]]
    """For each feasible node, the weighted score of each plugin that did not sit out."""
