"""A cluster that is always a little too small for its pods, which come and go all the time.

Every node is nearly full, so one bind on a stale view is likely to break a rule that the audit
checks.
"""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

from cluster.lab.chaos.tally import Tally
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import Api, ApiError, Object

_TICK = 0.1
_MOST_PER_TICK = 64
_DUEL = "duel"


class _Shape(NamedTuple):
    per_node: float  # how many of these exist, bound or not, for each node
    cpu: str
    fields: dict[str, Any]


# Together they ask for 4.5 CPUs of each node's 4.
_SHAPES = {
    "small": _Shape(2, "250m", {}),
    "large": _Shape(1, "1", {"memory": "6Gi"}),
    "apart": _Shape(1.1, "250m", {"affinity": objects.pod_anti_affinity({"app": "apart"})}),
    "port": _Shape(1.1, "250m", {"host_port": 8080}),
    "spread": _Shape(
        1.5, "500m", {"topologySpreadConstraints": [objects.spread({"app": "spread"})]}
    ),
    "near": _Shape(0.5, "400m", {"affinity": objects.pod_affinity({"app": "urgent"})}),
    "spare": _Shape(1, "750m", {"priorityClassName": "spare"}),
    "urgent": _Shape(0.375, "2", {"priorityClassName": "urgent"}),
}


def tight_cluster(nodes: int) -> list[Object]:
    """The nodes and priorities for `Churn`, and one reserved node for `duellist`."""
    return [
        *objects.fleet(nodes, cpu=4, memory="16Gi"),
        objects.node(_DUEL, cpu=1, taints=[objects.taint(_DUEL)]),
        objects.priority_class("spare", -10),
        objects.priority_class("urgent", 1000),
        objects.priority_class("first", 2000, preemptionPolicy="Never"),
    ]


def duellist(name: str, goes_first: bool) -> Object:
    """A pod that needs the whole of the reserved node."""
    return objects.pod(
        f"{_DUEL}-{name}",
        cpu=1,
        nodeSelector={objects.HOSTNAME: _DUEL},
        tolerations=[{"key": _DUEL, "operator": "Exists"}],
        priorityClassName="first" if goes_first else None,
    )


class Churn:
    """Deletes `rate` bound pods a second, and replaces whatever is deleted or preempted."""

    def __init__(self, api: Api, tally: Tally, nodes: int, rate: float, seed: int) -> None:
        self._api = api
        self._tally = tally
        self._wanted = Counter({name: round(s.per_node * nodes) for name, s in _SHAPES.items()})
        self._rate = rate
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._unseen: dict[str, float] = {}  # created, and not yet shown by the watch
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="churn", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        with ThreadPoolExecutor(8) as threads:
            while not self._stopped.is_set():
                started = time.monotonic()
                bound, pending = (list(filter(_is_churned, s)) for s in self._tally.snapshot())
                requests = [*self._deletions(bound, pending), *self._creations(bound + pending)]
                list(threads.map(_attempt, requests))
                self._stopped.wait(started + _TICK - time.monotonic())

    def _deletions(self, bound: list[str], pending: list[str]) -> list[Callable[[], object]]:
        # While nobody schedules, stop at half: the successor should find the nodes still in use.
        if len(bound) < len(pending):
            return []
        count = int(self._rate * _TICK + self._random.random())
        names = self._random.sample(bound, min(count, len(bound)))
        # Seldom, since deleting a pending pod could hide that it was lost.
        if pending and self._random.random() < 0.05:
            names.append(self._random.choice(pending))
        return [partial(self._api.delete, "Pod", name, grace=None) for name in names]

    def _creations(self, live: list[str]) -> list[Callable[[], object]]:
        now, seen = time.monotonic(), set(live)
        self._unseen = {n: at for n, at in self._unseen.items() if n not in seen and now - at < 2}
        missing = self._wanted - Counter(map(_shape_of, [*live, *self._unseen]))
        shapes = list(missing.elements())
        self._random.shuffle(shapes)
        pods = [self._pod(shape) for shape in shapes[:_MOST_PER_TICK]]
        self._unseen |= {pod["metadata"]["name"]: now for pod in pods}
        return [partial(self._api.create, pod) for pod in pods]

    def _pod(self, name: str) -> Object:
        shape = _SHAPES[name]
        return objects.pod(
            f"{name}-{next(self._numbers)}",
            shape.cpu,
            labels={"app": name},
            # With a grace period, a pod holds its room until its kubelet lets it go.
            terminationGracePeriodSeconds=self._random.choice((0, 0, 1)),
            **shape.fields,
        )


def _shape_of(name: str) -> str:
    return name.partition("-")[0]


def _is_churned(name: str) -> bool:
    return _shape_of(name) in _SHAPES


def _attempt(request: Callable[[], object]) -> None:
    with contextlib.suppress(ApiError, ConnectionError):  # the API server is one of the victims
        request()
