"""How much of the leader's CPU the workers take over, on a large cluster with a real API server."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images, audited_sandbox
from cluster.lab.bench.latency import Stopwatch
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import start_idle
from cluster.lab.sandbox.objects import Object

_NODES, _PODS = 20_000, 3000
_TO_WARM_UP, _ARRIVING = 50, 500
_OUTLASTS_A_PAUSE = "--lock-ttl=60"


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    nodes, pods = settings.nodes or _NODES, _TO_WARM_UP + _ARRIVING + (settings.pods or _PODS)
    workload = workloads.BASIC["unlike"](nodes, pods)
    image = images.prepare(replace(workload, backlog=[]))
    counts = sorted({0, settings.workers})
    for number in settings.run_numbers(default=3):
        for workers in counts:
            flags = (_OUTLASTS_A_PAUSE, *settings.berth_flags)
            own = replace(settings, workers=workers, berth_flags=flags)
            for row in _run(image, workload.backlog, own):
                yield {"nodes": nodes, "workers": workers, "run": number} | row
        counts.reverse()  # neither always goes first


def _run(image: Path, pods: list[Object], settings: Settings) -> list[Row]:
    first, arriving = pods[:_TO_WARM_UP], pods[_TO_WARM_UP:][:_ARRIVING]
    backlog = pods[_TO_WARM_UP + _ARRIVING :]
    with audited_sandbox(image) as (sandbox, audit):
        leader, watch = start_idle(sandbox, settings), Stopwatch(sandbox, audit)
        watch.at_rate(first, settings.rate)
        watch.waits()
        shards, began = meters.shard_counts([leader]), meters.cpu_seconds([leader])
        watch.at_rate(arriving, settings.rate)
        waits = watch.waits()
        leader.freeze()  # so that it finds the rest all waiting
        half_way = meters.cpu_seconds([leader])
        watch.at_rate(backlog, rate=float("inf"))
        leader.thaw()
        watch.waits()
        ended, void = meters.cpu_seconds([leader]), ""
        if settings.workers:
            void = meters.unused(shards, meters.shard_counts([leader]))
        verdict = meters.verdict(audit.finish(), void)
    cases = {
        f"{settings.rate:g} pods a second": ((half_way - began) / len(arriving), waits),
        "a backlog": ((ended - half_way) / len(backlog), {}),
    }
    return [
        {"case": case, "leader_cpu_ms_per_pod": 1000 * seconds, **more, **verdict}
        for case, (seconds, more) in cases.items()
    ]
