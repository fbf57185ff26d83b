"""A cluster that boots with no kube-scheduler, then gets one, and has it replaced again."""

import pytest
import yaml

from cluster.lab.sandbox import objects
from tests.deploy.chart import DEPLOY, example
from tests.kubelets import images, network
from tests.kubelets.cluster import bound_by_berth, is_ready, pod
from tests.kubelets.release import Release

CLUSTER = {"count": 3, "bare": True}
CONTROL_PLANE = ["node-1", "node-2"]
DEFAULT = "default-scheduler"
SYSTEM = {"namespace": "kube-system", "scheduler": DEFAULT}


def with_host_path(made, path):
    made["spec"] |= {"hostNetwork": True, "volumes": [{"name": "host", "hostPath": {"path": path}}]}
    made["spec"]["containers"][0]["volumeMounts"] = [{"name": "host", "mountPath": path}]
    return made


def network_plugin():
    """As real ones do, a DaemonSet writes each node's CNI configuration, and so makes it ready."""
    config = network.cni_config("'${NODE#node-}'")
    script = f"echo '{config}' >/etc/cni/net.d/pods.conflist; exec sleep 100000"
    made = pod("network", script, tolerations=[{"operator": "Exists"}], **SYSTEM)
    node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    made["spec"]["containers"][0]["env"] = [node]
    daemons = objects.deployment(with_host_path(made, "/etc/cni/net.d"), 0) | {"kind": "DaemonSet"}
    del daemons["spec"]["replicas"]
    return daemons


def kube_scheduler():
    kubeconfig = "/etc/kubernetes/scheduler.conf"
    made = with_host_path(pod("kube-scheduler", **SYSTEM), kubeconfig)
    command = ["kube-scheduler", f"--kubeconfig={kubeconfig}", "--secure-port=0"]
    made["spec"]["containers"][0] |= {"image": images.KUBE_SCHEDULER, "command": command}
    return made


def on_control_plane(cluster, *args):
    for name in CONTROL_PLANE:
        cluster.nodes[name].run(DEPLOY / "static-pod.sh", *args)


@pytest.fixture(scope="module")
def release(cluster):
    cluster.api.create(network_plugin())
    dns = pod("dns", priorityClassName="system-cluster-critical", **SYSTEM)
    cluster.api.create(objects.deployment(dns, 2))
    release = Release(cluster, "kube-system", DEFAULT)
    release.install(example("static-pod.yaml"))
    on_control_plane(cluster, "install")
    return release


def test_berth_places_the_network_plugin_dns_and_its_own_redis_and_workers(cluster, release):
    assert not cluster.api.find("Lease", "kube-scheduler", "kube-system")
    cluster.wait_nodes_ready()
    release.wait_whole()
    placed = cluster.api.list("Pod", "kube-system")
    placed = [each for each in placed if each["metadata"]["name"] not in release.pods("scheduler")]
    assert len(placed) == 3 + 2 + 3 + 2
    assert all(map(bound_by_berth, placed))
    release.wait_workers_synced(2)
    assert bound_by_berth(cluster.run_a_pod(DEFAULT))


def test_the_password_is_in_no_pod_and_in_a_file_for_root_alone(cluster, release):
    url = cluster.nodes["node-1"].etc / "kubernetes/berth/redis-url"
    assert url.stat().st_mode & 0o077 == 0
    assert url.read_text().strip().rpartition("=")[2] not in str(release.pods())


def test_the_other_static_pod_leads_when_the_leaders_node_loses_power(cluster, release):
    leader = release.leader()
    node = release.node_of(leader)
    node.power_off()
    release.leader(other_than=leader)
    assert bound_by_berth(cluster.run_a_pod(DEFAULT, nodeSelector={objects.HOSTNAME: "node-3"}))
    node.power_on()
    release.wait_workers_synced(2)
    release.wait_whole()


def test_kube_scheduler_comes_back_and_is_replaced_again(cluster, release):
    def kube_schedulers():
        pods = cluster.api.list("Pod", "kube-system")
        return [
            p for p in pods if p["metadata"]["name"].startswith("kube-scheduler") and is_ready(p)
        ]

    for name in CONTROL_PLANE:  # where `install` would have set it aside
        manifest = yaml.safe_dump(kube_scheduler())
        cluster.nodes[name].run("tee", "/etc/kubernetes/kube-scheduler.yaml", input=manifest)
    with pytest.raises(AssertionError, match="Berth still runs here"):
        on_control_plane(cluster, "restore")
    on_control_plane(cluster, "stop")
    cluster.wait(lambda: not release.pods("scheduler"), "Berth to stop")
    on_control_plane(cluster, "restore")
    release.uninstall()
    cluster.wait(lambda: len(kube_schedulers()) == 2, "kube-scheduler to start")
    assert not bound_by_berth(cluster.run_a_pod(DEFAULT))

    with pytest.raises(AssertionError, match="must have one release of Berth"):
        on_control_plane(cluster, "install")
    assert (cluster.nodes["node-1"].etc / "kubernetes/manifests/kube-scheduler.yaml").exists()
    release.install(example("static-pod.yaml"))
    on_control_plane(cluster, "install")
    cluster.wait(lambda: not kube_schedulers(), "kube-scheduler to stop")
    release.wait_whole()
    assert bound_by_berth(cluster.run_a_pod(DEFAULT))
