"""Each check of the end state can fail, and the near miss beside it passes."""

import pytest

from cluster.lab.sandbox.objects import (
    ZONE,
    node,
    pod,
    pod_affinity,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.cluster.lab.audit.story import Story, disk, lease, refused, using, volume_limit

WEB = {"app": "web"}
A, B = node("a", 4, zone="a"), node("b", 0, zone="b")  # only a has room
SICK = node("a") | {"status": A["status"] | {"conditions": [{"type": "Ready", "status": "False"}]}}
IN_B = {"required": {"nodeSelectorTerms": [{"matchExpressions": [
    {"key": ZONE, "operator": "In", "values": ["b"]}
]}]}}  # fmt: skip
PROVISIONING = disk("x")[1]
PROVISIONING["metadata"]["annotations"] = {"volume.kubernetes.io/selected-node": "a"}


def web_on(where, **spec):
    return pod("old", None, labels=WEB, nodeName=where, **spec)


def spreading():
    return pod("p", labels=WEB, topologySpreadConstraints=[spread(WEB)])


# What is there, an Unschedulable pod, and whether it would fit on node a.
FITS = {
    "exactly": ([pod("old", 3, nodeName="a")], pod("p", 1), True),
    "not quite": ([pod("old", 3, nodeName="a")], pod("p", "1001m"), False),
    "absurd request": ([], pod("p", memory="50E"), False),
    "taint": ([node("a", taints=[taint("t")])], pod("p"), False),
    "not ready": ([SICK], pod("p"), False),
    "selector": ([], pod("p", nodeSelector={ZONE: "b"}), False),
    "port free": ([web_on("b", host_port=80)], pod("p", host_port=80), True),
    "port taken": ([web_on("a", host_port=80)], pod("p", host_port=80), False),
    "avoids b": ([web_on("b")], pod("p", affinity=pod_anti_affinity(WEB)), True),
    "avoids a": ([web_on("a")], pod("p", affinity=pod_anti_affinity(WEB)), False),
    "is avoided": ([web_on("a", affinity=pod_anti_affinity(WEB))], pod("p", labels=WEB), False),
    "needs a": ([web_on("a")], pod("p", affinity=pod_affinity(WEB)), True),
    "needs b": ([web_on("b")], pod("p", labels=WEB, affinity=pod_affinity(WEB)), False),
    "first of a group": ([], pod("p", labels=WEB, affinity=pod_affinity(WEB)), True),
    "evens the spread": ([web_on("b")], spreading(), True),
    "skews the spread": ([web_on("a")], spreading(), False),
    "promised to an equal": ([refused(pod("big", 5), nominatedNodeName="a")], pod("p"), False),
    "promised to a lesser": (
        [refused(pod("big", 5), nominatedNodeName="a")],
        pod("p", priority=1),
        True,
    ),
    "held while a volume is provisioned": ([PROVISIONING, using("old", "x")], pod("p"), False),
    "a claim that no pod waits for": ([PROVISIONING], pod("p"), True),
    "bound volume": (disk("x"), using("p", "x"), True),
    "missing claim": ([], using("p", "x"), False),
    "volume in b": (disk("x", nodeAffinity=IN_B), using("p", "x"), False),
    "volume limit": ([*disk("x"), volume_limit("a", 0)], using("p", "x"), False),
    "exclusive claim": (
        [*disk("x", ["ReadWriteOncePod"]), using("old", "x", nodeName="a")],
        using("p", "x"),
        False,
    ),
}


@pytest.mark.parametrize(("given", "pending", "fits"), FITS.values(), ids=FITS)
def test_an_unschedulable_pod_must_not_fit(given, pending, fits):
    story = Story(A, B, *given, refused(pending))
    assert story.at_end() == ([("would-fit", "p")] if fits else [])


BIG = refused(pod("p", 5))
INTENT = lease([["default", "p", "uid-p", 1, "a"]])

# What is there, the UIDs in Redis (None: not read), and the violation.
STATES = {
    "over allocatable": ([pod("p", 5, nodeName="a")], None, ("overcommit", "a")),
    "never considered": ([pod("p", 5)], None, ("lost-pod", "p")),
    "stuck on an error": ([refused(pod("p"), "SchedulerError")], None, ("lost-pod", "p")),
    "gated": ([pod("p", schedulingGates=[{"name": "g"}])], [], None),
    "someone else's": ([pod("p", scheduler="other")], [], None),
    "parked": ([BIG], ["uid-p"], None),
    "in no queue": ([BIG], [], ("lost-pod", "p")),
    "queued though bound": ([pod("p", nodeName="a")], ["uid-p"], ("queue-left", "p")),
    "queued though gone": ([], ["uid-p"], ("queue-left", "uid-p")),
    "intent": ([pod("p", nodeName="a"), INTENT], None, ("intent-left", "p")),
}


@pytest.mark.parametrize(("given", "uids", "found"), STATES.values(), ids=STATES)
def test_end_state(given, uids, found):
    queued = None if uids is None else dict.fromkeys(uids, "active")
    assert Story(A, B, *given).at_end(queued) == ([found] if found else [])


def test_a_node_that_shrank_is_not_the_schedulers_fault():
    story = Story(A, pod("p", 3, nodeName="a"))
    story.add(node("a", 1))
    assert story.at_end() == []
