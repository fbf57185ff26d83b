"""Hands the room that is kept for units which have waited long from one leader to the next."""

from contextlib import suppress

from msgspec.structs import replace

from workers.engine import holding
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.state.holds import Reason
from workers.state.kept_room import KeptRoom


def kept_room(state: EngineState) -> list[KeptRoom]:
    found = []
    for hold in state.holds.passable:
        pod = state.pods.pending.get(next(iter(hold.nodes)))
        if pod and hold.reason is Reason.STARVATION:
            steps = state.pipelines[pod.scheduler_name].keepers
            said = (step.ask(step.extension.keeps_until, pod, state.cluster) for step in steps)
            until = max((each for each in said if isinstance(each, int | float)), default=0)
            found.append(
                KeptRoom(hold.nodes, hold.starts_by, until, dict(state.cluster.backfilled))
            )
    return found


def resume(state: EngineState, room: KeptRoom) -> None:
    """A hold ends whole, so nothing is kept unless all of its pods still wait for it."""
    cluster = state.cluster
    if not all(state.awaits_a_node(uid) and uid not in state.holds.of for uid in room.nodes):
        return
    waiting = (state.pods.pending[uid] for uid in room.nodes)
    pods = [replace(pod, priority=cluster.priority_of(pod)) for pod in waiting]
    if not (steps := state.pipelines[pods[0].scheduler_name].keepers):
        return
    with suppress(PluginError), state.limit:  # it is logged, and the unit gets in line again
        for step in steps:
            step.call(step.extension.resume, pods, room, cluster)
        holding.keep(state, pods, room.nodes, room.starts_by)
        placed = cluster.pods.by_uid
        cluster.backfilled.update({u: end for u, end in room.backfilled.items() if u in placed})
