"""A live count of the pods, light enough to steer a run by. The verdict is the audit's."""

import threading
import time
from typing import NamedTuple

from cluster.lab.audit.objects import REFUSALS
from cluster.lab.sandbox.api import Object


class SeenBind(NamedTuple):
    """A bind, as the watch showed it."""

    at: float
    epoch: int


class PodStates:
    """Fed by a `Follower` of pods. Holds names, which a run never uses twice."""

    def __init__(self) -> None:
        self.binds: list[SeenBind] = []
        self.preempted: set[str] = set()
        self.rejected: dict[str, str] = {}  # by a kubelet, with its reason
        self.waiting: set[str] = set()
        self.unschedulable: set[str] = set()
        self.bound: set[str] = set()
        self._names: dict[str, str] = {}
        self._lock = threading.Lock()

    def changed(self, pod: Object) -> None:
        metadata, status = pod["metadata"], pod["status"]
        name = metadata["name"]
        reasons = {c["type"]: c.get("reason") for c in status.get("conditions", ())}
        if reasons.get("DisruptionTarget") in ("PreemptionByScheduler", "EvictionByEvictionAPI"):
            self.preempted.add(name)
        if status["phase"] == "Failed":
            self.rejected[name] = status.get("reason", "")
        if "nodeName" in pod["spec"]:
            state = self.bound
        elif reasons.get("PodScheduled") in REFUSALS:
            state = self.unschedulable
        else:
            state = self.waiting
        with self._lock:
            self._names[metadata["uid"]] = name
            if name not in state:
                state.add(name)
                self._forget(name, but=state)
                if state is self.bound:
                    epoch = metadata.get("annotations", {}).get("berth/epoch", 0)
                    self.binds.append(SeenBind(time.time(), int(epoch)))

    def gone(self, uid: str) -> None:
        with self._lock:
            self._forget(self._names.pop(uid))

    def _forget(self, name: str, but: set[str] | None = None) -> None:
        for state in (self.waiting, self.unschedulable, self.bound):
            if state is not but:
                state.discard(name)

    def snapshot(self) -> tuple[list[str], list[str]]:
        """The bound pods and the pending ones."""
        with self._lock:
            return sorted(self.bound), sorted(self.waiting | self.unschedulable)

    def binds_since(self, moment: float) -> list[SeenBind]:
        start = len(self.binds)
        while start and self.binds[start - 1].at > moment:
            start -= 1
        return self.binds[start:]
