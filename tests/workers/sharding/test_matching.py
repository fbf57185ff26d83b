"""Devices that workers match, with replies that are right, false, missing or too slow."""

import itertools
import random

import pytest

from cluster.lab.sandbox import devices
from cluster.lab.sandbox.objects import node
from tests.differential.device_world import NAMESPACE, DeviceWorld
from tests.support.devices import claim, device, device_class, offer, user, wanting
from tests.workers.engine.scene import Scene
from workers.engine import Failed, Placed
from workers.model import ServerVersion
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources import cel
from workers.sharding import ShardReplica, ShardSender, WireError, match_items, wire
from workers.sharding.dealing import deal
from workers.sharding.match_items import MatchItems
from workers.sharding.work import as_batch

NODES, EACH = 20, 4


class Workers:
    """`tamper` changes each reply's matches on its way."""

    def __init__(self, scene, count=2, tamper=None, clock=None):
        self.scene, self.tamper = scene, tamper
        self.items = MatchItems(scene.engine)
        hands = deal({f"w{i}": frozenset() for i in range(count)}).values()
        self.links = [[ShardSender(scene.engine), ShardReplica(clock), hand] for hand in hands]
        self.requests, self.matched = [], 0

    def plan(self, *pods):
        batch = self.scene.plan(*pods)
        _, new = self.items.raised_by(batch, len(self.links))
        for item, (sender, replica, hand) in itertools.product(new, self.links):
            request = sender.request(as_batch([item]), hand, matching=item.matching)
            self.requests.append(wire.decode(request, wire.Request).matching)
            reply = wire.decode(replica.handle(request).reply, wire.Reply)
            if self.tamper:
                reply.matches = [self.tamper(each) for each in reply.matches]
            self.matched += sender.accept(wire.encode(reply)).matched_devices
        return batch

    def ask(self, name, *selectors):
        self.scene.add(claim(name, wanting(*selectors)))
        self.batch = self.plan(user(name))
        [decision] = self.scene.engine.place(self.batch)
        return decision

    def sets_sent(self):
        sent = sum(len(request.new) for request in self.requests)
        self.requests.clear()
        return sent


def cards(number):
    return offer(f"n{number}", *(device(f"d{i}", id=number * EACH + i) for i in range(EACH)))


def cluster():
    return Scene(device_class(), *(node(f"n{n}") for n in range(NODES)), *map(cards, range(NODES)))


@pytest.fixture
def evaluated(monkeypatch):
    """The devices that any selector is run on."""
    seen, evaluate = [], cel.evaluate
    monkeypatch.setattr(cel, "evaluate", lambda s, d: seen.append(d) or evaluate(s, d))
    return seen


def test_the_leader_matches_only_the_winners_devices(evaluated):
    workers = Workers(cluster())
    workers.scene.add(claim("c", wanting("$.id == 29")))
    batch = workers.plan(user("c"))
    assert workers.matched == NODES * EACH
    evaluated.clear()
    [placed] = workers.scene.engine.place(batch)
    assert placed.node == "n7"
    assert {each.attributes[0].value for each in evaluated} == {28, 29, 30, 31}


def test_a_slice_is_sent_once_and_a_selector_asked_once_until_the_slice_changes():
    workers = Workers(cluster())
    workers.plan(user("no-claim-yet"))
    assert not workers.requests
    workers.ask("first", "$.id > 1")
    assert workers.sets_sent() == NODES
    workers.ask("same", "$.id > 1")
    assert not workers.requests
    workers.scene.add(offer("n3", device("new", id=1000)))
    assert workers.ask("other", "$.id == 1000").node == "n3"
    assert sum(len(request.dropped) for request in workers.requests) == 1
    assert workers.sets_sent() == 1


@pytest.mark.parametrize(
    "tamper", [lambda real: bytes(len(real)), lambda real: b"\1" * len(real)], ids=["all", "none"]
)
def test_false_matches_change_no_decision_and_are_reported(tamper):
    workers = Workers(cluster(), tamper=tamper)
    assert workers.ask("c", "$.id == 29").node == "n7"
    assert workers.batch.rejected_winners == 1
    assert "20 cannot allocate all claims" in workers.ask("late", "$.id == 29").message


def test_a_false_match_gives_a_pod_no_device_that_it_did_not_ask_for():
    workers = Workers(cluster(), tamper=lambda real: real[::-1])
    assert workers.ask("c", "$.id == 29").node == "n7"
    assert holders(workers.scene) == {("n7", "d1"): "default/c"}


@pytest.mark.parametrize("tamper", [lambda real: real + b"\0", lambda real: b"\3" * len(real)])
def test_matches_that_do_not_fit_their_devices_are_malformed(tamper):
    with pytest.raises(WireError, match="does not fit"):
        Workers(cluster(), tamper=tamper).ask("c", "$.id == 29")


def test_a_faulty_selector_is_left_to_the_leader_and_not_asked_again():
    workers = Workers(cluster())
    failed = workers.ask("c", "$.absent == 1")
    assert isinstance(failed, Failed) and "no such key: absent" in failed.message
    assert workers.matched == 0
    workers.requests.clear()
    workers.ask("again", "$.absent == 1")
    assert not workers.requests


def test_a_worker_gives_up_on_a_slow_selector_once(monkeypatch, evaluated):
    monkeypatch.setattr(match_items, "_DEVICES_PER_TASK", 2 * EACH)
    ticks = itertools.count(step=0.1)
    workers = Workers(cluster(), count=1, clock=lambda: next(ticks))
    workers.scene.add(claim("c", wanting("$.id == 29")))
    batch = workers.plan(user("c"))
    assert len(workers.requests) == NODES // 2 and len(evaluated) < 2 * EACH
    [placed] = workers.scene.engine.place(batch)
    assert placed.node == "n7"


def test_a_worker_that_has_lost_its_slices_gets_them_again():
    workers = Workers(cluster(), count=1)
    workers.ask("first", "$.id == 1")
    workers.links[0][1] = ShardReplica()
    workers.matched = 0
    assert (workers.ask("second", "$.id == 29").node, workers.matched) == ("n7", 0)
    assert (workers.ask("third", "$.id == 33").node, workers.matched) == ("n8", NODES * EACH)


def holders(scene):
    index = scene.engine.state.cluster.index(Devices)
    return {id[1:]: holder.claim for id, by in index.holders.items() for holder in by.values()}


def outcome(decision):
    return decision.node if isinstance(decision, Placed) else decision.message


@pytest.mark.parametrize("seed", range(12))
def test_decisions_are_the_same_with_workers_that_lose_replies(seed, monkeypatch):
    monkeypatch.setattr(match_items, "_DEVICES_WORTH_ASKING", 1)
    monkeypatch.setattr(match_items, "_DEVICES_PER_TASK", 16)
    world, dice = DeviceWorld(seed, gated=True), random.Random(seed)
    alone, helped = (Scene(*world.cluster, tie_break="round-robin") for _ in range(2))
    workers = Workers(helped, 1 + seed % 3, lambda real: None if dice.random() < 0.2 else real)
    for scene in (alone, helped):
        scene.engine.apply(ServerVersion.of(34 + seed % 2))
    for first in range(0, 30, 5):
        cases = [world.case(number) for number in range(first, first + 5)]
        pods = []
        for case in cases:
            names = [*case.shared, *(each["metadata"]["name"] for each in case.claims)]
            pods.append(devices.pod(case.name, *names, namespace=NAMESPACE, **case.fields))
            alone.add(*case.claims)
            helped.add(*case.claims)
        batch = workers.plan(*pods)
        decisions = helped.engine.place(batch)
        assert list(map(outcome, decisions)) == list(map(outcome, alone.place(*pods)))
        assert (holders(helped), batch.rejected_winners) == (holders(alone), 0)
    assert workers.matched
