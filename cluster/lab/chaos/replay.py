"""Submits a whole workload at once to three replicas and two workers, and audits the outcome."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from cluster.lab.audit import Audit, Result
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.api import Object
from cluster.lab.sandbox.members import Member

_STALL = 120  # seconds without a decision, after which the audit says what is left


@dataclass
class ShardCounts:
    """Who evaluated shards, summed over replicas."""

    by_workers: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)

    def add(self, replica: Member) -> None:
        metrics = replica.metrics()
        self.by_workers += int(metrics.value("berth_shard_evaluations_total", by="worker"))
        for sample in metrics.named("berth_shard_fallbacks_total"):
            if sample.value:
                self.fallbacks[sample.labels["cause"]] += int(sample.value)

    def __str__(self) -> str:
        total = self.by_workers + self.fallbacks.total()
        share = self.by_workers / total if total else 0
        causes = ", ".join(f"{cause} {count:,}" for cause, count in self.fallbacks.most_common())
        return (
            f"Workers evaluated {self.by_workers:,} of {total:,} shards ({share:.1%}); "
            f"the leader's fallback: {causes or 'none'}."
        )


@dataclass(frozen=True)
class ReplayResult:
    audit: Result
    shards: ShardCounts
    seconds: float


def submit(
    sandbox: Sandbox,
    create: Callable[[], object],
    pods: int,
    kill_leader: bool,
    on_progress: Callable[[int, int], None],
) -> ReplayResult:
    """Call `create`, and follow the pods that it leads to until each is bound or refused."""
    shards = ShardCounts()
    with (
        Audit(sandbox.kubeconfig, redis_url=sandbox.redis_url) as audit,
        ThreadPoolExecutor(1) as thread,
    ):
        started = moved = time.monotonic()
        creating = thread.submit(create)
        decided = 0
        try:
            while decided < pods and time.monotonic() - moved < _STALL:
                time.sleep(0.02)
                if creating.done():
                    creating.result()
                progress = audit.progress()
                if progress.bound + progress.unschedulable > decided:
                    decided, moved = progress.bound + progress.unschedulable, time.monotonic()
                    on_progress(decided, pods)
                if kill_leader and decided >= pods // 2:
                    kill_leader = False
                    leader = sandbox.wait_leader()
                    shards.add(leader)
                    audit.mark("kill-leader", leader.id)
                    leader.kill()
        except BaseException:
            sandbox.supervisor.close()  # or Ctrl-C would wait for the remaining creates
            raise
        seconds = time.monotonic() - started
        result = audit.finish()
    for replica in sandbox.replicas.values():
        if replica.alive:
            shards.add(replica)
    return ReplayResult(result, shards, seconds)


def replay(
    sandbox: Sandbox,
    nodes: list[Object],
    pods: list[Object],
    kill_leader: bool,
    on_progress: Callable[[int, int], None],
) -> ReplayResult:
    sandbox.api.create_many(nodes)
    sandbox.start_berth(replicas=3, workers=2)
    return submit(
        sandbox, lambda: sandbox.api.create_many(pods), len(pods), kill_leader, on_progress
    )
