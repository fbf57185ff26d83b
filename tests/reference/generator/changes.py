"""Random changes to a cluster."""

from copy import deepcopy

from tests.reference.generator import nodes, pods, storage
from tests.reference.objects import name, terminating

DELETABLE = [
    *["Pod"] * 6,
    "Node",
    "Service",
    "ReplicaSet",
    "PodDisruptionBudget",
    "CSINode",
    "CSIStorageCapacity",
    "VolumeAttachment",
]


def _existing(world, kind, spared):
    """A copy of some object of this kind, or None."""
    found = [obj for obj in world.cluster.all(kind) if obj["metadata"]["uid"] not in spared]
    return deepcopy(world.dice.choice(found)) if found else None


def _changed_node(world):
    dice = world.dice
    fresh = nodes.node(dice, dice.choice(world.node_names))
    node = deepcopy(world.cluster.get("Node", name(fresh)))
    if not node or dice.chance(0.1):
        return fresh
    section, field = dice.pick(
        ("metadata", "labels"),
        ("spec", "taints"),
        ("spec", "unschedulable"),
        ("status", "allocatable"),
        ("status", "conditions"),
        ("status", "images"),
    )
    node[section][field] = fresh[section].get(field, False)
    return node


def _changed_pod(world, spared):
    dice, pod = world.dice, _existing(world, "Pod", spared)
    if not pod or terminating(pod):
        return None
    match dice.pick("relabel", "terminate", "resize", "recreate"):
        case "relabel":
            pod["metadata"]["labels"] = pods.pod_labels(dice)
        case "terminate":
            pod["metadata"]["deletionTimestamp"] = dice.timestamp()
        case "resize":
            pod["status"] |= pods.resize_status(dice, pod["spec"])
        case "recreate" if "volumes" not in pod["spec"]:
            pod["metadata"]["uid"] += "-again"
            pod["spec"] |= pods.containers(dice)
            pod["spec"]["nodeName"] = dice.choice(world.node_names)
    return pod


def _new_node(world):
    world.node_names.append(f"node-{len(world.node_names)}")
    return nodes.node(world.dice, world.node_names[-1])


def change(world, spared):
    """Change `world.cluster` once, leaving alone the objects whose UIDs are in `spared`."""
    dice = world.dice
    if dice.chance(0.3):
        if doomed := _existing(world, dice.choice(DELETABLE), spared):
            world.cluster.remove(doomed)
        return
    make = dice.pick(
        *[lambda: _changed_node(world)] * 4,
        *[lambda: _changed_pod(world, spared)] * 4,
        lambda: next(iter(world.running_pod()), None),
        lambda: _new_node(world),
        lambda: world.namespace(dice.choice(pods.NAMESPACES)),
        lambda: storage.csi_node(dice, dice.choice(world.node_names)),
        lambda: storage.pool(dice, dice.choice(nodes.ZONES)),
        lambda: storage.free_volume(dice, world.node_names),
        world.service,
        world.controller,
        world.budget,
        world.attachment,
    )
    if obj := make():
        world.cluster.put(obj)
