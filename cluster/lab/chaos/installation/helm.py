"""A Helm release, broken by deleting its pods. Its controllers undo that."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kubernetes import client, stream
from kubernetes.stream.ws_client import ERROR_CHANNEL

from cluster.lab.chaos.installation.api import SECONDS
from cluster.lab.chaos.installation.target import Fault
from cluster.lab.sandbox.errors import InputError, LabError

_LABEL = "app.kubernetes.io"


class HelmRelease:
    def __init__(self, api: client.ApiClient, namespace: str, release: str, seed: int) -> None:
        self.name = f"the Helm release {release} in namespace {namespace}"
        self._core, self._namespace = client.CoreV1Api(api), namespace
        self._selector = f"{_LABEL}/name=berth,{_LABEL}/instance={release}"
        self._random = random.Random(seed)
        self._whole = Counter(_component(pod) for pod in self._pods())
        if not self._whole["scheduler"]:
            raise InputError(f"{self.name} has no replica of Berth")
        self.faults: dict[str, Fault] = {"delete-leader": self._delete_leader}
        if self._whole["scheduler"] > 1:
            self.faults["delete-standby"] = self._delete_standby
            self.faults["step-down"] = self._step_down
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
        # `stream` alters the client that it is given while it runs, so it gets one of its own.
        core = client.CoreV1Api(client.ApiClient(self._core.api_client.configuration))
        process = stream.stream(
            core.connect_get_namespaced_pod_exec,
            leader,
            self._namespace,
            container="scheduler",
            command=["berth", "step-down"],
            stdout=True,
            stderr=True,
            _preload_content=False,
        )
        process.run_forever(timeout=SECONDS)
        if process.is_open():
            raise LabError(f"berth step-down did not end in {leader} within {SECONDS} s")
        # `returncode` raises if the command never ran, as when the pod has just gone.
        status = json.loads(process.read_channel(ERROR_CHANNEL) or "{}")
        if status.get("status") != "Success":
            cause = process.read_stderr(0).strip() or status.get("message", "the connection broke")
            raise LabError(f"berth step-down failed in {leader}: {cause}")
        yield

    def _delete(self, one_of: list[str]) -> None:
        name = self._random.choice(one_of)
        self._core.delete_namespaced_pod(name, self._namespace, _request_timeout=SECONDS)

    def _names(self, component: str) -> list[str]:
        return sorted(pod.metadata.name for pod in self._pods() if _component(pod) == component)

    def _pods(self) -> list[Any]:
        pods = self._core.list_namespaced_pod(
            self._namespace, label_selector=self._selector, _request_timeout=SECONDS
        )
        return [pod for pod in pods.items if not pod.metadata.deletion_timestamp]


def _component(pod: Any) -> str:
    return str(pod.metadata.labels.get(f"{_LABEL}/component"))


def _is_ready(pod: Any) -> bool:
    return any((c.type, c.status) == ("Ready", "True") for c in pod.status.conditions or ())
