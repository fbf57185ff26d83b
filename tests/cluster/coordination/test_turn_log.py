from uuid import UUID

import msgspec

from cluster.coordination.commit_log import Log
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
