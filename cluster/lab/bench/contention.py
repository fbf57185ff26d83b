"""What waiting gangs, waiting teams and a gang's evictions cost the leader, and the other pods.

All but one run without an API server. `bare_scenes` plays those.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from cluster.lab.bench import meters, no_api, workloads
from cluster.lab.bench.images import Images, audited_sandbox
from cluster.lab.bench.latency import Stopwatch
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import start_idle
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox import Sandbox, gangs, objects
from cluster.lab.sandbox.members import Member, Metrics
from cluster.lab.sandbox.objects import Object
from cluster.lab.sandbox.openb import GPU
from cluster.lab.sandbox.waiting import wait_until

GPU_FREES = "one GPU frees"
NO_QUOTAS, AT_MAX, POOL_IS_EMPTY = "no quotas", "quotas at their max", "nothing left to borrow"
PREEMPTS, RECLAIMS = "the gang preempts", "the gang reclaims"

ATTEMPTS = "scheduler_schedule_attempts_total"
WAITING_IN_A_TEAM = 10
ORDINARY_EVERY = 0.1  # seconds
QUIET = 1.0  # seconds without a write, after which an event is taken to be dealt with
_SERVED = "apiserver_request_total"
_GANG_SIZE = 8
_GPU_NODES = 100


def ordinary_pod(name: str) -> Object:
    """It needs no CPU, so it fits on full nodes too."""
    return objects.pod(name, None, "64Mi")


def waiting_gangs(nodes: int, pods: int) -> Workload:
    """Every GPU runs a pod, and each member of the gangs wants one."""
    one_gpu = {GPU: 1}
    cluster = [objects.node(f"node-{n}", 64, "512Gi", resources={GPU: 8}) for n in range(nodes)]
    running = [
        objects.pod(f"running-{n}", resources=one_gpu, nodeName=f"node-{n % nodes}")
        for n in range(8 * nodes)
    ]
    names = [f"gang-{number}" for number in range(max(1, pods // _GANG_SIZE))]
    members = [
        gangs.member(f"{name}-{number}", name, resources=one_gpu)
        for name in names
        for number in range(_GANG_SIZE)
    ]
    groups = [gangs.pod_group(name, _GANG_SIZE) for name in names]
    return Workload(cluster, members, [*running, *groups])


def gpu_frees(settings: Settings, images: Images) -> Iterator[Row]:
    """100 gangs of 8 on a real API server, and 5,000 without."""
    nodes, pods = settings.nodes or _GPU_NODES, settings.pods or 100 * _GANG_SIZE
    for run in settings.run_numbers(default=1):
        case = {"workload": GPU_FREES, "case": "real API server", "nodes": nodes, "pods": pods}
        yield case | {"run": run} | _on_a_real_server(waiting_gangs(nodes, pods), settings, images)
    yield from _bare(settings, [GPU_FREES], nodes, settings.pods or 5000 * _GANG_SIZE)


def quotas(settings: Settings, images: Images) -> Iterator[Row]:
    pods = max(WAITING_IN_A_TEAM, settings.pods or 1000 * WAITING_IN_A_TEAM)
    yield from _bare(settings, [NO_QUOTAS, AT_MAX, POOL_IS_EMPTY], settings.nodes or 1000, pods)


def evicting_gang(settings: Settings, images: Images) -> Iterator[Row]:
    nodes = settings.nodes or workloads.NODES
    yield from _bare(settings, [PREEMPTS, RECLAIMS], nodes, min(settings.pods or 2000, nodes))


def _bare(settings: Settings, scenes: Sequence[str], nodes: int, pods: int) -> Iterator[Row]:
    return no_api.measure(settings, scenes, nodes, pods, [settings.workers], runs=1)


def _on_a_real_server(workload: Workload, settings: Settings, images: Images) -> Row:
    """A GPU frees twice: once alone, for its cost, and once among ordinary pods."""
    with audited_sandbox(images.prepare(workload)) as (sandbox, audit):

        def free_a_gpu(number: int) -> None:
            sandbox.api.delete("Pod", f"running-{number}")

        leader = start_idle(sandbox, settings)
        wait_until(lambda: not audit.progress().waiting, "the gangs to be refused", timeout=300)
        before = _totals_at_rest(sandbox, leader)
        cpu = meters.cpu_seconds([leader])
        free_a_gpu(0)
        after = _totals_at_rest(sandbox, leader)
        row: Row = {"leader_cpu_s": meters.cpu_seconds([leader]) - cpu}
        row |= {name: after[name] - before[name] for name in after}
        watch = Stopwatch(sandbox, audit)
        pods = [ordinary_pod(f"ordinary-{number}") for number in range(40)]
        watch.at_rate(pods, 1 / ORDINARY_EVERY, partial(free_a_gpu, 1))
        return row | watch.waits() | meters.verdict(audit.finish())


def _totals_at_rest(sandbox: Sandbox, leader: Member) -> Row:
    def totals() -> Row:
        # Idle replicas renew the Lease and check on the server all the time, which does not count.
        lines = sandbox.api.request("GET", "/metrics").splitlines()
        served = Metrics("\n".join(line for line in lines if line.startswith(_SERVED)))
        requests = served.value(_SERVED, resource="podgroups", verb="GET", code="200") + sum(
            served.value(_SERVED, resource=resource, verb=verb)
            for resource in ("pods", "events", "podgroups")
            for verb in ("POST", "PUT", "PATCH", "APPLY")
        )
        return {"attempts": leader.metrics().value(ATTEMPTS), "requests": requests}

    def steady() -> Row | None:
        first = totals()
        time.sleep(2 * QUIET)
        return first if totals() == first else None

    return wait_until(steady, "the replicas to come to rest", timeout=300)
