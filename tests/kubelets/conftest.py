"""Fixtures on real kubelets. `make test-cluster` runs these tests, and pytest does not."""

import os

import pytest

from cluster.lab.sandbox import binaries
from tests.deploy.chart import run
from tests.kubelets import machine, network
from tests.kubelets.cluster import Cluster
from tests.kubelets.release import Release

OUTSIDE = os.environ.get(machine.OUTSIDE_VARIABLE, "").split()
collect_ignore_glob = [] if OUTSIDE else ["test_*.py"]


@pytest.fixture(scope="session")
def hub():
    machine.insist_on_namespaces(OUTSIDE)
    os.nice(-os.nice(0))  # the hub's cgroup has taken the niceness over, for all that is in it
    run("mount", "--types=tmpfs", "tmpfs", "/run")
    network.make_bridge()
    folders = [str(binaries.find(name).parent) for name in ("kube-apiserver", "etcd", "helm")]
    folders.append(str(binaries.find("kubectl").parent))
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ["PATH"]])
    os.environ["KUBECACHEDIR"] = "/run/kube-cache"


@pytest.fixture(scope="module")
def cluster(hub, request, tmp_path_factory):
    """A cluster for one module, as its CLUSTER describes it."""
    with Cluster(tmp_path_factory.mktemp("cluster")).running(**request.module.CLUSTER) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def release(cluster):
    """The chart with its own values, and the definitions of gangs. It ends with the cluster."""
    release = Release(cluster)
    release.install({"installCRDs": True})
    release.wait_whole()
    return release


@pytest.fixture(autouse=True)
def no_kubelet_rejects_a_pod(cluster):
    yield
    assert not [line for line in cluster.rejections() if "bound-by-hand" not in line]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("the cluster", cluster.describe()))
        if release := item.funcargs.get("release"):
            report.sections.append(("the release's logs", release.logs()))
    return report
