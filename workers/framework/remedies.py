"""Two more remedies for a unit that does not fit: moving other pods, and keeping room."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from workers.framework.evictions import Demand, EvictionPolicy, Permit, Remedy
from workers.framework.groups import GroupRefusal, GroupTrial, PodGroup
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.kept_room import KeptRoom
from workers.state.pod_index import Placement


class RoomKeeper(EvictionPolicy, ABC):
    """Stands at `keep_room`. Its `permit` is asked only in a profile that evicts at all."""

    @abstractmethod
    def keep_room(self, unit: PodGroup, trial: GroupTrial, refusal: GroupRefusal) -> GroupRefusal:
        """The last word on a unit that cannot start and has no victims. It may be a lone pod."""

    def keeps_until(self, pod: Pod, cluster: Cluster) -> float:
        """When the pod's unit must let go of its room, if it knows. A later leader is told."""
        return 0

    def resume(self, pods: Sequence[Pod], room: KeptRoom, cluster: Cluster) -> None:
        """An earlier leader kept this room. It is held again before any unit is decided."""

    def permit(self, demand: Demand, cluster: Cluster) -> Permit | None:
        return None


class Objection(NamedTuple):
    text: str
    """Why a pod may not move. It follows the pod's name."""
    curable: bool = False
    """Its owner could remove it, or time will. `berth explain` then still shows the move."""


class MovePolicy(Remedy, ABC):
    """Stands at `post_filter`, and says which pods may move to open room for a unit.

    Moves are tried before any eviction. The engine finds each pod a destination, holds that for
    its replacement, and breaks no disruption budget.
    """

    @abstractmethod
    def moves_allowed(self, pods: Sequence[Pod], demand: Demand, cluster: Cluster) -> int:
        """How many moves a plan for the unit may have now. With any, the engine searches."""

    @abstractmethod
    def objection(self, placement: Placement, demand: Demand, cluster: Cluster) -> Objection | None:
        """None if the pod may move."""
