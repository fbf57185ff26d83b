"""`--live` judges as the running Berth does, or fails the check."""

import json
from urllib.parse import urlsplit

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.queues import queue, team
from cluster.lab.sandbox.waiting import wait_until
from tests.support.simulate import run, stream

CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- pluginConfig:
  - name: NodeAffinity
    args:
      addedAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("live") / "config.yaml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def cluster(module_sandbox, config):
    api = module_sandbox.api
    api.create_many([o.node("pool", 1, labels={"pool": "berth"}), o.node("large"), o.pod("first")])
    module_sandbox.start_berth(1, 0, ["--config", str(config)])
    module_sandbox.wait_bound("first")
    return module_sandbox


def check(kubeconfig, *args, scheduler="berth"):
    text = stream([o.pod("p", 2, scheduler=scheduler)])
    result = run("-", "--check", "--json", "--kubeconfig", kubeconfig, *args, input=text)
    answer = json.loads(result.stdout)
    [pod] = answer["pods"]
    return result.exit_code, pod["node"], [each["what"] for each in answer["unchecked"]]


def test_the_leaders_configuration_applies_to_its_own_pods(cluster, config):
    for source in ([], ["--redis", cluster.redis_url], ["--config", config]):
        assert check(cluster.kubeconfig, *source) == (1, None, [])
        assert check(cluster.kubeconfig, *source, scheduler="default-scheduler") == (0, "large", [])


def test_without_it_the_check_fails(cluster):
    unknown = (1, "large", ["configuration"])
    other = ["--redis", cluster.redis_url, "--scheduler-name", "other"]
    assert check(cluster.kubeconfig, *other, scheduler="other") == unknown
    other += ["--allow-unchecked", "configuration"]
    assert check(cluster.kubeconfig, *other, scheduler="other") == (0, "large", [])


def test_the_lease_stands_in_for_a_redis_that_cannot_be_used(cluster):
    no_such_database = urlsplit(cluster.redis_url)._replace(path="/99").geturl()
    assert check(cluster.kubeconfig, "--redis", no_such_database) == (1, None, [])


def test_where_berth_is_not_installed_there_is_none_to_miss(cluster):
    args = ["--scheduler-name", "other"]
    assert check(cluster.kubeconfig, *args, scheduler="other") == (0, "large", [])


def test_what_may_not_be_read_is_unchecked(cluster):
    meta = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "reader"}}
    binding = {
        "kind": "ClusterRoleBinding",
        "subjects": [{"kind": "ServiceAccount", "name": "reader", "namespace": "default"}],
        "roleRef": {"kind": "ClusterRole", "name": "system:kube-scheduler"},
    }
    volumes = {"roleRef": {"kind": "ClusterRole", "name": "system:volume-scheduler"}}
    cluster.api.create(meta | {"apiVersion": "v1", "kind": "ServiceAccount"})
    cluster.api.create(meta | binding)
    cluster.api.create(meta | binding | volumes | {"metadata": {"name": "volume-reader"}})
    kubeconfig = cluster.write_kubeconfig("reader", cluster.service_account_token("reader"))
    code, _, unchecked = wait_until(lambda: check(kubeconfig), ignore=(json.JSONDecodeError,))
    assert code == 1 and {"configuration", "ResourceQuota", "LimitRange"} <= set(unchecked)


def test_the_lease_is_enough_if_the_leader_runs_the_default_profile(cluster):
    cluster.start_replica(
        "plain",
        "--scheduler-name=plain",
        "--lease-namespace=default",
        kubeconfig=cluster.kubeconfig,
    )
    wait_until(lambda: cluster.api.find("Lease", "plain", "default"), "its Lease")
    args = ["--scheduler-name", "plain", "--lease-namespace", "default"]
    assert check(cluster.kubeconfig, *args, scheduler="plain") == (0, "large", [])


def test_the_clusters_queues_apply_and_a_file_may_change_one(cluster, config):
    cluster.api.create_many([queue("small", capability={"cpu": 1}), team("a", "small")])

    def node_with(*objects):
        text = stream([*objects, o.pod("p", 2, namespace="a", scheduler="default-scheduler")])
        flags = ["--live", "--json", "--kubeconfig", cluster.kubeconfig, "--config", config]
        [pod] = json.loads(run("-", *flags, input=text).stdout)["pods"]
        return pod["node"]

    assert node_with() is None
    assert node_with(queue("small", capability={"cpu": 2})) == "large"
