"""How long a pod waits: at a steady rate, across a leader's death, behind a backlog, and alone.

A wait runs from just before the pod's create request until the audit's watch shows it bound.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from cluster.lab.audit import Audit
from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images, audited_sandbox
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import start_idle, start_on_backlog
from cluster.lab.bench.workloads import Workload
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.members import Member
from cluster.lab.sandbox.objects import Object
from cluster.lab.sandbox.waiting import wait_until

STAGES = ("pop", "fan_out", "place", "commit", "bind")
_STAGE_METRIC = "berth_cycle_stage_duration_seconds"
_URGENT_PODS = 5


class Stopwatch:
    """Creates pods, and reads how long they waited from an audit."""

    def __init__(self, sandbox: Sandbox, audit: Audit) -> None:
        self._sandbox = sandbox
        self._audit = audit
        self._sent: dict[str, float] = {}

    def create(self, pod: Object) -> None:
        self._sent[f"default/{pod['metadata']['name']}"] = time.time()
        self._sandbox.api.create(pod)

    def at_rate(
        self, pods: list[Object], rate: float, half_way: Callable[[], None] | None = None
    ) -> float:
        """Create on a schedule that slow answers do not delay. Returns the rate achieved."""
        with ThreadPoolExecutor(32) as threads:
            began, creates = time.monotonic(), []
            for number, pod in enumerate(pods):
                time.sleep(max(0, began + number / rate - time.monotonic()))
                creates.append(threads.submit(self.create, pod))
                if half_way and number == len(pods) // 2:
                    creates.append(threads.submit(half_way))
            for create in creates:
                create.result()
        return len(pods) / (time.monotonic() - began + 1 / rate)

    def waits(self) -> Row:
        """Of the pods created since the last call, once they are all bound."""

        def all_bound() -> list[float] | None:
            binds = [bind for bind in self._audit.binds() if bind.pod in self._sent]
            waits = [1000 * (bind.at - self._sent[bind.pod]) for bind in binds]
            return waits if len(waits) == len(self._sent) else None

        waits = wait_until(all_bound, "the pods to be bound", timeout=120, interval=0.25)
        self._sent.clear()
        return meters.waits_row(waits)


def steady(settings: Settings, images: Images) -> Iterator[Row]:
    nodes, pods = settings.nodes or workloads.NODES, settings.pods or 1500
    image = images.prepare(Workload(workloads.fleet(nodes)))
    for run in settings.run_numbers(default=1):
        with audited_sandbox(image) as (sandbox, audit):
            leader = start_idle(sandbox, settings)
            watch, shards = Stopwatch(sandbox, audit), meters.shard_counts([leader])
            rate = watch.at_rate(workloads.plain_pods(range(pods)), settings.rate)
            calm = {"case": "steady", "pods_per_second": rate, **watch.waits()}
            fallback = _fallback_since(shards, leader, settings)
            more = workloads.plain_pods(range(pods, 2 * pods))
            rate = watch.at_rate(more, settings.rate, half_way=leader.kill)
            killed = {"case": "leader killed", "pods_per_second": rate, **watch.waits()}
            result = audit.finish()
        yield {"run": run, "nodes": nodes, **calm, **meters.verdict(result, fallback)}
        # A new leader evaluates shards itself until it has synced the workers: that is the cost.
        yield {"run": run, "nodes": nodes, **killed, **meters.verdict(result)}


def overtake(settings: Settings, images: Images) -> Iterator[Row]:
    nodes, pods = settings.nodes or workloads.NODES, settings.pods or 10_000
    backlog = workloads.plain_pods(range(pods))
    image = images.prepare(Workload(workloads.fleet(nodes), backlog, [workloads.URGENT]))
    urgent = [objects.pod(f"urgent-{n}", priorityClassName="urgent") for n in range(_URGENT_PODS)]
    for run in settings.run_numbers(default=1):
        with audited_sandbox(image) as (sandbox, audit):
            watch = Stopwatch(sandbox, audit)
            start_on_backlog(sandbox, settings)
            wait_until(lambda: audit.progress().bound, "the first bind", timeout=120, interval=0.1)
            watch.at_rate(urgent, rate=2)
            row = {"run": run, "nodes": nodes, "backlog": pods, **watch.waits()}
            left = audit.progress().waiting
            sandbox.stop_schedulers()
            result = audit.finish(at_rest=False)
        objection = "" if left else "the backlog ran out first"
        yield row | {"still_waiting": left} | meters.verdict(result, objection)


def lone_pod(settings: Settings, images: Images) -> Iterator[Row]:
    nodes, pods = settings.nodes or 1000, settings.pods or 50
    image = images.prepare(Workload(workloads.fleet(nodes)))
    for run in settings.run_numbers(default=1):
        with audited_sandbox(image) as (sandbox, audit):
            leader = start_idle(sandbox, settings)
            watch, shards = Stopwatch(sandbox, audit), meters.shard_counts([leader])
            stages = one_at_a_time(sandbox, leader, watch.create, range(pods))
            row = {"run": run, "nodes": nodes, **watch.waits(), **stages}
            fallback = _fallback_since(shards, leader, settings)
            result = audit.finish()
        yield row | meters.verdict(result, fallback)


def _fallback_since(before: ShardCounts, leader: Member, settings: Settings) -> str:
    return meters.fallback(before, meters.shard_counts([leader])) if settings.workers else ""


def one_at_a_time(
    sandbox: Sandbox, leader: Member, create: Callable[[Object], object], numbers: range
) -> Row:
    """The leader's mean time in each stage. No two pods are alike, so no result is cached."""
    before = leader.metrics()
    for pod in map(workloads.distinct, numbers):
        create(pod)
        time.sleep(0.05)  # or asking for the pod would compete with scheduling it
        sandbox.wait_bound(pod["metadata"]["name"])
    after = leader.metrics()

    def increase(series: str, stage: str) -> float:
        name = f"{_STAGE_METRIC}_{series}"
        return after.value(name, stage=stage) - before.value(name, stage=stage)

    def mean(stage: str) -> float | None:
        total, count = increase("sum", stage), increase("count", stage)
        return 1000 * total / count if count else None

    return {f"{stage}_ms": mean(stage) for stage in STAGES}
