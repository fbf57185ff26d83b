"""Preemption and nominations on a running Berth."""

import pytest

from cluster.lab.sandbox.objects import (
    namespace,
    node,
    pod,
    pod_anti_affinity,
    priority_class,
    spread,
    taint,
)
from tests.e2e.scene import held, priority_classes
from tests.reference.objects import condition

APP = {"app": "x"}


@pytest.fixture(autouse=True)
def priorities(scene):
    scene.given(*priority_classes())


def preempt_for_high(scene):
    """On a full node, "high" evicts "victim", which stays terminating; "small" waits too."""
    scene.given(node("n1", 2), held(pod("victim", 2, nodeName="n1")))
    scene.submit(pod("high", 2, priorityClassName="high"))
    scene.wait_nominated("high", "n1")
    scene.wait_evicted("victim")
    scene.submit(pod("small", 1))
    scene.pending("small", "Insufficient cpu")


def test_a_victim_is_told_why_it_goes(scene):
    preempt_for_high(scene)
    told = condition(scene.pod("victim"), "DisruptionTarget")
    assert (told["status"], told["reason"]) == ("True", "PreemptionByScheduler")
    assert told["message"] == "berth: preempting to accommodate a higher priority pod"
    [event] = scene.until(
        lambda: scene.api.list("Event", fieldSelector="reason=Preempted"), "an event"
    )
    uid = scene.pod("high")["metadata"]["uid"]
    assert event["message"].startswith(f"Preempted by pod {uid} on node n1. Cause: preemption (")


def test_nominated_room_is_kept_for_the_preemptor(scene):
    preempt_for_high(scene)
    scene.let_go("victim")
    assert scene.bound("high") == "n1"
    assert scene.placements() == {"n1": 1, None: 1}


def test_nominated_room_is_freed_when_the_preemptor_is_deleted(scene):
    preempt_for_high(scene)
    scene.api.delete("Pod", "high")
    assert scene.placements() == {"n1": 1, None: 1}
    scene.let_go("victim")
    assert scene.bound("small") == "n1"


def test_deleting_a_nominated_pod_wakes_those_that_it_kept_out(scene):
    scene.given(node("n1"), held(pod("victim", 2, nodeName="n1")))
    scene.submit(pod("high", 4, priorityClassName="high"))
    scene.wait_nominated("high", "n1")
    scene.submit(pod("small", 1))
    scene.pending("small", "Insufficient cpu")
    scene.api.delete("Pod", "high")
    assert scene.bound("small") == "n1"


def test_a_preemptor_evicts_no_more_while_its_victims_terminate(scene):
    preempt_for_high(scene)
    scene.given(node("n2", 2, unschedulable=True), pod("bystander", 2, nodeName="n2"))
    scene.settle()
    scene.change_node("n2", unschedulable=False)
    scene.submit(pod("passer-by", None, nodeName="n1"))
    scene.api.delete("Pod", "passer-by")
    scene.settle()
    assert scene.nomination("high") == "n1"
    assert not scene.is_terminating("bystander")


def nominate_medium(scene):
    scene.given(node("n1"), held(pod("low", 2, nodeName="n1", priorityClassName="low")))
    scene.submit(pod("medium", 3, priorityClassName="medium"))
    scene.wait_nominated("medium", "n1")
    scene.wait_evicted("low")


def test_a_nomination_that_can_no_longer_succeed_is_cleared(scene):
    nominate_medium(scene)
    scene.submit(pod("high", "1500m", priorityClassName="high"))
    assert scene.bound("high") == "n1"
    scene.let_go("low")
    scene.submit(pod("late", 2, priorityClassName="low"))
    scene.wait_nominated("medium", "")
    assert scene.bound("late") == "n1"


@pytest.mark.parametrize("others", [[], ["tiny"]], ids=["the last node", "one of two"])
def test_a_nomination_is_cleared_when_its_node_is_deleted(scene, others):
    scene.given(*(node(name, 1) for name in others))
    nominate_medium(scene)
    scene.api.delete("Node", "n1")
    scene.wait_nominated("medium", "")
    scene.pending("medium")


def test_a_higher_preemptor_takes_over_a_nomination(scene):
    nominate_medium(scene)
    scene.submit(pod("high", 3, priorityClassName="high"))
    scene.wait_nominated("high", "n1")
    scene.wait_nominated("medium", "")
    scene.let_go("low")
    assert scene.bound("high") == "n1"


def guard_a_pod(scene):
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "everything", "namespace": "guarded"},
        "spec": {"selector": {}, "maxUnavailable": 0},
        "status": {"disruptionsAllowed": 0},
    }
    scene.given(namespace("guarded"), budget, node("n1", 1))
    scene.submit(pod("guarded", 1, namespace="guarded", nodeName="n1"))


def test_a_budget_with_an_empty_selector_guards_even_unlabelled_pods(scene):
    guard_a_pod(scene)
    scene.given(node("n2", 1), pod("unguarded", 1, nodeName="n2", priorityClassName="low"))
    scene.submit(pod("high", 1, priorityClassName="high"))
    scene.wait_nominated("high", "n2")
    scene.wait_evicted("unguarded")
    assert not scene.is_terminating("guarded", "guarded")


def test_a_budget_is_broken_when_there_is_no_other_way(scene):
    guard_a_pod(scene)
    scene.submit(pod("high", 1, priorityClassName="high"))
    scene.wait_evicted("guarded", "guarded")


def test_a_pod_that_never_preempts_evicts_nothing(scene):
    scene.given(priority_class("polite", 1000, preemptionPolicy="Never"))
    scene.given(node("n1"), pod("tenant", 4, nodeName="n1"))
    scene.submit(pod("polite", 1, priorityClassName="polite"))
    scene.pending("polite", "preemption: not eligible due to preemptionPolicy=Never.")
    assert not scene.is_terminating("tenant")


def test_a_nominated_pod_repels_by_its_anti_affinity(scene):
    scene.given(node("n1"), held(pod("victim", 4, nodeName="n1")))
    scene.submit(pod("high", 1, priorityClassName="high", affinity=pod_anti_affinity(APP)))
    scene.wait_nominated("high", "n1")
    scene.submit(pod("unwelcome", None, labels=APP))
    scene.pending("unwelcome", "existing pods anti-affinity")


def test_evicting_a_terminating_pod_is_not_taken_to_lower_skew(scene):
    scene.given(node("n1", zone="a"), node("n2", zone="b", taints=[taint("closed")]))
    scene.submit(
        pod("staying", labels=APP, nodeName="n1", priorityClassName="high"),
        held(pod("leaving", labels=APP, nodeName="n1")),
    )
    scene.api.delete("Pod", "leaving")
    spreading = {"labels": APP, "topologySpreadConstraints": [spread(APP)]}
    scene.submit(pod("p", priorityClassName="medium", **spreading))
    assert "topology spread" in scene.pending("p").partition("preemption:")[2]
    assert scene.nomination("p") == ""
