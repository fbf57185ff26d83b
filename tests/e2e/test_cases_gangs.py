"""Gangs and quotas on running replicas, with denied binds and leaders that die half-way."""

import pytest

from cluster.lab.sandbox.gangs import ELASTIC_QUOTA, POD_GROUP, elastic_quota, member, pod_group
from cluster.lab.sandbox.objects import namespace, node, owned, pod
from cluster.lab.sandbox.webhook import Webhook
from tests.e2e import storage
from tests.e2e.pair import installation, pair, routes
from tests.e2e.scene import held, priority_classes
from tests.reference.objects import annotations, dig
from tests.reference.volumes import SELECTED_NODE

__all__ = ["installation", "pair", "routes"]


def gang(scene, name, size, cpu=4, namespace="default", timeout=None, **fields):
    spec = {"scheduleTimeoutSeconds": timeout} if timeout else {}
    scene.api.create(pod_group(name, size, namespace, **spec))
    pods = [member(f"{name}{i}", name, cpu, namespace=namespace, **fields) for i in range(size)]
    scene.api.create_many(pods)
    return [each["metadata"]["name"] for each in pods]


def fleet(scene, count):
    scene.given(*(node(f"n{i}") for i in range(count)))


def on_nodes(scene, namespace="default"):
    pods = scene.api.list("Pod", namespace)
    return {each["metadata"]["name"] for each in pods if each["spec"].get("nodeName")}


def test_two_teams_take_turns(scene):
    fleet(scene, 12)
    scene.submit(member("early", "nothing"))
    scene.pending("early", "PodGroup default/nothing to exist", reason="WaitingForGang")
    first, second = gang(scene, "a", 8), gang(scene, "b", 8)
    for name in second:
        scene.pending(name, "needs 8 pods placed together, and only 4 would fit")
    scene.until(lambda: on_nodes(scene) == set(first), "the first gang alone")
    scene.until(lambda: scene.sandbox.commit_log()["format"] == 1, "a log that the release reads")
    for name in first:
        scene.api.delete("Pod", name)
    scene.until(lambda: on_nodes(scene) == set(second), "the second gang")


def test_one_annotation_makes_a_gang_of_a_controllers_pods(scene):
    def of_job(name, job, size):
        each = owned(pod(name, 4), "Job", job)
        each["metadata"]["annotations"] = {"berth/gang-size": size}
        return each

    fleet(scene, 2)
    scene.submit(of_job("odd", "other", "three"), of_job("a0", "a", "3"))
    scene.pending("odd", "must be a number of pods", reason="SchedulerError")
    scene.pending("a0", "Job gang default/a to have 3 members", reason="WaitingForGang")
    scene.api.delete("Pod", "odd")
    scene.submit(of_job("a1", "a", "3"), of_job("a2", "a", "3"))
    scene.pending("a2", "needs 3 pods placed together, and only 2 would fit")
    assert on_nodes(scene) == set()
    scene.given(node("n2"))
    scene.until(lambda: on_nodes(scene) == {"a0", "a1", "a2"}, "the whole gang")
    scene.api.patch("Pod", "a0", {"status": {"phase": "Succeeded"}}, subresource="status")
    scene.submit(of_job("a3", "a", "3"))
    scene.api.delete("Pod", "a1")
    scene.until(lambda: "a3" in on_nodes(scene), "a later pod, which counts the finished one")


def test_a_successor_finishes_a_gang_larger_than_the_window_before_others_get_its_room(scene, pair):
    scene.given(node("n1", 300, pods=999))
    pair.route.binds.close()
    names = gang(scene, "g", 300, cpu=1)
    scene.until(lambda: pair.route.in_flight, "the first binds")
    log = scene.sandbox.commit_log()
    assert (log["format"], log["groups"][0][1]) == (2, "PodGroup default/g")
    assert len(log["intents"]) < 300
    scene.api.bind(log["intents"][0][1], "n1")  # one lands
    pair.leader.freeze()
    scene.submit(*(pod(f"rival{i}", 1) for i in range(20)))
    pair.leader.kill()
    scene.until(lambda: on_nodes(scene) == set(names), "the whole gang and no rival")
    scene.until(lambda: not scene.sandbox.commit_log()["groups"], "the record to go")


def test_a_gang_with_a_denied_bind_keeps_its_room_and_is_then_rolled_back(scene, pair):
    fleet(scene, 3)
    scene.api.create(pod_group("g", 3, scheduleTimeoutSeconds=3))
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not you", names=["g2"]):
        scene.submit(*(held(member(f"g{i}", "g", 4)) for i in range(3)))
        scene.pending("g2", "not you", reason="SchedulerError")
        scene.submit(pod("rival", 4))
        scene.pending("rival", "3 Insufficient cpu")
        for name in ("g0", "g1"):
            scene.wait_evicted(name)
        assert scene.bound("rival")
        scene.pending("g2", "to have 3 members", reason="WaitingForGang")
    events = scene.api.list("Event", fieldSelector="involvedObject.name=g0,reason=RolledBack")
    assert "still short of 1 members" in events[0]["message"]
    scene.until(lambda: scene.metric("berth_groups_total", result="rolled_back"), "the count")


@pytest.mark.parametrize("size", [1, 2], ids=["a lone pod", "a gang"])
def test_a_preemptor_whose_bind_is_denied_keeps_the_room_that_it_evicted_for(scene, size):
    fleet(scene, size)
    scene.given(*priority_classes())
    scene.submit(*(held(pod(f"victim{i}", 4)) for i in range(size)))
    scene.until(lambda: len(on_nodes(scene)) == size, "the victims")
    high = {"priorityClassName": "high"}
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not you", names=["g0"]):
        failed = scene.metric("scheduler_schedule_attempts_total", result="error")
        gang(scene, "g", size, **high) if size > 1 else scene.submit(pod("g0", 4, **high))
        for i in range(size):
            scene.wait_evicted(f"victim{i}")
            scene.let_go(f"victim{i}")
        scene.pending("g0", "not you", reason="SchedulerError")
        scene.submit(pod("replacement", 4))
        scene.until(
            lambda: scene.metric("scheduler_schedule_attempts_total", result="error") > failed + 1,
            "a second denial",
        )
        scene.pending("replacement", "Insufficient cpu")
    assert scene.bound("g0")
    assert scene.pending("replacement")


def test_a_gang_that_is_rolled_back_twice_rests(scene):
    fleet(scene, 4)
    scene.api.create(pod_group("resting", 2, scheduleTimeoutSeconds=2))
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not you", names=["denied"]):
        scene.submit(member("denied", "resting", 4))
        for name in ("first", "second"):
            scene.submit(held(member(name, "resting", 4)))
            scene.wait_evicted(name)
        scene.until(lambda: not scene.metric("berth_open_groups"), "the second roll-back to end")
        scene.submit(member("third", "resting", 4))
        scene.pending("third", "rolled back 2 times in a row", reason="SchedulerError")
    assert scene.bound("third")


def test_a_gang_that_was_whole_once_is_not_rolled_back(scene):
    fleet(scene, 2)
    gang(scene, "g", 2, timeout=1)
    scene.until(lambda: len(on_nodes(scene)) == 2, "the gang")
    scene.until(lambda: not scene.metric("berth_open_groups"), "it to be seen whole")
    before = scene.metric("berth_groups_total", result="short")
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not you"):
        scene.api.delete("Pod", "g1")
        scene.submit(member("replacement", "g", 4))
        scene.until(
            lambda: scene.metric("berth_groups_total", result="short") > before, "a timeout"
        )
    assert not scene.is_terminating("g0")


def test_a_minimum_that_the_watch_has_not_shown_yet_still_counts(scene, pair):
    """Volcano 6010."""
    fleet(scene, 2)
    scene.api.create(pod_group("g", 2))
    scene.submit(member("g0", "g", 4))
    scene.pending("g0", "to have 2 members", reason="WaitingForGang")
    pair.route.group_watch.close()
    pair.route.hides_group_changes = True
    scene.api.patch(POD_GROUP, "g", {"spec": {"minMember": 3}})
    scene.submit(member("g1", "g", 4), member("g2", "g", 4))
    scene.pending("g1", "has just changed", reason="SchedulerError")
    pair.route.heal()
    scene.pending("g1", "needs 3 pods placed together")
    assert not on_nodes(scene)


def test_a_member_that_succeeded_counts_while_another_of_its_run_goes_on(scene):
    fleet(scene, 3)
    gang(scene, "g", 3)
    scene.until(lambda: len(on_nodes(scene)) == 3, "the gang")
    scene.set_status("Pod", "g0", {"phase": "Succeeded"})
    scene.set_status("Pod", "g1", {"phase": "Failed"})
    scene.submit(member("replacement", "g", 4))
    assert scene.bound("replacement")


def test_a_member_that_waits_for_its_volume_delays_every_bind(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.api.create(pod_group("g", 2))
    scene.submit(member("g0", "g"), member("g1", "g", volumes=storage.mounts("data")))
    scene.until(
        lambda: SELECTED_NODE in annotations(scene.api.get("PersistentVolumeClaim", "data")),
        "a node to be selected",
    )
    scene.settle()
    assert not on_nodes(scene)
    scene.given(storage.bound_pair("data", node="n1")[0])
    storage.complete_binding(scene.api, "data", "data")
    scene.until(lambda: len(on_nodes(scene)) == 2, "the gang")


def test_a_gang_nominates_every_member_and_evicts_another_whole(scene):
    scene.given(*priority_classes())
    fleet(scene, 3)
    scene.api.create(pod_group("low", 3))
    scene.submit(*(held(member(f"low{i}", "low", 4)) for i in range(3)))
    scene.until(lambda: len(on_nodes(scene)) == 3, "the first gang")
    names = gang(scene, "high", 2, priorityClassName="high")
    for i in range(3):
        scene.wait_evicted(f"low{i}")
    assert len({scene.nomination(name) for name in names} - {""}) == 2
    for i in range(3):
        scene.let_go(f"low{i}")
    scene.until(lambda: on_nodes(scene) == set(names), "the second gang")


def test_a_team_borrows_gives_back_and_sees_its_usage(scene):
    scene.given(namespace("a"), namespace("b"))
    fleet(scene, 4)
    for team in "ab":
        scene.api.create(elastic_quota(team, {"cpu": 8}, {"cpu": 16}))

    def used(team):
        return dig(scene.api.get(ELASTIC_QUOTA, team, team), "status.used.cpu")

    scene.until(lambda: used("a") == used("b") == "0", "the quotas to be known")
    scene.submit(
        *(pod(f"p{i}", 4, namespace="b", terminationGracePeriodSeconds=0) for i in range(5))
    )
    scene.pending("p4", "has too little left of its max of 16 cpu", "b", reason="QuotaExceeded")
    names = gang(scene, "g", 2, namespace="a")
    scene.until(lambda: on_nodes(scene, "a") == set(names), "the guaranteed gang")
    scene.until(lambda: used("a") == used("b") == "8", "the usage to be written")
    assert len(on_nodes(scene, "b")) == 2


def test_a_repeated_refusal_costs_no_request_for_each_member(scene):
    def writes():
        return scene.metric("rest_client_requests_total", method="PATCH") + scene.metric(
            "rest_client_requests_total", method="POST"
        )

    def refusals():
        return scene.metric("berth_group_attempts_total", result="refused")

    def events():
        return scene.api.list("Event", fieldSelector="reason=FailedScheduling")

    fleet(scene, 1)
    names = gang(scene, "big", 16)
    for name in names:
        scene.pending(name, "needs 16 pods placed together")
    scene.until(lambda: {e["involvedObject"]["name"] for e in events()} >= set(names), "events")
    before = writes()
    for round in range(3):
        tried = refusals()
        scene.label("Pod", names[0], {"round": str(round)})  # a change to a member wakes the gang
        scene.until(lambda: refusals() > tried, "another attempt")  # noqa: B023
    scene.until(lambda: any("series" in each for each in events()), "the series")
    assert writes() - before <= 1
