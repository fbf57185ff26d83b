"""A program that schedules one backlog with a real term, on a Writer that writes nothing.

In place of the API server, each bind comes straight back as the bound pod that the watch would
bring, which is parsed and applied within the timed window.
"""

import asyncio
import gc
import os
import sys
import time
import uuid
from collections import Counter
from typing import cast

import msgspec
import psutil
import uvloop

from cluster.coordination.commit_log import Intent, Log, Stored
from cluster.coordination.election import Change
from cluster.kube.client import ApiClient
from cluster.kube.lease import LeaseStore
from cluster.kube.writes import NullWriter
from cluster.lab.audit.at_bind import BindChecks
from cluster.lab.audit.history import History
from cluster.lab.bench import meters, workloads
from cluster.lab.bench.meters import Row
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox.objects import Object
from cluster.leader.cache import Cache
from cluster.leader.fanout.publisher import Publisher
from cluster.leader.reporting.events import EventRecorder
from cluster.leader.services import Services
from cluster.leader.settings import Settings
from cluster.leader.term import Term
from cluster.observe.metrics import FALLBACK_CAUSES, Metrics
from cluster.observe.tracing import Tracing
from cluster.queue.stages import Stage
from workers.engine import default_config
from workers.model import Record, parse
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage

_SYNC_SECONDS = 120
_LOOK_EVERY = 0.005
_CREATED = "2025-01-01T00:00:00Z"
_STAGES = ("pop", "fan_out", "place", "commit")
_NO_CLIENT = cast("ApiClient", None)  # no watch is started, and nothing else reads


class Job(msgspec.Struct):
    workload: str
    nodes: int
    pods: int
    redis: str
    cap: float | None
    worker_pids: list[int]


class _EchoedBinds(NullWriter):
    """Shows the cache each bind, as the watch would."""

    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.version = 0
        self.pending: dict[str, Object] = {}  # by UID
        self.bound: list[Object] = []
        self._cache = cache

    async def bind(self, intent: Intent, annotations: dict[str, str], traceparent: str) -> None:
        await super().bind(intent, annotations, traceparent)
        self.version += 1
        pod = self.pending.pop(intent.uid)
        bound = pod | {
            "metadata": pod["metadata"] | {"resourceVersion": str(self.version)},
            "spec": pod["spec"] | {"nodeName": intent.node},
        }
        self.bound.append(bound)
        self._cache.watched("Pod", intent.key, parse("Pod", bound), self.version)


class _EmptyLease(LeaseStore):
    """An intact log with nothing in it, so that the term has nothing to recover."""

    async def read(self) -> Stored:
        return Stored(uid="bench", resource_version="1", log=Log(lease="bench"), holder="")


def _services(address: RedisAddress) -> tuple[Services, _EchoedBinds]:
    settings = Settings(
        id="bench", scheduler_name="berth", redis=address, config=default_config("berth")
    )
    metrics, api_outage = Metrics(), Outage("the API server")
    cache = Cache(_NO_CLIENT, settings.config, api_outage)
    writer = _EchoedBinds(cache)
    services = Services(
        settings=settings,
        client=_NO_CLIENT,
        writer=writer,
        api_outage=api_outage,
        lease=_EmptyLease(_NO_CLIENT, "kube-system", "berth", "bench", timeout=1, writer=writer),
        cache=cache,
        events=EventRecorder(writer, settings.id, metrics.dropped_events.inc),
        redis=address.async_client(timeout=30),
        redis_outage=Outage(f"Redis at {address}"),
        keys=Keys(settings.scheduler_name),
        publisher=Publisher(address),
        metrics=metrics,
        tracing=Tracing("berth-scheduler", settings.id, metrics.dropped_spans),
    )
    return services, writer


class _Leader:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._services, self.writer = _services(RedisAddress.parse(job.redis))
        self._redis = self._services.redis
        self._metrics = self._services.metrics
        token = f"bench/{uuid.uuid4().hex}"
        self._term = Term(self._services, token, Change(token, "a benchmark", vacant_for=0.0))
        self._backlog: list[Record] = []

    def load(self, nodes: list[Object], pods: list[Object]) -> None:
        for version, obj in enumerate(nodes + pods, start=1):
            obj["metadata"] |= {
                "uid": str(uuid.UUID(int=version)),
                "resourceVersion": str(version),
                "creationTimestamp": _CREATED,
            }
        self._services.cache.listed("Node", [parse("Node", node) for node in nodes], len(nodes))
        self._backlog = [parse("Pod", pod) for pod in pods]
        self.writer.pending = {pod["metadata"]["uid"]: pod for pod in pods}
        # Two more, for the writes of the Lease that the audit is given.
        self.writer.version = len(nodes) + len(pods) + 2

    async def run(self) -> Row:
        services = self._services
        await services.cache.apply()
        await self._redis.set(services.keys.lock, self._term.token)
        await services.publisher.warm_up()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._term.run()), group.create_task(services.events.run())]
            began = time.monotonic()
            while not self._synced():
                if time.monotonic() - began > _SYNC_SECONDS:
                    sys.exit(f"the workers did not sync within {_SYNC_SECONDS} s")
                await asyncio.sleep(0.02)
            row = {"sync_s": time.monotonic() - began}
            row = await self._timed() | row
            for task in tasks:
                task.cancel()
        services.publisher.close()
        return row

    def _synced(self) -> bool:
        reports = self._term.fanout.reports().values()
        ready = [each for each in reports if each.usable and each.synced == each.shards > 0]
        return not self._term.waiting_on and len(ready) == len(self._job.worker_pids)

    async def _timed(self) -> Row:
        job, services = self._job, self._services
        gc.set_threshold(20_000)  # this and the freeze as in a replica
        gc.collect()
        gc.freeze()
        before, began = await self._spent(), time.monotonic()
        for pod in self._backlog:
            services.cache.watched("Pod", pod.key, pod, pod.resource_version)
        while services.binds < len(self._backlog):
            if job.cap and services.binds and time.monotonic() - began > job.cap:
                break
            pods_in = self._term.pods_in
            if refused := pods_in[Stage.UNSCHEDULABLE] + pods_in[Stage.BACKOFF]:
                sys.exit(f"{refused} pods were not placed")
            await asyncio.sleep(_LOOK_EVERY)
        seconds, placed = time.monotonic() - began, services.binds
        spent = {name: amount - before[name] for name, amount in (await self._spent()).items()}
        return {
            "pods_per_second": placed / seconds,
            **{f"{name}_per_pod": amount / placed for name, amount in spent.items()},
            "leader_mib": meters.mebibytes(os.getpid()),
            "worker_mib": max(map(meters.mebibytes, job.worker_pids), default=None),
            "seconds": seconds,
            "capped": placed < len(self._backlog),
        }

    def _seconds_in(self, stage: str) -> float:
        name = "berth_cycle_stage_duration_seconds_sum"
        return self._metrics.registry.get_sample_value(name, {"stage": stage}) or 0.0

    async def _spent(self) -> dict[str, float]:
        stats = await self._redis.info("stats")
        workers = (psutil.Process(pid).cpu_times() for pid in self._job.worker_pids)
        return {
            "leader_cpu_ms": 1000 * time.process_time(),
            "workers_cpu_ms": 1000 * sum(times.user + times.system for times in workers),
            "waiting_ms": 1000 * self._term.fanout.waited,
            "redis_bytes": stats["total_net_input_bytes"] + stats["total_net_output_bytes"],
            **{f"{stage}_ms": 1000 * self._seconds_in(stage) for stage in _STAGES},
        }

    def shard_counts(self) -> ShardCounts:
        def total(name: str, **labels: str) -> int:
            return int(self._metrics.registry.get_sample_value(f"{name}_total", labels) or 0)

        causes = {cause: total("berth_shard_fallbacks", cause=cause) for cause in FALLBACK_CAUSES}
        return ShardCounts(total("berth_shard_evaluations", by="worker"), +Counter(causes))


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
    if violation := _audit(workload.nodes, workload.backlog, leader.writer.bound):
        return row | {"void": meters.VIOLATION, "audit": violation}
    if not job.worker_pids:
        return row | {"void": ""}
    shards = leader.shard_counts()
    return row | {
        "worker_shards": shards.by_workers,
        "late_percent": meters.late_percent(ShardCounts(), shards),
        "void": meters.unused(ShardCounts(), shards),
    }


if __name__ == "__main__":
    result = uvloop.run(_main(msgspec.json.decode(sys.argv[1], type=Job)))
    print(msgspec.json.encode(result).decode())
