"""`berth explain` against a real API server, Redis and leader."""

import json
import re

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.explain.answer import web_address
from cluster.kube.lease import ANNOTATION
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.processes import free_port
from cluster.lab.sandbox.waiting import wait_until
from tests.e2e import storage
from tests.e2e.scene import held
from tests.workers.engine.scene import edit

JAEGER = f"http://127.0.0.1:{free_port()}"  # where nothing listens
CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- schedulerName: berth
- schedulerName: picky
  pluginConfig:
  - name: NodeAffinity
    args:
      addedAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
"""


@pytest.fixture(scope="module")
def cluster(module_sandbox, tmp_path_factory):
    sandbox = module_sandbox
    config = tmp_path_factory.mktemp("explain") / "config.yaml"
    config.write_text(CONFIG)
    sandbox.api.create_many(
        [
            o.node("n1", 4),
            o.node("n2", 2),
            o.node("n3", 1, taints=[o.taint("gpu")]),
            o.pod("db-0", nodeName="n1", affinity=o.pod_anti_affinity({"app": "web"})),
            o.pod("web", "2200m", labels={"app": "web"}),
            o.pod("small", None, "1Gi"),
            o.pod("picky", scheduler="picky"),
            o.pod("gated", schedulingGates=[{"name": "example.com/quota"}]),
            o.pod("foreign", scheduler="volcano"),
        ]
    )
    sandbox.start_berth(1, 0, ["--config", str(config), "--jaeger-url", JAEGER])
    sandbox.wait_bound("small")
    for name in ("web", "picky"):
        sandbox.wait_unschedulable(name)
    return sandbox


@pytest.fixture(scope="module")
def dead_provisioner(cluster):
    """The trainer holds both GPUs while it waits for a volume that nobody makes."""
    gpus, api = {"example.com/gpu": 2}, cluster.api
    gpu_node = o.node("gpu-0", "50m", resources=gpus)
    api.create_many([gpu_node, storage.storage_class(), storage.claim("data")])
    api.create(o.pod("trainer", None, resources=gpus, volumes=storage.mounts("data")))
    wait_until(
        lambda: api.get("PersistentVolumeClaim", "data")["metadata"].get("annotations"),
        "a node to be selected",
    )
    api.create(o.pod("notebook", None, resources=gpus))
    cluster.wait_unschedulable("notebook")


@pytest.fixture
def explain(cluster):
    def run(*args, exit_code=0):
        target = ["--kubeconfig", str(cluster.replica_kubeconfig), "--redis", cluster.redis_url]
        result = CliRunner().invoke(app, ["explain", *target, *args], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    return run


def test_a_pending_pod(explain):
    wait_until(lambda: "unschedulable queue" in explain("web"), "the pod to be parked")
    text = explain("default/web")
    for fact in (
        "default/web is pending",
        "0/3 nodes are available",
        "Next retry",
        "lacks 200m cpu",
        "default/db-0's anti-affinity",
        "2 of 3  Insufficient cpu",  # n3 counts, although its taint fails first
        "Preemption",
        f"{JAEGER}/trace/",
    ):
        assert fact in text
    answer = explain("web", "--json")
    assert (answer["state"], answer["queue"]["name"]) == ("pending", "unschedulable")
    assert answer["leader"]


def test_a_bound_pod_shows_the_scores_that_were_recorded(cluster, explain):
    decision = wait_until(lambda: explain("small", "--json")["decision"], "the decision")
    pod = cluster.api.get("Pod", "small")
    first, second = decision["ranking"]
    assert first["node"] == pod["spec"]["nodeName"]
    assert 100 >= first["total"] >= second["total"] >= 0
    text = explain("small")
    [row] = (line.split() for line in text.splitlines() if "NodeResourcesFit" in line)
    assert row[2:] == [str(ranked["scores"]["NodeResourcesFit"]) for ranked in (first, second)]
    assert f"{JAEGER}/trace/{pod['metadata']['annotations']['berth/trace-id']}" in text
    assert "No ranking is on record" in explain("db-0")


def test_a_terminating_victim_says_who_evicted_it_and_why(cluster, explain):
    cluster.api.create(held(o.pod("victim", nodeName="elsewhere")))
    why = {"reason": "PreemptionByScheduler", "message": "berth: to make room"}
    mark = {"status": {"conditions": [{"type": "DisruptionTarget", "status": "True", **why}]}}
    cluster.api.patch("Pod", "victim", mark, "default", "status")
    assert "evicted" not in explain("victim")
    cluster.api.delete("Pod", "victim")
    said = explain("victim")
    assert "is bound to elsewhere, and is terminating." in said
    assert "It was evicted (PreemptionByScheduler): berth: to make room" in said
    assert explain("victim", "--json")["disruption"] == why
    cluster.api.patch("Pod", "victim", {"metadata": {"finalizers": None}})


def test_the_leaders_configuration_judges(explain):
    assert "scheduler-enforced node affinity" in json.dumps(
        explain("picky", "--json")["explanation"]
    )


def test_pods_that_berth_does_not_try(explain):
    assert "scheduling gates are removed: example.com/quota" in explain("gated")
    assert "its schedulerName is volcano, not berth or picky" in explain("foreign")


def test_bad_input(explain):
    assert "no pod absent in the namespace default" in explain("absent", exit_code=2)
    assert "there is no namespace absent" in explain("-n", "absent", exit_code=2)
    assert "is not a pod's" in explain("../nodes", exit_code=2)


def owned(obj, owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return edit(obj, metadata={"ownerReferences": [reference]})


def test_a_workload_and_then_everything_pending(cluster, explain):
    api = cluster.api
    api.create(o.namespace("shop"))
    labels = {"app": "cart", "pod-template-hash": "5d8"}

    def template(name):
        return o.pod(name, namespace="shop", labels=labels, nodeSelector={o.HOSTNAME: "N2"})

    deployment = api.create(o.deployment(template("cart"), 3))
    replica_set = o.deployment(template("cart-5d8"), 3) | {"kind": "ReplicaSet"}
    replica_set = api.create(owned(replica_set, deployment))
    for name in ("cart-a", "cart-b", "cart-c"):
        api.create(owned(template(name), replica_set))
        cluster.wait_unschedulable(name, "shop")

    for words in (
        ["-n", "shop", "deploy/cart"],
        ["-n", "shop", "Deployments.apps", "cart"],
        ["shop/deployment/cart"],
        ["--namespace", "shop", "rs/cart-5d8"],
        ["-n", "shop"],
    ):
        found = explain(*words, "--json")
        [cause] = found["causes"]
        [group] = cause["workloads"]
        assert (found["pending"], group["workload"], group["count"]) == (3, "deployment/cart", 3)
        assert group["advice"].startswith(f"to fit on n2, change {o.HOSTNAME}=N2 to")
    assert "shop/cart-a is pending" in explain("-n", "shop", "deploy/cart")
    assert explain("-n", "shop", "po/cart-b", "--json")["name"] == "cart-b"
    assert "no deployment cart in the namespace default" in explain("deploy/cart", exit_code=2)

    text = explain()
    assert text.startswith("The cluster has 7 pending pods, and 2 bound.")
    for fact in (
        "3 pods: Had untolerated taint(s), didn't match Pod's node affinity/selector",
        "shop/deployment/cart: 3 pods",
        "1 pod: Held by scheduling gates",
        "1 pod: For the scheduler volcano",
    ):
        assert fact in text


def test_a_namespace_named_like_a_kind_is_still_a_namespace(cluster, explain):
    cluster.api.create(o.namespace("jobs"))
    cluster.api.create(o.pod("x", namespace="jobs", scheduler="volcano"))
    assert explain("jobs/x").startswith("jobs/x is pending")


@pytest.mark.parametrize("redis", [[], ["--redis", ""]], ids=["with Redis", "without"])
def test_a_dead_provisioner_and_the_room_that_waits_for_it(dead_provisioner, explain, redis):
    text = explain("trainer", *redis)
    assert re.search(r"For \d+ s, it has been waiting for: .*disk.example.com", text)
    assert "describe pvc -n default data" in text
    assert "has chosen gpu-0, and holds room" in text
    assert "fits now" not in text + json.dumps(explain("trainer", "--json", *redis))

    text = explain("notebook", *redis)
    assert "fits now" not in text
    assert "The leader holds room on gpu-0 for default/trainer" in text
    assert "is held by default/trainer (2, not yet bound)" in text
    assert re.search(r"Who holds example.com/gpu\s+2 of the cluster's 2 are held", text)
    assert "1 pod: Waiting for the provisioner disk.example.com" in explain(*redis)


def test_text_from_the_cluster_cannot_act_on_the_terminal(cluster, explain):
    message = "\x1b[2J[bold]\nforged"
    condition = {"type": "PodScheduled", "status": "False", "reason": "X", "message": message}
    cluster.api.patch(
        "Pod", "foreign", {"status": {"conditions": [condition]}}, subresource="status"
    )
    assert r"\x1b[2J[bold]\nforged" in explain("foreign")


def test_only_a_web_address_makes_a_link():
    assert web_address(JAEGER + "/") == JAEGER
    assert web_address("javascript:void(0)") is None


def test_with_no_leader_and_then_no_redis(cluster, explain):
    """Last, since it ends the leader."""
    leader = cluster.leader()
    leader.stop()
    wait_until(lambda: "There is no leader" in explain("web"), "the lock to be released")

    # A bind that the leader committed and did not live to send still holds its room.
    meta = cluster.api.get("Pod", "picky")["metadata"]
    intent = ["default", "picky", meta["uid"], int(meta["resourceVersion"]), "n2"]
    log = {ANNOTATION: json.dumps(cluster.commit_log() | {"intents": [intent]})}
    cluster.api.patch("Lease", "berth", {"metadata": {"annotations": log}}, "kube-system")
    assert "has chosen n2, and holds room" in explain("picky")
    cluster.api.delete("Pod", "picky")

    cluster.redis_servers.master.kill()
    text = explain("web")
    assert "from the API server alone: cannot use Redis" in text
    assert f"{leader.id} holds the Lease" in text
    assert ".." not in text and "default profile" not in text
    assert "lacks 200m cpu" in text


def test_a_workload_of_an_operators_kind(cluster, explain):
    api = cluster.api
    api.create(o.namespace("ml"))

    def pod(name):
        return o.pod(name, 999, namespace="ml", labels={"app": name})

    api.create(o.owned(pod("direct"), "PyTorchJob", "x", "kubeflow.org/v1"))
    between = o.deployment(pod("between"), 1) | {"kind": "ReplicaSet"}
    between = api.create(o.owned(between, "Rollout", "x", "argoproj.io/v1alpha1"))
    for name in "ab":
        api.create(owned(pod(name), between))
    for words, workload, pending in (
        (["ml/pytorchjob/x"], "pytorchjob/x", 1),
        (["-n", "ml", "PyTorchJob.kubeflow.org/x"], "pytorchjob/x", 1),
        (["-n", "ml", "rollout/x"], "rollout/x", 2),
    ):
        found = explain(*words, "--json")
        assert (found["workload"], found["pending"]) == (workload, pending)
    assert "no pod belongs to a tfjob x in the namespace ml" in explain("ml/tfjob/x", exit_code=2)
    assert "there is no pod x in the namespace ml" in explain("ml/x", exit_code=2)
