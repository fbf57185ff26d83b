"""Tells when a unit waits only because the free room is scattered, and which moves would help."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec import Struct, structs

from workers.engine.batch import plan
from workers.engine.planning.members import Member
from workers.engine.planning.room import Shape, domains_of, rows_for
from workers.engine.state import EngineState
from workers.engine.trial import Pause
from workers.engine.unit_attempt import UnitAttempt, only_asking
from workers.framework.calls import PluginError
from workers.framework.groups import PodGroup
from workers.model import Pod
from workers.state.overrun import Overrun
from workers.state.table import Ints

_KINDS_TRIED = 8


class HelpfulMove(Struct, frozen=True):
    pod: str
    source: str
    destination: str
    objection: str
    """What must change before it may move, if anything. It follows the pod's name."""


class Fragmentation(Struct, frozen=True, kw_only=True):
    """On the nodes that suit the unit, and without the room that is held for others."""

    resource: str
    free: int
    nodes: int
    """How many have some of that."""
    each: int
    """What one of its pods asks for."""
    whole_nodes: bool
    """Whether that is all that a node has, and all that keeps the pod off any."""
    pods: int
    """How many such pods must start together."""
    room_for: int
    domain: str = ""
    """The label, if they would fit but for having to share its value."""
    moves: Sequence[HelpfulMove] = ()
    no_moves: str = ""
    """Why Berth would not move pods for it, whatever they allow."""
    cut_short: bool = False
    """The search for moves ran out of time, so there may be some."""


def fragmentation(state: EngineState, pod: Pod) -> Fragmentation | None:
    """For a pending pod that does not fit."""
    try:
        attempt = _attempt_for(state, pod)
        with attempt.as_it_sees_the_cluster(), state.limit:
            found = next(_scattered(attempt), None)
        if found is None:
            return None
        with suppress(Pause):  # only what it learns before any search is needed
            attempt.run()
        return None if attempt.findings.rejection else _with_moves(found, attempt)
    except (PluginError, Overrun) as error:  # the rest of the explanation meets it too
        state.suspect(error)
        return None


def _attempt_for(state: EngineState, pod: Pod) -> UnitAttempt:
    batch = plan(state, [pod], lambda: True)
    planned = batch.groups.get(0)
    step, group = (planned.step, planned.group) if planned else (None, PodGroup(pod.key, [pod], 1))
    return only_asking(state, step, group, batch.class_of)


def _scattered(attempt: UnitAttempt) -> Iterator[Fragmentation]:
    members = attempt.members
    needed = members.all[: members.minimum] if members.spare >= 0 else []
    one_of = {member.kind: member for member in needed}
    for kind, count in Counter(member.kind for member in needed).most_common(_KINDS_TRIED):
        if found := _for_alike(attempt, one_of[kind], count):
            yield found


def _for_alike(attempt: UnitAttempt, member: Member, count: int) -> Fragmentation | None:
    state, table = attempt.state, attempt.state.table
    shape = Shape.of(attempt.class_of[member.pod.uid])
    rows = rows_for(state, shape)
    for name, amount in shape.takes:
        rows = rows[table.allocatable(name).take(rows) >= amount]
    if not (len(rows) and (takes := {r: amount for r, amount in shape.takes if r != "pods"})):
        return None
    with_holds = state.what_if.table(rows, shape.priority, None)
    whole = {name: table.allocatable(name).take(rows) for name in takes}
    free = {r: (whole[r] - with_holds.requested(r).take(rows)).clip(min=0) for r in takes}
    if any(sum(free[name].tolist()) < count * amount for name, amount in takes.items()):
        return None
    pod_set = None if member.pod_set is None else attempt.group.sets[member.pod_set]
    labels = pod_set.levels[0] if pod_set and pod_set.required else ()

    def room_in(amounts: Mapping[str, Ints]) -> Ints:
        room: Ints = np.min([amounts[name] // takes[name] for name in amounts], axis=0)
        return room.clip(max=count)

    def together(room: Ints) -> int:
        codes = domains_of(table, labels).codes.take(rows) if labels else np.ones_like(room)
        return int(np.bincount(codes, room)[1:].max(initial=0))

    room = room_in(free)
    if not together(room) < count <= together(room_in(whole)):
        return None
    name = min(takes, key=lambda r: (min(count, room_in({r: free[r]}).sum()), "/" not in r))
    by_domain, is_empty = room.sum() >= count, free[name] == whole[name]
    return Fragmentation(
        resource=name,
        free=sum(free[name].tolist()),
        nodes=int(np.count_nonzero(free[name])),
        each=takes[name],
        whole_nodes=bool((whole[name] == takes[name]).all() and (room == is_empty).all()),
        pods=count,
        room_for=together(room) if by_domain else int(room.sum()),
        domain=labels[-1] if by_domain else "",
    )


def _with_moves(found: Fragmentation, attempt: UnitAttempt) -> Fragmentation:
    if not attempt.pipeline.movers:
        return structs.replace(found, no_moves="moves are off in its profile")
    if not attempt.demand.may_preempt:
        return structs.replace(found, no_moves="its preemptionPolicy is Never")
    try:
        cure = attempt.moves_that_would_help()
    except Pause:
        return structs.replace(found, cut_short=True)
    moves = [HelpfulMove(move.pod.key, *move[1:]) for move in cure.moves] if cure else []
    return structs.replace(found, moves=moves)
