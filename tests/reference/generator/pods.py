"""Random pod templates: containers, priorities, spread constraints and affinity."""

from tests.reference.generator import nodes
from tests.reference.nodes import PREFERRED, REQUIRED
from tests.reference.objects import HOSTNAME, REGION, ZONE
from tests.reference.resources import requests

NAMESPACES = ["red", "green", "blue"]
NAMESPACE_LABELS = {"team": ["x", "y"], "kubernetes.io/metadata.name": NAMESPACES}
POD_LABELS = {"app": ["web", "db", "cache"], "tier": ["front", "back"]}
OWNER_KINDS = {"web": "ReplicaSet", "db": "StatefulSet", "cache": "ReplicationController"}
TOPOLOGY_KEYS = [HOSTNAME, HOSTNAME, ZONE, ZONE, "rack", REGION]
POD_IMAGES = [*nodes.IMAGES, "web", "registry.example:5000/db", "library/web:1", "unknown:1"]
OVERHEAD = {"cpu": "250m", "memory": "120Mi"}

TOP_PRIORITY = "top"
PRIORITY_CLASSES = {
    "spare": (-10, "PreemptLowerPriority"),
    "low": (1, "PreemptLowerPriority"),
    "middle": (100, "PreemptLowerPriority"),
    "polite": (500, "Never"),
    "high": (1000, "PreemptLowerPriority"),
    TOP_PRIORITY: (1_000_000_000, "PreemptLowerPriority"),
}


def priority_fields(class_name):
    value, policy = PRIORITY_CLASSES[class_name]
    return {"priorityClassName": class_name, "priority": value, "preemptionPolicy": policy}


def cpu_and_memory(dice):
    cpu = dice.pick("0", "50m", "100m", "250m", "333m", "500m", "1", "1500m")
    memory = dice.pick("0", "64Mi", "129M", "256Mi", "1Gi", "1500Mi", "2e9", "1234567891500m")
    if dice.uses("large pods", 0.1):
        cpu = dice.pick("2", "3", "5", "12")
    return dice.maybe(0.8, cpu=cpu) | dice.maybe(0.8, memory=memory)


def container(dice, name):
    wanted, limits = cpu_and_memory(dice), {}
    if dice.chance(0.1):
        wanted["ephemeral-storage"] = dice.pick("1Gi", "8Gi", "30G")
    if dice.uses("devices", 0.08):
        limits[dice.pick(nodes.GPU, nodes.GPU, nodes.FPGA)] = dice.pick("0", "1", "1", "2")
    if "memory" in wanted and dice.chance(0.04):
        limits[nodes.HUGE_PAGES] = dice.pick("128Mi", "600Mi")
    resources = {"requests": wanted | limits, "limits": limits}
    return {"name": name, "image": dice.choice(POD_IMAGES), "resources": resources}


def containers(dice):
    spec = {"containers": [container(dice, f"app-{i}") for i in range(dice.pick(1, 1, 1, 2))]}
    if dice.uses("init containers", 0.2):
        spec["initContainers"] = [
            container(dice, f"init-{i}") | dice.maybe(0.5, restartPolicy="Always")
            for i in range(dice.randint(1, 3))
        ]
    everything = spec["containers"] + spec.get("initContainers", [])
    if dice.uses("ports", 0.15):
        port = {"containerPort": 80, "hostPort": dice.pick(80, 80, 443)}
        port |= dice.maybe(0.3, protocol=dice.pick("TCP", "UDP"))
        port |= dice.maybe(0.4, hostIP=dice.pick("0.0.0.0", "127.0.0.1", "127.0.0.2", "::"))
        dice.choice(everything)["ports"] = [port]
    huge_pages = any(nodes.HUGE_PAGES in c["resources"]["limits"] for c in everything)
    if dice.uses("pod-level resources", 0.06) and not huge_pages:
        least = requests({"spec": spec})
        both = {
            "cpu": f"{least['cpu'] + dice.pick(0, 100, 1000)}m",
            "memory": str(least["memory"] + dice.pick(0, 2**28, 2**30)),
        }
        spec["resources"] = {"requests": {r: both[r] for r in dice.some(both, 2)}}
    if dice.chance(0.08):
        spec |= {"runtimeClassName": "sandboxed", "overhead": OVERHEAD}
    return spec


def label_selector(dice, vocabulary, own=None):
    """Often one that selects `own`, as most real selectors do."""
    if dice.chance(0.06):
        return {}
    if own and "app" in own and dice.chance(0.5):
        return {"matchLabels": {"app": own["app"]}}
    if dice.chance(0.5):
        return {"matchLabels": {k: dice.choice(vocabulary[k]) for k in dice.some(vocabulary, 1)}}
    return {"matchExpressions": dice.several(lambda: nodes.expression(dice, vocabulary), 2)}


def spread_rules(dice):
    """Constraints without selectors, as a profile's defaults are."""
    rules = {}
    for _ in range(dice.pick(1, 1, 2, 3)):
        key, action = dice.choice(TOPOLOGY_KEYS), dice.pick("DoNotSchedule", "ScheduleAnyway")
        rules[key, action] = {
            "topologyKey": key,
            "whenUnsatisfiable": action,
            "maxSkew": dice.pick(1, 1, 1, 2, 4),
            **dice.maybe(0.3, nodeAffinityPolicy=dice.pick("Honor", "Ignore")),
            **dice.maybe(0.4, nodeTaintsPolicy=dice.pick("Honor", "Ignore")),
            **dice.maybe(0.2 * (action == "DoNotSchedule"), minDomains=dice.randint(1, 5)),
        }
    return list(rules.values())


def spread_constraints(dice, own):
    rules = spread_rules(dice)
    for rule in rules:
        if dice.chance(0.96):
            rule["labelSelector"] = label_selector(dice, POD_LABELS, own)
            rule |= dice.maybe(0.2, matchLabelKeys=["revision"])
    return rules


def affinity_term(dice, own):
    return {
        "topologyKey": dice.choice(TOPOLOGY_KEYS),
        **dice.maybe(0.96, labelSelector=label_selector(dice, POD_LABELS, own)),
        **dice.maybe(0.2, namespaces=dice.some(NAMESPACES, 2)),
        **dice.maybe(0.25, namespaceSelector=label_selector(dice, NAMESPACE_LABELS)),
    }


def affinity(dice, own, node_names):
    found = {
        "nodeAffinity": nodes.node_affinity(
            dice, node_names, dice.uses("node affinity", 0.12), dice.uses("node preference", 0.25)
        )
    }
    for kind in ("podAffinity", "podAntiAffinity"):
        found[kind] = {}
        if dice.uses(kind, 0.07):
            found[kind][REQUIRED] = [affinity_term(dice, own) for _ in range(dice.pick(1, 1, 2))]
        if dice.uses(f"preferred {kind}", 0.12):
            found[kind][PREFERRED] = dice.several(
                lambda: {
                    "weight": dice.randint(1, 100),
                    "podAffinityTerm": affinity_term(dice, own),
                },
                2,
            )
    return {kind: rules for kind, rules in found.items() if rules}


def pod_labels(dice):
    vocabulary = POD_LABELS | {"revision": ["1", "2"]}
    if dice.chance(0.05):
        return {}
    return {key: dice.choice(values) for key, values in vocabulary.items() if dice.chance(0.85)}


def template(dice, node_names):
    """(metadata, spec) of a pod, without name or volumes."""
    own = pod_labels(dice)
    metadata, spec = {"labels": own}, containers(dice)
    if "app" in own and dice.chance(0.5):
        kind = OWNER_KINDS[own["app"]]
        version = "v1" if kind == "ReplicationController" else "apps/v1"
        owner = {"apiVersion": version, "kind": kind, "name": own["app"], "uid": "owner"}
        metadata["ownerReferences"] = [owner | {"controller": dice.chance(0.9)}]
    if dice.chance(0.7):
        spec |= priority_fields(dice.choice(list(PRIORITY_CLASSES)))
    if dice.chance(0.4):
        spec["tolerations"] = dice.several(lambda: nodes.toleration(dice), 3)
    if dice.uses("node selector", 0.1):
        key = dice.choice(list(nodes.NODE_LABELS))
        spec["nodeSelector"] = {key: dice.choice(nodes.NODE_LABELS[key])}
    if dice.uses("spread", 0.3):
        spec["topologySpreadConstraints"] = spread_constraints(dice, own)
    if rules := affinity(dice, own, node_names):
        spec["affinity"] = rules
    return metadata, spec


def resize_status(dice, spec):
    """The status of a pod whose containers do not yet have what its spec asks for."""

    def statuses(field):
        return [
            {
                "name": c["name"],
                "image": c["image"],
                "allocatedResources": cpu_and_memory(dice),
                **dice.maybe(0.8, resources={"requests": cpu_and_memory(dice)}),
            }
            for c in spec.get(field, [])
        ]

    reason = dice.pick("Infeasible", "Deferred")
    return {
        "containerStatuses": statuses("containers"),
        "initContainerStatuses": statuses("initContainers"),
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
    }
