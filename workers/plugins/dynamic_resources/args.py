"""DynamicResources' arguments."""

import re
from typing import Annotated

from msgspec import Meta

from workers.plugins import Args

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_Duration = Annotated[str, Meta(pattern=rf"\A(0|({_PART})+)\Z", description="a duration like 15s")]
# Deciding has no clock, so that every replica and `berth simulate` come to the same result.
_STEPS_PER_SECOND = 1000
_NO_LIMIT = 2**62


def _seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, duration))


class DynamicResourcesArgs(Args, frozen=True):
    filter_timeout: _Duration = "10s"
    binding_timeout: _Duration = "10m"

    def __post_init__(self) -> None:
        if self.binding_seconds < 1:
            raise ValueError("bindingTimeout must be at least 1s")

    @property
    def binding_seconds(self) -> float:
        return _seconds(self.binding_timeout)

    @property
    def search_steps(self) -> int:
        """How many devices the search of one node may try."""
        seconds = _seconds(self.filter_timeout)
        return max(1, round(seconds * _STEPS_PER_SECOND)) if seconds else _NO_LIMIT
