"""A queue's limit holds both with and without the room that others hold under a guarantee."""

import random

import pytest

from cluster.lab.sandbox.objects import node, pod
from cluster.lab.sandbox.queues import queue, team
from tests.workers.engine.scene import Scene, edit, on, record
from workers.plugins.fair_share.ledger import Ledger

PARENTS = {"x": "root", "y": "root", "a": "x", "b": "x", "c": "y", "d": "root"}
LEAVES = "abcd"


def change(scene, pods, dice):
    name, leaf, cpu = f"p{dice.randrange(12)}", dice.choice(LEAVES), dice.randint(1, 4)
    if dice.random() < 0.2:
        name = dice.choice(list(PARENTS))
        guarantee, most = dice.choice([None, {"cpu": cpu}]), dice.choice([None, None, {"cpu": 12}])
        scene.add(queue(name, guarantee=guarantee, capability=most, parent=PARENTS[name]))
        return
    if name in pods:
        scene.delete(pods[name])
    holder = edit(pod(name, cpu, namespace=leaf), status={"nominatedNodeName": "n"})
    pods[name] = dice.choice([holder, on("n", name, cpu, namespace=leaf)])
    scene.add(pods[name])


@pytest.mark.parametrize("seed", range(5))
def test_it_is_the_lesser_of_the_two_as_pods_and_queues_change(seed):
    dice, pods, lowered = random.Random(seed), {}, 0
    queues = [queue(name, parent=parent) for name, parent in PARENTS.items()]
    scene = Scene(node("n", 48), *queues, *map(team, LEAVES))
    state = scene.engine.state
    for _ in range(150):
        change(scene, pods, dice)
        state.settle()
        accounts = state.cluster.index(Ledger).tree.accounts
        guaranteed = [n for n in LEAVES if any(q.guarantee for q in accounts[n].path[:-1])]
        for leaf in LEAVES:
            account, others = accounts[leaf], set(guaranteed) - {leaf}
            with_them = account._headroom("cpu", {}, 0, firm=False).amount
            with state.holds.lifted(
                p.uid for p in map(record, pods.values()) if p.namespace in others
            ):
                without = account._headroom("cpu", {}, 0, firm=False).amount
            assert account.headroom("cpu").amount == min(with_them, without)
            lowered += without < with_them
    assert lowered
