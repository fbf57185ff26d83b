"""Queues, backfill and moves. Each case has one right outcome."""

from cluster.lab.chaos.contest import Case, Contest, Job
from cluster.lab.chaos.rig import Rig


def queue_reclaim(rig: Rig) -> None:
    """A gang takes its Queue's share back from another Queue's pods of a higher priority."""
    borrowers = Job("borrowers", 8, team="b", priority="urgent", may_lose=4)
    gang = Job("gang", 4, gang=True)
    Contest(rig, Case({"r": [4, 4]}, [borrowers], gang, 4, deserved={"a": 4, "b": 4})).play()


def move_pods(rig: Rig) -> None:
    """Two pods are moved to the only nodes with room for them, so that a larger one can start."""
    fixed = [Job(f"fixed{n}", 1, gpus, starts_on=f"r-{n}") for n, gpus in enumerate((4, 6, 7))]
    movable = [Job(f"web{n}", 1, n, starts_on="r-0", movable=True, may_lose=1) for n in (1, 2)]
    Contest(rig, Case({"r": [8, 8, 8]}, [*fixed, *movable], Job("large", 1, 4), victims=2)).play()


def backfill(rig: Rig) -> None:
    """Of two pods, only the one that will end in time may use the room kept for a large one."""
    # Turns at keeping room go by fair share, so the large pod's queue must use nothing.
    # The others are in its queue, since it would borrow, and so gives way to another's share.
    running, large = Job("running", 1, 4, team="b", seconds=240), Job("large", 1, 8)
    others = [Job("long", 1, seconds=480), Job("short", 1, seconds=60)]
    case = Case({"r": [8]}, [running], large, 0, deserved={"a": 4, "b": 4}, others=others)
    _Backfill(rig, case).play()


class _Backfill(Contest):
    def play(self) -> None:
        rig, case, namespaces = self._rig, self._case, self._namespaces
        made = self._set_up()
        [running] = self._submit(case.running[0])
        rig.wait(lambda: running in rig.pods.bound, "the first job to start")
        with rig.inject():
            [large] = self._submit(case.arriving)

        def is_promised() -> bool:
            return "It starts by" in str(rig.api.get("Pod", large, namespaces["a"])["status"])

        rig.wait(is_promised, "room to be kept for the large pod", interval=0.2)
        [long], [short] = map(self._submit, case.others)
        rig.wait(lambda: short in rig.pods.bound, "the short pod to be backfilled")
        rig.api.delete("Pod", running, namespaces["b"])
        rig.api.delete("Pod", short, namespaces["a"])
        rig.wait(lambda: rig.pods.bound & {large, long}, "the large pod to start")
        if long in rig.pods.bound:
            rig.failures.append(f"{rig.fault}: a pod that runs too long took the kept room")
        rig.last.evidence["backfilled"] = 1
        self._clean_up(made)


FAULTS = (queue_reclaim, move_pods, backfill)
