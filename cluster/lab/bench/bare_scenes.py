"""What one event costs a bare leader whose cluster is contended, and how long other pods wait."""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from cluster.lab.bench import contention, workloads
from cluster.lab.bench.bare_leader import BareLeader, freeze_heap
from cluster.lab.bench.contention import ORDINARY_EVERY, QUIET
from cluster.lab.bench.meters import Row, waits_row
from cluster.lab.sandbox import gangs, objects
from cluster.queue.stages import Stage

_PATIENCE = 300  # seconds
_LOOK_EVERY = 0.02
_AT_REST = (Stage.GATED, Stage.UNSCHEDULABLE)
_numbers = itertools.count()


async def _until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited {_PATIENCE} s for {what}")
        await asyncio.sleep(_LOOK_EVERY)


async def _come_to_rest(leader: BareLeader) -> None:
    """Until every pending pod has been parked, and nothing written, for a while."""
    requests, busy_at = leader.api.requests, time.monotonic()

    def rests() -> bool:
        nonlocal requests, busy_at
        stages = leader.term.pods_in.items()
        if requests != leader.api.requests or any(n for s, n in stages if s not in _AT_REST):
            requests, busy_at = leader.api.requests, time.monotonic()
        return time.monotonic() > busy_at + QUIET

    await _until(rests, "the leader to come to rest")


async def _cost(leader: BareLeader, event: Callable[[], None]) -> Row:
    """From rest to rest. The CPU includes that of idling until the rest is certain."""
    await _come_to_rest(leader)
    freeze_heap()
    attempts, requests = leader.metric(contention.ATTEMPTS), leader.api.requests
    began = time.process_time()
    event()
    await _come_to_rest(leader)
    return {
        "leader_cpu_s": time.process_time() - began,
        "attempts": leader.metric(contention.ATTEMPTS) - attempts,
        "requests": float(leader.api.requests - requests),
    }


@asynccontextmanager
async def _ordinary_pods(leader: BareLeader, row: Row) -> AsyncIterator[None]:
    """They keep coming during the body. A wait counts from when the pod was due, so that a leader
    that holds up the event loop gains nothing by it.
    """
    due: dict[str, float] = {}
    began = time.monotonic()

    def create_those_due() -> None:
        while (at := began + len(due) * ORDINARY_EVERY) <= time.monotonic():
            name = f"ordinary-{next(_numbers)}"
            due[f"default/{name}"] = at
            leader.api.show(contention.ordinary_pod(name))

    async def keep_creating() -> None:
        while True:
            create_those_due()
            await asyncio.sleep(began + len(due) * ORDINARY_EVERY - time.monotonic())

    creating = asyncio.create_task(keep_creating())
    yield
    creating.cancel()
    create_those_due()
    bound_at = leader.api.bound_at
    await _until(lambda: due.keys() <= bound_at.keys(), "the ordinary pods to be bound")
    row |= waits_row([1000 * (bound_at[key] - at) for key, at in due.items()])


async def _twice(leader: BareLeader, event: Callable[[int], None]) -> Row:
    """Once alone, for its cost, and once among ordinary pods, for their waits."""
    row = await _cost(leader, partial(event, 0))
    async with _ordinary_pods(leader, row):
        await asyncio.sleep(QUIET)
        event(1)
        await asyncio.sleep(2 * QUIET)
    return row


async def _gpu_frees(leader: BareLeader) -> Row:
    cluster = contention.waiting_gangs(leader.job.nodes, leader.job.pods)
    async with leader.leading([*cluster.nodes, *cluster.setup, *cluster.backlog]):
        return await _twice(leader, lambda number: leader.api.remove(f"default/running-{number}"))


async def _quota_is_edited(leader: BareLeader, *, quotas: bool, capped: bool = False) -> Row:
    """One team gets one more CPU, which lets one pod start."""
    teams = leader.job.pods // contention.WAITING_IN_A_TEAM
    cluster = workloads.fleet(leader.job.nodes)
    limits, pods = [], []
    for number in range(teams):
        team, node = f"team-{number}", cluster[number % len(cluster)]["metadata"]["name"]
        pods.append(objects.pod("running", 1, namespace=team, nodeName=node))
        if quotas:
            limits.append(gangs.elastic_quota(team, {"cpu": 1}, {"cpu": 1} if capped else None))
            waiting = range(contention.WAITING_IN_A_TEAM)
            pods += [objects.pod(f"waiting-{n}", 1, namespace=team) for n in waiting]

    def edit(number: int) -> None:
        if quotas:
            quota = limits[number % teams]
            more = {"cpu": str(int(quota["spec"]["min"]["cpu"]) + 1)}
            quota["spec"] = {"min": more, "max": more if capped else {}}
            leader.api.show(quota)

    async with leader.leading([*cluster, *limits, *pods]):
        await _come_to_rest(leader)
        calm: Row = {}
        async with _ordinary_pods(leader, calm):
            await asyncio.sleep(3 * QUIET)
        row = {"unrelated_pod_ms": calm["p50_ms"]} | await _twice(leader, edit)
    started = sum(key.startswith("team-") for key in leader.api.bound_at)
    return row | {"void": "" if started == 2 * quotas else f"two edits started {started} pods"}


async def _gang_evicts(leader: BareLeader, *, reclaims: bool) -> Row:
    """Four pods fill each node, and each member needs the room of two."""
    size, quarter = leader.job.pods, workloads.NODE_CPU // 4
    nodes = workloads.fleet(leader.job.nodes)
    cluster = [*nodes, gangs.pod_group("large", size, "owner")]
    for number, node in enumerate(nodes * 4):
        where = node["metadata"]["name"]
        cluster.append(objects.pod(f"running-{number}", quarter, namespace="other", nodeName=where))
    if reclaims:
        own, total = size * 2 * quarter, len(nodes) * workloads.NODE_CPU
        cluster.append(gangs.elastic_quota("owner", {"cpu": own}))
        cluster.append(gangs.elastic_quota("other", {"cpu": total - own}))
    priority = 0 if reclaims else 1000
    members = [
        gangs.member(f"member-{n}", "large", 2 * quarter, namespace="owner", priority=priority)
        for n in range(size)
    ]
    api, row = leader.api, Row()
    async with leader.leading(cluster):
        records = [api.store(member) for member in members]
        keys = {record.key for record in records}
        await _come_to_rest(leader)
        freeze_heap()
        began, cpu = time.monotonic(), time.process_time()
        async with _ordinary_pods(leader, row):
            api.announce(records)
            await _until(lambda: keys <= api.bound_at.keys(), "the gang to start")
            spent = {"seconds": time.monotonic() - began, "leader_cpu_s": time.process_time() - cpu}
    void = "" if api.deletions == 2 * size else f"it evicted {api.deletions} pods, not {2 * size}"
    return spent | {"victims": api.deletions} | row | {"void": void}


SCENES: dict[str, Callable[[BareLeader], Awaitable[Row]]] = {
    contention.GPU_FREES: _gpu_frees,
    contention.NO_QUOTAS: partial(_quota_is_edited, quotas=False),
    contention.AT_MAX: partial(_quota_is_edited, quotas=True, capped=True),
    contention.POOL_IS_EMPTY: partial(_quota_is_edited, quotas=True),
    contention.PREEMPTS: partial(_gang_evicts, reclaims=False),
    contention.RECLAIMS: partial(_gang_evicts, reclaims=True),
}
