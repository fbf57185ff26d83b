"""Readings taken from outside a run: CPU, memory, fallbacks and the audit's verdict."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from cluster.lab.audit import AuditError, Result
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.members import Member
from cluster.lab.sandbox.processes import Process

Row = dict[str, Any]
VIOLATION = "the audit found a violation"


def cpu_seconds(processes: Iterable[Process]) -> float:
    times = [psutil.Process(process.pid).cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def mebibytes(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank, so that it is a value that was measured."""
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def waits_row(milliseconds: Sequence[float]) -> Row:
    return {
        "timed_pods": len(milliseconds),
        "p50_ms": percentile(milliseconds, 0.5),
        "p99_ms": percentile(milliseconds, 0.99),
        "max_ms": max(milliseconds),
    }


def shard_counts(replicas: Iterable[Member]) -> ShardCounts:
    counts = ShardCounts()
    for replica in replicas:
        counts.add(replica)
    return counts


def fallback(before: ShardCounts, after: ShardCounts) -> str:
    """Why a run does not count, if the leader did its workers' job between the two readings."""
    causes = after.fallbacks - before.fallbacks
    if not causes:
        return ""
    listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
    return f"the leader evaluated shards itself ({listed})"


def late_percent(before: ShardCounts, after: ShardCounts) -> float:
    """Of the shards that workers were asked about between the two readings."""
    late = after.fallbacks["late"] - before.fallbacks["late"]
    return 100 * late / max(1, late + after.by_workers - before.by_workers)


def unused(before: ShardCounts, after: ShardCounts) -> str:
    """Why a run does not measure its workers. Lateness is a result, and no such reason."""
    if after.by_workers == before.by_workers:
        return "the workers evaluated no shard"
    excused = before.fallbacks | Counter(late=after.fallbacks["late"])
    return fallback(ShardCounts(fallbacks=excused), after)


def verdict(audit: Result, *objections: str) -> Row:
    """The columns that every audited run ends with. `void` says why a run does not count."""
    if not audit.ok:
        return {"void": VIOLATION, "audit": audit.summary()}
    return {"void": next(filter(None, objections), ""), "audit": audit.verdict}


@contextmanager
def void_on_failure(*rows: Row) -> Iterator[None]:
    """A run that fails does not count, and the benchmark goes on."""
    try:
        yield
    except (LabError, AuditError, ConnectionError) as error:
        for row in rows:
            row["void"] = row.get("void") or f"it failed: {error}"
