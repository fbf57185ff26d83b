"""Whatever an API server holds is read, and a pod's room is counted."""

import copy
import random

import pytest

from cluster.lab.sandbox.objects import node, node_affinity, pod, pod_anti_affinity, spread, taint
from tests.workers.engine.scene import claim, edit, record, thing, volume
from tests.workers.sizes import avoiding, node_terms, rule, selector
from workers.model import HUGE, ModelError, parse_stored

ODD = selector(rule("app", "In", "web"), rule("tier", "Resembles", "x"))


def stored(obj):
    with pytest.raises(ModelError):
        record(obj)
    return parse_stored(obj["kind"], obj)


def test_odd_values_that_the_real_server_accepts(api):
    for i, (memory, expected) in enumerate(
        [
            ("0" * 2000 + "1Ki", 1024),
            ("1e" + "0" * 2000 + "3", 1000),
            ("1e4294967299", 1000),
            ("9" * 2000 + ".5", HUGE),
            ("1" * 2000 + "e3", HUGE),
        ]
    ):
        assert record(api.create(pod(f"q{i}", 1, memory))).held.get("memory") == expected

    def with_status(name, **status):
        api.create(pod(name, 2))
        return record(api.patch("Pod", name, {"status": status}, subresource="status"))

    times = [
        "0000-01-01T00:00:00+10:00",
        "0000-01-01T00:00:00Z",
        "2025-01-01T00:00:00Z",
        "9999-12-31T23:59:59-10:00",
    ]
    started = [with_status(f"t{i}", startTime=time).started for i, time in enumerate(times)]
    assert started[0] <= started[1] < started[2] < started[3]

    negative = {"name": "main", "resources": {"requests": {"cpu": "-1"}}}
    assert with_status("negative", containerStatuses=[negative]).held.get("cpu") == 2000

    capacity = thing("CSIStorageCapacity", "c", storageClassName="x", maximumVolumeSize="-1")
    capacity["apiVersion"] = "storage.k8s.io/v1"
    assert record(api.create(capacity)).largest_volume == 0


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"topologySpreadConstraints": [spread({}) | {"labelSelector": ODD}]}, "operator"),
        ({"topologySpreadConstraints": [spread({}, when="Sometimes")]}, "whenUnsatisfiable"),
        ({"affinity": pod_anti_affinity({"a": "b"}, weight=500)}, "weight"),
        ({"affinity": pod_anti_affinity({"a": "b"}, topology="")}, "topologyKey"),
        ({"affinity": node_affinity("zone")}, "values"),
        ({"overhead": {"memory": "-1"}}, "spec.overhead.memory"),
    ],
)
def test_a_pod_with_an_unreadable_rule_keeps_its_room_and_is_not_tried(fields, named, caplog):
    read = stored(pod("p", 3, labels={"a": "b"}, host_port=80, nodeName="n", **fields))
    assert (read.node_name, read.held.get("cpu"), read.labels) == ("n", 3000, {"a": "b"})
    assert [port.port for port in read.spec.host_ports] == [80]
    assert named in read.spec.problem
    assert "Pod default/p" in caplog.text
    assert record(pod("p", 3, host_port=80)).spec.problem == ""


def test_an_unreadable_status_does_not_keep_a_pod_from_being_tried():
    assert stored(edit(pod("p"), status={"startTime": "noon"})).spec.problem == ""


def test_a_faulty_selector_selects_nothing_and_its_neighbours_stand():
    terms = avoiding({"labelSelector": ODD}, {"labelSelector": {"matchLabels": {"app": "web"}}})
    read = stored(edit(pod("p"), **terms)).spec.affinity_terms
    assert [str(term.pods.labels) for term in read] == ["app=web"] * 2

    by_field = {"matchFields": [rule("spec.unschedulable", "In", "x")]}
    required = stored(edit(pod("p"), **node_terms([ODD, by_field]))).spec.node_affinity.required
    assert not required.matches("x", {"app": "web"})

    for obj in thing("PodDisruptionBudget", "b"), thing("ReplicaSet", "r"), claim("c"):
        assert not stored(edit(obj, spec={"selector": ODD})).selector.matches({"app": "web"})


def test_a_node_loses_only_the_taint_of_an_unknown_effect():
    read = stored(node("n", 4, taints=[taint("a", "Sometimes"), taint("b")]))
    assert ([str(t) for t in read.taints], read.allocatable["cpu"]) == (["b:NoSchedule"], 4000)


def test_no_damage_loses_an_object():
    affinity = node_affinity("a", "b") | pod_anti_affinity({"a": "b"}, weight=5)
    rich = pod("p", 3, host_port=80, affinity=affinity, topologySpreadConstraints=[spread({})])
    samples = [rich, rich, node("n", taints=[taint("a")]), claim("c"), volume("v", host="n")]
    junk = [None, "", "x", -1, 2**70, float("nan"), True, [], [None], {}, {"a": [1]}]
    dice = random.Random(1)
    for _ in range(1000):
        sample = dice.choice(samples)
        obj = part = copy.deepcopy(sample)
        path = [dice.choice(list(part))]
        while part[path[-1]] and isinstance(part[path[-1]], dict | list) and dice.random() < 0.9:
            part = part[path[-1]]
            path.append(dice.choice(list(part) if isinstance(part, dict) else range(len(part))))
        if path in (["metadata"], ["metadata", "name"]):
            continue
        part[path[-1]] = dice.choice(junk)
        read = parse_stored(sample["kind"], obj)
        assert read.name == sample["metadata"]["name"]
        if sample is rich and path != ["spec"] and ("containers" not in path or "ports" in path):
            assert read.held.get("cpu") == 3000
