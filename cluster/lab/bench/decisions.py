"""The engine alone, in this process: how well it packs GPUs, and how soon it decides for a gang."""

import time
from collections.abc import Iterator

from cluster.lab.bench import workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.sandbox import gangs, openb
from cluster.lab.sandbox.objects import Object
from workers.engine import Engine, Placed, Profile, SchedulerConfig, default_config
from workers.model import Pod, parse

_BATCH_SIZE = 128
_GANG_SIZE = 1000
_WHOLE_NODE = 8  # GPUs


def packing(settings: Settings, images: Images) -> Iterator[Row]:
    """The openb trace in its listed order. No pod leaves."""
    workload = workloads.build("openb", settings)
    profiles = {
        "default scores": Profile(),
        "GPUFragmentation": Profile(scores={"GPUFragmentation": 1}),
    }
    for number in settings.run_numbers(default=1):
        for case, profile in profiles.items():
            config = SchedulerConfig(profiles={"berth": profile}, seed=number)
            engine, pods = _loaded(config, workload.nodes, workload.backlog)
            began = time.perf_counter()
            placed = [
                decision.pod.spec.requests.get(openb.GPU)
                for first in range(0, len(pods), _BATCH_SIZE)
                for decision in engine.place(engine.plan(pods[first : first + _BATCH_SIZE]))
                if isinstance(decision, Placed)
            ]
            yield {
                "case": case,
                "nodes": len(workload.nodes),
                "pods": len(pods),
                "run": number,
                "gpus_allocated": float(sum(placed)),
                "8-gpu_pods_placed": float(placed.count(_WHOLE_NODE)),
                "8-gpu_pods": sum(pod.spec.requests.get(openb.GPU) == _WHOLE_NODE for pod in pods),
                "seconds": time.perf_counter() - began,
            }


def large_gang(settings: Settings, images: Images) -> Iterator[Row]:
    """Each on a new engine, so that no cache is warm. A member takes over half of a node."""
    nodes = workloads.fleet(settings.nodes or workloads.NODES)
    size = min(settings.pods or _GANG_SIZE, len(nodes))
    cpu = workloads.NODE_CPU // 2 + 1
    members = [gangs.member(f"member-{number:05}", "large", cpu) for number in range(size)]
    too_large = gangs.member("too-large", "large", workloads.NODE_CPU + 1)
    cases = {"fits": (members, size), "one member does not fit": ([*members[1:], too_large], 0)}
    for number in settings.run_numbers(default=3):
        for case, (backlog, expected) in cases.items():
            setup = [*nodes, gangs.pod_group("large", size)]
            engine, pods = _loaded(default_config("berth"), setup, backlog)
            began = time.perf_counter()
            decisions = list(engine.place(engine.plan(pods[:_BATCH_SIZE])))
            seconds = time.perf_counter() - began
            placed = sum(isinstance(decision, Placed) for decision in decisions)
            yield {
                "case": case,
                "nodes": len(nodes),
                "pods": size,
                "run": number,
                "seconds": seconds,
                "void": "" if placed == expected else f"{placed} were placed, not {expected}",
            }


def _loaded(
    config: SchedulerConfig, setup: list[Object], backlog: list[Object]
) -> tuple[Engine, list[Pod]]:
    engine = Engine(config)
    records = [parse(config.kinds[obj["kind"]], obj) for obj in (*setup, *backlog)]
    for record in records:
        engine.apply(record)
    return engine, [record for record in records if isinstance(record, Pod)]
