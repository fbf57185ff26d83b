"""The sizes of the pods that ask for devices, be they bound or pending."""

from collections import Counter

from workers.model import HUGE, Pod
from workers.model.base import Value
from workers.model.requests import Requests
from workers.plugins import Change, Cluster, Index
from workers.plugins.toolkit import add_count

MAX_SHAPES = 100
_STALE_SHARE = 0.25


class Shape(Value, frozen=True, array_like=True):
    cpu: int
    memory: int
    devices: int
    weight: int
    """The devices that all pods of this size ask for together."""


Mix = tuple[Shape, ...]


class PodShapes(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._pods: dict[Requests, int] = {}
        self._mixes: dict[str, Mix] = {}
        self._changes_left = 0.0

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and old.spec.requests == new.spec.requests:
            return
        for pod, change in ((old, Change.REMOVE), (new, Change.ADD)):
            if pod and any("/" in name for name, _ in pod.spec.requests.resources):
                add_count(self._pods, pod.spec.requests, change)
                self._changes_left -= 1

    def mix(self, resource: str) -> Mix:
        """The shapes that ask for the most of the resource.

        Scores are cached by it, so it stays the same until many of its pods have come or gone.
        """
        if self._changes_left < 0:
            self._mixes.clear()
            self._changes_left = _STALE_SHARE * sum(self._pods.values())
        if resource not in self._mixes:
            weights: Counter[tuple[int, int, int]] = Counter()
            for requests, count in self._pods.items():
                if devices := requests.get(resource):
                    weights[requests.get("cpu"), requests.get("memory"), devices] += devices * count
            heaviest = sorted(weights, key=lambda size: (-weights[size], size))[:MAX_SHAPES]
            shapes = (Shape(*size, min(weights[size], HUGE)) for size in heaviest)
            self._mixes[resource] = tuple(shapes)
        return self._mixes[resource]
