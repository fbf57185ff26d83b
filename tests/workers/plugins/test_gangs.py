"""Coscheduling. A test that names a report guards against that fault of another scheduler."""

import random

import pytest

from cluster.lab.sandbox.objects import node, pod, pod_anti_affinity
from tests.support.devices import device_class, offer
from tests.workers.engine.scene import edit, on, record, terminating, thing
from tests.workers.plugins.gangs import (
    LABEL,
    PREFERRED,
    REQUIRED,
    Gangs,
    group,
    members,
    names,
    nodes,
    running,
)
from workers.engine import Placed, Unfinished

VOLCANO = "scheduling.k8s.io/group-name"


@pytest.mark.parametrize(("size", "room"), [(2, 1), (10, 9)], ids=["plugins 930", "plugins 713"])
def test_a_gang_that_does_not_fit_binds_and_holds_nothing(size, room):
    scene = Gangs(*nodes(room), group("g", size))
    assert scene.bound(*members("g", size)) == {}
    assert len(scene.bound(*(pod(f"p{i}", 4) for i in range(room)))) == room


def test_every_member_is_unschedulable_and_none_is_nominated():
    """Volcano 3976: otherwise autoscalers do not see the demand."""
    decisions = Gangs(*nodes(3), group("g", 4)).decide(*members("g", 4))
    assert {(d.reason, d.nominated_node) for d in decisions} == {("Unschedulable", "")}
    assert decisions[0].message.startswith(
        "PodGroup default/g needs 4 pods placed together, and only 3 would fit."
        " For g3: 0/3 nodes are available: 3 Insufficient cpu."
    )


def test_two_teams_do_not_deadlock():
    a, b = members("a", 8), members("b", 8)
    scene = Gangs(*nodes(12), group("a", 8), group("b", 8))
    assert len(scene.bound(*(each for pair in zip(a, b, strict=True) for each in pair))) == 8
    for each in a[:3]:
        scene.delete(each)
    scene.woken()
    assert scene.bound(*b) == {}
    scene.delete(a[3])
    assert scene.woken() == names(map(record, b))
    assert len(scene.bound(*b)) == 8


def test_all_that_fit_are_bound_largest_first_and_under_every_filter():
    shy = {"affinity": pod_anti_affinity({LABEL: "g"})}
    scene = Gangs(node("big", 8), node("small", 2), node("tiny", 2), group("g", 2))
    gang = [*members("g", 3, cpu=2, **shy), *members("g", 4, cpu=8, first=3, **shy)]
    first, *others, last = scene.decide(*gang)
    assert (first.pod.name, first.node) == ("g3", "big")
    assert {each.node for each in others} == {"small", "tiny"}
    assert isinstance(last, Unfinished)  # it gets an attempt of its own


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([group("other", 1)], ("WaitingForGang", "waiting for PodGroup default/g to exist")),
        ([group("g", 2)], ("WaitingForGang", "waiting for PodGroup default/g to have 2 members")),
        (
            [group("g", 2), *members("g", 2, first=1, schedulingGates=[{"name": "x"}])],
            ("WaitingForGang", "waiting for PodGroup default/g to have 2 members"),
        ),
        (
            [group("g", 2), *members("g", 2, first=1, scheduler="other")],
            ("WaitingForGang", "waiting for PodGroup default/g to have 2 members"),
        ),
        (
            [group("g", 2), terminating(running(members("g", 2, first=1), ["n0"])[0])],
            ("WaitingForGang", "waiting for PodGroup default/g to have 2 members"),
        ),
        (
            [group("g", "two")],
            ("SchedulerError", "PodGroup default/g: spec.minMember: must be an integer"),
        ),
        (
            [group("g", -1)],
            ("SchedulerError", "PodGroup default/g: spec.minMember: must not be negative"),
        ),
        ([group("g", 2), *members("g", 2, first=1)], None),
        ([], None),  # the API is not served
    ],
)
def test_who_counts_and_why_a_member_waits(objects, expected):
    assert Gangs(*nodes(1), *objects).gate(members("g", 1)[0]) == expected


def test_a_label_without_its_api_is_ignored_with_a_warning():
    scene, [member] = Gangs(*nodes(1)), members("g", 1)
    assert "that API is not served" in scene.engine.warnings(record(member))[0]
    assert scene.bound(member) == {"g0": "n0"}


def test_a_replacement_counts_members_that_succeeded():
    """Kubernetes 142330."""
    first, second, replacement = members("g", 3)
    scene = Gangs(*nodes(2), group("g", 3), *running([second], ["n0"]))
    assert scene.gate(replacement)
    scene.add(first | {"kind": "SucceededPod"})
    assert names(scene.engine.regated()) == ["g2"]
    assert scene.bound(replacement) == {"g2": "n1"}


def test_a_grown_minimum_counts_and_a_change_to_another_group_wakes_nobody():
    scene = Gangs(*nodes(2), group("g", 3), group("h", 1))
    assert scene.bound(*members("g", 3)) == {}
    scene.add(group("h", 2), *members("h", 1))
    assert scene.woken() == []
    scene.add(group("g", 2))
    assert len(scene.woken()) == 3
    assert len(scene.bound(*members("g", 3))) == 2


def test_min_resources_must_be_free_or_preemptible():
    scene = Gangs(*nodes(3), on("n0", "e", 4, priority=5), group("g", 1, minResources={"cpu": 12}))
    [decision] = scene.decide(*members("g", 1))
    assert decision.message.endswith("its minResources of 12 cpu are not free or preemptible.")
    assert scene.bound(*members("g", 1, priority=9))


def volcano(name, task, count, cpu=4):
    annotations = {VOLCANO: name, "volcano.sh/task-spec": task}
    return [
        edit(pod(f"{task}{i}", cpu), metadata={"annotations": annotations}) for i in range(count)
    ]


def test_volcanos_tasks_each_get_their_minimum():
    spec = {"kind": "VolcanoPodGroup", "minTaskMember": {"master": 1, "worker": 1}}
    scene, workers = Gangs(*nodes(2), group("v", 2, **spec)), volcano("v", "worker", 2)
    scene.add(*workers)
    assert "all of task master" in scene.gate(workers[0])[1]
    assert "master0" in scene.bound(*workers, *volcano("v", "master", 1, cpu=1))


@pytest.mark.parametrize("spec", [{"subGroupPolicy": [{}]}, {"networkTopology": {"mode": "hard"}}])
def test_what_berth_lacks_of_volcano_is_refused(spec):
    scene = Gangs(group("v", 1, kind="VolcanoPodGroup", **spec))
    reason, message = scene.gate(volcano("v", "worker", 1)[0])
    assert (reason, next(iter(spec)) in message) == ("SchedulerError", True)


def test_a_group_names_its_queue():
    assert record(group("v", 1, kind="VolcanoPodGroup", queue="research")).spec.queue == "research"


def test_a_gang_is_one_item_in_the_queue():
    mixed = [*members("g", 1, priority=7), *members("g", 2, first=1, priority=3)]
    scene = Gangs(*nodes(2), group("g", 2), *mixed)
    assert {scene.engine.state.units.rank(record(each)) for each in mixed} == {(3, 0, "g", False)}
    scene.add(*running(mixed[:1], ["n0"]))
    assert scene.engine.state.units.rank(record(mixed[1])).urgent


# Preemption


def test_a_gang_evicts_nothing_unless_its_plan_is_whole_and_no_more_than_it_takes():
    lows = [on("n0", "low0", 4), on("n1", "low1", 4), on("n2", "vip", 4, priority=99)]
    assert Gangs(*nodes(4), *lows, group("g", 4)).victims(*members("g", 4, priority=5)) == []
    scene, gang = Gangs(*nodes(4), *lows, group("g", 2)), members("g", 2, priority=5)
    assert len(scene.victims(*gang)) == 1
    again = scene.decide(*gang)
    assert {(d.victims, d.nominated_node) for d in again} == {((), None)}
    assert scene.bound(pod("thief", 4, priority=5, preemptionPolicy="Never")) == {}
    scene.finish_evictions()
    assert {"g0", "g1"} & set(scene.woken())  # either brings the other along
    assert len(scene.bound(*gang)) == 2


@pytest.mark.parametrize(
    ("minimum", "others", "expected"),
    [
        (3, [], ["v0", "v1", "v2"]),  # Volcano 3595: all or none
        (2, [], 1),
        (3, [node("x", 4), on("x", "single", 4)], ["single"]),
        (2, [node("x", 4), on("x", "single", 4)], 1),
    ],
)
def test_a_gang_as_victim(minimum, others, expected):
    gang = running(members("v", 3), ["n0", "n1", "n2"])
    victims = Gangs(*nodes(3), group("v", minimum), *gang, *others).victims(pod("p", 4, priority=1))
    assert victims == expected or (len(victims) == expected and victims[0].startswith("v"))


def test_a_gang_that_goes_whole_spares_the_single_pods_that_it_makes_needless():
    gang = running(members("v", 3), ["n0", "n1", "n2"])
    scene = Gangs(*nodes(4), group("v", 3), *gang, on("n3", "single", 4), group("g", 2))
    assert scene.victims(*members("g", 2, priority=1)) == ["v0", "v1", "v2"]


@pytest.mark.parametrize(("mode", "count"), [(None, 1), ({"all": {}}, 2)])
def test_kubernetes_own_groups_follow_their_disruption_mode_and_priority(mode, count):
    def kubernetes_group(priority):
        spec = {"schedulingPolicy": {"gang": {"minCount": 2}}, "disruptionMode": mode}
        return thing("KubernetesPodGroup", "k", spec=spec | {"priority": priority})

    gang = [on(f"n{i}", f"k{i}", 4, schedulingGroup={"podGroupName": "k"}) for i in range(2)]
    urgent = pod("p", 4, priority=5)
    assert Gangs(*nodes(2), kubernetes_group(9), *gang).victims(urgent) == []
    assert len(Gangs(*nodes(2), kubernetes_group(1), *gang).victims(urgent)) == count


# Starvation


def starving(*others):
    smalls = [on(f"n{i}", f"small{i}", 2) for i in range(3)]
    scene = Gangs(*nodes(3), *smalls, group("g", 3), *others)
    scene.engine.set_time(100)
    return scene, members("g", 3)


def test_room_is_kept_for_a_gang_that_has_waited_long():
    """Volcano 748."""
    scene, gang = starving()
    scene.decide(*gang)
    assert (scene.woken(), scene.engine.next_alarm) == ([], 300)
    assert scene.bound(pod("passes", 1))
    scene.delete(pod("passes"))
    scene.engine.set_time(301)
    decisions = scene.decide(*gang)
    assert {(d.reason, d.nominated_node, d.victims) for d in decisions} == {
        ("Unschedulable", "", ())
    }
    assert "Room is kept for it on 3 nodes" in decisions[0].message
    assert scene.bound(pod("later", 1)) == {}
    assert scene.bound(pod("urgent", 1, priority=1))
    for name in ("urgent", "small0", "small1", "small2"):
        scene.delete(pod(name))
    assert "later" not in scene.woken()
    assert len(scene.bound(*gang)) == 3


def test_a_member_whose_bind_failed_goes_before_room_that_was_kept_since():
    scene = Gangs(*nodes(2), group("first", 2), group("late", 2))
    first = members("first", 2)
    placed = {each.pod.name: each for each in scene.place(*first)}
    scene.engine.set_time(301)
    assert "Room is kept" in scene.decide(*members("late", 2))[0].message
    scene.add(*running(first[:1], [placed["first0"].node]))
    failed = placed["first1"]
    scene.engine.release(failed.pod.uid)
    scene.engine.keep_room(failed.pod.uid, failed.node)
    assert scene.bound(first[1]) == {"first1": failed.node}


def test_one_gang_keeps_room_at_a_time_and_yields_its_turn():
    scene, gang = starving(group("h", 3))
    scene.engine.set_time(301)
    assert "Room is kept" in scene.decide(*gang)[0].message
    assert "Room is kept" not in scene.decide(*members("h", 3))[0].message
    scene.engine.set_time(301 + 900)
    assert "h0" in scene.woken()
    assert "Room is kept" not in scene.decide(*gang)[0].message
    assert "Room is kept" in scene.decide(*members("h", 3))[0].message


def test_no_room_is_kept_for_a_gang_that_an_empty_cluster_would_not_fit():
    scene, _ = starving(group("huge", 4))
    scene.engine.set_time(999)
    assert "Room is kept" not in scene.decide(*members("huge", 4))[0].message
    assert scene.bound(pod("later", 1))


# Topology


def racks(**sizes):
    """A rack's first letter is its block."""
    made = (nodes(size, name, rack=name[1], block=name[0]) for name, size in sizes.items())
    levels = [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]
    return [thing("Topology", "t", spec={"levels": levels}), *(n for each in made for n in each)]


@pytest.mark.parametrize(
    ("wish", "size", "minimum", "expected"),
    [
        (REQUIRED, 3, 3, {"a2": 3}),  # the tightest
        (REQUIRED, 6, 4, {"b1": 4}),  # the most
        (REQUIRED, 5, 5, {}),  # a1 and b1 are two racks
        (PREFERRED, 2, 2, {"a1": 2}),
        (PREFERRED, 5, 5, {"a1": 2, "a2": 3}),  # one block
        (PREFERRED, 7, 7, {"b1": 4, "a2": 3}),  # as few racks as will do
    ],
)
def test_the_domain(wish, size, minimum, expected):
    scene = Gangs(*racks(a1=2, a2=3, b1=4), *nodes(9, "bare"), group("g", minimum))
    chosen = [
        name[:2] for name in scene.bound(*members("g", size, annotations={wish: "rack"})).values()
    ]
    assert {rack: chosen.count(rack) for rack in chosen} == expected


def test_bound_members_fix_the_domain_and_kueues_own_pods_are_left_alone():
    first, second = members("g", 2, annotations={REQUIRED: "rack"})
    scene = Gangs(*racks(a1=1, a2=3), group("g", 2), *running([first], ["a10"]))
    assert "needs 1 more pod placed in one rack" in scene.decide(second)[0].message
    second["metadata"]["labels"]["kueue.x-k8s.io/podset"] = "main"
    assert scene.bound(second)


def test_a_gang_preempts_within_one_domain():
    lows = [on(name, f"low-{name}", 4) for name in ("a10", "a20", "a21")]
    scene = Gangs(*racks(a1=2, a2=2), *lows, on("a11", "vip", 4, priority=9), group("g", 2))
    gang = members("g", 2, annotations={REQUIRED: "rack"}, priority=1)
    assert scene.victims(*gang) == ["low-a20", "low-a21"]


@pytest.mark.parametrize("seed", range(25))
def test_no_gang_is_ever_partly_placed_or_partly_evicted(seed):
    dice, sizes = random.Random(seed), {}
    scene = Gangs(*racks(a1=3, a2=2, b1=4))
    for number in range(12):
        name, minimum = f"g{number}-", dice.randint(1, 6)
        wish = dice.choice([{}, {}, {REQUIRED: "rack"}, {PREFERRED: "rack"}, {REQUIRED: "block"}])
        gang = members(
            name,
            minimum + dice.randint(0, 2),
            dice.randint(1, 4),
            wish,
            priority=dice.randint(0, 3),
        )
        sizes[name] = minimum
        scene.add(group(name, minimum))
        first, *_ = scene.decide(*gang)
        if not isinstance(first, Placed) and first.victims:
            for victim in first.victims:
                scene.delete(scene.known[victim.key])
            assert len(scene.bound(*gang)) >= minimum
        pods = scene.engine.records("Pod").values()
        for each, least in sizes.items():
            bound = sum(bool(p.node_name) and p.labels[LABEL] == each for p in pods)
            assert bound == 0 or bound >= least
        assert all(info.requested.get("cpu", 0) <= 4000 for info in scene.engine.state.table.infos)


def test_a_rack_has_room_for_as_many_members_as_its_devices_serve():
    gpu = "example.com/gpu"
    devices = [device_class(extendedResourceName=gpu), offer("m0", "a"), offer("n0", "a", "b")]
    scene = Gangs(*nodes(1, "m", rack="a"), *nodes(1, rack="b"), *devices, group("g", 2))
    gang = members("g", 2, cpu=1, annotations={REQUIRED: "rack"}, resources={gpu: 1})
    assert scene.bound(*gang) == {"g0": "n0", "g1": "n0"}


def test_a_gang_is_not_woken_by_room_that_helps_only_the_members_that_fit():
    small, large = members("g", 2, cpu=1), members("g", 3, cpu=8, first=2)
    other = on("n0", "other", 1)
    scene = Gangs(*nodes(2), other, group("g", 3))
    assert scene.bound(*small, *large) == {}
    scene.woken()
    scene.delete(other)
    assert scene.woken() == []
    scene.add(node("big", 8))
    assert scene.woken() == ["g0", "g1", "g2"]
    assert len(scene.bound(*large)) == 3
