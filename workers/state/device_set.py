"""What selectors make of a slice's devices. The leader and the workers share this code."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from workers.model.devices import Properties

_REMEMBERED = 64
_serials = itertools.count()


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

    __slots__ = ("_own", "_replied", "devices", "outdated", "serial", "shard")

    def __init__(self, devices: tuple[Properties, ...], shard: int = 0) -> None:
        self.devices, self.shard = devices, shard
        self.serial = next(_serials)
        self.outdated = False
        self._own: dict[Selectors, Misses] = {}
        self._replied: dict[Selectors, Misses | None] = {}

    def match(self, selectors: Selectors, picks: Picks) -> Misses:
        """In this process. Requests of one class share the work of its selectors."""
        if not selectors:
            return (None,) * len(self.devices)
        if (misses := self._own.get(selectors)) is None:
            earlier, last = self.match(selectors[:-1], picks), len(selectors) - 1
            misses = tuple(
                miss or _miss(last, picks(selectors[last], device))
                for miss, device in zip(earlier, self.devices, strict=True)
            )
            _remember(self._own, selectors, misses)
            self._replied.pop(selectors, None)
        return misses

    def replied(self, selectors: Selectors) -> Misses | None:
        """What a worker has said, unless the leader knows for itself."""
        return self._replied.get(selectors)

    def learn(self, selectors: Selectors, misses: Misses | None) -> None:
        """None if the worker leaves the set to the leader. It is then not asked again."""
        if selectors not in self._own:
            _remember(self._replied, selectors, misses)

    def is_unmatched(self, selectors: Selectors) -> bool:
        return selectors not in self._own and selectors not in self._replied


def _miss(position: int, picked: bool | str) -> Miss | None:
    return None if picked is True else Miss(position, picked or "")


def _remember(cache: dict[Selectors, V], selectors: Selectors, value: V) -> None:
    if len(cache) >= _REMEMBERED:
        del cache[next(iter(cache))]
    cache[selectors] = value
