"""The writes that a scheduler makes to pods and volumes, one attempt each.

Each names the UID or version of the object it means, so a late one cannot hit a successor.
"""

from datetime import UTC, datetime

from cluster.coordination.commit_log import Intent
from cluster.kube.client import ApiClient, Object
from workers.engine import BindVolume, SelectNode
from workers.model import Pod

_BIND_SECONDS = 5


def _path(pod: Pod | Intent) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"


def _exactly(pod: Pod | Intent) -> Object:
    return {"uid": pod.uid, "resourceVersion": str(pod.resource_version)}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def micro_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


async def bind(
    client: ApiClient, intent: Intent, annotations: dict[str, str], traceparent: str
) -> None:
    metadata = _exactly(intent) | {"name": intent.name, "annotations": annotations}
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": metadata,
        "target": {"kind": "Node", "name": intent.node},
    }
    path = f"{_path(intent)}/binding?timeout={_BIND_SECONDS}s"
    await client.send("POST", path, binding, timeout=_BIND_SECONDS + 1, traceparent=traceparent)


async def fence(client: ApiClient, intent: Intent) -> None:
    """Move the pod past the intent's version, after which that intent's bind can only fail.

    The annotation's value is that version, so the patch is never a no-op.
    """
    annotations = {"berth/fenced": str(intent.resource_version)}
    patch = {"metadata": _exactly(intent) | {"annotations": annotations}}
    await client.send("PATCH", f"{_path(intent)}/status", patch)


async def patch_status(client: ApiClient, pod: Pod, status: Object) -> None:
    patch = {"metadata": _exactly(pod), "status": status}
    await client.send("PATCH", f"{_path(pod)}/status", patch)


async def mark_preempted(client: ApiClient, victim: Pod, scheduler_name: str) -> None:
    condition = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": f"{scheduler_name}: preempting to accommodate a higher priority pod",
        "observedGeneration": victim.generation,
        "lastTransitionTime": timestamp(),
    }
    patch = {"metadata": {"uid": victim.uid}, "status": {"conditions": [condition]}}
    await client.send("PATCH", f"{_path(victim)}/status", patch)


async def delete(client: ApiClient, victim: Pod) -> None:
    options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": victim.uid}}
    await client.send("DELETE", _path(victim), options)


async def write_volume(client: ApiClient, write: BindVolume | SelectNode) -> None:
    """Ask the volume controller to bind a volume, or the provisioner to make one."""
    claim = write.claim
    if isinstance(write, SelectNode):
        path = f"/api/v1/namespaces/{claim.namespace}/persistentvolumeclaims/{claim.name}"
        annotations = {"volume.kubernetes.io/selected-node": write.node}
        metadata = {"resourceVersion": str(claim.resource_version), "annotations": annotations}
        await client.send("PATCH", path, {"metadata": metadata})
        return
    reference = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "namespace": claim.namespace,
        "name": claim.name,
        "uid": claim.uid,
    }
    patch: Object = {
        "metadata": {"resourceVersion": str(write.volume.resource_version)},
        "spec": {"claimRef": reference},
    }
    if write.volume.claim_ref is None:
        patch["metadata"]["annotations"] = {"pv.kubernetes.io/bound-by-controller": "yes"}
    await client.send("PATCH", f"/api/v1/persistentvolumes/{write.volume.name}", patch)
