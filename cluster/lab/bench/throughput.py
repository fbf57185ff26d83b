"""Each contender against each workload, one run after another."""

from collections.abc import Iterator

from cluster.lab.bench import meters, turns, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.timed_run import fresh_run
from cluster.lab.sandbox import terminal


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    """Round after round, so that a benchmark cut short has seen every workload."""
    names = workloads.chosen(settings)
    schedulers: list[Contender] = [
        each for each in settings.contenders if each != Contender.CEILING
    ]
    for number in settings.run_numbers(default=3):
        order = [(name, contender) for name in names for contender in schedulers]
        if Contender.CEILING in settings.contenders:
            order.insert(0, ("identical", Contender.CEILING))
        for name, contender in order:
            workload = workloads.build(name, settings)
            row: Row = {"workload": name, "contender": contender, "run": number}
            with (
                meters.void_on_failure(row),
                fresh_run(contender, workload, images.prepare(workload), settings) as run,
            ):
                run.start()
                with terminal.progress_bar(contender) as advance:
                    figures = turns.alone(run.follow(advance))
                row |= run.audited(figures)
            yield row
        schedulers.reverse()  # neither always goes first
