"""A Helm release, broken by deleting its pods. Its controllers undo that."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kubernetes import client

from cluster.kube.blocking import UnreachableError
from cluster.lab.chaos.installation.api import SECONDS, Client
from cluster.lab.chaos.installation.target import Fault
from cluster.lab.sandbox.errors import InputError, LabError

_LABEL = "app.kubernetes.io"
_EXEC_PROTOCOL = "v4.channel.k8s.io"
_STDERR, _STATUS = b"\2", b"\3"  # the first byte of each of its messages


class HelmRelease:
    def __init__(self, api: Client, namespace: str, release: str, seed: int) -> None:
        self.name = f"the Helm release {release} in namespace {namespace}"
        self._core, self._namespace = client.CoreV1Api(api), namespace
        self._session = api.session
        self._selector = f"{_LABEL}/name=berth,{_LABEL}/instance={release}"
        self._random = random.Random(seed)
        self._whole = Counter(_component(pod) for pod in self._pods())
        if not self._whole["scheduler"]:
            raise InputError(f"{self.name} has no replica of Berth")
        self.faults: dict[str, Fault] = {"delete-leader": self._delete_leader}
        if self._whole["scheduler"] > 1:
            self.faults["delete-standby"] = self._delete_standby
            self.faults["step-down"] = self._step_down
        if any(map(_is_static, self._pods())):
            # Deleting a static pod's mirror would not stop the pod.
            self.faults = {k: fault for k, fault in self.faults.items() if k == "step-down"}
        if self._whole["worker"]:
            self.faults["delete-worker"] = self._delete_worker
        if self._whole["redis"]:
            self.faults["delete-redis"] = self._delete_redis

    @property
    def replicas(self) -> list[str]:
        return self._names("scheduler")

    def is_whole(self) -> bool:
        return Counter(_component(pod) for pod in self._pods() if _is_ready(pod)) >= self._whole

    @contextmanager
    def _delete_leader(self, leader: str) -> Iterator[None]:
        """Delete the leader's pod."""
        self._delete([leader])
        yield

    @contextmanager
    def _delete_standby(self, leader: str) -> Iterator[None]:
        """Delete a standby's pod."""
        self._delete([name for name in self.replicas if name != leader])
        yield

    @contextmanager
    def _delete_worker(self, leader: str) -> Iterator[None]:
        """Delete a worker's pod."""
        self._delete(self._names("worker"))
        yield

    @contextmanager
    def _delete_redis(self, leader: str) -> Iterator[None]:
        """Delete one of the chart's Redis pods."""
        self._delete(self._names("redis"))
        yield

    @contextmanager
    def _step_down(self, leader: str) -> Iterator[None]:
        """Run `berth step-down` in the leader's pod."""
        pod = f"/api/v1/namespaces/{self._namespace}/pods/{leader}"
        query = "container=scheduler&command=berth&command=step-down&stdout=true&stderr=true"
        try:
            messages = self._session.messages(f"{pod}/exec?{query}", _EXEC_PROTOCOL, SECONDS)
        except UnreachableError as error:
            raise LabError(f"cannot run berth step-down in {leader}: {error}") from None

        def said_on(channel: bytes) -> str:
            parts = (message[1:] for message in messages if message.startswith(channel))
            return b"".join(parts).decode(errors="replace").strip()

        status = json.loads(said_on(_STATUS) or "{}")
        if status.get("status") != "Success":
            cause = said_on(_STDERR) or status.get("message", "the connection broke")
            raise LabError(f"berth step-down failed in {leader}: {cause}")
        yield

    def _delete(self, one_of: list[str]) -> None:
        name = self._random.choice(one_of)
        self._core.delete_namespaced_pod(name, self._namespace)

    def _names(self, component: str) -> list[str]:
        return sorted(pod.metadata.name for pod in self._pods() if _component(pod) == component)

    def _pods(self) -> list[Any]:
        pods = self._core.list_namespaced_pod(self._namespace, label_selector=self._selector)
        return [pod for pod in pods.items if not pod.metadata.deletion_timestamp]


def _component(pod: Any) -> str:
    return str(pod.metadata.labels.get(f"{_LABEL}/component"))


def _is_static(pod: Any) -> bool:
    return "kubernetes.io/config.mirror" in (pod.metadata.annotations or {})


def _is_ready(pod: Any) -> bool:
    return any((c.type, c.status) == ("Ready", "True") for c in pod.status.conditions or ())
