"""A first batch from the front of a backlog is the one that the whole backlog would give."""

import random

import pytest

from cluster.lab.sandbox.objects import pod
from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.front import front_of
from cluster.queue.history import Backoff, History
from cluster.queue.store import MemoryStore
from tests.cluster.queue.rig import START, Rig, names
from tests.workers.plugins.gangs import group, members, nodes, quota

COUNT = 4


def pending(rig):
    return list(rig.engine.state.pods.pending.values())


def first_batch(rig, pods, histories):
    queue = Driver(rig.engine, Backoff(), lambda: START)
    for each in pods:
        queue.file(each)
    batches = Batches(queue)
    batches.restore(histories)
    return [entry.unit.name for entry in batches.take_from(MemoryStore(), COUNT)]


@pytest.mark.parametrize("seed", range(40))
def test_the_front_gives_the_same_batch_as_the_whole_backlog(seed):
    dice = random.Random(seed)
    teams = [f"team-{number}" for number in range(seed % 4)]
    objects = [*nodes(2), *(quota(team, {"cpu": dice.randint(1, 8)}) for team in teams)]
    objects += [pod("runs", dice.randint(1, 4), namespace=team, nodeName="n0") for team in teams]
    for number in range(60):
        namespace = dice.choice([*teams, "default"] if seed % 8 < 5 else teams)
        objects.append(pod(f"p{number}", 1, namespace=namespace, priority=dice.randrange(9)))
    rig = Rig(*objects)
    tried = dice.sample(pending(rig), dice.choice([0, 20, 60]))
    histories = {
        each.uid: History(START, START, 1, errors=dice.randrange(2), backoff=dice.choice([0, 9]))
        for each in tried
    }
    front = front_of(rig.engine, pending(rig), histories, COUNT)
    assert first_batch(rig, front, histories) == first_batch(rig, pending(rig), histories)
    assert tried or len(front) <= COUNT * (len(teams) + 1)


def test_a_gang_counts_only_if_it_is_at_the_front():
    urgent = [pod(f"p{number}", priority=9) for number in range(COUNT)]
    rig = Rig(group("g", 2), *members("g", 2), *urgent)
    assert names(front_of(rig.engine, pending(rig), {}, COUNT)) == ["p0", "p1", "p2", "p3"]
    assert front_of(rig.engine, pending(rig), {}, COUNT + 1) is None
