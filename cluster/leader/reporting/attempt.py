"""One try at placing one pod, and how it is traced and measured."""

import time
from dataclasses import dataclass

from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from cluster.coordination.queues import RecordedDecision
from cluster.observe.metrics import Metrics
from cluster.observe.names import owners
from cluster.observe.pod_spans import Attributes
from cluster.observe.pod_trace import PodTrace
from cluster.queue.history import History
from workers.model import Pod


@dataclass(slots=True)
class Attempt:
    pod: Pod
    history: History  # counts this attempt
    trace: PodTrace
    started: float  # wall-clock times, like all that end up in spans
    cycle: SpanContext = INVALID_SPAN_CONTEXT
    decided: float = 0.0
    woken: float | None = None  # when it left unschedulableQ
    record: RecordedDecision | None = None  # once it is placed
    took_held_room: bool = False

    def write_spans(self, epoch: int, outcome: Attributes, error: str = "") -> None:
        """Once it is decided, and only if the pod is sampled."""
        trace_queues(self.trace, self.history, self.woken, self.started)
        attributes = self.trace.names() | owners(self.pod)
        attributes |= outcome
        attributes["berth.attempt"], attributes["berth.epoch"] = self.history.attempts, epoch
        link = self.cycle if self.cycle.trace_flags.sampled else None
        if link:  # Zipkin's format drops links
            attributes["berth.cycle.trace_id"] = f"{link.trace_id:032x}"
        self.trace.span("attempt", self.started, self.decided, attributes, error=error, link=link)

    def measure(self, metrics: Metrics, result: str) -> None:
        labels, now = (result, self.pod.scheduler_name), time.time()
        metrics.attempts.labels(*labels).inc()
        metrics.attempt_seconds.labels(*labels).observe(now - self.started)
        if result == "error":
            self.trace.confirmed(now)
        elif result == "scheduled":
            attempts = self.history.attempts
            metrics.pod_attempts.observe(attempts)
            waited = max(0.0, now - self.history.enqueued)
            metrics.pod_seconds.labels(str(attempts) if attempts < 15 else "15+").observe(waited)


def trace_queues(trace: PodTrace, history: History, woken: float | None, until: float) -> None:
    """A span for each queue that the pod went through since its last attempt."""
    entered = history.since
    if history.parked and (left := min(woken or until, until)) > entered:
        trace.span("unschedulableQ", entered, left)
        entered = left
    if history.backoff and (left := min(history.retry_at, until)) > entered:
        trace.span("backoffQ", entered, left)
        entered = left
    if until > entered:
        trace.span("activeQ", entered, until)
