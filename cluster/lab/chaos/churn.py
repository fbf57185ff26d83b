"""A cluster that is always a little too small for its pods, which come and go all the time.

Every node is nearly full, so one bind on a stale view is likely to break a rule that the audit
checks.
"""

import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from cluster.lab.chaos import gpus, provisioner
from cluster.lab.chaos.pod_states import PodStates
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import Api, ApiError, Object
from cluster.lab.sandbox.waiting import repeating

_TICK = 0.1
_MOST_PER_TICK = 64
_ASSUME_LOST_AFTER = 2  # seconds in which a pod that was sent has not appeared
_CONTESTED = "contested"

_Request = Callable[[], object]


class _Workload(NamedTuple):
    per_node: float  # how many of these exist, bound or not, for each node
    cpu: str
    fields: dict[str, Any]
    has_volume: bool = False


# Together they ask for 4.7 CPUs of each node's 4, and for more ports, disks and GPUs than exist.
_WORKLOADS = {
    "small": _Workload(2, "250m", {}),
    "large": _Workload(1, "1", {"memory": "6Gi"}),
    "apart": _Workload(1.1, "250m", {"affinity": objects.pod_anti_affinity({"app": "apart"})}),
    "port": _Workload(1.1, "250m", {"host_port": 8080}),
    "spread": _Workload(
        1.5, "500m", {"topologySpreadConstraints": [objects.spread({"app": "spread"})]}
    ),
    "disk": _Workload(1.2, "100m", {}, has_volume=True),
    gpus.WORKLOAD: _Workload(1.2, "50m", {}),
    "near": _Workload(0.5, "400m", {"affinity": objects.pod_affinity({"app": "urgent"})}),
    "spare": _Workload(1, "750m", {"priorityClassName": "spare"}),
    "urgent": _Workload(0.375, "2", {"priorityClassName": "urgent"}),
}


def tight_cluster(nodes: int) -> list[Object]:
    """What `Churn` needs, and one reserved node for `contested_pod`."""
    fleet = objects.fleet(nodes, cpu=4, memory="16Gi")
    return [
        *fleet,
        *provisioner.installation(fleet),
        *gpus.installation(fleet, _CONTESTED),
        objects.node(_CONTESTED, cpu=1, taints=[objects.taint(_CONTESTED)]),
        objects.priority_class("spare", -10),
        objects.priority_class("patient", 0, preemptionPolicy="Never"),
        objects.priority_class("urgent", 1000),
        objects.priority_class("timed", 1000, preemptionPolicy="Never"),
        objects.priority_class("first", 2000, preemptionPolicy="Never"),
    ]


def contested_pod(name: str, priority_class: str | None = None) -> Object:
    """A pod that needs the whole of the reserved node."""
    return objects.pod(
        f"{_CONTESTED}-{name}",
        cpu=1,
        nodeSelector={objects.HOSTNAME: _CONTESTED},
        tolerations=[{"key": _CONTESTED, "operator": "Exists"}],
        priorityClassName=priority_class,
    )


class Churn:
    """Deletes `rate` bound pods a second, and replaces whatever is deleted or preempted."""

    def __init__(self, api: Api, pods: PodStates, nodes: int, rate: float, seed: int) -> None:
        self._api = api
        self._pods = pods
        self._wanted = Counter(
            {name: round(workload.per_node * nodes) for name, workload in _WORKLOADS.items()}
        )
        self._rate = rate
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._unseen: dict[str, float] = {}  # created, and not yet shown by the watch
        self._with_volumes: set[str] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            gpus.controlling_claims(self._api, self._pods),
            ThreadPoolExecutor(8) as threads,
            repeating(partial(self._tick, threads), _TICK),
        ):
            yield

    def _tick(self, threads: ThreadPoolExecutor) -> None:
        all_bound, all_pending = self._pods.snapshot()
        bound = [name for name in all_bound if _workload_of(name) in _WORKLOADS]
        pending = [name for name in all_pending if _workload_of(name) in _WORKLOADS]
        requests = self._deletions(bound, pending)
        requests += self._claim_deletions(bound + pending)
        requests += self._creations(bound + pending)
        list(threads.map(_attempt, requests))

    def _deletions(self, bound: list[str], pending: list[str]) -> list[_Request]:
        # While nobody schedules, stop at half: the successor should find the nodes still in use.
        if len(bound) < len(pending):
            return []
        count = int(self._rate * _TICK + self._random.random())
        names = self._random.sample(bound, min(count, len(bound)))
        # Seldom, since deleting a pending pod could hide that it was lost.
        if pending and self._random.random() < 0.05:
            names.append(self._random.choice(pending))
        return [partial(self._api.delete, "Pod", name, grace=None) for name in names]

    def _claim_deletions(self, live: list[str]) -> list[_Request]:
        """A claim has its pod's name, and goes after it."""
        gone = self._with_volumes.difference(live)
        self._with_volumes = {name for name in live if _WORKLOADS[_workload_of(name)].has_volume}
        return [partial(provisioner.delete_claim, self._api, name) for name in gone]

    def _creations(self, live: list[str]) -> list[_Request]:
        now, seen = time.monotonic(), set(live)
        self._unseen = {
            name: sent
            for name, sent in self._unseen.items()
            if name not in seen and now - sent < _ASSUME_LOST_AFTER
        }
        existing = Counter(_workload_of(name) for name in [*live, *self._unseen])
        missing = list((self._wanted - existing).elements())
        self._random.shuffle(missing)
        pods = [self._pod(workload) for workload in missing[:_MOST_PER_TICK]]
        self._unseen |= {pod["metadata"]["name"]: now for pod in pods}
        return [partial(self._create, pod) for pod in pods]

    def _pod(self, app: str) -> Object:
        workload, name = _WORKLOADS[app], f"{app}-{next(self._numbers)}"
        pod = objects.pod(name, workload.cpu, labels={"app": app}, **workload.fields)
        # With a grace period, a pod holds its room until its kubelet lets it go.
        pod["spec"]["terminationGracePeriodSeconds"] = self._random.choice((0, 0, 1))
        if workload.has_volume:
            pod["spec"]["volumes"] = [
                {"name": "data", "persistentVolumeClaim": {"claimName": name}}
            ]
        if app == gpus.WORKLOAD:
            pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        return pod

    def _create(self, pod: Object) -> None:
        if "volumes" in pod["spec"]:
            self._api.create(provisioner.claim(pod["metadata"]["name"]))
        self._api.create(pod)


def _workload_of(name: str) -> str:
    return name.partition("-")[0]


def _attempt(request: _Request) -> None:
    with contextlib.suppress(ApiError, ConnectionError):  # the API server is one of the victims
        request()
