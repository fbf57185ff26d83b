"""The page's list of pending pods, made in short steps."""

import heapq
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

import msgspec

from cluster.explain.groups import CauseGroup, Grouping
from cluster.explain.report import CAUSES_SHOWN, WORKLOADS_SHOWN
from cluster.explain.target import spelt_out
from cluster.observe.names import owners
from cluster.page.waits import Waits
from workers.model import Pod

_LISTED_PODS = 100
_PODS_PER_STEP = 500
_LONGEST_MESSAGE = 300


def listing(
    pending: Callable[[], Iterable[Pod]], waits: Waits, search: str
) -> Generator[None, None, dict[str, Any]]:
    """The pods that match, by cause and workload, and the first of them in queue order."""
    pods, grouping, matching = list(pending()), Grouping(), 0
    first: list[Pod] = []
    spellings = _spellings(search)
    for start in range(0, len(pods), _PODS_PER_STEP):
        yield
        found = [pod for pod in pods[start : start + _PODS_PER_STEP] if _matches(pod, spellings)]
        for pod in found:
            grouping.add(pod, waits.of(pod))
        first = heapq.nsmallest(_LISTED_PODS, first + found, key=_queue_order)
        matching += len(found)
    yield
    now = time.time()
    return {
        "total": len(pods),
        "matching": matching,
        "causes": [_cause(cause, now) for cause in grouping.causes()[:CAUSES_SHOWN]],
        "pods": [_pod(pod, grouping.cause_of(pod, waits.of(pod)).state, now) for pod in first],
    }


def _spellings(search: str) -> set[str]:
    """As for kubectl, "deploy cart" and "deploy/cart" are one. A namespace may be called deploy."""
    search = "/".join(search.lower().split())
    namespace, slash, rest = search.partition("/")
    return {search, spelt_out(search), namespace + slash + spelt_out(rest)}


def _matches(pod: Pod, spellings: set[str]) -> bool:
    if "" in spellings:
        return True
    names = [f"{pod.namespace}/{name}" for name in (pod.name, *owners(pod).values())]
    return any(search in name for name in names for search in spellings)


def _queue_order(pod: Pod) -> tuple[int, float, str]:
    return -pod.priority, pod.created, pod.key


def _cause(cause: CauseGroup, now: float) -> dict[str, Any]:
    workloads = [
        msgspec.structs.asdict(group) | {"age": max(0.0, now - group.since)}
        for group in cause.workloads[:WORKLOADS_SHOWN]
    ]
    return msgspec.structs.asdict(cause) | {"workloads": workloads}


def _pod(pod: Pod, state: str, now: float) -> dict[str, Any]:
    condition = pod.scheduled_condition
    return {
        "key": pod.key,
        "state": state,
        "message": condition.message[:_LONGEST_MESSAGE] if condition else "",
        "age": max(0.0, now - pod.created),
    }
