"""Reports each eviction: in the victim's trace and its preemptor's, an event, the log and a count.

A killed leader may have deleted a pod and told nobody. So its successor writes the spans and the
event again for the victims that it has seen leave. The event's name makes a repeat harmless, and
readers of a trace prefer the span that is not marked as `berth.inherited`.
"""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from cluster.leader.services import Services
from cluster.observe import pod_trace
from cluster.observe.evictions import Eviction
from cluster.observe.names import names, owners
from cluster.observe.pod_spans import Attributes
from workers.framework.evictions import MOVE, Grounds
from workers.model import Pod
from workers.model.quantity import format_quantity

_log = logging.getLogger("berth")
_VICTIMS_LINKED = 128  # the most links that OpenTelemetry keeps on a span
_INHERITED: Attributes = {"berth.inherited": "true"}


class Preemptor(NamedTuple):
    """The pod that speaks for a unit. Of one that has gone, only its names may be known."""

    namespace: str
    name: str
    uid: str
    scheduler_name: str
    pod: Pod | None = None

    @classmethod
    def of(cls, pod: Pod) -> Self:
        return cls(pod.namespace, pod.name, pod.uid, pod.scheduler_name, pod)

    @property
    def owners(self) -> Attributes:
        return owners(self.pod) if self.pod else {}


class Evictions:
    def __init__(self, services: Services) -> None:
        self._services = services

    def report(
        self, victim: Pod, node: str, grounds: Grounds, preemptor: Preemptor | None = None
    ) -> None:
        """This leader has deleted the victim."""
        eviction = _eviction(victim, node, grounds, preemptor, time.time())
        self._publish(eviction, victim, preemptor, {})
        self._services.metrics.evictions.labels(eviction.cause, eviction.queue).inc()
        extra = {"trace_id": pod_trace.trace_id(victim.uid)}
        _log.info("Evicted %s from %s. %s", victim.key, node, eviction.why(), extra=extra)

    def repeat(self, uid: str, grounds: Grounds, preemptor: Preemptor | None = None) -> None:
        """For one of the cache's `evicted`, which an earlier leader deleted and counted."""
        if seen := self._services.cache.evicted.get(uid):
            victim, at = seen
            eviction = _eviction(victim, victim.node_name, grounds, preemptor, at)
            self._publish(eviction, victim, preemptor, _INHERITED)

    def preempted(
        self,
        preemptor: Preemptor,
        node: str,
        victims: Sequence[Pod],
        started: float,
        *,
        error: str = "",
        inherited: bool = False,
    ) -> None:
        """The span in the preemptor's trace that leads to its victims'."""
        if not (victims or error):
            return
        linked = victims[:_VICTIMS_LINKED]
        attributes = names(preemptor.namespace, preemptor.name, preemptor.uid) | preemptor.owners
        attributes |= {
            "k8s.node.name": node,
            "berth.pods": len(victims),
            "berth.victims": ", ".join(victim.key for victim in linked),
            "berth.victim.trace_ids": ",".join(pod_trace.trace_id(pod.uid) for pod in linked),
        }
        attributes |= _INHERITED if inherited else {}
        tracing, uids = self._services.tracing, [victim.uid for victim in linked]
        pod_trace.keep(
            tracing, preemptor.uid, "preempt", started, time.time(), attributes, uids, error
        )

    def _publish(
        self, eviction: Eviction, victim: Pod, preemptor: Preemptor | None, more: Attributes
    ) -> None:
        services, why = self._services, eviction.why(for_tenant=True)
        if all(each.uid != victim.uid for each in services.recent_evictions):
            services.recent_evictions.append(eviction)
        if eviction.cause == MOVE:
            services.events.moved(victim, f"Moved from node {eviction.node}. {why}")
        elif preemptor:
            uid, scheduler_name = preemptor.uid, preemptor.scheduler_name
            services.events.preempted(victim, uid, scheduler_name, eviction.node, why)
        else:
            services.events.rolled_back(victim, why)
        attributes = eviction.attributes() | owners(victim) | more
        links, at = [preemptor.uid] if preemptor else [], eviction.at
        pod_trace.keep(services.tracing, victim.uid, "evicted", at, at, attributes, links)


def _eviction(
    victim: Pod, node: str, grounds: Grounds, preemptor: Preemptor | None, at: float
) -> Eviction:
    facts = {"victim.priority": str(victim.priority)}
    if preemptor and preemptor.pod:
        facts["preemptor.priority"] = str(preemptor.pod.priority)
    return Eviction(
        at=at,
        namespace=victim.namespace,
        name=victim.name,
        uid=victim.uid,
        node=node,
        cause=grounds.cause,
        workload=str(owners(victim).get("berth.workload", "")),
        queue=grounds.queue,
        held={name: format_quantity(name, n) for name, n in victim.held.resources if n},
        ran_seconds=max(0, int(at - victim.started)) if victim.started else None,
        preemptor=f"{preemptor.namespace}/{preemptor.name}" if preemptor else "",
        preemptor_workload=str(preemptor.owners.get("berth.workload", "")) if preemptor else "",
        preemptor_trace_id=pod_trace.trace_id(preemptor.uid) if preemptor else "",
        facts=facts | dict(grounds.facts),
    )
