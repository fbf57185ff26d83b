"""What a pod, or its namespace, says about sharing the cluster. It still counts after the bind."""

import re

from workers.model.base import Metadata, Value
from workers.model.sharing import share

QUEUE_NAME = "scheduling.volcano.sh/queue-name"
RUN_SECONDS = "berth/run-seconds"
MOVABLE = "berth/movable"
_KAI_QUEUE = "kai.scheduler/queue"
_PREEMPTABLE = "volcano.sh/preemptable"
_PINS = {
    _PREEMPTABLE: "false",
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_PREFERS_NO_EVICTION = "descheduler.alpha.kubernetes.io/prefer-no-eviction"
_KEYS = frozenset((QUEUE_NAME, RUN_SECONDS, MOVABLE, _PREFERS_NO_EVICTION, *_PINS))
_SECONDS = re.compile(r"[0-9]{1,9}")


class Tenancy(Value, frozen=True):
    queue: str = ""
    run_seconds: int = 0
    """How long it expects to run. 0 if it does not say."""
    preemptable: bool = True
    movable: bool | None = None
    """None leaves that to its namespace."""
    pinned_by: str = ""
    """An annotation that forbids a move."""
    problem: str = ""
    """Names an annotation that is ignored, since its value makes no sense."""


NO_TENANCY = Tenancy()


def read_tenancy(meta: Metadata) -> Tenancy:
    notes = meta.annotations
    if _KEYS.isdisjoint(notes) and _KAI_QUEUE not in meta.labels:
        return NO_TENANCY
    pins = [key for key, value in _PINS.items() if notes.get(key, "").lower() == value]
    pins += [_PREFERS_NO_EVICTION] if _PREFERS_NO_EVICTION in notes else []
    written = notes.get(RUN_SECONDS, "")
    seconds = int(written) if _SECONDS.fullmatch(written) else 0
    movable = {"true": True, "false": False}.get(notes.get(MOVABLE, "").lower())
    problem = ""
    if RUN_SECONDS in notes and not seconds:
        problem = f"The annotation {RUN_SECONDS} is ignored: it must be a whole number above 0"
    elif MOVABLE in notes and movable is None:
        problem = f'The annotation {MOVABLE} is ignored: it must be "true" or "false"'
    queue = (notes.get(QUEUE_NAME) or meta.labels.get(_KAI_QUEUE, ""))[:253]
    preemptable, pinned_by = _PREEMPTABLE not in pins, next(iter(pins), "")
    return share(Tenancy(queue, seconds, preemptable, movable, pinned_by, problem))
