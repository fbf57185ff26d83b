"""The unit: what starts together. It is all that is queued, tried, parked, woken and backed off."""

from typing import NamedTuple

from workers.model import Pod


class Unit(NamedTuple):
    """A lone pod, a group's minimum, or one member beyond that. All its pods give an equal one."""

    key: str
    """A lone pod's UID, or the group's name."""
    namespace: str
    priority: int
    created: float
    name: str
    urgent: bool = False
    """It goes before the others of its priority, and without backoff."""

    @classmethod
    def alone(cls, pod: Pod) -> "Unit":
        return cls(pod.uid, pod.namespace, pod.priority, pod.created, pod.name)
