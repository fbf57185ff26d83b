"""Runs the chart's containers as local processes, doing the kubelet's part of the work.

Commands, arguments, variables, Secrets and ConfigMaps are the rendered chart's. Only addresses and
paths differ: every Service is a free port on loopback, and every volume a directory.
"""

import base64
import os
import re
import shutil

import redis

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.members import BERTH, Member
from cluster.lab.sandbox.processes import HOST, Process, free_port
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import named, of_kind, pod_templates, run

UNREACHABLE = (redis.RedisError, OSError)


class Host:
    def __init__(self, sandbox, rendered):
        self.sandbox = sandbox
        self.rendered = rendered
        self.service_variables = {}
        for service in of_kind(rendered, "Service"):
            if service["spec"].get("clusterIP") != "None":
                prefix = _variable(service["metadata"]["name"], "service")
                self.service_variables[f"{prefix}_HOST"] = HOST
                for port in service["spec"]["ports"]:
                    name = _variable(prefix, "port", port["name"])
                    self.service_variables[name] = str(free_port())

    def secret(self, name, key):
        return base64.b64decode(named(self.rendered, "Secret", name)["data"][key]).decode()

    def container(self, pod, name):
        """The container of that name in a pod called WORKLOAD-SUFFIX."""
        spec = pod_templates(self.rendered)[pod.rpartition("-")[0]]["spec"]
        (container,) = [c for c in spec["containers"] if c["name"] == name]
        return Container(self, pod, spec, container)

    def start_berth(self, pod, name, env=None):
        """A replica or a worker, its `--listen` and `--ui-listen` moved to free ports."""
        container = self.container(pod, name)
        args = [
            re.sub(r"(?<=listen=127\.0\.0\.1:)\d+", lambda _: str(free_port()), arg)
            for arg in container.expand(container.spec["args"])
        ]
        flags = dict(arg.split("=", 1) for arg in args if "=" in arg)
        member = Member(
            self.sandbox.supervisor,
            pod,
            [*BERTH, *args],
            container.env | (env or {}),
            flags["--listen"],
            flags.get("--ui-listen"),
        )
        members = self.sandbox.replicas if name == "scheduler" else self.sandbox.workers
        members[pod] = member
        return member


class Container:
    def __init__(self, host, pod, pod_spec, spec):
        self.spec = spec
        self.directory = host.sandbox.path / "pods" / pod
        self._host = host
        self._name = f"{pod}-{spec['name']}"
        volumes = {volume["name"]: volume for volume in pod_spec["volumes"] or ()}
        self._mounts = {"/dev/shm": self._mount({"name": "shm"})} | {
            mount["mountPath"]: self._mount(volumes[mount["name"]])
            for mount in spec["volumeMounts"] or ()
        }
        self.env = dict(host.service_variables) if pod_spec["enableServiceLinks"] else {}
        fields = {"metadata.name": pod, "status.podIP": HOST}
        for variable in spec["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": reference}}:
                    value = host.secret(**reference)
                case _:
                    value = self._substitute(variable["value"])
            self.env[variable["name"]] = value

    def _mount(self, volume):
        directory = self.directory / volume["name"]
        directory.mkdir(parents=True, exist_ok=True)
        if "configMap" in volume:
            files = named(self._host.rendered, "ConfigMap", volume["configMap"]["name"])["data"]
            for name, text in files.items():
                if not (directory / name).exists():
                    (directory / name).write_text(text)
        return directory

    def _substitute(self, text):
        return re.sub(r"\$\((\w+)\)", lambda reference: self.env[reference[1]], text)

    def expand(self, words):
        mounted = re.compile(f"(?:^|(?<==))({'|'.join(self._mounts)})(?=/|$)")
        return [
            mounted.sub(lambda path: str(self._mounts[path[1]]), self._substitute(word))
            for word in words
        ]

    def _shell_command(self, words):
        line = self.expand([self.spec["workingDir"], *words])
        path = f"{binaries.find('redis-server').parent}{os.pathsep}{os.environ['PATH']}"
        return ["sh", "-c", 'cd "$0" && exec "$@"', *line], self.env | {"PATH": path}

    def start(self):
        command, env = self._shell_command(self.spec["command"])
        return Process(self._host.sandbox.supervisor, self._name, command, env)

    def passes(self, handler):
        """Whether the command of a probe or a lifecycle hook succeeds."""
        command, env = self._shell_command(handler["exec"]["command"])
        try:
            run(*command, env=env)
        except AssertionError:
            return False
        return True


class RedisPod:
    """One member of the bundled set."""

    def __init__(self, host, ordinal):
        self._host = host
        self.name = f"berth-redis-{ordinal}"
        prefix = _variable(self.name, "service", "port")
        self.port = int(host.service_variables[f"{prefix}_REDIS"])
        self.sentinel_port = int(host.service_variables[f"{prefix}_SENTINEL"])
        self.password = host.secret("berth-redis", "password")
        self.client = self.connect(self.port, self.password)
        self.sentinel_client = self.connect(self.sentinel_port, self.password)
        self.start()

    @staticmethod
    def connect(port, password):
        return redis.Redis(HOST, port, password=password, socket_timeout=2, retry=None)

    def start(self):
        self.container = self._host.container(self.name, "server")
        self.sentinel_container = self._host.container(self.name, "sentinel")
        self.server = self.container.start()
        self.sentinel = self.sentinel_container.start()

    def delete(self):
        self.server.kill()
        self.sentinel.kill()
        shutil.rmtree(self.container.directory)

    def sentinel_view(self):
        return self.sentinel_client.sentinel_master("berth", return_responses=True)


def wait_master(pods, other_than=None):
    """The master, once these pods' Sentinels agree on it and their other servers follow it."""

    def settled():
        ports = {pod.sentinel_view()["port"] for pod in pods}
        masters = [pod for pod in pods if {pod.port} == ports and pod is not other_than]
        if not masters:
            return None
        replication = masters[0].client.info("replication")
        return replication.get("min_slaves_good_slaves", 0) >= len(pods) - 1 and masters[0]

    return wait_until(settled, "the Redis set to settle", 90, ignore=UNREACHABLE)


def _variable(*parts):
    return "_".join(parts).upper().replace("-", "_")
