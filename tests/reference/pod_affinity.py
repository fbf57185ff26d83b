"""InterPodAffinity, by looking at every pod in the cluster for every node."""

from tests.reference.attempt import Quirk, unresolvable, unschedulable
from tests.reference.nodes import PREFERRED, REQUIRED
from tests.reference.objects import dig, labels, namespace, selects


def required(pod, kind):
    return dig(pod, f"spec.affinity.{kind}.{REQUIRED}", [])


def preferences(pod):
    """(weight, term) pairs, with negative weights for anti-affinity."""
    return [
        (sign * entry["weight"], entry["podAffinityTerm"])
        for kind, sign in (("podAffinity", 1), ("podAntiAffinity", -1))
        for entry in dig(pod, f"spec.affinity.{kind}.{PREFERRED}", [])
    ]


def matches(attempt, term, owner, pod):
    """Whether a term of `owner` selects `pod`."""
    if not selects(term.get("labelSelector"), labels(pod)):
        return False
    listed, selector = term.get("namespaces", []), term.get("namespaceSelector")
    if not listed and selector is None:
        return namespace(pod) == namespace(owner)
    if (
        Quirk.NAMESPACE_SELECTOR in attempt.quirks
        and owner is attempt.pod
        and selects(selector, {})
    ):
        return True
    found = labels(attempt.cluster.get("Namespace", namespace(pod)))
    return namespace(pod) in listed or selects(selector, found)


def together(term, node, other):
    topology = term["topologyKey"]
    return topology in labels(node) and labels(node)[topology] == labels(other).get(topology)


def everyone(attempt, changed=None, pods=None):
    return [(pod, node) for node, its in attempt.pods_by_node(changed, pods) for pod in its]


def finds_company(attempt, node, placed):
    pod, terms = attempt.pod, required(attempt.pod, "podAffinity")
    if not terms:
        return True
    hosts = [host for other, host in placed if all(matches(attempt, t, pod, other) for t in terms)]
    if all(any(together(term, node, host) for host in hosts) for term in terms):
        return True
    first_of_group = not any(t["topologyKey"] in labels(host) for t in terms for host in hosts)
    return first_of_group and all(
        t["topologyKey"] in labels(node) and matches(attempt, t, pod, pod) for t in terms
    )


def repelling(attempt, placed):
    """The terms of placed pods that forbid the incoming one, each with its pod's node."""
    return [
        (term, host)
        for other, host in placed
        for term in required(other, "podAntiAffinity")
        if term["topologyKey"] in labels(host) and matches(attempt, term, other, attempt.pod)
    ]


def affinity_filter(attempt, node, pods):
    pod, placed = attempt.pod, everyone(attempt, node, pods)
    if Quirk.NOMINATED_ANTI_AFFINITY in attempt.quirks and not (
        required(pod, "podAffinity")
        or required(pod, "podAntiAffinity")
        or repelling(attempt, everyone(attempt))
    ):
        return None
    if not finds_company(attempt, node, placed):
        return unresolvable("node(s) didn't match pod affinity rules")
    for term in required(pod, "podAntiAffinity"):
        if any(together(term, node, h) and matches(attempt, term, pod, p) for p, h in placed):
            return unschedulable("node(s) didn't match pod anti-affinity rules")
    if any(together(term, node, host) for term, host in repelling(attempt, placed)):
        return unschedulable("node(s) didn't satisfy existing pods anti-affinity rules")
    return None


def affinity_scores(attempt, nodes):
    pod, args = attempt.pod, attempt.args("InterPodAffinity")
    if args.get("ignorePreferredTermsOfExistingPods") and not preferences(pod):
        return [0] * len(nodes)
    pulls = []
    for other, host in everyone(attempt):
        hard = [(args.get("hardPodAffinityWeight", 1), t) for t in required(other, "podAffinity")]
        pulls += [(w, t, host) for w, t in preferences(pod) if matches(attempt, t, pod, other)]
        pulls += [
            (w, t, host) for w, t in preferences(other) + hard if matches(attempt, t, other, pod)
        ]
    raw = [sum(w for w, term, host in pulls if together(term, node, host)) for node in nodes]
    low, high = min(raw), max(raw)
    return [int(100 * ((value - low) / (high - low))) if high > low else 0 for value in raw]
