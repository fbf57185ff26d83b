"""A ShardSender and a ShardReplica, with messages that are late, lost, damaged or false."""

import random
import zlib
from collections import Counter

import numpy as np
import pytest

from cluster.lab.sandbox.objects import fleet, node, node_affinity, pod, taint
from tests.workers.engine.scene import Scene, edit, on
from workers.engine import ALL_SHARDS
from workers.sharding import ShardReplica, ShardSender, WireError, WorkItem, wire
from workers.sharding import sender as sender


class Link:
    def __init__(self, *objects):
        self.scene = Scene(*objects)
        self.sender, self.replica = ShardSender(self.scene.engine), ShardReplica()

    def ask(self, batch=None, shards=ALL_SHARDS):
        request = self.sender.request(WorkItem.all_of(batch) if batch else [], shards)
        return self.sender.accept(self.replica.handle(request).reply)

    def place(self, *pods):
        batch = self.scene.plan(*pods)
        decisions = list(self.scene.engine.place(batch, [self.ask(batch)]))
        assert not batch.rejected_winners
        return decisions


def test_a_large_cluster_syncs_in_bounded_steps_and_then_only_changes_travel(monkeypatch):
    monkeypatch.setattr(sender, "NODES_PER_REQUEST", 50)
    nodes = fleet(200)
    link, sizes = Link(*nodes), []
    while link.sender.synced != ALL_SHARDS:
        request = link.sender.request([], ALL_SHARDS)
        sizes.append(len(wire.decode(request, wire.Request).nodes))
        link.sender.accept(link.replica.handle(request).reply)
    assert (sum(sizes), max(sizes) <= 50) == (200, True)
    link.scene.add(on("node-0007", "e"), edit(nodes[0], metadata={"resourceVersion": "2"}))
    request = wire.decode(link.sender.request([], ALL_SHARDS), wire.Request)
    assert (request.nodes, [usage.node for usage in request.usage]) == ([], ["node-0007"])


def test_the_workers_results_are_what_the_leader_uses():
    link = Link(node("a", 64), node("b"))
    link.ask()
    link.replica.handle(link.sender.request([], ALL_SHARDS))
    table = link.replica._table
    table.infos[table.row_of["a"]].pods = 110
    [placed] = link.place(pod("p"))
    assert (placed.node, placed.feasible) == ("b", 1)


@pytest.mark.parametrize(("claimed", "rejected"), [(0, 1), (1, 0)], ids=["all pass", "none pass"])
def test_a_false_reply_changes_no_decision(claimed, rejected):
    link = Link(node("tainted", 64, taints=[taint("t")]), node("right"))
    batch = link.scene.plan(pod("p"))
    reply = wire.decode(
        link.replica.handle(link.sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply,
        wire.Reply,
    )
    for i, query in enumerate(batch.classes[0].local):
        if query.step.is_filter:
            reply.results[i] = claimed
    [placed] = link.scene.engine.place(batch, [link.sender.accept(wire.encode(reply))])
    assert (placed.node, len(batch.rejected_winners)) == ("right", rejected)


def test_a_false_reply_that_was_kept_refuses_no_later_pod():
    link = Link(node("a"))
    batch = link.scene.plan(pod("never-placed"))
    request = link.sender.request(WorkItem.all_of(batch), ALL_SHARDS)
    reply = wire.decode(link.replica.handle(request).reply, wire.Reply)
    reply.results = [1] * len(reply.results)
    evaluator = link.scene.engine.state.evaluator
    evaluator.learn(link.sender.accept(wire.encode(reply)))
    assert all(map(evaluator.has_answer, batch.classes[0].local))
    assert link.scene.nodes(pod("p"), pod("q")) == ["a", "a"]


def test_a_reply_serves_a_later_batch_after_nodes_have_come_and_gone():
    link = Link(node("a", 64), node("b", 8), node("c", 4))
    link.scene.engine.state.evaluator.learn(link.ask(link.scene.plan(pod("never-placed"))))
    link.scene.delete(node("a"))
    link.scene.add(node("d", 64, taints=[taint("t")]), on("b", "e", 8))
    placed = link.scene.one(pod("p"))
    assert (placed.node, placed.feasible) == ("c", 1)


def test_removed_nodes_lost_replies_and_late_requests():
    link = Link(node("a", 64), node("b", 8), node("c"))
    link.ask()
    late = link.sender.request([], ALL_SHARDS)
    link.scene.delete(node("a"))
    link.scene.add(node("d", 1))
    link.replica.handle(link.sender.request([], ALL_SHARDS))
    link.scene.add(on("b", "e", 8))
    assert link.place(pod("p"))[0].node == "c"
    with pytest.raises(WireError, match="another request"):
        link.sender.accept(link.replica.handle(late).reply)
    assert link.ask(link.scene.plan(pod("q"))).shards == ALL_SHARDS


def test_a_worker_that_served_another_leader_is_synced_again():
    link, other = Link(node("a")), Link(node("z"))
    link.ask()
    link.replica.handle(other.sender.request([], ALL_SHARDS))
    assert link.ask(link.scene.plan(pod("p"))).shards == link.sender.synced == frozenset()
    assert link.ask(link.scene.plan(pod("p"))).shards == ALL_SHARDS


def test_time_is_reported_by_plugin():
    link, ticks = Link(node("a")), iter(range(1000))
    request = link.sender.request(
        WorkItem.all_of(link.scene.plan(pod("p"), pod("q", 2))), ALL_SHARDS
    )
    handled = ShardReplica(lambda: next(ticks)).handle(request)
    assert (handled.nodes, handled.classes) == (1, 2)
    assert handled.seconds_by_plugin(filters=True) == {
        "NodeUnschedulable": 1,
        "TaintToleration": 1,
        "NodeResourcesFit": 2,
    }


@pytest.mark.parametrize(
    ("values", "width"),
    [([0, 255], 1), ([-1, 0], 2), ([0, 2**15], 4), ([-(2**31), 0], 4), ([0, 2**62], 8)],
)
def test_values_travel_in_the_narrowest_type(values, width):
    data = wire.pack_values(np.array(values))
    assert (len(data), wire.unpack_values(data, 2).tolist()) == (2 * width, values)


def test_a_value_that_most_nodes_have_travels_once():
    values = np.full(50_000, 98)
    values[[0, 777, 49_999]] = 1, 2, 3
    packed = wire.pack_values(values)
    common, positions, others = wire.unpack_values(packed, len(values))
    assert (common, positions.tolist(), others.tolist()) == (98, [0, 777, 49_999], [1, 2, 3])
    with pytest.raises(WireError, match="none of the 100 nodes"):
        wire.unpack_values(packed, 100)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a Berth"),
        ("text", "not a Berth"),
        (b"BRT\x01" + bytes(9), "format 1"),
        (b"BRT\x02" + bytes(9), "checksum"),
    ],
)
def test_foreign_messages_are_refused(data, message):
    with pytest.raises(WireError, match=message):
        ShardReplica().handle(data)


def mutated(message, dice):
    """Damage that the checksum does not catch."""
    body = bytearray(message[8:])
    at = dice.randrange(len(body))
    body[at : at + dice.choice([0, 1, 1, 1, 2])] = dice.randbytes(dice.choice([0, 1, 1, 1]))
    return message[:4] + zlib.crc32(body).to_bytes(4) + body


def fuzzed_scene():
    nodes = node("a", taints=[taint("t")]), node("b", zone="z"), node("c", 8, zone="z")
    link = Link(*nodes, on("c", "e", host_port=80))
    affinity = node_affinity("topology.kubernetes.io/zone", "z")
    return link, link.scene.plan(pod("p", host_port=80, affinity=affinity))


def test_a_damaged_request_gives_a_reply_or_a_wire_error():
    link, batch = fuzzed_scene()
    request, dice, outcomes = (
        link.sender.request(WorkItem.all_of(batch), ALL_SHARDS),
        random.Random(1),
        Counter(),
    )
    for _ in range(3000):
        try:
            outcomes[
                type(wire.decode(ShardReplica().handle(mutated(request, dice)).reply, wire.Reply))
            ] += 1
        except WireError:
            outcomes[WireError] += 1
    assert outcomes.keys() == {wire.Reply, WireError}


def test_a_damaged_reply_never_puts_a_pod_on_the_wrong_node():
    link, batch = fuzzed_scene()
    dice, outcomes = random.Random(2), set()
    for _ in range(1000):
        reply = link.replica.handle(link.sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply
        try:
            [placed] = link.scene.engine.place(batch, [link.sender.accept(mutated(reply, dice))])
        except WireError:
            outcomes.add("refused")
        else:
            outcomes.add(placed.node)
            link.scene.engine.release(placed.pod.uid)
    assert outcomes == {"b", "refused"}
