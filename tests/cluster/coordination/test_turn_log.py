from uuid import UUID

import msgspec

from cluster.coordination.commit_log import CommitLog, Intent, Log
from cluster.coordination.turn_log import OpenTurn
from workers.state.kept_room import KeptRoom

NODES = {str(UUID(int=i)): f"node-{i}.{'long' * 50}" for i in range(2048)}
ROOM = KeptRoom(NODES, 3600.5, 3660.5, {str(UUID(int=9000 + i)): 1.8e9 + i for i in range(200)})


def test_the_largest_gangs_room_comes_back_whole_from_a_small_record():
    written = msgspec.json.encode(Log(turns=(OpenTurn.of(ROOM),)))
    [turn] = msgspec.json.decode(written, type=Log).turns
    assert turn.among(["other", *NODES], ["other", *NODES.values()]) == ROOM
    assert turn.size < 36_000


def test_room_is_not_resumed_without_one_of_its_pods_or_nodes():
    turn, uids, nodes = OpenTurn.of(ROOM), list(NODES), list(NODES.values())
    assert turn.among(uids[:-1], nodes) is None
    assert turn.among(uids, nodes[:-1]) is None


def test_a_turn_waits_for_room_in_the_lease():
    log, turns = CommitLog(None, None, None, "token", None), (OpenTurn.of(ROOM),)
    while log.has_room(1000):
        log.add(Intent("n" * 63, "p" * 253, str(UUID(int=len(log.open))), 10**9, "x" * 253))
    log.set_turns(turns)
    written = msgspec.json.encode(Log(intents=tuple(log.open.values()), turns=log.turns))
    assert len(written) < 256 * 1024
    for uid in list(log.open):
        log.abandon(uid)
    assert log.set_turns(turns)
    assert (log.turns, log.set_turns(turns)) == (turns, False)
