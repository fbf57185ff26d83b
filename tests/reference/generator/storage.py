"""Random storage: classes, drivers, volumes, claims, and the pod volumes that use them."""

from tests.reference.generator.nodes import ZONES
from tests.reference.objects import HOSTNAME, REGION, ZONE, name
from tests.reference.volumes import (
    BETA_ZONE,
    BIND_COMPLETED,
    MIGRATED,
    NO_PROVISIONER,
    SELECTED_NODE,
)

DRIVER, TRACKED_DRIVER = "disk.example.com", "pool.example.com"
DRIVERS = [DRIVER, TRACKED_DRIVER, *(driver for driver, _ in MIGRATED.values())]
WAITING_CLASSES = {"local": NO_PROVISIONER, "zonal": DRIVER, "pooled": TRACKED_DRIVER}
DELETED = {"deletionTimestamp": "2020-06-01T00:00:00Z", "finalizers": ["example.com/hold"]}


def classes(dice):
    for class_name, provisioner in WAITING_CLASSES.items():
        allowed = [{"matchLabelExpressions": [{"key": ZONE, "values": dice.some(ZONES, 2)}]}]
        yield dice.make(
            "StorageClass",
            class_name,
            provisioner=provisioner,
            volumeBindingMode="WaitForFirstConsumer",
            **dice.maybe(0.5, allowedTopologies=allowed),
        )
    yield dice.make("StorageClass", "eager", provisioner=DRIVER, volumeBindingMode="Immediate")
    yield dice.make("CSIDriver", DRIVER, spec={"storageCapacity": False})
    yield dice.make("CSIDriver", TRACKED_DRIVER, spec={"storageCapacity": True})


def pool(dice, zone):
    return dice.make(
        "CSIStorageCapacity",
        f"pool-{zone}",
        "red",
        storageClassName="pooled",
        **dice.maybe(0.9, nodeTopology={"matchLabels": {ZONE: zone}}),
        **dice.maybe(0.9, capacity=dice.pick("2Gi", "6Gi", "100Gi")),
        **dice.maybe(0.3, maximumVolumeSize=dice.pick("1Gi", "5Gi")),
    )


def csi_node(dice, node):
    drivers = [
        {"name": d, "nodeID": node, **dice.maybe(0.8, allocatable={"count": dice.randint(0, 3)})}
        for d in DRIVERS
        if dice.chance(0.8)
    ]
    return dice.make("CSINode", node, spec={"drivers": drivers})


def attachment(dice, volume, node):
    spec = {
        "attacher": volume["spec"]["csi"]["driver"],
        "nodeName": node,
        "source": {"persistentVolumeName": name(volume)},
    }
    return dice.make("VolumeAttachment", f"attachment-{dice.serial()}", spec=spec)


def volume(dice, node_names, class_name, phase):
    serial = dice.serial()
    spec = {
        # No two sizes are equal, because kube-scheduler picks among equals at random.
        "capacity": {"storage": str(dice.pick(1, 5, 10) * 2**30 + serial)},
        "accessModes": dice.pick(["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"]),
        "storageClassName": class_name,
        "csi": {"driver": dice.pick(DRIVER, TRACKED_DRIVER), "volumeHandle": f"disk-{serial}"},
        **dice.maybe(0.08, volumeMode="Block"),
    }
    if dice.chance(0.8 if phase == "Available" else 0.3):
        key, values = dice.pick((HOSTNAME, node_names), (ZONE, ZONES))
        terms = [
            {"matchExpressions": [{"key": key, "operator": "In", "values": [v]}]} for v in values
        ]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": dice.some(terms, 2)}}
    labels = {"speed": dice.pick("fast", "slow")}
    if dice.chance(0.3):
        labels[dice.pick(ZONE, BETA_ZONE)] = "__".join(dice.some(ZONES, 2))
    if dice.chance(0.1):
        labels[REGION] = "east"
    return dice.make(
        "PersistentVolume",
        f"volume-{serial}",
        metadata={"labels": labels},
        spec=spec,
        status={"phase": phase},
    )


def free_volume(dice, node_names):
    phase = "Available" if dice.chance(0.9) else "Released"
    return volume(dice, node_names, dice.pick("local", "local", "local", "zonal"), phase)


def claim_spec(dice, class_name):
    return {
        "accessModes": [dice.pick(*["ReadWriteOnce"] * 5, "ReadWriteMany")],
        "resources": {"requests": {"storage": dice.pick("1Gi", "1Gi", "4Gi", "8Gi")}},
        "storageClassName": class_name,
    }


def claim(dice, claim_name, namespace, spec, phase):
    status = {"phase": phase}
    return dice.make("PersistentVolumeClaim", claim_name, namespace, spec=spec, status=status)


def bound_claim(dice, claim_name, namespace, node_names):
    """A claim followed by its volume."""
    backing = volume(dice, node_names, "eager", "Bound")
    backing["spec"]["claimRef"] = {"namespace": namespace, "name": claim_name}
    spec = claim_spec(dice, "eager") | {"volumeName": name(backing)}
    spec |= dice.maybe(0.25, accessModes=["ReadWriteOncePod"])
    made = claim(dice, claim_name, namespace, spec, "Bound")
    made["metadata"]["annotations"] = {BIND_COMPLETED: "yes"}
    return [made, backing]


def waiting_claim(dice, claim_name, namespace, node_names):
    """A claim that binds on first use, sometimes followed by a volume set aside for it."""
    spec = claim_spec(dice, dice.choice(list(WAITING_CLASSES)))
    spec |= dice.maybe(0.15, selector={"matchLabels": {"speed": "fast"}})
    spec |= dice.maybe(0.05, volumeMode="Block")
    made = claim(dice, claim_name, namespace, spec, "Pending")
    if dice.chance(0.1):
        made["metadata"]["annotations"] = {SELECTED_NODE: dice.choice(node_names)}
    elif dice.chance(0.1):
        reserved = volume(dice, node_names, spec["storageClassName"], "Available")
        reserved["spec"]["claimRef"] = {"namespace": namespace, "name": claim_name}
        return [made, reserved]
    return [made]


def broken_claim(dice, claim_name, namespace, node_names):
    made, backing = bound_claim(dice, claim_name, namespace, node_names)
    match dice.pick("missing", "no volume", "lost", "deleted", "half bound", "eager", "no class"):
        case "missing":
            return []
        case "no volume":
            return [made]
        case "lost":
            return [made | {"status": {"phase": "Lost"}}]
        case "deleted":
            made["metadata"] |= DELETED
        case "half bound":
            del made["metadata"]["annotations"]
        case fault:
            spec = claim_spec(dice, "eager" if fault == "eager" else "absent")
            return [claim(dice, claim_name, namespace, spec, "Pending")]
    return [made, backing]


def inline_disk(dice):
    disk, mode = dice.pick("one", "two"), dice.maybe(0.5, readOnly=True)
    iqn = f"iqn.2020-01.com.example:{disk}"
    monitors = dice.some(["m1:6789", "m2:6789", "m3:6789"], 2)
    return dice.pick(
        {"awsElasticBlockStore": {"volumeID": f"vol-{disk}", **mode}},
        {"gcePersistentDisk": {"pdName": disk, **mode}},
        {"iscsi": {"targetPortal": "portal.example:3260", "iqn": iqn, "lun": 0, **mode}},
        {"rbd": {"monitors": monitors, "pool": "rbd", "image": disk, **mode}},
        {"emptyDir": {}},
    )
