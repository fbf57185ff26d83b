"""One contender against one workload, on a fresh copy of the workload's cluster.

Time comes from the audit's watch. The window opens at the first bind, which both schedulers make
only on synced caches. Berth's opens later if its standby or workers were still syncing, and its
binds until then are left out. It closes at the last bind, or at the cap.
"""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from cluster.lab.audit import Audit
from cluster.lab.bench import ceiling, meters, turns, workloads
from cluster.lab.bench.images import Images, audited_sandbox
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.turns import Clock, Measurement, Steps
from cluster.lab.bench.workloads import Workload
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox import Sandbox, objects, terminal
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.members import Member
from cluster.lab.sandbox.processes import Process
from cluster.lab.sandbox.waiting import repeating

CHURN_PER_SECOND = 20
# Waiting for its turn must not cost a leader its lock, or make its workers late.
LONG_TIMEOUTS = ("--lock-ttl=20", "--worker-timeout=10")
# In seconds.
_POLL = 0.25
_EXPORT = 1  # for the last spans to be sent
_STALL = 120  # without progress, after which a run fails

OnProgress = Callable[[int, int], None]  # takes the number done and the total
Cpu = dict[str, float]  # seconds so far, by group of processes


def window(times: Sequence[float], opens: float, cap: float | None) -> tuple[int, float]:
    """The binds after `opens` within the cap, and the seconds that they took.

    If binds go on past the cap, the whole cap counts, however long the last wait was.
    """
    inside = [at for at in times if opens < at <= opens + (cap or float("inf"))]
    if cap and times and times[-1] > opens + cap:
        return len(inside), cap
    return len(inside), max(inside, default=opens) - opens


class TimedRun:
    def __init__(
        self,
        sandbox: Sandbox,
        audit: Audit,
        contender: Contender,
        workload: Workload,
        settings: Settings,
    ) -> None:
        self.sandbox = sandbox
        self.lateness_counts = False
        self._clock = Clock()
        self._audit = audit
        self._contender = contender
        self._workload = workload
        self._settings = settings
        # Evictions all come before their binds, so only a whole run measures preemption.
        self._cap = None if workload.arrivals else settings.cap
        plane = sandbox.control_plane
        self._processes: dict[str, list[Process]] = {"server": [plane.apiserver, plane.etcd]}

    def start(self) -> None:
        sandbox, settings = self.sandbox, self._settings
        if self._contender == Contender.BERTH:
            self._start_berth()
        elif self._contender == Contender.CEILING:
            command = [sys.executable, "-P", "-m", ceiling.__name__, str(sandbox.kubeconfig)]
            self._processes["scheduler"] = [
                sandbox.spawn("ceiling", [*command, str(settings.replicas)])
            ]
        else:
            process = sandbox.start_kube_scheduler({"profiles": [{"schedulerName": "berth"}]})
            self._processes["scheduler"] = [process]
            if self._workload.arrivals:  # a pod that asks for nothing shows that it has synced
                sandbox.api.create(objects.pod("probe", None))
                sandbox.wait_bound("probe")
                sandbox.api.delete("Pod", "probe")

    def follow(self, advance: OnProgress) -> Steps:
        if self._contender == Contender.BERTH:  # not before: `run_in_turns` holds the lock
            self._processes["leader"] = [self.sandbox.wait_leader()]
        synced_at, shards = yield from self._wait_for_workers()
        workload = self._workload
        with _churning(self.sandbox, workload, self._clock) if workload.churn else nullcontext():
            row = yield from self._time(synced_at, shards, advance)
        if row["capped"]:
            yield _EXPORT  # a kill would lose the spans of the last binds that were counted
            self.sandbox.stop_schedulers()
        return row

    def measurement(self, advance: OnProgress) -> Measurement:
        return Measurement(self.follow(advance), self._clock, self.sandbox.supervisor.processes)

    def audited(self, row: Row) -> Row:
        result = self._audit.finish(at_rest=not row["capped"])
        terms = "leadership changed" if len(result.leaders) > 1 else ""
        return row | meters.verdict(result, terms, row["void"])

    def _start_berth(self) -> None:
        sandbox, settings = self.sandbox, self._settings
        if self._workload.backlog:
            start_on_backlog(sandbox, settings)
        else:
            start_idle(sandbox, settings)
        self._processes["scheduler"] = [*sandbox.replicas.values()]
        self._processes["workers"] = [*sandbox.workers.values()]

    def _wait_for_workers(self) -> Generator[float, None, tuple[float, ShardCounts]]:
        """A moment after which the workers were synced and no shard fell back to the leader.

        If the backlog ends before that, every fallback counts against the run. It follows the last
        look at the metrics, which with a thousand queues costs as much as hundreds of binds.
        """
        if self._contender != Contender.BERTH or not self._workload.backlog:
            return 0, ShardCounts()
        leader = self.sandbox.wait_leader()
        before = meters.shard_counts([leader])
        if not self._settings.workers:
            return self._clock.now(), before
        deadline = self._clock.now() + _STALL
        while self._audit.progress().waiting and self._clock.now() < deadline:
            yield _POLL
            last, before = before, meters.shard_counts([leader])
            settled = last.fallbacks == before.fallbacks
            if settled and self.sandbox.workers_synced(self._settings.workers):
                return self._clock.now(), before
        return 0, ShardCounts()

    def _time(self, synced_at: float, shards: ShardCounts, advance: OnProgress) -> Steps:
        audit, workload = self._audit, self._workload
        if workload.arrivals:
            spent, bound = self._cpu(), 0
            opens = self._clock.now()
            self.sandbox.api.create_many(workload.arrivals)
        else:
            yield from self._wait_for_a_bind()
            deadline = self._clock.now() + _STALL
            while audit.progress().unschedulable < workload.stuck and self._clock.now() < deadline:
                yield _POLL
                synced_at = self._clock.now()
            spent, bound = self._cpu(), audit.progress().bound
            opens = max(synced_at, min(self._bind_times(), default=self._clock.now()))
        done = yield from self._until_done(opens, advance)
        at_last_bind = self._cpu()
        total = audit.progress().bound
        events = self._count_events()
        pods = audit.progress()
        decided = pods.bound + pods.unschedulable
        caught_up, at_last_event = 0.0, at_last_bind
        if done:
            caught_up, at_last_event = yield from self._last_event(events, at_last_bind)
        replicas = self.sandbox.replicas.values()
        void, late = "", None
        if self._contender == Contender.BERTH and self._settings.workers:
            counts = meters.shard_counts(replicas)
            late = meters.late_percent(shards, counts)
            void = (meters.unused if self.lateness_counts else meters.fallback)(shards, counts)

        times = self._bind_times()
        if not done:
            times.append(self._clock.now())  # more binds were to come
        binds, seconds = window(times, opens, self._cap)
        if not binds:
            void = void or "nothing to time"
        row: Row = {
            "nodes": len(workload.nodes),
            "pods": workload.pending,
            "pods_per_second": binds / seconds if binds else None,
            "binds": binds,
            "seconds": seconds,
            "capped": not done,
            # Each scheduler writes its events behind its binds. These show how far behind.
            "events_share": min(1, events / max(1, decided)),
            "with_events_per_second": (
                binds / max(seconds, caught_up - opens) if done and binds else None
            ),
            "late_percent": late,
            "void": void,
        }
        for name, reading in at_last_bind.items():
            used = reading - spent[name]
            row[f"{name}_cpu_ms_per_pod"] = 1000 * used / (total - bound) if total > bound else None
        if done and "leader" in spent and (server := at_last_event["server"] - spent["server"]):
            row["leader_cpu_share"] = (at_last_event["leader"] - spent["leader"]) / server
        return row

    def _until_done(self, opens: float, advance: OnProgress) -> Generator[float, None, bool]:
        """False if the cap came first."""
        total = self._workload.pending

        def decided() -> int:
            pods = self._audit.progress()
            # A preemptor is marked Unschedulable on its way to being bound.
            return pods.bound + (0 if self._workload.arrivals else pods.unschedulable)

        best, moved = 0, self._clock.now()
        while (now := decided()) < total:
            if now > best:
                best, moved = now, self._clock.now()
                advance(now, total)
            if self._cap and self._clock.now() > opens + self._cap:
                return False
            if self._clock.now() > moved + _STALL:
                raise LabError(f"no pod was decided for {_STALL} s")
            self._check_alive()
            yield _POLL
        advance(total, total)
        return True

    def _wait_for_a_bind(self) -> Generator[float, None, None]:
        deadline = self._clock.now() + _STALL
        while not (pods := self._audit.progress()).bound and pods.waiting:
            self._check_alive()
            if self._clock.now() > deadline:
                raise LabError(f"no pod was bound for {_STALL} s")
            yield 0.1

    def _bind_times(self) -> list[float]:
        return [self._clock.at(bind.at) for bind in self._audit.binds()]

    def _check_alive(self) -> None:
        for processes in self._processes.values():
            for process in processes:
                process.check_alive()

    def _cpu(self) -> Cpu:
        return {name: meters.cpu_seconds(group) for name, group in self._processes.items()}

    def _last_event(self, written: int, cpu: Cpu) -> Generator[float, None, tuple[float, Cpu]]:
        """When events stopped coming, or 0 if they already have, and the CPU used by then.

        A scheduler may drop some, so their number is not known.
        """
        began, latest = self._clock.now(), 0.0
        while self._clock.now() < min(max(began, latest) + 1, began + _STALL):
            yield 0.1
            if (now := self._count_events()) > written:
                written, latest, cpu = now, self._clock.now(), self._cpu()
        return latest, cpu

    def _count_events(self) -> int:
        page = self.sandbox.api.request("GET", "/api/v1/namespaces/default/events", limit=1)
        return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


def start_idle(sandbox: Sandbox, settings: Settings) -> Member:
    """For a cluster with no pod waiting yet. Returns the leader."""
    flags, env = settings.berth_flags, settings.berth_env
    return sandbox.start_berth(settings.replicas, settings.workers, flags, env)


def start_on_backlog(sandbox: Sandbox, settings: Settings) -> None:
    """Workers first, since a leader starts on a backlog at once, with them or without."""
    flags, env = settings.berth_flags, settings.berth_env
    workers = [sandbox.start_worker(f"worker-{n}", env=env) for n in range(settings.workers)]
    for worker in workers:
        worker.wait_ready()
    replicas = [
        sandbox.start_replica(f"replica-{n}", *flags, env=env) for n in range(settings.replicas)
    ]
    for replica in replicas:
        replica.wait_ready(timeout=1800)


def run_alone(
    contender: Contender,
    workload: Workload,
    images: Images,
    settings: Settings,
    *,
    late_ok: bool = False,
) -> Row:
    """With `late_ok`, late shards are part of the result. Otherwise they void the run."""
    with audited_sandbox(images.prepare(workload)) as (sandbox, audit):
        run = TimedRun(sandbox, audit, contender, workload, settings)
        run.lateness_counts = late_ok
        run.start()
        with terminal.progress_bar(contender) as advance:
            figures = turns.alone(run.follow(advance))
        return run.audited(figures)


def run_in_turns(sides: Sequence[tuple[Row, Workload, Settings]], images: Images) -> None:
    """Berth on several clusters, which take turns on the CPU. Fills in each side's row."""
    prepared = [images.prepare(workload) for _, workload, _ in sides]
    with ExitStack() as stack:
        runs = []
        for (_, workload, settings), image in zip(sides, prepared, strict=True):
            patient = replace(settings, berth_flags=(*LONG_TIMEOUTS, *settings.berth_flags))
            sandbox, audit = stack.enter_context(audited_sandbox(image))
            runs.append(TimedRun(sandbox, audit, Contender.BERTH, workload, patient))
        # A leader starts on a backlog at once, so the locks are held until all are ready.
        held = [run.sandbox for run in runs] if sides[0][1].backlog else []
        for sandbox in held:
            sandbox.redis_servers.client().set(sandbox.key("lock"), "bench")
        for run in runs:
            run.start()
        for sandbox in held:
            sandbox.redis_servers.client().delete(sandbox.key("lock"))
        with terminal.progress_bar(Contender.BERTH) as advance:
            timed = turns.in_turn([run.measurement(advance) for run in runs])
        for (row, _, _), run, figures in zip(sides, runs, timed, strict=True):
            row |= run.audited(figures)


def _churning(sandbox: Sandbox, workload: Workload, clock: Clock) -> AbstractContextManager[None]:
    """Pods come to nodes and leave them, at a pace that does not depend on the scheduler."""
    began, done = clock.now(), 0

    def churn_if_due() -> None:
        nonlocal done
        if done <= (clock.now() - began) * CHURN_PER_SECOND:
            node = workload.nodes[done % len(workload.nodes)]
            sandbox.api.create(workloads.resident(f"churn-{done}", node))
            sandbox.api.delete("Pod", f"churn-{done}")
            done += 1

    return repeating(churn_if_due, period=0.01)
