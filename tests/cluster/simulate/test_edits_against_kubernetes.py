"""The same manifests, then edits of them, given to the real controllers and to the simulation."""

import json
import re
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.api import ApiError
from cluster.lab.sandbox.waiting import wait_until
from cluster.simulate import scenario, sources
from cluster.simulate.objects import Inventory
from cluster.simulate.outages import UNREACHABLE
from tests.support.simulate import cron_job, essence, simulate, stream, workload
from workers.model import Pod, parse

DOCS = Path(__file__).parents[3] / "docs" / "simulate.md"
DOCUMENTED_KINDS = re.search(r"kubectl get -A -o \w+ (\S+)", DOCS.read_text())[1]
WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet")

MAIN = {
    "name": "main",
    "image": o.IMAGE,
    "resources": {"requests": {"cpu": "0.5", "memory": "1024Mi"}},
    "ports": [{"name": "http", "containerPort": 80}],
    "readinessProbe": {"httpGet": {"port": "http"}},
    "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
}
SPEC = {
    "terminationGracePeriodSeconds": 0,  # there is no kubelet to end a pod
    "containers": [MAIN, {"name": "side", "image": "side"}],
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "nodeSelector": {o.HOSTNAME: "n1"},
    "dnsConfig": {"options": [{"name": "ndots", "value": "2"}]},
    "volumes": [
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "scratch", "emptyDir": {"sizeLimit": "0.5Gi"}},
    ],
}
EDITS = {
    "same": {},
    "respelt": {"dnsPolicy": "ClusterFirst", "initContainers": [], "securityContext": {}},
    "toleration": {"tolerations": []},
    "request": {"containers": [MAIN | {"resources": {}}, SPEC["containers"][1]]},
    "container": {"containers": [MAIN]},
    "selector": {"nodeSelector": {}},
    "image": {"containers": [MAIN | {"image": "other"}, SPEC["containers"][1]]},
}


def make(kind, name, edit=None, **spec):
    if kind == "Deployment":
        spec["strategy"] = {"type": "Recreate"}  # a rolling update waits for ready pods
    if kind == "StatefulSet":
        spec["podManagementPolicy"] = "Parallel"
    return workload(kind, o.pod(name) | {"spec": SPEC | (edit or {})}, **spec)


def manifests(edited):
    def then(after, before=None):
        return after if edited else before

    smaller = then(EDITS["container"])
    partition = {"rollingUpdate": {"partition": 1}}
    return [
        *(
            make(kind, f"{kind.lower()}-{name}", then(edit))
            for kind in WORKLOADS
            for name, edit in EDITS.items()
        ),
        make("Deployment", "grown", replicas=then(3, 1)),
        make("StatefulSet", "shrunk", replicas=then(1, 3)),
        make("Deployment", "paused", smaller, paused=edited),
        make("DaemonSet", "on-delete", smaller, updateStrategy={"type": "OnDelete"}),
        make("StatefulSet", "partition", smaller, replicas=2, updateStrategy=partition),
    ]


@pytest.fixture(scope="module")
def cluster():
    with Sandbox(controller_manager=True, redis=False) as sandbox:
        sandbox.api.create(o.node("n1", 64, "256Gi"))
        yield sandbox


def tally(pods):
    """Pods by workload, node and all that scheduling reads."""
    return Counter((p.labels.get("app"), p.node_name, p.terminating, essence(p)) for p in pods)


@pytest.fixture
def predict(tmp_path):
    def predict(*objects, namespace="default", **changes):
        (tmp_path / "input.yaml").write_text(stream(objects))
        inventory = Inventory()
        sources.read([str(tmp_path / "input.yaml")], inventory)
        scenario.prepare(inventory, scenario.Changes(**changes))
        return tally(p.record(Pod) for p in inventory.all("Pod") if p.namespace == namespace)

    return predict


def assert_settles_on(cluster, predicted, namespace="default"):
    def actual():
        return tally(parse("Pod", pod) for pod in cluster.api.list("Pod", namespace))

    def observed():
        return all(
            obj["status"].get("observedGeneration") == obj["metadata"]["generation"]
            for kind in WORKLOADS
            for obj in cluster.api.list(kind, namespace)
        )

    try:
        wait_until(lambda: observed() and actual() == predicted, "the pods", interval=0.2)
    finally:
        assert actual() == predicted


def bind_all(cluster, node, namespace="default"):
    for pod in cluster.api.list("Pod", namespace):
        cluster.api.bind(pod["metadata"]["name"], node, namespace)


def apply(cluster, objects):
    cluster.kubectl("apply", "--validate=false", "-f", "-", input=stream(objects))


def dump(cluster, kinds=DOCUMENTED_KINDS):
    return cluster.kubectl("get", "-A", "-o", "yaml", kinds)


def test_edits_replace_the_pods_that_the_controllers_replace(cluster, predict):
    before, after = manifests(edited=False), manifests(edited=True)
    first = predict(dump(cluster), *before)
    apply(cluster, before)
    assert_settles_on(cluster, first)
    bind_all(cluster, "n1")

    complete = dump(cluster)
    predicted = predict(complete, *after)
    assert predict(complete, *before) == predict(complete) != predicted
    for kinds in ("no,po,deploy,sts,ds", "no,po"):
        partial = dump(cluster, kinds)
        loose = [obj for obj in before if obj["kind"] == "ReplicaSet"]
        assert predict(partial, *before) == predict(complete)
        assert predict(partial, *loose, *after) == predicted

    # The same edits, made to exported objects: given after the dump, or made in it.
    items = yaml.load(complete, yaml.CSafeLoader)["items"]
    wanted = {(obj["kind"], obj["metadata"]["name"]): obj["spec"] for obj in after}
    exported = deepcopy(items)
    for obj in exported:
        if spec := wanted.get((obj["kind"], obj["metadata"]["name"])):
            obj["spec"] |= spec
    assert predict(complete, json.dumps(exported)) == predicted
    in_place = [
        new if new["kind"] == "Deployment" else old
        for old, new in zip(items, exported, strict=True)
    ]
    others = [obj for obj in after if obj["kind"] != "Deployment"]
    assert predict(json.dumps(in_place), *others) == predicted

    apply(cluster, after)
    assert_settles_on(cluster, predicted)


def test_an_outage_evicts_and_replaces_as_the_controllers_do(cluster, predict):
    def tolerant(name, **seconds):
        toleration = {"key": UNREACHABLE, "operator": "Exists", "effect": "NoExecute", **seconds}
        return o.deployment(o.pod(name, namespace="outage", tolerations=[toleration]), 2)

    objects = [o.namespace("outage"), tolerant("brief", tolerationSeconds=0), tolerant("forever")]
    cluster.api.create(o.node("doomed", taints=[o.taint("no-daemons")]))
    apply(cluster, objects)
    assert_settles_on(cluster, predict(*objects, namespace="outage"), "outage")
    bind_all(cluster, "doomed", "outage")

    predicted = predict(dump(cluster, "no,po,deploy,rs"), namespace="outage", fail=["doomed"])
    assert predicted.total() == 6
    taints = [o.taint("no-daemons"), o.taint(UNREACHABLE, "NoExecute")]
    cluster.api.patch("Node", "doomed", {"spec": {"taints": taints}})
    assert_settles_on(cluster, predicted, "outage")


@pytest.mark.parametrize(("replicas", "old_pods_left"), [(3, 3), (4, 3)])
def test_a_rollout_is_stuck_if_the_controller_stops_no_old_pod(cluster, replicas, old_pods_left):
    name = f"surge-{replicas}"

    def web(cpu):
        pod = o.pod("web", cpu, namespace=name, terminationGracePeriodSeconds=0)
        return o.deployment(pod, replicas)

    def pods(bound):
        return [p for p in cluster.api.list("Pod", name) if ("nodeName" in p["spec"]) == bound]

    def status():
        return cluster.api.get("Deployment", "web", name)["status"]

    apply(cluster, [o.namespace(name), web(1)])
    cluster.api.create(o.node(name, replicas, taints=[o.taint("no-daemons")]))
    wait_until(lambda: len(pods(bound=False)) == replicas)
    bind_all(cluster, name, name)
    ready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
    names = [pod["metadata"]["name"] for pod in pods(bound=True)]
    cluster.kubectl("patch", "pod", *names, "-n", name, "--subresource=status", "-p", ready)
    wait_until(lambda: status().get("availableReplicas") == replicas)

    before = cluster.kubectl("get", "-n", name, "-o", "yaml", "po,deploy,rs")
    is_stuck = bool(simulate(o.node(name, replicas), before, web("900m"))["down"])
    apply(cluster, [web("900m")])
    # One pod of surge, and one for each old pod that was stopped.
    settled = (old_pods_left, replicas + 1 - old_pods_left)
    wait_until(lambda: (len(pods(bound=True)), len(pods(bound=False))) == settled)
    assert is_stuck == (old_pods_left == replicas)


def test_a_cron_jobs_run_has_the_pods_of_a_real_one(cluster, predict):
    objects = [o.namespace("cron"), cron_job(o.pod("nightly", 2, namespace="cron"), parallelism=2)]
    predicted = predict(*objects, namespace="cron")
    assert predicted.total() == 2
    apply(cluster, objects)
    cluster.kubectl("create", "job", "now", "--from=cronjob/nightly", "-n", "cron")
    assert_settles_on(cluster, predicted, "cron")


def test_quotas_refuse_the_pods_that_the_api_server_refuses(cluster):
    def quota(name, hard, **spec):
        metadata = {"name": name, "namespace": "quota"}
        return {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": metadata,
            "spec": {"hard": hard, **spec},
        }

    def pod(name, requests=None, limits=None, **spec):
        written = o.pod(name, namespace="quota", **spec)
        written["spec"]["containers"][0]["resources"] = {"requests": requests, "limits": limits}
        return written

    urgent = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    rules = [
        o.namespace("quota"),
        quota("compute", {"cpu": "2", "limits.memory": "3Gi"}, scopes=["NotBestEffort"]),
        quota("gpus", {"requests.example.com/gpu": "1"}),
        quota("idle", {"pods": "1"}, scopes=["BestEffort"]),
        quota("urgent", {"pods": "0"}, scopeSelector={"matchExpressions": [urgent]}),
    ]
    small = {"cpu": "100m", "memory": "1Mi"}
    pods = [
        pod("fits", {"cpu": "1500m"}, {"memory": "2Gi"}),
        pod("cpu", {"cpu": "1"}, {"memory": "1Mi"}),
        pod("memory", small, {"memory": "2Gi"}),
        pod("no-limit", small),
        pod("idle-1"),
        pod("idle-2"),
        pod("gpu-1", None, small | {"example.com/gpu": "1"}),
        pod("gpu-2", None, small | {"example.com/gpu": "1"}),
        pod("urgent", None, small, priorityClassName="system-node-critical"),
    ]
    apply(cluster, rules)
    wait_until(lambda: all(q["status"].get("used") for q in cluster.api.list("ResourceQuota")))
    wait_until(lambda: cluster.api.find("ServiceAccount", "default", "quota"))

    def create(written):
        try:
            cluster.api.create(written)
        except ApiError as error:
            # Only ours leaves out which container is at fault.
            return "not created: " + error.message.split("forbidden: ")[1].removesuffix(
                " for: main"
            )
        return ""

    theirs = {written["metadata"]["name"]: create(written) for written in pods}
    assert [name for name, reason in theirs.items() if not reason] == ["fits", "idle-1", "gpu-1"]
    answer = simulate(o.node("n", resources={"example.com/gpu": 4}), *rules, *pods)
    assert {pod["name"]: pod["message"] for pod in answer["pods"]} == theirs
