"""Pods and nodes as the plain dicts that the API server takes, for the lab and for tests."""

from collections.abc import Mapping
from typing import Any

Object = dict[str, Any]
Labels = Mapping[str, str]

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
IMAGE = "example.invalid/pause:1"  # never pulled


def node(
    name: str,
    cpu: str | int = 4,
    memory: str = "16Gi",
    *,
    pods: int = 110,
    zone: str | None = None,
    labels: Labels | None = None,
    annotations: Labels | None = None,
    created: str | None = None,
    resources: Mapping[str, str | int] | None = None,
    **spec: Any,
) -> Object:
    """A Ready node. Other keywords are fields of its spec, such as `taints`."""
    allocatable = quantities({"cpu": cpu, "memory": memory, "pods": pods, **(resources or {})})
    all_labels = {HOSTNAME: name, **({ZONE: zone} if zone else {}), **(labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": all_labels} | _optional(annotations, created),
        "spec": spec,
        "status": {
            "capacity": dict(allocatable),
            "allocatable": allocatable,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }


def pod(
    name: str,
    cpu: str | int | None = "100m",
    memory: str | None = None,
    *,
    namespace: str = "default",
    labels: Labels | None = None,
    annotations: Labels | None = None,
    created: str | None = None,
    resources: Mapping[str, str | int] | None = None,
    host_port: int | None = None,
    scheduler: str = "berth",
    **spec: Any,
) -> Object:
    """A pod of one container. Other keywords are fields of its spec, such as `nodeName`."""
    requests = quantities({"cpu": cpu, "memory": memory, **(resources or {})})
    container: Object = {"name": "main", "image": IMAGE, "resources": {"requests": requests}}
    # The API server wants limits equal to requests for what cannot be overcommitted.
    if limits := {k: v for k, v in requests.items() if "/" in k or k.startswith("hugepages-")}:
        container["resources"]["limits"] = limits
    if host_port:
        container["ports"] = [{"containerPort": host_port, "hostPort": host_port}]
    metadata = {"name": name, "namespace": namespace, "labels": dict(labels or {})}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | _optional(annotations, created),
        "spec": {"schedulerName": scheduler, "containers": [container], **spec},
    }


def _optional(annotations: Labels | None, created: str | None) -> Object:
    metadata = {"annotations": dict(annotations or {}), "creationTimestamp": created}
    return {name: value for name, value in metadata.items() if value}


def quantities(amounts: Mapping[str, str | int | None]) -> dict[str, str]:
    return {name: str(amount) for name, amount in amounts.items() if amount is not None}
