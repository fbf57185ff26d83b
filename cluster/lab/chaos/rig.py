"""What a scenario works with: Berth in a sandbox, each replica behind proxies, under audit."""

import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from msgspec.structs import replace

from cluster.lab.audit import Audit, Result
from cluster.lab.chaos.proxy import ApiRoute, Network, RedisRoute
from cluster.lab.chaos.tally import Tally
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.api import ApiError, Object
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.follower import Follower
from cluster.lab.sandbox.members import BERTH, Member
from cluster.lab.sandbox.processes import Command
from cluster.lab.sandbox.redis_servers import UNAVAILABLE, RedisServers
from cluster.lab.sandbox.waiting import wait_until

T = TypeVar("T")
Row = dict[str, object]

REPLICAS, WORKERS = 3, 2
PATIENCE = 90  # seconds; far beyond any recovery, so that a busy machine fails no run


@dataclass(frozen=True)
class Settings:
    """A scenario reads those that concern it. None stands for the scenario's own default."""

    seed: int = 0
    nodes: int | None = None
    faults: int | None = None
    rate: float = 40
    backlog: int = 3000
    pods: int | None = None
    duration: float = 600
    logs: Path | None = None  # where to keep the processes' logs
    replica_command: Command = BERTH
    on_progress: Callable[[int, int], None] = lambda done, total: None


@dataclass
class Report:
    audit: Result
    tables: dict[str, list[Row]]
    failures: list[str]  # what the scenario found, beyond the audit's violations

    @property
    def ok(self) -> bool:
        return self.audit.ok and not self.failures

    def write(self, stem: Path) -> None:
        notes = [*(f"Failed: {failure}" for failure in self.failures), *self.audit.notes]
        whole = replace(self.audit, ok=self.ok, notes=notes)
        whole.write_json(stem.with_suffix(".json"), self.tables)
        whole.write_html(stem.with_suffix(".html"), self.tables)


class Routes(NamedTuple):
    api: ApiRoute
    redis: RedisRoute


@dataclass
class Strike:
    """One fault. Times are `time.time()`, as in the audit."""

    kind: str
    at: float
    epoch: int  # of the leader that it met
    binds_in_flight: int
    backlog: int
    ended: float = 0
    redis_back: float | None = None
    evidence: dict[str, int] = field(default_factory=dict)  # counts that show the fault bit


class Rig:
    def __init__(self, settings: Settings, cluster: list[Object], sandbox: Sandbox) -> None:
        self.settings = settings
        self.sandbox = sandbox
        self.random = random.Random(settings.seed)
        self.tally = Tally()
        self.routes: dict[Member, Routes] = {}
        self.strikes: list[Strike] = []
        self.tables: dict[str, list[Row]] = {}
        self.failures: list[str] = []
        self.fault = ""  # the kind that is being run
        self.before_strike: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._spare_redis: RedisServers | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            network = stack.enter_context(Network())
            sandbox = stack.enter_context(self.sandbox)
            stack.callback(self._keep_logs)
            self.api = sandbox.api
            self.api.create_many(self._cluster)
            for number in range(REPLICAS):
                self._start_replica(f"replica-{number}", network)
            self.workers = [sandbox.start_worker(f"worker-{i}") for i in range(WORKERS)]
            for member in self.members:
                member.wait_ready()
            self.leader()
            sandbox.wait_workers(WORKERS)
            self.audit = stack.enter_context(Audit(sandbox.kubeconfig, redis_url=sandbox.redis_url))
            stack.enter_context(Follower(self.api, "Pod", self.tally.changed, self.tally.gone))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start_replica(self, id: str, network: Network) -> None:
        sandbox, redis = self.sandbox, self.sandbox.redis_servers
        routes = Routes(
            ApiRoute(network, sandbox.control_plane.port, self.api.tls),
            RedisRoute(network, redis.servers, redis.sentinels),
        )
        replica = sandbox.start_replica(
            id,
            kubeconfig=sandbox.write_kubeconfig(id, server=routes.api.url),
            redis_url=redis.url_through(routes.redis.ports),
            command=self.settings.replica_command,
        )
        self.routes[replica] = routes

    def _keep_logs(self) -> None:
        if logs := self.settings.logs:
            shutil.copytree(self.sandbox.supervisor.log_directory, logs, dirs_exist_ok=True)

    @property
    def members(self) -> list[Member]:
        return [*self.routes, *self.workers]

    @property
    def spare_redis(self) -> RedisServers:
        """A Redis that nobody uses until a replica is diverted to it."""
        if self._spare_redis is None:
            self._spare_redis = RedisServers(self.sandbox.supervisor, self.sandbox.path, False)
            self._stack.callback(self._spare_redis.close)
            self._spare_redis.wait_ready()
        return self._spare_redis

    def wait(self, condition: Callable[[], T | None], what: str, interval: float = 0.02) -> T:
        return wait_until(condition, what, PATIENCE, interval, (*UNAVAILABLE, ApiError))

    def leader(self) -> Member:
        return self.wait(self.sandbox.leader, "a leader", 0.05)

    def epoch(self) -> int:
        return int(self.wait(self.sandbox.commit_log, "the Lease")["epoch"])

    def ready_standby(self) -> Member:
        def ready() -> Member | None:
            leader = self.leader()
            standbys = [r for r in self.routes if r is not leader and r.is_ready()]
            return self.random.choice(standbys) if standbys else None

        return self.wait(ready, "a standby to be ready", 0.1)

    @contextmanager
    def strike(self, pod: Object | None = None, hold: bool = False) -> Iterator[Member]:
        """Yields the leader while binds of its own wait in its proxy; the body is the fault.

        `pod` is created, and its bind is one of those. They go on after the body, unless `hold`.
        """
        self.before_strike()
        leader, epoch = self._catch_binds(pod)
        route = self.routes[leader].api
        backlog = len(self.tally.waiting)
        self.audit.mark(self.fault, f"{leader.id} led")
        self.strikes.append(Strike(self.fault, time.time(), epoch, len(route.in_flight), backlog))
        try:
            yield leader
        finally:
            if not hold:
                route.binds.open()

    def _catch_binds(self, pod: Object | None) -> tuple[Member, int]:
        """Every replica's binds are stopped, since the leader may change while we wait."""
        name = pod["metadata"]["name"] if pod else None

        def sender() -> Member | None:
            caught = [
                replica
                for replica, (route, _) in self.routes.items()
                if (name in route.held if name else route.held)
            ]
            return leader if caught and (leader := self.sandbox.leader()) in caught else None

        for routes in self.routes.values():
            routes.api.binds.close()
        if pod:
            self.api.create(pod)
        leader = self.wait(sender, "a bind to be in flight", 0.01)
        for replica, routes in self.routes.items():
            if replica is not leader:
                routes.api.binds.open()
        return leader, self.epoch()

    @property
    def last(self) -> Strike:
        return self.strikes[-1]

    def wait_takeover(self) -> None:
        strike = self.last

        def bound() -> bool:
            return any(bind.epoch > strike.epoch for bind in self.tally.binds_since(strike.at))

        self.wait(bound, "a new leader to bind a pod")

    def wait_binding(self) -> None:
        now = time.time()
        self.wait(lambda: self.tally.binds_since(now), "a pod to be bound")

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Ctrl-C, or a wait that runs out, ends the scenario. It is still audited and reported."""
        try:
            yield
        except LabError as error:
            self.failures.append(f"{self.fault}: {error}" if self.fault else str(error))
        except KeyboardInterrupt:
            self.failures.append("the run was interrupted")
        finally:
            self._heal()

    def _heal(self) -> None:
        """Undo a fault that was cut short, so that the audit does not blame Berth for it."""
        for api, redis in self.routes.values():
            api.refusal, api.loses_replies, api.bind_delay = None, False, 0
            for gate in (api.link, api.binds, api.pod_watch, redis.link):
                gate.open()
        for member in self.members:
            member.thaw()

    def check_members(self) -> None:
        for member in self.members:
            if not member.alive:
                raise LabError(f"{member.id} exited with {member.returncode}:\n{member.log(10)}")

    def report(self, settle: float = 150) -> Report:
        """`settle` outlasts the longest backoff."""
        result = self.audit.finish(10 if self.failures else settle)
        if not self.failures:
            with self.recording_failure():
                self.check_members()
        for name, reason in list(self.tally.rejected.items())[:10]:
            self.failures.append(f"a kubelet rejected pod {name}: {reason}")
        return Report(result, self.tables, self.failures)
