"""What workers buy when a plugin is costly: Berth with them and without, on a real API server."""

import os
import tempfile
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from cluster.lab.bench import meters, slow_scores, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.timed_run import run_alone

_NODES, _PODS, _CAP = 2000, 2500, 8.0
_ENTRY_POINTS = f"""[berth.plugins]
Computes = {slow_scores.__name__}:COMPUTES
Sleeps = {slow_scores.__name__}:SLEEPS
"""


class _Case(NamedTuple):
    label: str
    plugin: str
    args: dict[str, float]


def costly(settings: Settings, images: Images) -> Iterator[Row]:
    cases = [_Case(f"{us} µs a node", "Computes", {"rounds": _rounds_in(us)}) for us in (5, 20)]
    yield from _measure(settings, images, cases)


def sleeping(settings: Settings, images: Images) -> Iterator[Row]:
    label = "sleeps 20 µs a node, standing in for cores"
    yield from _measure(settings, images, [_Case(label, "Sleeps", {"sleepMicroseconds": 20})])


def _rounds_in(microseconds: float) -> int:
    rounds = 10_000
    timer = timeit.Timer(lambda: slow_scores.compute(1, rounds), timer=time.thread_time)
    return round(microseconds / 1e6 * rounds / min(timer.repeat(repeat=20, number=1)))


def _measure(settings: Settings, images: Images, cases: list[_Case]) -> Iterator[Row]:
    workload = workloads.BASIC["distinct"](settings.nodes or _NODES, settings.pods or _PODS)
    counts = sorted({0, settings.workers})
    for number in settings.run_numbers(default=3):
        for case in cases:
            for workers in counts:
                row: Row = {"case": case.label, "workers": workers, "run": number}
                with tempfile.TemporaryDirectory() as site, meters.void_on_failure(row):
                    own = replace(
                        settings,
                        workers=workers,
                        cap=settings.cap or _CAP,
                        berth_env={**settings.berth_env, **_install(Path(site), case)},
                    )
                    row |= run_alone(Contender.BERTH, workload, images, own, late_ok=True)
                yield row
        counts.reverse()  # neither always goes first


def _install(site: Path, case: _Case) -> dict[str, str]:
    """Write what an installer would, and a configuration. Returns the variables that find them."""
    info = site / "berth_slow_scores-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: berth-slow-scores\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(_ENTRY_POINTS)
    profile = {
        "schedulerName": "berth",
        "plugins": {"score": {"enabled": [{"name": case.plugin}]}},
        "pluginConfig": [{"name": case.plugin, "args": case.args}],
    }
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [profile],
    }
    (site / "config.json").write_bytes(msgspec.json.encode(config))
    path = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path), "BERTH_CONFIG": str(site / "config.json")}
