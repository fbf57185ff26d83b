"""Which queue a pod is in, who may use a queue, and what a faulty one stops."""

import pytest

from tests.world.objects import (
    CARDS,
    GPU,
    QUEUE_NAME,
    cards,
    gang,
    job,
    node,
    nodes,
    queue,
    quota,
    team,
    teams,
    thing,
)
from tests.world.world import World

ANNOTATED = {"notes": {QUEUE_NAME: "of-pod"}}


def queue_of(world, pod):
    engine = world.leader.engine
    return engine.queue_of(engine.get("Pod", f"ns/{pod}"))


@pytest.mark.parametrize(
    ("fields", "things", "expected"),
    [
        ({"queue": "of-group", **ANNOTATED}, [team("ns", "of-ns"), quota("ns", 4)], "ns"),
        ({"queue": "of-group", **ANNOTATED}, [team("ns", "of-ns")], "of-group"),
        ({"queue": "default", **ANNOTATED}, [team("ns", "of-ns"), queue("default")], "of-pod"),
        ({"queue": "default"}, [team("ns", "of-ns"), queue("default")], "of-ns"),
        ({"queue": "default"}, [queue("default")], "default"),
        ({"queue": "default"}, [], ""),
        ({}, [queue("default")], ""),
    ],
)
def test_the_first_that_names_a_queue_counts(fields, things, expected):
    queues = [queue(name, 4) for name in ("of-group", "of-pod", "of-ns")]
    world = World(node("n0"), *queues, *things, gang("ns/j", 1, volcano=True, **fields)).run()
    assert (queue_of(world, "j-0"), world.running("j")) == (expected, ["n0"])


def test_without_any_queue_a_name_changes_nothing():
    assert World(node("n0"), job("j", queue="missing")).run().running("j") == ["n0"]


@pytest.mark.parametrize(
    ("queues", "message"),
    [
        ([], "there is no Queue a"),
        ([queue("a", state="Closed")], "Queue a is Closed"),
        ([queue("a", parent="x"), queue("x", state="Closing")], "Queue x is Closing"),
        ([queue("a"), queue("x", parent="a")], "Queue a has child queues"),
        ([queue("a", users="one,other")], "Queue a does not list the namespace ns"),
        ([queue("a", parent="x", users="ns"), queue("x", users="other")], "Queue x does not list"),
    ],
)
def test_a_pod_that_cannot_use_its_queue_is_told_why_and_starts_once_it_can(queues, message):
    world = World(node("n0"), queue("idle", 0), *queues, job("ns/j", queue="a")).run()
    reason, said = world.refusals["j-0"]
    assert (world.running("j"), reason, message in said) == ([], "QuotaExceeded", True)
    assert world.add(queue("a", users="one,ns"), queue("x")).run().running("j") == ["n0"]


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"weight": -1}, "spec.weight"),
        ({"weight": "heavy"}, "spec.weight"),
        ({"priority": 1.5}, "spec.priority"),
        ({"reclaimable": "no"}, "spec.reclaimable"),
        ({"deserved": {GPU: "lots"}}, f"spec.deserved.{GPU}"),
        ({"deserved": {GPU: "-1"}}, f"spec.deserved.{GPU}"),
        ({"capability": {"gpu": "4"}}, "spec.capability.gpu"),
        ({"capability": ["4"]}, "spec.capability"),
        ({"capability": {GPU: 1}, "guarantee": {"resource": {GPU: 2}}}, "spec.guarantee.resource"),
        ({"affinity": {"nodeGroupAffinity": {"required": ["x"]}}}, "spec.affinity"),
        ({"parent": "missing"}, "spec.parent: there is no Queue missing"),
        ({"parent": "x"}, "spec.parent: it is its own ancestor"),
        ({"parent": "a"}, "spec.parent: it is its own ancestor"),
    ],
)
def test_a_faulty_queue_stops_only_its_subtree_and_names_the_field(spec, field):
    leaves = teams(queue("a", 4, parent="x"), queue("b", 4))
    world = World(*nodes(2), queue("x"), *leaves, job("a/old")).run()
    world.add(thing("Queue", "x", spec=spec), job("a/new"), job("b/b", 8)).run(700)
    reason, said = world.refusals["new-0"]
    assert (reason, field in said) == ("QuotaExceeded", True)
    assert [len(world.running(name)) for name in ("old", "new", "b")] == [1, 0, 7]
    world.cancel("b")
    assert world.add(queue("x")).run().running("new")


@pytest.mark.parametrize(("depth", "starts"), [(16, True), (17, False)])
def test_a_tree_may_be_sixteen_levels_deep(depth, starts):
    chain = [queue(f"q{i + 1}", 0, parent=f"q{i}" if i else "root") for i in range(depth)]
    world = World(node("n0"), *chain, job("j", queue=f"q{depth}")).run()
    assert bool(world.running("j")) == starts
    assert starts or "more than 16 levels" in world.refusals["j-0"][1]


@pytest.mark.parametrize(
    ("edited", "counts_in"),
    [("open", "open"), ("private", "own"), ("missing", "own"), (None, "own")],
)
def test_a_bound_pod_cannot_edit_its_way_out_of_the_tree(edited, counts_in):
    queues = [queue("own", 0), queue("open"), queue("private", users="other")]
    world = World(node("n0"), *queues, team("ns", "own"), job("ns/j", queue="own")).run()
    world.annotate("j-0", {QUEUE_NAME: edited})
    assert queue_of(world.run(), "j-0") == counts_in


def test_the_pods_of_a_deleted_queue_count_in_their_namespaces():
    world = World(node("n0"), queue("own", 0), queue("a"), team("ns", "own"))
    world.add(job("ns/j", queue="a")).run().remove_queue("a")
    assert queue_of(world.run(), "j-0") == "own"


def test_running_pods_come_to_count_in_a_queue_that_is_created_later():
    pods = [job("a/own", gpu=1), job("b/stray", gpu=2, notes={QUEUE_NAME: "none"})]
    world = World(node("n0"), team("a", "a"), team("b", "b"), *pods).run(1)
    for name, used in (("other", 0), ("a", 1), ("b", 2)):
        said = world.add(queue(name, 4)).run(1).leader.engine.census.statements()
        assert next(each for each in said if each.name == name).resources[GPU].used == used


def test_a_namespace_that_is_annotated_later_brings_its_pods_into_the_queue():
    world = World(node("n0"), *teams(queue("b", 4)), queue("a", 0), job("ns/j", gpu=4)).run()
    world.add(job("b/b", gpu=4)).run(700).add(team("ns", "a")).run()
    assert (world.evicted, world.running("b")) == (["j-0"], ["n0"])


def test_a_claims_devices_count_against_a_capability():
    world = World(node("n0"), cards("n0", 8), *teams(queue("a", 0, capability={CARDS: "3"})))
    world.judge.at_rest = lambda leader: None  # it counts no devices, and would start both
    world.add(job("a/a", 2, cards=2)).run()
    assert (world.running("a"), world.refusals["a-1"][0]) == (["n0"], "QuotaExceeded")


def test_a_queues_status_has_its_state_its_use_and_its_groups():
    world = World(node("n0"), thing("Queue", "x", spec={}), *teams(queue("a", 4, parent="x")))
    named = {"volcano": True, "queue": "a"}
    world.add(gang("runs", 3, **named), gang("waits", 2, gpu=4, **named)).run()
    written = {w.target.name: w.patch["status"] for w in world.leader.engine.status_writes()}
    assert (written["x"]["state"], written["x"]["allocated"][GPU]) == ("Open", "3")
    assert (written["a"]["running"], written["a"]["pending"]) == (1, 1)
