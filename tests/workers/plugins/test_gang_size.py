"""Gangs that the annotation `berth/gang-size` makes, and KAI's PodGroup."""

import pytest

from cluster.lab.sandbox.objects import owned, pod
from tests.workers.engine.scene import edit, record
from tests.workers.plugins.gangs import REQUIRED, Gangs, group, members, names, nodes, running
from workers.model.gangs import GangSpec

SIZE = "berth/gang-size"


def sized(name, count, size, first=0, kind="Job", minute=0, annotations=None, **fields):
    metadata = {
        "annotations": {SIZE: str(size), **(annotations or {})},
        "creationTimestamp": f"2025-01-01T00:{minute:02}:00Z",
    }
    pods = (owned(pod(f"{name}{i}", 4, **fields), kind, name) for i in range(first, count))
    return [edit(each, metadata=metadata) for each in pods]


def test_a_controllers_pods_start_together_or_not_at_all():
    scene, large, small = Gangs(*nodes(3)), sized("a", 4, 4), sized("b", 3, 3)
    refusals = scene.decide(*large)
    assert {each.reason for each in refusals} == {"Unschedulable"}
    assert refusals[0].message.startswith("Job gang default/a needs 4 pods placed together")
    assert sorted(scene.bound(*small)) == ["b0", "b1", "b2"]


def test_it_waits_for_pods_of_the_same_controller():
    scene, [first, second] = Gangs(*nodes(4)), sized("a", 2, 2)
    scene.add(*sized("b", 2, 2), *sized("a", 3, 2, first=2, kind="ReplicaSet"))
    waiting = ("WaitingForGang", "waiting for Job gang default/a to have 2 members")
    assert scene.gate(first) == waiting
    scene.add(second)
    assert "a0" in names(scene.engine.regated())
    assert scene.gate(first) is None


def test_a_stateful_set_is_told_what_it_needs():
    _, message = Gangs().gate(sized("db", 1, 3, kind="StatefulSet")[0])
    assert message.endswith("to have 3 members, which takes podManagementPolicy: Parallel")


@pytest.mark.parametrize("size", ["", "0", "-2", "two", "2.5", "٢", "9" * 5000])
def test_a_bad_size_is_an_error_of_that_pod(size):
    scene = Gangs(*nodes(2))
    reason, message = scene.gate(sized("a", 3, size, first=2)[0])
    assert reason == "SchedulerError" and f"{SIZE} must be a number of pods" in message
    assert len(message) < 200
    assert sorted(scene.bound(*sized("a", 2, " 2 "))) == ["a0", "a1"]


def test_a_pod_without_a_controller_is_an_error():
    reason, message = Gangs().gate(edit(pod("p"), metadata={"annotations": {SIZE: "2"}}))
    assert (reason, message.endswith("this pod has none")) == ("SchedulerError", True)


def test_a_pod_group_outranks_it_with_a_warning():
    scene, [member] = Gangs(*nodes(1), group("g", 1)), members("g", 1, annotations={SIZE: "5"})
    assert f"{SIZE} is ignored" in scene.engine.warnings(record(owned(member, "Job", "j")))[0]
    assert scene.bound(member) == {"g0": "n0"}


@pytest.mark.parametrize(("old", "new", "starts"), [(4, 2, True), (2, 4, False)])
def test_the_newest_pods_size_holds(old, new, starts):
    scene = Gangs(*nodes(4), *running(sized("a", 1, old), ["n0"]))
    assert (scene.gate(sized("a", 2, new, first=1, minute=5)[0]) is None) == starts


def test_a_later_pod_counts_those_that_succeeded():
    done, later = sized("a", 2, 2)
    scene = Gangs(*nodes(1))
    assert scene.gate(later)
    scene.add(done | {"kind": "SucceededPod"})
    assert scene.bound(later) == {"a1": "n0"}


def test_it_is_evicted_whole():
    scene = Gangs(*nodes(2), *running(sized("a", 2, 2), ["n0", "n1"]))
    assert scene.victims(pod("urgent", 4, priority=9)) == ["a0", "a1"]


def test_it_keeps_to_its_rack():
    scene = Gangs(*nodes(1, "a", rack="a"), *nodes(2, "b", rack="b"))
    gang = sized("j", 2, 2, annotations={REQUIRED: "rack"})
    assert scene.engine.warnings(record(gang[0])) == []
    assert set(scene.bound(*gang).values()) == {"b0", "b1"}


def kai(name, count, cpu=4):
    labels, annotations = {"kai.scheduler/subgroup-name": name}, {"pod-group-name": "k"}
    pods = (pod(f"{name}{i}", cpu, labels=labels) for i in range(count))
    return [edit(each, metadata={"annotations": annotations}) for each in pods]


def test_kais_group_is_read():
    written = {"queue": "q", "priorityClassName": "train"}
    written["topologyConstraint"] = {"topology": "racks", "requiredTopologyLevel": "rack"}
    expected = GangSpec(min_member=3, queue="q", priority_class="train", topology="rack")
    assert record(group("k", 3, kind="KaiPodGroup", **written)).spec == expected
    [refusal, *_] = Gangs(*nodes(2), group("k", 3, kind="KaiPodGroup")).decide(*kai("w", 3))
    assert refusal.message.startswith("KAI PodGroup default/k needs 3 pods placed together")


def test_kais_sub_groups_each_get_their_minimum():
    parts = [{"name": "head", "minMember": 1}, {"name": "w", "minMember": 1}]
    scene = Gangs(*nodes(2), group("k", 1, kind="KaiPodGroup", subGroups=parts), *kai("w", 2))
    assert "all of task head" in scene.gate(kai("w", 1)[0])[1]
    assert "head0" in scene.bound(*kai("w", 2), *kai("head", 1, cpu=1))


@pytest.mark.parametrize("part", [{"name": "a", "parent": "b"}, "a", {"minMember": "1"}])
def test_kais_nested_or_faulty_sub_groups_are_refused(part):
    scene = Gangs(group("k", 1, kind="KaiPodGroup", subGroups=[part]))
    reason, message = scene.gate(kai("a", 1)[0])
    assert (reason, "subGroups[0]" in message) == ("SchedulerError", True)
