"""Releases with other values, one after another, each removed as docs/install.md says."""

import subprocess

import pytest

from cluster.lab.sandbox import binaries, objects
from tests.deploy import chaos
from tests.deploy.chart import DEPLOY, NAMESPACE, example
from tests.kubelets import network
from tests.kubelets.release import Release

CLUSTER = {"count": 2}
# Each of these characters would have to be escaped in a URL.
PASSWORD = "p@ss/w?rd#%41:x"


def assert_it_outlasts_its_leader(release, **spec):
    deleted = release.leader()
    release.api.delete("Pod", deleted, NAMESPACE, grace=None)
    release.leader(other_than=deleted)
    ran = release.cluster.run_a_pod(**spec)
    release.wait_whole()
    return ran


@pytest.fixture
def pool(cluster):
    cluster.kubectl("label", "nodes", "node-2", "pool=berth")
    cluster.kubectl("taint", "nodes", "node-2", "pool=berth:NoSchedule")
    yield "node-2"
    cluster.kubectl("taint", "nodes", "node-2", "pool-")


def test_a_trial_on_one_pool_outlasts_its_leader_and_its_one_redis(cluster, pool, tmp_path):
    """Steps 2 and 3 of docs/install.md."""
    with Release(cluster).installed(example("trial.yaml") | example("node-pool.yaml")) as release:
        assert len(release.pods()) == 3
        tolerations = [{"key": "pool", "operator": "Exists"}]
        ran = assert_it_outlasts_its_leader(release, tolerations=tolerations)
        assert ran["spec"]["nodeName"] == pool
        flags = [f"--helm={NAMESPACE}/berth", f"--config={DEPLOY / 'examples/node-pool.yaml'}"]
        with chaos.started(cluster, tmp_path, *flags, "--tolerate=pool", "delete-redis") as run:
            run.finish(0)


@pytest.fixture
def own_redis(cluster):
    """The values for a Redis in the hub that wants TLS, a client certificate and a password."""
    pki = cluster.plane.pki  # the API server's certificate names the hub's address
    command = [binaries.find("redis-server"), "--port", "0", "--tls-port", "6379", "--save", ""]
    command += ["--tls-cert-file", pki / "apiserver.crt", "--tls-key-file", pki / "apiserver.key"]
    command += ["--tls-ca-cert-file", pki / "ca.crt", "--requirepass", PASSWORD]
    url = (
        f"rediss://{network.HUB}?ssl_ca_certs=/etc/berth/redis/ca.crt"
        "&ssl_certfile=/etc/berth/redis-client/tls.crt&ssl_keyfile=/etc/berth/redis-client/tls.key"
    )
    client = {f"tls.{end}": pki / f"apiserver-kubelet-client.{end}" for end in ("crt", "key")}
    secrets = {
        "urlSecret": {"url": url},
        "passwordSecret": {"password": PASSWORD},
        "caSecret": {"ca.crt": (pki / "ca.crt").read_text()},
        "clientCertificateSecret": {key: path.read_text() for key, path in client.items()},
    }
    cluster.api.create_missing([objects.namespace(NAMESPACE)])
    for value, data in secrets.items():
        metadata = {"name": value.lower(), "namespace": NAMESPACE}
        cluster.api.create({"kind": "Secret", "metadata": metadata, "stringData": data})
    with subprocess.Popen(command) as server:
        yield {"external": {value: value.lower() for value in secrets}}
        server.kill()


def test_replicas_and_workers_sign_in_to_a_redis_of_your_own(cluster, own_redis):
    values = {"redis": own_redis, "scheduler": {"replicas": 2}, "worker": {"replicas": 1}}
    with Release(cluster).installed(values) as release:
        assert not release.pods("redis")
        assert_it_outlasts_its_leader(release)
        release.wait_workers_synced(1)
