"""Where gangs, quotas, priorities, racks and budgets meet. Each case has one right outcome."""

from dataclasses import replace

from cluster.lab.chaos.contest import Case, Contest, Job
from cluster.lab.chaos.rig import Rig


def slow_gang(rig: Rig) -> None:
    """On 200 full nodes, a gang of 200 whose anti-affinity terms all differ plans evictions."""
    running = Job("filler", 400, may_lose=200)
    gang = Job("slow", 200, priority="urgent", gang=True, apart=4)
    Contest(rig, Case({"r": [2] * 200}, [running], gang, victims=200)).play()


def urgent_borrowers(rig: Rig) -> None:
    """A guaranteed pod reclaims a node from borrowers of a higher priority."""
    borrowers = Job("borrowers", 8, team="b", priority="urgent", may_lose=4)
    owner = Job("owner", 1, gpus=4)
    mins = {"a": 4, "b": 0, "idle": 12}  # the pool has room for the victims' replacements
    Contest(rig, Case({"r": [4, 4]}, [borrowers], owner, victims=4, min=mins)).play()


def urgent_at_limit(rig: Rig) -> None:
    """An urgent pod evicts its own team's pods to get under the quota's max, beside idle nodes."""
    running, urgent = Job("routine", 4, may_lose=2), Job("urgent", 1, gpus=2, priority="urgent")
    Contest(rig, Case({"r": [4, 4]}, [running], urgent, 2, min={"a": 4}, max={"a": 4})).play()


def teams_in_turn(rig: Rig) -> None:
    """Two teams each have a guaranteed pod and an urgent borrower, and one node fits any one."""
    small, big = Job("small", 1, gpus=5), Job("big", 1, gpus=8, priority="urgent")
    theirs = [replace(job, name=f"their-{job.name}", team="b") for job in (small, big)]
    mins = {"a": 5, "b": 5, "idle": 20}
    Contest(rig, Case({"r": [8]}, [small], big, victims=0, min=mins, others=theirs)).play()


def group_priority(rig: Rig) -> None:
    """A gang whose priority is on its PodGroup evicts, with two members on each node."""
    gang = Job("gang", 4, priority="spare", gang=True, group_priority="urgent")
    Contest(rig, Case({"r": [2, 2]}, [Job("routine", 4, may_lose=4)], gang, victims=4)).play()


def gang_as_victim(rig: Rig) -> None:
    """An urgent pod needs one node of a gang's three, so the whole gang goes."""
    gang, urgent = Job("gang", 6, gang=True, may_lose=6), Job("urgent", 1, 2, priority="urgent")
    Contest(rig, Case({"r": [2, 2, 2]}, [gang], urgent, victims=6)).play()


def gang_spared(rig: Rig) -> None:
    """An urgent pod evicts a lone pod, where the alternative is a whole gang."""
    running = [Job("lone", 1, may_lose=1), Job("gang", 4, gang=True)]
    Contest(rig, Case({"r": [1] * 5}, running, Job("urgent", 1, priority="urgent"), 1)).play()


def cheapest_rack(rig: Rig) -> None:
    """A gang that requires one rack takes the rack whose victims matter least."""
    running = [
        Job("routine", 4, rack="r1"),
        Job("spare", 4, priority="spare", rack="r2", may_lose=4),
    ]
    gang = Job("gang", 2, gpus=2, priority="urgent", gang=True, in_one_rack=True)
    Contest(rig, Case({"r1": [2, 2], "r2": [2, 2]}, running, gang, victims=4)).play()


def budget_of_one(rig: Rig) -> None:
    """A gang needs three victims, and a disruption budget allows only one of the cheapest."""
    guarded = Job("guarded", 3, priority="spare", budget=1, may_lose=1)
    # If these could preempt, their replacements would rightly take the other guarded pods' room.
    running = [guarded, Job("routine", 2, priority="patient", may_lose=2)]
    gang = Job("gang", 3, priority="urgent", gang=True)
    Contest(rig, Case({"r": [1] * 5}, running, gang, victims=3)).play()
