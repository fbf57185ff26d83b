"""Says that the free room is scattered, and which moves would gather it."""

from cluster.explain.section import Section, counted, rounded
from workers.engine import Fragmentation

_MOVES_SHOWN = 20


def headline(found: Fragmentation) -> str:
    free, each = (rounded(found.resource, amount) for amount in (found.free, found.each))
    if found.resource.endswith("/gpu"):
        supply = f"{found.free:,} GPUs are free"
    else:
        supply = f"{free} of {found.resource} is free"
    fit = f"{found.room_for:,} of its {found.pods:,} pods"
    if found.domain:
        return f"{supply}, but no single {found.domain} has room for more than {fit}"
    if found.whole_nodes:
        nodes = {0: "no whole node", 1: "only one whole node"}.get(
            found.room_for, f"only {found.room_for:,} whole nodes"
        )
        return f"{supply}, but {nodes}, and it needs {found.pods:,}"
    supply += f" on {counted(found.nodes, 'node')}"
    if found.room_for:
        return f"{supply}, but they have room for only {fit}, which ask for {each} each"
    return f"{supply}, but none of them has room for a pod that asks for {each}"


def section(found: Fragmentation) -> Section:
    moves = found.moves
    rows = [
        (move.pod, move.source, move.destination, move.objection or "may move")
        for move in moves[:_MOVES_SHOWN]
    ]
    if rest := len(moves) - len(rows):
        rows.append((f"and {rest:,} more", "", "", ""))
    lines = [f"{headline(found)}.", _outlook(found)]
    return Section("The free room is scattered", lines, ("move", "from", "to", "the pod"), rows)


def _outlook(found: Fragmentation) -> str:
    if found.no_moves:
        return f"No pods are moved for it, since {found.no_moves}."
    if found.cut_short:
        return "The search for moves takes longer than an explanation may."
    if not found.moves:
        return "Berth finds no moves that would open room, whatever pods and their budgets allowed."
    plan = f"Moving {counted(len(found.moves), 'pod')} would open room"
    if staying := sum(1 for move in found.moves if move.objection):
        return f"{plan}. As things stand, {staying:,} of them may not move."
    return f"{plan}. Berth does that by itself for a unit that has waited long enough."
