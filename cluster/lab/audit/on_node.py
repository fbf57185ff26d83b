"""The checks of a bind that concern its node alone: capacity, ports, volume limits, node rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from cluster.lab.audit import resources
from cluster.lab.audit.history import History
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.stays import Decision, Placements, Stay


def check_binds(history: History, placements: Placements) -> Iterator[Violation]:
    ahead: dict[str, list[Stay]] = defaultdict(list)  # by node, the next to begin last
    for stay in sorted(placements.stays, key=lambda stay: -stay.start):
        ahead[stay.node].append(stay)
    present: dict[str, list[Stay]] = defaultdict(list)
    for decision in placements.decisions:
        node, bound = decision.stay.node, decision.stay.start
        while ahead[node] and ahead[node][-1].start < bound:
            present[node].append(ahead[node].pop())
        present[node] = [stay for stay in present[node] if stay.end > bound]
        # Someone else's pod counts only if it arrived in time to be seen.
        others = [s.pod for s in present[node] if s.own or s.start <= decision.view.pods]
        for check, find in _CHECKS.items():
            if check in decision.profile.unchecked:
                continue
            if problem := find(history, decision, others):
                yield violation(check, decision, problem)


def violation(check: Check, decision: Decision, problem: str) -> Violation:
    stay = decision.stay
    message = f"bound to {stay.node} at resourceVersion {stay.start}: {problem}"
    return Violation(check, stay.pod.key, message, decision.at)


def port_clash(pod: Pod, others: Iterable[Pod]) -> str | None:
    for other in others if pod.ports else ():
        for port in pod.ports:
            if any(port.clashes(taken) for taken in other.ports):
                return f"{other.key} already has host port {port.port}/{port.protocol}"
    return None


def _capacity(history: History, decision: Decision, others: list[Pod]) -> str | None:
    stay = decision.stay
    nodes = history.nodes.during(stay.node, decision.view.rest, stay.start)
    over = []
    for name, amount in stay.pod.requests.items() if nodes else ():
        used = amount + sum(other.requests.get(name, 0) for other in others)
        limit = max(node.allocatable.get(name, 0) for node in nodes)
        if used > limit and not decision.profile.ignores(name):
            over.append(resources.excess(name, used, limit))
    return f"its pods then asked for {', '.join(over)}" if over else None


def _ports(history: History, decision: Decision, others: list[Pod]) -> str | None:
    return port_clash(decision.stay.pod, others)


def _volume_limits(history: History, decision: Decision, others: list[Pod]) -> str | None:
    stay, view = decision.stay, decision.view
    if not stay.pod.claims:
        return None
    limits = history.volume_limits.steady(stay.node, view.rest, view.taken) or {}

    def attached(pods: Iterable[Pod]) -> set[tuple[str, str]]:
        return {
            (volume.driver, volume.handle)
            for pod in pods
            for name in pod.claims
            for claim in history.claims.during(name, stay.start, stay.start)
            for volume in history.volumes.during(claim.volume, stay.start, stay.start)
        }

    before = attached(others)
    added = attached([stay.pod]) - before
    for driver in sorted({driver for driver, _ in added} & limits.keys()):
        count = sum(each == driver for each, _ in before | added)
        if count > limits[driver]:
            return f"it then had {count} volumes of {driver}, whose limit is {limits[driver]}"
    return None


def _node_rules(history: History, decision: Decision, others: list[Pod]) -> str | None:
    stay, view = decision.stay, decision.view
    if not decision.watched or history.nodes.is_blind(view.rest, view.taken):
        return None
    nodes = history.nodes.during(stay.node, view.rest, view.taken)
    objections = [
        stay.pod.rules.node.objection(node, decision.profile.disabled)
        if decision.profile.admits(node)
        else "does not match the profile's addedAffinity"
        for node in nodes
    ]
    if not objections:
        return "there is no such node"
    return f"the node {objections[-1]}" if all(objections) else None


_CHECKS = {
    Check.CAPACITY: _capacity,
    Check.HOST_PORTS: _ports,
    Check.VOLUME_LIMITS: _volume_limits,
    Check.NODE_RULES: _node_rules,
}
