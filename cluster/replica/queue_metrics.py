"""Metrics by queue. Only the leader's move, so sums over all replicas are right.

Labels name accounts that exist, and their series go when they do. No pod can add one.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cluster.leader.services import Services
from cluster.observe.evictions import CAUSES
from workers.engine import Figures, Statement

MOST_QUEUES = 2_000
MOST_RESOURCES = 16
_SAMPLE_EVERY = 1.0
_REST_PER_SECOND = 200  # so that a large tree is sampled less often
_LONGEST_GAP = 60.0  # a replica that saw no leader for longer may just have been cut off
_LABELS = ("kind", "queue", "parent")
_GAUGES = {
    "used": "What a queue's pods hold.",
    "demand": "What a queue's running and waiting pods ask for.",
    "share": "A Queue's fair share, or an ElasticQuota's min.",
    "limit": "A Queue's capability, or an ElasticQuota's max.",
}
_log = logging.getLogger("berth")


class QueueMetrics(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services
        self._seconds: dict[tuple[str, str, str], float] = {}
        self._families: list[Metric] = []
        self._has_warned = False
        services.metrics.registry.register(self)

    def collect(self) -> Iterable[Metric]:
        """On the probes' thread, after `refresh`."""
        return self._families

    async def meter(self, vacant_for: float) -> None:
        """For one term. Pods ran on while nobody led, so it counts that time too."""
        counted_until, pause = time.monotonic() - min(vacant_for, _LONGEST_GAP), _SAMPLE_EVERY
        while True:
            await asyncio.sleep(pause)
            if not self._services.holds_lock():  # it was frozen, and another may have counted
                continue
            now = time.monotonic()
            self._count(self._statements(), now - counted_until)
            counted_until = now
            pause = max(_SAMPLE_EVERY, (time.monotonic() - now) * _REST_PER_SECOND)

    def _count(self, statements: list[Statement], seconds: float) -> None:
        self._seconds = {
            key: self._seconds.get(key, 0.0) + seconds * _in_base_units(resource, figures.used)
            for each in statements
            for resource, figures in _resources(each)
            for key in [(each.kind, each.name, resource)]
        }

    def refresh(self, *, leading: bool) -> None:
        """A standby shows its counters too, since one that first appears above 0 loses that."""
        by_resource = (*_LABELS, "resource")
        seconds = CounterMetricFamily(
            "berth_queue_resource_seconds", "A queue's use, summed over time.", labels=by_resource
        )
        waiting = GaugeMetricFamily(
            "berth_queue_waiting_pods", "Pods that wait in a queue.", labels=_LABELS
        )
        gauges = {
            name: GaugeMetricFamily(f"berth_queue_{name}", help, labels=by_resource)
            for name, help in _GAUGES.items()
        }
        self._follow_in_evictions(statements := self._statements())
        for each in statements:
            labels = (each.kind, each.name, each.parent)
            if leading:
                waiting.add_metric(labels, each.waiting_pods)
            for resource, figures in _resources(each):
                total = self._seconds.get((each.kind, each.name, resource), 0.0)
                seconds.add_metric((*labels, resource), total)
                for name, gauge in gauges.items() if leading else ():
                    if (amount := getattr(figures, name)) is not None:
                        gauge.add_metric((*labels, resource), _in_base_units(resource, amount))
        self._families = [
            family for family in (seconds, waiting, *gauges.values()) if family.samples
        ]

    def _follow_in_evictions(self, statements: list[Statement]) -> None:
        """Each leaf's series are there before its first eviction, and go with it."""
        counter, parents = self._services.metrics.evictions, {each.parent for each in statements}
        names = {"", *(each.name for each in statements)}
        for family in counter.collect():
            for sample in family.samples:
                if sample.labels["queue"] not in names:
                    counter.remove(sample.labels["cause"], sample.labels["queue"])
        for name in (names - parents) | {""}:  # which is also the root's parent
            for cause in CAUSES:
                counter.labels(cause, name)

    def _statements(self) -> list[Statement]:
        statements = self._services.cache.engine.census.statements()
        if len(statements) > MOST_QUEUES and not self._has_warned:
            self._has_warned = True
            _log.warning("Only the first %d queues and quotas have metrics.", MOST_QUEUES)
        return statements[:MOST_QUEUES]


def _resources(statement: Statement) -> Iterator[tuple[str, Figures]]:
    return islice(statement.resources.items(), MOST_RESOURCES)


def _in_base_units(resource: str, amount: int) -> float:
    return amount / 1000 if resource == "cpu" else amount
