"""What the two resource scores share: which resources count, and how much of each is in use."""

from collections.abc import Iterable

from workers.model import HUGE, Requests
from workers.model.quantity import is_scalar
from workers.plugins.args import ResourceWeight
from workers.plugins.table import Ints, NodeInfo, NodeTable

Wanted = tuple[tuple[str, int, int], ...]
"""For each resource that is scored: its name, its weight and the pod's request."""

_ALWAYS_SCORED = ("cpu", "memory", "ephemeral-storage")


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


def nonzero_requested(info: NodeInfo, resource: str) -> int:
    if resource == "cpu":
        return info.nonzero_cpu
    return info.nonzero_memory if resource == "memory" else info.requested.get(resource, 0)


def nonzero_column(table: NodeTable, resource: str) -> Ints:
    return table.column(
        ("nonzero", resource),
        lambda info: min(HUGE, nonzero_requested(info, resource)),
        table.changes,
    )
