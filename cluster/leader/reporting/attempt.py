"""One try at placing one pod, and how it is traced and measured."""

import time
from dataclasses import dataclass

from opentelemetry.trace import INVALID_SPAN_CONTEXT, SpanContext

from cluster.coordination.queues import RecordedDecision
from cluster.observe.metrics import Metrics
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

    def decide(self, epoch: int, outcome: Attributes, error: str = "") -> None:
        self.decided = time.time()
        if not self.trace.sampled:
            return
        self._trace_queues()
        attributes = self.trace.names() | outcome
        attributes |= {"berth.attempt": self.history.attempts, "berth.epoch": epoch}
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

    def _trace_queues(self) -> None:
        """A span for each queue that the pod went through since its last attempt."""
        history, entered = self.history, self.history.since
        left_at = {
            "unschedulableQ": (self.woken or self.started) if history.parked else entered,
            "backoffQ": entered + history.backoff,
            "activeQ": self.started,
        }
        for queue, left in left_at.items():
            left = min(left, self.started)
            if left > entered:
                self.trace.span(queue, entered, left)
                entered = left
