"""A program that makes one run of a bare leader, and prints its row."""

import asyncio
import os
import sys
import time
from collections import Counter

import msgspec
import psutil
import uvloop

from cluster.lab.audit.at_bind import BindChecks
from cluster.lab.audit.history import History
from cluster.lab.bench import bare_scenes, meters, workloads
from cluster.lab.bench.bare_leader import BareLeader, Job, freeze_heap
from cluster.lab.bench.meters import Row
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox.objects import Object
from cluster.observe.metrics import FALLBACK_CAUSES
from cluster.queue.stages import Stage

_LOOK_EVERY = 0.005
_STAGES = ("pop", "fan_out", "place", "commit")


async def _backlog(leader: BareLeader) -> Row:
    job, api = leader.job, leader.api
    workload = workloads.BASIC[job.workload](job.nodes, job.pods)
    async with leader.leading(workload.nodes + workload.setup):
        row = await _timed(leader, workload.backlog) | {"sync_s": leader.sync_seconds}
    bound = [api.pods[key] for key in api.bound_at]
    if violation := _audit(workload.nodes, workload.setup + workload.backlog, bound):
        return row | {"void": meters.VIOLATION, "audit": violation}
    if not job.worker_pids:
        return row | {"void": ""}
    causes = {
        c: int(leader.metric("berth_shard_fallbacks_total", cause=c)) for c in FALLBACK_CAUSES
    }
    by_workers = int(leader.metric("berth_shard_evaluations_total", by="worker"))
    shards = ShardCounts(by_workers, +Counter(causes))
    return row | {
        "worker_shards": by_workers,
        "late_percent": meters.late_percent(ShardCounts(), shards),
        "void": meters.unused(ShardCounts(), shards),
    }


async def _timed(leader: BareLeader, pods: list[Object]) -> Row:
    job, services = leader.job, leader.services
    backlog = [leader.api.store(pod) for pod in pods]
    leader.api.version += 2  # for the writes of the Lease that the audit is given
    freeze_heap()
    before, began = await _spent(leader), time.monotonic()
    leader.api.announce(backlog)
    while services.binds < len(backlog):
        if job.cap and services.binds and time.monotonic() - began > job.cap:
            break
        pods_in = leader.term.pods_in
        if refused := pods_in[Stage.UNSCHEDULABLE] + pods_in[Stage.BACKOFF]:
            sys.exit(f"{refused} pods were not placed")
        await asyncio.sleep(_LOOK_EVERY)
    seconds, placed = time.monotonic() - began, services.binds
    spent = {name: amount - before[name] for name, amount in (await _spent(leader)).items()}
    return {
        "pods_per_second": placed / seconds,
        **{f"{name}_per_pod": amount / placed for name, amount in spent.items()},
        "leader_mib": meters.mebibytes(os.getpid()),
        "worker_mib": max(map(meters.mebibytes, job.worker_pids), default=None),
        "seconds": seconds,
        "capped": placed < len(backlog),
    }


async def _spent(leader: BareLeader) -> dict[str, float]:
    stats = await leader.services.redis.info("stats")
    workers = (psutil.Process(pid).cpu_times() for pid in leader.job.worker_pids)
    in_stage = "berth_cycle_stage_duration_seconds_sum"
    return {
        "leader_cpu_ms": 1000 * time.process_time(),
        "workers_cpu_ms": 1000 * sum(times.user + times.system for times in workers),
        "waiting_ms": 1000 * leader.term.fanout.waited,
        "redis_bytes": stats["total_net_input_bytes"] + stats["total_net_output_bytes"],
        **{f"{stage}_ms": 1000 * leader.metric(in_stage, stage=stage) for stage in _STAGES},
    }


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
    return await bare_scenes.SCENES.get(job.workload, _backlog)(BareLeader(job))


if __name__ == "__main__":
    result = uvloop.run(_main(msgspec.json.decode(sys.argv[1], type=Job)))
    print(msgspec.json.encode(result).decode())
