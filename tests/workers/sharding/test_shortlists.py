"""A pod that is placed from the workers' best nodes gets the decision that all nodes give."""

import random
from collections import Counter

import numpy as np
import pytest

from cluster.lab.sandbox.gangs import member, pod_group
from cluster.lab.sandbox.objects import fleet, node, pod, pod_anti_affinity, spread, taint
from tests.workers.engine.scene import Scene, edit, on, record
from workers.engine import SHARDS, Placed
from workers.engine.attempt import Attempts
from workers.framework.queries import Query
from workers.sharding import ShardReplica, ShardSender, WireError, answering, wire
from workers.sharding.work import WorkItems


class Helped(Scene):
    """With workers, which answer at once."""

    def __init__(self, *objects, workers=2, **config):
        super().__init__(*objects, **config)
        self.items = WorkItems(self.engine)
        self.workers = [
            (ShardSender(self.engine), ShardReplica(), frozenset(range(first, SHARDS, workers)))
            for first in range(workers)
        ]
        self.ask(self.plan(pod("warms-up-a"), pod("warms-up-b")))

    def ask(self, batch, tamper=lambda reply: None, silent=()):
        new = self.items.raised_by(batch)[1]
        for number, (sender, replica, shards) in enumerate(self.workers):
            while sender.synced != shards:
                sender.accept(replica.handle(sender.request([], shards)).reply)
            if number not in silent:
                answer = replica.handle(sender.request(new, shards)).reply
                tamper(reply := wire.decode(answer, wire.Reply))
                self.engine.state.evaluator.learn(sender.accept(wire.encode(reply)))
        return new


@pytest.fixture
def ways(monkeypatch):
    """Counts the attempts that a shortlist settled."""
    seen, in_short = Counter(), Attempts._from_shortlist

    def counting(self, *args):
        placed = in_short(self, *args)
        seen["short"] += placed is not None
        return placed

    monkeypatch.setattr(Attempts, "_from_shortlist", counting)
    return seen


def distinct(count, first=0, **spec):
    return [
        pod(f"p{i}", f"{150 + i}m", f"{100 + i}Mi", **spec) for i in range(first, count + first)
    ]


def some_node(dice, name):
    taints = [taint(key, "PreferNoSchedule") for key in "ab" if dice.random() < 0.2]
    taints += [taint("hard")] * (dice.random() < 0.1)
    size = dice.choice([1, 2, 2, 4, dice.randint(1, 16)])
    return node(
        name, size, f"{2 * size}Gi", pods=4, labels={"disk": dice.choice("xyz")}, taints=taints
    )


def some_pod(dice, number, *, same_requests):
    """Each is of a class of its own, by its requests or else by its tolerations."""
    spec = {"priority": dice.choice([0, 0, 0, 5])}
    if dice.random() < 0.3:
        term = {"matchExpressions": [{"key": "disk", "operator": "In", "values": ["x"]}]}
        preferred = [{"weight": dice.randint(1, 100), "preference": term}]
        spec["affinity"] = {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        }
    elif dice.random() < 0.05:
        spec["affinity"] = pod_anti_affinity({"app": "shy"})
    if dice.random() < 0.2:
        spec["tolerations"] = [{"key": dice.choice(["a", "hard"]), "operator": "Exists"}]
    if dice.random() < 0.1:
        spec |= {"host_port": 80, "nodeSelector": {"disk": "y"}}
    labels = {"app": "shy"} if dice.random() < 0.1 else {}
    if same_requests:
        spec.setdefault("tolerations", []).append({"key": f"own-{number}", "operator": "Exists"})
        return pod(f"p{number}", dice.choice(["200m", "900m"]), labels=labels, **spec)
    cpu = f"{dice.randint(50, 1500) if dice.random() < 0.95 else 15_000 + number}m"
    return pod(f"p{number}", cpu, f"{64 + number}Mi", labels=labels, **spec)


@pytest.mark.parametrize("seed", range(6))
def test_the_decisions_are_those_of_the_leader_alone(seed, ways, monkeypatch):
    """Nodes come, go and change between a question and its pod's turn, and lists run out."""
    dice = random.Random(seed)
    monkeypatch.setattr(answering, "_FROM_A_TIE", dice.choice([3, 4, 24]))
    nodes = {f"n{i}": some_node(dice, f"n{i}") for i in range(120)}
    alone, helped = Scene(*nodes.values()), Helped(*nodes.values(), workers=1 + seed % 3)
    number, kinds = 0, Counter()

    def change():
        name = f"n{dice.randrange(140)}"
        nominee = pod(f"nominee-{number}-{name}", "700m", priority=3)
        chosen = dice.choice(
            [
                some_node(dice, name),
                on(name, f"resident-{number}-{name}", "300m"),
                edit(nominee, status={"nominatedNodeName": name}),
                None,
            ]
        )
        for scene in alone, helped:
            scene.add(chosen) if chosen else scene.delete(node(name))

    for _ in range(8):
        pods = [
            some_pod(dice, number := number + 1, same_requests=seed % 2)
            for _ in range(dice.randint(1, 50))
        ]
        helped.ask(helped.plan(*pods), silent=[0] * (dice.random() < 0.2))
        for _ in range(dice.choice([0, 3, 30])):
            change()
        for expected, found in zip(alone.place(*pods), helped.place(*pods), strict=True):
            assert found == expected
            kinds[type(found)] += 1
    assert ways["short"] > kinds[Placed] / 3


def test_the_leader_judges_no_more_nodes_in_a_larger_cluster(monkeypatch, ways):
    judged, on_rows = Counter(), Query.on_rows

    def counting(self, table, rows):
        judged[table.count] += len(rows)
        return on_rows(self, table, rows)

    for count in 200, 2000:
        scene = Helped(*fleet(count))
        scene.ask(batch := scene.plan(*distinct(20)))
        with monkeypatch.context() as patch:
            patch.setattr(Query, "on_rows", counting)
            decisions = list(scene.engine.place(batch))
        assert {decision.feasible for decision in decisions} == {count}
    assert ways["short"] == 40
    assert judged[2000] <= 1.1 * judged[200] < 20 * 3 * 30


def shortlisted(scene, *pods):
    return [item.shortlist is not None for item in scene.ask(scene.plan(*pods))]


def test_only_a_lone_pod_of_a_new_class_with_no_cluster_wide_rule_gets_a_shortlist():
    web = {"app": "web"}
    scene = Helped(*fleet(3), pod_group("g", 1))
    assert shortlisted(scene, pod("new", "1")) == [True]
    assert shortlisted(scene, pod("new", "1")) == []
    assert shortlisted(scene, pod("again", "1")) == [False]
    assert shortlisted(scene, pod("twin-a", "2"), pod("twin-b", "2")) == [False]
    assert shortlisted(scene, member("member", "g", "3")) == [False]
    spreads = pod("spreads", "4", labels=web, topologySpreadConstraints=[spread(web)])
    assert shortlisted(scene, spreads) == [False]
    scene.add(on("node-0000", "repels", affinity=pod_anti_affinity(web)))
    assert shortlisted(scene, pod("repelled", "5", labels=web), pod("other", "6")) == [False, True]
    assert shortlisted(Helped(*fleet(3), tie_break="round-robin"), pod("new", "1")) == [False]


@pytest.mark.parametrize("plugin", ["NodeResourcesBalancedAllocation", "InterPodAffinity"])
def test_a_pod_that_an_outside_plugin_judges_gets_full_replies(plugin, monkeypatch):
    monkeypatch.setattr("workers.framework.calls.is_external", plugin.__eq__)
    assert shortlisted(Helped(*fleet(3)), pod("new", "1")) == [False]


def test_a_shortlist_is_not_used_once_the_pod_or_the_rules_have_changed(ways):
    web, tolerant = {"app": "web"}, [{"operator": "Exists"}]
    scene = Helped(node("large", 64, taints=[taint("t")]), node("medium", 16), node("small", 4))
    scene.ask(scene.plan(pod("edited", 2), pod("repelled", 3, labels=web)))
    scene.add(on("medium", "repels", None, affinity=pod_anti_affinity(web)))
    pods = pod("edited", 2, tolerations=tolerant), pod("repelled", 3, labels=web)
    assert (scene.nodes(*pods), ways["short"]) == (["large", "small"], 0)


@pytest.mark.parametrize(
    ("ladders", "rejected"), [([([0], True)], 1), ([], 0)], ids=["a full node", "no node"]
)
def test_a_false_list_neither_overcommits_nor_refuses(ladders, rejected):
    def lie(reply):
        reply.listings = [wire.Listing(ladders, len(ladders), b"")]

    scene = Helped(node("a-full", 1), node("b-free", 4), workers=1)
    scene.ask(batch := scene.plan(pod("p", 2)), tamper=lie)
    [placed] = scene.engine.place(batch)
    assert (placed.node, len(batch.rejected_winners)) == ("b-free", rejected)


@pytest.mark.parametrize(
    "listing",
    [wire.Listing([([2], True)], 1, b""), wire.Listing([], 3, b""), wire.Listing([], 1, b"ab")],
)
def test_a_list_that_is_not_of_the_workers_nodes_is_refused(listing):
    scene = Helped(*fleet(2), workers=1)
    with pytest.raises(WireError, match="not of the 2 nodes"):
        scene.ask(scene.plan(pod("p", 2)), lambda reply: setattr(reply, "listings", [listing]))


def test_shortlists_of_pods_that_never_get_their_turn_are_dropped():
    scene = Helped(*fleet(2))
    scene.ask(scene.plan(*(pods := distinct(9))))
    scene.ask(scene.plan(*pods[4:]))
    assert list(scene.engine.state.evaluator.shortlists) == [record(p).uid for p in pods[4:]]


def test_every_built_in_score_is_normalised_alike_however_many_nodes_have_a_raw_value():
    """The leader normalises over a few nodes of each ladder, not over all of them."""
    steps = Scene().engine.state.pipelines["berth"].weights
    rules = [step.rule for step in steps if step.normalizes]
    assert rules
    for rule in rules:
        few, all_ = rule.normalize(np.array([7, 40])), rule.normalize(np.array([7, 40, 7, 7, 40]))
        assert few.tolist() == all_.tolist()[:2]
