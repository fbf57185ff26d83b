"""What the volume controllers would do before a pod is scheduled.

They create ephemeral volumes' claims, and bind or provision every new claim that does not wait
for its first consumer. A claim from a dump has had its turn, unless it still lacks a class.
"""

from dataclasses import replace

from cluster.simulate.objects import Inventory, Json, Manifest, Origin, dig, merged
from cluster.simulate.workloads import reference
from workers.model import PersistentVolume, PersistentVolumeClaim

_DEFAULT_MARKS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_NO_PROVISIONER = "kubernetes.io/no-provisioner"


def create_claims(inventory: Inventory) -> None:
    """Add ephemeral volumes' claims, and give the default class to those that name none."""
    _create_ephemeral_claims(inventory)
    if (default := _default_class(inventory)) is None:
        return
    for claim in inventory.all("PersistentVolumeClaim"):
        has_class = "storageClassName" in claim.spec or _BETA_CLASS in claim.annotations
        if not has_class and not (claim.exists and claim.spec.get("volumeName")):
            body: Json = merged(claim.body, spec={"storageClassName": default.name}) | {
                "status": {}
            }
            inventory.put(claim.with_body(body))


def _default_class(inventory: Inventory) -> Manifest | None:
    """The newest, and among equals the first by name. One that is only written is the newest."""
    marked = [
        storage_class
        for _, storage_class in sorted(inventory["StorageClass"].items())
        if any(storage_class.annotations.get(mark) == "true" for mark in _DEFAULT_MARKS)
    ]
    return max(
        marked, key=lambda c: (not c.exists, c.metadata.get("creationTimestamp", "")), default=None
    )


def bind_claims(inventory: Inventory) -> None:
    for volume in inventory.all("PersistentVolume"):
        if "phase" not in volume.status:
            inventory.put(volume.updated(status={"phase": "Available"}))
    free = [v.record(PersistentVolume) for v in inventory.all("PersistentVolume")]
    free = sorted((v for v in free if v.phase == "Available"), key=lambda v: v.capacity)

    new = [c for c in inventory.all("PersistentVolumeClaim") if _is_unsettled(c)]
    for claim in sorted(new, key=lambda c: not c.spec.get("volumeName")):
        _bind(inventory, claim, free)


def _is_unsettled(claim: Manifest) -> bool:
    if claim.stored:
        return not claim.status and not claim.spec.get("volumeName")
    return claim.status.get("phase") != "Pending"


def _create_ephemeral_claims(inventory: Inventory) -> None:
    for pod in inventory.all("Pod"):
        for index, volume in enumerate(pod.spec.get("volumes", ())):
            if not (template := dig(volume, "ephemeral", "volumeClaimTemplate")):
                continue
            metadata = (template.get("metadata") or {}) | {
                "name": f"{pod.name}-{volume['name']}",
                "namespace": pod.namespace,
                "ownerReferences": [reference(pod)],
            }
            place = (
                *pod.origin.prefix,
                "spec",
                "volumes",
                index,
                "ephemeral",
                "volumeClaimTemplate",
            )
            body = {"metadata": metadata, "spec": template["spec"]}
            claim = Manifest("PersistentVolumeClaim", body, replace(pod.origin, prefix=place))
            inventory[claim.kind].setdefault(claim.key, claim)


def _bind(inventory: Inventory, claim: Manifest, free: list[PersistentVolume]) -> None:
    wanted = claim.record(PersistentVolumeClaim)
    storage_class = inventory["StorageClass"].get(wanted.storage_class)
    waits = storage_class and storage_class.body.get("volumeBindingMode") == "WaitForFirstConsumer"
    if wanted.volume_name:
        found = next((v for v in free if v.name == wanted.volume_name), None)
    else:
        found = next((v for v in free if v.is_reserved_for(wanted)), None)
        if found is None and waits:
            return
        found = found or next((v for v in free if _suits(v, wanted)), None)
    if found:
        free.remove(found)
    volume = inventory["PersistentVolume"].get(found.name if found else wanted.volume_name)

    if volume is None and not wanted.volume_name and storage_class:
        volume = _provision(storage_class, claim)
    if volume is None:
        lacking = "PersistentVolume" if storage_class or wanted.volume_name else "StorageClass"
        inventory.note(f"{claim.origin}: the input has no {lacking} that suits its claim")
        return
    reserved_for = {"namespace": wanted.namespace, "name": wanted.name, "uid": wanted.uid}
    inventory.put(volume.updated(spec={"claimRef": reserved_for}, status={"phase": "Bound"}))
    annotations = claim.annotations | {"pv.kubernetes.io/bind-completed": "yes"}
    inventory.put(
        claim.updated(
            metadata={"annotations": annotations},
            spec={"volumeName": volume.name},
            status={"phase": "Bound"},
        )
    )


def _suits(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    return (
        volume.claim_ref is None
        and volume.storage_class == claim.storage_class
        and volume.capacity >= claim.request
        and volume.volume_mode == claim.volume_mode
        and volume.access_modes >= claim.access_modes
        and claim.selector.matches(volume.labels)
    )


def _provision(storage_class: Manifest, claim: Manifest) -> Manifest | None:
    """Its zone is the provisioner's choice, so it is taken to reach every allowed node."""
    driver = storage_class.body["provisioner"]
    if driver == _NO_PROVISIONER:
        return None
    name = f"pvc-{claim.namespace}.{claim.name}"
    spec: Json = {
        "csi": {"driver": driver, "volumeHandle": name},
        "storageClassName": storage_class.name,
        "accessModes": claim.spec.get("accessModes", []),
        "capacity": dig(claim.spec, "resources", "requests") or {},
    }
    terms = [
        {
            "matchExpressions": [
                rule | {"operator": "In"} for rule in term.get("matchLabelExpressions", ())
            ]
        }
        for term in storage_class.body.get("allowedTopologies", ())
    ]
    if terms:
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    body = {"metadata": {"name": name}, "spec": spec}
    return Manifest("PersistentVolume", body, Origin(f"the volume for {claim.origin}"))
