"""How long scheduling pauses after each fault, on a large cluster with a backlog."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cluster.lab.chaos import faults
from cluster.lab.chaos.faults import outages
from cluster.lab.chaos.mix import fault_order
from cluster.lab.chaos.pod_states import SeenBind
from cluster.lab.chaos.rig import WORKERS, Injection, Report, Rig, Row, Settings
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.api import Object
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.waiting import repeating

NODES = 5000
REPEATS = 5

# Berth binds about as fast as pods can be created. So between faults the proxies slow binds down,
# and the backlog grows; for a fault, and for the time measured, they do not.
_BIND_DELAY = 0.4
_RUN_UP = 0.25
# An outage can outlast the backlog. A trickle then follows, so that a pause is always Berth's.
_TRICKLE_BELOW, _TRICKLE_EVERY = 50, 0.02
_POD_SLOTS = 200_000
_RATE_WITHOUT_REDIS = 70  # percent of the usual rate


def _to_new_leader(injection: Injection, binds: list[SeenBind]) -> float:
    first = next(bind.at for bind in binds if bind.epoch > injection.epoch)
    return first - (injection.redis_back or injection.at)


def _after_promotion(injection: Injection, binds: list[SeenBind]) -> float:
    """The lock can survive a promotion, so the leader need not be a new one."""
    promoted = injection.redis_back or injection.at
    return next(bind.at for bind in binds if bind.at > promoted) - promoted


def _longest_pause(injection: Injection, binds: list[SeenBind]) -> float:
    times = [injection.at, *(bind.at for bind in binds if bind.at <= injection.ended)]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


class _Measure(NamedTuple):
    what: str
    seconds: Callable[[Injection, list[SeenBind]], float]


_TAKEOVER = _Measure("fault to a new leader's first bind", _to_new_leader)
_REBUILD = _Measure("Redis answers to a new leader's first bind", _to_new_leader)
_PROMOTION = _Measure("promotion to the first bind", _after_promotion)
_PAUSE = _Measure("longest pause between binds", _longest_pause)

TARGETS = {
    "terminate-leader": (0.25, _TAKEOVER),
    "kill-leader": (0.5, _TAKEOVER),
    "freeze-leader": (3, _TAKEOVER),
    "cut-redis": (3, _TAKEOVER),
    "cut-apiserver": (3, _TAKEOVER),
    "fail-over-redis": (2, _PROMOTION),
    "restart-redis": (3, _PAUSE),
    "flush-redis": (3, _REBUILD),
    "kill-redis": (3, _PAUSE),
    "silence-redis": (3, _PAUSE),
    "kill-redis-then-leader": (6, _PAUSE),
    "power-off-node": (6, _PAUSE),
    "kill-worker": (1, _PAUSE),
    "kill-all-workers": (1, _PAUSE),
    "freeze-worker": (1, _PAUSE),
    "freeze-all-workers": (1, _PAUSE),
}


class _Backlog:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._numbers = itertools.count()

    def delay_binds(self, seconds: float) -> None:
        for routes in self._rig.routes.values():
            routes.api.bind_delay = seconds

    def trickle(self) -> None:
        if len(self._rig.pods.waiting) < _TRICKLE_BELOW:
            self._rig.api.create(self._pod())

    def _pod(self) -> Object:
        return objects.pod(f"pod-{next(self._numbers)}", "10m")

    def wait_whole(self) -> None:
        for member in self._rig.members:
            member.wait_ready()
        self._rig.sandbox.wait_workers(WORKERS)

    def rate(self) -> float:
        """Binds a second, over the middle half of a backlog that was built with all binds held."""
        rig, size = self._rig, self._rig.settings.backlog
        rig.wait(lambda: not rig.pods.waiting, "the last backlog to be bound")
        for routes in rig.routes.values():
            routes.api.binds.close()
        began = time.time()
        rig.api.create_many([self._pod() for _ in range(size)])
        for routes in rig.routes.values():
            routes.api.binds.open()
        rig.wait(lambda: len(rig.pods.binds_since(began)) >= size, "the backlog", interval=0.2)
        middle = rig.pods.binds_since(began)[size // 4 : size * 3 // 4]
        return (len(middle) - 1) / (middle[-1].at - middle[0].at)

    def refill(self) -> None:
        """Returns when Berth is whole again, has its backlog, and binds at full speed."""
        rig, size = self._rig, self._rig.settings.backlog
        self.wait_whole()
        # One round, with a margin for what is bound meanwhile; the report gives the real size.
        missing = max(0, size - len(rig.pods.waiting))
        rig.api.create_many([self._pod() for _ in range(missing * 3 // 2)])
        self.delay_binds(seconds=0)
        time.sleep(_BIND_DELAY + _RUN_UP)
        if not rig.pods.waiting:
            raise LabError("the backlog ran out before the fault: raise --backlog")


def failover(settings: Settings, kinds: Sequence[str] = tuple(TARGETS)) -> Report:
    """Time the recovery from each fault that has a target, at 5,000 nodes with a backlog."""
    order = fault_order(kinds, settings.faults or REPEATS * len(kinds), settings.seed)
    nodes = settings.nodes or NODES
    cluster = objects.fleet(nodes, cpu=2000, pods=max(110, _POD_SLOTS // nodes))
    sentinel = "fail-over-redis" in order or "power-off-node" in order
    with Rig(settings, cluster, Sandbox(sentinel=sentinel)) as rig:
        backlog = _Backlog(rig)
        rig.before_injection = backlog.refill
        with rig.recording_failure():
            with repeating(backlog.trickle, _TRICKLE_EVERY):
                for done, kind in enumerate(order, start=1):
                    backlog.delay_binds(_BIND_DELAY)
                    faults.run(rig, kind)
                    settings.on_progress(done, len(order))
            if repeats := order.count("kill-redis"):
                rig.tables["Binds a second"] = [_rates(rig, backlog, repeats)]
        by_kind = {k: [s for s in rig.injections if s.kind == k and s.ended] for k in kinds}
        rows = [_row(rig, kind, injections) for kind, injections in by_kind.items() if injections]
        rig.tables[f"Seconds to recover, at {nodes:,} nodes"] = rows
        return rig.report()


def _new_terms(rig: Rig, injection: Injection) -> int:
    binds = (bind for bind in rig.pods.binds_since(injection.at) if bind.at <= injection.ended)
    return max(bind.epoch for bind in binds) - injection.epoch


def _rates(rig: Rig, backlog: _Backlog, repeats: int) -> Row:
    """The two are measured in turns, so that a drift in the machine's speed touches both."""
    usual, alone = [], []
    for _ in range(repeats):
        backlog.wait_whole()
        usual.append(backlog.rate())
        outages.kill_servers(rig)
        alone.append(backlog.rate())
        outages.start_servers(rig)
        rig.sandbox.redis_servers.wait_ready()
    return {
        "with Redis": round(statistics.median(usual)),
        "without": round(statistics.median(alone)),
        "percent": round(100 * statistics.median(alone) / statistics.median(usual)),
        "target": _RATE_WITHOUT_REDIS,
    }


def _row(rig: Rig, kind: str, injections: list[Injection]) -> Row:
    target, measure = TARGETS[kind]
    times = [
        measure.seconds(injection, rig.pods.binds_since(injection.at)) for injection in injections
    ]
    what = measure.what
    if measure is _PROMOTION:
        own = statistics.median((s.redis_back or s.at) - s.at for s in injections)
        what += f" (Sentinel itself: {own:.1f})"
    return {
        "fault": kind,
        "times": len(times),
        "p50": round(statistics.median(times), 2),
        "worst": round(max(times), 2),
        "target": target,
        "new terms": sum(_new_terms(rig, injection) for injection in injections),
        "least backlog": min(injection.backlog for injection in injections),
        "measured": what,
    }
