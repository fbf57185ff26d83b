"""Faults one after another, on a tight cluster whose pods come and go."""

import random
from collections import Counter
from collections.abc import Sequence

from cluster.lab.chaos import faults
from cluster.lab.chaos.churn import Churn, tight_cluster
from cluster.lab.chaos.rig import Report, Rig, Row, Settings, Strike
from cluster.lab.sandbox import Sandbox

NODES = 30


def deal(kinds: Sequence[str], count: int, seed: int) -> list[str]:
    """Shuffled rounds of all the kinds, so that each comes up equally often."""
    shuffler = random.Random(seed)
    order: list[str] = []
    while len(order) < count:
        order += shuffler.sample(kinds, len(kinds))
    return order[:count]


def mix(settings: Settings, kinds: Sequence[str] = tuple(faults.FAULTS)) -> Report:
    """Every fault, in a seeded random order, on a tight cluster whose pods come and go."""
    order = deal(kinds, settings.faults or len(kinds), settings.seed)
    nodes = settings.nodes or NODES
    sandbox = Sandbox(kubelets=True, sentinel="fail-over-redis" in order)
    with Rig(settings, tight_cluster(nodes), sandbox) as rig:
        with (
            rig.recording_failure(),
            Churn(rig.api, rig.tally, nodes, settings.rate, settings.seed),
        ):
            rig.wait(lambda: rig.tally.unschedulable, "the cluster to fill")
            for done, kind in enumerate(order, 1):
                faults.run(rig, kind)
                settings.on_progress(done, len(order))
        by_kind = {kind: [s for s in rig.strikes if s.kind == kind] for kind in kinds}
        rig.tables["Faults by kind"] = [_row(kind, s) for kind, s in by_kind.items() if s]
        rig.tables["Run"] = [
            {
                "seed": settings.seed,
                "faults": len(rig.strikes),
                "binds": len(rig.tally.binds),
                "pods preempted": len(rig.tally.preempted),
                "pods rejected by a kubelet": len(rig.tally.rejected),
            }
        ]
        return rig.report()


def _row(kind: str, strikes: list[Strike]) -> Row:
    evidence = sum((Counter(strike.evidence) for strike in strikes), Counter[str]())
    return {
        "fault": kind,
        "times": len(strikes),
        "with binds in flight": sum(strike.binds_in_flight > 0 for strike in strikes),
        "seen": ", ".join(f"{count} {what}" for what, count in evidence.items()),
    }
