"""A trickle of pods whose binds show when scheduling pauses. They harm no other pod."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kubernetes import client

from cluster.lab.chaos.installation.api import api_errors
from cluster.lab.chaos.installation.undoing import between
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.waiting import repeating

PER_SECOND = 10
MOST = 50
_ACCOUNT = "probe"


class Probes:
    """They request nothing, never preempt, run no container, and are deleted once bound.

    A kubelet makes a pod's sandbox only when its volumes are mounted, and theirs never is.
    """

    def __init__(self, api: client.ApiClient, scheduler: str, tolerated: Sequence[str]) -> None:
        self.namespace = f"berth-chaos-{secrets.token_hex(3)}"
        self._core, self._scheduling = client.CoreV1Api(api), client.SchedulingV1Api(api)
        self._refusal = ""
        self._pod = objects.pod(
            "",
            cpu=None,
            namespace=self.namespace,
            scheduler=scheduler,
            priorityClassName=self.namespace,
            tolerations=[{"key": key, "operator": "Exists"} for key in tolerated],
            volumes=[{"name": "absent", "configMap": {"name": "absent"}}],
            serviceAccountName=_ACCOUNT,
            automountServiceAccountToken=False,
            terminationGracePeriodSeconds=0,
            securityContext={"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        )
        self._pod["metadata"]["generateName"] = "probe-"
        self._pod["spec"]["containers"][0] |= {
            "imagePullPolicy": "Never",
            "volumeMounts": [{"name": "absent", "mountPath": "/absent"}],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Only a PriorityClass can forbid preemption, so there is one, named like the namespace."""
        name, core, scheduling = self.namespace, self._core, self._scheduling
        never = objects.priority_class(name, -1000, preemptionPolicy="Never")
        # Pods are refused until their service account exists, which a controller is slow to do.
        account = {"metadata": {"name": _ACCOUNT}}
        with (
            between(
                partial(core.create_namespace, {"metadata": {"name": name}}),
                partial(core.delete_namespace, name),
            ),
            between(
                partial(scheduling.create_priority_class, never),
                partial(scheduling.delete_priority_class, name),
            ),
            between(
                partial(core.create_namespaced_service_account, name, account),
                partial(core.delete_collection_namespaced_pod, name),
            ),
        ):
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        with repeating(self._tick, 1 / PER_SECOND):
            yield

    def obstacle(self) -> str:
        """Why none is being bound."""
        if self._refusal:
            return f"pods cannot be created in {self.namespace}, since {self._refusal}"
        for pod in self._core.list_namespaced_pod(self.namespace).items:
            for condition in pod.status.conditions or ():
                if (condition.type, condition.status) == ("PodScheduled", "False"):
                    return f"{condition.message} If the nodes are tainted, see --tolerate."
        return "Berth has not answered for any"

    def _tick(self) -> None:
        """A refusal may pass, as it does while admission has yet to see the PriorityClass."""
        try:
            with api_errors():
                self._replace_bound()
            self._refusal = ""
        except LabError as error:
            self._refusal = str(error)

    def _replace_bound(self) -> None:
        core, name = self._core, self.namespace
        core.delete_collection_namespaced_pod(name, field_selector="spec.nodeName!=")
        page = core.list_namespaced_pod(name, limit=1)
        if len(page.items) + (page.metadata.remaining_item_count or 0) < MOST:
            core.create_namespaced_pod(name, self._pod)
