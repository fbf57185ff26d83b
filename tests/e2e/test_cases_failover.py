"""Late binds, late watches and changes of leader. Two replicas run, each behind a fault proxy."""

import pytest

from cluster.lab.sandbox.objects import HOSTNAME, node, pod, priority_class
from tests.e2e.pair import LOCK_TTL, installation, pair, routes
from tests.e2e.scene import CACHE_SIZE, held, priority_classes

ATTEMPTS = "scheduler_schedule_attempts_total"
__all__ = ["installation", "pair", "routes"]


def hold_bind(scene, pair, made):
    pair.route.binds.close()
    scene.submit(made)
    scene.until(lambda: made["metadata"]["name"] in pair.route.in_flight, "the bind to be sent")


def release_binds(scene, pair):
    pair.route.binds.open()
    scene.until(lambda: not pair.route.in_flight, "the binds to be answered")


def contend(scene, pair):
    """The bind of "first" is on its way, and "rival" would take its room if it could."""
    scene.given(priority_class("polite", 100, preemptionPolicy="Never"), node("n1"))
    hold_bind(scene, pair, pod("first", 3))
    scene.submit(pod("rival", 3, priorityClassName="polite"))
    scene.pending("rival", "Insufficient cpu")


def test_a_late_bind_misses_a_pod_recreated_under_the_same_name(scene, pair):
    scene.given(node("n1"), node("n2"))
    hold_bind(scene, pair, pod("web-0", 4, nodeSelector={HOSTNAME: "n1"}))
    scene.api.delete("Pod", "web-0")
    gate = [{"name": "example.com/wait"}]
    scene.submit(pod("web-0", 4, nodeSelector={HOSTNAME: "n2"}, schedulingGates=gate))
    scene.api.patch("Pod", "web-0", {"spec": {"schedulingGates": None}})
    scene.until(lambda: len(pair.route.in_flight) == 2, "both binds to be sent")
    release_binds(scene, pair)
    assert scene.bound("web-0") == "n2"
    assert pair.route.bind_statuses == {201: 1, 409: 1}
    scene.submit(pod("next", 4))
    assert scene.bound("next") == "n1"


def test_a_relist_that_shows_a_new_uid_moves_the_pods_room(scene, pair):
    scene.given(node("n1"), node("n2"), pod("web-0", 4, nodeName="n1"))
    scene.wait_seen("Pod", "Node", replica=pair.standby)
    pair.standby_route.pod_watch.close()
    scene.api.delete("Pod", "web-0")
    scene.submit(pod("web-0", 4, nodeName="n2"), pod("witness", None, nodeName="n2"))
    pair.standby_route.expires_pod_watch = True
    pair.standby_route.pod_watch.open()
    scene.wait_seen("Pod", replica=pair.standby)
    assert not pair.standby_route.expires_pod_watch

    pair.leader.kill()
    scene.submit(pod("next", 4))
    assert scene.bound("next") == "n1"


def test_a_new_leader_catches_up_with_binds_that_it_has_not_seen(scene, pair):
    contend(scene, pair)
    scene.submit(pod("witness", None, nodeName="n1"))
    scene.wait_seen("Pod", replica=pair.standby)
    pair.standby_route.pod_watch.close()
    release_binds(scene, pair)
    assert scene.bound("first") == "n1"
    scene.until(lambda: not scene.sandbox.commit_log()["intents"], "the intent to be closed")

    attempts = pair.standby.metrics().value(ATTEMPTS)
    pair.leader.kill()
    scene.until(lambda: pair.standby.metrics().value(ATTEMPTS) > attempts, "an attempt")
    pair.standby_route.pod_watch.open()
    assert scene.placements() == {"n1": 2, None: 1}


def test_bound_pods_count_when_they_are_listed_before_their_node(scene, pair):
    scene.given(node("n1"), pod("first", 3, nodeName="n1"))
    pair.standby_route.node_reads.close()
    pair.standby.restart()
    pair.leader.kill()
    scene.submit(pod("second", 3))

    def has_pods():
        try:
            return pair.standby.metrics().value(CACHE_SIZE, type="pods")
        except ConnectionError:
            return False

    scene.until(has_pods, "the pods to be listed")
    assert not pair.standby.is_ready()
    pair.standby_route.node_reads.open()
    scene.pending("second", "1 Insufficient cpu")


@pytest.mark.parametrize("fault", ["paused", "lock deleted"])
def test_the_bind_of_a_deposed_leader_is_refused(scene, pair, fault):
    contend(scene, pair)
    version = scene.pod("first")["metadata"]["resourceVersion"]
    if fault == "paused":
        pair.leader.freeze()
    else:
        scene.sandbox.redis_servers.client().delete(scene.sandbox.key("lock"))
    scene.until(
        lambda: scene.pod("first")["metadata"]["resourceVersion"] != version,
        "the next term's fence",
    )
    pair.leader.thaw()
    release_binds(scene, pair)
    assert pair.route.bind_statuses[409] >= 1
    scene.until(lambda: scene.placements()["n1"], "one of the two to be bound")
    assert scene.placements() == {"n1": 1, None: 1}


def test_a_reservation_outlasts_a_lost_reply_and_a_late_watch(scene, pair):
    contend(scene, pair)
    pair.route.pod_watch.close()
    pair.route.loses_replies = True
    pair.route.binds.open()
    assert scene.bound("first") == "n1"
    scene.until(
        lambda: (
            scene.metric("berth_oldest_intent_age_seconds") > 2 * LOCK_TTL
            or scene.sandbox.leader() is not pair.leader
        ),
        "the intent to outlive the lock's TTL",
    )
    pair.route.loses_replies = False
    scene.given(node("n2", 3))  # wakes the rival, which would prefer n1 if that looked empty
    assert scene.bound("rival") == "n2"


def test_nominated_room_is_kept_across_a_failover(scene, pair):
    scene.given(*priority_classes(), node("n1"), held(pod("victim", 2, nodeName="n1")))
    scene.submit(pod("high", 4, priorityClassName="high"))
    scene.wait_nominated("high", "n1")
    scene.wait_evicted("victim")

    pair.leader.kill()
    scene.submit(pod("small", 1))  # would fit beside the victim, but for the nomination
    scene.pending("small", "Insufficient cpu")
    assert scene.nomination("high") == "n1"
    scene.let_go("victim")
    assert scene.bound("high") == "n1"
    assert scene.placements() == {"n1": 1, None: 1}


def test_a_node_removed_in_the_middle_of_a_batch_loses_no_pod(scene, pair):
    scene.given(node("n1"), node("n2"))
    pair.route.binds.close()
    scene.api.create_many(pod(f"early-{i}", 1) for i in range(6))
    scene.until(lambda: len(pair.route.in_flight) == 6, "the binds to be sent")
    scene.api.delete("Node", "n1")
    scene.wait_seen("Node")
    scene.submit(pod("late-0", 1), pod("late-1", 1))
    scene.pending("late-1", "0/1 nodes are available: 1 Insufficient cpu")
    release_binds(scene, pair)
    # As with kube-scheduler, binds already sent go through; the pod garbage collector follows.
    assert scene.placements() == {"n1": 3, "n2": 4, None: 1}

    scene.given(node("n1"))
    assert scene.bound("late-1") == "n1"
    scene.submit(pod("one-too-many", 1))
    scene.pending("one-too-many", "2 Insufficient cpu")
