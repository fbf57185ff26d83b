"""How the state announces its changes."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Self

from workers.model import Pod, Record
from workers.state.pod_index import Placement
from workers.state.table import Change

if TYPE_CHECKING:
    from workers.state.cluster import Cluster


class Observer:
    def object_changed(self, old: Record | None, new: Record | None) -> None:
        """An object other than a pod was added, changed or deleted."""

    def pod_moved(self, placement: Placement, change: Change) -> None:
        """A pod began or ceased to take up room on a node."""


class Index(Observer):
    """What a plugin derives from the cluster. It sees every change, trial placements included."""

    def __init__(self, cluster: "Cluster") -> None:
        self.cluster = cluster

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        """The index has been emptied for a rebuild, and will now hear of everything again.

        Take from `old` what cannot be heard again: choices made for the pods with these UIDs,
        which still hold room, and counters that must not go back.
        """

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """The watch has shown a pod added, changed or gone, whether or not it has a node."""

    def nomination_changed(self, pod: Pod, change: Change) -> None:
        """A pod began or ceased to hold room by a nomination."""

    def settle(self) -> None:
        """A run of changes has ended, and no trial is open. Work that they share belongs here."""


class Listener(Observer):
    """Hears of the changes that last."""

    def pending_pod_changed(self, old: Pod, new: Pod | None) -> None:
        """With None, the pod no longer waits: it holds room, is bound, or is gone."""

    def room_freed(self, node: str) -> None:
        """Room on the node is no longer held, or can be had by more preemptors."""

    def hold_ended(self, uid: str) -> None:
        """The pod has lost the room that was kept for it."""
