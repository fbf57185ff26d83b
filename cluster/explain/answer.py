"""Everything that `berth explain` found out. `--json` prints it as it is."""

from typing import Literal

from msgspec import Struct

from cluster.coordination.queues import RecordedDecision
from cluster.explain.groups import CauseGroup
from cluster.explain.holders import ScarceResource
from cluster.explain.line import Place
from cluster.explain.past import Past
from cluster.explain.waiting import Waiting
from workers.engine import Explanation, HeldRoom

State = Literal["pending", "gated", "bound", "terminating", "finished"]


class Queue(Struct, frozen=True):
    name: Literal["active", "backoff", "unschedulable", "inflight"]
    attempts: int
    ahead: int | None
    backoff_seconds_left: float
    stage: str = ""  # as `name`, but it tells paused, reserved and binding apart


class Disruption(Struct, frozen=True):
    """From a pod's DisruptionTarget condition."""

    reason: str
    message: str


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
    terminating: bool = False
    disruption: Disruption | None = None
    gates: list[str] = []
    leader: str | None = None
    last_leader: str | None = None  # from the Lease, when Redis cannot say who leads
    redis_error: str | None = None
    queue: Queue | None = None
    waiting: Waiting | None = None
    explanation: Explanation | None = None
    place: Place | None = None
    held: list[HeldRoom] = []
    scarce: list[ScarceResource] = []
    decision: RecordedDecision | None = None
    trace_id: str | None = None
    trace_url: str | None = None
    past: Past | None = None
    notes: list[str] = []


class Overview(Struct, kw_only=True):
    """The pending pods of a workload, of a namespace or of the cluster."""

    namespace: str | None
    workload: str | None
    pending: int
    bound: int
    causes: list[CauseGroup]
    examples: list[Answer] = []
    """For a workload, the whole answer for one pod of each cause."""
    leader: str | None = None
    redis_error: str | None = None
    past: Past | None = None
    notes: list[str] = []


def web_address(url: str | None) -> str | None:
    """Only http and https make a link: a javascript: address would run when clicked."""
    return url.rstrip("/") if url and url.lower().startswith(("http://", "https://")) else None
