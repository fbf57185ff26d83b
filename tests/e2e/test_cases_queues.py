"""Queues, backfill and moves, under the chart's roles."""

import pytest

from cluster.lab.sandbox.objects import namespace, node, owned, pod
from cluster.lab.sandbox.queues import (
    GROUP_NAME,
    MOVABLE,
    QUEUE,
    QUEUE_NAME,
    RUN_SECONDS,
    annotated,
    pod_group,
    queue,
    team,
)
from tests.e2e.pair import pair, routes, start_pair
from tests.e2e.scene import held
from tests.reference.objects import dig
from tests.support.devices import allocated, claim, device_class, offer, user, wanting

__all__ = ["pair", "routes"]

CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- pluginConfig:
  - {name: FairShare, args: {minRunSeconds: 0}}
  - {name: Defragmentation, args: {afterSeconds: 0, minRunSeconds: 0}}
  - {name: Coscheduling, args: {keepRoomAfterSeconds: 1}}
"""
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


@pytest.fixture(scope="module")
def installation(module_sandbox, routes, tmp_path_factory):
    config = tmp_path_factory.mktemp("queues") / "config.yaml"
    config.write_text(CONFIG)
    return start_pair(module_sandbox, routes, f"--config={config}")


def status(scene, name):
    return scene.api.get(QUEUE, name).get("status", {})


def given_queues(scene, *queues):
    """The leader knows a queue once it has opened it."""
    for each in queues:
        scene.api.create(each)
    for name in (each["metadata"]["name"] for each in queues):
        scene.until(lambda n=name: status(scene, n).get("state") == "Open", f"{name} to open")


def terminating(scene):
    pods = scene.api.list("Pod")
    return {each["metadata"]["name"] for each in pods if "deletionTimestamp" in each["metadata"]}


def event(scene, name, reason):
    def notes():
        return scene.api.list("Event", fieldSelector=f"involvedObject.name={name},reason={reason}")

    return "\n".join(sorted(each["message"] for each in scene.until(notes, f"{reason} on {name}")))


def test_a_queue_takes_back_its_share_and_no_more(scene):
    scene.given(node("n", 4), team("a"), team("b"))
    given_queues(
        scene, queue("all"), *(queue(name, {"cpu": 2}, parent="all") for name in ("a", "b"))
    )
    for name in ("a0", "a1", "a2", "a3"):
        scene.submit(pod(name, 1, namespace="a"))
        scene.bound(name, "a")
    scene.until(lambda: status(scene, "a").get("allocated", {}).get("cpu") == "4", "its use")

    scene.api.create(pod_group("pair", 2, "b", queue="b"))
    scene.submit(*(annotated(pod(n, 1, namespace="b"), {GROUP_NAME: "pair"}) for n in ("b0", "b1")))
    scene.until(lambda: terminating(scene) == {"a2", "a3"}, "the borrowers to be evicted")
    scene.until(lambda: status(scene, "b").get("pending") == 1, "the group to be counted")
    for name in ("a2", "a3"):
        scene.api.delete("Pod", name, "a")
    scene.submit(pod("a4", 1, namespace="a"), pod("b2", 1, namespace="b"))
    assert scene.bound("b0", "b") == scene.bound("b1", "b") == "n"
    assert scene.placements() == {"n": 4, None: 2}
    assert not terminating(scene)

    def shown():
        found = [status(scene, name) for name in ("all", "a", "b")]
        return [dig(each, "allocated.cpu") for each in found], found[2].get("running")

    scene.until(lambda: shown() == (["4", "2", "2"], 1), "the status to follow")


def test_a_queue_refuses_a_namespace_until_it_lists_it(scene):
    scene.given(node("n"), namespace("guest"))
    given_queues(scene, queue("dept", namespaces=["staff"]), queue("a", parent="dept"))
    scene.submit(annotated(pod("p", namespace="guest"), {QUEUE_NAME: "a"}))
    scene.pending("p", "Queue dept does not list the namespace guest", "guest", "QuotaExceeded")
    listed = {"annotations": {"berth/namespaces": "staff, guest"}}
    scene.api.edit(QUEUE, "dept", lambda found: found["metadata"].update(listed))
    scene.bound("p", "guest")


def test_a_malformed_queue_stops_only_its_subtree(scene):
    scene.given(node("n"), team("below"), team("beside"))
    faulty = queue("faulty", guarantee={"cpu": 2}, capability={"cpu": 1})
    given_queues(scene, faulty, queue("below", parent="faulty"), queue("beside"))
    scene.submit(pod("p", namespace="below"), pod("p", namespace="beside"))
    scene.pending("p", "Queue faulty: spec.guarantee.resource.cpu", "below", "QuotaExceeded")
    scene.bound("p", "beside")
    scene.api.edit(QUEUE, "faulty", lambda found: found["spec"].pop("capability"))
    scene.bound("p", "below")


def runs(name, cpu, seconds, **spec):
    return annotated(pod(name, cpu, namespace="a", **spec), {RUN_SECONDS: str(seconds)})


def test_only_a_pod_that_ends_in_time_may_use_kept_room(scene):
    scene.given(node("n", 8), team("a"))
    given_queues(scene, queue("a"))
    scene.submit(runs("running", 4, 3600, nodeName="n"), pod("large", 8, namespace="a"))
    scene.pending("large", "It starts by", "a")
    scene.submit(runs("long", 1, 4000), runs("senseless", 1, "1h"), runs("short", 1, 3000))
    scene.bound("short", "a")
    assert scene.placements() == {"n": 2, None: 3}
    assert f"{RUN_SECONDS} is ignored" in event(scene, "senseless", "Ignored")
    for name in ("running", "short"):
        scene.api.delete("Pod", name, "a")
    scene.bound("large", "a")


def test_a_new_leader_keeps_the_promised_room(scene):
    scene.given(node("n", 8), team("a"))
    given_queues(scene, queue("a"))
    scene.submit(runs("running", 4, 3600, nodeName="n"), pod("large", 8, namespace="a"))
    scene.pending("large", "It starts by", "a")
    scene.submit(pod("endless", 1, namespace="a"))
    scene.pending("endless", namespace="a")
    leader = scene.sandbox.wait_leader()
    leader.kill()
    scene.sandbox.wait_leader(leader)
    leader.restart()
    scene.submit(runs("short", 1, 3000))
    scene.bound("short", "a")
    assert scene.placements() == {"n": 2, None: 2}
    leader.wait_ready()


def replica(name, cpu, controller, **spec):
    made = annotated(pod(name, cpu, labels={"app": controller}, **spec), {MOVABLE: "true"})
    return owned(held(made), "ReplicaSet", controller, "apps/v1")


def fragmented(scene, controllers=("web", "api")):
    """Four CPUs are free on n1 once `first` has gone to n2, and `second` to n3."""
    fixed = {"n1": 4, "n2": 6, "n3": 7}
    scene.given(namespace("other"), *(node(name, 8) for name in fixed))
    scene.submit(*(pod(f"fixed-{name}", cpu, nodeName=name) for name, cpu in fixed.items()))
    for name, cpu, controller in zip(("first", "second"), (2, 1), controllers, strict=True):
        scene.given(replica(name, cpu, controller, nodeName="n1") | {"status": READY})


def plan(scene):
    return scene.sandbox.commit_log()["moves"]


def test_a_controllers_pods_move_one_after_the_other(scene, pair):
    moved_before = scene.metric("berth_evictions_total", cause="move")
    fragmented(scene, ("web", "web"))
    scene.submit(pod("large", 4, namespace="other"))
    scene.wait_evicted("first")
    assert dig(scene.pod("large", "other"), "status.nominatedNodeName") == "n1"
    assert plan(scene)
    scene.let_go("first")
    scene.submit(pod("newcomer", 1), replica("first-again", 2, "web"))
    assert scene.bound("first-again") == "n2"
    scene.settle()
    assert not terminating(scene)

    scene.set_status("Pod", "first-again", READY)
    scene.wait_evicted("second")
    scene.submit(replica("second-again", 1, "web"))
    assert scene.bound("second-again") == "n3"
    scene.let_go("second")
    assert scene.bound("large", "other") == "n1"
    scene.pending("newcomer")
    scene.until(lambda: not plan(scene), "the record to go")
    assert (pair.route.evicted, pair.route.deleted) == (["first", "second"], [])
    told = event(scene, "first", "Moved")
    assert "from node n1" in told
    assert "replacement on n2" in told
    assert "large" not in told
    assert scene.metric("berth_evictions_total", cause="move") == moved_before + 2
    assert event(scene, "large", "OpeningRoom").splitlines() == [
        "Moving a pod of another namespace from n1 to n2.",
        "Moving a pod of another namespace from n1 to n3.",
    ]


def given_a_budget_of_one(scene):
    allowing = {"observedGeneration": 1, "currentHealthy": 1, "disruptionsAllowed": 1}
    scene.given(
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": "web"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": 1},
            "status": allowing,
        }
    )
    scene.settle()


def test_a_plan_outlasts_a_budget_that_has_yet_to_count_the_replacement(scene, pair):
    fragmented(scene, ("web", "web"))
    given_a_budget_of_one(scene)
    scene.submit(pod("large", 4))
    scene.wait_evicted("first")
    scene.let_go("first")
    scene.submit(replica("first-again", 2, "web"))
    scene.bound("first-again")
    scene.set_status("Pod", "first-again", READY)
    scene.until(lambda: pair.route.evicted.count("second") > 1, "it to ask again")
    assert not terminating(scene)

    scene.set_status("PodDisruptionBudget", "web", {"disruptionsAllowed": 1})
    scene.wait_evicted("second")
    scene.submit(replica("second-again", 1, "web"))
    scene.let_go("second")
    assert scene.bound("large") == "n1"
    scene.until(lambda: not plan(scene), "the record to go")


def test_a_budgets_refusal_ends_the_plan_and_frees_its_room(scene, pair):
    fragmented(scene)
    given_a_budget_of_one(scene)
    pair.route.hold_deletes(after=0)
    scene.submit(pod("large", 4))
    scene.until(lambda: pair.route.evicted, "the first eviction")
    scene.set_status("PodDisruptionBudget", "web", {"disruptionsAllowed": 0})
    pair.route.deletes.open()

    assert "disruption budget" in event(scene, "large", "MovesStopped")
    scene.wait_nominated("large", "")
    scene.until(lambda: not plan(scene), "the record to go")
    scene.submit(pod("newcomer", 2))
    assert scene.bound("newcomer") == "n2"
    assert pair.route.evicted == ["first"]
    assert not terminating(scene)


def test_a_successor_finishes_the_moves_and_evicts_no_pod_twice(scene, pair):
    fragmented(scene)
    pair.route.hold_deletes(after=1)
    scene.submit(pod("large", 4))
    scene.until(lambda: pair.route.evicted == ["first", "second"], "the second eviction to be held")
    scene.let_go("first")
    event(scene, "first", "Moved")
    [told] = scene.api.list("Event", fieldSelector="involvedObject.name=first,reason=Moved")
    scene.api.delete("Event", told["metadata"]["name"])  # as if the leader had not lived to tell
    pair.leader.kill()
    scene.submit(pod("newcomer", 1))
    assert scene.sandbox.wait_leader(other_than=pair.leader) is pair.standby
    assert "replacement on n2" in event(scene, "first", "Moved")

    scene.wait_evicted("second")
    scene.pending("newcomer")
    scene.submit(replica("first-again", 2, "web"), replica("second-again", 1, "api"))
    assert (scene.bound("first-again"), scene.bound("second-again")) == ("n2", "n3")
    scene.let_go("second")
    assert scene.bound("large") == "n1"
    scene.until(lambda: not plan(scene), "the record to go")
    assert (pair.standby_route.evicted, pair.standby_route.deleted) == (["second"], [])


def test_a_queue_takes_back_devices_and_a_new_leader_waits_for_their_claims(scene):
    def submit(namespace, name, count=1):
        made = claim(name, wanting(count=count))
        made["metadata"]["namespace"] = namespace
        scene.given(made)
        scene.submit(user(name, namespace=namespace))

    def deallocate(name):
        """As Kubernetes' controller would, of which the sandbox has none."""
        scene.set_status("ResourceClaim", name, {"allocation": None, "reservedFor": None}, "b")

    scene.given(node("n"), device_class(), offer("n", "w", "x", "y", "z"), team("a"), team("b"))
    given_queues(scene, *(queue(name, {"deviceclass/gpu": 2}) for name in ("a", "b")))
    for name in ("b0", "b1", "b2", "b3"):
        submit("b", name)
        scene.bound(name, "b")
    submit("a", "train", 2)
    scene.until(lambda: terminating(scene) == {"b2", "b3"}, "the borrowers to be evicted")
    for name in ("b2", "b3"):
        scene.api.delete("Pod", name, "b")
    scene.sandbox.berth("step-down")
    deallocate("b2")
    submit("b", "b4")
    scene.pending("b4", "cannot allocate all claims", "b")
    assert not terminating(scene)

    deallocate("b3")
    assert scene.bound("train", "a") == "n"
    given = [device for each in scene.api.list("ResourceClaim") for device in allocated(each)]
    assert sorted(given) == ["n/w", "n/x", "n/y", "n/z"] and not terminating(scene)
