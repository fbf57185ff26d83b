"""The devices of one node that could serve one request, each taken alone."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from workers.model.claims import Request
from workers.model.devices import Amounts, Device, qualified
from workers.plugins.devices.catalog import Miss
from workers.plugins.devices.index import Devices
from workers.plugins.devices.pools import Offer, Pool

_EFFECTS_THAT_REPEL = ("NoSchedule", "NoExecute")


class Refusal(Enum):
    """Why a device cannot serve a request, from the furthest miss to the nearest."""

    SELECTOR = auto()
    TOO_SMALL = auto()
    TAINTED = auto()
    HELD = auto()
    NO_CAPACITY = auto()
    NO_COUNTERS = auto()


class Candidate(NamedTuple):
    device: Device
    pool: Pool
    refusal: Refusal | None
    share: Amounts | None = None
    """What it would consume of a device that allows multiple allocations."""
    miss: Miss | None = None

    @property
    def is_among_all(self) -> bool:
        """`All` passes over a device without the capacity, but fails on one that is held whole."""
        return self.refusal not in (Refusal.SELECTOR, Refusal.TOO_SMALL, Refusal.NO_CAPACITY)


def candidates(request: Request, offers: Iterable[Offer], index: Devices) -> Iterator[Candidate]:
    selectors = index.selectors_of(request)
    for offer in offers:
        for device, miss in zip(offer.devices, offer.select(selectors), strict=True):
            if miss:
                yield Candidate(device, offer.pool, Refusal.SELECTOR, miss=miss)
            else:
                yield _judge(request, device, offer.pool, index)


def _judge(request: Request, device: Device, pool: Pool, index: Devices) -> Candidate:
    share = None
    if request.capacity or device.properties.allow_multiple_allocations:
        share = _consumption(request, device)
        if share is None:
            return Candidate(device, pool, Refusal.TOO_SMALL)
        if not device.properties.allow_multiple_allocations:
            share = None
    if device.taints and untolerated(request, device):
        return Candidate(device, pool, Refusal.TAINTED)
    return Candidate(device, pool, _unavailable(request, device, pool, share, index), share)


def _consumption(request: Request, device: Device) -> Amounts | None:
    """None if the device lacks a capacity that is asked for, or its policy rules the amount out."""
    properties = device.properties
    wanted = {qualified(name, properties.driver): value for name, value in request.capacity}
    amounts = []
    for capacity in properties.capacities:
        amount = wanted.pop(qualified(capacity.name, properties.driver), None)
        if properties.allow_multiple_allocations:
            if (amount := capacity.consumed_by(amount)) is None:
                return None
            amounts.append((capacity.name, amount))
        if amount and amount > capacity.value:
            return None
    return None if wanted else tuple(amounts)


def untolerated(request: Request, device: Device) -> list[str]:
    return [
        str(taint)
        for taint in device.taints
        if taint.effect in _EFFECTS_THAT_REPEL
        and not any(taint.is_tolerated_by(toleration) for toleration in request.tolerations)
    ]


def _unavailable(
    request: Request, device: Device, pool: Pool, share: Amounts | None, index: Devices
) -> Refusal | None:
    """Admin access may take a device that is held, but needs its capacity and counters free."""
    if device.id in index.holders:
        held = index.shares_of(device.id)
        if share is not None and None not in held:
            return None if fits(device, [*held, share]) else Refusal.NO_CAPACITY
        if not request.admin_access:
            return Refusal.HELD
    if draws := pool.draws.get(device.id):
        drawn = index.drawn_from(pool)
        if any(drawn[id] + amount > pool.counters.get(id, 0) for id, amount in draws.items()):
            return Refusal.NO_COUNTERS
    return None


def fits(device: Device, shares: Sequence[Amounts | None]) -> bool:
    """Whether the device can serve all of these at once."""
    if None in shares:
        return len(shares) == 1
    left = {capacity.name: capacity.value for capacity in device.properties.capacities}
    for share in shares:
        for name, amount in share or ():
            if name in left:
                left[name] -= amount
    return all(amount >= 0 for amount in left.values())
