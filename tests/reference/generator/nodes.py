"""Random nodes, and the node selectors and tolerations that refer to them."""

from tests.reference.nodes import CONDITION_TAINTS, MIB, PREFERRED, REQUIRED
from tests.reference.objects import HOSTNAME, REGION, ZONE
from tests.reference.volumes import BETA_ZONE

GPU, FPGA, HUGE_PAGES = "example.com/gpu", "vendor.example/fpga", "hugepages-2Mi"
ZONES = ["a", "b", "c"]
NODE_LABELS = {
    ZONE: ZONES,
    REGION: ["east", "east", "west"],
    "rack": ["r1", "r2", "r3", "r4"],
    "disk": ["ssd", "ssd", "hdd"],
    "generation": ["1", "2", "3", "10", "new"],
}
IMAGES = {
    "web:1": 300 * MIB + 17,
    "web:latest": 900 * MIB,
    "registry.example:5000/db:latest": 2500 * MIB + 3,
    "tools@sha256:" + "a" * 64: 1200 * MIB,
    "tiny:1": 30 * MIB,
}
TAINT_KEYS = ["dedicated", "spot", "old"]
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule", "PreferNoSchedule", "PreferNoSchedule"]


def node(dice, name):
    labels = {k: dice.choice(v) for k, v in NODE_LABELS.items() if not dice.uses(k, 0.1)}
    if not dice.chance(0.03):
        labels[HOSTNAME] = name
    if dice.chance(0.1):
        labels[BETA_ZONE] = dice.choice(ZONES)
    taints = [
        {"key": key, "effect": dice.choice(EFFECTS), **dice.maybe(0.7, value=dice.pick("x", "y"))}
        for key in TAINT_KEYS
        if dice.uses("taints", 0.15)
    ]
    conditions = {"Ready": "True"}
    if dice.uses("conditions", 0.05):
        (kind, status), taint = dice.choice(list(CONDITION_TAINTS.items()))
        conditions[kind] = status
        if dice.chance(0.8):
            taints.append({"key": taint, "effect": "NoSchedule"})
    large = dice.uses("large nodes", 0.45)
    room = {
        "cpu": dice.pick("15890m", "48") if large else dice.pick("2", "4", "4", "7910m"),
        "memory": dice.pick("33G", "96Gi") if large else dice.pick("4Gi", "8Gi", "15727412Ki"),
        "pods": dice.pick("4", "8", "110", "110", "110"),
        **dice.maybe(0.9, **{"ephemeral-storage": dice.pick("20Gi", "100G")}),
        **dice.maybe(0.5, **{GPU: dice.pick("0", "2", "8", "16")}),
        **dice.maybe(0.4, **{FPGA: "2"}),
        **dice.maybe(0.5, **{HUGE_PAGES: "1Gi"}),
    }
    status = {
        "allocatable": room,
        "capacity": room,
        "conditions": [{"type": kind, "status": status} for kind, status in conditions.items()],
        "images": [{"names": [i], "sizeBytes": IMAGES[i]} for i in dice.some(IMAGES, 4, least=0)],
    }
    spec = {"taints": taints, **dice.maybe(0.06, unschedulable=True)}
    return dice.make("Node", name, metadata={"labels": labels}, spec=spec, status=status)


def toleration(dice):
    key = dice.choice([*TAINT_KEYS * 3, "node.kubernetes.io/unschedulable", ""])
    if dice.chance(0.1):
        key = dice.choice(list(CONDITION_TAINTS.values()))
    effect = dice.maybe(0.4, effect=dice.choice(EFFECTS))
    if not key or dice.chance(0.5):
        return {"key": key, "operator": "Exists", **effect}
    value = dice.maybe(0.8, value=dice.pick("x", "y"))
    return {"key": key, **dice.maybe(0.5, operator="Equal"), **value, **effect}


def expression(dice, vocabulary):
    key = dice.choice(list(vocabulary))
    operator = dice.pick("In", "In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist")
    if operator.endswith("In"):
        values = sorted(set(dice.some(vocabulary[key], 2)))
        return {"key": key, "operator": operator, "values": values}
    return {"key": key, "operator": operator}


def node_term(dice, names):
    if dice.chance(0.04):
        return {}
    if dice.chance(0.15):
        bound = {"key": "generation", "operator": dice.pick("Gt", "Lt"), "values": ["2"]}
        return {"matchExpressions": [bound]}
    if names and dice.chance(0.2):
        fields = [
            {"key": "metadata.name", "operator": dice.pick("In", "In", "NotIn"), "values": [name]}
            for name in dice.some([*names, "gone"], 2)
        ]
        more = dice.maybe(0.3, matchExpressions=[expression(dice, NODE_LABELS)])
        return {"matchFields": fields, **more}
    return {"matchExpressions": dice.several(lambda: expression(dice, NODE_LABELS), 2)}


def node_affinity(dice, names, required, preferred):
    affinity = {}
    if required:
        affinity[REQUIRED] = {"nodeSelectorTerms": dice.several(lambda: node_term(dice, names), 2)}
    if preferred:
        affinity[PREFERRED] = dice.several(
            lambda: {"weight": dice.randint(1, 100), "preference": node_term(dice, names)}, 3
        )
    return affinity
