"""How the state announces its changes."""

from workers.model import Pod, Record
from workers.state.pod_index import Placement
from workers.state.table import Change


class Observer:
    def object_changed(self, old: Record | None, new: Record | None) -> None:
        """An object other than a pod was added, changed or deleted."""

    def pod_moved(self, placement: Placement, change: Change) -> None:
        """A pod began or ceased to take up room on a node."""


class Listener(Observer):
    """Hears of the changes that last."""

    def pending_pod_changed(self, old: Pod, new: Pod | None) -> None:
        """With None, the pod no longer waits: it holds room, is bound, or is gone."""

    def room_freed(self, node: str) -> None:
        """Room on the node is no longer held, or can be had by more preemptors."""

    def hold_ended(self, uid: str) -> None:
        """The pod has lost the room that was kept for it."""
