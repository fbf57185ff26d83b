"""Installs the chart's custom resources, and builds PodGroups and ElasticQuotas."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import Api, ApiError, Object
from cluster.lab.sandbox.waiting import wait_until

API_VERSION = "scheduling.x-k8s.io/v1alpha1"
VOLCANO = "scheduling.volcano.sh/v1beta1"
POD_GROUP = f"{API_VERSION}/PodGroup"  # with its version, since other APIs have the same kind
ELASTIC_QUOTA = f"{API_VERSION}/ElasticQuota"
GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
CRDS = Path(__file__).with_name("crds.yaml")

Amounts = Mapping[str, str | int]


def install_crds(api: Api, crds: Sequence[Object] = ()) -> None:
    """Berth's own, unless others are given. Returns once their kinds are served."""
    crds = crds or list(yaml.safe_load_all(CRDS.read_text()))
    api.create_missing(crds)
    kinds = [
        f"{crd['spec']['group']}/{version['name']}/{crd['spec']['names']['kind']}"
        for crd in crds
        for version in crd["spec"]["versions"]
        if version["storage"]
    ]

    def served() -> bool:
        return all(api.path(kind) for kind in kinds)

    wait_until(served, "the custom resources to be served", ignore=(ApiError,))


def stand_in_crd(api_version: str, kind: str, plural: str, scope: str = "Namespaced") -> Object:
    """For another project's kind. It accepts any fields."""
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def pod_group(name: str, min_member: int, namespace: str = "default", **spec: Any) -> Object:
    """Other keywords are fields of its spec, such as `scheduleTimeoutSeconds`."""
    return {
        "apiVersion": API_VERSION,
        "kind": "PodGroup",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"minMember": min_member, **spec},
    }


def member(name: str, group: str, cpu: str | int | None = "100m", **as_pod: Any) -> Object:
    """A pod of that PodGroup. Other keywords are those of `objects.pod`."""
    pod = objects.pod(name, cpu, **as_pod)
    pod["metadata"]["labels"][GROUP_LABEL] = group
    return pod


def elastic_quota(namespace: str, min: Amounts | None = None, max: Amounts | None = None) -> Object:
    """It is named as its namespace is."""
    return {
        "apiVersion": API_VERSION,
        "kind": "ElasticQuota",
        "metadata": {"name": namespace, "namespace": namespace},
        "spec": {"min": objects.quantities(min or {}), "max": objects.quantities(max or {})},
    }
