"""VolumeRestrictions, NodeVolumeLimits, VolumeBinding and VolumeZone."""

from tests.reference.attempt import Quirk, unresolvable, unschedulable
from tests.reference.objects import (
    REGION,
    ZONE,
    annotations,
    dig,
    labels,
    name,
    namespace,
    quantity,
    satisfies,
    selects,
    selects_node,
    terminating,
)

BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
NO_PROVISIONER = "kubernetes.io/no-provisioner"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
BETA_REGION = "failure-domain.beta.kubernetes.io/region"
GA_LABELS = {BETA_ZONE: ZONE, BETA_REGION: REGION, ZONE: ZONE, REGION: REGION}
MIGRATED = {
    "awsElasticBlockStore": ("ebs.csi.aws.com", "volumeID"),
    "gcePersistentDisk": ("pd.csi.storage.gke.io", "pdName"),
}
DISKS = {"rbd", "iscsi", *MIGRATED}

NO_VOLUME = "node(s) didn't find available persistent volumes to bind"
NO_STORAGE = "node(s) did not have enough free storage"
WRONG_NODE = "node(s) didn't match PersistentVolume's node affinity"
MISSING_VOLUME = "node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)"
IN_USE = (
    "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode "
    "already in-use by another pod"
)


def volumes(pod):
    return pod["spec"].get("volumes", [])


def claim_name(pod, volume):
    if "ephemeral" in volume:
        return f"{name(pod)}-{volume['name']}"
    return dig(volume, "persistentVolumeClaim.claimName")


def claim_of(attempt, pod, volume):
    wanted = claim_name(pod, volume)
    return wanted and attempt.cluster.get("PersistentVolumeClaim", wanted, namespace(pod))


def claims(attempt, pod, ephemeral=True):
    some = [v for v in volumes(pod) if ephemeral or "ephemeral" not in v]
    return [claim for volume in some if (claim := claim_of(attempt, pod, volume))]


def volume_of(attempt, claim):
    return attempt.cluster.get("PersistentVolume", claim["spec"].get("volumeName"))


def class_of(attempt, claim):
    return attempt.cluster.get("StorageClass", claim["spec"].get("storageClassName")) or {}


def is_bound(claim):
    return bool(claim["spec"].get("volumeName")) and BIND_COMPLETED in annotations(claim)


def waits_for_consumer(attempt, claim):
    mode = class_of(attempt, claim).get("volumeBindingMode")
    return mode == "WaitForFirstConsumer" and not claim["spec"].get("volumeName")


def requested(claim):
    return quantity(claim["spec"]["resources"]["requests"]["storage"])


def claim_problem(attempt, volume):
    wanted, claim = claim_name(attempt.pod, volume), claim_of(attempt, attempt.pod, volume)
    subject = f'persistentvolumeclaim "{wanted}"'
    if wanted and not claim:
        return f"waiting for ephemeral volume controller to create the {subject}"
    if claim and dig(claim, "status.phase") == "Lost":
        return f'{subject} bound to non-existent persistentvolume "{claim["spec"]["volumeName"]}"'
    if claim and terminating(claim):
        return f"{subject} is being deleted"
    return None


def problems(attempt):
    """Why no node can do, in the order of the plugins' PreFilter steps."""
    pod = attempt.pod
    for volume in volumes(pod):
        if "persistentVolumeClaim" in volume and not claim_of(attempt, pod, volume):
            yield f'persistentvolumeclaim "{claim_name(pod, volume)}" not found'
    yield from filter(None, (claim_problem(attempt, volume) for volume in volumes(pod)))
    if not all(is_bound(c) or waits_for_consumer(attempt, c) for c in claims(attempt, pod)):
        yield "pod has unbound immediate PersistentVolumeClaims"
    for claim in claims(attempt, pod, ephemeral=False):
        if is_bound(claim) and not volume_of(attempt, claim):
            yield f'persistentvolume "{claim["spec"]["volumeName"]}" not found'


def same_disk(kind, one, other):
    if kind == "rbd":
        shared = set(one["monitors"]) & set(other["monitors"])
        return bool(shared) and (one["pool"], one["image"]) == (other["pool"], other["image"])
    field = "iqn" if kind == "iscsi" else MIGRATED[kind][1]
    return one[field] == other[field]


def clash(one, other):
    return any(
        same_disk(kind, one[kind], other[kind])
        and (
            kind == "awsElasticBlockStore"
            or not (one[kind].get("readOnly") and other[kind].get("readOnly"))
        )
        for kind in one.keys() & other.keys() & DISKS
    )


def restrictions_filter(attempt, node, pods):
    if any(clash(a, b) for a in volumes(attempt.pod) for pod in pods for b in volumes(pod)):
        return unschedulable("node(s) had no available disk")
    if not claim_in_use(attempt, attempt.pods_by_node(node, pods)):
        return None
    if Quirk.NOMINATED_CLAIM in attempt.quirks:
        # PreFilter sees only placed pods, and skips the plugin if it finds nothing to check.
        has_disk = any(volume.keys() & DISKS for volume in volumes(attempt.pod))
        if not has_disk and not claim_in_use(attempt, attempt.pods_by_node()):
            return None
    return unschedulable(IN_USE)


def claim_in_use(attempt, pods_by_node):
    return any(
        claim in claims(attempt, pod, ephemeral=False)
        for claim in claims(attempt, attempt.pod, ephemeral=False)
        if "ReadWriteOncePod" in claim["spec"]["accessModes"]
        for _, its_pods in pods_by_node
        for pod in its_pods
    )


def handle(source):
    """(driver, volume handle) of a PersistentVolume's spec or of an inline volume."""
    if "volumeHandle" in source.get("csi", {}):
        return source["csi"]["driver"], source["csi"]["volumeHandle"]
    for kind, (driver, field) in MIGRATED.items():
        if kind in source:
            return driver, source[kind][field]
    return None, None


def attachable(attempt, pod):
    found = {handle(volume) for volume in volumes(pod)}
    for claim in claims(attempt, pod):
        if volume := volume_of(attempt, claim):
            found.add(handle(volume["spec"]))
        else:
            found.add((class_of(attempt, claim).get("provisioner"), (namespace(pod), name(claim))))
    return found


def limits_filter(attempt, node, pods):
    attached = set().union(*(attachable(attempt, pod) for pod in pods))
    new = attachable(attempt, attempt.pod) - attached
    for attachment in attempt.cluster.all("VolumeAttachment"):
        spec = attachment["spec"]
        volume = attempt.cluster.get("PersistentVolume", spec["source"]["persistentVolumeName"])
        if spec["nodeName"] == name(node) and volume and "csi" in volume["spec"]:
            attached.add((spec["attacher"], volume["spec"]["csi"]["volumeHandle"]))
    for driver in dig(attempt.cluster.get("CSINode", name(node)) or {}, "spec.drivers", []):
        adding, present = (sum(d == driver["name"] for d, _ in some) for some in (new, attached))
        if adding and adding + present > dig(driver, "allocatable.count", float("inf")):
            return unschedulable("node(s) exceed max volume count")
    return None


def reachable(volume, node):
    return selects_node(dig(volume, "spec.nodeAffinity.required"), node)


def capacity(volume):
    return quantity(volume["spec"]["capacity"]["storage"])


def best_volume(attempt, claim, node, taken):
    spec, suitable = claim["spec"], []
    for volume in attempt.cluster.all("PersistentVolume"):
        if (
            name(volume) in taken
            or terminating(volume)
            or capacity(volume) < requested(claim)
            or volume["spec"].get("storageClassName") != spec["storageClassName"]
            or volume["spec"].get("volumeMode", "Filesystem")
            != spec.get("volumeMode", "Filesystem")
        ):
            continue
        if holder := volume["spec"].get("claimRef"):
            if (holder["namespace"], holder["name"]) == (namespace(claim), name(claim)):
                return volume if reachable(volume, node) else None
        elif (
            dig(volume, "status.phase") == "Available"
            and selects(spec.get("selector", {}), labels(volume))
            and set(spec["accessModes"]) <= set(volume["spec"]["accessModes"])
            and reachable(volume, node)
        ):
            suitable.append(volume)
    return min(suitable, key=capacity, default=None)


def provisioning_problem(attempt, claim, node):
    storage_class = class_of(attempt, claim)
    topologies = storage_class.get("allowedTopologies", [{"matchLabelExpressions": []}])
    if storage_class["provisioner"] == NO_PROVISIONER or not any(
        all(satisfies(r, labels(node)) for r in term["matchLabelExpressions"])
        for term in topologies
    ):
        return NO_VOLUME
    driver = attempt.cluster.get("CSIDriver", storage_class["provisioner"]) or {}
    if dig(driver, "spec.storageCapacity") and not any(
        pool["storageClassName"] == name(storage_class)
        and selects(pool.get("nodeTopology"), labels(node))
        and quantity(pool.get("maximumVolumeSize", pool.get("capacity", "0"))) >= requested(claim)
        for pool in attempt.cluster.all("CSIStorageCapacity")
    ):
        return NO_STORAGE
    return None


def plan_claims(attempt, node):
    """(reason or None, {volume name: claim}, claims to provision) for the unbound claims."""
    waiting = [claim for claim in claims(attempt, attempt.pod) if not is_bound(claim)]
    provision = [claim for claim in waiting if SELECTED_NODE in annotations(claim)]
    if any(annotations(claim)[SELECTED_NODE] != name(node) for claim in provision):
        return NO_VOLUME, {}, []
    taken = {}
    for claim in sorted((c for c in waiting if c not in provision), key=requested):
        if volume := best_volume(attempt, claim, node, taken):
            taken[name(volume)] = claim
        else:
            provision.append(claim)
    reasons = (provisioning_problem(attempt, claim, node) for claim in provision)
    return next(filter(None, reasons), None), taken, provision


def binding_filter(attempt, node, pods):
    reasons = [plan_claims(attempt, node)[0]]
    for claim in filter(is_bound, claims(attempt, attempt.pod)):
        volume = volume_of(attempt, claim)
        if not volume or not reachable(volume, node):
            reasons.append(WRONG_NODE if volume else MISSING_VOLUME)
            break
    return unresolvable(*filter(None, reasons)) if any(reasons) else None


def zone_filter(attempt, node, pods):
    if not GA_LABELS.keys() & labels(node).keys():
        return None
    for claim in filter(is_bound, claims(attempt, attempt.pod, ephemeral=False)):
        for label, allowed in labels(volume_of(attempt, claim)).items():
            found = labels(node).get(label, labels(node).get(GA_LABELS.get(label)))
            if label in GA_LABELS and found not in allowed.split("__"):
                return unresolvable("node(s) had no available volume zone")
    return None
