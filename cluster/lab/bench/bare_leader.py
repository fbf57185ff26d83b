"""A program that schedules one backlog with the leader's own queues, fan-out and engine.

It does what a cycle does, except to talk to an API server: a placed pod comes straight back as the
bound object that the watch would bring, and is parsed and applied within the timed window.
"""

import asyncio
import gc
import os
import sys
import time
import uuid
from collections import defaultdict

import msgspec
import psutil
import uvloop

from cluster.coordination.queues import Queues, RecordedDecision
from cluster.lab.audit.at_bind import BindChecks
from cluster.lab.audit.history import History
from cluster.lab.bench import meters, workloads
from cluster.lab.bench.meters import Row
from cluster.lab.sandbox.objects import Object
from cluster.leader.fanout import FanOut
from cluster.leader.publisher import Publisher
from cluster.observe.metrics import Metrics
from cluster.settings import Settings
from workers.engine import Engine, Placed, default_config
from workers.keys import Keys
from workers.model import Pod, parse
from workers.redis_address import RedisAddress

_SYNC_SECONDS = 120
_CREATED = "2025-01-01T00:00:00Z"


class Job(msgspec.Struct):
    workload: str
    nodes: int
    pods: int
    redis: str
    cap: float | None
    worker_pids: list[int]


class _Leader:
    def __init__(self, job: Job) -> None:
        self._job = job
        address, self._keys = RedisAddress.parse(job.redis), Keys("berth")
        self._token = f"bench/{uuid.uuid4().hex}"
        self._redis = address.async_client(timeout=30)
        self._publisher = Publisher(address)
        config = default_config("berth")
        self._engine = Engine(config)
        self._metrics = Metrics()
        self._queues = Queues(self._redis, self._keys, self._token)
        self._fanout = FanOut(
            *(self._redis, self._publisher, self._keys, self._token),
            *(self._engine, config, self._metrics),
        )
        self._version = 0
        self._objects: dict[str, Object] = {}
        self._pending: dict[str, Pod] = {}
        self._stages: dict[str, float] = defaultdict(float)
        self.bound: list[Object] = []

    def load(self, nodes: list[Object], pods: list[Object]) -> None:
        for obj in (*nodes, *pods):
            self._version += 1
            uid = str(uuid.UUID(int=self._version))
            obj["metadata"] |= {"uid": uid, "resourceVersion": str(self._version)}
            obj["metadata"]["creationTimestamp"] = _CREATED
            self._engine.apply(record := parse(obj["kind"], obj))
            if isinstance(record, Pod):
                self._objects[uid], self._pending[uid] = obj, record
        self._version += 2  # for the two writes of the Lease that the audit is given

    async def run(self) -> Row:
        await self._redis.set(self._keys.lock, self._token)
        await self._queues.reconcile({}, held=())  # drops what a capped run left
        await self._queues.pop(0)
        await self._publisher.warm_up()
        async with asyncio.TaskGroup() as group:
            syncing = group.create_task(self._fanout.run())
            began = time.monotonic()
            while not self._synced():
                if time.monotonic() - began > _SYNC_SECONDS:
                    sys.exit(f"the workers did not sync within {_SYNC_SECONDS} s")
                await asyncio.sleep(0.02)
            row = {"sync_s": time.monotonic() - began}
            row = await self._timed() | row
            syncing.cancel()
        self._publisher.close()
        return row

    def _synced(self) -> bool:
        reports = self._fanout.reports().values()
        ready = [each for each in reports if each.usable and each.synced == each.shards > 0]
        return len(ready) == len(self._job.worker_pids)

    async def _timed(self) -> Row:
        job = self._job
        gc.set_threshold(20_000)  # this and the freeze as in a replica
        gc.collect()
        gc.freeze()
        before, began = await self._spent(), time.monotonic()
        for pod in self._pending.values():
            self._queues.add(pod, time.time())
        while self._pending and not (job.cap and time.monotonic() - began > job.cap):
            await self._cycle()
        await self._queues.pop(0)
        seconds, placed = time.monotonic() - began, len(self.bound)
        spent = {name: amount - before[name] for name, amount in (await self._spent()).items()}
        spent |= {f"{stage}_ms": 1000 * total for stage, total in self._stages.items()}
        return {
            "pods_per_second": placed / seconds,
            **{f"{name}_per_pod": amount / placed for name, amount in spent.items()},
            "leader_mib": meters.mebibytes(os.getpid()),
            "worker_mib": max(map(meters.mebibytes, job.worker_pids), default=None),
            "seconds": seconds,
            "capped": bool(self._pending),
        }

    async def _cycle(self) -> None:
        began = time.perf_counter()
        popped = await self._queues.pop(Settings.batch_size)
        began = self._lap("pop", began)
        batch = self._engine.plan([self._pending.pop(uid) for uid, _ in popped])
        answers = await self._fanout.evaluate(batch)
        began = self._lap("fan_out", began)
        decisions = list(self._engine.place(batch, answers))
        began = self._lap("place", began)
        for decision in decisions:
            if not isinstance(decision, Placed):
                sys.exit(f"{decision.pod.key} was not placed: {decision.message}")
            self._bind(decision)
        self._lap("apply", began)

    def _lap(self, stage: str, began: float) -> float:
        now = time.perf_counter()
        self._stages[stage] += now - began
        return now

    def _bind(self, placed: Placed) -> None:
        uid = placed.pod.uid
        recorded = RecordedDecision(placed.node, time.time(), 1, 1, placed.feasible, placed.ranking)
        self._queues.record(uid, recorded)
        self._version += 1
        pending = self._objects[uid]
        bound = pending | {
            "metadata": pending["metadata"] | {"resourceVersion": str(self._version)},
            "spec": pending["spec"] | {"nodeName": placed.node},
        }
        self._engine.apply(parse("Pod", bound))
        self._queues.drop(uid)
        self.bound.append(bound)

    async def _spent(self) -> dict[str, float]:
        stats = await self._redis.info("stats")
        workers = (psutil.Process(pid).cpu_times() for pid in self._job.worker_pids)
        return {
            "leader_cpu_ms": 1000 * time.process_time(),
            "workers_cpu_ms": 1000 * sum(times.user + times.system for times in workers),
            "redis_bytes": stats["total_net_input_bytes"] + stats["total_net_output_bytes"],
        }

    def fallbacks(self) -> str:
        counted = {
            sample.labels["cause"]: sample.value
            for family in self._metrics.fallbacks.collect()
            for sample in family.samples
            if sample.name.endswith("_total") and sample.value and self._job.worker_pids
        }
        return f"the leader evaluated shards itself ({', '.join(counted)})" if counted else ""


def _audit(nodes: list[Object], pods: list[Object], bound: list[Object]) -> str:
    """The audit's checks of a bind, on the history that an API server would have shown."""
    history, version = History(), len(nodes) + len(pods)
    for kind, log in history.logs.items():
        log.replace({"Node": nodes, "Pod": pods}.get(kind, []), version, 0)
    versions = {pod["metadata"]["uid"]: int(pod["metadata"]["resourceVersion"]) for pod in pods}
    intents = [
        ("default", meta["name"], meta["uid"], versions[meta["uid"]], spec["nodeName"])
        for meta, spec in ((pod["metadata"], pod["spec"]) for pod in bound)
    ]
    for offset, log_entry in enumerate([{"watermark": version}, {"intents": intents}], 1):
        annotations = {"berth/commit-log": msgspec.json.encode(log_entry).decode()}
        metadata = {
            "name": "berth",
            "resourceVersion": version + offset,
            "annotations": annotations,
        }
        history.lease.apply({"type": "MODIFIED", "object": {"metadata": metadata}}, 0)
    for pod in bound:
        history.pods.apply({"type": "MODIFIED", "object": pod}, 0)
    found = BindChecks(history, {"berth"}, lag=0).violations
    return f"{found[0].check}: {found[0].subject} {found[0].message}" if found else ""


async def _main(job: Job) -> Row:
    workload = workloads.BASIC[job.workload](job.nodes, job.pods)
    leader = _Leader(job)
    leader.load(workload.nodes, workload.backlog)
    row = await leader.run()
    if violation := _audit(workload.nodes, workload.backlog, leader.bound):
        return row | {"void": meters.VIOLATION, "audit": violation}
    return row | {"void": leader.fallbacks()}


if __name__ == "__main__":
    result = uvloop.run(_main(msgspec.json.decode(sys.argv[1], type=Job)))
    print(msgspec.json.encode(result).decode())
