"""What the resource plugins share: which resources count, and how much of each is free."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.model import Requests
from workers.model.quantity import is_scalar
from workers.plugins import Args, Ints, Mask, NodeInfo, NodeTable, Rows
from workers.plugins.toolkit import Percent

Floats = NDArray[np.float64]
Wanted = tuple[tuple[str, int, int], ...]
"""For each resource that is scored: its name, its weight and the pod's request."""

_ALWAYS_SCORED = ("cpu", "memory", "ephemeral-storage")
_ON_EVERY_NODE = frozenset({"cpu", "memory", "pods"})
_EXACT_IN_FLOAT = 2**46
"""Below this, a percentage taken in float64 and rounded down equals the integer one."""


class ResourceWeight(Args, frozen=True):
    name: str
    weight: Percent = 1
    """0 means 1, as an absent weight does."""


CPU_AND_MEMORY = (ResourceWeight("cpu"), ResourceWeight("memory"))


def wanted(resources: Iterable[ResourceWeight], requests: Requests, *, nonzero: bool) -> Wanted:
    """Other resources count only for a pod that asks for them."""
    amounts = dict(requests.resources)
    if nonzero:
        amounts["cpu"], amounts["memory"] = requests.nonzero_cpu, requests.nonzero_memory
    return tuple(
        [
            (r.name, r.weight or 1, amounts.get(r.name, 0))
            for r in resources
            if r.name in _ALWAYS_SCORED or (r.name in amounts and is_scalar(r.name))
        ]
    )


def free(info: NodeInfo, resource: str, nonzero: bool = False) -> int:
    """Never below 0. With `nonzero`, pods that name no cpu or memory count with the defaults."""
    if resource == "pods":
        used = info.pods
    elif nonzero and resource == "cpu":
        used = info.nonzero_cpu
    elif nonzero and resource == "memory":
        used = info.nonzero_memory
    else:
        used = info.requested.get(resource, 0)
    left = info.node.allocatable.get(resource, 0) - used
    return left if left > 0 else 0


def free_in(table: NodeTable, rows: Rows, resource: str, nonzero: bool = False) -> Ints:
    """`free` for each of the rows. Do not write to the result."""
    if resource not in _ON_EVERY_NODE and not table.may_have(resource):
        return np.zeros(len(rows), np.int64)
    key = ("free", resource, nonzero)
    return table.remember(
        key,
        rows,
        lambda: table.column(key, lambda i: free(i, resource, nonzero), table.changes).take(rows),
    )


class _Capacity(NamedTuple):
    divisor: Floats
    present: Mask | None
    giant: Mask | None


class Supply(NamedTuple):
    """One resource on some rows, in floats, which divide several times faster than integers."""

    free: Floats
    whole: Floats
    """1 where the node has none of the resource."""
    present: Mask | None
    """None if every node has the resource."""
    giants: list[int]
    """The positions at which floats are not exact enough."""


def supply(table: NodeTable, rows: Rows, resource: str, nonzero: bool) -> Supply:
    def measure() -> _Capacity:
        whole = table.allocatable(resource)
        present, giant = whole > 0, whole >= _EXACT_IN_FLOAT
        return _Capacity(
            np.maximum(whole, 1.0),
            None if (present == table.live()).all() else present,
            giant if giant.any() else None,
        )

    def gather() -> Supply:
        whole, present, giant = table.remember(("capacity", resource), None, measure)
        return Supply(
            free_in(table, rows, resource, nonzero).astype(np.float64),
            whole.take(rows),
            None if present is None else present.take(rows),
            [] if giant is None else giant.take(rows).nonzero()[0].tolist(),
        )

    return table.remember(("supply", resource, nonzero), rows, gather)


def left_after(supply: Supply, request: int) -> Floats:
    """What would be free with the pod on the node, as a new array."""
    left = supply.free - float(request)
    if left.item(left.argmin()) < 0:
        np.maximum(left, 0.0, out=left)
    return left
