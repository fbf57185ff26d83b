"""What the engine tells of accounts, the line, held room and scattered room."""

import pytest

from cluster.explain import scattered, sharing
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.gangs import elastic_quota
from cluster.lab.sandbox.queues import queue, team
from tests.workers.engine.scene import Scene, edit, record
from tests.workers.plugins.gangs import REQUIRED, group, members
from workers.engine import Figures, HeldRoom
from workers.engine.trial import Pause
from workers.engine.unit_attempt import UnitAttempt

GPU = "nvidia.com/gpu"
NOW = 2e9


def node(name, **fields):
    return o.node(name, 64, resources={GPU: 8}, **fields)


def pod(name, gpus, namespace="default", on=None, **fields):
    made = o.pod(name, 1, namespace=namespace, resources={GPU: gpus}, **fields)
    return o.owned(edit(made, spec={"nodeName": on}), "ReplicaSet", name, "apps/v1") if on else made


def gang(name, size, gpus=8, **fields):
    return [group(name, size), *members(name, size, 1, resources={GPU: gpus}, **fields)]


def engine_with(*objects):
    engine = Scene(*objects).engine
    engine.set_time(NOW)
    engine.state.settle()
    return engine


def figures(engine):
    return {each.name: each.resources[GPU] for each in engine.census.statements()}


def scatter(objects, waiting):
    return engine_with(*objects).explain(record(waiting)).fragmentation


def test_without_queues_there_are_no_statements():
    assert engine_with(node("n"), pod("p", 1)).census.statements() == []


def test_a_parent_includes_its_descendants_and_an_idle_guarantee_is_no_demand():
    engine = engine_with(
        *(node("n1"), node("n2"), team("vision"), team("speech")),
        *(queue("research"), queue("product", guarantee={GPU: 2}, capability={GPU: 4})),
        *(queue(name, {GPU: 4}, parent="research") for name in ("vision", "speech")),
        *(pod("v1", 8, "vision", on="n1"), pod("v2", 8, "vision"), pod("s1", 3, "speech")),
    )
    assert list(figures(engine).items()) == [
        ("root", Figures(used=8, demand=19, waiting_pods=2, guarantee=2, deserved=10, share=16)),
        ("product", Figures(guarantee=2, deserved=2, share=2, limit=4)),
        ("research", Figures(used=8, demand=19, waiting_pods=2, deserved=8, share=14)),
        ("speech", Figures(demand=3, waiting_pods=1, deserved=4, share=3)),
        ("vision", Figures(used=8, demand=16, waiting_pods=1, deserved=4, share=11)),
    ]
    [table] = sharing.tables(engine.census.statements())
    assert [row.depth for row in table.rows] == [0, 1, 1, 2, 2]


def test_a_quota_and_a_queue_of_one_name_stay_apart():
    engine = engine_with(
        *(node("n"), queue("a", {GPU: 1}), elastic_quota("a", {GPU: 2}, {GPU: 6}), team("b", "a")),
        *(pod("p", 3, "a"), pod("q", 1, "b")),
    )
    found = {(s.kind, s.name): s.resources[GPU] for s in engine.census.statements()}
    assert found["ElasticQuota", "a"] == Figures(
        demand=3, waiting_pods=1, deserved=2, share=2, limit=6
    )
    assert found["Queue", "a"].demand == 1
    places = {(unit.kind, unit.place_in_queue) for unit in engine.census.whole_line()}
    assert places == {("Queue", 1), ("ElasticQuota", 1)}


def test_a_pod_cannot_add_a_resource_to_the_statements():
    odd = o.pod("odd", namespace="a", resources={"example.com/made-up": 1})
    engine = engine_with(node("n"), queue("a"), team("a"), odd, pod("p", 1, "a"))
    assert {r for s in engine.census.statements() for r in s.resources} == {"cpu", "memory", GPU}


def test_a_faulty_queue_is_listed_with_its_problem():
    statements = engine_with(node("n"), queue("lost", parent="gone")).census.statements()
    assert "there is no Queue gone" in sharing.problems(statements)[0]


def test_a_queue_is_indented_only_under_ancestors_that_its_table_shows():
    limit = {"capability": {"deviceclass/gpu": 2}}
    engine = engine_with(
        *(node("n"), queue("all", {GPU: 8}), queue("search", parent="all", **limit)),
        *(queue("ads", parent="product"), queue("product", parent="ads")),
    )
    tables = sharing.tables(engine.census.statements())
    depths = {table.resource: {row.name: row.depth for row in table.rows} for table in tables}
    assert depths["deviceclass/gpu"] == {"search": 0}
    assert depths[GPU] == {"root": 0, "all": 1, "search": 2, "ads": 0, "product": 0}


def test_the_line_is_the_fair_order_and_a_gang_is_one_unit():
    """Shares are 6 and 2, and whoever has least of their share goes next."""
    pods = [
        pod(f"{name}{i}", 1, name, created=f"2025-01-01T00:0{minute}:0{i}Z")
        for minute, name in enumerate("ab")
        for i in range(9)
    ]
    queues = (queue("a", weight=3), queue("b"), team("a"), team("b"))
    line = engine_with(node("n"), *queues, *pods, *gang("g", 3)).census.whole_line()
    assert "".join(unit.queue for unit in line)[:8] == "abaaabaa"
    assert [unit.place_in_queue for unit in line if unit.queue == "b"] == list(range(1, 10))
    [unit] = (unit for unit in line if not unit.queue)
    assert (unit.name, len(unit.pods), unit.asks[GPU]) == ("PodGroup default/g", 3, 24)


def test_looking_at_the_line_hides_no_change_from_the_queue():
    objects = gang("g", 2)
    scene = Scene(node("n"), *objects)
    scene.engine.state.settle()
    for each in objects[1:]:
        scene.engine.unit_of(record(each))
    scene.add(group("g", 0))
    scene.engine.state.settle()
    scene.engine.census.whole_line()
    assert len(scene.engine.regated()) == 2


def test_a_leaders_hold_counts_only_while_it_is_assumed():
    large, small = pod("large", 8), record(pod("small", 4))
    engine = engine_with(node("n"), pod("old", 4, on="n"), large, pod("small", 4))
    nodes = {record(large).uid: "n", "a pod that has gone": "n"}
    told = HeldRoom(name="default/large", reason="starvation", priority=0, nodes=nodes)
    with engine.census.assuming([told]):
        assert not engine.explain(small).feasible
        assert [room.name for room in engine.census.unannounced()] == ["default/large"]
    assert engine.explain(small).feasible
    assert not engine.state.holds.of


def test_many_free_gpus_but_one_whole_node():
    nodes = [node(f"n{i:02}") for i in range(24)]
    small = [pod(f"small{i}", 1, on=f"n{i % 23:02}") for i in range(26)]
    found = scatter([*nodes, *small, *(waiting := gang("g", 2))], waiting[1])
    assert scattered.headline(found) == "166 GPUs are free, but only one whole node, and it needs 2"
    [move] = found.moves
    assert "has not opted in" in move.objection


def test_a_plan_tells_which_pods_have_opted_in():
    opted = {"berth/movable": "true"}
    running = [
        pod("a", 4, on="n0", annotations=opted),
        *(pod(f"b{i}", 4, on=f"n{i}") for i in (1, 2, 3)),
    ]
    found = scatter([*(node(f"n{i}") for i in range(4)), *running, *(g := gang("g", 2))], g[1])
    assert sorted(bool(move.objection) for move in found.moves) == [False, True]
    assert "1 of them may not move" in scattered.section(found).lines[1]


@pytest.mark.parametrize(("allowed", "kept"), [(0, 2), (1, 1), (2, 0)])
def test_a_plan_names_the_budget_that_keeps_pods_of_several_controllers(allowed, kept):
    budget = {
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "web", "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "web"}}},
        "status": {"disruptionsAllowed": allowed},
    }
    fields = {"annotations": {"berth/movable": "true"}, "labels": {"app": "web"}}
    running = [pod(f"p{i}", 4, on=f"n{i}", **fields) for i in range(4)]
    nodes = [node(f"n{i}") for i in range(4)]
    found = scatter([*nodes, *running, budget, *(g := gang("g", 2))], g[1])
    said = [row[-1] for row in scattered.section(found).rows]
    assert (len(said), sum("disruption budget web" in each for each in said)) == (2, kept)


def test_a_search_that_was_cut_short_does_not_say_that_no_move_helps(monkeypatch):
    def out_of_time(attempt):
        raise Pause

    monkeypatch.setattr(UnitAttempt, "moves_that_would_help", out_of_time)
    objects = [each for i in range(2) for each in (node(f"n{i}"), pod(f"p{i}", 4, on=f"n{i}"))]
    found = scatter([*objects, waiting := pod("large", 8)], waiting)
    assert "takes longer than an explanation may" in scattered.section(found).lines[1]


def test_no_move_helps_if_nothing_fits_elsewhere():
    objects = [each for i in range(3) for each in (node(f"n{i}"), pod(f"p{i}", 5, on=f"n{i}"))]
    found = scatter([*objects, waiting := pod("large", 7)], waiting)
    assert (found.free, found.room_for, list(found.moves)) == (9, 0, [])
    assert "on 3 nodes, but none of them has room" in scattered.headline(found)


def test_room_in_different_racks_is_scattered_too():
    nodes = [node(f"n{i}", labels={"rack": f"r{i // 2}"}) for i in range(4)]
    waiting = gang("g", 2, annotations={REQUIRED: "rack"})
    found = scatter([*nodes, pod("a", 1, on="n0"), pod("b", 1, on="n2"), *waiting], waiting[1])
    assert "no single rack has room for more than 1 of its 2 pods" in scattered.headline(found)


@pytest.mark.parametrize(
    ("others", "gpus"),
    [
        pytest.param([pod("more", 3, on="n0")], 6, id="too few are free"),
        pytest.param([], 9, id="no node is large enough"),
        pytest.param([elastic_quota("default", max={GPU: 9})], 6, id="it is over its quota"),
        pytest.param([], 4, id="it fits"),
    ],
)
def test_other_causes_are_not_called_fragmentation(others, gpus):
    objects = [node("n0"), node("n1"), pod("a", 4, on="n0"), pod("b", 4, on="n1")]
    assert scatter([*objects, waiting := pod("p", 6)], waiting)
    assert scatter([*objects, *others, waiting := pod("p", gpus)], waiting) is None
