"""A Compose stack, broken through `docker` or `podman`. Only its own containers are named."""

import json
import random
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from cluster.lab.chaos.installation.target import Fault
from cluster.lab.chaos.installation.undoing import between
from cluster.lab.sandbox.errors import InputError, LabError

_LABEL = "com.docker.compose"


class _Container(NamedTuple):
    id: str
    role: str
    """`run`, `worker` or `redis`."""
    networks: list[str]
    ready: bool


class ComposeStack:
    """A replica's `--id` must be its service's name, as in compose.yaml."""

    def __init__(self, project: str, engine: str, seed: int) -> None:
        self.name = f"the Compose project {project}"
        self._project, self._engine = project, engine
        self._random = random.Random(seed)
        self._services = self._read()
        self.replicas = self._with_role("run")
        if not self.replicas:
            raise InputError(f"{self.name} has no running replica of Berth")
        self.faults: dict[str, Fault] = {}
        if len(self.replicas) > 1:
            self.faults["kill-leader"] = self._kill_leader
            self.faults["freeze-leader"] = self._freeze_leader
            self.faults["disconnect-leader"] = self._disconnect_leader
            self.faults["step-down"] = self._step_down
        if self._with_role("worker"):
            self.faults["kill-worker"] = self._kill_worker
            self.faults["freeze-worker"] = self._freeze_worker
        if self._with_role("redis"):
            self.faults["restart-redis"] = self._restart_redis

    def is_whole(self) -> bool:
        now = self._read()
        return all(service in now and now[service].ready for service in self._services)

    @contextmanager
    def _kill_leader(self, leader: str) -> Iterator[None]:
        """Kill the leader's container, then start it."""
        with self._between(leader, ["kill"], ["start"]):
            yield

    @contextmanager
    def _freeze_leader(self, leader: str) -> Iterator[None]:
        """Pause the leader's container, then let it go on."""
        with self._between(leader, ["pause"], ["unpause"]):
            yield

    @contextmanager
    def _disconnect_leader(self, leader: str) -> Iterator[None]:
        """Take the leader's container off its network, then put it back."""
        network = self._services[leader].networks[0]
        connect = ["network", "connect", f"--alias={leader}", network]
        with self._between(leader, ["network", "disconnect", network], connect):
            yield

    @contextmanager
    def _step_down(self, leader: str) -> Iterator[None]:
        """Run `berth step-down` in the leader's container."""
        self._run("exec", self._services[leader].id, "berth", "step-down")
        yield

    @contextmanager
    def _kill_worker(self, leader: str) -> Iterator[None]:
        """Kill a worker's container, then start it."""
        with self._between(self._any("worker"), ["kill"], ["start"]):
            yield

    @contextmanager
    def _freeze_worker(self, leader: str) -> Iterator[None]:
        """Pause a worker's container, then let it go on."""
        with self._between(self._any("worker"), ["pause"], ["unpause"]):
            yield

    @contextmanager
    def _restart_redis(self, leader: str) -> Iterator[None]:
        """Kill Redis's container and start it at once."""
        with self._between(self._any("redis"), ["kill"], ["start"]):
            pass
        yield

    def _between(
        self, service: str, do: list[str], undo: list[str]
    ) -> AbstractContextManager[None]:
        container = self._services[service].id
        return between(lambda: self._run(*do, container), lambda: self._run(*undo, container))

    def _any(self, role: str) -> str:
        return self._random.choice(self._with_role(role))

    def _with_role(self, role: str) -> list[str]:
        return sorted(name for name, each in self._services.items() if each.role == role)

    def _read(self) -> dict[str, _Container]:
        ids = self._run("ps", "--quiet", f"--filter=label={_LABEL}.project={self._project}").split()
        found = {}
        for each in json.loads(self._run("inspect", *ids)) if ids else ():
            service = each["Config"]["Labels"][f"{_LABEL}.service"]
            role = "redis" if service == "redis" else next(iter(each["Config"]["Cmd"] or ()), "")
            if role in ("run", "worker", "redis"):
                health = (each["State"].get("Health") or {}).get("Status") or "healthy"
                networks = list(each["NetworkSettings"].get("Networks") or ())
                ready = health == "healthy" and bool(networks) and not each["State"]["Paused"]
                found[service] = _Container(each["Id"], role, networks, ready)
        return found

    def _run(self, *args: str) -> str:
        command = [self._engine, *args]
        try:
            # In a session of its own, which the terminal's Ctrl-C does not reach.
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=60, start_new_session=True
            )
        except FileNotFoundError:
            raise InputError(f"{self._engine} is not installed: see --engine") from None
        except subprocess.TimeoutExpired:
            raise LabError(f"{self._engine} {args[0]} did not end in 60 s") from None
        if done.returncode:
            raise LabError(f"{self._engine} {args[0]} failed: {done.stderr.strip()}")
        return done.stdout
