"""Answers a question about a cluster, with as many simulations as it takes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from cluster.explain.section import counted
from cluster.simulate import nodes, scenario, surges, verdict
from cluster.simulate.objects import Inventory, Unchecked
from cluster.simulate.scenario import Changes
from cluster.simulate.simulation import Simulation
from cluster.simulate.sizing import Copies, Sizing, fewest_copies
from workers.engine import SchedulerConfig


@dataclass(frozen=True)
class Forecast:
    simulation: Simulation
    notes: list[str]
    down: dict[str, str]
    unchecked: list[Unchecked]
    sizing: Sizing | None

    @property
    def is_all_clear(self) -> bool:
        return not (self.simulation.pending() or self.down or self.unchecked)


def answer(
    inventory: Inventory,
    config: SchedulerConfig,
    scheduler_name: str,
    changes: Changes,
    auto: str | None,
    allowed_unchecked: Collection[str],
    progress: Callable[[str], None],
) -> Forecast:
    """`auto` names the nodes to add as few copies of as will do. `inventory` is left as it is."""

    def simulate(changes: Changes, surging: Collection[str] = ()) -> Simulation:
        prepared = inventory.copy()
        scenario.prepare(prepared, changes, surging)
        simulation = Simulation(prepared, config, scheduler_name)
        simulation.run()
        return simulation

    def attempt(copies: Copies) -> Simulation:
        progress(f"trying {counted(sum(copies.values()), 'more node')}")
        return simulate(changes.adding(copies))

    sizing = None
    if auto is None:
        simulation = simulate(changes)
    else:
        registered = inventory.copy()
        nodes.register(registered)
        sizing, simulation = fewest_copies(
            nodes.models(registered, auto),
            attempt,
            room=nodes.MAX_NODES - len(inventory["Node"]) - sum(changes.add.values()),
        )
        changes = changes.adding(sizing.copies)

    notes = list(simulation.inventory.notes)
    if changes.remove:
        outage = replace(changes, remove=(), fail=(*changes.fail, *changes.remove))
        notes.append(_compared_with_outage(simulation, simulate(outage)))
    unchecked = []
    for each in verdict.unchecked(simulation, config):
        if each.what in allowed_unchecked:
            notes.append(f"not checked: {each.subject}: {each.reason}")
        else:
            unchecked.append(each)
    down = verdict.down(simulation)
    if not simulation.pending():
        down |= surges.stuck(simulation, lambda surging: simulate(changes, surging))
    return Forecast(simulation, notes, down, unchecked, sizing)


def _compared_with_outage(removal: Simulation, outage: Simulation) -> str:
    pending = len(outage.pending())
    same = "also " if pending == len(removal.pending()) else ""
    return (
        "--remove-nodes deletes the nodes. In an outage they stay, and count as spread domains: "
        f"--fail-nodes {same}leaves {counted(pending, 'pod')} pending"
    )
