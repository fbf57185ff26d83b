"""`berth` with short waits, little room in the Lease, and bugs that a pod's label sets off."""

from cluster.cli import main
from cluster.coordination import plan_log
from cluster.leader.binding import doubt, fencer, groups, preemptions
from cluster.leader.reporting.reporter import Reporter
from workers.engine import Engine

placed, plan = Reporter._placed, Engine.plan
miscounted = []


def placed_with_a_bug(reporter, move):
    if move.entry.head.labels.get("bug") == "placed":
        raise RuntimeError("a bug in placed")
    return placed(reporter, move)


def plan_with_a_bug(engine, pods, keep_going):
    if any(pod.labels.get("bug") == "plan" for pod in pods):
        raise RuntimeError("a bug in plan")
    if any(pod.labels.get("bug") == "sums" for pod in pods) and not miscounted:
        cluster = engine.state.cluster
        miscounted.extend(cluster.pods.by_uid.values())
        for placement in miscounted:
            cluster.table.infos[placement.row].add(placement.pod, -1)
            cluster.table.changes.touch(placement.row)
    return plan(engine, pods, keep_going)


if __name__ == "__main__":
    plan_log.VICTIMS_AT_ONCE = 2
    groups.GROUPS_SHARE, preemptions.PLANS_SHARE = 350, 400  # one record a namespace
    doubt.WAIT_FOR_LATE_WRITES = fencer.WAIT_AT_FIRST_START = 1.0
    Reporter._placed, Engine.plan = placed_with_a_bug, plan_with_a_bug
    main()
