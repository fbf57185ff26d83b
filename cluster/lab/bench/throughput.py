"""Each contender against each workload, one run after another."""

from collections.abc import Iterator

from cluster.lab.bench import meters, turns, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.race import fresh_race
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.sandbox import terminal


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    """Round after round, so that a benchmark cut short has seen every workload."""
    names = workloads.chosen(settings)
    schedulers = [each for each in settings.contenders if each != Contender.CEILING]
    for number in range(1, (settings.runs or 3) + 1):
        order = [("identical", Contender.CEILING)] * (Contender.CEILING in settings.contenders)
        order += [(name, contender) for name in names for contender in schedulers]
        for name, contender in order:
            workload = workloads.build(name, settings)
            row: Row = {"workload": name, "contender": contender, "run": number}
            with (
                meters.voided_by_failure(row),
                fresh_race(contender, workload, images.prepare(workload), settings) as race,
            ):
                race.start()
                with terminal.progress_bar(contender) as advance:
                    figures = turns.alone(race.follow(advance))
                row |= race.audited(figures)
            yield row
        schedulers.reverse()  # neither always goes first
