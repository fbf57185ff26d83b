"""A score as a broken line over utilization, which a configuration calls a shape."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from msgspec import Meta

from workers.plugins import Args
from workers.plugins.toolkit import Percent


class UtilizationPoint(Args, frozen=True):
    utilization: Percent = 0
    score: Annotated[int, Meta(ge=0, le=10)] = 0


def check_shape(points: Sequence[UtilizationPoint]) -> None:
    used = [point.utilization for point in points]
    if not used or used != sorted(set(used)):
        raise ValueError("shape needs at least one point, in increasing order of utilization")


def on_curve(points: Sequence[UtilizationPoint], used: int) -> int:
    """From 0 to 100, for a percentage in use."""
    if used <= points[0].utilization:
        return points[0].score * 10
    for left, right in pairwise(points):
        if used <= right.utilization:
            rise = (right.score - left.score) * 10 * (used - left.utilization)
            # Truncated toward zero, as Go divides.
            return left.score * 10 + int(rise / (right.utilization - left.utilization))
    return points[-1].score * 10
