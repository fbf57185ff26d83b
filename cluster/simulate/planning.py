"""Answers a question about a cluster, with as many simulations as it takes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from cluster.explain.section import counted
from cluster.simulate import nodes, scenario, surges, verdict
from cluster.simulate.objects import KINDS, Inventory, Unchecked
from cluster.simulate.scenario import Changes
from cluster.simulate.simulation import Simulation
from cluster.simulate.sizing import Copies, Limited, Sizing, fewest_copies
from workers.config.errors import InputError
from workers.engine import SchedulerConfig

_LIMITS = ("ResourceQuota", "ElasticQuota", "Queue")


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

    def simulate(
        changes: Changes, surging: Collection[str] = (), objects: Inventory = inventory
    ) -> Simulation:
        prepared = objects.copy()
        scenario.prepare(prepared, changes, surging)
        simulation = Simulation(prepared, config, scheduler_name)
        simulation.run()
        return simulation

    def size(objects: Inventory, auto: str) -> tuple[Sizing, Simulation]:
        def attempt(copies: Copies) -> Simulation:
            progress(f"trying {counted(sum(copies.values()), 'more node')}")
            return simulate(changes.adding(copies), objects=objects)

        registered = objects.copy()
        nodes.register(registered)
        room = nodes.MAX_NODES - len(objects["Node"]) - sum(changes.add.values())
        return fewest_copies(nodes.models(registered, auto), attempt, room)

    sizing = None
    if auto is None:
        simulation = simulate(changes)
    else:
        sizing, simulation = size(inventory, auto)
        refused = [key for key in sizing.unhelped if simulation.outcomes[key].over_limit]
        if refused and (unlimited := _without_limits(inventory)):
            try:
                sizing = _compared(sizing, refused, size(unlimited, auto)[0])
            except InputError as error:
                simulation.inventory.note(f"without quotas and queues, {error}")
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


def _without_limits(inventory: Inventory) -> Inventory | None:
    """None if it has no quota and no queue."""
    kinds = [kind for kind in _LIMITS if kind in KINDS or kind in inventory.plugin_kinds]
    limits = [manifest for kind in kinds for manifest in inventory.all(kind)]
    unlimited = inventory.copy()
    for manifest in limits:
        unlimited.remove(manifest)
    return unlimited if limits else None


def _compared(sizing: Sizing, refused: list[str], unlimited: Sizing) -> Sizing:
    """Other pods may start without the limits too, but only since the order is then another."""
    hopeless = set(unlimited.unhelped)
    pods = [key for key in refused if key not in hopeless]
    if not pods or len(hopeless) >= len(sizing.unhelped):  # they only change which pods are left
        return sizing
    return replace(sizing, limited=Limited(pods, unlimited.copies))


def _compared_with_outage(removal: Simulation, outage: Simulation) -> str:
    pending = len(outage.pending())
    same = "also " if pending == len(removal.pending()) else ""
    return (
        "--remove-nodes deletes the nodes. In an outage they stay, and count as spread domains: "
        f"--fail-nodes {same}leaves {counted(pending, 'pod')} pending"
    )
