"""Sums of resources, in which a claim's devices count once however many pods share it."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from workers.model import format_quantity
from workers.model.requests import Resources
from workers.plugins import Change

Claim = tuple[str, Resources]
"""Its key and its devices."""


class Charge(NamedTuple):
    """What one pod counts for."""

    resources: Resources
    claims: tuple[Claim, ...] = ()

    @property
    def in_all(self) -> Resources:
        """A resource may be in it more than once."""
        return (
            sum((devices for _, devices in self.claims), self.resources)
            if self.claims
            else self.resources
        )

    def get(self, resource: str) -> int:
        return sum([amount for name, amount in self.in_all if name == resource])


class Amounts(dict[str, int]):
    """By resource. It has no zeros."""

    __slots__ = ()

    def __missing__(self, resource: str) -> int:
        return 0

    def add(self, resources: Iterable[tuple[str, int]], times: int = 1) -> None:
        for resource, amount in resources:
            if total := self.get(resource, 0) + times * amount:
                self[resource] = total
            else:
                self.pop(resource, None)


NOTHING = Amounts()


class Tally(Amounts):
    """The sum of some charges."""

    __slots__ = ("_users",)

    def __init__(self) -> None:
        self._users: dict[Claim, int] = {}

    @classmethod
    def of(cls, charges: Iterable[Charge]) -> Self:
        tally = cls()
        for charge in charges:
            tally.count(charge, Change.ADD)
        return tally

    def count(self, charge: Charge, change: Change) -> Resources:
        """Returns what it has added or taken away."""
        moved = charge.resources
        for claim in charge.claims:
            before = self._users.pop(claim, 0)
            if after := before + change:
                self._users[claim] = after
            if not (before and after):
                moved += claim[1]
        self.add(moved, change)
        return moved

    def added_by(self, charges: Iterable[Charge]) -> Amounts:
        new = Amounts()
        claims: set[Claim] = set()
        for charge in charges:
            new.add(charge.resources)
            claims.update(charge.claims)
        for claim in claims:
            if claim not in self._users:
                new.add(claim[1])
        return new

    def freed_by(self, charges: Iterable[Charge]) -> Amounts:
        gone = Tally.of(charges)
        for claim, users in gone._users.items():
            if users < self._users.get(claim, 0):
                gone.add(claim[1], Change.REMOVE)
        return gone


def most_of(one: Amounts, other: Amounts) -> Amounts:
    return Amounts({name: max(one[name], other[name]) for name in one.keys() | other.keys()})


def describe(amounts: Mapping[str, int], resources: Iterable[str]) -> str:
    shown = (f"{format_quantity(name, amounts.get(name, 0))} {name}" for name in sorted(resources))
    return ", ".join(shown)


def describe_use(used: Amounts, held: Amounts, resources: Collection[str]) -> str:
    holds = any(held[name] for name in resources)
    return f"uses {describe(used, resources)}" + f" and holds {describe(held, resources)}" * holds
