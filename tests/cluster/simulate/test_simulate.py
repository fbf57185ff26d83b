"""What `berth simulate` answers."""

from collections import Counter

import pytest

from cluster.lab.sandbox import objects as o
from tests.support.simulate import placements, run, simulate, stream


def running(name, node, cpu=1, owner=None, **fields):
    """A pod as a dump has it."""
    pod = o.pod(name, cpu, nodeName=node, **fields)
    pod["metadata"] |= {"uid": f"uid-{name}", "resourceVersion": "7"}
    if owner:
        kind, owner_name = owner.split("/")
        pod["metadata"]["ownerReferences"] = [
            {"kind": kind, "name": owner_name, "controller": True}
        ]
    return pod


def workload(kind, pod, **spec):
    template = o.deployment(pod, 1)
    del template["spec"]["replicas"]
    return template | {"kind": kind, "spec": template["spec"] | spec}


def test_a_pod_that_does_not_fit_gets_the_schedulers_message():
    text = stream([o.node("n1", cpu=2), o.pod("big", 3, scheduler="default-scheduler")])
    result = run("-", "--explain", input=text)
    assert result.exit_code == 0
    assert "Pending: default/big\n  0/1 nodes are available: 1 Insufficient cpu." in result.stdout
    assert "lacks 1 cpu" in result.stdout
    assert run("-", "--check", input=text).exit_code == 1
    assert run("-", "--check", input=stream([o.node("n1"), o.pod("p")])).exit_code == 0


def test_priority_goes_first_and_then_the_order_written():
    pods = [o.pod("z"), o.pod("a"), o.pod("vip", priorityClassName="high")]
    answer = placements(o.node("n1", pods=2), *pods, o.priority_class("high", 9))
    assert answer == {"z": "n1", "a": None, "vip": "n1"}


def test_a_pod_is_tried_again_once_what_it_waits_for_is_placed():
    follower = o.pod("follower", affinity=o.pod_affinity({"app": "db"}, o.HOSTNAME))
    db = o.pod("db", labels={"app": "db"}, nodeSelector={o.HOSTNAME: "n2"})
    assert placements(o.node("n1"), o.node("n2"), follower, db) == {"follower": "n2", "db": "n2"}


def test_gated_and_finished_pods_take_no_room():
    done = running("done", "n1", 4) | {"status": {"phase": "Succeeded"}}
    gated = o.pod("gated", 4, schedulingGates=[{"name": "quota"}])
    assert placements(o.node("n1"), done, gated, o.pod("p", 4)) == {"gated": None, "p": "n1"}


def test_the_seed_and_the_configuration_decide(tmp_path):
    world = [*o.fleet(12), o.pod("a", 1), o.pod("b", 1)]
    by_seed = [placements(*world, args=("--seed", seed)) for seed in (1, 1, 2, 3)]
    assert by_seed[0] == by_seed[1] != by_seed[2]
    assert by_seed[0]["a"] != by_seed[0]["b"]
    (tmp_path / "pack.yaml").write_text("""
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    profiles:
    - schedulerName: packer
      pluginConfig: [{name: NodeResourcesFit, args: {scoringStrategy: {type: MostAllocated}}}]
      plugins: {score: {disabled: [{name: NodeResourcesBalancedAllocation}]}}""")
    packed = placements(*world, args=("--config", tmp_path / "pack.yaml"))
    assert packed["a"] == packed["b"]


def test_a_deployment_is_spread_by_its_replica_set():
    # By resources alone, the roomy node would take them all.
    nodes = [o.node("roomy", 64, "256Gi"), o.node("small", 2, "8Gi")]
    answer = placements(*nodes, o.deployment(o.pod("web", "100m"), 4))
    assert set(answer.values()) == {"roomy", "small"}


@pytest.mark.parametrize(
    ("spec", "status", "pods"),
    [
        ({}, {}, 1),
        ({"parallelism": 5, "completions": 3}, {}, 3),
        ({"parallelism": 5, "completions": 9}, {"succeeded": 7}, 2),
        ({"suspend": True}, {}, 0),
        ({}, {"conditions": [{"type": "Failed", "status": "True"}]}, 0),
    ],
)
def test_a_job_runs_as_many_pods_as_it_has_work_for(spec, status, pods):
    job = workload("Job", o.pod("job"), **spec) | {"apiVersion": "batch/v1", "status": status}
    assert len(placements(o.node("n1"), job)) == pods


WEB = [
    running(f"web-abc-{n}", "n1", "1000m", "ReplicaSet/web-abc", labels={"app": "web"})
    for n in "xyz"
]


@pytest.mark.parametrize(
    ("cpu", "replicas", "new", "requested"),
    [(1, 3, 0, "3"), (1, 4, 1, "4"), (1, 1, 0, "1"), (2, 2, 2, "4")],
    ids=["unchanged", "scaled up", "scaled down", "rolled out"],
)
def test_a_manifest_changes_the_workload_that_runs(cpu, replicas, new, requested):
    answer = simulate(o.node("n1", 4), *WEB, o.deployment(o.pod("web", cpu), replicas))
    assert [pod["node"] for pod in answer["pods"]] == ["n1"] * new
    assert answer["nodes"][0]["requested"]["cpu"] == requested


def test_added_nodes_run_the_daemons_too():
    sick = o.node("n1", 2, unschedulable=True, taints=[o.taint("node.kubernetes.io/unschedulable")])
    undefined = running("logs-x", "n1", "500m", "DaemonSet/logs")
    agent = workload("DaemonSet", o.pod("agent", "500m"))
    web = o.deployment(o.pod("web", 1), 3)
    answer = placements(sick, undefined, web, agent, args=("--add-nodes", "n1=2"))
    assert Counter(answer.values()) == {"n1": 1, "n1-new-1": 2, "n1-new-2": 2, None: 1}
    assert answer["web-3"] is None


def test_a_removed_nodes_pods_move_but_not_its_daemons():
    nodes = [o.node("n1", 4), o.node("spare", 2)]
    daemon = running("logs-x", "n1", "100m", "DaemonSet/logs")
    answer = simulate(*nodes, daemon, *WEB, args=("--remove-nodes", "n*"))
    assert [(pod["node"], pod["moved_from"]) for pod in answer["pods"]] == [
        ("spare", "n1"),
        ("spare", "n1"),
        (None, "n1"),
    ]


def test_preemption_respects_budgets_and_victims_look_for_a_new_node():
    budget = {
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "db"},
        "spec": {"minAvailable": "100%", "selector": {"matchLabels": {"app": "db"}}},
    }
    world = [
        *(o.node(name, cpu) for name, cpu in (("n1", 2), ("n2", 2), ("tiny", 1))),
        running("db", "n1", 1, labels={"app": "db"}),
        running("web-abc-x", "n2", 1, "ReplicaSet/web-abc", priority=5),
        o.pod("urgent", 2, priorityClassName="system-cluster-critical"),
    ]
    assert [victim["name"] for victim in simulate(*world)["preempted"]] == ["db"]
    answer = simulate(*world, budget)
    assert answer["preempted"] == [
        {"namespace": "default", "name": "web-abc-x", "node": "n2", "by": "default/urgent"}
    ]
    assert answer["pods"][0]["node"] == "n2"
    assert (answer["pods"][1]["name"], answer["pods"][1]["moved_from"]) == ("web-abc-x", "n2")
    assert answer["pods"][1]["node"] in ("n1", "tiny")


def storage(provisioner, mode):
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    return {
        "kind": "StorageClass",
        "metadata": {"name": "disk", "annotations": default},
        "provisioner": provisioner,
        "volumeBindingMode": mode,
    }


def local_volume(node):
    affinity = o.node_affinity(o.HOSTNAME, node)["nodeAffinity"]
    return {
        "kind": "PersistentVolume",
        "metadata": {"name": f"disk-{node}"},
        "spec": {
            "capacity": {"storage": "5Gi"},
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": "disk",
            "nodeAffinity": {"required": affinity.popitem()[1]},
        },
    }


CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
DB = workload(
    "StatefulSet",
    o.pod("db"),
    replicas=3,
    volumeClaimTemplates=[{"metadata": {"name": "data"}, "spec": CLAIM}],
)


@pytest.mark.parametrize("mode", ["Immediate", "WaitForFirstConsumer"])
def test_each_claim_needs_a_volume_of_its_own(mode):
    nodes = [o.node(name) for name in ("n1", "n2", "n3")]
    static = [storage("kubernetes.io/no-provisioner", mode), local_volume("n2"), local_volume("n3")]
    answer = placements(*nodes, *static, DB)
    assert ({answer["db-0"], answer["db-1"]}, answer["db-2"]) == ({"n2", "n3"}, None)

    scratch = {"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": CLAIM}}}
    dynamic = placements(
        *nodes, storage("disk.example.com", mode), DB, o.pod("p", volumes=[scratch])
    )
    assert len(dynamic) == 4
    assert all(dynamic.values())


def test_a_missing_storage_class_is_pointed_out():
    answer = simulate(o.node("n1"), DB)
    assert "unbound immediate PersistentVolumeClaims" in answer["pods"][0]["message"]
    assert answer["notes"] == [
        "standard input: StatefulSet default/db: the input has no StorageClass that suits its claim"
    ]
