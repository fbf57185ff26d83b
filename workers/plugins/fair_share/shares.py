"""Divides an amount between siblings, in integers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Claimant(NamedTuple):
    name: str
    demand: int
    guarantee: int = 0
    deserved: int = 0
    """No less than the guarantee."""
    weight: int = 1
    priority: int = 0


_Round = list[tuple[int, int, int]]
"""Who rises in it, each with its mark and its rate."""


def divide(amount: int, claimants: Sequence[Claimant]) -> list[int]:
    """The shares add up to the lesser of the amount and the demand, and none passes its demand."""
    shares = [0] * len(claimants)
    for marks in _rounds(claimants):
        wants = [(i, min(mark, claimants[i].demand) - shares[i], rate) for i, mark, rate in marks]
        wants = [want for want in wants if want[1] > 0]
        for i, more in _pour(amount, wants, claimants):
            shares[i] += more
            amount -= more
        if not amount:
            break
    return shares


def _rounds(claimants: Sequence[Claimant]) -> Iterator[_Round]:
    numbered = list(enumerate(claimants))
    yield [(i, each.guarantee, each.guarantee) for i, each in numbered]
    yield [(i, each.deserved, each.deserved - each.guarantee) for i, each in numbered]
    by_priority: dict[int, _Round] = {}
    for i, each in numbered:
        by_priority.setdefault(-each.priority, []).append((i, each.demand, each.weight))
    yield from (by_priority[priority] for priority in sorted(by_priority))


def _pour(amount: int, wants: _Round, claimants: Sequence[Claimant]) -> Iterator[tuple[int, int]]:
    """All rise at their rates, and each stops when it has what it wants."""
    if sum(want for _, want, _ in wants) <= amount:
        yield from ((i, want) for i, want, _ in wants)
        return
    scale = max(rate for _, _, rate in wants) ** 2  # enough to tell any two quotients apart
    wants.sort(key=lambda each: each[1] * scale // each[2], reverse=True)
    rates = sum(rate for _, _, rate in wants)
    while wants[-1][1] * rates <= amount * wants[-1][2]:
        i, want, rate = wants.pop()
        amount, rates = amount - want, rates - rate
        yield i, want
    parts = {i: divmod(amount * rate, rates) for i, _, rate in wants}
    leftover = amount - sum(whole for whole, _ in parts.values())
    for place, i in enumerate(sorted(parts, key=lambda i: (-parts[i][1], claimants[i].name))):
        yield i, parts[i][0] + (place < leftover)
