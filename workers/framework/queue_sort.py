"""The QueueSort extension point: a unit's lane in activeQ, and which lane goes next.

Within a lane, units are in priority order. A plugin decides only between its own lanes, and what
comes out of different plugins is merged in priority order again.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from workers.framework.extension import Extension
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.cluster import Cluster


class QueuedUnit(Struct, frozen=True, order=True, gc=False):
    place: Any
    """Sorts by priority, then age. No two units have the same."""
    unit: Unit
    pods: Collection[Pod]


class Lane:
    """The units that wait in one lane. Only the first can be seen."""

    __slots__ = ("_behind", "head", "name")

    def __init__(self, name: str, units: Iterable[QueuedUnit]) -> None:
        self.name = name
        self._behind = iter(units)
        self.head = next(self._behind, None)
        """None once the lane is empty."""

    def advance(self) -> None:
        """For Berth to call, once it has taken the head."""
        self.head = next(self._behind, None)


class QueueSort(Extension, ABC):
    woken_by = ()

    @abstractmethod
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        """The name of the unit's lane, asked each time that it is queued.

        The last enabled plugin that names a lane gets the unit. "" names none, and a unit
        without one waits in the common lane.
        """

    def turns(self, lanes: Sequence[Lane], cluster: Cluster) -> Iterator[Lane]:
        """For one batch, yield the lane that goes next, again and again. Berth takes its head.

        The cluster does not show a unit's requests until the batch is placed. So charge each head
        as you yield it, or the order will depend on the batch size. Whatever is left when this
        ends goes in priority order.
        """
        return iter(())
