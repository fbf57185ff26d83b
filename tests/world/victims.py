"""What could be wrong with a plan to evict."""

from itertools import combinations

from tests.reference.objects import annotations, dig
from tests.world import rules
from tests.world.objects import PREFERRED_TOPOLOGY


def fault(view, unit, placement, named, small):
    """The kind of fault and its description, or None. `named` may include pods that are leaving."""
    victims = [pod for pod in named if not pod.leaving]
    if problem := rules.obstacle(view, unit, placement, view.leaving | set(victims), surely=False):
        return "useless plan", problem
    if problem := rules.protection(view, unit, placement, victims, surely=False):
        return "protected victim", problem
    for spared in _could_be_spared(view, victims):
        rest = [pod for pod in victims if pod not in spared]
        gone = set(named) - set(spared)
        if not rules.obstacle(view, unit, placement, gone, surely=True) and not (
            rest and rules.protection(view, unit, placement, rest, surely=True)
        ):
            return "needless victim", f"{spared} could stay"
    if small and (better := _less_harmful(view, unit, placement, victims)):
        return "more harm than needed", f"evicting {better[1]} for {better[0]} would do"
    return None


def _could_be_spared(view, victims):
    """Any one victim, or enough of a broken gang to keep it going."""
    broken = rules.broken_gangs(view, victims)
    yield from ([pod] for pod in victims if not any(pod in gang.bound for gang in broken))
    for gang in broken:
        yield gang.bound
        for size in range(1, min(len(gang.bound), 6)):
            kept = map(list, combinations(gang.bound, size))
            yield from (pods for pods in kept if not gang.need(pods))


def _less_harmful(view, unit, placement, victims):
    """A plan that touches no budget, and either saves one or has victims of lower priority.

    Berth's search is greedy, as kube-scheduler's is, so nothing finer is asked of it.
    """
    if any(PREFERRED_TOPOLOGY in annotations(pod.obj) for pod in unit.pods):
        return None
    allowed = {
        budget["metadata"]["name"]: dig(budget, "status.disruptionsAllowed", 0)
        for budget in view.api.all("PodDisruptionBudget")
    }
    jobs = [pod.labels["job"] for pod in victims]
    breaks_a_budget = any(jobs.count(job) > most for job, most in allowed.items())

    def is_reclaimed(pod):
        """Priority counts for nothing between two queues."""
        return len({view.queue(pod), view.queue(unit.pods[0])} - {None}) > 1

    highest = max((view.priority(pod) for pod in victims if not is_reclaimed(pod)), default=-1)

    def lesser(pod):
        lower = not is_reclaimed(pod) and view.priority(pod) < highest
        return pod.labels["job"] not in allowed and (breaks_a_budget or lower)

    roles = sorted(pod.labels["role"] for pod in placement)
    plans = rules.plans(view, unit, lesser)
    return next((p for p in plans if sorted(pod.labels["role"] for pod in p[0]) == roles), None)
