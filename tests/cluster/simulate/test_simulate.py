"""What `berth simulate` answers."""

from collections import Counter

import pytest

from cluster.lab.sandbox import objects as o
from tests.support.simulate import (
    cron_job,
    placements,
    refusal,
    run,
    running,
    simulate,
    stored,
    stream,
    workload,
)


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
        ({"suspend": True}, {}, 1),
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


@pytest.mark.parametrize("group", ["storageclass", "storageclass.beta"])
def test_either_annotation_marks_the_default_class(group):
    marked = storage("disk.example.com", "WaitForFirstConsumer")
    marked["metadata"]["annotations"] = {f"{group}.kubernetes.io/is-default-class": "true"}
    assert set(placements(o.node("n1"), marked, DB).values()) == {"n1"}


def test_a_waiting_claim_gets_a_default_class_that_comes_later():
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": CLAIM}
    dump = [o.node("n1"), stored(claim) | {"status": {"phase": "Pending"}}]
    pod = o.pod("p", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}])
    assert placements(*dump, pod) == {"p": None}
    assert placements(*dump, pod, storage("disk.example.com", "Immediate")) == {"p": "n1"}


def test_a_short_node_has_a_kubelets_labels():
    short = "{kind: Node, metadata: {name: %s, labels: {%s}}, status: {capacity: {cpu: 4}}}"
    nodes = [short % ("usual", ""), short % ("arm", "kubernetes.io/arch: arm64")]
    selectors = {
        "linux": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"},
        "beta": {"beta.kubernetes.io/arch": "arm64"},
        "windows": {"kubernetes.io/os": "windows"},
    }
    pods = [o.pod(name, nodeSelector=selector) for name, selector in selectors.items()]
    assert placements(*nodes, *pods) == {"linux": "usual", "beta": "arm", "windows": None}
    [note] = simulate(*nodes, o.pod("p", resources={"ephemeral-storage": "1Gi"}))["notes"]
    assert "add it to the nodes' status.capacity" in note


def test_a_cron_job_runs_once():
    nightly = cron_job(o.pod("nightly", 3), parallelism=2)
    assert placements(o.node("n1"), nightly) == {"nightly-run-1": "n1", "nightly-run-2": None}
    answer = simulate(o.node("n1"), stored(nightly))
    assert answer["pods"] == []
    assert answer["notes"] == ["no new run is simulated for the cluster's 1 CronJob"]


@pytest.mark.parametrize(("policy", "node"), [("Allow", None), ("Forbid", "n1"), ("Replace", "n1")])
def test_a_cron_jobs_runs_overlap_only_if_allowed(policy, node):
    job = stored(workload("Job", o.pod("nightly-9", 3))) | {"apiVersion": "batch/v1"}
    job["metadata"]["ownerReferences"] = [
        {"kind": "CronJob", "name": "nightly", "controller": True}
    ]
    pod = running("nightly-9-x", "n1", 3, "Job/nightly-9", labels={"app": "nightly-9"})
    nightly = cron_job(o.pod("nightly", 3), concurrencyPolicy=policy)
    assert placements(o.node("n1"), job, pod, nightly) == {"nightly-run-1": node}


def test_a_finished_job_runs_again_only_with_another_template():
    def job(cpu):
        return workload("Job", o.pod("migrate", cpu)) | {"apiVersion": "batch/v1"}

    done = stored(job(1)) | {"status": {"succeeded": 1}}
    assert placements(o.node("n1"), done, job(1)) == {}
    assert placements(o.node("n1"), done, job(9)) == {"migrate-1": None}


def test_a_webhooks_sidecar_is_no_change_of_template():
    pod = running("web-abc-x", "n1", 1, "ReplicaSet/web-abc", labels={"app": "web"})
    pod["spec"]["containers"].append({"name": "proxy", "image": "proxy"})
    web = o.deployment(o.pod("web", 1), 1)
    assert placements(o.node("n1"), pod, stored(web)) == {}
    assert placements(o.node("n1"), pod, stored(web), web) == {}


def test_even_an_empty_affinity_is_a_change_of_template():
    dump = [o.node("n1"), *WEB, stored(o.deployment(o.pod("web", 1), 3))]
    assert len(placements(*dump, o.deployment(o.pod("web", 1, affinity={}), 3))) == 3


def test_a_dump_that_is_edited_back_to_an_old_revision_rolls_out():
    def at_revision(revision, obj, **metadata):
        annotations = {"deployment.kubernetes.io/revision": revision}
        return stored(obj | {"metadata": obj["metadata"] | metadata | {"annotations": annotations}})

    def dump(cpu, **fields):
        owners = [{"kind": "Deployment", "name": "web", "controller": True}]
        old, new = (workload("ReplicaSet", o.pod("web", cpu)) for cpu in (9, 1))
        return [
            o.node("n1"),
            *WEB,
            at_revision("1", old, name="web-old", ownerReferences=owners),
            at_revision("2", new, name="web-abc", ownerReferences=owners),
            at_revision("2", o.deployment(o.pod("web", cpu, **fields), 3)),
        ]

    assert placements(*dump(1)) == {}
    assert list(placements(*dump(9)).values()) == [None] * 3
    assert 'no PriorityClass "absent"' in refusal(*dump(1, priorityClassName="absent"))


def quota(hard, **status):
    metadata = {"name": "team"}
    return {"kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}, "status": status}


def test_a_pod_past_its_quota_is_not_created():
    world = [o.node("n1", 9), quota({"cpu": 4}), WEB[0], o.deployment(o.pod("api", 2), 2)]
    assert [(pod["node"], pod["message"]) for pod in simulate(*world)["pods"]] == [
        ("n1", ""),
        (None, "not created: exceeded quota: team, requested: cpu=2, used: cpu=3, limited: cpu=4"),
    ]
    assert run("-", "--check", "--explain", input=stream(world)).exit_code == 1


def test_a_quotas_status_stands_in_for_pods_that_the_input_lacks():
    world = [o.node("n1", 9), stored(quota({"pods": 5}, used={"pods": 4})), *WEB]
    assert placements(*world, o.pod("a"), o.pod("b")) == {"a": "n1", "b": None}


def test_a_claim_past_its_quota_keeps_its_pod_pending():
    disks = storage("disk.example.com", "Immediate")
    answer = simulate(o.node("n1"), disks, quota({"requests.storage": "2Gi"}), DB)
    assert [pod["node"] for pod in answer["pods"]] == ["n1", "n1", None]
    assert "data-db-2 is not created: exceeded quota: team" in answer["notes"][0]
