"""Who holds an extended resource, such as GPUs, of which no node has enough free."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from cluster.explain.section import Section
from cluster.observe.names import workload_of
from workers.model import Node, Pod
from workers.model.quantity import is_extended

_MOST_RESOURCES = 8
_HOLDERS_SHOWN = 10


class Occupant(Struct, frozen=True):
    namespace: str
    workload: str
    amount: int


class ScarceResource(Struct, frozen=True):
    name: str
    total: int
    holders: tuple[Occupant, ...]


def scarce_resources(
    pod: Pod, nodes: Iterable[Node], placed: Iterable[tuple[Pod, str]]
) -> Iterator[ScarceResource]:
    """`placed` has each pod that takes up room, with its node."""
    nodes, placed = list(nodes), list(placed)
    wanted = [(name, request) for name, request in pod.spec.requests.resources if is_extended(name)]
    for name, request in wanted[:_MOST_RESOURCES]:
        by_node, by_workload = Counter[str](), Counter[tuple[str, str]]()
        for other, node_name in placed:
            if amount := dict(other.held.resources).get(name):
                by_node[node_name] += amount
                by_workload[other.namespace, workload_of(other) or f"pod/{other.name}"] += amount
        whole = {node.name: node.allocatable.get(name, 0) for node in nodes}
        if by_workload and all(amount - by_node[node] < request for node, amount in whole.items()):
            holders = (Occupant(*who, amount) for who, amount in by_workload.most_common())
            yield ScarceResource(name, sum(whole.values()), tuple(holders))


def section(resource: ScarceResource) -> Section:
    held = sum(holder.amount for holder in resource.holders)
    rows = [(f"{h.amount:,}", h.namespace, h.workload) for h in resource.holders[:_HOLDERS_SHOWN]]
    if rest := resource.holders[_HOLDERS_SHOWN:]:
        rows.append((f"{sum(holder.amount for holder in rest):,}", "", f"{len(rest):,} others"))
    lines = [f"{held:,} of the cluster's {resource.total:,} are held."]
    return Section(f"Who holds {resource.name}", lines, ("held", "namespace", "workload"), rows)
