"""A real term on real Redis and workers, whose Writer writes nothing.

In place of the API server, each change to a pod or a quota comes straight back as the watch
would bring it, and is parsed and applied on the leader's time.
"""

import asyncio
import gc
import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import cast

import msgspec

from cluster.coordination.commit_log import Intent, Log, Stored
from cluster.coordination.election import Change
from cluster.kube.client import ApiClient
from cluster.kube.lease import LeaseStore
from cluster.kube.session import Body
from cluster.kube.writes import NullWriter, Patch
from cluster.lab.sandbox.objects import Object
from cluster.leader.cache import Cache
from cluster.leader.events import EventRecorder
from cluster.leader.fanout.publisher import Publisher
from cluster.leader.services import Services
from cluster.leader.settings import Settings
from cluster.leader.term import Term
from cluster.observe.metrics import Metrics
from cluster.observe.tracing import Tracing
from workers.engine import default_config
from workers.model import Pod, Record, parse
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage
from workers.runtime.time_limit import TimeLimit

_SYNC_SECONDS = 120
_NO_CLIENT = cast("ApiClient", None)  # no watch is started


class Job(msgspec.Struct):
    workload: str
    nodes: int
    pods: int
    redis: str
    cap: float | None
    worker_pids: list[int]


class Echo(NullWriter):
    """Keeps the objects, and shows the cache each change."""

    def __init__(self, cache: Cache, settings: Settings) -> None:
        super().__init__()
        self.version = 0
        self.requests = 0
        self.deletions = 0
        self.pods: dict[str, Object] = {}  # by key
        self.bound_at: dict[str, float] = {}  # by key, in the order of the binds
        self._others: dict[str, Object] = {}  # by path
        self._cache = cache
        self._kinds = settings.config.kinds
        self._created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    def store(self, obj: Object) -> Record:
        """Gives the object its next version, in place."""
        self.version += 1
        new = {"uid": str(uuid.UUID(int=self.version)), "creationTimestamp": self._created}
        obj["metadata"] = new | obj["metadata"] | {"resourceVersion": str(self.version)}
        record = parse(self._kinds[obj["kind"]], obj)
        if obj["kind"] == "Pod":
            self.pods[record.key] = obj
        else:
            self._others[self._kinds[obj["kind"]].path_of(record)] = obj
        return record

    def announce(self, records: Iterable[Record]) -> None:
        for record in records:
            self._cache.watched(record.kind, record.key, record, record.resource_version)

    def show(self, obj: Object) -> None:
        self.announce([self.store(obj)])

    def remove(self, pod_key: str) -> None:
        if self.pods.pop(pod_key, None):
            self.version += 1
            self._cache.watched("Pod", pod_key, None, self.version)

    async def bind(self, intent: Intent, annotations: dict[str, str], traceparent: str) -> None:
        await super().bind(intent, annotations, traceparent)
        pod = self.pods[intent.key]
        self.show(pod | {"spec": pod["spec"] | {"nodeName": intent.node}, "status": {}})
        self.bound_at[intent.key] = time.monotonic()

    async def patch_status(self, pod: Pod, status: Object) -> None:
        await super().patch_status(pod, status)
        if (stored := self.pods.get(pod.key)) and "nodeName" not in stored["spec"]:
            self.show(stored | {"status": stored.get("status", {}) | status})

    async def patch(self, patch: Patch) -> None:
        await super().patch(patch)
        if obj := self._others.get(patch.path.removesuffix("/status")):
            obj |= patch.changes
            self.show(obj)

    async def read(self, path: str, timeout: float) -> Object:
        """For the client. A leader reads a PodGroup again before it binds the gang."""
        self.requests += 1
        return self._others[path]

    async def delete(self, victim: Pod) -> None:
        await super().delete(victim)
        self.deletions += 1
        self.remove(victim.key)

    async def _send(self, method: str, path: str, body: Body, traceparent: str = "") -> None:
        self.requests += 1


class _EmptyLease(LeaseStore):
    """An intact log with nothing in it, so that the term has nothing to recover."""

    async def read(self) -> Stored:
        return Stored(uid="bench", resource_version="1", log=Log(lease="bench"), holder="")


class BareLeader:
    """It has the default flags and configuration."""

    def __init__(self, job: Job) -> None:
        address = RedisAddress.parse(job.redis)
        settings = Settings(
            id="bench", scheduler_name="berth", redis=address, config=default_config("berth")
        )
        metrics, api_outage = Metrics(), Outage("the API server")
        cache = Cache(_NO_CLIENT, settings.config, api_outage, TimeLimit(settings.pod_timeout))
        self.job = job
        self.api = writer = Echo(cache, settings)
        self.services = Services(
            settings=settings,
            client=cast("ApiClient", writer),
            writer=writer,
            api_outage=api_outage,
            lease=_EmptyLease(
                _NO_CLIENT, "kube-system", "berth", "bench", timeout=1, writer=writer
            ),
            cache=cache,
            events=EventRecorder(writer, settings.id, metrics.dropped_events.inc),
            redis=address.async_client(timeout=30),
            redis_outage=Outage(f"Redis at {address}"),
            keys=Keys(settings.scheduler_name),
            publisher=Publisher(address),
            metrics=metrics,
            tracing=Tracing("berth-scheduler", settings.id, metrics.dropped_spans),
        )
        token = f"bench/{uuid.uuid4().hex}"
        self.term = Term(self.services, token, Change(token, "a benchmark", vacant_for=0.0))
        self.sync_seconds = 0.0

    @asynccontextmanager
    async def leading(self, cluster: list[Object]) -> AsyncIterator[None]:
        """Over these objects. The body begins when the workers have synced."""
        services = self.services
        records = [self.api.store(obj) for obj in cluster]
        for kind in dict.fromkeys(record.kind for record in records):
            listed = [record for record in records if record.kind == kind]
            services.cache.listed(kind, listed, self.api.version)
        await services.cache.apply()
        await services.redis.set(services.keys.lock, self.term.token)
        await services.publisher.warm_up()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.term.run()), group.create_task(services.events.run())]
            began = time.monotonic()
            while not self._synced():
                if time.monotonic() - began > _SYNC_SECONDS:
                    sys.exit(f"the workers did not sync within {_SYNC_SECONDS} s")
                await asyncio.sleep(0.02)
            self.sync_seconds = time.monotonic() - began
            yield
            for task in tasks:
                task.cancel()
        services.publisher.close()

    def _synced(self) -> bool:
        reports = self.term.fanout.reports().values()
        ready = [each for each in reports if each.usable and each.synced == each.shards > 0]
        return not self.term.waiting_on and len(ready) == len(self.job.worker_pids)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for family in self.services.metrics.registry.collect()
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def freeze_heap() -> None:
    """As a replica does once it has synced."""
    gc.set_threshold(20_000)
    gc.collect()
    gc.freeze()
