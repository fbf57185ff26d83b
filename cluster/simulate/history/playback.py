"""Sets up the cluster that the files describe, and plays the history on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.explain.section import counted, some
from cluster.simulate import scenario, verdict
from cluster.simulate.history import templates
from cluster.simulate.history.jobs import Job
from cluster.simulate.history.player import Outcome, Player
from cluster.simulate.objects import Inventory
from cluster.simulate.simulation import Simulation
from workers.engine import SchedulerConfig


@dataclass(frozen=True)
class Playback:
    outcomes: list[Outcome]
    """In the file's order."""
    gpus: int
    """How many the jobs could use."""
    checkpoint: float | None
    notes: list[str]


def play(
    inventory: Inventory,
    config: SchedulerConfig,
    scheduler_name: str,
    changes: scenario.Changes,
    jobs: Sequence[Job],
    checkpoint: float | None,
    progress: Callable[[int, float], None],
) -> Playback:
    """The files' own pods are placed first, and stay for good."""
    templates.add_teams(sorted({job.team for job in jobs}), inventory)
    scenario.prepare(inventory, changes)
    before = Simulation(inventory, config, scheduler_name)
    before.run()
    for each in verdict.unchecked(before, config):
        inventory.note(f"not checked: {each.subject}: {each.reason}")
    if pending := before.pending():
        inventory.note(f"left out, since they find no node before the history: {some(pending)}")
    made = templates.Templates(inventory, before.usage(), before.profile)
    made.check(jobs)
    player = Player(before.hand_over(), made, checkpoint)
    outcomes = player.play(jobs, progress)
    for message, attempts in player.errors.most_common(5):
        inventory.note(f"{counted(attempts, 'attempt')} failed: {message}")
    return Playback(outcomes, made.gpus, checkpoint, list(inventory.notes))
