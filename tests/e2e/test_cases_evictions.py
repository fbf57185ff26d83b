"""Plans to make room, when their leader dies or their writes fail half-way."""

from cluster.lab.sandbox.gangs import ELASTIC_QUOTA, elastic_quota, member, pod_group
from cluster.lab.sandbox.objects import namespace, node, pod
from cluster.lab.sandbox.webhook import Webhook
from tests.e2e.pair import installation, pair, routes
from tests.e2e.scene import held, priority_classes
from tests.reference.objects import dig

__all__ = ["installation", "pair", "routes"]


def terminating(scene):
    pods = scene.api.list("Pod", "default")
    return {each["metadata"]["name"] for each in pods if "deletionTimestamp" in each["metadata"]}


def plans(scene):
    return scene.sandbox.commit_log()["plans"]


def running_gang(scene, size):
    """One member on each full node."""
    scene.given(*priority_classes(), *(node(f"n{i}", 4) for i in range(size)))
    scene.api.create(pod_group("low", size))
    names = {f"low{i}" for i in range(size)}
    scene.submit(*(held(member(name, "low", 4)) for name in names))
    for name in names:
        scene.bound(name)
    return names


def fail_over(scene, pair):
    pair.leader.kill()
    assert scene.sandbox.wait_leader(other_than=pair.leader) is pair.standby


def test_a_successor_finishes_a_reclaim_and_evicts_no_others(scene, pair):
    scene.given(*priority_classes(), namespace("owner"), *(node(f"n{i}", 4) for i in range(3)))
    scene.api.create(elastic_quota("owner", {"cpu": 19}, {"cpu": 20}))
    scene.api.create(elastic_quota("default", {"cpu": 1}, {"cpu": 20}))
    for team in ("owner", "default"):
        scene.until(lambda t=team: dig(scene.api.get(ELASTIC_QUOTA, t, t), "status.used"), team)
    borrowers = [f"b{i}" for i in range(12)]
    scene.submit(*(held(pod(name, 1, priorityClassName="high")) for name in borrowers))
    nodes = {name: scene.bound(name) for name in borrowers}
    pair.route.hold_deletes(after=3)
    scene.submit(pod("mine", 4, namespace="owner"))
    scene.until(lambda: len(terminating(scene)) == 3, "three of four evictions")
    begun = terminating(scene)
    chosen = {name for name in borrowers if nodes[name] == nodes[min(begun)]}

    fail_over(scene, pair)
    scene.until(lambda: terminating(scene) >= chosen, "the last eviction")
    scene.settle()
    assert terminating(scene) == chosen
    assert pair.standby_route.deleted == list(chosen - begun)
    for name in chosen:
        scene.let_go(name)
    assert scene.bound("mine", "owner") == nodes[min(begun)]
    scene.until(lambda: not plans(scene), "the record to go")
    assert not terminating(scene)


def test_a_successor_evicts_the_rest_of_a_gang_though_the_preemptor_has_gone(scene, pair):
    gang = running_gang(scene, 6)
    pair.route.hold_deletes(after=2)
    scene.submit(pod("urgent", 4, priorityClassName="high"))
    scene.until(lambda: len(terminating(scene)) == 2, "two of six evictions")
    for name in gang:
        assert f"default/{name} on {scene.bound(name)}" in pair.leader.log()
    pair.leader.freeze()
    scene.api.delete("Pod", "urgent")
    fail_over(scene, pair)
    scene.until(lambda: terminating(scene) == gang, "the whole gang to be evicted")
    scene.until(lambda: not plans(scene), "the record to go")


def test_a_gang_is_evicted_whole_though_a_deletion_is_refused_at_first(scene):
    gang = running_gang(scene, 3)
    refusing = {"operations": ["DELETE"], "names": ["low1"], "refusal": "not now"}
    with Webhook(scene.sandbox, ["pods"], **refusing):
        scene.submit(pod("urgent", 4, priorityClassName="high"))
        scene.pending("urgent", "not now", reason="SchedulerError")
        scene.api.delete("Pod", "urgent")
    scene.until(lambda: terminating(scene) == gang, "the whole gang to be evicted")


def test_one_ordinary_victim_costs_no_write_of_the_lease(scene):
    scene.given(*priority_classes(), node("n", 4), held(pod("low", 4, nodeName="n")))
    scene.until(lambda: not plans(scene), "earlier records to go")
    scene.submit(pod("urgent", 4, priorityClassName="high"))
    scene.wait_evicted("low")
    assert not plans(scene)


def test_a_victim_that_is_already_terminating_is_left_alone(scene, pair):
    scene.given(*priority_classes(), node("n", 4))
    scene.submit(*(held(pod(name, 2, nodeName="n")) for name in ("leaving", "staying")))
    scene.api.delete("Pod", "leaving")
    pair.route.deleted.clear()
    scene.submit(pod("urgent", 4, priorityClassName="high"))
    scene.wait_evicted("staying")
    scene.settle()
    assert pair.route.deleted == ["staying"]
