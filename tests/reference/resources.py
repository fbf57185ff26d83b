"""Pod requests, NodeResourcesFit and NodeResourcesBalancedAllocation."""

import math
from collections import Counter
from itertools import pairwise

from tests.reference.attempt import Rejection
from tests.reference.objects import condition, dig, name, quantity

SCORING_DEFAULTS = {"cpu": "100m", "memory": "200Mi"}
CPU_AND_MEMORY = [{"name": "cpu", "weight": 1}, {"name": "memory", "weight": 1}]


def amounts(resources):
    return {resource: quantity(text) for resource, text in resources.items()}


def largest(*lists):
    return {r: max(each.get(r, 0) for each in lists) for each in lists for r in each}


def added(*lists):
    return {r: sum(each.get(r, 0) for each in lists) for each in lists for r in each}


def whole_units(exact):
    return Counter({r: math.ceil(v * 1000 if r == "cpu" else v) for r, v in exact.items()})


def is_sidecar(container):
    return container.get("restartPolicy") == "Always"


def container_requests(pod, container, resizable):
    wanted = amounts(dig(container, "resources.requests", {}))
    statuses = dig(pod, "status.containerStatuses", []) + dig(
        pod, "status.initContainerStatuses", []
    )
    for status in statuses if resizable else []:
        if status["name"] == container["name"] and "resources" in status:
            if condition(pod, "PodResizePending").get("reason") == "Infeasible":
                wanted = {}
            actual = amounts(dig(status, "resources.requests", {}))
            return largest(wanted, actual, amounts(status.get("allocatedResources", {})))
    return wanted


def requests(pod, defaults=None, pod_level=True):
    spec, fallback = pod["spec"], amounts(defaults or {})
    on_node = bool(spec.get("nodeName"))
    sidecars, peak = {}, {}
    for container in spec.get("initContainers", []):
        own = fallback | container_requests(pod, container, on_node and is_sidecar(container))
        peak = largest(peak, added(sidecars, own))
        if is_sidecar(container):
            sidecars = added(sidecars, own)
    apps = [fallback | container_requests(pod, c, on_node) for c in spec["containers"]]
    total = largest(peak, added(sidecars, *apps))
    if pod_level:
        total |= amounts(dig(spec, "resources.requests", {}))
    return whole_units(added(total, amounts(spec.get("overhead", {}))))


def scoring_requests(pod):
    """Requests with a default for each container that names no cpu or memory."""
    named = requests(pod) if dig(pod, "spec.resources.requests") else {}
    return requests(pod, {r: text for r, text in SCORING_DEFAULTS.items() if r not in named})


def allocatable(node):
    return whole_units(amounts(dig(node, "status.allocatable", {})))


def is_scalar(resource):
    return resource not in ("cpu", "memory", "ephemeral-storage")


def fit_filter(attempt, node, pods):
    args, room = attempt.args("NodeResourcesFit"), allocatable(node)
    used = sum(map(requests, pods), Counter())
    reasons, resolvable = ["Too many pods"] if len(pods) >= room["pods"] else [], True
    for resource, wanted in requests(attempt.pod).items():
        ignored = "/" in resource and (
            resource in args.get("ignoredResources", [])
            or resource.split("/")[0] in args.get("ignoredResourceGroups", [])
        )
        if not ignored and wanted > 0 and wanted > room[resource] - used[resource]:
            reasons.append(f"Insufficient {resource}")
            resolvable &= wanted <= room[resource]
    return Rejection(tuple(reasons), resolvable) if reasons else None


def usage(attempt, node, resources, wanted, measure):
    """(requested with the pod, allocatable, weight) of each resource that counts on this node."""
    room, used = allocatable(node), sum(map(measure, attempt.placed[name(node)]), Counter())
    return [
        (used[r["name"]] + wanted[r["name"]], room[r["name"]], r.get("weight", 1))
        for r in resources
        if room[r["name"]] and (wanted[r["name"]] or not is_scalar(r["name"]))
    ]


def on_curve(shape, utilization):
    points = [(point["utilization"], point["score"] * 10) for point in shape]
    if utilization <= points[0][0]:
        return points[0][1]
    for (u0, s0), (u1, s1) in pairwise(points):
        if utilization <= u1:
            return s0 + math.trunc((s1 - s0) * (utilization - u0) / (u1 - u0))
    return points[-1][1]


def strategy_score(strategy, rows):
    kind = strategy.get("type", "LeastAllocated")
    if kind == "LeastAllocated":
        scores = [(max(room - used, 0) * 100 // room, w) for used, room, w in rows]
    else:
        scores = [(min(used, room) * 100 // room, w) for used, room, w in rows]
    if kind == "RequestedToCapacityRatio":
        shape = strategy["requestedToCapacityRatio"]["shape"]
        scores = [(s, w) for percent, w in scores if (s := on_curve(shape, percent))]
    if not scores:
        return 0
    mean = sum(s * w for s, w in scores) / sum(w for _, w in scores)
    return math.floor(mean + 0.5 if kind == "RequestedToCapacityRatio" else mean)


def fit_scores(attempt, nodes):
    strategy = attempt.args("NodeResourcesFit").get("scoringStrategy", {})
    resources = strategy.get("resources", CPU_AND_MEMORY)
    # Unlike the filter, and unlike pods already placed, this ignores pod-level requests.
    wanted = requests(attempt.pod, SCORING_DEFAULTS, pod_level=False)
    return [
        strategy_score(strategy, usage(attempt, node, resources, wanted, scoring_requests))
        for node in nodes
    ]


def balance(fractions):
    deviation = 0.0
    if len(fractions) == 2:
        deviation = abs((fractions[0] - fractions[1]) / 2)
    elif fractions[2:]:
        # Added one by one: sum() compensates for rounding, which Go does not.
        total = squares = 0.0
        for fraction in fractions:
            total += fraction
        for fraction in fractions:
            squares += (fraction - total / len(fractions)) * (fraction - total / len(fractions))
        deviation = math.sqrt(squares / len(fractions))
    return int((1 - deviation) * 100)


def balanced_scores(attempt, nodes):
    resources = attempt.args("NodeResourcesBalancedAllocation").get("resources", CPU_AND_MEMORY)
    wanted = requests(attempt.pod)
    if not any(wanted[r["name"]] for r in resources):
        return [0] * len(nodes)
    rows = [usage(attempt, node, resources, wanted, requests) for node in nodes]
    return [balance([min(1.0, used / room) for used, room, _ in row]) for row in rows]
