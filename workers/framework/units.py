"""The unit: what starts together. It is all that is queued, tried, parked, woken and backed off."""

from typing import NamedTuple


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
