"""A finished simulation, as JSON and in words."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from cluster.explain.obstacles import obstacles
from cluster.explain.section import Section, counted, rounded, some
from cluster.simulate.objects import Unchecked
from cluster.simulate.planning import Forecast
from cluster.simulate.simulation import NodeLoad, SimulatedPod, Simulation
from cluster.simulate.sizing import Copies, Sizing
from workers.engine import Explanation
from workers.model import format_quantity

_LISTED_NODES = 20
_EXPLAINED_GROUPS = 20


def as_json(answer: Forecast, *, explain: bool) -> dict[str, Any]:
    simulation = answer.simulation
    explained = _explanations(simulation) if explain else {}
    return {
        "pods": [
            {
                "namespace": outcome.pod.namespace,
                "name": outcome.pod.name,
                "node": outcome.node,
                "message": outcome.message,
                "moved_from": outcome.moved_from,
            }
            | ({"devices": devices} if (devices := _devices(simulation, outcome)) else {})
            | ({"explanation": explained[key]} if key in explained else {})
            for key, outcome in simulation.outcomes.items()
        ],
        "preempted": [
            {
                "namespace": eviction.victim.namespace,
                "name": eviction.victim.name,
                "node": eviction.victim.node_name,
                "by": eviction.preemptor.key,
            }
            for eviction in simulation.evictions
        ],
        "nodes": [
            {
                "name": usage.node.name,
                "requested": _quantities(usage.requested),
                "allocatable": _quantities(usage.node.allocatable),
            }
            for usage in simulation.usage()
        ],
        "down": [
            dict(zip(("namespace", "name"), key.split("/"), strict=True), reason=reason)
            for key, reason in answer.down.items()
        ],
        "unchecked": [asdict(each) for each in answer.unchecked],
        "notes": answer.notes,
        "auto": _sizing_as_json(answer.sizing) if answer.sizing else None,
    }


def _sizing_as_json(sizing: Sizing) -> dict[str, Any]:
    return {name: value for name, value in asdict(sizing).items() if value is not None}


def as_sections(answer: Forecast, *, explain: bool) -> Iterator[Section]:
    simulation = answer.simulation
    outcomes = simulation.outcomes.values()
    placed = [(o.pod.key, o.node, _remarks(simulation, o)) for o in outcomes if o.node]
    if placed:
        yield Section("Placed", rows=placed)
    if simulation.evictions:
        rows = [
            (e.victim.key, f"on {e.victim.node_name}", f"by {e.preemptor.key}")
            for e in simulation.evictions
        ]
        yield Section("Preempted", rows=rows)
    if usage := simulation.usage():
        yield _usage(usage)

    explained = _explanations(simulation) if explain else {}
    for group in _left_pending(simulation):
        first = group[0]
        title = f"Pending: {some([outcome.pod.key for outcome in group])}"
        yield Section(title, [first.message])
        if first.pod.key in explained:
            yield from obstacles(explained[first.pod.key], first.message)

    yield from _down(answer.down)
    if answer.unchecked:
        yield _unchecked(answer.unchecked)

    yield Section(lines=[_conclusion(answer, explain=explain)])
    if answer.sizing:
        yield Section(lines=_advice(answer, answer.sizing))


def _down(reasons: dict[str, str]) -> Iterator[Section]:
    alike = defaultdict(list)
    for key, reason in reasons.items():
        alike[reason].append(key)
    for reason, keys in alike.items():
        yield Section(f"Down: {some(keys)}", [f"{reason[0].upper()}{reason[1:]}."])


def _unchecked(everything: list[Unchecked]) -> Section:
    lines = [f"{each.subject}: {each.reason}" for each in everything]
    flags = " ".join(dict.fromkeys(f"--allow-unchecked {each.what}" for each in everything))
    return Section("Not checked", [*lines, f"To accept that, add {flags}"])


def _conclusion(answer: Forecast, *, explain: bool) -> str:
    pods, pending = len(answer.simulation.outcomes), len(answer.simulation.pending())
    total = counted(pods, "pod")
    if answer.is_all_clear:
        return f"Everything fits: {total} placed." if pods else "No pod needs a node."
    sentences = [f"{pods - pending:,} of {total} placed."] if pods else []
    if answer.down:
        sentences.append(f"{counted(len(answer.down), 'pod')} would be down.")
    if answer.unchecked:
        sentences.append("Not everything was checked.")
    if pending and not explain:
        sentences.append("Add --explain for what would help.")
    return " ".join(sentences)


def _devices(simulation: Simulation, outcome: SimulatedPod) -> list[str]:
    return simulation.claims.devices_of(outcome.pod) if outcome.node else []


def _remarks(simulation: Simulation, outcome: SimulatedPod) -> str:
    remarks = [f"moved from {outcome.moved_from}"] if outcome.moved_from else []
    if devices := _devices(simulation, outcome):
        remarks.append(f"with {some(devices)}")
    return ", ".join(remarks)


def _advice(answer: Forecast, sizing: Sizing) -> list[str]:
    lines = []
    if added := _nodes_like(sizing.copies):
        lines.append(f"Add {added}.")
    pods = sizing.limited.pods if sizing.limited else []
    if sizing.limited:
        needed = _nodes_like(sizing.limited.copies) or "no nodes"
        lines += [
            f"Quotas or queues, not nodes, are the limit for {counted(len(pods), 'pod')}: "
            f"{some(pods)}.",
            f"Without quotas and queues, you would have to add {needed} in all.",
        ]
    limited = set(pods)
    if unhelped := [key for key in sizing.unhelped if key not in limited]:
        models = some(list(sizing.copies))
        lines.append(f"No number of nodes like {models} would help {some(unhelped)}.")
    if answer.down or answer.unchecked:
        lines.append("More nodes may be needed for what is down or was not checked.")
    return lines or ["No more nodes are needed."]


def _nodes_like(copies: Copies) -> str:
    return ", ".join(f"{counted(n, 'node')} like {like}" for like, n in copies.items() if n)


def _left_pending(simulation: Simulation) -> list[list[SimulatedPod]]:
    """Pods that are alike, or of one gang, and fail alike."""
    groups = defaultdict(list)
    for outcome in simulation.outcomes.values():
        if outcome.node is None:
            pod = outcome.pod
            gang = pod.membership and (pod.membership.kind, pod.membership.key)
            alike = gang or pod.controller or pod.spec
            groups[pod.namespace, alike, outcome.message].append(outcome)
    return list(groups.values())


def _explanations(simulation: Simulation) -> dict[str, Explanation]:
    firsts = (group[0].pod for group in _left_pending(simulation)[:_EXPLAINED_GROUPS])
    return {pod.key: found for pod in firsts if (found := simulation.explain(pod))}


def _quantities(amounts: Any) -> dict[str, str]:
    return {name: format_quantity(name, amount) for name, amount in sorted(amounts.items())}


def _usage(everything: list[NodeLoad]) -> Section:
    nodes = [usage for usage in everything if not usage.unreachable]
    in_use = {name for usage in nodes for name in usage.requested}
    resources = ["cpu", "memory", *sorted(in_use - {"cpu", "memory", "pods"})[:4], "pods"]

    def row(name: str, group: list[NodeLoad]) -> list[str]:
        cells = [name]
        for resource in resources:
            requested = sum(usage.requested[resource] for usage in group)
            room = sum(usage.node.allocatable.get(resource, 0) for usage in group)
            share = f"{100 * requested // room:3}%  " if room else ""
            cells.append(f"{share}{rounded(resource, requested)} of {rounded(resource, room)}")
        return cells

    rows = [row(usage.node.name, [usage]) for usage in nodes] if len(nodes) <= _LISTED_NODES else []
    if len(nodes) > 1:
        rows.append(row(f"all {len(nodes):,}", nodes))
    down = [usage.node.name for usage in everything if usage.unreachable]
    lines = [f"Unreachable, and not counted: {some(down)}"] if down else []
    return Section("Requested afterwards", lines, columns=["node", *resources], rows=rows)
