"""The cluster as the leader sees it: what the API server lists, and the room held for pods."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import cast

from msgspec.structs import replace

from cluster.coordination.commit_log import Intent
from cluster.coordination.queues import RecordedDecision
from cluster.explain.holders import ScarceResource, scarce_resources
from cluster.explain.waiting import GangWaits, Waiting, waiting_of
from cluster.kube.client import ApiClient, Object
from cluster.kube.resources import list_all, record_of
from cluster.kube.version import UnknownVersion, read_version
from workers.engine import Engine, Explanation, HeldRoom, InLine, SchedulerConfig, Statement
from workers.model import Kind, Node, PersistentVolumeClaim, Pod
from workers.model.storage import SELECTED_NODE

_log = logging.getLogger("berth")


class Snapshot:
    def __init__(self, config: SchedulerConfig) -> None:
        self.engine = Engine(config)
        self.held: dict[str, tuple[Pod, str]] = {}
        """By UID, each unbound pod that holds room, with its node."""
        self._decisions: Mapping[str, RecordedDecision] = {}
        self.leaders_holds: Sequence[HeldRoom] = ()
        self._selected_at: dict[str, float] = {}
        self._gang_waits: GangWaits | None = None

    async def read(self, client: ApiClient) -> None:
        try:
            self.engine.apply(await read_version(client))
        except UnknownVersion as error:
            _log.warning("%s", error)

        def on_served(kind: Kind) -> None:
            self.engine.set_served(kind.name, served=True)

        self.engine.set_time(time.time())
        async for kind, obj in list_all(client, self.engine.config.kinds.values(), on_served):
            if record := record_of(kind, obj):
                self.engine.apply(record)
                if isinstance(record, PersistentVolumeClaim) and (at := _selection_time(obj)):
                    self._selected_at[record.key] = at
        self.engine.state.settle()
        for pod in self.pending():  # one that is held back is no demand, and is not in line
            if pod.scheduler_name in self.engine.config.profiles:
                self.engine.gate(pod)

    @property
    def pods(self) -> Mapping[str, Pod]:
        return cast("Mapping[str, Pod]", self.engine.records(Pod.kind))

    def pending(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if not (pod.node_name or pod.terminating)]

    def hold_recorded(self, decisions: Mapping[str, RecordedDecision]) -> None:
        self._decisions = decisions
        for pod in self.pending():
            if decision := decisions.get(pod.uid):
                self._hold(pod, decision.node)

    def hold_intents(self, intents: Iterable[Intent]) -> None:
        for intent in intents:
            pod = self.pods.get(intent.key)
            if pod and (pod.uid, pod.resource_version) == (intent.uid, intent.resource_version):
                self._hold(pod, intent.node)

    def hold_inferred(self) -> None:
        """Without Redis: a pod holds room where its volume was asked for, if it fits there."""
        ours = [pod for pod in self.pending() if pod.scheduler_name in self.engine.config.profiles]
        for pod in sorted(ours, key=lambda pod: (-pod.priority, pod.created, pod.key)):
            waiting = self._own_wait(pod)
            if waiting and waiting.node and not (pod.gated or waiting.holds_room):
                self._hold(pod, waiting.node)
                if self.engine.recheck(pod.uid):
                    self.engine.release(pod.uid)
                    del self.held[pod.uid]

    def _hold(self, pod: Pod, node: str) -> None:
        if pod.uid not in self.held:
            self.engine.reserve(pod, node)
            self.held[pod.uid], self._gang_waits = (pod, node), None

    def waiting(self, pod: Pod, earlier: RecordedDecision | None = None) -> Waiting | None:
        """`earlier` is the pod's last decision, which tells of a wait that is between attempts."""
        if self._gang_waits is None:
            held = (each for each, _ in self.held.values())
            self._gang_waits = GangWaits((each, self._own_wait(each)) for each in held)
        return self._gang_waits.explained(pod, self._own_wait(pod, earlier))

    def _own_wait(self, pod: Pod, earlier: RecordedDecision | None = None) -> Waiting | None:
        decision = self._decisions.get(pod.uid, earlier)
        node = self.held[pod.uid][1] if pod.uid in self.held else ""
        return waiting_of(pod, self.engine.get, node, decision, self._selected_at)

    def explain(self, pod: Pod) -> Explanation:
        profiles = self.engine.config.profiles
        if pod.scheduler_name not in profiles:
            pod = replace(pod, scheduler_name=next(iter(profiles)))
        with self.engine.census.assuming(self.leaders_holds):
            return self.engine.explain(pod)

    def statements(self) -> list[Statement]:
        self.engine.state.settle()
        with self.engine.census.assuming(self.leaders_holds):
            return self.engine.census.statements()

    def line(self) -> list[InLine]:
        self.engine.state.settle()
        with self.engine.census.assuming(self.leaders_holds):
            return self.engine.census.whole_line()

    def scarce(self, pod: Pod, *, in_a_gang: bool) -> list[ScarceResource]:
        nodes = cast("Iterable[Node]", self.engine.records(Node.kind).values())
        placed = [(other, other.node_name) for other in self.pods.values() if other.node_name]
        placed += self.held.values()
        return list(scarce_resources(pod, nodes, placed, self.engine.queue_of, in_a_gang=in_a_gang))


def _selection_time(claim: Object) -> float | None:
    """When a scheduler last wrote the claim's selected node, by the API server's own record."""
    for entry in claim["metadata"].get("managedFields", ()):
        owned = entry.get("fieldsV1")
        for field in ("f:metadata", "f:annotations", f"f:{SELECTED_NODE}"):
            owned = owned.get(field) if isinstance(owned, dict) else None
        if owned is not None and entry.get("time"):
            return datetime.fromisoformat(entry["time"]).timestamp()
    return None
