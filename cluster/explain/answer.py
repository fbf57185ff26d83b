"""Everything that `berth explain` found out. `--json` prints it as it is."""

import re
from typing import Literal

from msgspec import Struct

from cluster.coordination.queues import RecordedDecision
from workers.engine import Explanation

State = Literal["pending", "gated", "bound", "terminating", "finished"]


class Queue(Struct, frozen=True):
    name: Literal["active", "backoff", "unschedulable", "inflight"]
    attempts: int
    ahead: int | None
    backoff_seconds_left: float


class Answer(Struct, kw_only=True):
    namespace: str
    name: str
    uid: str
    state: State
    scheduler_name: str
    is_ours: bool = True
    profiles: list[str] = []
    node: str | None = None
    nominated_node: str | None = None
    reason: str = ""
    message: str = ""
    gates: list[str] = []
    leader: str | None = None
    last_leader: str | None = None  # from the Lease, when Redis cannot say who leads
    redis_error: str | None = None
    queue: Queue | None = None
    explanation: Explanation | None = None
    decision: RecordedDecision | None = None
    trace_id: str | None = None
    trace_url: str | None = None
    notes: list[str] = []


def web_address(url: str | None) -> str | None:
    """Only http and https make a link: a javascript: address would run when clicked."""
    return url.rstrip("/") if url and url.lower().startswith(("http://", "https://")) else None


def trace_url(jaeger_url: str | None, trace_id: str) -> str | None:
    """Anyone who can annotate a pod can choose its trace ID, so it must look like one."""
    base = web_address(jaeger_url)
    return f"{base}/trace/{trace_id}" if base and re.fullmatch("[0-9a-f]{32}", trace_id) else None
