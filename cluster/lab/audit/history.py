"""Every recorded version of every object.

Versions are placed by resourceVersion, which etcd draws from one counter for all kinds. So the
history of one kind can be set against another's, although their watches arrive independently.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from cluster.lab.audit.device_objects import DeviceClaim, DeviceClass, Slice
from cluster.lab.audit.labels import Json
from cluster.lab.audit.objects import (
    READERS,
    Attachment,
    Claim,
    CommitLog,
    Pod,
    Quota,
    Volume,
    read_pod,
)
from cluster.lab.audit.resources import DEFAULT_MINOR, Amounts
from cluster.lab.audit.rules import Node
from cluster.lab.audit.tenancy import Budget, Namespace, Queue

NEVER = sys.maxsize
T = TypeVar("T")


@dataclass(slots=True)
class Version(Generic[T]):
    """`value` held from resourceVersion `start` until just before `end`."""

    value: T
    start: int
    end: int
    at: float
    watched: bool  # False if a list showed it, so that its past is unknown


class Blind(NamedTuple):
    """The changes after `start`, up to `end`, are known only by their outcome."""

    start: int
    end: int
    at: float
    changed: int


class Log(Generic[T]):
    """The history of one kind. Pods go by UID, since a name can come back; the rest by name."""

    def __init__(self, kind: str, read: Callable[[Json], T]) -> None:
        self.kind = kind
        self.versions: dict[str, list[Version[T]]] = {}
        self.current: dict[str, T] = {}
        self.blind: list[Blind] = []  # one for each list, the first included
        self.seen = 0
        self._read = read

    def identify(self, obj: Json) -> str:
        meta = obj["metadata"]
        if self.kind == "Pod":
            return str(meta["uid"])
        return f"{meta['namespace']}/{meta['name']}" if meta.get("namespace") else meta["name"]

    def apply(self, event: Json, at: float) -> None:
        obj = event["object"]
        self.seen = int(obj["metadata"]["resourceVersion"])
        if event["type"] == "DELETED":
            self._remove(self.identify(obj), self.seen)
        elif event["type"] != "BOOKMARK":
            self._put(obj, at, watched=True)

    def replace(self, objects: Iterable[Json], version: int, at: float) -> None:
        """Take a list. What is missing from it ends as early as it can have, to blame nobody."""
        missing = set(self.current)
        changed = 0
        for obj in objects:
            key = self.identify(obj)
            missing.discard(key)
            if key not in self.current or int(obj["metadata"]["resourceVersion"]) > self.seen:
                self._put(obj, at, watched=False)
                changed += 1
        for key in missing:
            self._remove(key, self.seen + 1)
        self.blind.append(Blind(self.seen, version, at, changed + len(missing)))
        self.seen = version

    def has_reached(self, objects: dict[str, int], version: int) -> bool:
        """Whether this log knows all that a list at `version` showed (names and their versions)."""
        if self.seen >= version:
            return True
        # An idle watch never reaches the list's own version, so look at the objects.
        return self.current.keys() == objects.keys() and self.seen >= max(
            objects.values(), default=0
        )

    def during(self, key: str, low: int, high: int) -> list[T]:
        """The values that the object had at any resourceVersion from `low` to `high`."""
        return [v.value for v in self.versions.get(key, ()) if v.start <= high and v.end > low]

    def steady(self, key: str, low: int, high: int) -> T | None:
        """The object's value, if it had the same one all the way from `low` to `high`."""
        versions = self.versions.get(key, ())
        return next((v.value for v in versions if v.start <= low and v.end > high), None)

    def is_blind(self, low: int, high: int) -> bool:
        return any(low < blind.end and blind.start < high for blind in self.blind)

    def all_versions(self) -> Iterator[Version[T]]:
        for versions in self.versions.values():
            yield from versions

    def _put(self, obj: Json, at: float, watched: bool) -> None:
        key, value = self.identify(obj), self._read(obj)
        start = int(obj["metadata"]["resourceVersion"])
        # Heartbeats are dropped, but an intent ends with any change to its pending pod.
        if self.current.get(key) == value and not (isinstance(value, Pod) and not value.node):
            return
        self._remove(key, start if watched else self.seen + 1)
        self.versions.setdefault(key, []).append(Version(value, start, NEVER, at, watched))
        self.current[key] = value

    def _remove(self, key: str, end: int) -> None:
        if self.current.pop(key, None) is not None:
            self.versions[key][-1].end = end


class History:
    def __init__(self) -> None:
        self.minor = DEFAULT_MINOR  # of the server's version
        readers = READERS | {"Pod": lambda pod: read_pod(pod, self.minor)}
        self.logs: dict[str, Log[Any]] = {kind: Log(kind, read) for kind, read in readers.items()}
        self.pods: Log[Pod] = self.logs["Pod"]
        self.nodes: Log[Node] = self.logs["Node"]
        self.lease: Log[CommitLog] = self.logs["Lease"]
        self.namespaces: Log[Namespace] = self.logs["Namespace"]
        self.queues: Log[Queue] = self.logs["Queue"]
        self.budgets: Log[Budget] = self.logs["PodDisruptionBudget"]
        self.volumes: Log[Volume] = self.logs["PersistentVolume"]
        self.claims: Log[Claim] = self.logs["PersistentVolumeClaim"]
        self.volume_limits: Log[Amounts] = self.logs["CSINode"]
        self.attachments: Log[Attachment] = self.logs["VolumeAttachment"]
        self.quotas: Log[Quota] = self.logs["ElasticQuota"]
        self.device_claims: Log[DeviceClaim] = self.logs["ResourceClaim"]
        self.slices: Log[Slice] = self.logs["ResourceSlice"]
        self.device_classes: Log[DeviceClass] = self.logs["DeviceClass"]
        self.unserved: set[str] = set()  # the kinds that the API server does not have


class Clock:
    """Turns a time into the highest resourceVersion that the audit had seen by then."""

    def __init__(self, history: History) -> None:
        stamps = sorted(
            (version.at, version.start)
            for log in history.logs.values()
            for version in log.all_versions()
        )
        self._times = [at for at, _ in stamps]
        self._versions = [history.nodes.blind[0].end]
        for _, version in stamps:
            self._versions.append(max(version, self._versions[-1]))

    def version_at(self, at: float) -> int:
        return self._versions[bisect_right(self._times, at)]
