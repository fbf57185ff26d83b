"""Claims on a real API server. Two replicas run, each behind a proxy that can hold their writes."""

import pytest

from cluster.lab.sandbox.objects import HOSTNAME, node, pod
from tests.deploy.chart import of_kind, render
from tests.e2e.pair import routes
from tests.support.devices import allocated, claim, device, device_class, offer, user, wanting

__all__ = ["routes"]

FINALIZER = "resource.kubernetes.io/delete-protection"


@pytest.fixture(scope="module")
def installation(module_sandbox, routes):
    for name, route in routes.items():
        kubeconfig = module_sandbox.write_kubeconfig(name, server=route.url)
        module_sandbox.start_replica(name, "--lock-ttl=2", kubeconfig=kubeconfig)
    for replica in module_sandbox.replicas.values():
        replica.wait_ready()
    return module_sandbox


def stored(scene, name):
    return scene.api.get("ResourceClaim", name)


def consumers(scene, name):
    return {each["name"] for each in stored(scene, name)["status"].get("reservedFor", [])}


def test_pods_get_devices_until_none_is_left_and_again_when_one_comes_free(scene):
    gpus = offer("n2", device("small", gb=16), device("large", gb=80))
    scene.given(node("n1"), node("n2"), device_class(), gpus)
    scene.submit(user("first"))  # before its claim
    scene.given(claim("first", wanting("$.gb > 40")), claim("second", wanting("$.gb > 40")))
    assert scene.bound("first") == "n2"
    assert allocated(stored(scene, "first")) == ["n2/large"]
    assert stored(scene, "first")["metadata"]["finalizers"] == [FINALIZER]

    scene.submit(user("second"))
    scene.pending("second", "2 cannot allocate all claims. still not schedulable, preemption:")
    explained = " ".join(scene.sandbox.berth("explain", "second").stdout.split())
    assert "large by claim default/first (pod first)" in explained
    scene.set_status("ResourceClaim", "first", {"allocation": None, "reservedFor": None})
    assert scene.bound("second") == "n2"
    scene.until(lambda: scene.sandbox.commit_log()["format"] == 1, "the Lease to be in format 1")


def test_many_pods_share_one_claim(scene):
    scene.given(node("n1"), node("n2"), device_class(), offer("n1", "a"), offer("n2", "a"))
    scene.given(claim("shared"))
    names = {f"p{i}" for i in range(8)}
    scene.api.create_many(user(name, "shared") for name in names)
    [where] = {scene.bound(name) for name in names}
    assert allocated(stored(scene, "shared")) == [f"{where}/a"]
    assert consumers(scene, "shared") == names


def test_a_claim_that_ties_its_pod_to_the_wrong_node_is_allocated_again(scene):
    scene.given(node("n1"), node("n2"), device_class(), offer("n1", "a"), offer("n2", "a"))
    scene.given(claim("c"))
    scene.submit(user("early", "c", nodeSelector={HOSTNAME: "n1"}))
    scene.bound("early")
    scene.api.delete("Pod", "early")
    unreserved = stored(scene, "c")
    del unreserved["status"]["reservedFor"]
    scene.api.replace(unreserved, "status")
    scene.submit(user("late", "c", nodeSelector={HOSTNAME: "n2"}))
    assert scene.bound("late") == "n2"
    assert allocated(stored(scene, "c")) == ["n2/a"]


def test_a_faulty_selector_fails_only_its_own_pod(scene):
    scene.given(node("n1"), device_class(), offer("n1", "a"))
    scene.given(claim("bad", wanting("$.absent == 1")), claim("good"))
    scene.submit(user("bad"), user("good"))
    words = "claim default/bad: selector #0: CEL runtime error: no such key: absent"
    scene.pending("bad", words, reason="SchedulerError")
    assert scene.bound("good") == "n1"


@pytest.mark.parametrize("lease", ["kept", "deleted"])
def test_a_write_that_lands_after_a_takeover_gives_no_device_out_twice(scene, routes, lease):
    for replica in scene.sandbox.replicas.values():
        replica.wait_ready()
    leader = scene.sandbox.wait_leader()
    route = routes[leader.id]
    scene.given(node("n1"), device_class(), offer("n1", "only"))
    scene.given(claim("first"), claim("rival"))
    route.claim_writes.close()
    route.claim_statuses.clear()
    scene.submit(user("first"))
    scene.until(lambda: route.claims_in_flight, "the allocation to be sent")
    assert scene.sandbox.commit_log()["format"] == 2
    scene.api.delete("Pod", "first")  # so that only the claim's own intent holds the device
    scene.submit(user("rival"))
    scene.pending("rival", "cannot allocate all claims")

    leader.freeze()
    if lease == "deleted":
        scene.api.delete("Lease", "berth", "kube-system")
    leader.kill()
    assert scene.bound("rival") == "n1"
    route.claim_writes.open()
    scene.until(lambda: route.claim_statuses, "the late write to be answered")
    leader.restart()
    assert [allocated(stored(scene, name)) for name in ("first", "rival")] == [[], ["n1/only"]]
    assert route.claim_statuses == {409: 1}


def test_a_role_from_before_devices_gets_a_warning_and_schedules_other_pods(scene):
    sandbox, api = scene.sandbox, scene.api
    sandbox.stop_schedulers()
    rules = [r for role in of_kind(render(), "ClusterRole", "Role") for r in role["rules"]]
    old = [rule for rule in rules if rule["apiGroups"] != ["resource.k8s.io"]]
    named = {"metadata": {"name": "before-devices"}}
    role = {"kind": "ClusterRole", "name": "before-devices"}
    account = {"kind": "ServiceAccount", "name": "before-devices", "namespace": "default"}
    api.create({"kind": "ServiceAccount", **named})
    api.create({"kind": "ClusterRole", "rules": old, **named})
    api.create({"kind": "ClusterRoleBinding", "roleRef": role, "subjects": [account], **named})
    token = sandbox.service_account_token("before-devices")
    replica = sandbox.start_replica("old", kubeconfig=sandbox.write_kubeconfig("old", token))
    replica.wait_ready()

    scene.given(node("n1"), device_class(), offer("n1", "a"), claim("gpu"))
    scene.submit(user("gpu"), pod("plain"))
    assert scene.bound("plain") == "n1"
    scene.pending("gpu", "does not let Berth list and watch", reason="SchedulerError")
    assert "list, watch, get, update, create on resourceclaims;" in replica.log_path.read_text()
    api.patch("ClusterRole", "before-devices", {"rules": rules})
    assert scene.bound("gpu") == "n1"
