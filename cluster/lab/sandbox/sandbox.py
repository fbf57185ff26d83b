"""A disposable cluster of real servers on loopback, with no containers and no root.

with Sandbox() as sandbox:
    sandbox.start_berth(replicas=2, workers=1)
    sandbox.api.create_many([objects.node("n"), objects.pod("p")])
    print(sandbox.wait_bound("p"))
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from cluster.lab.sandbox import binaries, gangs, roles
from cluster.lab.sandbox.api import Api, Object
from cluster.lab.sandbox.control_plane import ControlPlane
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.jaeger import Jaeger
from cluster.lab.sandbox.members import BERTH, Member
from cluster.lab.sandbox.processes import (
    HOST,
    Command,
    Process,
    Supervisor,
    clean_environment,
    free_port,
)
from cluster.lab.sandbox.redis_servers import UNAVAILABLE, RedisServers
from cluster.lab.sandbox.waiting import wait_until

T = TypeVar("T")
Env = Mapping[str, str] | None
_RUN_IN_A_REPLICAS_POD = ("explain", "queues", "status")


@dataclass(eq=False)
class Sandbox:
    """Each part is optional. Entering starts the parts; leaving kills all that was started."""

    _: KW_ONLY
    kubernetes: bool = True
    controller_manager: bool = False
    kubelets: bool = False
    redis: bool = True
    sentinel: bool = False
    jaeger: bool = False
    device_gates: bool = False  # turns on the features of `devices.GATES`
    kubernetes_version: str = binaries.KUBERNETES
    # Kept afterwards. One that holds an earlier run's `etcd` starts with that run's objects.
    directory: Path | None = None
    scheduler_name: str = "berth"
    apiserver_args: Sequence[str] = ()
    redis_args: Sequence[str] = ()

    def __enter__(self) -> Self:
        self.replicas: dict[str, Member] = {}
        self.workers: dict[str, Member] = {}
        self.notes: list[str] = []  # what the user should be told
        self._schedulers: list[Process] = []
        self._control_plane: ControlPlane | None = None
        self._redis: RedisServers | None = None
        self._jaeger: Jaeger | None = None
        with ExitStack() as stack:
            if self.directory:
                self.path, temporary = self.directory.absolute(), []
            else:
                self.path = Path(tempfile.mkdtemp(prefix="berth-"))
                temporary = [self.path]
                stack.callback(shutil.rmtree, self.path, ignore_errors=True)
            self.supervisor = Supervisor(self.path / "logs", temporary)
            stack.callback(self.supervisor.close)
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            if self.directory and self._control_plane:
                # Without fsync, only a clean stop leaves etcd's files complete.
                self._control_plane.apiserver.kill()
                self._control_plane.etcd.stop()

    def _start(self, stack: ExitStack) -> None:
        if self.kubernetes:
            self._control_plane = ControlPlane(
                self.supervisor,
                self.path,
                self.kubernetes_version,
                self.controller_manager,
                self.apiserver_args,
                self.device_gates,
            )
            stack.callback(self.api.close)
        if self.redis or self.sentinel:
            self._redis = RedisServers(self.supervisor, self.path, self.sentinel, self.redis_args)
            stack.callback(self._redis.close)
        if self.jaeger:
            try:
                self._jaeger = Jaeger(self.supervisor)
            except binaries.NoBuildError as error:
                self.notes.append(f"Going on without traces: {error}.")
        for part in (self._control_plane, self._redis, self._jaeger):
            if part:
                part.wait_ready()
        if self.kubernetes:
            roles.install(self.api, self.scheduler_name)
            self.replica_kubeconfig = self.write_kubeconfig("replicas")
            gangs.install_crds(self.api)
        if self.kubelets:
            heartbeat = 120 if self.controller_manager else 0  # only it reads them
            self.supervisor.spawn("kubelets", self._kubelets_command(heartbeat))
        if self.controller_manager:
            manager = self.control_plane.start_controller_manager(self.kubelets)
            manager.wait_for(lambda: self.api.find("ServiceAccount", "default"))

    # The parts

    @property
    def control_plane(self) -> ControlPlane:
        return _present(self._control_plane, "Kubernetes")

    @property
    def redis_servers(self) -> RedisServers:
        return _present(self._redis, "Redis")

    @property
    def api(self) -> Api:
        return self.control_plane.api

    @property
    def kubeconfig(self) -> Path:
        """An administrator's. `replica_kubeconfig` has only the chart's roles."""
        return self.control_plane.kubeconfig

    @property
    def redis_url(self) -> str:
        return self.redis_servers.url

    @property
    def jaeger_url(self) -> str | None:
        return self._jaeger.url if self._jaeger else None

    def trace(self, trace_id: str) -> Object | None:
        return _present(self._jaeger, "Jaeger").trace(trace_id)

    def restart_apiserver(self) -> None:
        self.control_plane.apiserver.restart()
        self.control_plane.wait_ready()

    def restart_redis(self) -> None:
        """The master comes back empty."""
        self.redis_servers.restart()

    def write_kubeconfig(
        self, name: str, token: str | None = None, server: str | None = None
    ) -> Path:
        """A kubeconfig for another way to the API server, or another identity than a replica's."""
        plane = self.control_plane
        path = self.path / f"{name}.kubeconfig"
        token = token or plane.credentials.replica_token
        return plane.credentials.write_kubeconfig(path, server or plane.url, token)

    def service_account_token(self, name: str, namespace: str = "default") -> str:
        path = self.api.path("ServiceAccount", name, namespace, "token")
        return str(self.api.request("POST", path, {"spec": {}})["status"]["token"])

    # Processes

    def spawn(self, name: str, command: Command, env: Env = None) -> Process:
        """Any other program. It is logged, and ends with the sandbox or `stop_schedulers`."""
        process = self.supervisor.spawn(name, command, env)
        self._schedulers.append(process)
        return process

    def start_kubelets(self, heartbeat: float = 0) -> Process:
        """Simulate a kubelet for every node, present or future."""
        return self.spawn("kubelets", self._kubelets_command(heartbeat))

    def _kubelets_command(self, heartbeat: float) -> Command:
        module = [sys.executable, "-P", "-m", "cluster.lab.kubelets"]
        return [*module, f"--kubeconfig={self.kubeconfig}", f"--heartbeat={heartbeat}"]

    def start_replica(
        self,
        id: str,
        *args: str,
        env: Env = None,
        kubeconfig: Path | None = None,
        redis_url: str | None = None,
        command: Command = BERTH,
    ) -> Member:
        """Start `berth run` without waiting for it. Flags in `args` override the sandbox's."""
        listen, ui_listen = f"{HOST}:{free_port()}", f"{HOST}:{free_port()}"
        kubeconfig = kubeconfig or self.replica_kubeconfig
        flags = [f"--kubeconfig={kubeconfig}", f"--ui-listen={ui_listen}"]
        if self.jaeger_url:
            flags.append(f"--jaeger-url={self.jaeger_url}")
        line = [*command, "run", *self._member_flags(id, redis_url, listen), *flags, *args]
        replica = Member(self.supervisor, id, line, self._member_env(env), listen, ui_listen)
        self._schedulers.append(replica)
        self.replicas[id] = replica
        return replica

    def start_worker(
        self,
        id: str,
        *args: str,
        env: Env = None,
        redis_url: str | None = None,
        command: Command = BERTH,
    ) -> Member:
        """Start `berth worker` without waiting for it."""
        listen = f"{HOST}:{free_port()}"
        line = [*command, "worker", *self._member_flags(id, redis_url, listen), *args]
        worker = Member(self.supervisor, id, line, self._member_env(env), listen)
        self._schedulers.append(worker)
        self.workers[id] = worker
        return worker

    def _member_flags(self, id: str, redis_url: str | None, listen: str) -> list[str]:
        return [
            f"--id={id}",
            f"--redis={redis_url or self.redis_url}",
            f"--scheduler-name={self.scheduler_name}",
            f"--listen={listen}",
        ]

    def _member_env(self, env: Env) -> dict[str, str]:
        return (self._jaeger.exporter_variables if self._jaeger else {}) | dict(env or {})

    def start_berth(
        self, replicas: int = 1, workers: int = 0, args: Sequence[str] = (), env: Env = None
    ) -> Member:
        """Start replica-0... and worker-0..., wait until they work, and return the leader."""
        members = [self.start_replica(f"replica-{i}", *args, env=env) for i in range(replicas)]
        members += [self.start_worker(f"worker-{i}", env=env) for i in range(workers)]
        for member in members:
            member.wait_ready()
        leader = self.wait_leader()
        if workers:
            self.wait_workers(workers)
        return leader

    def start_kube_scheduler(
        self, config: Object | None = None, *args: str, name: str = "kube-scheduler"
    ) -> Process:
        """The real one. `config` overrides the defaults: no leader election, and 5,000 QPS."""
        process = self.control_plane.start_kube_scheduler(name, config or {}, args)
        self._schedulers.append(process)
        return process

    def stop_schedulers(self) -> None:
        """Kill every replica, worker, kube-scheduler and spawned program. The servers stay."""
        for process in self._schedulers:
            process.kill()
        self._schedulers.clear()
        self.replicas.clear()
        self.workers.clear()

    # Looking at Berth

    def berth(self, *args: str | Path, timeout: float = 120) -> subprocess.CompletedProcess[str]:
        """Run a `berth` command to its end, aimed at this sandbox through BERTH_* variables."""
        env = clean_environment() | {"BERTH_SCHEDULER_NAME": self.scheduler_name}
        if self._redis:
            env["BERTH_REDIS"] = self.redis_url
        if self._control_plane:
            in_pod = any(command in args[:1] for command in _RUN_IN_A_REPLICAS_POD)
            env["BERTH_KUBECONFIG"] = str(self.replica_kubeconfig if in_pod else self.kubeconfig)
        return subprocess.run(
            [*BERTH, *args], env=env, capture_output=True, text=True, timeout=timeout
        )

    def kubectl(self, *args: str | Path, input: str | None = None) -> str:
        command = [*self.kubectl_command(), *args]
        done = subprocess.run(
            command, env=clean_environment(), input=input, capture_output=True, text=True
        )
        if done.returncode:
            raise LabError(f"kubectl failed: {done.stderr.strip()}")
        return done.stdout

    def kubectl_command(self) -> list[str]:
        program, cache = binaries.find("kubectl"), self.path / "kubectl-cache"
        return [str(program), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={cache}"]

    def status(self) -> Object:
        """`berth status --json`. It starts a process: to poll, prefer `leader`."""
        done = self.berth("status", "--json")
        if done.returncode:
            raise LabError(f"berth status failed: {done.stderr.strip()}")
        status: Object = json.loads(done.stdout)
        return status

    def key(self, name: str) -> str:
        """The installation's Redis key of that name, such as "lock" or "active"."""
        return f"berth:{{{self.scheduler_name}}}:v1:{name}"

    def lock_holder(self) -> str | None:
        value = self.redis_servers.client().get(self.key("lock"))
        return value.decode().rpartition("/")[0] if isinstance(value, bytes) else None

    def commit_log(self) -> Object | None:
        """The Lease's commit log, with the Lease's holder under "holder"."""
        lease = self.api.find("Lease", self.scheduler_name, "kube-system")
        if lease is None:
            return None
        text = lease["metadata"].get("annotations", {}).get("berth/commit-log")
        if not text:
            return None
        return dict(json.loads(text), holder=lease["spec"].get("holderIdentity"))

    def leader(self) -> Member | None:
        """The live replica that holds both the lock and the Lease."""
        replica = self.replicas.get(self.lock_holder() or "")
        if replica and replica.alive and (log := self.commit_log()):
            return replica if log["holder"] == replica.id and not log["recovering"] else None
        return None

    def wait_leader(self, other_than: Member | None = None, timeout: float = 60) -> Member:
        def elected() -> Member | None:
            leader = self.leader()
            return leader if leader is not other_than else None

        return wait_until(elected, "a leader", timeout, ignore=UNAVAILABLE)

    def workers_synced(self, count: int) -> bool:
        """Whether the leader can hand all its shards to that many workers."""
        # The leader's own entry, since running `berth status` in a loop would take a core.
        entry = self.redis_servers.client().hget(self.key("replicas"), self.lock_holder() or "")
        if not isinstance(entry, bytes):
            return False
        reports = json.loads(entry.partition(b" ")[2]).get("workers", {})
        usable = [worker for worker in reports.values() if worker["usable"]]
        return len(usable) == count and all(
            worker["shards"] and worker["synced"] == worker["shards"] for worker in usable
        )

    def wait_workers(self, count: int, timeout: float = 120) -> None:
        synced = partial(self.workers_synced, count)
        wait_until(synced, f"{count} synced workers", timeout, interval=0.1, ignore=UNAVAILABLE)

    def wait_bound(self, name: str, namespace: str = "default", timeout: float = 60) -> str:
        """The node of a pod, once it has one."""

        def node() -> str | None:
            return self.api.get("Pod", name, namespace)["spec"].get("nodeName") or None

        return wait_until(node, f"pod {name} to be bound", timeout)

    def wait_unschedulable(
        self, name: str, namespace: str = "default", timeout: float = 60
    ) -> Object:
        """A pod's PodScheduled condition, once it is False."""

        def refusal() -> Object | None:
            conditions = self.api.get("Pod", name, namespace)["status"].get("conditions", ())
            for condition in conditions:
                if condition["type"] == "PodScheduled" and condition["status"] == "False":
                    return dict(condition)
            return None

        return wait_until(refusal, f"pod {name} to be marked unschedulable", timeout)

    def logs(self, lines: int = 40) -> str:
        """The end of every process's log."""
        latest = {process.name: process for process in self.supervisor.processes}
        return "\n".join(f"--- {name}\n{process.log(lines)}" for name, process in latest.items())


def _present(part: T | None, name: str) -> T:
    if part is None:
        raise LabError(f"this sandbox has no {name}")
    return part
