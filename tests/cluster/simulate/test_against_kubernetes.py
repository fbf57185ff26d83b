"""The simulated control plane against the real API server and the real controllers."""

import json
from collections import Counter

import pytest

from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.api import ApiError
from cluster.lab.sandbox.waiting import wait_until
from cluster.simulate import scenario, sources
from cluster.simulate.objects import Inventory
from tests.support.simulate import essence, placements, refusal, run
from workers.model import Node, Pod, parse

CLASSES = [
    o.namespace("limited"),
    o.priority_class("usual", 5, globalDefault=True),
    o.priority_class("patient", 900, preemptionPolicy="Never"),
    {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "kata"},
        "handler": "kata",
        "overhead": {"podFixed": {"cpu": "250m"}},
        "scheduling": {"nodeSelector": {"vm": "yes"}, "tolerations": [{"key": "vm", "value": "a"}]},
    },
    {
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "defaults", "namespace": "limited"},
        "spec": {
            "limits": [
                {"type": "Container", "max": {"cpu": "2"}, "defaultRequest": {"memory": "64Mi"}}
            ]
        },
    },
]


def container(name="main", **fields):
    return {"name": name, "image": o.IMAGE, **fields}


def pod(namespace="default", **spec):
    plain = o.pod("p", namespace=namespace, labels={"app": "a", "tenant": "t"})
    return plain | {"spec": plain["spec"] | spec}


KEYED = {
    "topologyKey": o.ZONE,
    "labelSelector": {"matchLabels": {"role": "x"}},
    "matchLabelKeys": ["app", "absent"],
}
LIMITS = {"limits": {"cpu": "1", "memory": "1Gi", "example.com/gpu": "1"}}
ADMITTED = {
    "requests from limits": pod(
        containers=[container(resources=LIMITS | {"requests": {"cpu": "0"}})],
        initContainers=[container("init", resources={"limits": {"cpu": "3"}})],
    ),
    "pod-level limits": pod(resources={"limits": {"cpu": "2", "memory": "1Gi"}}),
    "host network": pod(hostNetwork=True, containers=[container(ports=[{"containerPort": 53}])]),
    "priority class": pod(priorityClassName="patient"),
    "system class": pod(priorityClassName="system-node-critical"),
    "runtime class": pod(runtimeClassName="kata", nodeSelector={"a": "b"}),
    "tolerates everything": pod(tolerations=[{"operator": "Exists"}]),
    "limit range": pod("limited", containers=[container()]),
    "blanks": pod(
        containers=[container(resources=LIMITS | {"requests": {"cpu": None}}, args=[None])],
        nodeSelector={"a": None},
        imagePullSecrets=[None],
        affinity=None,
    ),
    "label keys": pod(
        topologySpreadConstraints=[KEYED | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        affinity={
            "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [KEYED]},
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 3, "podAffinityTerm": KEYED | {"mismatchLabelKeys": ["tenant"]}}
                ]
            },
        },
    ),
}
REFUSED = {
    "no PriorityClass": pod(priorityClassName="absent"),
    "no RuntimeClass": pod(runtimeClassName="absent"),
    "RuntimeClass kata requires": pod(runtimeClassName="kata", nodeSelector={"vm": "no"}),
    "LimitRange allows at most 2": pod(
        "limited", containers=[container(resources={"limits": {"cpu": "3"}})]
    ),
    "more than the limit": pod(
        containers=[container(resources=LIMITS | {"requests": {"cpu": "2"}})]
    ),
    "must be Exists": pod(tolerations=[{"value": "a"}]),
    "operator: must be Exists": pod(tolerations=[None]),
    "must be empty": pod(tolerations=[{"key": "a", "operator": "Exists", "value": "a"}]),
    "not a valid label value": pod(nodeSelector={"a": "b c"}),
    "at least one value": pod(affinity=o.node_affinity("a")),
    "maxSkew: must be at least 1": pod(topologySpreadConstraints=[o.spread({}, max_skew=0)]),
}


@pytest.fixture(scope="module")
def cluster():
    with Sandbox(controller_manager=True, redis=False) as sandbox:
        for obj in CLASSES:
            sandbox.api.create(obj)

        def admits():
            try:
                stored = sandbox.api.create(pod("limited", runtimeClassName="kata"), dryRun="All")
            except ApiError:
                return False
            return stored["spec"]["priority"] == 5

        wait_until(admits, "admission to see the classes")
        yield sandbox


@pytest.fixture
def prepared(tmp_path):
    def prepare(*objects):
        (tmp_path / "input.json").write_text(json.dumps([*CLASSES, *objects]))
        inventory = Inventory()
        sources.read([str(tmp_path / "input.json")], inventory)
        scenario.prepare(inventory, scenario.Changes())
        return inventory

    return prepare


@pytest.mark.parametrize("written", ADMITTED.values(), ids=ADMITTED)
def test_a_pod_is_admitted_as_the_api_server_admits_it(cluster, prepared, written):
    stored = cluster.api.create(written, dryRun="All")
    theirs = essence(parse("Pod", stored))
    assert theirs != essence(parse("Pod", written))
    for given in (written, stored):
        [ours] = prepared(given).all("Pod")
        assert essence(ours.record(Pod)) == theirs


@pytest.mark.parametrize(("message", "written"), REFUSED.items(), ids=REFUSED)
def test_what_the_api_server_refuses_is_refused(cluster, message, written):
    with pytest.raises(ApiError):
        cluster.api.create(written, dryRun="All")
    assert message in refusal(*CLASSES, written)


def test_allocatable_comes_from_capacity(cluster, prepared):
    written = o.node("bare")
    del written["status"]["allocatable"]
    [ours] = prepared(written).all("Node")
    theirs = parse("Node", cluster.api.create(written, dryRun="All"))
    assert ours.record(Node).allocatable == theirs.allocatable != {}


def workloads():
    def of(kind, name, template_spec=None, **spec):
        base = o.deployment(o.pod(name, **template_spec or {}), 1)
        del base["spec"]["replicas"]
        return base | {"kind": kind, "spec": base["spec"] | spec}

    job = of("Job", "job", {"restartPolicy": "Never"}, parallelism=3, completions=2)
    del job["spec"]["selector"]
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    return [
        of("Deployment", "web", {"cpu": "0.5"}, replicas=3),
        of("ReplicaSet", "loose"),
        of("ReplicationController", "old", selector={"app": "old"}) | {"apiVersion": "v1"},
        of("DaemonSet", "agent", {"hostNetwork": True, "affinity": o.node_affinity(o.ZONE, "a")}),
        of(
            "StatefulSet",
            "db",
            replicas=2,
            ordinals={"start": 4},
            podManagementPolicy="Parallel",
            volumeClaimTemplates=[{"metadata": {"name": "data"}, "spec": claim}],
        ),
        job | {"apiVersion": "batch/v1"},
    ]


def test_workloads_expand_as_their_controllers_expand_them(cluster, prepared, tmp_path):
    nodes = [
        o.node("plain", zone="a"),
        o.node("cordoned", zone="a", unschedulable=True),
        o.node("tainted", zone="a", taints=[o.taint("special")]),
        o.node("elsewhere", zone="b"),
    ]
    for obj in (*nodes, *workloads()):
        cluster.api.create(obj)
    ours = [pod.record(Pod) for pod in prepared(*nodes, *workloads()).all("Pod")]
    wait_until(lambda: len(cluster.api.list("Pod")) >= len(ours), "the controllers' pods")
    theirs = [parse("Pod", pod) for pod in cluster.api.list("Pod")]

    def tally(pods):
        generation = {"pod-template-generation", "controller-revision-hash"}
        return Counter((essence(p), frozenset(p.labels) - generation) for p in pods)

    assert tally(ours) == tally(theirs)

    # A dump or the live cluster adds no pod twice, nor does applying the same manifests again.
    kinds = "nodes,pods,deployments,rs,rc,ds,sts,jobs,pvc,priorityclasses,services"
    dump = cluster.kubectl("get", kinds, "-A", "-o", "yaml", "--show-managed-fields")
    answer = placements(dump)
    assert set(answer) == {pod.name for pod in theirs}
    assert placements(dump, *workloads()) == answer
    live = run("--kubeconfig", cluster.kubeconfig, "--json")
    assert {pod["name"]: pod["node"] for pod in json.loads(live.stdout)["pods"]} == answer
    assert not any(pod["spec"].get("nodeName") for pod in cluster.api.list("Pod"))
