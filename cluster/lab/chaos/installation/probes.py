"""A trickle of pods whose binds show when scheduling pauses. They harm no other pod."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kubernetes import client

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import repeating

PER_SECOND = 10
MOST = 50
_SECONDS = 30


class Probes:
    """They request nothing, never preempt, run no container, and are deleted once bound."""

    def __init__(self, api: client.ApiClient, scheduler: str, tolerated: Sequence[str]) -> None:
        self.namespace = f"berth-chaos-{secrets.token_hex(3)}"
        self._core, self._scheduling = client.CoreV1Api(api), client.SchedulingV1Api(api)
        self._pod = objects.pod(
            "",
            cpu=None,
            namespace=self.namespace,
            scheduler=scheduler,
            priorityClassName=self.namespace,
            tolerations=[{"key": key, "operator": "Exists"} for key in tolerated],
            automountServiceAccountToken=False,
            terminationGracePeriodSeconds=0,
            securityContext={"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        )
        self._pod["metadata"]["generateName"] = "probe-"
        self._pod["spec"]["containers"][0] |= {
            "imagePullPolicy": "Never",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Only a PriorityClass can forbid preemption, so there is one, named like the namespace."""
        name, core, scheduling = self.namespace, self._core, self._scheduling
        with ExitStack() as undo:
            core.create_namespace({"metadata": {"name": name}}, _request_timeout=_SECONDS)
            undo.callback(core.delete_namespace, name, _request_timeout=_SECONDS)
            never = objects.priority_class(name, -1000, preemptionPolicy="Never")
            scheduling.create_priority_class(never, _request_timeout=_SECONDS)
            undo.callback(scheduling.delete_priority_class, name, _request_timeout=_SECONDS)
            # Pods are refused until their service account exists, which a controller is slow to do.
            core.create_namespaced_service_account(name, {"metadata": {"name": "probe"}})
            self._pod["spec"]["serviceAccountName"] = "probe"
            undo.callback(core.delete_collection_namespaced_pod, name, _request_timeout=_SECONDS)
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with repeating(self._replace_bound, 1 / PER_SECOND):
            yield

    def _replace_bound(self) -> None:
        core, namespace = self._core, self.namespace
        core.delete_collection_namespaced_pod(
            namespace, field_selector="spec.nodeName!=", _request_timeout=_SECONDS
        )
        page = core.list_namespaced_pod(namespace, limit=1, _request_timeout=_SECONDS)
        if len(page.items) + (page.metadata.remaining_item_count or 0) < MOST:
            core.create_namespaced_pod(namespace, self._pod, _request_timeout=_SECONDS)
