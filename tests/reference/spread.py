"""PodTopologySpread, counted afresh for every node."""

import math
from collections import Counter

from tests.reference.attempt import Quirk, unresolvable, unschedulable
from tests.reference.nodes import pod_selects_node, untolerated
from tests.reference.objects import (
    HOSTNAME,
    ZONE,
    dig,
    is_empty,
    labels,
    name,
    namespace,
    selects,
    terminating,
)

REASON = "node(s) didn't match pod topology spread constraints"
SYSTEM_DEFAULTS = [
    {"topologyKey": HOSTNAME, "maxSkew": 3, "whenUnsatisfiable": "ScheduleAnyway"},
    {"topologyKey": ZONE, "maxSkew": 5, "whenUnsatisfiable": "ScheduleAnyway"},
]


def requirements(selector):
    equal = [{"key": k, "values": [v]} for k, v in selector.get("matchLabels", {}).items()]
    return equal + selector.get("matchExpressions", [])


def siblings_selector(cluster, pod):
    """What the pod's Services and its controller all select."""
    equal, more = {}, []
    for service in cluster.all("Service"):
        selector = dig(service, "spec.selector", {})
        if namespace(service) == namespace(pod) and selector.items() <= labels(pod).items():
            equal |= selector
    for reference in dig(pod, "metadata.ownerReferences", []):
        owner = cluster.get(reference["kind"], reference["name"], namespace(pod))
        if owner and reference.get("controller"):
            if owner["kind"] == "ReplicationController":
                equal |= owner["spec"]["selector"]
            else:
                more = requirements(owner["spec"]["selector"])
    return {"matchLabels": equal, "matchExpressions": more}


def with_label_keys(constraint, pod):
    if constraint.get("labelSelector") is None:
        return constraint
    own = {k: labels(pod)[k] for k in constraint.get("matchLabelKeys", []) if k in labels(pod)}
    selector = {"matchLabels": own, "matchExpressions": requirements(constraint["labelSelector"])}
    return constraint | {"labelSelector": selector}


def uses_system_defaults(attempt):
    return not attempt.pod["spec"].get("topologySpreadConstraints") and (
        attempt.args("PodTopologySpread").get("defaultingType", "System") == "System"
    )


def constraints(attempt, action):
    if own := attempt.pod["spec"].get("topologySpreadConstraints"):
        return [with_label_keys(c, attempt.pod) for c in own if c["whenUnsatisfiable"] == action]
    selector = siblings_selector(attempt.cluster, attempt.pod)
    defaults = attempt.args("PodTopologySpread").get("defaultConstraints", [])
    return [
        c | {"labelSelector": selector}
        for c in (SYSTEM_DEFAULTS if uses_system_defaults(attempt) else defaults)
        if c["whenUnsatisfiable"] == action and not is_empty(selector)
    ]


def matching(attempt, constraint, pods):
    return [
        pod
        for pod in pods
        if namespace(pod) == namespace(attempt.pod)
        and selects(constraint.get("labelSelector"), labels(pod))
    ]


def count(attempt, constraint, pods):
    if is_empty(constraint.get("labelSelector")):
        return 0
    return sum(not terminating(pod) for pod in matching(attempt, constraint, pods))


def included(attempt, constraint, node):
    if constraint.get("nodeAffinityPolicy") != "Ignore" and not pod_selects_node(attempt.pod, node):
        return False
    honours_taints = constraint.get("nodeTaintsPolicy") == "Honor"
    return not (honours_taints and untolerated(attempt, node, "NoSchedule", "NoExecute"))


def has_keys(node, some):
    return all(c["topologyKey"] in labels(node) for c in some)


def imagined_count(attempt, constraint, node, pods):
    if Quirk.SPREAD_UPDATES not in attempt.quirks:
        return count(attempt, constraint, pods)
    real = attempt.placed[name(node)]
    change = len(matching(attempt, constraint, pods)) - len(matching(attempt, constraint, real))
    return count(attempt, constraint, real) + change


def spread_filter(attempt, node, pods):
    hard = constraints(attempt, "DoNotSchedule")
    for constraint in hard:
        topology = constraint["topologyKey"]
        if topology not in labels(node):
            return unresolvable(f"{REASON} (missing required label)")
        counts = Counter()
        for other, its_pods in attempt.pods_by_node(node, pods):
            if has_keys(other, hard) and included(attempt, constraint, other):
                found = imagined_count(attempt, constraint, other, its_pods)
                counts[labels(other)[topology]] += found
        fewest = min(counts.values()) if len(counts) >= constraint.get("minDomains", 1) else 0
        itself = selects(constraint.get("labelSelector"), labels(attempt.pod))
        if counts[labels(node)[topology]] + itself - fewest > constraint["maxSkew"]:
            return unschedulable(REASON)
    return None


def spread_scores(attempt, nodes):
    soft = constraints(attempt, "ScheduleAnyway")
    if not soft:
        return [0] * len(nodes)
    needed = [] if uses_system_defaults(attempt) else soft
    scored = [node for node in nodes if has_keys(node, needed)]
    sums = {name(node): 0.0 for node in scored}
    for constraint in soft:
        topology = constraint["topologyKey"]
        domains = {name(n) if topology == HOSTNAME else labels(n).get(topology, "") for n in scored}
        for node in (n for n in scored if topology in labels(n)):
            domain = [
                other
                for other in attempt.nodes
                if labels(other).get(topology, "") == labels(node)[topology]
                and has_keys(other, needed)
                and included(attempt, constraint, other)
            ]
            found = sum(
                count(attempt, constraint, attempt.placed[name(other)])
                for other in ([node] if topology == HOSTNAME else domain)
            )
            sums[name(node)] += found * math.log(len(domains) + 2) + (constraint["maxSkew"] - 1)
    raw = {node: math.floor(total + 0.5) for node, total in sums.items()}
    low, high = min(raw.values(), default=0), max(raw.values(), default=0)
    scores = {n: 100 * (high + low - value) // high if high else 100 for n, value in raw.items()}
    return [scores.get(name(node), 0) for node in nodes]
