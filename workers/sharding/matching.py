"""Matching devices against selectors on a worker: the leader's side, and the worker's.

A worker gets a device set when it is first asked about it, so a cluster without claims sends none.
It only ever says which selector misses each device. Errors are left to the leader, which must
report them in its own words anyway.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache

from workers.framework.cluster_rules import DeviceFilter
from workers.framework.queries import RuleStep
from workers.model.devices import Properties
from workers.sharding import wire
from workers.state.device_set import DeviceSet, Miss, Misses, Selectors

_SECONDS_AT_MOST = 0.5
"""For one request, of which ordinary selectors need far less. Other pods' work waits behind it."""


class Matching(NamedTuple):
    """Work for the workers, each of which takes the sets of its own shards."""

    step: RuleStep
    selectors: Selectors
    sets: Sequence[DeviceSet]

    def within(self, shards: frozenset[int]) -> "Matching":
        return self._replace(sets=[each for each in self.sets if each.shard in shards])


class MatchSender:
    def __init__(self) -> None:
        self._held: set[DeviceSet] = set()  # by the worker, unless a request was lost

    def request(self, matching: Matching, step: int, shards: frozenset[int]) -> wire.Matching:
        dropped = [each for each in self._held if each.outdated or each.shard not in shards]
        new = [each for each in matching.sets if each not in self._held]
        self._held.difference_update(dropped)
        self._held.update(new)
        return wire.Matching(
            step,
            matching.selectors,
            sets=[each.serial for each in matching.sets],
            new={each.serial: msgspec.json.encode(each.devices) for each in new},
            dropped=[each.serial for each in dropped],
        )

    def accept(self, matching: Matching, replied: Sequence[bytes | None]) -> int:
        """Returns how many devices the worker has matched."""
        if len(replied) != len(matching.sets):
            raise wire.WireError("the reply does not have one result for each device set")
        matched = 0
        for each, packed in zip(matching.sets, replied, strict=True):
            if packed is None:
                self._held.discard(each)  # it may lack the set
                each.learn(matching.selectors, None)
            elif len(packed) != len(each.devices) or max(packed) > len(matching.selectors):
                raise wire.WireError("a result does not fit its device set")
            else:
                each.learn(matching.selectors, _unpack(packed))
                matched += len(packed)
        return matched

    def start_over(self) -> None:
        self._held.clear()


class _OutOfTime(Exception):
    pass


class MatchReplica:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sets: dict[int, DeviceSet] = {}  # by the leader's serial
        self._too_slow: FIFOCache[Selectors, bool] = FIFOCache(64)

    def handle(self, matching: wire.Matching, step: RuleStep) -> list[bytes | None]:
        rule, selectors = step.rule, matching.selectors
        if not isinstance(rule, DeviceFilter):
            raise wire.WireError(f"plugin {step.name} matches no devices")
        self._update(matching)
        results: list[bytes | None] = [None] * len(matching.sets)
        if selectors in self._too_slow or not results:
            return results
        rule.picks("true", Properties(driver=""))  # the first selector loads the runtime
        deadline = self._clock() + _SECONDS_AT_MOST

        def picks_in_time(selector: str, device: Properties) -> bool | str:
            if self._clock() > deadline:
                self._too_slow[selectors] = True
                raise _OutOfTime
            return rule.picks(selector, device)

        with contextlib.suppress(_OutOfTime):  # the leader's time limit will report it
            for position, serial in enumerate(matching.sets):
                if held := self._sets.get(serial):
                    results[position] = _pack(held.match(selectors, picks_in_time))
        return results

    def _update(self, matching: wire.Matching) -> None:
        for serial in matching.dropped:
            self._sets.pop(serial, None)
        for serial, text in matching.new.items():
            try:
                devices = msgspec.json.decode(text, type=tuple[Properties, ...])
            except (msgspec.DecodeError, UnicodeError) as error:
                raise wire.WireError(f"malformed devices: {error}") from None
            self._sets[serial] = DeviceSet(devices)


def _pack(misses: Misses) -> bytes | None:
    """A byte for each device: 0 if it is picked, else the missing selector's number from 1."""
    if any(miss and miss.error for miss in misses):
        return None
    return bytes(miss.selector + 1 if miss else 0 for miss in misses)


@lru_cache(maxsize=1024)
def _unpack(packed: bytes) -> Misses:
    return tuple(Miss(number - 1) if number else None for number in packed)
