"""What a later leader must know of room that is kept as it comes free."""

from collections.abc import Mapping
from typing import NamedTuple


class KeptRoom(NamedTuple):
    nodes: Mapping[str, str]
    """By the UIDs of the unit's pods."""
    starts_by: float
    """0 if nothing was promised."""
    until: float
    """When the unit must let go. 0 if its keeper does not say."""
    backfilled: Mapping[str, float]
    """As `Cluster.backfilled`."""
