"""The chart with its own values, and real workloads on it."""

import psutil
import pytest
import urllib3

from cluster.lab.sandbox import gangs, objects
from tests.deploy import chaos
from tests.deploy.chart import NAMESPACE, ROOT
from tests.kubelets import machine, spawner
from tests.kubelets.cluster import bound_by_berth, pod

CLUSTER = {"count": 3}
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
HELM = f"--helm={NAMESPACE}/berth"
SLOT = "example.com/slot"

short = pytest.mark.short


def offer_slots(cluster, node, count):
    def allocatable():
        return cluster.api.get("Node", node)["status"]["allocatable"].get(SLOT)

    status = {"status": {"capacity": {SLOT: str(count)}}}
    cluster.api.patch("Node", node, status, subresource="status")
    cluster.wait(lambda: allocatable() == str(count), "the kubelet to offer the slots")


def refusal(cluster, pod):
    found = cluster.api.get("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
    conditions = found["status"].get("conditions", ())
    return next((c["message"] for c in conditions if c.get("reason") == "Unschedulable"), None)


@short
def test_a_node_can_write_nothing_of_the_machine(cluster):
    node = cluster.nodes["node-1"]
    shared = ["/usr", "/sys/kernel", "/proc/sys/kernel/pid_max", ROOT]
    assert not node.run("find", *shared, "-maxdepth", "0", "-writable")
    sysctls = [f"/proc/sys/{name}" for name in machine.KUBELET_SYSCTLS]
    assert set(node.run("stat", "--file-system", "--format=%T", *sysctls).split()) == {"tmpfs"}
    assert node.run("cat", "/sys/fs/cgroup/pids/pids.max") == "3000\n"


@short
def test_a_rejection_would_be_noticed(cluster):
    cluster.api.create(pod("bound-by-hand", scheduler="nobody", cpu=10_000, nodeName="node-1"))
    (line,) = cluster.wait(cluster.rejections, "the kubelet to reject the pod")
    assert "OutOfcpu" in line
    cluster.api.delete("Pod", "bound-by-hand")


@short
def test_a_pod_is_bound_and_runs(cluster, release):
    assert bound_by_berth(cluster.run_a_pod())


@short
@pytest.mark.parametrize(
    ("component", "container"),
    [("scheduler", "scheduler"), ("worker", "worker"), ("redis", "server"), ("redis", "sentinel")],
)
def test_containers_are_confined_and_only_replicas_have_a_token(release, component, container):
    script = f"cat /proc/self/status /proc/mounts; if [ -r {TOKEN} ]; then echo token; fi"
    output = release.exec(min(release.pods(component)), "sh", "-c", script, container=container)
    lines = [line.split() for line in output.splitlines()]
    assert ["Uid:", "65532", "65532", "65532", "65532"] in lines
    assert ["CapBnd:", "0000000000000000"] in lines
    assert ["NoNewPrivs:", "1"] in lines
    assert ["Seccomp:", "2"] in lines
    (root,) = [line for line in lines if line[1:2] == ["/"]]
    assert "ro" in root[3].split(",")
    assert (["token"] in lines) == (component == "scheduler")


@short
def test_a_plugin_could_write_a_temporary_file(release):
    code = "import tempfile; print(tempfile.TemporaryFile().write(b'x'))"
    assert release.exec(min(release.pods("worker")), "python", "-c", code) == "1\n"


@short
def test_status_and_explain_need_no_flags_in_a_pod(cluster, release):
    release.wait_workers_synced(2)
    too_big = cluster.api.create(pod("too-big", cpu=10_000))
    cluster.wait(lambda: refusal(cluster, too_big), "a refusal")
    assert "Insufficient cpu" in release.exec("deploy/berth", "berth", "explain", "default/too-big")
    cluster.api.delete("Pod", "too-big")


@short
def test_an_indexed_job_starts_whole_or_not_at_all(cluster, release):
    offer_slots(cluster, "node-1", 2)
    script = "echo $JOB_COMPLETION_INDEX >/dev/termination-log"
    member = pod("train", script, resources={SLOT: 1}, restartPolicy="Never")
    template = {"metadata": {"labels": {gangs.GROUP_LABEL: "train"}}, "spec": member["spec"]}
    spec = {"completionMode": "Indexed", "completions": 3, "parallelism": 3, "template": template}
    cluster.api.create(gangs.pod_group("train", 3))
    cluster.api.create({"kind": "Job", "metadata": {"name": "train"}, "spec": spec})

    def members():
        return cluster.api.list("Pod", "default", labelSelector="job-name=train")

    cluster.wait(lambda: sum(bool(refusal(cluster, p)) for p in members()) == 3, "three refusals")
    assert not any("nodeName" in each["spec"] for each in members())
    offer_slots(cluster, "node-2", 1)
    cluster.wait(lambda: cluster.api.get("Job", "train")["status"].get("succeeded") == 3, "the Job")
    ends = [each["status"]["containerStatuses"][0]["state"]["terminated"] for each in members()]
    assert sorted(end["message"] for end in ends) == ["0\n", "1\n", "2\n"]


@short
def test_a_preemptor_starts_only_when_its_victim_has_ended(cluster, release):
    """A kubelet counts a pod until its containers have stopped, and would reject one sent early."""
    offer_slots(cluster, "node-3", 1)
    cluster.api.create(objects.priority_class("urgent", 1000))
    wants = {"resources": {SLOT: 1}, "nodeSelector": {objects.HOSTNAME: "node-3"}}
    cluster.api.create(pod("victim", terminationGracePeriodSeconds=4, **wants))
    cluster.wait_ready("victim")
    cluster.run_a_pod(priorityClassName="urgent", **wants)
    assert not cluster.api.find("Pod", "victim")


@short
def test_probes_of_redis_leave_no_zombie(cluster, release):
    def zombies():
        return [each for each in node.processes() if each.status() == psutil.STATUS_ZOMBIE]

    node = release.node_of("berth-redis-0")
    # BusyBox's timeout leaves a watcher, which ends within a second.
    probes = "for i in 1 2 3; do sh /etc/berth/redis.sh server-ready; done; sleep 2"
    release.exec("berth-redis-0", "sh", "-c", probes, container="server")
    cluster.wait(lambda: not zombies(), "every orphan to be reaped", (psutil.NoSuchProcess,))


@short
def test_a_redis_pod_recovers_in_a_new_sandbox(cluster, release):
    name = max(release.pods("redis").keys() - {release.redis_master()})
    before = release.pods("redis")[name]
    node = release.node_of(name)
    labels = f'labels."io.kubernetes.pod.name"=={name},labels."io.cri-containerd.kind"==sandbox'
    sandbox = node.run("ctr", "--namespace=k8s.io", "containers", "list", "--quiet", labels).strip()
    node.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", sandbox)

    def has_new_address():
        return release.pods("redis")[name]["status"].get("podIP") not in (None, address)

    address = before["status"]["podIP"]
    cluster.wait(has_new_address, "a new sandbox")
    cluster.wait(lambda: "PONG" in release.redis(name, "ping", port=26379), name, (AssertionError,))
    assert cluster.wait_ready(name, NAMESPACE)["metadata"]["uid"] == before["metadata"]["uid"]


@short
def test_a_drain_needs_no_flag_and_never_puts_redis_members_together(cluster, release):
    node = release.node_of(release.leader()).name
    (member,) = [name for name in release.pods("redis") if release.node_of(name).name == node]
    cluster.kubectl("drain", node, "--timeout=400s")
    assert bound_by_berth(cluster.run_a_pod())
    successor = cluster.wait(lambda: release.pods("redis").get(member), "the member's successor")
    assert "anti-affinity" in cluster.wait(lambda: refusal(cluster, successor), "its refusal")
    cluster.kubectl("uncordon", node)
    release.wait_whole()
    assert release.node_of(member).name == node


def test_jupyterhubs_spawner_starts_servers_that_answer(cluster, release):
    users = ["ada", "grace"]
    for user, url in zip(users, spawner.spawn(cluster.kubeconfig, *users), strict=True):
        retries = urllib3.Retry(10, backoff_factor=0.2)
        assert urllib3.request("GET", url, retries=retries).data.decode() == f"{user}\n"
        assert bound_by_berth(cluster.api.get("Pod", f"jupyter-{user}"))
        cluster.api.delete("Pod", f"jupyter-{user}")


def test_chaos_heals_every_fault_and_starts_no_sandbox(cluster, release, tmp_path):
    with chaos.started(cluster, tmp_path, HELM) as run:
        assert "Go ahead?" in run.finish(0)
    assert len(run.faults()) == 5
    assert {each["kind"] for each in run.faults() if each["takeover"]} >= {
        "delete-leader",
        "step-down",
    }
    nodes = cluster.nodes.values()
    assert sum(node.sandboxes_started(NAMESPACE) for node in nodes) >= 8
    assert sum(node.sandboxes_started("berth-chaos-") for node in nodes) == 0


def test_chaos_leaves_nothing_behind_after_ctrl_c(cluster, release, tmp_path):
    release.wait_whole()
    leader = release.leader()
    with chaos.started(cluster, tmp_path, HELM, "delete-leader", "--faults=100") as run:
        run.wait_for(lambda: release.leader() != leader, "the fault")
        run.press_ctrl_c()
        assert "the run was interrupted" in run.finish(1)
    release.wait_whole()
