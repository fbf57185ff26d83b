"""Each contender against each workload, one run after another."""

from collections.abc import Iterator

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.timed_run import run_alone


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
            with meters.void_on_failure(row):
                row |= run_alone(contender, workload, images, settings)
            yield row
        schedulers.reverse()  # neither always goes first
