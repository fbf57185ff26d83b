"""What a scenario works with: Berth in a sandbox, each replica behind proxies, under audit."""

import itertools
import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from msgspec.structs import replace

from cluster.lab.audit import Audit, Result
from cluster.lab.audit.profiles import Profiles
from cluster.lab.audit.report import write_html
from cluster.lab.chaos import provisioner
from cluster.lab.chaos.churn import Churn
from cluster.lab.chaos.pod_states import PodStates
from cluster.lab.chaos.proxy import ApiRoute, Network, RedisRoute, Service
from cluster.lab.sandbox import Sandbox, objects, roles
from cluster.lab.sandbox.api import ApiError, Object
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.follower import Follower
from cluster.lab.sandbox.members import BERTH, Member
from cluster.lab.sandbox.processes import HOST, Command
from cluster.lab.sandbox.redis_servers import UNAVAILABLE, RedisServers
from cluster.lab.sandbox.waiting import wait_until

T = TypeVar("T")
Row = dict[str, object]

REPLICAS, WORKERS = 3, 2
PATIENCE = 90  # seconds; far beyond any recovery, so that a busy machine fails no run
DURATION = 1.0  # seconds, for a fault that has no effect to wait for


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
    # Seconds for an ordinary pod beside a fault. Berth promises 1, but here all share one machine.
    ordinary_wait: float = 5
    logs: Path | None = None  # where to keep the processes' logs
    config: Path | None = None  # the replicas' configuration
    profiles: Profiles | None = None  # the same, as the audit reads it
    plugin_collections: Sequence[str] = ()  # what its plugins watch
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
        write_html(whole, stem.with_suffix(".html"), self.tables)


class Routes(NamedTuple):
    api: ApiRoute
    redis: RedisRoute


class Wait(NamedTuple):
    """An ordinary pod's, in seconds."""

    whole: float
    proxy_stalled: float

    def __str__(self) -> str:
        part = f" (the proxy stalled for {self.proxy_stalled:.2f})" if self.proxy_stalled else ""
        return f"{self.whole:.2f} s{part}"


@dataclass
class Injection:
    """One fault. Times are `time.time()`, as in the audit."""

    kind: str
    at: float
    epoch: int  # of the leader that it met
    binds_in_flight: int
    backlog: int
    ended: float = 0
    seconds: float = 0  # in all, with the wait for the fault before it to heal
    ordinary_waits: list[Wait] = field(default_factory=list)
    redis_back: float | None = None
    evidence: dict[str, int] = field(default_factory=dict)  # counts that show its effect


class Rig:
    """With `use_service`, the first replica and the first worker know Redis by one address only."""

    def __init__(
        self, settings: Settings, cluster: list[Object], sandbox: Sandbox, use_service: bool = False
    ) -> None:
        self.settings = settings
        self.sandbox = sandbox
        self.random = random.Random(settings.seed)
        self.pods = PodStates()
        self.routes: dict[Member, Routes] = {}
        self.injections: list[Injection] = []
        self.tables: dict[str, list[Row]] = {}
        self.failures: list[str] = []
        self.fault = ""  # the kind that is being run
        self.before_injection: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._use_service = use_service
        self._numbers = itertools.count()
        self._spare_redis: RedisServers | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Two threads, or a burst of TLS handshakes would cut every replica off from Redis.
            self._api_network = stack.enter_context(Network())
            network = stack.enter_context(Network())
            sandbox = stack.enter_context(self.sandbox)
            stack.callback(self._keep_logs)
            self.api = sandbox.api
            roles.allow_reading(self.api, self.settings.plugin_collections)
            self.api.create_many(self._cluster)
            self.redis_service = Service(network, sandbox.redis_servers.master_port())
            for number in range(REPLICAS):
                self._start_replica(number, network)
            self.workers = [self._start_worker(number) for number in range(WORKERS)]
            for member in self.members:
                member.wait_ready()
            self.leader()
            sandbox.wait_workers(WORKERS)
            self.audit = stack.enter_context(
                Audit(
                    sandbox.kubeconfig,
                    redis_url=sandbox.redis_url,
                    configured=self.settings.profiles,
                )
            )
            stack.enter_context(Follower(self.api, "Pod", self.pods.changed, self.pods.gone))
            stack.enter_context(provisioner.follow_claims(self.api))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _start_replica(self, number: int, network: Network) -> None:
        sandbox, redis, id = self.sandbox, self.sandbox.redis_servers, f"replica-{number}"
        to_api = ApiRoute(self._api_network, sandbox.control_plane)
        if self._use_service and number == 0:
            to_redis = RedisRoute(network, [self.redis_service.port], sentinels=())
            redis_url = f"redis://{HOST}:{to_redis.ports[self.redis_service.port]}"
        else:
            to_redis = RedisRoute(network, redis.servers, redis.sentinels)
            redis_url = redis.url_through(to_redis.ports)
        flags = [f"--config={self.settings.config}"] if self.settings.config else []
        replica = sandbox.start_replica(
            id,
            *flags,
            kubeconfig=sandbox.write_kubeconfig(id, server=to_api.url),
            redis_url=redis_url,
            command=self.settings.replica_command,
        )
        self.routes[replica] = Routes(to_api, to_redis)

    def _start_worker(self, number: int) -> Member:
        use_service = self._use_service and number == 0
        url = f"redis://{HOST}:{self.redis_service.port}" if use_service else None
        return self.sandbox.start_worker(f"worker-{number}", redis_url=url)

    def _keep_logs(self) -> None:
        if logs := self.settings.logs:
            shutil.copytree(self.sandbox.supervisor.log_directory, logs, dirs_exist_ok=True)

    @property
    def members(self) -> list[Member]:
        return [*self.routes, *self.workers]

    @property
    def behind_service(self) -> Member:
        return self.sandbox.replicas["replica-0"]

    @property
    def spare_redis(self) -> RedisServers:
        """A Redis that nobody uses until a replica is diverted to it."""
        if self._spare_redis is None:
            self._spare_redis = RedisServers(
                self.sandbox.supervisor, self.sandbox.path, sentinel=False
            )
            self._stack.callback(self._spare_redis.close)
            self._spare_redis.wait_ready()
        return self._spare_redis

    def wait(self, condition: Callable[[], T | None], what: str, interval: float = 0.02) -> T:
        return wait_until(condition, what, PATIENCE, interval, (*UNAVAILABLE, ApiError))

    def leader(self) -> Member:
        return self.wait(self.sandbox.leader, "a leader", interval=0.05)

    def epoch(self) -> int:
        return int(self.wait(self.sandbox.commit_log, "the Lease")["epoch"])

    def other_than(self, leader: Member) -> Member:
        return self.random.choice([replica for replica in self.routes if replica is not leader])

    def unique(self, name: str) -> str:
        return f"{name}-{next(self._numbers)}"

    def wait_standby(self) -> None:
        def ready() -> bool:
            leader = self.leader()
            return any(replica.is_ready() for replica in self.routes if replica is not leader)

        self.wait(ready, "a standby to be ready", interval=0.1)

    def make_leader(self, chosen: Member) -> None:
        """Free the lock while the others cannot take it."""
        chosen.wait_ready()
        others = [replica for replica in self.routes if replica is not chosen]
        for replica in others:
            replica.freeze()
        if self.sandbox.lock_holder() != chosen.id:
            self.sandbox.redis_servers.client().delete(self.sandbox.key("lock"))
        self.wait(lambda: self.sandbox.leader() is chosen, f"{chosen.id} to lead")
        for replica in others:
            replica.thaw()

    def delete_lease(self) -> None:
        self.api.delete("Lease", self.sandbox.scheduler_name, "kube-system")

    @contextmanager
    def inject(self, pod: Object | None = None, hold: bool = False) -> Iterator[Member]:
        """Yields the leader while binds of its own wait in its proxy; the body is the fault.

        `pod` is created, and its bind is one of those. They go on after the body, unless `hold`.
        """
        self.before_injection()
        leader, epoch = self._catch_binds(pod)
        route = self.routes[leader].api
        backlog = len(self.pods.waiting)
        self.audit.mark(self.fault, f"{leader.id} led")
        self.injections.append(
            Injection(self.fault, time.time(), epoch, len(route.in_flight), backlog)
        )
        try:
            yield leader
        finally:
            if not hold:
                route.binds.open()

    def _catch_binds(self, pod: Object | None) -> tuple[Member, int]:
        """Every replica's binds are stopped, since the leader may change while we wait."""

        def sender() -> Member | None:
            caught = [
                replica
                for replica, routes in self.routes.items()
                if routes.api.held and (pod is None or pod["metadata"]["name"] in routes.api.held)
            ]
            if not caught:
                return None
            leader = self.sandbox.leader()
            return leader if leader in caught else None

        for routes in self.routes.values():
            routes.api.binds.close()
        if pod:
            self.api.create(pod)
        leader = self.wait(sender, "a bind to be in flight", interval=0.01)
        for replica, routes in self.routes.items():
            if replica is not leader:
                routes.api.binds.open()
        return leader, self.epoch()

    @property
    def last(self) -> Injection:
        return self.injections[-1]

    def wait_takeover(self) -> None:
        injection = self.last

        def bound() -> bool:
            return any(bind.epoch > injection.epoch for bind in self.pods.binds_since(injection.at))

        self.wait(bound, "a new leader to bind a pod")

    def wait_binding(self) -> None:
        now = time.time()
        self.wait(lambda: self.pods.binds_since(now), "a pod to be bound")

    def wait_bound(self, pod: Object) -> None:
        name = pod["metadata"]["name"]
        self.wait(lambda: name in self.pods.bound, f"pod {name} to be bound")

    def check_an_ordinary_pod(self) -> None:
        """A new pod that fits anywhere must be bound promptly. If it is late, the run goes on.

        Only the fault's delay is to count. So the pod is behind the fault's pods in the queue, but
        ahead of the churn's backlog, and time in which our own proxy stalled is taken off.
        """
        pod = objects.pod(self.unique("ordinary"), cpu=None, priorityClassName="timed")
        self.api.create(pod)
        created, stalled_before = time.monotonic(), self._api_network.stalled
        self.wait_bound(pod)
        waited = time.monotonic() - created
        stalled = min(waited, self._api_network.stalled - stalled_before)
        wait = Wait(waited, stalled)
        if waited - stalled > self.settings.ordinary_wait:
            self.failures.append(f"{self.fault}: an ordinary pod waited {wait}")
        self.last.ordinary_waits.append(wait)
        self.api.delete("Pod", pod["metadata"]["name"])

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
            api.refusal = None
            api.loses_replies = False
            api.bind_delay = 0
            api.one_victim_in = set()
            for gate in (api.link, api.binds, api.claim_writes, api.evictions, api.pod_watch):
                gate.open()
            redis.link.open()
        for member in self.members:
            member.thaw()
        servers = self.sandbox.redis_servers
        if dead := [port for port, server in servers.servers.items() if not server.alive]:
            for port in dead:
                servers.restart(port)
            servers.wait_ready()

    def churn(self, nodes: int) -> AbstractContextManager[None]:
        settings = self.settings
        return Churn(self.api, self.pods, nodes, settings.rate, settings.seed).running()

    def check_members(self) -> None:
        for member in self.members:
            member.check_alive()

    def report(self, settle: float = 150) -> Report:
        """`settle` outlasts the longest backoff."""
        result = self.audit.finish(10 if self.failures else settle)
        if not self.failures:
            with self.recording_failure():
                self.check_members()
        for name, reason in list(self.pods.rejected.items())[:10]:
            self.failures.append(f"a kubelet rejected pod {name}: {reason}")
        return Report(result, self.tables, self.failures)
