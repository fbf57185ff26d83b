"""What a replica keeps for its whole life and lends to each of its terms."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import redis.asyncio

from cluster.kube.client import ApiClient
from cluster.kube.lease import LeaseStore
from cluster.kube.writes import Writer
from cluster.leader.cache import Cache
from cluster.leader.events import EventRecorder
from cluster.leader.fanout.publisher import Publisher
from cluster.leader.settings import Settings
from cluster.observe.evictions import Eviction
from cluster.observe.metrics import Metrics
from cluster.observe.tracing import Tracing
from workers.redis.keys import Keys
from workers.runtime.outage import Outage


@dataclass(kw_only=True)
class Services:
    settings: Settings
    client: ApiClient
    writer: Writer
    api_outage: Outage
    lease: LeaseStore
    cache: Cache
    events: EventRecorder
    redis: redis.asyncio.Redis
    redis_outage: Outage
    keys: Keys
    publisher: Publisher
    metrics: Metrics
    tracing: Tracing
    epoch: int = 0  # the highest seen, so that it keeps rising if Redis and the Lease are lost
    binds: int = 0
    recent_evictions: deque[Eviction] = field(default_factory=lambda: deque(maxlen=200))
    lock_renewed_at: Callable[[], float] = time.monotonic  # for the running term

    def holds_lock(self) -> bool:
        return time.monotonic() - self.lock_renewed_at() < self.settings.lock_ttl
