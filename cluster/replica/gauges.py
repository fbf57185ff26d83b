"""Copies the replica's state into its gauges. A standby reports empty queues, so sums are right."""

import time
from collections import Counter

from cluster.leader.services import Services
from cluster.leader.term import Term
from cluster.queue.stages import Stage
from workers.model import KINDS

# The label `queue` of scheduler_pending_pods. As in kube-scheduler, it has none for pods in flight.
_QUEUES = {
    Stage.GATED: "gated",
    Stage.ACTIVE: "active",
    Stage.BACKOFF: "backoff",
    Stage.UNSCHEDULABLE: "unschedulable",
    Stage.PAUSED: "paused",
    Stage.RESERVED: "waiting",
}


def refresh(services: Services, term: Term | None, stale: dict[str, float]) -> None:
    metrics, cache, now = services.metrics, services.cache, time.monotonic()
    metrics.leading.labels(services.settings.scheduler_name).set(bool(term and term.claimed))
    metrics.epoch.set(services.epoch)
    metrics.redis_up.set(not services.redis_outage.ongoing)
    metrics.without_redis.set(bool(term and term.claimed and term.parts.stores.without_redis))
    for kind, seconds in stale.items():
        metrics.watch_stale.labels(kind).set(seconds)

    pods_in = term.pods_in if term else dict.fromkeys(Stage, 0)
    for stage, queue in _QUEUES.items():
        metrics.pending.labels(queue).set(pods_in[stage])
    metrics.oldest_waiting.set(term.parts.waits.oldest() if term else 0)
    metrics.awaiting_extenders.set(term.parts.questions.count_pods() if term else 0)
    parked: Counter[tuple[str, str]] = Counter()
    for entry in term.parts.queue.units.staged[Stage.UNSCHEDULABLE] if term else ():
        for plugin in entry.rejected_by:
            parked[plugin, entry.head.scheduler_name] += len(entry.pods)
    metrics.unschedulable.clear()
    for labels, count in parked.items():
        metrics.unschedulable.labels(*labels).set(count)

    bindings = term.parts.binder.bindings if term else {}
    metrics.open_intents.set(len(bindings))
    metrics.oldest_intent.set(next((now - binding.opened for binding in bindings.values()), 0))
    metrics.open_claim_intents.set(len(term.log.claims.open) if term else 0)
    metrics.open_groups.set(len(term.log.groups) if term else 0)
    metrics.slow_binds.set(term.parts.window.overdue if term else 0)
    metrics.unfenced.set(term.fencer.count_unfenced() if term else 0)
    assumed = pods_in[Stage.RESERVED] + pods_in[Stage.BINDING]
    unplaced = len(cache.pending) + len(cache.gated) - assumed
    sizes = {
        watched.plural if name in KINDS else name: len(cache.engine.records(name))
        for name, watched in services.settings.config.kinds.items()
    }
    sizes |= {"pods": sizes["pods"] - unplaced, "assumed_pods": assumed}
    for gauge in metrics.cache_sizes:
        for kind, size in sizes.items():
            gauge.labels(kind).set(size)

    usable = [report.usable for report in term.fanout.reports().values()] if term else []
    metrics.workers.labels("usable").set(sum(usable))
    metrics.workers.labels("unusable").set(len(usable) - sum(usable))
