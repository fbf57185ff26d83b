"""Copies the replica's state into its gauges. A standby reports empty queues, so sums are right."""

import time

from cluster.coordination.queues import Depths
from cluster.leader.services import Services
from cluster.leader.term import Term
from workers.model import KINDS


def refresh(services: Services, term: Term | None, stale: dict[str, float]) -> None:
    metrics, cache, now = services.metrics, services.cache, time.monotonic()
    metrics.leading.labels(services.settings.scheduler_name).set(bool(term and term.claimed))
    metrics.epoch.set(services.epoch)
    metrics.redis_up.set(not services.redis_outage.ongoing)
    for kind, seconds in stale.items():
        metrics.watch_stale.labels(kind).set(seconds)

    depths = term.queues.depths if term else Depths()
    deferred = term.outcomes.count_deferred() if term else 0
    metrics.pending.labels("active").set(depths.active + deferred)
    metrics.pending.labels("backoff").set(depths.backoff)
    metrics.pending.labels("unschedulable").set(depths.unschedulable)
    metrics.pending.labels("gated").set(len(cache.gated) if term else 0)
    waiting = len(term.outcomes.waits.by_uid) if term else 0
    metrics.pending.labels("waiting").set(waiting)
    metrics.oldest_waiting.set(term.outcomes.waits.oldest() if term else 0)
    metrics.awaiting_extenders.set(len(term.outcomes.questions.pods) if term else 0)
    metrics.unschedulable.clear()
    for labels, count in (term.outcomes.parked_by_plugin() if term else {}).items():
        metrics.unschedulable.labels(*labels).set(count)

    bindings = term.outcomes.binder.bindings if term else {}
    metrics.open_intents.set(len(bindings))
    metrics.oldest_intent.set(next((now - binding.opened for binding in bindings.values()), 0))
    metrics.open_claim_intents.set(len(term.log.claims.open) if term else 0)
    metrics.open_groups.set(len(term.log.groups) if term else 0)
    metrics.slow_binds.set(term.outcomes.window.overdue if term else 0)
    metrics.unfenced.set(term.fencer.count_unfenced() if term else 0)
    assumed = len(bindings) + waiting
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
