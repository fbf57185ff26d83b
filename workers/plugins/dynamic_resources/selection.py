"""Which of an offer's devices a request's selectors pick."""

from workers.model.claims import Request
from workers.model.devices import Properties
from workers.plugins.devices.index import Devices
from workers.plugins.devices.pools import Offer
from workers.plugins.toolkit import Misses, Selectors, overrun


def select(selectors: Selectors, offer: Offer) -> Misses:
    return offer.device_set.match(selectors, picks)


def selectors_of(request: Request, index: Devices) -> Selectors:
    """Its class must exist."""
    device_class = index.device_class(request.device_class)
    assert device_class
    return device_class.selectors + request.selectors


def picks(selector: str, device: Properties) -> bool | str:
    from workers.plugins.dynamic_resources import cel  # 60 MB that most clusters never need

    overrun.check()
    return cel.evaluate(selector, device)
