"""Which of an offer's devices a request's selectors pick."""

from workers.model.claims import Request
from workers.model.devices import Properties
from workers.plugins.devices.index import Devices
from workers.plugins.devices.pools import Offer
from workers.plugins.toolkit import Misses, Selectors, overrun


class Matcher:
    """For one search of one node."""

    def __init__(self, *, use_replies: bool = False) -> None:
        self.rests_on_replies = False
        """Whether anything that it has said was a worker's word."""
        self._use_replies = use_replies

    def select(self, selectors: Selectors, offer: Offer) -> Misses:
        if self._use_replies and (misses := offer.device_set.replied(selectors)) is not None:
            self.rests_on_replies = True
            return misses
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
