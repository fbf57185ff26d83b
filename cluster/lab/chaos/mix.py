"""Faults one after another, on a tight cluster whose pods come and go."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext

from cluster.lab.audit import Check
from cluster.lab.chaos import faults
from cluster.lab.chaos.churn import tight_cluster
from cluster.lab.chaos.departments import Departments, with_impatient_profile
from cluster.lab.chaos.faults import queues
from cluster.lab.chaos.rig import Injection, Report, Rig, Row, Settings
from cluster.lab.chaos.teams import Teams
from cluster.lab.sandbox import Sandbox

NODES = 30
_FULL = 6  # pods on a node; about eight fit


def fault_order(kinds: Sequence[str], count: int, seed: int) -> list[str]:
    """Shuffled rounds of all the kinds, so that each comes up equally often."""
    shuffler = random.Random(seed)
    order: list[str] = []
    while len(order) < count:
        order += shuffler.sample(kinds, len(kinds))
    return order[:count]


def mix(settings: Settings, kinds: Sequence[str] = tuple(faults.FAULTS)) -> Report:
    """Every fault, in a seeded random order, on a tight cluster whose pods come and go."""
    order = fault_order(kinds, settings.faults or len(kinds), settings.seed)
    nodes = settings.nodes or NODES
    switches = "switch-redis" in order
    sandbox = Sandbox(kubelets=True, sentinel=switches or "fail-over-redis" in order)
    has_queues = any(faults.FAULTS[kind] in queues.FAULTS for kind in order)
    with (
        with_impatient_profile(settings) if has_queues else nullcontext(settings) as configured,
        Rig(configured, tight_cluster(nodes), sandbox, use_service=switches) as rig,
    ):
        teams, departments = Teams(rig.api, rig.pods), Departments(rig)
        in_queues = departments.running() if has_queues else nullcontext()
        with rig.recording_failure(), rig.churn(nodes), teams.running(), in_queues:
            rig.wait(lambda: len(rig.pods.bound) >= _FULL * nodes, "the cluster to fill")
            for done, kind in enumerate(order, start=1):
                faults.run(rig, kind)
                settings.on_progress(done, len(order))
        report = rig.report()
    by_kind = {kind: [each for each in rig.injections if each.kind == kind] for kind in kinds}
    report.tables["Faults by kind"] = [_row(kind, each) for kind, each in by_kind.items() if each]
    report.tables["Run"] = [
        {
            "seed": settings.seed,
            "faults": len(rig.injections),
            "binds": len(report.audit.binds),
            "binds with volumes": report.audit.judged[Check.VOLUME_LIMITS],
            "binds with devices": report.audit.judged[Check.CLAIMS],
            "binds under a quota": report.audit.judged[Check.QUOTA],
            "gangs bound whole": teams.whole,
            "pods preempted": len(rig.pods.preempted),
            "pods rejected by a kubelet": len(rig.pods.rejected),
        }
    ]
    if has_queues:
        report.tables["Queues"] = [
            {
                "jobs done": departments.jobs_done,
                "binds under a Queue": report.audit.judged[Check.QUEUE_LIMIT],
                "evictions from a Queue": report.audit.judged[Check.RECLAIM],
                "moves planned": report.audit.judged[Check.MOVES],
            }
        ]
    return report


def _row(kind: str, injections: list[Injection]) -> Row:
    evidence = Counter[str]()
    for each in injections:
        evidence.update(each.evidence)
    seen = [f"{count} {what}" for what, count in evidence.items()]
    if waits := [wait for each in injections for wait in each.ordinary_waits]:
        seen.append(f"ordinary pods bound within {max(waits)}")
    return {
        "fault": kind,
        "times": len(injections),
        "with binds in flight": sum(each.binds_in_flight > 0 for each in injections),
        "mean seconds": round(statistics.mean(each.seconds for each in injections), 1),
        "seen": ", ".join(seen),
    }
