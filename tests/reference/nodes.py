"""The rules that read one node: cordons, taints, node affinity, ports and images."""

from tests.reference.attempt import Quirk, unresolvable, unschedulable
from tests.reference.objects import condition, dig, labels, selects_node, term_selects_node
from tests.reference.resources import is_sidecar

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MIB = 2**20

CONDITION_TAINTS = {
    ("Ready", "False"): "node.kubernetes.io/not-ready",
    ("Ready", "Unknown"): "node.kubernetes.io/unreachable",
    ("DiskPressure", "True"): "node.kubernetes.io/disk-pressure",
    ("MemoryPressure", "True"): "node.kubernetes.io/memory-pressure",
    ("PIDPressure", "True"): "node.kubernetes.io/pid-pressure",
}


def tolerates(pod, taint):
    return any(
        t.get("effect", "") in ("", taint["effect"])
        and t.get("key", "") in ("", taint["key"])
        and (t.get("operator") == "Exists" or t.get("value", "") == taint.get("value", ""))
        for t in pod["spec"].get("tolerations", [])
    )


def untolerated(attempt, node, *effects):
    taints = list(dig(node, "spec.taints", []))
    if Quirk.NODE_CONDITIONS not in attempt.quirks:
        taints += [
            {"key": key, "effect": "NoSchedule"}
            for (kind, status), key in CONDITION_TAINTS.items()
            if condition(node, kind).get("status") == status
        ]
    return [t for t in taints if t["effect"] in effects and not tolerates(attempt.pod, t)]


def cordon_filter(attempt, node, pods):
    taint = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    if dig(node, "spec.unschedulable") and not tolerates(attempt.pod, taint):
        return unresolvable("node(s) were unschedulable")
    return None


def taint_filter(attempt, node, pods):
    if untolerated(attempt, node, "NoSchedule", "NoExecute"):
        return unresolvable("node(s) had untolerated taint(s)")
    return None


def percent_of_highest(raw):
    return [100 * value // max(raw) if max(raw) else 0 for value in raw]


def taint_scores(attempt, nodes):
    raw = [len(untolerated(attempt, node, "PreferNoSchedule")) for node in nodes]
    return [100 - percent for percent in percent_of_highest(raw)]


def pod_selects_node(pod, node):
    return pod["spec"].get("nodeSelector", {}).items() <= labels(node).items() and selects_node(
        dig(pod, f"spec.affinity.nodeAffinity.{REQUIRED}"), node
    )


def named_nodes(pod):
    """The only nodes that the pod's affinity can match, or None if it does not name them."""
    names = set()
    terms = dig(pod, f"spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms", [])
    for term in terms:
        sets = [set(f["values"]) for f in term.get("matchFields", []) if f["operator"] == "In"]
        if not sets:
            return None
        names |= set.intersection(*sets)
    return names if terms else None


def affinity_filter(attempt, node, pods):
    if not selects_node(dig(attempt.args("NodeAffinity"), f"addedAffinity.{REQUIRED}"), node):
        return unresolvable("node(s) didn't match scheduler-enforced node affinity")
    if not pod_selects_node(attempt.pod, node):
        return unresolvable("node(s) didn't match Pod's node affinity/selector")
    return None


def affinity_scores(attempt, nodes):
    terms = dig(attempt.pod, f"spec.affinity.nodeAffinity.{PREFERRED}", []) + dig(
        attempt.args("NodeAffinity"), f"addedAffinity.{PREFERRED}", []
    )
    return percent_of_highest(
        [sum(t["weight"] for t in terms if term_selects_node(t["preference"], n)) for n in nodes]
    )


def host_ports(pod):
    sidecars = filter(is_sidecar, pod["spec"].get("initContainers", []))
    return {
        (port.get("protocol", "TCP"), port["hostPort"], port.get("hostIP", "0.0.0.0"))
        for container in [*pod["spec"]["containers"], *sidecars]
        for port in container.get("ports", [])
        if port.get("hostPort")
    }


def ports_filter(attempt, node, pods):
    for *port, ip in host_ports(attempt.pod):
        for *other_port, other_ip in set().union(*map(host_ports, pods)):
            if port == other_port and (ip == other_ip or "0.0.0.0" in (ip, other_ip)):
                return unschedulable("node(s) didn't have free ports for the requested pod ports")
    return None


def image_sizes(node):
    return {n: i["sizeBytes"] for i in dig(node, "status.images", []) for n in i["names"]}


def image_scores(attempt, nodes):
    containers = attempt.pod["spec"].get("initContainers", []) + attempt.pod["spec"]["containers"]
    images = [c["image"] for c in containers]
    images = [i if i.rfind(":") > i.rfind("/") else f"{i}:latest" for i in images]
    share = {
        i: sum(i in image_sizes(n) for n in attempt.nodes) / len(attempt.nodes) for i in images
    }
    low, high = 23 * MIB, 1000 * MIB * len(images)
    totals = [sum(int(image_sizes(n).get(i, 0) * share[i]) for i in images) for n in nodes]
    return [100 * (min(max(total, low), high) - low) // (high - low) for total in totals]
