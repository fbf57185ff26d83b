import json

import pytest

from cluster.lab.audit.at_end import EndState
from cluster.lab.audit.profiles import read_profiles
from cluster.lab.sandbox.gangs import elastic_quota, member, pod_group
from cluster.lab.sandbox.objects import node, owned, pod, pod_affinity, spread
from tests.cluster.lab.audit.story import Story, disk, lease, refused, using

PARTIAL = [("partial-gang", "PodGroup default/g")]


def at_end(story):
    end = EndState(story.history, story.profiles, None, story.now)
    return [(v.check, v.subject.removeprefix("default/")) for _, v in end.unfinished()]


def excuses(story):
    return " ".join(EndState(story.history, story.profiles, None, story.now).gangs.unjudged)


def write_log(story, **fields):
    written = lease()
    written["metadata"]["annotations"]["berth/commit-log"] = json.dumps(fields)
    story.add(written)


def gang_with(*bound):
    story = Story(node("n"), pod_group("g", 3), lease())
    for name in bound:
        story.place(member(name, "g"), "n")
    story.commit()
    return story


def test_a_gang_that_was_never_whole_is_reported():
    assert at_end(gang_with("a", "b")) == PARTIAL
    assert at_end(gang_with("a", "b", "c")) == at_end(gang_with()) == []


@pytest.mark.parametrize(
    ("kind", "spec", "metadata", "pod_spec"),
    [
        ("Volcano", {"minMember": 2}, {"annotations": {"scheduling.k8s.io/group-name": "g"}}, {}),
        ("KAI", {"minMember": 2}, {"annotations": {"pod-group-name": "g"}}, {}),
        ("KAI", {"subGroups": [{}, {}]}, {"annotations": {"pod-group-name": "g"}}, {}),
        (
            "Kubernetes",
            {"schedulingPolicy": {"gang": {"minCount": 2}}},
            {},
            {"schedulingGroup": {"podGroupName": "g"}},
        ),
    ],
)
def test_the_other_formats_are_read(kind, spec, metadata, pod_spec):
    story = Story(node("n"), pod_group("g", 0) | {"kind": f"{kind} PodGroup", "spec": spec})
    alone = pod("a", **pod_spec)
    alone["metadata"] |= metadata
    story.add(alone, lease())
    story.change("a", spec={"nodeName": "n"})
    assert at_end(story) == [("partial-gang", f"{kind} PodGroup default/g")]


@pytest.mark.parametrize(
    ("size", "expected"), [("3", [("partial-gang", "Job gang default/j")]), ("2", [])]
)
def test_a_controllers_pods_are_judged_by_the_size_that_they_state(size, expected):
    story = Story(node("n"), lease())
    for name in "ab":
        each = owned(pod(name), "Job", "j")
        each["metadata"]["annotations"] = {"berth/gang-size": size}
        story.place(each, "n")
    story.commit()
    assert at_end(story) == expected
    if not expected:
        story.delete("a")
        assert at_end(story) == [] and "were whole" in excuses(story)


def test_a_gang_that_was_whole_may_lose_members_or_grow():
    story = gang_with("a", "b", "c")
    story.delete("a")
    story.add(pod_group("g", 5))
    assert at_end(story) == [] and "were whole" in excuses(story)


def test_a_gang_that_starts_again_is_judged_afresh():
    story = gang_with("a", "b", "c")
    for name in "abc":
        story.delete(name)
    story.place(member("d", "g"), "n")
    story.commit()
    assert at_end(story) == PARTIAL


def test_a_recorded_gang_has_until_its_timeout():
    story = gang_with("a")
    write_log(story, groups=[["Coscheduling", "PodGroup default/g", 0, 60, True]])
    story.now = 60
    assert at_end(story) == [] and "timeout" in excuses(story)
    story.now = 90
    assert at_end(story) == PARTIAL


def test_what_the_audit_cannot_know_is_not_blamed():
    before = Story(node("n"), pod_group("g", 3), member("a", "g", nodeName="n"), lease())
    assert at_end(before) == [] and "recording" in excuses(before)

    lost = gang_with("a")
    write_log(lost, recovering=True)
    assert at_end(lost) == [] and "commit log" in excuses(lost)

    kept = gang_with("a")
    config = {"pluginConfig": [{"name": "Coscheduling", "args": {"rollBackPartialGangs": False}}]}
    kept.profiles = read_profiles({"config": {"profiles": [config]}}, "berth")
    assert at_end(kept) == [] and "roll" in excuses(kept)


def test_a_member_waits_only_while_its_gang_lacks_pods():
    story = Story(node("n"), refused(member("a", "g"), "WaitingForGang"))
    assert at_end(story) == []
    story.add(pod_group("g", 2))
    assert at_end(story) == []
    story.add(refused(member("b", "g")))
    assert at_end(story) == [("lost-pod", "a")]


def test_a_member_is_tested_alone_only_where_its_api_is_not_served():
    story = Story(node("n"), pod_group("g", 2), refused(member("a", "g")))
    assert at_end(story) == []
    story.history.unserved.add("PodGroup")
    assert at_end(story) == [("would-fit", "a")]


def test_room_may_be_kept_for_a_gang_that_has_waited_long():
    members = [refused(member(name, "g", 3)) for name in "ab"]
    story = Story(node("n"), pod_group("g", 2), *members, refused(pod("small")))
    assert at_end(story) == [("would-fit", "small")]
    story.now = 300
    assert at_end(story) == []


def test_a_bind_past_the_max_is_reported():
    story = Story(node("n", 8), elastic_quota("default", max={"cpu": 2}), lease())
    for name in "ab":
        story.place(pod(name, 1, "1Gi"), "n")
    story.delete("a")
    story.place(pod("c", 1), "n")
    story.place(pod("no-cpu", None), "n")
    assert story.at_bind() == []
    story.place(pod("d", 1), "n")
    assert story.at_bind() == [("quota", "d")]


@pytest.mark.parametrize("before", [[], [elastic_quota("default", max={"cpu": 8})]])
def test_a_new_max_counts_once_the_scheduler_must_have_seen_it(before):
    story = Story(node("n", 8), lease(), *before)
    story.add(elastic_quota("default", max={"cpu": 0}))
    story.place(pod("early", 1), "n")
    story.wait()
    story.place(pod("late", 1), "n")
    assert story.at_bind() == [("quota", "late")]


@pytest.mark.parametrize(
    ("reason", "cpu", "lent", "expected"),
    [
        ("QuotaExceeded", 4, 9, []),  # past the max
        ("QuotaExceeded", 2, 0, []),  # nothing to borrow
        ("QuotaExceeded", 2, 1, [("lost-pod", "p")]),
        ("Unschedulable", 4, 9, []),
        ("Unschedulable", 2, 1, [("would-fit", "p")]),
    ],
)
def test_a_pod_waits_for_a_quota_only_while_it_has_no_room(reason, cpu, lent, expected):
    quotas = [elastic_quota("default", {"cpu": 1}, {"cpu": 3}), elastic_quota("b", {"cpu": lent})]
    assert at_end(Story(node("n", 8), *quotas, refused(pod("p", cpu), reason))) == expected


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ({"memory": "1Gi"}, {"cpu": 1}, [("lost-pod", "p")]),  # the other's cpu is nothing to it
        ({"example.com/gpu": 1}, {"cpu": 1}, []),  # with none of its own it can only borrow
        ({"example.com/gpu": 1}, {"cpu": 2}, [("lost-pod", "p")]),
    ],
)
def test_a_min_covers_only_the_resources_that_it_names(own, others, expected):
    quotas = [elastic_quota("default", own), elastic_quota("b", others)]
    waiting = refused(pod("p", 2, "1Gi"), "QuotaExceeded")
    assert at_end(Story(node("n", 8), *quotas, waiting)) == expected


def test_the_pool_leaves_out_the_quotas_that_do_not_name_the_resource():
    quotas = [elastic_quota(name, {"cpu": 1}) for name in ("default", "b")]
    outsider = [elastic_quota("c", {"memory": "1Gi"}), pod("big", 5, namespace="c", nodeName="n")]
    story = Story(node("n", 8), *quotas, *outsider, refused(pod("p", 2), "QuotaExceeded"))
    assert at_end(story) == [("lost-pod", "p")]


@pytest.mark.parametrize(("job", "expected"), [("first", []), ("second", PARTIAL)])
def test_a_succeeded_member_counts_only_for_its_own_run(job, expected):
    story = gang_with()
    for name in "abc":
        story.place(owned(member(name, "g"), "Job", "first"), "n")
    for name in "abc":
        story.change(name, status={"phase": "Succeeded"})
    story.place(owned(member("d", "g"), "Job", job), "n")
    story.commit()
    assert at_end(story) == expected and not excuses(story)


def test_a_succeeded_member_counts_while_one_that_ran_beside_it_runs():
    story = gang_with("a", "b", "c")
    story.change("a", status={"phase": "Succeeded"})
    assert at_end(story) == [] and not excuses(story)


def test_a_gang_is_evicted_whole_or_only_above_its_minimum():
    story = gang_with("a", "b", "c", "d")
    story.evict("d")
    assert at_end(story) == []
    story.evict("c")
    assert at_end(story) == PARTIAL
    story.evict("a")
    story.evict("b")
    assert at_end(story) == []


@pytest.mark.parametrize(
    ("second", "annotations", "first_leaves", "strays"),
    [
        ("one", {}, False, 1),
        ("one", {}, True, 0),
        ("two", {}, False, 0),
        ("two", {"kueue.x-k8s.io/podset-group-name": "tied"}, False, 1),
    ],
)
def test_each_controllers_pods_stay_in_one_rack(second, annotations, first_leaves, strays):
    story = Story(*(node(name, labels={"rack": name}) for name in "xy"), pod_group("g", 1))
    for name, job in (("x", "one"), ("y", second)):
        one = owned(member(name, "g"), "Job", job)
        required = {"kueue.x-k8s.io/podset-required-topology": "rack"}
        one["metadata"]["annotations"] = required | annotations
        story.add(one)
        story.change(name, spec={"nodeName": name})
        if first_leaves:
            story.delete(name)
    judged, found = EndState(story.history, story.profiles, None).gangs.check_topology()
    assert (judged, len(found)) == (2, strays)


HEAD, WORKER = {"role": "head"}, {"role": "worker"}


def in_gang(made, group="g"):
    made["metadata"].setdefault("labels", {})["scheduling.x-k8s.io/pod-group"] = group
    return made


def placed_together(*pods, zones):
    """In one write of the Lease, which lists them in this order."""
    story = Story(node("a", zone="a"), node("b", zone="b"), pod_group("g", len(pods)), lease())
    nodes = {each["metadata"]["name"]: zone for each, zone in zip(pods, zones, strict=True)}
    story.add(*pods)
    story.commit(**nodes)
    for name, zone in nodes.items():
        story.bind(name, zone)
    return story.at_bind()


@pytest.mark.parametrize(
    ("zones", "group", "of_head", "right"),
    [
        ("aa", "g", {}, True),
        ("ab", "g", {}, False),
        ("aa", "another", {}, False),
        ("aa", "g", {"affinity": pod_affinity(WORKER)}, False),
    ],
)
def test_a_worker_may_be_listed_before_the_head_that_it_needs(zones, group, of_head, right):
    worker = in_gang(pod("worker", labels=dict(WORKER), affinity=pod_affinity(HEAD)))
    head = in_gang(pod("head", labels=dict(HEAD), **of_head), group)
    assert placed_together(worker, head, zones=zones) == ([] if right else [("affinity", "worker")])


def workers(**spec):
    return [in_gang(pod(f"w{i}", labels=dict(WORKER), **spec)) for i in range(4)]


def test_members_that_need_each_other_may_not_split_into_pairs():
    found = placed_together(*workers(affinity=pod_affinity(WORKER)), zones="aabb")
    assert found == [("affinity", "w2")]


@pytest.mark.parametrize(("zones", "found"), [("aabb", []), ("aaab", [("skew", "w2")])])
def test_a_gangs_skew_is_judged_in_its_best_order(zones, found):
    members = workers(topologySpreadConstraints=[spread(WORKER)])
    assert placed_together(*members, zones=zones) == found


CRITICAL = {"priorityClassName": "system-node-critical"}
SYSTEM_CLASS = "its priority class system-node-critical is a system class"
IN_VOLCANO = {"scheduling.k8s.io/group-name": "g"}


@pytest.mark.parametrize(
    ("annotations", "spec", "message", "lost"),
    [
        (IN_VOLCANO, CRITICAL, SYSTEM_CLASS, False),
        (IN_VOLCANO, CRITICAL, "a plugin failed", True),
        (IN_VOLCANO, {}, SYSTEM_CLASS, True),
        (IN_VOLCANO, {"subGroupPolicy": [{}]}, "spec.subGroupPolicy: not supported", False),
        ({"berth/gang-size": "two"}, {}, "the annotation berth/gang-size must be a number", False),
        ({}, {}, "the annotation berth/gang-size must be a number", True),
    ],
)
def test_a_pod_that_is_refused_for_what_it_asks_is_in_no_queue(annotations, spec, message, lost):
    group = pod_group("g", 1) | {"kind": "Volcano PodGroup", "spec": {"minMember": 1} | spec}
    waiting = refused(pod("p", annotations=annotations), "SchedulerError")
    waiting["status"]["conditions"][0]["message"] = message
    assert Story(node("n"), group, waiting).at_end({}) == [("lost-pod", "p")] * lost


@pytest.mark.parametrize("reason", ["", "WaitingForGang"])
@pytest.mark.parametrize("provisioning", [True, False])
def test_members_wait_for_another_members_volume(provisioning, reason):
    volume, claim = disk("x")
    if provisioning:
        claim["metadata"]["annotations"] = {"volume.kubernetes.io/selected-node": "n"}
    worker = refused(member("w", "g"), reason) if reason else member("w", "g")
    story = Story(node("n"), volume, claim, pod_group("g", 2), in_gang(using("head", "x")), worker)
    assert (("lost-pod", "w") in story.at_end()) != provisioning
    assert ("lost-pod", "w") in story.at_end({"uid-head": "binding"})
