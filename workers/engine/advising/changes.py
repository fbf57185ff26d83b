"""Chooses one change that would let a pod, or its whole group, start."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from workers.engine.admission import denial_of
from workers.engine.advising.new_nodes import nodes_to_add
from workers.engine.advising.supposing import Supposed
from workers.engine.advising.survey import Ranked, Survey
from workers.engine.filter_runner import PodRejected
from workers.engine.fragmentation import HelpfulMove
from workers.engine.state import EngineState
from workers.framework.api import IMPOSSIBLE, PINNED_ELSEWHERE, SLIP, Obstacle, distance_of
from workers.framework.calls import Step
from workers.framework.groups import Group, PodGroup
from workers.model import Pod, format_quantity
from workers.model.requests import Requests

NONE_FOUND = "no one change was found that would let it start"
NOT_ROOM = "more room would not be enough"
_NO_NODE = "no node can help until this is resolved"
_OBSTACLES_NAMED = 8


class Change(NamedTuple):
    words: str = ""
    notes: tuple[str, ...] = ()


def change_for_one(state: EngineState, pod: Pod, ranked: Ranked) -> Change:
    """Lift the pod's own hold first."""
    unit = Supposed(state, PodGroup(pod.key, [pod], 1))
    for node, obstacles in ranked:
        if distance_of(obstacles) >= IMPOSSIBLE:
            break
        if distance_of(obstacles := _with_consequences(unit, node, obstacles)) < IMPOSSIBLE:
            return Change(f"to fit on {node}, {_remedies(obstacles)}", _notes(obstacles))
    node, obstacles = ranked[0] if ranked else ("", [])
    # A new node takes no claim's devices along, so it is no answer if they are what ties the pod.
    if not (pod.resource_claims and any(_is_tied(each) for _, each in ranked)):
        for slips in (_slips(obstacles), []) if _slips(obstacles) else ([],):
            if added := nodes_to_add(_edited(unit, slips), {}, [name for name, _ in ranked]):
                return _together(slips, added, _notes(_hopeless(obstacles)))
    if not obstacles:
        return Change(NONE_FOUND)
    worst = max(obstacles, key=lambda obstacle: obstacle.distance)
    if not _is_tied(obstacles) and len(ranked) > 1 and _is_tied(ranked[1][1]):
        words = f"let it go to other nodes: it is tied to {node}, which {worst.detail}"
    elif _is_tied(obstacles):
        words = worst.remedy or f"{_NO_NODE}: {worst.detail}"
    else:
        words = worst.remedy or NONE_FOUND
    return Change(words, _notes([worst]))


def change_for_rejected(state: EngineState, pod: Pod, rejection: str) -> Change:
    """For a pod that was refused before any node was looked at. Lift its own hold first."""
    unit, denial = Supposed(state, PodGroup(pod.key, [pod], 1)), denial_of(state, [pod])
    if denial and denial.beyond_the_cluster:
        return Change(nodes_to_add(unit, {}, ()) or NONE_FOUND)
    return Change(f"{_NO_NODE}: {rejection}")


def change_by_moves(moves: Sequence[HelpfulMove]) -> str:
    by_objection: dict[str, list[str]] = {}
    for move in moves:
        if move.objection:
            by_objection.setdefault(move.objection, []).append(move.pod)
    if not by_objection:
        return "none is needed, since Berth moves pods for it once it has waited long enough"
    parts = (
        f"{first} and {len(more):,} more, each of which {why}" if more else f"{first}, which {why}"
        for why, (first, *more) in by_objection.items()
    )
    return f"let Berth move {'; and '.join(parts)}"


def change_for_group(state: EngineState, step: Step[Group], group: PodGroup) -> Change:
    """Without words if it lacks something other than room, which its refusal then names."""
    unit = Supposed(state, group, step)
    as_it_is = unit.tried()
    if as_it_is.starts or (placed := as_it_is.placed) is None:
        return Change()
    left_out = next(pod for pod in group.members if pod.uid not in placed)
    try:
        ranked = _nearest_to(unit, left_out)
    except PodRejected as rejected:
        if left_out.resource_claims:  # a trial on new nodes would not see a fault in its claims
            return Change(f"{_NO_NODE}: {rejected}")
        ranked = []
    obstacles = ranked[0][1] if ranked else []
    likely = obstacles and distance_of(obstacles) < IMPOSSIBLE
    if likely and all(each.edit for each in obstacles) and _edited(unit, obstacles).tried().starts:
        return Change(f"in its pods, {_remedies(obstacles)}", _notes(obstacles))
    if slips := _slips(obstacles):
        corrected = _edited(unit, slips)
        result = corrected.tried()
        if result.starts:
            return Change(f"in its pods, {_remedies(slips)}", _notes(slips))
        if added := nodes_to_add(corrected, result.placed or {}, [name for name, _ in ranked]):
            return _together(slips, added, ())
    if added := nodes_to_add(unit, placed, [name for name, _ in ranked]):
        return Change(added, _notes(_hopeless(obstacles)))
    given_room = unit.edited([_asking_for_nothing]).tried()
    lacks_only_room = given_room.starts and not as_it_is.excess
    if lacks_only_room and (freed := _room_to_free(unit, given_room.placed or {})):
        return Change(freed)
    fewer = unit._replace(group=group._replace(minimum=len(placed)))
    if placed and fewer.tried().starts:
        return Change(f"lower its minimum by {group.minimum - len(placed):,}")
    if given_room.why_not:
        return Change(f"{NOT_ROOM}. {given_room.why_not.rstrip('.')}")
    return Change(NONE_FOUND)


def _asking_for_nothing(pod: Pod) -> Pod:
    """Such a pod meets only the obstacles that a lack of room would hide."""
    return replace(pod, spec=replace(pod.spec, requests=Requests()), held=Requests())


def _room_to_free(unit: Supposed, nodes: Mapping[str, str]) -> str:
    """For members that only these nodes suit, by UID. Empty if one could never hold them."""
    state, wanted = unit.state, Counter[tuple[str, str]]()
    for pod in [each for each in unit.group.members if each.uid in nodes][: unit.group.minimum]:
        for resource, amount in pod.spec.requests.resources:
            wanted[nodes[pod.uid], resource] += amount
    lacking = []
    for (node, resource), amount in sorted(wanted.items()):
        info = state.table.infos[state.table.row_of[node]]
        whole = info.node.allocatable.get(resource, 0)
        if amount > whole or any(pod.uid not in nodes for pod in state.holds.on(node)):
            return ""
        if (short := amount + info.requested.get(resource, 0) - whole) > 0:
            lacking.append(f"free {format_quantity(resource, short)} {resource} on {node}")
    return _remedies([Obstacle(each, each) for each in lacking])


def shortened(obstacles: Sequence[Obstacle]) -> list[Obstacle]:
    named = list(obstacles[:_OBSTACLES_NAMED])
    if more := len(obstacles) - len(named):
        named.append(Obstacle(f"has {more:,} more obstacles", f"resolve {more:,} more obstacles"))
    return named


def remedy_of(obstacle: Obstacle) -> str:
    return obstacle.remedy or f'resolve "{obstacle.detail}"'


def _with_consequences(unit: Supposed, node: str, obstacles: list[Obstacle]) -> list[Obstacle]:
    """Other rules see an edited pod differently: with another selector, it spreads otherwise."""
    edits = [each for each in obstacles if each.edit]
    if not edits or len(obstacles) > _OBSTACLES_NAMED:
        return obstacles
    [pod] = _edited(unit, edits).group.members
    try:
        return edits + Survey.of(unit.state, pod).obstacles(unit.state.table.row_of[node])
    except PodRejected as rejected:
        return [Obstacle(str(rejected), distance=IMPOSSIBLE)]


def _nearest_to(unit: Supposed, pod: Pod) -> Ranked:
    state = unit.state
    with state.limit, state.holds.lifted([each.uid for each in unit.group.members]):
        return Survey.of(state, pod).nearest()


def _edited(unit: Supposed, obstacles: Sequence[Obstacle]) -> Supposed:
    return unit.edited(each.edit for each in obstacles if each.edit)


def _slips(obstacles: Sequence[Obstacle]) -> list[Obstacle]:
    return [each for each in obstacles if each.edit and each.distance <= SLIP]


def _hopeless(obstacles: Sequence[Obstacle]) -> list[Obstacle]:
    return [each for each in obstacles if each.distance >= IMPOSSIBLE]


def _is_tied(obstacles: Sequence[Obstacle]) -> bool:
    return distance_of(obstacles) >= PINNED_ELSEWHERE


def _together(slips: Sequence[Obstacle], added: str, notes: tuple[str, ...]) -> Change:
    return Change(f"{_remedies(slips)}, and {added}" if slips else added, _notes(slips) + notes)


def _remedies(obstacles: Sequence[Obstacle]) -> str:
    return " and ".join(dict.fromkeys(map(remedy_of, shortened(obstacles))))


def _notes(obstacles: Sequence[Obstacle]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.note for each in shortened(obstacles) if each.note))
