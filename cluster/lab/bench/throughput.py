"""One contender against one workload, on a fresh copy of the workload's cluster.

Time comes from the audit's watch. The window opens at the first bind, which both schedulers make
only on synced caches. Berth's opens later if its standby or workers were still syncing, and its
binds until then are left out. It closes at the last bind, or at the cap.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

from cluster.lab import objects, terminal
from cluster.lab.audit import Audit, AuditError
from cluster.lab.bench import ceiling, meters, workloads
from cluster.lab.bench.images import Images, fresh_sandbox
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.bench.workloads import Workload
from cluster.lab.errors import LabError
from cluster.lab.processes import Process
from cluster.lab.replay import ShardCounts
from cluster.lab.sandbox import Sandbox
from cluster.lab.waiting import wait_until

CHURN_PER_SECOND = 20
_POLL, _STALL = 0.25, 120


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    """Round after round, so that a benchmark cut short has seen every workload."""
    names = workloads.chosen(settings)
    schedulers = [each for each in settings.contenders if each != Contender.CEILING]
    for number in range(1, (settings.runs or 3) + 1):
        turns = [("identical", Contender.CEILING)] * (Contender.CEILING in settings.contenders)
        turns += [(name, contender) for name in names for contender in schedulers]
        for name, contender in turns:
            workload = workloads.build(name, settings)
            row: Row = {"workload": name, "contender": contender, "run": number}
            try:
                row |= run(contender, workload, images.prepare(workload), settings)
            except (LabError, AuditError, ConnectionError) as error:
                row["void"] = f"it failed: {error}"
            yield row
        schedulers.reverse()  # neither always goes first


def window(times: Sequence[float], opens: float, cap: float | None) -> tuple[int, float]:
    """The binds after `opens` within the cap, and the seconds that they took.

    If binds go on past the cap, the whole cap counts, however long the last wait was.
    """
    inside = [at for at in times if opens < at <= opens + (cap or float("inf"))]
    if cap and times and times[-1] > opens + cap:
        return len(inside), cap
    return len(inside), max(inside, default=opens) - opens


def run(contender: Contender, workload: Workload, image: Path, settings: Settings) -> Row:
    with fresh_sandbox(image) as sandbox, Audit(sandbox.kubeconfig) as audit:
        audit.progress()  # parse the first list now, not within the window
        race = _Race(sandbox, audit, workload, settings)
        race.start(contender)
        with _churning(sandbox, workload) if workload.churn else nullcontext():
            row = race.follow(contender)
        if row["capped"]:
            sandbox.stop_schedulers()
        result = audit.finish(at_rest=not row["capped"])
    terms = "leadership changed" if len(result.leaders) > 1 else ""
    return row | meters.verdict(result, terms, row["void"])


class _Race:
    def __init__(
        self, sandbox: Sandbox, audit: Audit, workload: Workload, settings: Settings
    ) -> None:
        self._sandbox = sandbox
        self._audit = audit
        self._workload = workload
        self._settings = settings
        # Evictions all come before their binds, so only a whole run measures preemption.
        self._cap = None if workload.arrivals else settings.cap
        plane = sandbox.control_plane
        self._processes: dict[str, list[Process]] = {"server": [plane.apiserver, plane.etcd]}
        self._synced_at = 0.0
        self._shards = ShardCounts()

    def start(self, contender: Contender) -> None:
        sandbox, settings = self._sandbox, self._settings
        if contender == Contender.BERTH:
            self._start_berth()
        elif contender == Contender.CEILING:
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

    def _start_berth(self) -> None:
        sandbox, settings = self._sandbox, self._settings
        if not self._workload.backlog:
            flags, env = settings.berth_flags, settings.berth_env
            sandbox.start_berth(settings.replicas, settings.workers, flags, env)
        else:
            start_on_backlog(sandbox, settings)
            self._synced_at, self._shards = self._wait_for_workers()
        self._processes["scheduler"] = [*sandbox.replicas.values()]
        self._processes["workers"] = [*sandbox.workers.values()]

    def _wait_for_workers(self) -> tuple[float, ShardCounts]:
        """A moment after which workers evaluated shards and the leader did not.

        If the backlog ends before that, every fallback counts against the run.
        """
        leader = self._sandbox.wait_leader()
        since, before = time.time(), meters.shard_counts([leader])
        if not self._settings.workers:
            return since, before
        deadline = since + _STALL
        while self._audit.progress().waiting and time.time() < deadline:
            time.sleep(_POLL)
            now = meters.shard_counts([leader])
            if now.fallbacks != before.fallbacks:
                since, before = time.time(), now
            elif now.by_workers > before.by_workers:
                return since, before
        return 0, ShardCounts()

    def follow(self, contender: Contender) -> Row:
        audit, workload = self._audit, self._workload
        if workload.arrivals:
            opens, spent, bound = time.time(), self._cpu(), 0
            self._sandbox.api.create_many(workload.arrivals)
        else:
            self._wait(lambda: audit.progress().bound > 0 or not audit.progress().waiting)
            spent, bound = self._cpu(), audit.progress().bound
            times = (bind.at for bind in audit.binds())
            opens = max(self._synced_at, min(times, default=time.time()))
        done = self._until_done(contender, opens)
        cpu = {name: seconds - spent[name] for name, seconds in self._cpu().items()}
        total = audit.progress().bound
        events = self._count_events()
        pods = audit.progress()
        decided = pods.bound + pods.unschedulable
        caught_up = self._last_event(events) if done else 0
        replicas = self._sandbox.replicas.values()
        fallback = meters.fallback(self._shards, meters.shard_counts(replicas))

        times_seen = [bind.at for bind in audit.binds()]
        binds, seconds = window(
            times_seen if done else [*times_seen, time.time()], opens, self._cap
        )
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
            "void": (self._settings.workers and fallback) or ("" if binds else "nothing to time"),
        }
        for name, used in cpu.items():
            row[f"{name}_cpu_ms_per_pod"] = 1000 * used / (total - bound) if total > bound else None
        return row

    def _until_done(self, contender: Contender, opens: float) -> bool:
        """False if the cap came first."""
        total = self._workload.pending
        with terminal.progress_bar(contender) as advance:

            def decided() -> int:
                pods = self._audit.progress()
                # A preemptor is marked Unschedulable on its way to being bound.
                return pods.bound + (0 if self._workload.arrivals else pods.unschedulable)

            best, moved = 0, time.time()
            while (now := decided()) < total:
                if now > best:
                    best, moved = now, time.time()
                    advance(now, total)
                if self._cap and time.time() > opens + self._cap:
                    return False
                if time.time() > moved + _STALL:
                    raise LabError(f"no pod was decided for {_STALL} s")
                self._check_alive()
                time.sleep(_POLL)
            advance(total, total)
        return True

    def _wait(self, condition: Callable[[], bool]) -> None:
        def reached() -> bool:
            self._check_alive()
            return condition()

        wait_until(reached, "the first bind", _STALL, interval=0.1)

    def _check_alive(self) -> None:
        for processes in self._processes.values():
            for process in processes:
                if not process.alive:
                    raise LabError(f"{process.name} exited: {process.log(3)}")

    def _cpu(self) -> dict[str, float]:
        return {name: meters.cpu_seconds(group) for name, group in self._processes.items()}

    def _last_event(self, written: int) -> float:
        """When events stopped coming, or 0 if they already have. A scheduler may drop some."""
        began, latest = time.time(), 0.0
        while time.time() < min(max(began, latest) + 1, began + _STALL):
            time.sleep(0.1)
            if (now := self._count_events()) > written:
                written, latest = now, time.time()
        return latest

    def _count_events(self) -> int:
        page = self._sandbox.api.request("GET", "/api/v1/namespaces/default/events", limit=1)
        return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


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


@contextmanager
def _churning(sandbox: Sandbox, workload: Workload) -> Iterator[None]:
    """Pods come to nodes and leave them, at a pace that does not depend on the scheduler."""
    stop = threading.Event()

    def churn() -> None:
        began = time.monotonic()
        for number in count():
            if stop.wait(began + number / CHURN_PER_SECOND - time.monotonic()):
                return
            node = workload.nodes[number % len(workload.nodes)]
            sandbox.api.create(workloads.resident(f"churn-{number}", node))
            sandbox.api.delete("Pod", f"churn-{number}")

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(churn)
        try:
            yield
        finally:
            stop.set()
        running.result()
