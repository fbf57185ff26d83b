"""Every example in docs/plugins.md, enabled by a configuration file and run in the engine."""

import json
import re
from pathlib import Path

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.support.plugins import installed
from tests.workers.engine.scene import Scene, edit, on, record, thing
from tests.workers.plugins.gangs import quota
from workers.config import loads
from workers.engine import Gated, Placed
from workers.model import parse
from workers.plugins import Ready, Waiting

PAGE = (Path(__file__).parents[3] / "docs/plugins.md").read_text()


@pytest.fixture(scope="module")
def examples():
    """A block may use the names of earlier ones in its own section only."""
    plugins = {}
    for section in PAGE.split("\n## "):
        names = {"__name__": __name__}
        for block in re.findall("```python\n(.*?)```", section, re.DOTALL):
            exec(block, names)
            if plugin := names.pop("PLUGIN", None):
                plugins[plugin.name] = plugin
    return plugins


@pytest.fixture
def scene_with(examples, tmp_path):
    def build(name, *objects):
        enabled = {"multiPoint": {"enabled": [{"name": name, "weight": 100}]}}
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "profiles": [{"schedulerName": "berth", "plugins": enabled}],
        }
        return Scene(*objects, profile=loads(json.dumps(config)).config.profiles["berth"])

    with installed(tmp_path, *examples.values()):
        yield build


def marked(**labels):
    return {f"example.com/{key.replace('_', '-')}": str(value) for key, value in labels.items()}


def victims(decision):
    return sorted(victim.name for victim in decision.victims)


def test_every_example_is_tested_here(examples):
    source = Path(__file__).read_text()
    assert [name for name in examples if f'"{name}"' not in source] == []


@pytest.mark.parametrize("name", ["AtMost", "QuickAtMost"])
def test_the_filter_keeps_a_pod_off_busy_nodes(scene_with, name):
    pods = (edit(pod(name), metadata={"annotations": marked(at_most=1)}) for name in "ab")
    first, second = scene_with(name, node("n")).place_by_worker(*pods)
    assert first.node == "n"
    assert "1 node(s) were too busy" in second.message


def test_the_score_outweighs_a_larger_node(scene_with):
    nodes = node("large", 64, labels=marked(iops=500)), node("fast", labels=marked(iops=9000))
    pods = pod("plain", 1), pod("reader", 1, labels=marked(reads_much=""))
    assert scene_with("FastDisks", *nodes).nodes(*pods) == ["large", "fast"]


def test_hot_pods_alternate_between_racks_until_both_are_full(scene_with):
    running = on("tainted", "running", labels=marked(hot=""))
    scene = scene_with(
        "Cooling",
        node("a", 64, labels=marked(rack="a")),
        node("b", labels=marked(rack="b")),
        node("tainted", labels=marked(rack="a"), taints=[{"key": "k", "effect": "NoSchedule"}]),
        running,
    )
    nodes = scene.nodes(*(pod(f"p{n}", labels=marked(hot="")) for n in range(8)))
    assert nodes == [*"bababab", None]
    assert scene.woken() == []
    scene.delete(running)
    assert scene.woken() == ["p7"]


def test_a_pod_is_held_until_it_is_approved(scene_with):
    pods = (pod(state, labels=marked(approval=state)) for state in ("pending", "given"))
    decisions = scene_with("Approved", node("n")).place(*pods)
    assert [type(decision) for decision in decisions] == [Gated, Placed]


def test_the_order_outranks_the_quotas(scene_with):
    scene = scene_with("FewestPodsFirst", node("n"), quota("a", 9), on("n", "x", namespace="a"))
    names = ("a0", "a1", "b0", "b1", "b2")
    objects = [pod(name, namespace=name[0], priority=int(name[0] == "a")) for name in names]
    scene.add(*objects)
    units = [(scene.engine.unit_of(each), [each]) for each in map(record, objects)]
    order = [unit.name for unit in scene.engine.in_queue_order(units)]
    assert order == ["b0", "a0", "b1", "a1", "b2"]


RACKS = [node(name, labels=marked(rack=name[0])) for name in ("a1", "b1", "b2")]
CREW = [pod(name, 4, labels=marked(crew="c", crew_size=2)) for name in "xy"]


def test_a_crew_starts_whole_and_in_one_rack(scene_with):
    scene = scene_with("Crews", *RACKS)
    assert scene.nodes(CREW[0]) == [None]
    assert sorted(scene.nodes(*CREW)) == ["b1", "b2"]


@pytest.mark.parametrize(("deadline", "latecomer"), [(None, "b2"), (600, None)])
def test_room_is_kept_for_a_crew_only_behind_pods_that_will_end(scene_with, deadline, latecomer):
    scene = scene_with("Crews", *RACKS[1:], on("b1", "busy", 4, activeDeadlineSeconds=deadline))
    assert scene.nodes(*CREW) == [None, None]
    assert scene.nodes(pod("latecomer", 1)) == [latecomer]


def test_an_allowance_limits_a_namespace_and_is_reported(scene_with, examples):
    running = on("n", "running")
    scene = scene_with("Allowances", node("n"), running)
    allowance = thing("Allowance", "default", {"namespace": "default"}, spec={"pods": 2})
    scene.engine.apply(parse(examples["Allowances"].kinds[0], allowance))
    assert scene.nodes(pod("a"), pod("elsewhere", namespace="other")) == ["n", "n"]
    assert scene.one(pod("b")).reason == "OverAllowance"
    assert [write.patch for write in scene.engine.status_writes()] == [{"status": {"pods": 2}}]
    assert scene.woken() == []
    scene.delete(running)
    assert scene.woken() == ["b"]


def test_a_spot_pod_makes_way_and_its_replacement_leaves_the_room_alone(scene_with):
    spot = {"labels": marked(spot=""), "priority": 9, "preemptionPolicy": "Never"}
    running = on("n", "spot", 2, **spot)
    scene = scene_with("Spot", node("n"), running, on("n", "other", 2))
    assert victims(scene.one(pod("p", 2))) == ["spot"]
    scene.delete(running)
    assert scene.nodes(pod("replacement", 2, **spot)) == [None]


@pytest.mark.parametrize(("cpu", "evicted"), [(2, 1), (4, 0)])
def test_the_last_pod_of_a_service_stays(scene_with, cpu, evicted):
    service = (on("n", name, 2, labels=marked(service="web")) for name in "ab")
    scene = scene_with("LeaveOne", node("n"), *service)
    assert len(victims(scene.one(pod("p", cpu, priority=1)))) == evicted


def test_a_note_is_added_to_the_message(scene_with):
    pods = pod("gpu", resources={"nvidia.com/gpu": 1}), pod("cpu", 99)
    decisions = scene_with("WhomToAsk", node("n")).place(*pods)
    assert ["#capacity" in decision.message for decision in decisions] == [True, False]


def test_a_pod_waits_for_its_data(scene_with):
    scene = scene_with("Fetch", node("n"))
    placed = scene.one(pod("p", labels=marked(data="maps")))
    [write] = placed.writes
    assert write.patch == {"metadata": {"annotations": {"fetch.example.com/maps": "true"}}}
    assert isinstance(scene.engine.pre_bind(placed.pod.uid), Waiting)
    scene.add(node("n", labels={"has.example.com/maps": ""}))
    assert scene.engine.pre_bind(placed.pod.uid) == Ready()


@pytest.mark.parametrize(("labels", "moved"), [(marked(nomad=1), [("small", "b")]), ({}, [])])
def test_only_a_nomad_is_moved(scene_with, labels, moved):
    small = on("a", "small", 1, labels=labels)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "uid": "r", "controller": True}
    small["metadata"]["ownerReferences"] = [owner]
    scene = scene_with("Nomads", node("a", 2), node("b", 2), small, on("b", "other", 1))
    scene.place(pod("large", 2))
    assert [(move.pod.name, move.destination) for move in scene.engine.moves.due()] == moved
