"""The explanation names the real cause, and the least that would help."""

import pytest

from cluster.explain import report
from cluster.explain.obstacles import obstacles
from cluster.explain.sharing import tables
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.queues import queue, team
from tests.support import devices
from tests.workers.engine.scene import (
    claim,
    edit,
    mounting,
    on,
    record,
    storage_class,
    terminating,
    volume,
)
from tests.workers.plugins.gangs import LABEL, Gangs, group, members, nodes, quota, running

GPU = "nvidia.com/gpu"
LOCAL = storage_class(provisioner="kubernetes.io/no-provisioner")


def explain(scene, pod):
    scene.engine.state.settle()
    return scene.engine.explain(record(pod))


def unit(size, **fields):
    """A lone pod, or a gang's members. The group is `group("g", size)`."""
    return members("g", size, **fields) if size > 1 else [o.pod("p", **{"cpu": 4} | fields)]


def assert_it_only_waits(found, where):
    said = {section.title: section.lines for section in obstacles(found)}
    assert said == {"Room is being made": [f"It is waiting for pods to leave {where}."]}
    assert not (found.details or found.smallest_change or found.nearest or found.fragmentation)
    assert report.advice(found, None) == f"it is waiting for pods to leave {where}"


@pytest.mark.parametrize(("size", "where"), [(1, "n0"), (2, "n0, n1")])
def test_the_leader_says_that_a_unit_waits_for_its_victims(size, where):
    pods = unit(size, priority=1)
    scene = Gangs(*nodes(size), *(on(f"n{i}", f"v{i}", 4) for i in range(size)), group("g", size))
    assert len(scene.victims(*pods)) == size
    assert_it_only_waits(explain(scene, pods[0]), where)


@pytest.mark.parametrize(("size", "where"), [(1, "n0"), (2, "n0, n1")])
def test_so_does_an_engine_that_did_not_see_the_reclaim(size, where):
    pods = [edit(p, status={"nominatedNodeName": f"n{i}"}) for i, p in enumerate(unit(size))]
    victims = [terminating(on(f"n{i}", f"v{i}", 4, namespace="other")) for i in range(size)]
    quotas = [quota("default", 4 * size), quota("other", "0")]
    scene = Gangs(*nodes(size), *quotas, *victims, group("g", size), *pods)
    scene.engine.set_time(1735689600)  # when the victims were deleted
    assert_it_only_waits(explain(scene, pods[0]), where)


def evicted(pod, reason):
    mark = {"type": "DisruptionTarget", "status": "True", "reason": reason}
    return edit(terminating(pod), status={"conditions": [mark]})


def nominees(size):
    return [edit(p, status={"nominatedNodeName": f"n{i}"}) for i, p in enumerate(unit(size))]


@pytest.mark.parametrize(("size", "where"), [(1, "n0"), (2, "n0, n1")])
@pytest.mark.parametrize(
    ("namespace", "mark"),
    [("other", "PreemptionByScheduler"), ("default", "EvictionByEvictionAPI")],
    ids=["reclaimed", "moved"],
)
def test_pods_that_it_could_not_evict_again_are_awaited_too(size, where, namespace, mark):
    leaving = [evicted(on(f"n{i}", f"v{i}", 4, namespace=namespace), mark) for i in range(size)]
    queues = [queue("ours", {"cpu": 4 * size}), queue("other"), team("other")]
    objects = [*nodes(size), *queues, team("default", "ours"), *leaving, group("g", size)]
    scene = Gangs(*objects, *(pods := nominees(size)))
    scene.engine.set_time(1735689600)
    assert_it_only_waits(explain(scene, pods[0]), where)
    scene.engine.set_time(1735689600 + 3600)  # they are stuck
    assert not explain(scene, pods[0]).only_waits


@pytest.mark.parametrize(
    ("mark", "priority", "waits"),
    [
        ("PreemptionByScheduler", 0, True),
        ("PreemptionByScheduler", 1, False),
        ("EvictionByEvictionAPI", 1, True),
        ("EvictionByEvictionAPI", 2, False),
        ("DeletionByTaintManager", 1, False),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_it_waits_for_the_same_pods_as_a_new_leader(size, mark, priority, waits):
    leaving = [evicted(on(f"n{i}", f"v{i}", 4, priority=priority), mark) for i in range(size)]
    others = [on(f"n{size + i}", f"other{i}", 4) for i in range(size)]
    pods = [edit(each, spec={"priority": 1}) for each in nominees(size)]
    scene = Gangs(*nodes(2 * size), *leaving, *others, group("g", size), *pods)
    scene.engine.set_time(1735689600)
    said = explain(scene, pods[0]).only_waits
    scene.engine.begin_term(1735689600)
    assert (said, len(scene.victims(*pods))) == (waits, 0 if waits else size)


def test_a_gangs_own_room_does_not_count_against_its_share():
    objects = [*nodes(2), queue("ours", {"cpu": 8}), team("default", "ours"), group("g", 2)]
    scene = Gangs(*objects, *(pods := nominees(2)))
    assert explain(scene, pods[0]).details[-1].startswith("It is within that share")


@pytest.mark.parametrize(
    ("size", "movable", "change"),
    [
        (1, "", 'let Berth move default/r0, which has not opted in with berth/movable: "true"'),
        (2, "", "let Berth move default/r0 and 1 more, each of which has not opted in"),
        (2, "true", "none is needed"),
    ],
)
def test_moves_are_a_smaller_change_than_nodes(size, movable, change):
    notes = {"annotations": {"berth/movable": movable} if movable else {}}
    small = [
        o.owned(on(f"n{i}", f"r{i}", 1, **notes), "ReplicaSet", "r", "apps/v1") for i in range(4)
    ]
    scene = Gangs(*nodes(4), *small, group("g", size), *(pods := unit(size)))
    scene.engine.set_time(2e9)
    assert explain(scene, pods[0]).smallest_change.startswith(change)


@pytest.mark.parametrize(
    ("size", "gpus", "guaranteed", "count"), [(1, 8, 8, 1), (1, 1, 24, 3), (2, 8, 32, 5)]
)
def test_nodes_help_with_a_limit_that_comes_from_the_clusters_size(size, gpus, guaranteed, count):
    pods = unit(size, cpu=1, resources={GPU: gpus})

    def cluster(added):
        machines = (o.node(f"n{i}", 8, resources={GPU: 8}) for i in range(1 + added))
        queues = [queue("ours"), queue("idle", guarantee={GPU: guaranteed})]
        return Gangs(*machines, *queues, team("default", "ours"), group("g", size), *pods)

    scene = cluster(0)
    found = explain(scene, pods[0])
    assert found.smallest_change.startswith(f"add {count} nodes" if count > 1 else "add a node")
    assert f"8 {GPU} free" in found.smallest_change
    assert explain(scene, pods[0]) == found and not scene.bound(*pods)
    assert cluster(count).bound(*pods) and not cluster(count - 1).bound(*pods)


def test_no_node_helps_with_a_capability():
    objects = [*nodes(1), queue("ours", capability={"cpu": 2}), team("default", "ours")]
    found = explain(Gangs(*objects, *(pods := unit(1))), pods[0])
    assert found.smallest_change.startswith("no node can help")


def test_no_node_helps_a_gang_whose_device_class_is_missing():
    pods = [edit(devices.user(name), metadata={"labels": {LABEL: "g"}}) for name in "ab"]
    found = explain(Gangs(*nodes(1), group("g", 2), *map(devices.claim, "ab"), *pods), pods[0])
    assert found.smallest_change.startswith("no node can help")
    assert found.smallest_change.endswith("does not exist")


def with_local_volumes(*hosts):
    full = [on(f"n{i}", f"low{i}", 4) for i in range(3)]
    volumes = [volume(f"pv{i}", host=host) for i, host in enumerate(hosts)]
    pods = [
        edit(pod, spec={"volumes": mounting(f"c{i}")})
        for i, pod in enumerate(members("g", 2, cpu=1, priority=1))
    ]
    objects = [*nodes(3), *full, LOCAL, *volumes, claim("c0"), claim("c1"), group("g", 2)]
    return explain(Gangs(*objects, *pods), pods[0])


def test_a_gang_on_a_full_cluster_is_told_that_it_lacks_a_volume():
    found = with_local_volumes("n0")
    assert not found.preemption.helps
    assert found.smallest_change == (
        "more room would not be enough. For g1: 0/3 nodes are available: "
        "3 node(s) didn't find available persistent volumes to bind"
    )


def test_a_gang_is_told_to_free_the_nodes_of_its_volumes():
    assert with_local_volumes("n0", "n2").smallest_change == "free 1 cpu on n0 and free 1 cpu on n2"


def test_a_spare_member_is_not_told_that_its_gang_needs_it():
    *bound, spare = members("g", 3)
    scene = Gangs(*nodes(2), group("g", 2), *running(bound, ["n0", "n1"]))
    assert scene.decide(spare)[0].message == (
        "PodGroup default/g has its minimum, and this spare member does not fit. "
        "0/2 nodes are available: 2 Insufficient cpu."
    )
    said = str(list(obstacles(explain(scene, spare))))
    assert "cannot start" not in said and "whole group" not in said


def test_resources_that_a_queue_has_no_part_in_are_left_out():
    queues = [queue("ours", {"cpu": 4}), queue("other"), queue("idle", {GPU: 1}), team("other")]
    machine, borrower = o.node("n0", 4, resources={GPU: 1}), on("n0", "v", 4, namespace="other")
    scene = Gangs(machine, *queues, team("default", "ours"), borrower, *(pods := unit(1)))
    scene.engine.set_time(2e9)
    scene.engine.state.settle()
    scene.engine.gate(record(pods[0]))
    found = tables(scene.engine.census.statements())
    waiting = {t.resource: row.cells[-1] for t in found for row in t.rows if row.name == "ours"}
    assert waiting == {"cpu": "1", GPU: "0"}
    [grounds] = scene.decide(*pods)[0].grounds.values()
    assert (grounds.facts["victim.used"], grounds.facts["victim.share"]) == ("4 cpu", "0 cpu")
