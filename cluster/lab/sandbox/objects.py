"""Concise builders of Kubernetes objects, as the plain dicts that the API server takes."""

import uuid
from typing import Any

import msgspec

from workers.builders import HOSTNAME as HOSTNAME
from workers.builders import IMAGE as IMAGE
from workers.builders import ZONE as ZONE
from workers.builders import Labels as Labels
from workers.builders import Object as Object
from workers.builders import node as node
from workers.builders import pod as pod
from workers.builders import quantities as quantities


def fleet(count: int, cpu: str | int = 8, memory: str = "32Gi", pods: int = 110) -> list[Object]:
    """Equal nodes, dealt over three zones."""
    return [
        node(f"node-{i:04}", cpu, memory, pods=pods, zone=f"zone-{'abc'[i % 3]}")
        for i in range(count)
    ]


def deployment(template: Object, replicas: int) -> Object:
    """A Deployment with the name, namespace and spec of a pod, selecting on `app`."""
    name, namespace = template["metadata"]["name"], template["metadata"]["namespace"]
    labels = {"app": name} | template["metadata"]["labels"]
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": labels["app"]}},
            "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
        },
    }


def owned(pod: Object, kind: str, name: str, api_version: str = "batch/v1") -> Object:
    """Gives the pod a controller. That need not exist, since the sandbox collects no garbage."""
    uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, name))
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


def namespace(name: str, labels: Labels | None = None) -> Object:
    metadata = {"name": name, "labels": dict(labels or {})}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def priority_class(name: str, value: int, **fields: Any) -> Object:
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
        **fields,
    }


def taint(key: str, effect: str = "NoSchedule", value: str = "") -> Object:
    return {"key": key, "effect": effect, "value": value}


def node_affinity(key: str, *values: str) -> Object:
    """For `affinity=`: the node's label must be one of the values."""
    term = {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"nodeAffinity": required}


def pod_affinity(labels: Labels, topology: str = ZONE, weight: int | None = None) -> Object:
    """For `affinity=`: required, or preferred if it has a weight."""
    return {"podAffinity": _pod_terms(labels, topology, weight)}


def pod_anti_affinity(
    labels: Labels, topology: str = HOSTNAME, weight: int | None = None
) -> Object:
    """For `affinity=`: required, or preferred if it has a weight."""
    return {"podAntiAffinity": _pod_terms(labels, topology, weight)}


def spread(
    labels: Labels, topology: str = ZONE, max_skew: int = 1, when: str = "DoNotSchedule"
) -> Object:
    """One entry of `topologySpreadConstraints=`."""
    return {
        "maxSkew": max_skew,
        "topologyKey": topology,
        "whenUnsatisfiable": when,
        "labelSelector": {"matchLabels": dict(labels)},
    }


def deep_managed_fields(depth: int) -> list[Object]:
    """For `metadata.managedFields`. The API server accepts a depth of almost 10,000."""
    fields = msgspec.Raw(b'{"f:a":' * depth + b"{}" + b"}" * depth)
    entry = {"manager": "deep", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    return [entry | {"fieldsV1": fields}]


def _pod_terms(labels: Labels, topology: str, weight: int | None) -> Object:
    term = {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": topology}
    if weight is None:
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    weighted = {"weight": weight, "podAffinityTerm": term}
    return {"preferredDuringSchedulingIgnoredDuringExecution": [weighted]}
