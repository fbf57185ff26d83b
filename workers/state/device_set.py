"""What selectors make of a slice's devices."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from workers.model.devices import Properties

_REMEMBERED = 64


class Miss(NamedTuple):
    """The first selector that does not pick a device."""

    selector: int
    error: str = ""


Selectors = tuple[str, ...]
"""Those of a class, then those of a request."""
Misses = tuple[Miss | None, ...]
"""For each device, None if every selector picks it."""
Picks = Callable[[str, Properties], bool | str]
"""Whether a selector picks a device, or else what went wrong."""
V = TypeVar("V")


class DeviceSet:
    """Devices that are matched together. They never change: a changed slice gets a new set."""

    def __init__(self, devices: tuple[Properties, ...]) -> None:
        self.devices = devices
        self._own: dict[Selectors, Misses] = {}

    def match(self, selectors: Selectors, picks: Picks) -> Misses:
        """Requests of one class share the work of its selectors."""
        if not selectors:
            return (None,) * len(self.devices)
        if (misses := self._own.get(selectors)) is None:
            earlier, last = self.match(selectors[:-1], picks), len(selectors) - 1
            misses = tuple(
                miss or _miss(last, picks(selectors[last], device))
                for miss, device in zip(earlier, self.devices, strict=True)
            )
            _remember(self._own, selectors, misses)
        return misses


def _miss(position: int, picked: bool | str) -> Miss | None:
    return None if picked is True else Miss(position, picked or "")


def _remember(cache: dict[Selectors, V], selectors: Selectors, value: V) -> None:
    if len(cache) >= _REMEMBERED:
        del cache[next(iter(cache))]
    cache[selectors] = value
