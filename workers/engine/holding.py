"""Begins units' holds, and says whose holds give way to whom."""

import contextlib
from collections.abc import Mapping, Sequence

from workers.engine.admission import standing_of
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.framework.evictions import Demand
from workers.model import Pod
from workers.state.holds import Hold, Reason


def nominate(
    state: EngineState,
    pods: Sequence[Pod],
    nodes: Mapping[str, str],
    victims: Sequence[Pod],
    overtaken: Sequence[Hold] = (),
) -> None:
    """Hold the room that the victims are about to free. The pods have their unit's priority.

    It is kept from the units that it was taken from, or they would take it back by priority.
    """
    holds, placements = state.holds, state.cluster.pods.by_uid
    demand = Demand.of(pods)
    priority = max([demand.priority, *(hold.owner.priority for hold in overtaken)])
    with holds.lifted(nodes):
        standing = standing_of(state, pods)
        for step in state.pipelines[pods[0].scheduler_name].policies:
            with contextlib.suppress(PluginError), state.limit:  # logged, and its own is safe
                said = step.call(step.extension.keeps_room_from, demand, victims, state.cluster)
                priority = max(priority, step.returning(int, said))
    leaving = {pod.uid: placements[pod.uid].node for pod in victims}
    holds.begin(Hold(dict(nodes), Reason.NOMINATION, priority, leaving, standing))


def keep(
    state: EngineState, pods: Sequence[Pod], nodes: Mapping[str, str], starts_by: float
) -> None:
    """Hold room as it comes free."""
    with state.holds.lifted(nodes):
        standing = standing_of(state, pods)
    hold = Hold(dict(nodes), Reason.STARVATION, standing.priority, {}, standing, starts_by)
    state.holds.begin(hold)


def displace(state: EngineState, nodes: Mapping[str, str], priority: int) -> tuple[Pod, ...]:
    """End the holds of a lower priority on a nominee's nodes. Returns their pods."""
    holds, pending = state.holds, state.pods.pending
    rivals = {
        uid: pending.get(uid)
        for node in dict.fromkeys(nodes.values())
        for rival in holds.on(node)
        if rival.priority < priority and rival.uid not in nodes
        for uid in holds.of[rival.uid].nodes
    }
    for uid in rivals:
        holds.end(uid)
    return tuple(filter(None, rivals.values()))  # a stand-in has no status to tell


def giving_way(state: EngineState, pods: Sequence[Pod]) -> list[Hold]:
    """The holds that count neither against the unit's limits nor on their nodes, for it.

    Lift the unit's own first.
    """
    holds = state.holds
    others = [hold for hold in holds.passable if all(p.uid not in hold.nodes for p in pods[:1])]
    # Kept room is a claim on what will come free, and so not on room that others have made.
    own = (holds.of[pod.uid].is_made for pod in pods if pod.uid in holds.of)
    has_made_room = bool(others) and next(own, False)
    kept = [hold for hold in others if has_made_room and hold.reason is Reason.STARVATION]
    if not (others and (standing := standing_of(state, pods)).scopes):
        return kept
    if outranked := [uid for h in others if standing.outranks(h.owner) for uid in h.nodes]:
        with holds.lifted(outranked):
            standing = standing_of(state, pods)
    return [hold for hold in others if hold in kept or hold.gives_way_to(standing)]
