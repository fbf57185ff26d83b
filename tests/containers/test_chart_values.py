"""The chart in containers, with values other than its own."""

import json

import pytest

from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.waiting import wait_until
from tests.containers import chaos
from tests.containers.container import redis_image
from tests.containers.node import NAME
from tests.containers.stack import SERVICES
from tests.deploy.chart import DEPLOY, NAMESPACE, example

# Each of these characters would have to be escaped in a URL.
PASSWORD = "p@ss/w?rd#%41:x"


def assert_it_outlasts_its_leader(node):
    node.stack.grow_web(by=10)
    deleted = node.stack.leader()
    assert node.delete(deleted) == [0]
    node.stack.grow_web(by=10)
    assert node.stack.leader() != deleted


def test_a_trial_on_one_pool_outlasts_its_leader_and_its_one_redis(node, tmp_path):
    """Steps 2 and 3 of docs/install.md."""
    node.api.patch("Node", NAME, {"metadata": {"labels": {"pool": "berth"}}})
    with node.release(example("trial.yaml") | example("node-pool.yaml")):
        assert len(node.api.list("Pod", NAMESPACE)) == 3
        assert_it_outlasts_its_leader(node)
        (server,) = node.named("server")
        flags = [f"--helm={NAMESPACE}/berth", f"--config={DEPLOY / 'examples/node-pool.yaml'}"]
        with chaos.started(node.stack, tmp_path, *flags, "delete-redis") as run:
            run.finish(0)
        assert server.exit_status == 0


@pytest.fixture
def own_redis(node, tmp_path):
    """The chart's values for a Redis that wants TLS, a client certificate and a password."""
    name = f"{node.stack.project}-own-redis"
    server, client = Credentials(tmp_path / "server", [name]), Credentials(tmp_path / "client")
    files = {"crt": server.certificate, "key": server.key, "ca": client.certificate}
    for path in files.values():
        path.chmod(0o644)
    node.run(
        "own-redis",
        f"--network={node.stack.network}",
        *(f"--volume={path}:/tls/{key}:ro" for key, path in files.items()),
        *redis_image(SERVICES["redis"]["image"]),
        *["redis-server", "--port", "0", "--tls-port", "6379", "--save", ""],
        *["--tls-cert-file", "/tls/crt", "--tls-key-file", "/tls/key"],
        *["--tls-ca-cert-file", "/tls/ca", "--tls-auth-clients", "yes", "--requirepass", PASSWORD],
    )
    url = (
        f"rediss://{name}?ssl_ca_certs=/etc/berth/redis/ca.crt"
        "&ssl_certfile=/etc/berth/redis-client/tls.crt&ssl_keyfile=/etc/berth/redis-client/tls.key"
    )
    secrets = {
        "urlSecret": {"url": url},
        "passwordSecret": {"password": PASSWORD},
        "caSecret": {"ca.crt": server.certificate.read_text()},
        "clientCertificateSecret": {
            "tls.crt": client.certificate.read_text(),
            "tls.key": client.key.read_text(),
        },
    }
    for value, data in secrets.items():
        metadata = {"name": value.lower(), "namespace": NAMESPACE}
        node.api.create({"kind": "Secret", "metadata": metadata, "stringData": data})
    return {"external": {value: value.lower() for value in secrets}}


def test_replicas_and_workers_sign_in_to_a_redis_of_your_own(node, own_redis):
    with node.release(
        {"redis": own_redis, "scheduler": {"replicas": 2}, "worker": {"replicas": 1}}
    ):
        assert not node.named("server")
        assert_it_outlasts_its_leader(node)

        def has_worker_answered():
            (worker,) = json.loads(node.leader().exec("berth", "status", "--json"))["workers"]
            return 0 < worker["synced"] == worker["shards"]

        wait_until(has_worker_answered, "the worker to sync its shards", interval=1)
