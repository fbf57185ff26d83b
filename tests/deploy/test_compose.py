"""compose.yaml without a container engine: parsed by Compose, and its commands run on loopback."""

import json
import re
import shlex
import sys

import pytest

from cluster.lab.sandbox import Sandbox, binaries
from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.processes import HOST, free_port
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import CHART, DEPLOY, ROOT, example, run


@pytest.fixture(scope="module")
def services():
    compose = [binaries.find("docker-compose"), "--file", ROOT / "compose.yaml"]
    return json.loads(run(*compose, "config", "--format=json", env={"NODES": "3"}))["services"]


@pytest.fixture
def processes():
    with Sandbox(kubernetes=False, redis=False) as sandbox:
        yield sandbox


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)


def test_replicas_cannot_read_the_administrators_credentials(services):
    for name in ("berth-1", "berth-2", "berth-3"):
        assert [volume["source"] for volume in services[name]["volumes"]] == ["account"]


def test_images_have_the_versions_that_the_tests_and_the_chart_use(services):
    values = (CHART / "values.yaml").read_text()
    for name in ("kube-apiserver", "kube-controller-manager"):
        assert services[name]["image"].endswith(f":v{binaries.KUBERNETES}")
    for name in ("redis", "jaeger"):
        assert f"image: {services[name]['image']}\n" in values
    minor_release = binaries.PINS["redis-server"][1].rpartition(".")[0]
    assert services["redis"]["image"].startswith(f"redis:{minor_release}.")


class Stack:
    """Starts services in the order of their `depends_on`, with local paths and free ports."""

    def __init__(self, sandbox, services):
        self.sandbox = sandbox
        self.services = services
        self.started = {}
        self.ports = {port: free_port() for port in ("2379", "6379", "6443")}

    def localise(self, name, text):
        def port(match):
            key = match[0] if match[0] in self.ports else (name, match[0])
            return str(self.ports.setdefault(key, free_port()))

        text = re.sub(r"0\.0\.0\.0|(?<=//)(etcd|redis|kube-apiserver)(?=:)", HOST, text)
        text = re.sub(r"\b(2379|6379|6443|1026[12])\b", port, text)
        text = text.replace("/host/bootstrap.py", str(DEPLOY / "compose" / "bootstrap.py"))
        mounted = "pki|account|host/kubeconfig|var/lib/etcd"
        return re.sub(rf"(^|=)(?=/({mounted}))", rf"\1{self.root}", text)

    @property
    def root(self):
        return self.sandbox.path

    def command(self, name, words):
        program, *args = [self.localise(name, word) for word in words]
        special = {"python": [sys.executable], "berth": BERTH}
        return [*(special.get(program) or [binaries.find(program)]), *args]

    def extra_flags(self, name):
        """For the addresses that compose.yaml leaves at their defaults."""
        server = f"https://{HOST}:{self.ports['6443']}"
        return {
            "credentials": [f"--server={server}", f"--host-server={server}"],
            "etcd": [f"--listen-peer-urls=http://{HOST}:{free_port()}"],
            "kube-apiserver": [f"--advertise-address={HOST}"],
            "kube-controller-manager": [f"--flex-volume-plugin-dir={self.root}/flexvolume"],
        }.get(name, [])

    def start(self, name):
        if name not in self.started:
            service = self.services[name]
            for dependency, wanted in service.get("depends_on", {}).items():
                process = self.start(dependency)
                if wanted["condition"] == "service_completed_successfully":
                    assert process.wait() == 0
                elif wanted["condition"] == "service_healthy":
                    self.wait_healthy(dependency)
            entrypoint = service.get("entrypoint") or ["berth"] * ("build" in service)
            words = [*entrypoint, *(service.get("command") or ())]
            env = {k: self.localise(name, v) for k, v in service.get("environment", {}).items()}
            # conda-forge has no Jaeger that speaks OTLP.
            env.pop("OTEL_EXPORTER_OTLP_ENDPOINT", None)
            command = self.command(name, words) + self.extra_flags(name)
            self.started[name] = self.sandbox.spawn(name, command, env)
        return self.started[name]

    def wait_healthy(self, name):
        form, *words = self.services[name]["healthcheck"]["test"]
        check = self.command(name, shlex.split(*words) if form == "CMD-SHELL" else words)
        self.started[name].wait_for(lambda: run(*check) is not None, ignore=(AssertionError,))


def test_the_stack_schedules_before_and_after_its_leader_is_killed(processes, services):
    stack = Stack(processes, services)
    for volume in ("host", "account"):
        (stack.root / volume).mkdir()
    members = ["berth-1", "berth-2", "worker-1"]
    for name in ["kube-apiserver", "kube-controller-manager", "nodes", *members]:
        stack.start(name)
    for name in members:
        stack.wait_healthy(name)
    api = Api.from_kubeconfig(stack.root / "host" / "kubeconfig")

    def running():
        return len(api.list("Pod", fieldSelector="status.phase=Running"))

    api.create(example("web.yaml"))
    wait_until(lambda: running() == 20, "the Deployment to run")
    stack.started[api.get("Lease", "berth", "kube-system")["spec"]["holderIdentity"]].kill()
    api.patch("Deployment", "web", {"spec": {"replicas": 30}})
    wait_until(lambda: running() == 30, "the new leader to place the rest")
    with pytest.raises(ApiError, match="forbidden"):
        Api.from_kubeconfig(stack.root / "account" / "kubeconfig").list("Secret")
