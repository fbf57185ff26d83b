"""Simulated kubelets for every node of a cluster, in one process. No container ever runs.

They keep nodes Ready, admit or reject bound pods, report them Running, and finish deletions.
A pod with the annotation `berth/run-seconds` succeeds once it has run for that long.
Never point them at a real cluster: they would answer for its real nodes too.

    python -m cluster.lab.kubelets --kubeconfig FILE --nodes 50
"""

import datetime
import heapq
import logging
import queue
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, NoReturn

import typer

from cluster.lab.audit import resources
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import Api, ApiError, Object
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.follower import Follower
from cluster.lab.sandbox.waiting import wait_until

log = logging.getLogger("kubelets")

_WRITERS = 4
_RUN_SECONDS = "berth/run-seconds"
_KILLED = 143  # the exit code after SIGTERM
_LEASES = "kube-node-lease"
_RUNNING_CONDITIONS = ("PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready")


class _Usage(NamedTuple):
    node: str
    requests: resources.Amounts
    ports: tuple[resources.HostPort, ...]


@dataclass
class _Node:
    uid: str | None = None  # None while no Node of this name is known
    allocatable: resources.Amounts = field(default_factory=dict)
    used: Counter[str] = field(default_factory=Counter)
    ports: list[resources.HostPort] = field(default_factory=list)
    waiting: dict[str, Object] = field(default_factory=dict)  # pods bound before the Node came

    def rejection(self, usage: _Usage) -> tuple[str, str] | None:
        """A real kubelet's reason and message, if it would refuse the pod."""
        for name in sorted(usage.requests, key=lambda name: (name != "pods", name != "cpu", name)):
            wanted, used = usage.requests[name], self.used[name]
            capacity = self.allocatable.get(name, 0)
            if used + wanted > capacity:
                return f"OutOf{name}", (
                    f"Node didn't have enough resource: {name}, "
                    f"requested: {wanted}, used: {used}, capacity: {capacity}"
                )
        if any(port.clashes(taken) for port in usage.ports for taken in self.ports):
            return "NodePorts", (
                "Predicate NodePorts failed: "
                "node(s) didn't have free ports for the requested pod ports"
            )
        return None


class Kubelets:
    """Decides under one lock, in the watch's order, and writes from a few threads."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._node_names: dict[str, str] = {}
        self._admitted: dict[str, _Usage] = {}
        self._unplaced: dict[str, str] = {}  # the nodes of waiting pods
        self._ending: set[str] = set()
        self._rejected: set[str] = set()
        self._timed: dict[str, Object] = {}  # running pods that state how long they run
        self._ends: list[tuple[float, str]] = []  # a heap of times, with those pods' UIDs
        self._new_end = threading.Condition(self._lock)
        self._writes: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def run(self, heartbeat: float) -> NoReturn:
        for _ in range(_WRITERS):
            threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._finish_on_time, daemon=True).start()
        with (
            Follower(self._api, "Node", self._node_changed, self._node_gone),
            Follower(self._api, "Pod", self._pod_changed, self._pod_gone, "spec.nodeName!="),
        ):
            log.info("simulating the kubelets of %d nodes, and of any added", len(self._node_names))
            while True:
                if heartbeat:
                    self._renew_leases(heartbeat)
                else:
                    signal.pause()

    def _write(self) -> NoReturn:
        while True:
            write = self._writes.get()
            try:
                write()
            except (ApiError, ConnectionError) as error:
                # These three mean that the object was deleted or replaced meanwhile.
                if getattr(error, "status", None) not in (404, 409, 422):
                    log.warning("will retry: %s", error)
                    time.sleep(0.5)
                    self._writes.put(write)

    # Nodes

    def _node_changed(self, obj: Object) -> None:
        name, uid, status = obj["metadata"]["name"], obj["metadata"]["uid"], obj["status"]
        ready = [c["status"] for c in status.get("conditions", ()) if c["type"] == "Ready"]
        if ready in ([], ["Unknown"]):  # "False" is somebody's experiment, and stays
            self._writes.put(partial(self._report_ready, name))
        with self._lock:
            node = self._nodes[name]
            node.uid, node.allocatable = uid, resources.allocatable(status)
            self._node_names[uid] = name
            waiting, node.waiting = node.waiting, {}
            for pod in waiting.values():
                self._admit(pod)

    def _node_gone(self, uid: str) -> None:
        with self._lock:
            self._nodes[self._node_names.pop(uid)].uid = None

    def _report_ready(self, name: str) -> None:
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "message": ""}
        status = {"conditions": [ready | {"lastHeartbeatTime": _now()}]}
        self._api.patch(
            "Node", name, {"status": status}, subresource="status", strategy="strategic"
        )

    def _renew_leases(self, period: float) -> None:
        """One round, spread over the period so that a large cluster makes no bursts."""
        with self._lock:
            nodes = list(self._node_names.items())
        ticks = max(1, round(period))
        for tick in range(ticks):
            for uid, name in nodes[tick::ticks]:
                self._writes.put(partial(self._renew_lease, name, uid))
            time.sleep(period / ticks)

    def _renew_lease(self, name: str, uid: str) -> None:
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": name, "renewTime": now}
        try:
            self._api.patch("Lease", name, {"spec": spec}, _LEASES)
        except ApiError as error:
            if error.status != 404:
                raise
            owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
            metadata = {"name": name, "namespace": _LEASES, "ownerReferences": [owner]}
            self._api.create({"kind": "Lease", "metadata": metadata, "spec": spec})

    # Pods

    def _pod_changed(self, pod: Object) -> None:
        metadata = pod["metadata"]
        uid, finished = metadata["uid"], pod["status"].get("phase") in ("Succeeded", "Failed")
        with self._lock:
            if "deletionTimestamp" in metadata:
                self._release(uid)
                # A Job keeps its pod until that has a final phase. Other pods are spared the write.
                if metadata.get("finalizers") and not finished:
                    self._report(pod, _ended(pod, _KILLED))
                elif metadata.get("deletionGracePeriodSeconds") and uid not in self._ending:
                    self._ending.add(uid)
                    address = metadata["name"], metadata["namespace"]
                    self._writes.put(partial(self._api.delete, "Pod", *address, uid=uid))
            elif finished:
                self._release(uid)
            elif uid not in self._admitted and uid not in self._rejected:
                self._admit(pod)
            elif pod["status"].get("phase") == "Running":  # so no end overtakes that report
                self._time(pod, time.time())

    def _pod_gone(self, uid: str) -> None:
        with self._lock:
            self._release(uid)
            self._ending.discard(uid)
            self._rejected.discard(uid)

    def _admit(self, pod: Object) -> None:
        uid, spec = pod["metadata"]["uid"], pod["spec"]
        node = self._nodes[spec["nodeName"]]
        if node.uid is None:
            node.waiting[uid], self._unplaced[uid] = pod, spec["nodeName"]
            return
        self._unplaced.pop(uid, None)
        requests = resources.requests(spec, pod["status"])
        usage = _Usage(spec["nodeName"], requests, resources.host_ports(spec))
        running = pod["status"].get("phase") == "Running"  # from before this process started
        if not running and (rejection := node.rejection(usage)):
            self._rejected.add(uid)
            reason, message = rejection[0], f"Pod was rejected: {rejection[1]}"
            self._report(pod, {"phase": "Failed", "reason": reason, "message": message})
            return
        self._admitted[uid] = usage
        node.used.update(usage.requests)
        node.ports += usage.ports
        if not running:
            self._report(pod, _running(spec))
        else:
            started = pod["status"].get("startTime") or _now()
            self._time(pod, datetime.datetime.fromisoformat(started).timestamp())

    def _time(self, pod: Object, started: float) -> None:
        metadata = pod["metadata"]
        written = metadata.get("annotations", {}).get(_RUN_SECONDS)
        if written is None or metadata["uid"] in self._timed:
            return
        self._timed[metadata["uid"]] = pod
        if re.fullmatch("[0-9]{1,9}", written) and int(written):
            heapq.heappush(self._ends, (started + int(written), metadata["uid"]))
            self._new_end.notify()
        else:
            where = f"{metadata['namespace']}/{metadata['name']}"
            log.warning("%s runs for ever: its %s is no whole number above 0", where, _RUN_SECONDS)

    def _finish_on_time(self) -> NoReturn:
        with self._new_end:
            while True:
                left = self._ends[0][0] - time.time() if self._ends else None
                if left is None or left > 0:
                    self._new_end.wait(left)
                elif pod := self._timed.get(heapq.heappop(self._ends)[1]):
                    self._report(pod, _ended(pod, 0))

    def _release(self, uid: str) -> None:
        self._timed.pop(uid, None)
        if name := self._unplaced.pop(uid, None):
            del self._nodes[name].waiting[uid]
        if usage := self._admitted.pop(uid, None):
            node = self._nodes[usage.node]
            node.used.subtract(usage.requests)
            for port in usage.ports:
                node.ports.remove(port)

    def _report(self, pod: Object, status: Object) -> None:
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        patch = {"metadata": {"uid": uid}, "status": status}  # the UID acts as a precondition
        self._writes.put(
            partial(self._api.patch, "Pod", name, patch, namespace, "status", "strategic")
        )


def _running(spec: Object) -> Object:
    now = _now()
    state = {"ready": True, "started": True, "state": {"running": {"startedAt": now}}}
    return {
        "phase": "Running",
        "startTime": now,
        "conditions": [
            {"type": name, "status": "True", "lastTransitionTime": now}
            for name in _RUNNING_CONDITIONS
        ],
        "containerStatuses": [
            {"name": c["name"], "image": c["image"], **state} for c in spec["containers"]
        ],
    }


def _ended(pod: Object, exit_code: int) -> Object:
    now, reason = _now(), "PodFailed" if exit_code else "PodCompleted"
    ended = {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}
    ended["finishedAt"] = now
    ended["startedAt"] = pod["status"].get("startTime")
    state = {"ready": False, "started": False, "state": {"terminated": ended}}
    return {
        "phase": "Failed" if exit_code else "Succeeded",
        "conditions": [
            {"type": name, "status": "False", "reason": reason, "lastTransitionTime": now}
            for name in ("ContainersReady", "Ready")
        ],
        "containerStatuses": [
            {"name": c["name"], "image": c["image"], **state} for c in pod["spec"]["containers"]
        ],
    }


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def main(
    kubeconfig: Annotated[Path, typer.Option(help="With a token or a client certificate.")],
    nodes: Annotated[int, typer.Option(min=0, max=5000, help="Create this many nodes.")] = 0,
    heartbeat: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds between Lease renewals; 0 for none.")
    ] = 20,
) -> None:
    """Simulate a kubelet for every node of a cluster that has no real ones."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as PID 1, it would be ignored
    try:
        api = Api.from_kubeconfig(kubeconfig)
        ready = partial(api.request, "GET", "/readyz")
        wait_until(
            ready,
            f"the API server at {api.server}",
            timeout=300,
            interval=1,
            ignore=(ApiError, ConnectionError),
        )
        api.create_missing(objects.fleet(nodes))
        Kubelets(api).run(heartbeat)
    except (LabError, ConnectionError) as error:
        log.error("%s", error)
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        log.info("stopped")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
