"""Policies, webhooks and bugs that trouble some pods. The others must not notice."""

import contextlib
import sys

import pytest

from cluster.lab.sandbox.api import ApiError
from cluster.lab.sandbox.devices import FINALIZER
from cluster.lab.sandbox.gangs import member, pod_group
from cluster.lab.sandbox.objects import HOSTNAME, namespace, node, pod
from cluster.lab.sandbox.webhook import Webhook
from tests.e2e import faulty_leader, storage
from tests.e2e.scene import priority_classes
from tests.reference.objects import annotations, condition
from tests.reference.volumes import SELECTED_NODE
from tests.support import devices

WINDOW = 16
ALLOWANCE = 24
HELD = 60  # seconds; the test releases the webhook long before
LOCKED = {"locked": "true"}
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@pytest.fixture(scope="module")
def installation(module_sandbox):
    command = [sys.executable, faulty_leader.__file__]
    module_sandbox.start_replica("r", f"--max-intents={WINDOW}", command=command).wait_ready()
    return module_sandbox


def with_full_annotations(made):
    made["metadata"]["annotations"] = {LAST_APPLIED: "x" * (256 * 1024 - len(LAST_APPLIED))}
    return made


@contextlib.contextmanager
def policy(scene, resource, expression, refused_request, group=""):
    """A ValidatingAdmissionPolicy, in force once it refuses the request."""

    def is_refused():
        try:
            refused_request()
        except ApiError as error:
            return "ValidatingAdmissionPolicy" in str(error)
        return False

    rule = {
        "apiGroups": [group],
        "apiVersions": ["v1"],
        "operations": ["*"],
        "resources": [resource],
    }
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": expression}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": "p", "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        scene.api.create({"kind": kind, "metadata": {"name": "p"}, "spec": spec})
    scene.until(is_refused, "the policy to be in force")
    yield
    for kind in specs:
        scene.api.delete(kind, "p")
    scene.until(lambda: not is_refused(), "the policy to be lifted")


def lose_the_lease(scene, *pods):
    """The pods are pending when the next term finds the log gone."""
    replica = scene.sandbox.replicas["r"]
    replica.kill()
    scene.api.delete("Lease", "berth", "kube-system")
    scene.sandbox.redis_servers.client().delete(scene.sandbox.key("lock"))
    scene.submit(*pods)
    replica.restart()
    return replica.wait_ready()


def events_about(scene, name):
    found = scene.api.list("Event", fieldSelector=f"involvedObject.name={name}")
    return " ".join(event["message"] for event in found)


def test_no_pending_pod_keeps_a_lost_log_from_being_recovered(scene):
    scene.given(namespace("slow"), node("n1"))
    scene.submit(pod("probe", scheduler="nobody"))
    frozen = "object.metadata.?annotations == oldObject.metadata.?annotations"

    def annotate():
        version = scene.pod("probe")["metadata"]["resourceVersion"]
        change = {"metadata": {"annotations": {"seen": version}}}
        scene.api.patch("Pod", "probe", change, subresource="status")

    with (
        policy(scene, "pods/status", frozen, annotate),
        Webhook(scene.sandbox, ["pods/status"], labels=LOCKED, refusal="hands off"),
        Webhook(scene.sandbox, ["pods/status"], namespaces=["slow"], delay=HELD),
    ):
        replica = lose_the_lease(
            scene,
            *(pod(f"a-{n}", None, namespace="slow") for n in range(20)),
            with_full_annotations(pod("full")),
            pod("locked", labels=LOCKED),
            pod("locked-and-large", 99, labels=LOCKED),
            pod("ordinary"),
        )
        for name in ("ordinary", "full"):
            scene.bound(name)
            assert condition(scene.pod(name), "berth/Fenced")
        scene.bound("locked")
        scene.bound("a-19", "slow")
        scene.until(lambda: scene.metric("berth_unfenced_pods") == 1, "one pod to stay unfenced")
        assert "without fencing 22 pending pods" in replica.log(200)
        assert "Cannot fence default/locked-and-large" in replica.log(200)
        scene.until(lambda: "hands off" in events_about(scene, "locked-and-large"), "the event")
    scene.until(lambda: scene.metric("berth_unfenced_pods") == 0, "a later fence to go through")


def test_a_pod_with_full_annotations_survives_refused_binds_and_stays_writable(scene):
    scene.given(node("n1"))
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not yet") as webhook:
        scene.submit(with_full_annotations(pod("full")))
        scene.pending("full", "not yet", reason="SchedulerError")
        scene.until(lambda: len(webhook.reviewed) >= 2, "a second attempt")
    scene.bound("full")
    assert [*annotations(scene.pod("full"))] == [LAST_APPLIED]
    kinds = [each["type"] for each in scene.pod("full")["status"]["conditions"]]
    assert sorted(kinds) == ["PodScheduled", "berth/Fenced"]
    scene.set_status("Pod", "full", {"phase": "Running"})


def test_annotations_are_left_off_a_bind_if_a_policy_refuses_them(scene):
    def annotated_bind():
        metadata = {"name": "nobody", "annotations": {"a": "b"}}
        path = scene.api.path("Pod", "nobody", "default", "binding")
        scene.api.request("POST", path, {"metadata": metadata, "target": {"name": "n1"}})

    scene.given(node("n1"))
    with policy(scene, "pods/binding", "!has(object.metadata.annotations)", annotated_bind):
        scene.submit(pod("p"))
        scene.bound("p")
    assert not annotations(scene.pod("p"))


def test_a_refused_bind_loses_neither_a_pod_that_cannot_be_fenced_nor_its_room(scene):
    scene.given(namespace("other"), node("n1"))
    with Webhook(scene.sandbox, ["pods/status"], labels=LOCKED, refusal="hands off"):
        with Webhook(scene.sandbox, ["pods/binding"], namespaces=["default"], refusal="not yet"):
            scene.submit(pod("locked", 3, labels=LOCKED))
            scene.until(lambda: "not yet" in events_about(scene, "locked"), "the refusal")
            assert scene.metric("berth_unfenced_pods") == 1
            scene.submit(pod("next", 3, namespace="other"))
            scene.bound("next", "other")
        scene.api.delete("Pod", "next", "other")
        scene.bound("locked")


def test_inherited_intents_of_pods_that_cannot_be_fenced(scene):
    """One is sent again as it is. The other's node has closed, so it is given up after the wait."""
    scene.given(node("n1"), node("n2"))
    replica = scene.sandbox.replicas["r"]
    with Webhook(scene.sandbox, ["pods/status"], labels=LOCKED, refusal="hands off"):
        with Webhook(scene.sandbox, ["pods/binding"], delay=HELD, refusal="too late") as binds:
            scene.submit(pod("stays", 3, labels=LOCKED), pod("moves", 3, labels=LOCKED))
            scene.until(lambda: binds.holding == 2, "both binds to be sent")
            replica.kill()
        chosen = {intent[1]: intent[4] for intent in scene.sandbox.commit_log()["intents"]}
        scene.change_node(chosen["moves"], unschedulable=True)
        scene.api.create(node("roomy", 64))
        replica.restart()
        assert (scene.bound("stays"), scene.bound("moves")) == (chosen["stays"], "roomy")
        assert "Freeing the room of default/moves" in replica.log(200)
        assert "Freeing the room of default/stays" not in replica.log(200)


def test_slow_binds_hold_up_only_their_own_namespace(scene):
    scene.given(namespace("slow"), node("n1", pods=200), *priority_classes())
    with Webhook(scene.sandbox, ["pods/binding"], namespaces=["slow"], delay=HELD) as webhook:
        scene.api.create_many(pod(f"p{n}", None, namespace="slow") for n in range(100))
        scene.until(lambda: webhook.holding == ALLOWANCE, "more binds than the window holds")
        scene.submit(pod("urgent", None, namespace="slow", priorityClassName="high"))
        scene.api.create_many(pod(f"p{n}", None) for n in range(2 * WINDOW))
        for n in range(2 * WINDOW):
            scene.bound(f"p{n}")
        scene.until(lambda: scene.metric("berth_slow_binds") == ALLOWANCE, "the metric")
        assert scene.metric("scheduler_pending_pods", queue="active") == 101 - ALLOWANCE
        assert len(webhook.reviewed) == ALLOWANCE
        scene.api.delete("Pod", "p99", "slow")
        webhook.release()
        scene.until(
            lambda: all("nodeName" in each["spec"] for each in scene.api.list("Pod", "slow")),
            "the slow namespace's pods",
        )
        order = [request["name"] for request in webhook.reviewed]
        assert order.index("urgent") < 2 * ALLOWANCE


def test_a_bind_outlasts_a_webhook_that_fails_open(scene):
    scene.given(node("n1"))
    with Webhook(scene.sandbox, ["pods/binding"], delay=HELD, timeout=6, fail_open=True) as webhook:
        scene.submit(pod("p"))
        scene.bound("p")
        assert len(webhook.reviewed) == 1


def test_slow_conditions_and_claims_hold_up_only_their_own_namespace(scene):
    claims = [storage.claim(f"c{n}") for n in range(20)]
    for claim in claims:
        claim["metadata"]["namespace"] = "slow"
    scene.given(namespace("slow"), node("n1"), storage.storage_class(), storage.claim("data"))
    scene.given(*claims)
    resources = ["pods/status", "persistentvolumeclaims"]
    with Webhook(scene.sandbox, resources, namespaces=["slow"], delay=HELD) as webhook:
        for n in range(20):
            scene.submit(pod(f"large-{n}", 99, namespace="slow"))
            scene.submit(pod(f"p{n}", None, namespace="slow", volumes=storage.mounts(f"c{n}")))
        scene.until(lambda: webhook.holding == 40, "all the slow writes to be sent")
        scene.submit(pod("large", 99), pod("p", volumes=storage.mounts("data")))
        scene.pending("large")
        scene.until(
            lambda: SELECTED_NODE in annotations(scene.api.get("PersistentVolumeClaim", "data")),
            "a node to be selected",
        )
        assert webhook.holding == 40


def test_slow_deletes_hold_up_only_their_own_namespace(scene):
    scene.given(namespace("slow"), *priority_classes(), *(node(f"n{n}", 1) for n in range(21)))

    def contend(n, victims_namespace):
        scene.submit(pod(f"victim-{n}", 1, namespace=victims_namespace, nodeName=f"n{n}"))
        scene.submit(
            pod(f"high-{n}", 1, priorityClassName="high", nodeSelector={HOSTNAME: f"n{n}"})
        )

    with Webhook(
        scene.sandbox, ["pods"], operations=["DELETE"], namespaces=["slow"], delay=HELD
    ) as webhook:
        for n in range(20):
            contend(n, "slow")
        scene.until(lambda: webhook.holding == 20, "all the slow deletes to be sent")
        contend(20, "default")
        scene.wait_evicted("victim-20")
        assert webhook.holding == 20


@pytest.fixture
def nominations(scene):
    """Holds the nomination of "high", which needs the room of "victim"."""
    scene.given(*priority_classes(), node("n1"), pod("victim", 4, nodeName="n1"))
    with Webhook(scene.sandbox, ["pods/status"], labels=LOCKED, delay=HELD) as webhook:
        scene.submit(pod("high", 4, labels=LOCKED, priorityClassName="high"))
        scene.until(lambda: webhook.holding == 1, "the nomination to be sent")
        yield webhook


def assert_spared(scene):
    scene.settle()
    assert not scene.is_terminating("victim")
    assert not condition(scene.pod("victim"), "DisruptionTarget")


def test_no_victim_goes_for_a_nomination_that_was_refused(scene, nominations):
    nominations.refusal = "hands off"
    nominations.release()
    scene.until(lambda: "nominating node n1" in events_about(scene, "high"), "the failure")
    assert not scene.is_terminating("victim")
    nominations.refusal = ""
    scene.wait_evicted("victim")


def test_no_victim_goes_for_a_preemptor_that_has_gone(scene, nominations):
    scene.api.delete("Pod", "high")
    nominations.release()
    assert_spared(scene)


def test_no_victim_goes_for_a_preemptor_that_has_found_room(scene, nominations):
    scene.given(node("n2"))
    assert scene.bound("high") == "n2"
    nominations.release()
    assert_spared(scene)


def test_a_nomination_that_meets_a_harmless_conflict_is_made_again(scene, nominations):
    scene.api.patch("Pod", "high", {"metadata": {"annotations": {"a": "b"}}})
    nominations.release()
    scene.wait_evicted("victim")
    assert scene.nomination("high") == "n1"
    assert "nominating" not in events_about(scene, "high")


@pytest.mark.parametrize("bug", ["placed", "plan"])
def test_a_bug_stays_with_the_pod_that_sets_it_off(scene, bug):
    names = [f"{bug}-{n}" for n in range(4)]
    scene.submit(pod(names[0], 1), pod("odd", 1, labels={"bug": bug}))
    scene.submit(*(pod(name, 1) for name in names[1:]))
    scene.pending(names[-1])
    terms = scene.metric("berth_leadership_changes_total")
    scene.given(node("n1", 4))  # wakes them as one batch, and has room only if "odd" holds none
    for name in names:
        scene.bound(name)
        assert "internal error" not in events_about(scene, name)
    scene.until(lambda: f"a bug in {bug}" in events_about(scene, "odd"), "the error")
    assert scene.metric("berth_leadership_changes_total") == terms


def test_a_namespaces_gangs_take_only_their_share_of_the_lease(scene):
    def submit_gang(name, namespace="default"):
        scene.api.create(pod_group(name, 2, namespace))
        scene.submit(*(member(f"{name}{i}", name, 1, namespace=namespace) for i in range(2)))

    scene.given(node("n1", 8), namespace("other"))
    with Webhook(scene.sandbox, ["pods/binding"], refusal="not yet", names=["stuck1"]):
        submit_gang("stuck")
        scene.bound("stuck0")
        submit_gang("next")
        said = "waits until earlier groups are bound"
        scene.until(
            lambda: said in events_about(scene, "next0") + events_about(scene, "next1"), said
        )
        submit_gang("free", "other")
        scene.bound("free1", "other")
        assert "nodeName" not in scene.pod("next0")["spec"]
    for name in ("stuck1", "next0", "next1"):
        scene.bound(name)


def test_large_plans_are_carried_out_in_parts_and_wait_for_their_share_of_the_lease(scene):
    scene.given(*priority_classes(), node("a", 5), node("b", 5))
    low = {"terminationGracePeriodSeconds": 0}
    scene.submit(*(pod(f"{n}{i}", 1, nodeName=n, **low) for n in "ab" for i in range(5)))
    with Webhook(scene.sandbox, ["pods"], operations=["DELETE"], delay=HELD) as webhook:
        scene.submit(pod("first", 5, priorityClassName="high"))
        scene.until(lambda: webhook.holding == 2, "the first part")
        scene.submit(pod("second", 5, priorityClassName="high"))
        scene.until(lambda: "room in the Lease" in events_about(scene, "second"), "the wait")
        assert (webhook.holding, len(scene.sandbox.commit_log()["plans"])) == (2, 1)
    assert {scene.bound("first"), scene.bound("second")} == {"a", "b"}


def test_wrong_sums_overcommit_no_node(scene):
    scene.given(node("n1", 4), pod("full", 4, nodeName="n1"))
    scene.submit(pod("odd", 1, labels={"bug": "sums"}))
    scene.until(lambda: "Insufficient cpu" in events_about(scene, "odd"), "the recount")
    assert "but the node table has" in events_about(scene, "odd")
    assert scene.metric("berth_miscounted_binds_total") == 1
    scene.pending("odd")


def test_a_claim_that_cannot_be_fenced_holds_up_other_claims_only_for_a_while(scene):
    def annotate():
        scene.api.edit("ResourceClaim", "locked", lambda c: c["metadata"].update(labels={"a": "b"}))

    locked = devices.claim("locked")
    locked["metadata"]["finalizers"] = [FINALIZER]  # so its allocation could be on its way
    scene.given(node("n1"), devices.device_class(), devices.offer("n1", "a"))
    scene.given(locked, devices.claim("free"))
    allowed = "request.name != 'locked'"
    with policy(scene, "resourceclaims", allowed, annotate, group="resource.k8s.io"):
        replica = lose_the_lease(scene, devices.user("free"))
        assert scene.bound("free") == "n1"
        assert "without fencing 1 ResourceClaims (default/locked)" in replica.log()
