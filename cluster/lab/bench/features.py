"""What gangs and queues cost: two clusters with the same pods take turns, and one has them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import run_in_turns
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox import gangs, queues

_SIZE = 8
_PODS_PER_STUCK_GANG = 40


def of_gangs(settings: Settings, images: Images) -> Iterator[Row]:
    plain = workloads.build("identical", settings)
    churning = replace(plain, churn=True)
    pairs = {
        "gangs of 8": (plain, _in_gangs(plain)),
        "beside gangs that cannot fit": (churning, _beside_stuck_gangs(churning)),
    }
    return _compare("gangs", pairs, settings, images)


def of_queues(settings: Settings, images: Images) -> Iterator[Row]:
    plain = workloads.build("identical", settings)
    pairs = {"1,000 queues in three levels": (plain, _in_queues(plain))}
    return _compare("queues", pairs, settings, images)


def _compare(
    feature: str, pairs: dict[str, tuple[Workload, Workload]], settings: Settings, images: Images
) -> Iterator[Row]:
    for number in settings.run_numbers(default=3):
        for name, (plain, other) in pairs.items():
            before: Row = {"workload": name, "case": f"without {feature}", "run": number}
            after: Row = before | {"case": f"with {feature}"}
            pair = [(before, plain, settings), (after, other, settings)]
            if number % 2 == 0:
                pair.reverse()  # neither always goes first
            with meters.void_on_failure(before, after):
                run_in_turns(pair, images)
            if not (before["void"] or after["void"]):
                after["percent_of_rate"] = (
                    100 * after["pods_per_second"] / before["pods_per_second"]
                )
            yield from (before, after)


def _in_gangs(plain: Workload) -> Workload:
    count = len(plain.backlog)
    groups = [
        gangs.pod_group(f"gang-{first // _SIZE:05}", min(_SIZE, count - first))
        for first in range(0, count, _SIZE)
    ]
    members = [
        workloads.plain(number, {gangs.GROUP_LABEL: f"gang-{number // _SIZE:05}"})
        for number in range(count)
    ]
    return replace(plain, backlog=members, setup=groups)


def _in_queues(plain: Workload) -> Workload:
    """Ten departments of nine groups of ten teams, to which the pods are dealt in turn."""
    departments = {f"d{number}": "root" for number in range(10)}
    groups = {f"{parent}-{number}": parent for parent in departments for number in range(9)}
    teams = {f"{parent}-{number}": parent for parent in groups for number in range(10)}
    setup = [queues.queue(name, parent=parent) for name, parent in (departments | groups).items()]
    setup += [queues.queue(name, {"cpu": 100}, parent=parent) for name, parent in teams.items()]
    backlog = [
        queues.annotated(workloads.plain(number), {queues.QUEUE_NAME: team})
        for number, team in zip(range(len(plain.backlog)), cycle(teams))
    ]
    return replace(plain, backlog=backlog, setup=setup)


def _beside_stuck_gangs(plain: Workload) -> Workload:
    """They come first. All their members but one fit, so each attempt has placements to undo."""
    setup = []
    for number in range(max(1, len(plain.backlog) // _PODS_PER_STUCK_GANG)):
        name = f"stuck-{number}"
        setup += [gangs.pod_group(name, _SIZE)]
        setup += [gangs.member(f"{name}-large", name, workloads.NODE_CPU + 1)]
        setup += [gangs.member(f"{name}-{member}", name) for member in range(_SIZE - 1)]
    return replace(plain, setup=setup, stuck=sum(each["kind"] == "Pod" for each in setup))
