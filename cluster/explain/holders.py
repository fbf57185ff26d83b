"""Who holds an extended resource, such as GPUs, of which a unit finds too little."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from cluster.explain.section import Section, some
from cluster.observe.names import workload_of
from workers.model import Node, Pod
from workers.model.quantity import is_extended

_MOST_RESOURCES = 8
_HOLDERS_SHOWN = 10


class Occupant(Struct, frozen=True):
    namespace: str
    workload: str
    amount: int


class Team(Struct, frozen=True):
    name: str
    """A queue, or else a namespace."""
    is_queue: bool
    amount: int


class ScarceResource(Struct, frozen=True):
    name: str
    total: int
    holders: tuple[Occupant, ...]
    teams: tuple[Team, ...]


def scarce_resources(
    pod: Pod,
    nodes: Iterable[Node],
    placed: Iterable[tuple[Pod, str]],
    queue_of: Callable[[Pod], str],
    *,
    in_a_gang: bool,
) -> Iterator[ScarceResource]:
    """`placed` has each pod that takes up room, with its node.

    A gang can be short of a resource although some node has enough for one member.
    """
    nodes, placed = list(nodes), list(placed)
    wanted = [(name, request) for name, request in pod.spec.requests.resources if is_extended(name)]
    for name, request in wanted[:_MOST_RESOURCES]:
        by_node, by_workload = Counter[str](), Counter[tuple[str, str]]()
        by_team = Counter[tuple[str, bool]]()
        for other, node_name in placed:
            if amount := dict(other.held.resources).get(name):
                queue = queue_of(other)
                by_node[node_name] += amount
                by_team[queue or other.namespace, bool(queue)] += amount
                by_workload[other.namespace, workload_of(other) or f"pod/{other.name}"] += amount
        whole = {node.name: node.allocatable.get(name, 0) for node in nodes}
        is_short = all(amount - by_node[node] < request for node, amount in whole.items())
        if by_workload and (is_short or in_a_gang):
            holders = (Occupant(*who, amount) for who, amount in by_workload.most_common())
            teams = (Team(*who, amount) for who, amount in by_team.most_common())
            yield ScarceResource(name, sum(whole.values()), tuple(holders), tuple(teams))


def section(resource: ScarceResource) -> Section:
    held = sum(holder.amount for holder in resource.holders)
    teams = [
        f"{'queue' if team.is_queue else 'namespace'} {team.name} has {team.amount:,}"
        for team in resource.teams
    ]
    rows = [(f"{h.amount:,}", h.namespace, h.workload) for h in resource.holders[:_HOLDERS_SHOWN]]
    if rest := resource.holders[_HOLDERS_SHOWN:]:
        rows.append((f"{sum(holder.amount for holder in rest):,}", "", f"{len(rest):,} others"))
    lines = [
        f"{held:,} of the cluster's {resource.total:,} are held.",
        f"By team: {some(teams, shown=_HOLDERS_SHOWN)}.",
    ]
    return Section(f"Who holds {resource.name}", lines, ("held", "namespace", "workload"), rows)
