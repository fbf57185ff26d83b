"""`--check` passes only if every pod was made, has a node, and would run there."""

import json

import pytest

from cluster.lab.sandbox import objects as o
from tests.e2e import storage
from tests.support.simulate import cron_job, run, running, stored, stream, workload

NODES = [o.node("n1"), o.node("n2")]
HEADER = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}


def check(*objects, args=()):
    """The exit code, the pods that are down with their reasons, and what was not checked."""
    result = run("-", "--check", "--json", *args, input=stream(objects))
    answer = json.loads(result.stdout)
    down = {pod["name"]: pod["reason"] for pod in answer["down"]}
    return result.exit_code, down, [each["what"] for each in answer["unchecked"]]


def custom(api_version, kind):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}}


def job(cpu, **spec):
    return workload("Job", o.pod("job", cpu), **spec) | {"apiVersion": "batch/v1"}


@pytest.mark.parametrize(
    ("api_version", "kind", "what"),
    [
        ("jobset.x-k8s.io/v1alpha1", "JobSet", "JobSet.jobset.x-k8s.io"),
        ("batch.example.com/v1", "Job", "Job.batch.example.com"),
        ("serving.knative.dev/v1", "Service", "Service.serving.knative.dev"),
        ("monitoring.coreos.com/v1", "Prometheus", "Prometheus.monitoring.coreos.com"),
        ("gateway.networking.k8s.io/v1", "Gateway", "Gateway.gateway.networking.k8s.io"),
        ("example.com/v1", "Secret", "Secret.example.com"),
        (None, "RayCluster", "RayCluster"),
    ],
)
def test_an_object_that_may_make_pods_fails_until_it_is_allowed(api_version, kind, what):
    world = [*NODES, custom(api_version, kind)]
    assert check(*world) == (1, {}, [what])
    assert check(*world, args=["--allow-unchecked", what]) == (0, {}, [])
    assert check(*world, args=["--allow-unchecked", "Other"])[0] == 1


def test_no_words_of_all_clear_beside_what_was_not_checked():
    world = [*NODES, o.pod("p"), custom("argoproj.io/v1alpha1", "Workflow")]
    text = run("-", "--add-nodes", "n1=auto", input=stream(world)).stdout
    assert "Workflow x: any pods" in text and "--allow-unchecked Workflow.argoproj.io" in text
    assert "Everything fits" not in text and "No more nodes" not in text


def test_kinds_that_make_no_pods_pass():
    kinds = [
        ("v1", "ConfigMap"),
        ("rbac.authorization.k8s.io/v1", "Role"),
        ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
        ("monitoring.coreos.com/v1", "ServiceMonitor"),
        ("cert-manager.io/v1", "Certificate"),
    ]
    assert check(*NODES, *(custom(*kind) for kind in kinds)) == (0, {}, [])


def test_what_is_written_as_suspended_must_fit_once_resumed():
    assert check(*NODES, job(1, suspend=True)) == (0, {}, [])
    assert check(*NODES, job(9, suspend=True))[0] == 1
    assert check(*NODES, cron_job(o.pod("nightly", 9), suspend=True))[0] == 1


def test_the_clusters_suspended_job_is_unchecked():
    assert check(*NODES, stored(job(9, suspend=True))) == (1, {}, ["Job"])


def test_a_workload_of_the_cluster_whose_pods_cannot_be_made():
    web = stored(o.deployment(o.pod("web", priorityClassName="absent"), 1))
    assert check(*NODES, web) == (1, {}, ["Deployment"])


def test_a_pod_of_an_unknown_scheduler_is_unchecked():
    assert check(*NODES, o.pod("p", scheduler="brth")) == (1, {}, ["schedulers"])


@pytest.mark.parametrize(
    ("verb", "resources", "unchecked"),
    [
        ("filterVerb", {"example.com/share": 1}, ["extenders"]),
        ("bindVerb", {"example.com/share": 1}, ["extenders"]),
        ("filterVerb", {}, []),
    ],
)
def test_a_pod_that_an_extender_may_refuse_is_unchecked(tmp_path, verb, resources, unchecked):
    managed = [{"name": "example.com/share", "ignoredByScheduler": True}]
    extender = {"urlPrefix": "http://x.invalid", verb: "x", "managedResources": managed}
    (config := tmp_path / "config.json").write_text(json.dumps(HEADER | {"extenders": [extender]}))
    found = check(*NODES, o.pod("p", resources=resources), args=["--config", config])
    assert found == (len(unchecked), {}, unchecked)


@pytest.mark.parametrize(
    ("owner", "fields", "reason"),
    [
        ("StatefulSet/db", {}, "its controller waits until you delete it"),
        (None, {}, "create it again"),
        ("StrimziPodSet/kafka", {}, "its StrimziPodSet is not simulated"),
        ("ReplicaSet/web", {"tolerations": [{"operator": "Exists"}]}, "stays on it"),
        ("ReplicaSet/web", {"volumes": storage.mounts("single")}, "stays attached"),
        ("ReplicaSet/web", {"volumes": storage.mounts("shared")}, None),
        ("ReplicaSet/web", {}, None),
        ("Job/once", {}, None),
        ("DaemonSet/logs", {}, None),
    ],
)
def test_an_outage_fails_if_a_pod_would_stay_down(owner, fields, reason):
    shared, claim = storage.bound_pair("shared", "ReadWriteMany")
    shared["spec"]["accessModes"] = ["ReadWriteMany"]
    disks = [stored(each) for each in (*storage.bound_pair("single"), shared, claim)]
    disks += [storage.attachment(name, "n1") for name in ("single", "shared")]
    pod = running("p", "n1", 1, owner, **fields)
    code, down, _ = check(*NODES, *disks, pod, args=["--fail-nodes", "n1"])
    assert code == bool(reason) == len(down)
    assert not reason or reason in down["p"]


def test_a_pod_that_lands_on_a_failed_node_is_down():
    pod = o.pod("p", tolerations=[{"operator": "Exists"}])
    code, down, _ = check(NODES[0], pod, args=["--fail-nodes", "n1"])
    assert code == 1 and "unreachable node" in down["p"]


def test_a_removed_node_takes_only_its_bare_pods_with_it():
    pods = [running("bare", "n1"), running("db-0", "n1", 1, "StatefulSet/db")]
    code, down, _ = check(*NODES, *pods, args=["--remove-nodes", "n1"])
    assert (code, list(down)) == (1, ["bare"])


def test_a_bare_victim_is_down():
    urgent = o.pod("urgent", 4, priorityClassName="system-cluster-critical")
    code, down, _ = check(NODES[0], running("bare", "n1"), urgent)
    assert code == 1 and "preempted" in down["bare"]


@pytest.mark.parametrize(("cpu", "node", "code"), [(4, "n1", 0), (5, "n1", 1), (1, "n3", 1)])
def test_a_new_pod_that_names_its_node_must_fit_there(cpu, node, code):
    assert check(*NODES, o.deployment(o.pod("p", cpu, nodeName=node), 1))[0] == code


@pytest.mark.parametrize("limits", [{}, {"example.com/gpu": 2}])
def test_a_pod_that_the_api_server_would_refuse_is_down(limits):
    pod = o.pod("p", resources={"example.com/gpu": 1})
    pod["spec"]["containers"][0]["resources"]["limits"] = limits
    code, down, _ = check(o.node("n", resources={"example.com/gpu": 2}), pod)
    assert code == 1 and "limit for example.com/gpu" in down["p"]


def edited(name, cpus, new_cpu, node="n1", **spec):
    """A Deployment's running pods, and the Deployment with another request."""
    labels = {"app": name}
    pods = [
        running(f"{name}-abc-{n}", node, cpu, f"ReplicaSet/{name}-abc", labels=labels)
        for n, cpu in enumerate(cpus)
    ]
    return [*pods, workload("Deployment", o.pod(name, new_cpu), replicas=len(cpus), **spec)]


@pytest.mark.parametrize(
    ("cpus", "new_cpu", "strategy", "code"),
    [
        ([3], 2, {}, 1),
        ([3], 1, {}, 0),
        ([3], 2, {"type": "Recreate"}, 0),
        ([3], 2, {"rollingUpdate": {"maxUnavailable": 1}}, 0),
        ([3], 2, {"rollingUpdate": {"maxSurge": 0}}, 0),
        ([1] * 4, "900m", {}, 0),
        ([1] * 4, "900m", {"rollingUpdate": {"maxUnavailable": 0}}, 1),
    ],
)
def test_a_rollout_that_may_stop_no_pod_needs_room_for_one_more(cpus, new_cpu, strategy, code):
    found, down, _ = check(NODES[0], *edited("web", cpus, new_cpu, strategy=strategy))
    assert found == len(down) == code
    assert all("rollout of default/web" in why and "Insufficient" in why for why in down.values())


def test_one_rollout_can_make_room_for_another():
    assert check(NODES[0], *edited("a", [1], 2), *edited("b", [2], "500m")) == (0, {}, [])


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(("least", "code"), [(2, 0), (3, 1)])
def test_an_autoscalers_minimum_must_fit(version, least, code):
    target = {"kind": "Deployment", "name": "web"}
    spec = {"scaleTargetRef": target, "minReplicas": least, "maxReplicas": 9}
    autoscaler = custom(f"autoscaling/{version}", "HorizontalPodAutoscaler") | {"spec": spec}
    assert check(*NODES, workload("Deployment", o.pod("web", 4)), autoscaler)[0] == code


@pytest.mark.parametrize(
    ("kind", "spec", "is_unchecked"),
    [
        ("LimitRange", {"limits": [{"type": "Pod", "max": {"cpu": 1}}]}, True),
        (
            "LimitRange",
            {"limits": [{"type": "Container", "maxLimitRequestRatio": {"cpu": 1}}]},
            True,
        ),
        (
            "LimitRange",
            {"limits": [{"type": "PersistentVolumeClaim", "max": {"storage": 1}}]},
            False,
        ),
        ("ResourceQuota", {"hard": {"count/jobs.batch": 0}}, True),
        ("ResourceQuota", {"hard": {"count/deployments.apps": 0, "pods": 5}}, False),
    ],
)
def test_a_rule_that_is_not_applied_is_unchecked_if_it_governs_a_new_object(
    kind, spec, is_unchecked
):
    rule = custom("v1", kind) | {"spec": spec}
    assert check(*NODES, rule, job(2))[2] == [kind] * is_unchecked
    assert check(*NODES, rule, running("p", "n1"))[0] == 0


def test_a_groups_priority_class_must_exist_or_show_in_a_dumps_pods():
    group = custom("scheduling.volcano.sh/v1beta1", "PodGroup")
    group["spec"] = {"minMember": 1, "priorityClassName": "high"}
    world = [*NODES, group, o.pod("p", annotations={"scheduling.k8s.io/group-name": "x"})]
    result = run("-", "--check", input=stream(world))
    assert result.exit_code == 1
    assert "priority class high does not exist" in " ".join(result.stdout.split())
    assert check(*world, o.priority_class("high", 5))[0] == 0
    assert check(*world, running("old", "n1", priorityClassName="high", priority=5))[0] == 0
