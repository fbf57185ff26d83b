"""What a bigger control plane could draw: the leader's cycle with real Redis and Celery workers,
but no API server. The fan-out and scale parts are the same measurement at other sizes.
"""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product

import msgspec

from cluster.lab.bench import workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.errors import LabError

# Named, not imported: it loads the whole scheduler, which the other parts have no use for.
_LEADER = "cluster.lab.bench.bare_run"
_SAMPLE = ("identical", "distinct", "zone-spread")
_PATIENCE = 1800


def throughput(settings: Settings, images: Images) -> Iterator[Row]:
    nodes = settings.nodes or workloads.NODES
    yield from _backlogs(settings, [*workloads.BASIC], nodes, [settings.workers], runs=3)


def fan_out(settings: Settings, images: Images) -> Iterator[Row]:
    nodes = settings.nodes or workloads.NODES
    yield from _backlogs(settings, [*workloads.BASIC], nodes, range(settings.workers + 1), runs=3)


def scale(settings: Settings, images: Images) -> Iterator[Row]:
    largest = settings.nodes or 10 * workloads.NODES
    for nodes in (max(1, largest // 10), largest):
        yield from _backlogs(settings, _SAMPLE, nodes, [settings.workers], runs=1)


def _backlogs(
    settings: Settings, default_names: Sequence[str], nodes: int, counts: Sequence[int], runs: int
) -> Iterator[Row]:
    names = [name for name in settings.workloads or default_names if name in workloads.BASIC]
    return measure(settings, names, nodes, settings.pods or workloads.PODS, counts, runs)


def measure(
    settings: Settings,
    names: Sequence[str],
    nodes: int,
    pods: int,
    counts: Sequence[int],
    runs: int,
) -> Iterator[Row]:
    """The counts of workers take turns, so that a drift in the machine's speed reaches them all."""
    with ExitStack() as stack:
        sandboxes = [stack.enter_context(Sandbox(kubernetes=False)) for _ in counts]
        members = [
            sandbox.start_worker(f"worker-{number}")
            for sandbox, count in zip(sandboxes, counts, strict=True)
            for number in range(count)
        ]
        for member in members:
            member.wait_ready()
        for run, name, sandbox in product(settings.run_numbers(runs), names, sandboxes):
            case = {"workload": name, "nodes": nodes, "pods": pods}
            pids = [member.pid for member in sandbox.workers.values()]
            job = case | {"redis": sandbox.redis_url, "cap": settings.cap, "worker_pids": pids}
            yield case | {"workers": len(pids), "run": run} | _lead(sandbox, job)


def _lead(sandbox: Sandbox, job: Row) -> Row:
    """Each run has a process of its own, so that its memory and CPU are the leader's alone."""
    command = [sys.executable, "-P", "-m", _LEADER, msgspec.json.encode(job).decode()]
    leader = sandbox.spawn("leader", command)
    try:
        status = leader.wait(_PATIENCE)
    except subprocess.TimeoutExpired:
        raise LabError(f"a run took more than {_PATIENCE} s") from None
    if status:
        raise LabError(f"the leader exited with status {status}: {leader.log(15)}")
    return msgspec.json.decode(leader.log(1), type=Row)
