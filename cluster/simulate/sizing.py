"""Finds how few nodes must be added to place every pod that more nodes can help."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from cluster.simulate import nodes
from cluster.simulate.simulation import Simulation
from workers.config.errors import InputError

Copies = dict[str, int]
"""How many copies there are of each node."""


@dataclass(frozen=True)
class Sizing:
    copies: Copies
    unhelped: list[str]
    """The pods that stay pending however many copies there are."""
    limited: "Limited | None" = None


@dataclass(frozen=True)
class Limited:
    """The unhelped pods that a quota or a queue refuses, and that would be placed without those."""

    pods: list[str]
    copies: Copies
    """How many it would take then."""


def fewest_copies(
    models: list[str], simulate: Callable[[Copies], Simulation], room: int
) -> tuple[Sizing, Simulation]:
    """Doubles the copies until more cannot help, then bisects: all models at once, then each.

    Placement is greedy, so one more node can by chance place fewer pods. The result is one that
    was simulated, and that was seen to fail with a copy less.
    """
    shortfalls: dict[tuple[int, ...], int] = {}

    def shortfall(copies: Copies) -> int:
        if (key := tuple(copies.values())) not in shortfalls:
            shortfalls[key] = _shortfall(simulate(copies))
        return shortfalls[key]

    each, most, excess = 0, room // len(models), 0
    while True:
        simulation = simulate(dict.fromkeys(models, each))
        shortfalls[(each,) * len(models)] = left = _shortfall(simulation)
        # Even an empty copy helps while it goes towards what other queues are guaranteed.
        before, excess = excess, simulation.beyond_the_cluster()
        may_help = excess not in (0, before) and each < most
        if not left or (_has_spare_copies(simulation, models) and not may_help):
            break
        if each == most:
            raise InputError(f"pods are still pending at the limit of {nodes.MAX_NODES:,} nodes")
        each = min(most, max(1, 2 * each))

    best = min(shortfalls, key=lambda key: (shortfalls[key], key))
    target = shortfalls[best]
    copies = dict(zip(models, best, strict=True))

    def lowered(copies: Copies, group: list[str]) -> Copies:
        def with_count(count: int) -> Copies:
            return copies | dict.fromkeys(group, count)

        counts = range(copies[group[0]])
        return with_count(
            bisect_left(counts, True, key=lambda n: shortfall(with_count(n)) <= target)
        )

    copies = lowered(copies, models)
    for model in reversed(models):
        copies = lowered(copies, [model])
    if copies != dict.fromkeys(models, each):
        simulation = simulate(copies)
    return Sizing(copies, simulation.pending()), simulation


def _new_daemons(simulation: Simulation) -> set[str]:
    """The added nodes' own pods, which say nothing about how many nodes the others need."""
    inventory = simulation.inventory
    pods = [*inventory.all("Pod"), *(pod for pod, _ in inventory.refused)]
    return {pod.key for pod in pods if nodes.pinned_node(pod) in inventory.copied_from}


def _shortfall(simulation: Simulation) -> int:
    """The pods left without a node, counting victims that no controller brings back."""
    lost = {e.victim.key for e in simulation.evictions} - simulation.outcomes.keys()
    return len(set(simulation.pending()) - _new_daemons(simulation)) + len(lost)


def _has_spare_copies(simulation: Simulation, models: list[str]) -> bool:
    """A pod that did not take an empty copy would not take another. A gang may need one each."""
    daemons = _new_daemons(simulation)
    used = {outcome.node for key, outcome in simulation.outcomes.items() if key not in daemons}
    copies = simulation.inventory.copied_from
    spare = Counter(like for name, like in copies.items() if name not in used)
    memberships = (simulation.outcomes[key].pod.membership for key in simulation.pending())
    gangs = Counter((each.kind, each.key) for each in memberships if each)
    return all(spare[model] >= max(gangs.values(), default=1) for model in models)
