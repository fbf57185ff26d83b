"""The reference scheduler: one pod at a time, nothing cached, nothing shared with the engine.

It is slow and meant to be obviously right. With every `Quirk` it is kube-scheduler 1.34, which
the differential test checks; with none it is what Berth promises.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.reference import nodes, pod_affinity, resources, spread, volumes
from tests.reference.attempt import Attempt, Quirk, unresolvable
from tests.reference.objects import (
    condition,
    dig,
    is_empty,
    key,
    labels,
    name,
    namespace,
    priority,
    selects,
    terminating,
)

FILTERS = {
    "NodeUnschedulable": nodes.cordon_filter,
    "TaintToleration": nodes.taint_filter,
    "NodeAffinity": nodes.affinity_filter,
    "NodePorts": nodes.ports_filter,
    "NodeResourcesFit": resources.fit_filter,
    "VolumeRestrictions": volumes.restrictions_filter,
    "NodeVolumeLimits": volumes.limits_filter,
    "VolumeBinding": volumes.binding_filter,
    "VolumeZone": volumes.zone_filter,
    "PodTopologySpread": spread.spread_filter,
    "InterPodAffinity": pod_affinity.affinity_filter,
}
SCORERS = {
    "TaintToleration": nodes.taint_scores,
    "NodeAffinity": nodes.affinity_scores,
    "PodTopologySpread": spread.spread_scores,
    "InterPodAffinity": pod_affinity.affinity_scores,
    "NodeResourcesFit": resources.fit_scores,
    "NodeResourcesBalancedAllocation": resources.balanced_scores,
    "ImageLocality": nodes.image_scores,
}


@dataclass
class Verdict:
    """One attempt's result, in a form that all three schedulers can be put in."""

    feasible: frozenset = frozenset()
    scores: dict = field(default_factory=dict)  # node -> plugin -> weighted score, without zeros
    message: str = ""
    nominated: str = ""  # the pod's nomination afterwards
    victims: frozenset = frozenset()
    # By node. kube-scheduler shows these only as the counts in its message.
    reasons: dict = field(default_factory=dict, compare=False)
    rejected_by: dict = field(default_factory=dict, compare=False)

    def best_nodes(self):
        totals = {node: sum(self.scores.get(node, {}).values()) for node in self.feasible}
        return {node for node, total in totals.items() if total == max(totals.values())}


def nomination(pod):
    return "" if pod["spec"].get("nodeName") else dig(pod, "status.nominatedNodeName", "")


def first_failure(attempt, node, pods):
    for plugin, check in FILTERS.items():
        if attempt.enabled(plugin, "filter") and (rejection := check(attempt, node, pods)):
            return plugin, rejection
    return None


def failure(attempt, node, pods):
    """The pod must fit both with and without the pods that are nominated ahead of it."""
    ahead = [
        other
        for other in attempt.cluster.all("Pod")
        if nomination(other) == name(node)
        and priority(other) >= priority(attempt.pod)
        and key(other) != key(attempt.pod)
    ]
    with_them = ahead and first_failure(attempt, node, pods + ahead)
    return with_them or first_failure(attempt, node, pods)


def score(attempt, feasible):
    scores = {name(node): {} for node in feasible}
    for plugin, scorer in SCORERS.items():
        if attempt.enabled(plugin, "score"):
            for node, value in zip(feasible, scorer(attempt, feasible), strict=True):
                if value:
                    scores[name(node)][plugin] = value * attempt.weight(plugin)
    return scores


def summary(attempt, reasons):
    items = sorted(f"{count} {reason}" for reason, count in Counter(reasons).items())
    return f"0/{len(attempt.nodes)} nodes are available: {', '.join(items)}."


def importance(pod):
    return -priority(pod), pod["status"]["startTime"]


def protects(attempt, budget, pod):
    selector = dig(budget, "spec.selector")
    if Quirk.EMPTY_BUDGET in attempt.quirks and (is_empty(selector) or not labels(pod)):
        return False
    return (
        namespace(budget) == namespace(pod)
        and selects(selector, labels(pod))
        and name(pod) not in dig(budget, "status.disruptedPods", {})
    )


def over_budget(attempt, pods):
    used, violating = Counter(), []
    for pod in pods:
        budgets = [
            b for b in attempt.cluster.all("PodDisruptionBudget") if protects(attempt, b, pod)
        ]
        used.update(map(key, budgets))
        if any(used[key(b)] > dig(b, "status.disruptionsAllowed", 0) for b in budgets):
            violating.append(pod)
    return violating


def select_victims(attempt, node):
    """(cost, victims, ()) if evictions make room on this node, else (None, [], reasons)."""
    present = attempt.placed[name(node)]
    lower = sorted((p for p in present if priority(p) < priority(attempt.pod)), key=importance)
    staying = [p for p in present if priority(p) >= priority(attempt.pod)]
    if not lower:
        return None, [], ("No preemption victims found for incoming pod",)
    if failed := failure(attempt, node, staying):
        return None, [], failed[1].reasons
    violating, victims = over_budget(attempt, lower), []
    for pod in violating + [p for p in lower if p not in violating]:
        (victims if failure(attempt, node, [*staying, pod]) else staying).append(pod)
    top = min(victims, key=importance)
    cost = (
        sum(victim in violating for victim in victims),
        priority(top),
        sum(priority(victim) + 2**31 for victim in victims),
        len(victims),
        [-ord(c) for c in top["status"]["startTime"]],  # the latest start is the cheapest
    )
    return cost, victims, ()


def ineligible(attempt, rejections):
    if attempt.pod["spec"].get("preemptionPolicy") == "Never":
        return "preemptionPolicy=Never"
    node = nomination(attempt.pod)
    if node in rejections and rejections[node].resolvable:
        for pod in attempt.placed[node]:
            preempted = condition(pod, "DisruptionTarget").get("reason") == "PreemptionByScheduler"
            if preempted and terminating(pod) and priority(pod) < priority(attempt.pod):
                return "a terminating pod on the nominated node"
    return None


def preempt(attempt, message, rejections):
    if why := ineligible(attempt, rejections):
        message = f"{message} preemption: not eligible due to {why}."
        return Verdict(message=message, nominated=nomination(attempt.pod))
    candidates, reasons = [], []
    for node in attempt.nodes:
        if name(node) not in rejections or not rejections[name(node)].resolvable:
            reasons.append("Preemption is not helpful for scheduling")
            continue
        cost, victims, why_not = select_victims(attempt, node)
        reasons += why_not
        if victims:
            candidates.append((cost, name(node), victims))
    if not candidates:
        return Verdict(message=f"{message} preemption: {summary(attempt, reasons)}")
    _, node, victims = min(candidates)
    return Verdict(message=message, nominated=node, victims=frozenset(map(key, victims)))


def begin(cluster, config, pod, quirks=frozenset()):
    [profile] = [
        p for p in config["profiles"] if p["schedulerName"] == pod["spec"]["schedulerName"]
    ]
    return Attempt(cluster, profile, pod, frozenset(quirks))


def schedule(attempt):
    pod, named = attempt.pod, nodes.named_nodes(attempt.pod)
    if not attempt.nodes:
        return Verdict(message="no nodes available to schedule pods")
    problem = "pod affinity terms conflict" if named == set() else None
    if problem := problem or next(volumes.problems(attempt), None):
        return preempt(attempt, f"0/{len(attempt.nodes)} nodes are available: {problem}.", {})

    failures = {}
    for node in attempt.nodes:
        if named is not None and name(node) not in {*named, nomination(pod)}:
            reason = "node(s) didn't satisfy plugin(s) [NodeAffinity]"
            failures[name(node)] = "NodeAffinity", unresolvable(reason)
        elif failed := failure(attempt, node, attempt.placed[name(node)]):
            failures[name(node)] = failed
        elif name(node) == nomination(pod):
            return Verdict(feasible=frozenset([name(node)]))

    if feasible := [node for node in attempt.nodes if name(node) not in failures]:
        scores = score(attempt, feasible) if len(feasible) > 1 else {}
        verdict = Verdict(feasible=frozenset(map(name, feasible)), scores=scores)
    else:
        rejections = {node: rejection for node, (_, rejection) in failures.items()}
        message = summary(attempt, [r for each in rejections.values() for r in each.reasons])
        verdict = preempt(attempt, message, rejections)
    verdict.reasons = {node: set(found.reasons) for node, (_, found) in failures.items()}
    verdict.rejected_by = {node: plugin for node, (plugin, _) in failures.items()}
    return verdict
