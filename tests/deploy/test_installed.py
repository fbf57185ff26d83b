"""Berth as the chart runs it, on each supported Kubernetes: the chart's arguments, variables,
Redis set and service account, with the API server's audit log as the witness."""

import json
from types import SimpleNamespace
from uuid import uuid4

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import Sandbox, binaries, devices, gangs, objects, queues
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import NAMESPACE, RESTRICTED, example, of_kind, render, run
from tests.deploy.host import Host, RedisPod, wait_master
from tests.deploy.monitoring import queries, selectors
from tests.e2e.extender import Extender

USER = f"system:serviceaccount:{NAMESPACE}:berth"
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": [USER]}],
}
DEVICES = "resource.k8s.io"
EXTENDED = "example.com/by-extender"
POOL = {"pool": "berth"}
VOLCANO, KUEUE = "scheduling.volcano.sh/v1beta1", "kueue.x-k8s.io/v1beta2"
KAI = "scheduling.run.ai/v2alpha2"
# Kubernetes serves its own PodGroups from 1.37, and no definition can stand in for them.
NOT_SERVED = {
    ("scheduling.k8s.io", "podgroups", "get"),
    ("scheduling.k8s.io", "podgroups", "watch"),
    ("scheduling.k8s.io", "podgroups/status", "patch"),
    (DEVICES, "devicetaintrules", "watch"),  # also from 1.37
    (DEVICES, "resourceclaims/binding", "patch"),  # checked, from 1.36, on a write of the status
    (DEVICES, "resourceclaims/binding", "update"),
}
# A leader of 0.2 needs these until the rollout has replaced it.
FOR_THE_LAST_RELEASE = {
    (DEVICES, "resourceclaims", "patch"),
    (DEVICES, "resourceclaims/status", "patch"),
}
OPEN_TO_ALL = {("authorization.k8s.io", "selfsubjectaccessreviews", "create")}


@pytest.fixture(scope="module", params=[binaries.KUBERNETES, binaries.PREVIOUS_KUBERNETES])
def cluster(request, tmp_path_factory):
    policy = tmp_path_factory.mktemp("audit") / "policy.json"
    policy.write_text(json.dumps(AUDIT_POLICY))
    flags = [f"--audit-policy-file={policy}", f"--audit-log-path={policy.with_name('log')}"]
    if request.param == binaries.KUBERNETES:
        flags.append("--feature-gates=DRAExtendedResource=true")
    with Sandbox(redis=False, kubernetes_version=request.param, apiserver_args=flags) as sandbox:
        sandbox.audit_log = policy.with_name("log")
        stand_ins = [
            gangs.stand_in_crd(KAI, "PodGroup", "podgroups"),
            gangs.stand_in_crd(KUEUE, "Topology", "topologies", "Cluster"),
        ]
        gangs.install_crds(sandbox.api, stand_ins)
        yield sandbox


@pytest.fixture(scope="module")
def extender():
    """Without `nodeCacheCapable`, so it is sent whole nodes."""
    with Extender() as extender:
        extender.verbs["/filter"] = lambda request: {"Nodes": request["Nodes"]}
        yield extender


@pytest.fixture(scope="module")
def installed(cluster, extender):
    """An installation that has been put through everything that Berth does."""
    values = example("node-pool.yaml")
    managed = [{"name": EXTENDED, "ignoredByScheduler": True}]
    asked = {"urlPrefix": extender.url, "filterVerb": "filter", "managedResources": managed}
    values["config"]["extenders"] = [asked]
    at_once = {"name": "Defragmentation", "args": {"afterSeconds": 0, "minRunSeconds": 0}}
    values["config"]["profiles"][0]["pluginConfig"].append(at_once)
    rendered = render(values)
    host = Host(cluster, rendered)
    redis_pods = [RedisPod(host, ordinal) for ordinal in range(3)]
    controllers = cluster.control_plane.start_controller_manager(has_kubelets=False)
    cluster.api.create(objects.namespace(NAMESPACE, RESTRICTED))
    cluster.api.create_many(rendered)
    token = cluster.service_account_token("berth", NAMESPACE)
    identity = {"KUBECONFIG": str(cluster.write_kubeconfig("berth", token))}
    replicas = [host.start_berth(f"berth-{suffix}", "scheduler", identity) for suffix in "ab"]
    worker = host.start_berth("berth-worker-a", "worker")
    for member in [*replicas, worker]:
        member.wait_ready()

    def leader():
        holder = (cluster.commit_log() or {}).get("holder")
        return next((r for r in replicas if r.id == holder and r.alive), None)

    def in_pod(*args):
        return run(*BERTH, *args, env=host.container("berth-a", "scheduler").env | identity)

    def worker_has_helped():
        name = f"filler-{uuid4()}"
        # The leader asks only about what is new to it.
        schedule(cluster, name, tolerations=[{"key": name, "operator": "Exists"}])
        return first.metrics().value("berth_shard_evaluations_total", by="worker")

    first = wait_until(leader, "a leader")
    controllers.wait_for(lambda: cluster.api.find("ServiceAccount", "default"))
    cluster.api.create(objects.node("pooled", cpu=2, labels=POOL))
    cluster.api.create(objects.node("other", cpu=64))
    cluster.api.create(objects.pod("too-big", cpu=3))
    # It fails the same way after every backoff, which turns its event into a series.
    too_many = {f"example.com/r{number}": 1 for number in range(33)}
    cluster.api.create(with_limits(objects.pod("unsupported"), too_many))
    preempt(cluster)
    bind_volumes(cluster)
    schedule_gangs(cluster)
    move_a_pod(cluster)
    schedule(cluster, "asked-about", resources={EXTENDED: 1})
    explain_workloads(cluster, host.container("berth-a", "scheduler").env | identity)
    if cluster.kubernetes_version == binaries.KUBERNETES:
        allocate_devices(cluster)
    wait_until(lambda: has_event_series(cluster), "a repeated event")
    wait_until(worker_has_helped, "the worker to evaluate a shard", interval=1)
    seen = SimpleNamespace(
        rendered=rendered,
        secrets=[token, redis_pods[0].password],
        metrics={"berth": first.metrics(), "berth-worker": worker.metrics()},
        status=in_pod("status", "--json"),
        explanation=in_pod("explain", "default/too-big"),
    )

    first.kill()
    second = wait_until(leader, "the standby to take over")
    schedule(cluster, "after-failover")
    master = wait_master(redis_pods)
    assert master.container.passes(master.container.spec["lifecycle"]["preStop"])
    master.delete()
    schedule(cluster, "after-redis-failover")

    for pod in redis_pods:
        pod.server.kill()
    wait_until(lambda: not second.metrics().value("berth_redis_up"), "Redis to be missed")
    seen.probes_without_redis = [
        probe(member, host.container(member.id, name).spec)
        for member, name in [(second, "scheduler"), (worker, "worker")]
    ]
    seen.requests = [json.loads(line) for line in cluster.audit_log.read_text().splitlines()]
    return seen


def schedule(cluster, name, cpu="1m", **spec):
    cluster.api.create(objects.pod(name, cpu, **spec))
    assert cluster.wait_bound(name) == "pooled"


def preempt(cluster):
    cluster.api.create(objects.priority_class("urgent", 1000))
    schedule(cluster, "victim", cpu=1, terminationGracePeriodSeconds=0)
    schedule(cluster, "preemptor", cpu="1500m", priorityClassName="urgent")
    assert not cluster.api.find("Pod", "victim")


def schedule_gangs(cluster):
    api = cluster.api
    api.create(gangs.elastic_quota("default", max={"memory": "1Ti"}))
    api.create(gangs.pod_group("pair", 2))
    api.create(gangs.pod_group("pair", 2) | {"apiVersion": VOLCANO})
    api.create(gangs.pod_group("pair", 2) | {"apiVersion": KAI})
    pods = [gangs.member(f"member-{number}", "pair", "1m") for number in range(2)]
    for number in range(2):
        pods.append(objects.pod(f"volcano-{number}", "1m"))
        pods[-1]["metadata"]["annotations"] = {"scheduling.k8s.io/group-name": "pair"}
        pods.append(objects.pod(f"kai-{number}", "1m"))
        pods[-1]["metadata"]["annotations"] = {"pod-group-name": "pair"}
    for pod in api.create_many(pods):
        cluster.wait_bound(pod["metadata"]["name"])
    wait_until(lambda: api.get("ElasticQuota", "default").get("status"), "the quota's status")


def move_a_pod(cluster):
    """Of a real Deployment in a Queue, on two nodes of their own."""
    api, slot = cluster.api, "example.com/slot"

    def add_node(name):
        api.create(
            objects.node(name, labels=POOL, resources={slot: 2}, taints=[objects.taint(slot)])
        )

    def pod(name, slots, **spec):
        spec |= {"tolerations": [{"key": slot, "operator": "Exists"}], "resources": {slot: slots}}
        return objects.pod(name, None, namespace="team", terminationGracePeriodSeconds=0, **spec)

    def web_runs_on(node):
        return [
            p["spec"].get("nodeName") for p in api.list("Pod", "team", labelSelector="app")
        ] == [node]

    api.create_many([queues.queue("team"), queues.team("team", movable=True)])
    wait_until(lambda: api.find("ServiceAccount", "default", "team"), "the namespace")
    add_node("left")
    api.create(objects.deployment(pod("web", 1), 1))
    wait_until(lambda: web_runs_on("left"), "the Deployment to run")
    api.create(pod("fixed", 1, nodeName="right"))
    add_node("right")
    api.create(pod("large", 2))
    wait_until(lambda: web_runs_on("right"), "the Deployment's pod to move")
    wait_until(
        lambda: api.get("Pod", "large", "team")["spec"].get("nodeName"), "its room to be used"
    )
    wait_until(lambda: api.get(queues.QUEUE, "team").get("status"), "the Queue's status")


def explain_workloads(cluster, env):
    """One of each kind that `berth explain` takes. None has a pod."""
    labels = {"app": "idle"}
    pod = objects.pod("idle", nodeSelector={"pool": "none"})["spec"]
    spec = {"template": {"metadata": {"labels": labels}, "spec": pod}}
    daemons = spec | {"selector": {"matchLabels": labels}}
    job = {"suspend": True, "template": {"spec": pod | {"restartPolicy": "Never"}}}
    specs = dict.fromkeys(("Deployment", "ReplicaSet", "StatefulSet"), daemons | {"replicas": 0})
    specs |= {"DaemonSet": daemons, "ReplicationController": spec | {"replicas": 0}, "Job": job}
    specs["CronJob"] = {"schedule": "@yearly", "jobTemplate": {"spec": job}}
    for kind, spec in specs.items():
        cluster.api.create({"kind": kind, "metadata": {"name": "idle"}, "spec": spec})
        result = CliRunner().invoke(app, ["explain", f"default/{kind}/idle"], env=env)
        assert result.exit_code == 0, result.output


def with_limits(pod, limits):
    pod["spec"]["containers"][0]["resources"] = {"limits": limits}
    return pod


def allocate_devices(cluster):
    """The controller makes one pod's claim from a template, and Berth makes the other's."""
    api = cluster.api
    api.create(devices.device_class(extendedResourceName="example.com/gpu"))
    api.create(devices.gpus("pooled", 3))
    api.create(devices.template("gpu", devices.request()))
    api.create(devices.pod("templated", templates=["gpu"], cpu="1m"))
    api.create(with_limits(objects.pod("extended"), {"example.com/gpu": 2}))
    assert cluster.wait_bound("templated") == cluster.wait_bound("extended") == "pooled"
    made = api.get("Pod", "extended")["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    assert len(devices.allocated(api.get("ResourceClaim", made))) == 2


def bind_volumes(cluster):
    """One claim gets a volume that exists. For the other, this plays the provisioner."""
    api = cluster.api
    storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": "late"}

    def volume(name, **spec):
        spec |= {"capacity": {"storage": "1Gi"}, "csi": {"driver": "disk", "volumeHandle": name}}
        api.create({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": storage | spec})

    def claim(name):
        spec = storage | {"resources": {"requests": {"storage": "1Gi"}}}
        api.create({"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
        return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]

    def selected_node():
        metadata = api.get("PersistentVolumeClaim", "provisioned")["metadata"]
        return metadata.get("annotations", {}).get("volume.kubernetes.io/selected-node")

    late = {"provisioner": "disk", "volumeBindingMode": "WaitForFirstConsumer"}
    api.create({"kind": "StorageClass", "metadata": {"name": "late"}, **late})
    volume("existing")
    wait_until(lambda: api.get("PersistentVolume", "existing")["status"]["phase"] == "Available")
    schedule(cluster, "static", volumes=claim("static"))
    assert api.get("PersistentVolumeClaim", "static")["spec"]["volumeName"] == "existing"

    api.create(objects.pod("dynamic", "1m", volumes=claim("provisioned")))
    assert wait_until(selected_node, "a node for the claim") == "pooled"
    uid = api.get("PersistentVolumeClaim", "provisioned")["metadata"]["uid"]
    volume("new", claimRef={"namespace": "default", "name": "provisioned", "uid": uid})
    assert cluster.wait_bound("dynamic") == "pooled"


def has_event_series(cluster):
    return any("series" in event for event in cluster.api.list("events.k8s.io/v1/Event"))


def probe(member, container):
    kinds = {"livenessProbe", "readinessProbe"} & container.keys()
    return {member.get(container[kind]["httpGet"]["path"]).status for kind in kinds}


def test_nothing_is_forbidden(cluster, installed):
    statuses = [(r.get("responseStatus", {}).get("code"), r) for r in installed.requests]
    assert [(r["verb"], r["requestURI"]) for code, r in statuses if code == 403] == []


def test_every_granted_verb_is_used(cluster, installed):
    granted = {
        (group, resource, verb)
        for role in of_kind(installed.rendered, "ClusterRole", "Role")
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }
    used = set()
    for request in installed.requests:
        if target := request.get("objectRef"):
            resource = "/".join(filter(None, [target["resource"], target.get("subresource")]))
            used.add((target.get("apiGroup", ""), resource, request["verb"]))
    if cluster.kubernetes_version == binaries.PREVIOUS_KUBERNETES:  # which lacks their API
        granted -= {rule for rule in granted if rule[0] == DEVICES and rule[2] != "list"}
    assert granted - NOT_SERVED - FOR_THE_LAST_RELEASE == used - OPEN_TO_ALL


def test_requests_get_the_priority_levels_of_kube_scheduler(cluster, installed):
    text = cluster.api.request("GET", "/metrics")
    for level in ("leader-election", "workload-high"):
        labels = f'flow_schema="{NAMESPACE}-berth-{level}",priority_level="{level}"'
        assert f"apiserver_flowcontrol_dispatched_requests_total{{{labels}}}" in text


def test_alerts_and_dashboard_read_series_that_exist(cluster, installed):
    missing = [
        (metric, labels)
        for query in queries()
        for metric, labels in selectors(query)
        if not metric.startswith("berth_queue_")  # there is no Queue here: see test_queues.py
        if not any(
            sample.name == metric and labels.items() <= (sample.labels | {"job": job}).items()
            for job, scrape in installed.metrics.items()
            for sample in scrape.samples
        )
    ]
    assert missing == []


def test_status_and_explain_need_no_flags_in_a_pod(cluster, installed):
    assert {r["id"] for r in json.loads(installed.status)["replicas"]} == {"berth-a", "berth-b"}
    assert "Insufficient cpu" in installed.explanation


def test_a_redis_outage_fails_no_probe(cluster, installed):
    assert installed.probes_without_redis == [{200}, {200}]


def test_secrets_reach_no_log_argument_metric_status_or_object(cluster, installed):
    members = [*cluster.replicas.values(), *cluster.workers.values()]
    written = [*cluster.api.list("Lease"), *cluster.api.list("Event", "default")]
    shown = [
        installed.status,
        installed.explanation,
        yaml.safe_dump(written),
        *(scrape.text for scrape in installed.metrics.values()),
        *(member.log() + " ".join(member.command) for member in members),
    ]
    assert [text for text in shown for secret in installed.secrets if secret in text] == []
