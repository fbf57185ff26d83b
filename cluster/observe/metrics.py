"""A replica's metrics: kube-scheduler's names and buckets where they mean the same."""

from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
)

from cluster.observe import evictions
from cluster.observe.extension_points import ExtensionPointTimer
from cluster.observe.histogram import Histogram

FALLBACK_CAUSES = ("no_worker", "unsynced", "late", "malformed", "error")
STALL_CAUSES = (
    "no_leader",
    "barred",
    "redis",
    "lease",
    "takeover",
    "watch",
    "window",
    "answer",
    "loop",
    "unknown",
)
BIND_RESULTS = ("bound", "conflict", "refused", "unknown")


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry(auto_describe=True)
    ProcessCollector(registry=registry)
    return registry


def dropped_spans(registry: CollectorRegistry) -> Counter:
    return Counter("berth_dropped_spans", "Spans that reached no collector.", registry=registry)


def _remembering_labels(metric: Counter) -> Counter:
    """Finding a series costs more than counting in it, and none of these is ever removed."""
    metric.labels = cache(metric.labels)  # type: ignore[method-assign]
    return metric


def _doubling(first: float, count: int) -> list[float]:
    return [first * 2**step for step in range(count)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = new_registry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return _remembering_labels(Counter(name, help, labels, registry=registry))

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, registry=registry)

        def histogram(name: str, help: str, buckets: list[float], *labels: str) -> Histogram:
            registry.register(made := Histogram(name, help, buckets, labels))
            return made

        self.attempts = counter(
            "scheduler_schedule_attempts", "Attempts, by result.", "result", "profile"
        )
        self.attempt_seconds = histogram(
            "scheduler_scheduling_attempt_duration_seconds",
            "From leaving the queue to the attempt's result, binding included.",
            _doubling(0.001, 15),
            "result",
            "profile",
        )
        self.algorithm_seconds = histogram(
            "scheduler_scheduling_algorithm_duration_seconds",
            "From leaving the queue to the decision.",
            _doubling(0.001, 15),
        )
        self.pod_seconds = histogram(
            "scheduler_pod_scheduling_sli_duration_seconds",
            "From entering the queue to being bound.",
            _doubling(0.01, 20),
            "attempts",
        )
        self.extender_seconds = histogram(
            "berth_extender_call_duration_seconds",
            "Calls of extenders.",
            _doubling(0.001, 16),
            "extender",
            "verb",
            "result",
        )
        self.awaiting_extenders = gauge(
            "berth_pods_awaiting_extenders", "Pods that wait for a reply, or for their turn to ask."
        )
        self.pod_attempts = histogram(
            "scheduler_pod_scheduling_attempts", "Attempts that a bound pod took.", _doubling(1, 5)
        )
        self.pending = gauge("scheduler_pending_pods", "Pods waiting, by queue.", "queue")
        self.incoming = counter(
            "scheduler_queue_incoming_pods", "Pods put in a queue, by cause.", "queue", "event"
        )
        self.unschedulable = gauge(
            "scheduler_unschedulable_pods", "Parked pods, by rejecting plugin.", "plugin", "profile"
        )
        self.preemptions = counter("scheduler_preemption_attempts", "Searches for victims.")
        self.victims = histogram(
            "scheduler_preemption_victims", "NodeVictims of one preemption.", _doubling(1, 7)
        )
        self.cache_sizes = [  # Kubernetes 1.34 renamed it
            gauge(name, "Objects in the cache.", "type")
            for name in ("scheduler_cache_size", "scheduler_scheduler_cache_size")
        ]
        self.extension_points = ExtensionPointTimer(
            histogram(
                "scheduler_framework_extension_point_duration_seconds",
                "The leader's time in all the plugins of an extension point.",
                _doubling(0.0001, 12),
                "extension_point",
                "profile",
                "status",
            )
        )
        self.leading = gauge("leader_election_master_status", "1 on the leader.", "name")
        self.requests = counter(
            "rest_client_requests", "Requests to the API server.", "code", "method", "host"
        )

        self.epoch = gauge("berth_epoch", "The latest epoch that this replica has seen.")
        self.terms = counter("berth_leadership_changes", "Terms that this replica began.")
        self.binds = counter("berth_binds", "Bind requests, by result.", "result")
        self.open_intents = gauge("berth_open_intents", "Committed binds not yet seen settled.")
        self.oldest_intent = gauge("berth_oldest_intent_age_seconds", "Age of the oldest of them.")
        self.open_claim_intents = gauge(
            "berth_open_claim_intents", "Writes to ResourceClaims that may still take effect."
        )
        self.open_groups = gauge("berth_open_groups", "Gangs that are partly bound.")
        self.group_attempts = counter("berth_group_attempts", "Decisions on gangs.", "result")
        self.group_results = counter("berth_groups", "Gangs whose binding is over.", "result")
        self.evictions = Counter(  # its series go with their queues, so none is remembered
            "berth_evictions", "Pods that were evicted.", ("cause", "queue"), registry=registry
        )
        self.slow_binds = gauge("berth_slow_binds", "Binds that the API server is slow to answer.")
        self.unfenced = gauge("berth_unfenced_pods", "Pods that the leader has failed to fence.")
        self.oldest_waiting = gauge(
            "berth_oldest_waiting_pod_age_seconds",
            "The longest that a pod has held a node and waited for its bind to be allowed.",
        )
        self.set_aside = counter("berth_pods_set_aside", "Pods that overran their time.")
        self.stall = gauge(
            "berth_stall_seconds", "How long pods have waited with nothing decided.", "cause"
        )
        self.watch_stale = gauge(
            "berth_watch_stale_seconds", "How long a watch has been failing or stalled.", "kind"
        )
        self.redis_up = gauge("berth_redis_up", "1 while Redis answers.")
        self.without_redis = gauge(
            "berth_leading_without_redis", "1 on a leader that keeps its queues in memory."
        )
        self.workers = gauge("berth_workers", "Workers that the leader knows.", "state")
        self.shards = counter("berth_shard_evaluations", "Shards evaluated, by whom.", "by")
        self.fallbacks = counter(
            "berth_shard_fallbacks", "Shards that the leader evaluated itself, by cause.", "cause"
        )
        self.rejected_winners = counter(
            "berth_rejected_winners", "Nodes that won on a worker's word and failed on the leader."
        )
        self.miscounts = counter(
            "berth_miscounted_binds", "Binds refused because their node's sums failed a recount."
        )
        self.stage_seconds = histogram(
            "berth_cycle_stage_duration_seconds",
            "Time in each stage of a cycle.",
            _doubling(0.00025, 17),
            "stage",
        )
        self.batch_size = histogram("berth_batch_size", "Pods in a cycle.", _doubling(1, 10))
        self.dropped_spans = dropped_spans(registry)
        self.dropped_events = counter("berth_dropped_events", "Events that were not written.")
        self.malformed = counter("berth_malformed_messages", "Messages dropped as malformed.")

        # A series that first appears at 1 is invisible to rate().
        for cause in FALLBACK_CAUSES:
            self.fallbacks.labels(cause)
        for result in ("whole", "rolled_back", "short", "deleted"):
            self.group_results.labels(result)
        for cause in evictions.CAUSES:
            self.evictions.labels(cause, "")
        for result in BIND_RESULTS:
            self.binds.labels(result)
        for by in ("worker", "leader"):
            self.shards.labels(by)
