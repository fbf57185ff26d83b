"""The tags by which a search in Jaeger finds a pod."""

import re
from functools import lru_cache

from cluster.observe.pod_spans import Attributes
from workers.model import Pod

# A CronJob names each Job after itself and the minute, counted from 1970, for which it was due.
_OF_A_CRON_JOB = re.compile(r"job/(.+)-(?:2[89]|[3-9]\d)\d{6}")
_LONGEST_KEPT = 320  # the API server does not limit an owner's name


def names(namespace: str, name: str, uid: str) -> Attributes:
    return {"k8s.namespace.name": namespace, "k8s.pod.name": name, "k8s.pod.uid": uid}


def owners(pod: Pod) -> Attributes:
    """Its workload, and its own controller if that is another object. Not to be changed."""
    if (owner := pod.controller) is None:
        return {}
    name = _owners if len(owner.kind) + len(owner.name) > _LONGEST_KEPT else _kept_owners
    return name(owner.kind, owner.name, pod.labels.get("pod-template-hash"))


def workload_of(pod: Pod) -> str:
    """As kubectl names it, such as deployment/web."""
    if (owner := pod.controller) is None:
        return ""
    return _workload(owner.kind, owner.name, pod.labels.get("pod-template-hash"))


def _workload(kind: str, name: str, template_hash: str | None) -> str:
    # A Deployment names each of its ReplicaSets after itself and the template's hash.
    if kind == "ReplicaSet" and name.endswith(suffix := f"-{template_hash}"):
        return f"deployment/{name.removesuffix(suffix)}"
    return f"{kind.lower()}/{name}"


def _owners(kind: str, name: str, template_hash: str | None) -> Attributes:
    controller, workload = f"{kind.lower()}/{name}", _workload(kind, name, template_hash)
    if timed := _OF_A_CRON_JOB.fullmatch(workload):
        workload = f"cronjob/{timed[1]}"
    if workload == controller:
        return {"berth.workload": workload}
    return {"berth.workload": workload, "berth.controller": controller}


_kept_owners = lru_cache(maxsize=1024)(_owners)
