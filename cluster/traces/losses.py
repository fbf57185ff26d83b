"""Who lost what to whom, and why. These structures are also keys of `berth traces --json`."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from cluster.observe.evictions import Eviction
from cluster.traces.replies import Span
from workers.model.quantity import format_quantity, parse_quantity, units


class Loss(Struct):
    """The evictions of one workload's pods for another's, with one cause."""

    loser: str
    loser_queue: str
    winner: str
    """Empty for a roll-back."""
    winner_queue: str
    cause: str
    pods: int
    held: dict[str, str]
    ran_seconds: int
    """Summed over the pods: the work that may have been lost."""
    last_at: float


def eviction_in(spans: Iterable[Span]) -> Eviction | None:
    """By the leader that deleted the pod, unless only its successor's account arrived."""
    accounts = [span for span in spans if span.name == "evicted"]
    best = min(accounts, key=lambda s: ("berth.inherited" in s.attributes, s.start), default=None)
    return Eviction.from_span(best.start, best.attributes) if best else None


def losses(evictions: Iterable[Eviction]) -> list[Loss]:
    """The largest first."""
    alike: dict[tuple[str, str, str, str, str], list[Eviction]] = defaultdict(list)
    for each in evictions:
        loser = _whose(each.key, each.workload), each.queue
        winner = (
            _whose(each.preemptor, each.preemptor_workload),
            each.facts.get("preemptor.queue", ""),
        )
        alike[(*loser, *winner, each.cause)].append(each)
    found = [
        Loss(
            *parties,
            pods=len(some),
            held=_held(some),
            ran_seconds=sum(each.ran_seconds or 0 for each in some),
            last_at=max(each.at for each in some),
        )
        for parties, some in alike.items()
    ]
    return sorted(found, key=lambda loss: (-loss.pods, -loss.last_at))


def _whose(key: str, workload: str) -> str:
    return f"{key.partition('/')[0]}/{workload}" if workload else key


def _held(evictions: Iterable[Eviction]) -> dict[str, str]:
    total: Counter[str] = Counter()
    for eviction in evictions:
        for resource, quantity in eviction.held.items():
            with contextlib.suppress(ValueError):  # anyone may send Jaeger a span
                total[resource] += units(resource, parse_quantity(quantity))
    return {resource: format_quantity(resource, total[resource]) for resource in sorted(total)}
