"""Which of an offer's devices a request's selectors pick."""

from typing import NamedTuple

from workers.model.devices import Properties
from workers.state.device_pools import Offer

_REMEMBERED = 32


class Miss(NamedTuple):
    """The first selector that does not pick a device."""

    selector: int
    error: str = ""


def select(selectors: tuple[str, ...], offer: Offer) -> tuple[Miss | None, ...]:
    """For each device, None if every selector picks it."""
    misses: tuple[Miss | None, ...] | None = offer.selections.get(selectors)
    if misses is None:
        misses = tuple(_first_miss(selectors, device.properties) for device in offer.devices)
        if len(offer.selections) >= _REMEMBERED:
            del offer.selections[next(iter(offer.selections))]
        offer.selections[selectors] = misses
    return misses


def _first_miss(selectors: tuple[str, ...], device: Properties) -> Miss | None:
    for position, selector in enumerate(selectors):
        from workers.plugins.dynamic_resources import cel  # 60 MB that most clusters never need

        result = cel.evaluate(selector, device)
        if result is not True:
            return Miss(position, result or "")
    return None
