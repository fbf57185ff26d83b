"""The devices that drivers offer, by pool and by node. Pools are put together when first read."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec import structs

from workers.model import Node
from workers.model.devices import Device, DeviceId, DeviceTaintRule, Reach, ResourceSlice
from workers.plugins.devices.catalog import Catalog, Miss, Selectors

PoolId = tuple[str, str]
CounterId = tuple[PoolId, str, str, str]
"""The pool, the slice that defines the counter set, the set, and the counter."""


class Pool:
    """The slices of a pool's highest generation."""

    def __init__(self, slices: Collection[ResourceSlice], rules: Iterable[DeviceTaintRule]) -> None:
        generation = max(part.generation for part in slices)
        current = sorted((s for s in slices if s.generation == generation), key=lambda s: s.name)
        self.id: PoolId = (current[0].driver, current[0].pool)
        self.complete = len(current) == current[0].slice_count
        self.offers: list[Offer] = []
        self.counters: dict[CounterId, int] = {}
        self.draws: dict[DeviceId, dict[CounterId, int]] = {}
        """For each device that consumes counters."""
        defined_in = {name: part.name for part in current for name in part.counter_sets}
        for part in current:
            self._read_counters(part, defined_in)
        devices = [device for part in current for device in part.devices]
        for rule in rules:
            devices = [_tainted(device, rule) for device in devices]
        self.has_duplicates = len({device.id for device in devices}) < len(devices)
        self.flaw = next(self._flaws(current), "") if self.complete else ""
        """What makes it invalid. The API server checks only one slice at a time."""
        waits = any(device.binding_conditions for device in devices)
        for reach, run in groupby(devices, key=lambda device: device.reach):
            offered, order = tuple(run), (waits, self.id, len(self.offers))
            self.offers.append(Offer(self, reach, offered, order))

    @property
    def is_sound(self) -> bool:
        return self.complete and not self.flaw

    def _flaws(self, slices: list[ResourceSlice]) -> Iterator[str]:
        devices = [device for part in slices for device in part.devices]
        names = Counter(device.id[2] for device in devices)
        # A counter set beside its devices, as in 1.34, belongs to that slice alone.
        sets = Counter(name for part in slices if not part.devices for name in part.counter_sets)
        yield from (f"lists device {name} twice" for name, n in names.items() if n > 1)
        yield from (f"defines counter set {name} twice" for name, n in sets.items() if n > 1)
        consumed = {name for device in devices for name, _ in device.consumes}
        for name in sorted(consumed.difference(*(part.counter_sets for part in slices))):
            yield f"lacks the counter set {name}"
        for draws in self.draws.values():
            for _, _, counter_set, name in sorted(draws.keys() - self.counters.keys()):
                yield f"lacks the counter {name} of {counter_set}"

    def _read_counters(self, part: ResourceSlice, defined_in: dict[str, str]) -> None:
        """A counter set is in the device's own slice in 1.34, and in another one since."""
        for counter_set, amounts in part.counter_sets.items():
            self.counters |= {(self.id, part.name, counter_set, name): n for name, n in amounts}
        for device in part.devices:
            for counter_set, amounts in device.consumes:
                home = (
                    part.name if counter_set in part.counter_sets else defined_in.get(counter_set)
                )
                draws = self.draws.setdefault(device.id, {})
                draws |= {(self.id, home or "", counter_set, name): n for name, n in amounts}


def _tainted(device: Device, rule: DeviceTaintRule) -> Device:
    if not rule.selects(device.id):
        return device
    return structs.replace(device, taints=(*device.taints, rule.taint))


@dataclass(eq=False)
class Offer:
    """Devices of one pool that the same nodes can use."""

    pool: Pool
    reach: Reach
    devices: tuple[Device, ...]
    order: tuple[bool, PoolId, int]
    """Pools with binding conditions are tried last."""
    _listing: tuple[Catalog, range] = field(init=False)
    _last: tuple[Selectors, Sequence[Miss | None]] | None = None

    def list_in(self, catalog: Catalog) -> None:
        properties = (device.properties for device in self.devices)
        self._listing = catalog, catalog.add(properties, self.reach.node_name)

    def select(self, selectors: Selectors) -> Sequence[Miss | None]:
        """For each device, None if every selector picks it."""
        if self._last is None or self._last[0] != selectors:
            catalog, positions = self._listing
            self._last = selectors, catalog.select(selectors, positions)
        return self._last[1]


class Pools:
    def __init__(self) -> None:
        self.by_id: dict[PoolId, Pool] = {}
        self.rules: dict[str, DeviceTaintRule] = {}
        self.outdated: set[PoolId] = set()
        self.catalog = Catalog()
        self._withdrawn = 0
        """How many of the catalog's devices are no longer on offer."""
        self._slices: dict[PoolId, dict[str, ResourceSlice]] = {}
        self._local: dict[str, set[Offer]] = {}
        self._remote: dict[Reach, set[Offer]] = {}

    def slice_changed(self, old: ResourceSlice | None, new: ResourceSlice | None) -> None:
        if old:
            del self._slices[old.driver, old.pool][old.name]
            self.outdated.add((old.driver, old.pool))
        if new:
            self._slices.setdefault((new.driver, new.pool), {})[new.name] = new
            self.outdated.add((new.driver, new.pool))

    def rule_changed(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        if old:
            del self.rules[old.name]
        if new:
            self.rules[new.name] = new
        self.outdated.update(self._slices)

    def rebuild(self, id: PoolId) -> list[Pool]:
        """Returns the pool as it was and as it is, where it exists."""
        slices = self._slices[id]
        new = Pool(slices.values(), self.rules.values()) if slices else None
        if old := self.by_id.pop(id, None):
            for offer in old.offers:
                self._withdrawn += len(offer.devices)
                shelf, key = self._shelf(offer.reach)
                shelf[key].remove(offer)
                if not shelf[key]:
                    del shelf[key]
        if new:
            self.by_id[id] = new
            for offer in new.offers:
                offer.list_in(self.catalog)
                shelf, key = self._shelf(offer.reach)
                shelf.setdefault(key, set()).add(offer)
        else:
            del self._slices[id]
        if 2 * self._withdrawn > len(self.catalog.devices):
            self._start_new_catalog()
        self.outdated.remove(id)
        return [pool for pool in (old, new) if pool]

    def _start_new_catalog(self) -> None:
        self.catalog, self._withdrawn = Catalog(), 0
        for pool in self.by_id.values():
            for offer in pool.offers:
                offer.list_in(self.catalog)

    def _shelf(self, reach: Reach) -> tuple[dict[Any, set[Offer]], Hashable]:
        return (self._local, reach.node_name) if reach.node_name else (self._remote, reach)

    def offers_for(self, node: Node) -> tuple[Offer, ...]:
        """In the order in which to try them."""
        offers = list(self._local.get(node.name, ()))
        for reach, remote in self._remote.items():
            if reach.selector is None or reach.selector.matches(node.name, node.labels):
                offers += remote
        return tuple(sorted(offers, key=lambda offer: offer.order))
