"""Quotas, and who may be evicted for whom. `sharing` has what Queues add to that.

Most questions have two answers. `surely` asks what Berth must do, and counts every doubt against
the unit. Without it they ask what Berth may do. Between the two, Berth is free.
"""

from itertools import combinations
from math import inf

from tests.reference import resources
from tests.world import sharing
from tests.world.fit import Room, choices
from tests.world.objects import CRITICAL
from tests.world.view import total

GUARANTEED, BORROWER, UNGOVERNED = "guaranteed", "borrower", "ungoverned"
ENTITLED = "entitled"  # within its queue's share, though no guarantee covers it


class Quotas:
    """The quotas' sums, if the pods in `gone` had left and those in `held` had started."""

    def __init__(self, view, gone=(), held=()):
        self.terms = view.quotas
        pods = [pod for pod in view.bound if pod not in gone] + list(held)
        self.used = {team: total(p for p in pods if p.namespace == team) for team in self.terms}

    def standing(self, team, asks):
        if team not in self.terms:
            return UNGOVERNED
        if asks.keys() & self.terms[team]["min"].keys():
            return BORROWER if self.over_min(team, asks) else GUARANTEED
        lent = any(asks.keys() & terms["min"].keys() for terms in self.terms.values())
        return BORROWER if lent else UNGOVERNED

    def over_min(self, team, asks):
        least, used = self.terms[team]["min"], self.used[team]
        return {r for r in asks.keys() & least.keys() if used[r] + asks[r] > least[r]}

    def problem(self, team, asks, surely=False):
        if team not in self.terms:
            return None
        for resource, most in self.terms[team]["max"].items():
            if resource in asks and self.used[team][resource] + asks[resource] > most:
                return f"{team} would pass its max of {resource}"
        capped = self.over_min(team, asks)
        if capped and surely:
            capped = asks.keys() & self.terms[team]["min"].keys()
        for resource in capped:
            pool = [each for each, terms in self.terms.items() if resource in terms["min"]]
            spare = sum(self.terms[t]["min"][resource] - self.used[t][resource] for t in pool)
            if asks[resource] > spare:
                return f"{team} has no {resource} to borrow"
        return None

    def uncovered(self, team, asks, short):
        """Whether a unit is outside its team's min: if anything is `short`, in one of those."""
        if self.standing(team, asks) == GUARANTEED:
            return False
        if short is None:
            return True
        if asks.keys() & self.terms[team]["min"].keys():
            return bool(self.over_min(team, asks) & short)
        lent = {resource for terms in self.terms.values() for resource in terms["min"]}
        return bool(asks.keys() & lent & short)


def standing(view, unit, pods, surely, gone=()):
    """Asked `surely`, a unit is guaranteed less often."""
    gone, held = (gone, view.others_holds(unit)) if surely else (view.leaving | set(gone), ())
    if not view.queue(unit.pods[0]):
        return Quotas(view, gone, held).standing(unit.namespace, total(pods))
    if sharing.is_guaranteed(view, pods, gone, held):
        return GUARANTEED
    return ENTITLED if sharing.is_entitled(view, pods, held) else UNGOVERNED


def over_limit(view, pods, gone=(), held=(), surely=False):
    team = next(iter(pods)).namespace
    if team in view.quotas:
        problem = Quotas(view, gone, held).problem(team, total(pods), surely)
        return problem or (surely and _waits_for_nominees(view, list(pods), gone, held))
    # Held room may be what uses a guarantee, which is then still not to be lent.
    firm = sharing.firmly_held(view, pods, held) if surely else ()
    return sharing.over_limit(view, pods, gone, held) or sharing.over_limit(view, pods, gone, firm)


def _waits_for_nominees(view, pods, gone, held):
    """A team does not borrow what its min covers for a unit that has made its room."""
    team, unit = pods[0].namespace, view.units[pods[0]]
    if unit.priority >= CRITICAL or any(pod in view.holds for pod in unit.pods):
        return None
    made = [pod for pod in held if pod.namespace == team and pod not in view.kept]
    covered = Quotas(view, view.leaving | set(gone), made)
    for resource in Quotas(view, held=held).over_min(team, total(pods)) & total(made).keys():
        if covered.used[team][resource] <= view.quotas[team]["min"][resource]:
            return f"{team} borrows no {resource} until {made} have started"
    return None


def binding_holds(view, unit):
    """The holds that may stand in the unit's way."""
    return {
        pod: node
        for pod, node in view.others_holds(unit).items()
        if view.priority(pod) >= unit.priority or view.account(pod) or pod in view.replacements
    }


def obstacle(view, unit, placement, gone, surely):
    """Why the unit could not start like this once the pods in `gone` had left, or None."""
    gone = [pod for pod in gone if view.is_alive(pod.node)]
    held = view.others_holds(unit) if surely else ()  # a hold may give way
    problem = over_limit(view, placement, gone, held, surely)
    return problem or Room(view, gone, binding_holds(view, unit) if surely else ()).problem(
        placement
    )


def free_placements(view, unit):
    """The ways in which the unit could surely start now."""
    holds = binding_holds(view, unit).items()
    backfilled = [pod for pod in view.kept if view.ends_in_time(unit.pods, pod)]
    room = Room(view, held={pod: node for pod, node in holds if pod not in backfilled})
    for pods in choices(unit):
        if not over_limit(view, pods, held=view.others_holds(unit), surely=True):
            yield from room.placements(pods) if _has_min_resources(view, unit, pods) else ()


def _has_min_resources(view, unit, pods):
    """What a group says that it will need beyond these pods must surely be free, in no quota."""
    written = unit.gang.group["spec"]["minResources"] if unit.is_minimum else {}
    least, asks = resources.whole_units(resources.amounts(written)), total(pods)
    used = total([*view.bound, *view.others_holds(unit)])
    return all(
        not view.account(pods[0]) and used[r] + amount <= sum(n[r] for n in view.room.values())
        for r, amount in least.items()
        if amount > asks[r]
    )


# Victims


def broken_gangs(view, victims):
    gangs = dict.fromkeys(view.gangs[pod.group] for pod in victims if pod.group)
    return [gang for gang in gangs if gang.need([p for p in gang.bound if p not in victims])]


def protection(view, unit, placement, victims, surely):
    """Why these victims, none of which is leaving, may not go for the unit, or None."""
    if not unit.preempts:
        return "the unit's preemptionPolicy is Never"
    for gang in broken_gangs(view, victims):
        if left := [pod for pod in gang.bound if pod not in victims]:
            return f"{left} are left of a broken gang"
    if unit.gang and set(unit.gang.bound) & set(victims):
        return "they are of its own gang"
    if not surely:
        victims = [pod for pod in victims if not _is_forfeit(view, pod)]
    for queue in sorted(filter(None, set(map(view.queue, victims)))):
        pods = [pod for pod in victims if view.queue(pod) == queue]
        if problem := _protection_by_queue(view, unit, placement, pods, surely):
            return problem
    others = [pod for pod in victims if not view.queue(pod)]
    return _protection_outside_the_tree(view, unit, placement, others, surely)


def _protection_outside_the_tree(view, unit, placement, victims, surely):
    own = [pod for pod in victims if pod.namespace == unit.namespace]
    at_home = standing(view, unit, placement, surely, own) == GUARANTEED or (
        not surely and _nobody_would_reclaim(view, unit, placement, own)
    )
    reclaims = standing(view, unit, placement, surely, () if surely else own) == GUARANTEED
    for team in sorted({pod.namespace for pod in victims}):
        pods = [pod for pod in victims if pod.namespace == team]
        if team != unit.namespace and {team, unit.namespace} <= view.quotas.keys():
            if not reclaims:
                return f"only a guaranteed unit takes {pods} from another quota"
            shortages = _shortages(view, unit, placement, victims, surely)
            if not _borrowed(view, pods, shortages, surely):
                return f"{team} does not borrow what is short with all of {pods}"
        elif higher := [pod for pod in pods if view.priority(pod) >= unit.priority]:
            return f"{higher} have no lower priority"
        elif team in view.quotas:
            exempt = at_home if team == unit.namespace else unit.priority >= CRITICAL
            if not exempt and not _borrowed(view, pods, None, surely):
                return f"the min of {team} covers some of {pods}"
    return None


def _is_forfeit(view, pod):
    """Its unit has split itself between queues, or was backfilled and has outlived its word."""
    unit = view.gangs[pod.group].bound if pod.group else [pod]
    if len(set(map(view.account, unit))) > 1:
        return True
    return any(view.let_in.get(p.uid, inf) <= view.api.now for p in unit)


def _protection_by_queue(view, unit, placement, victims, surely):
    ours = view.queue(unit.pods[0])
    if ours and ours != view.queue(victims[0]) and unit.priority < CRITICAL:
        return sharing.why_not_reclaimed(view, placement, victims, surely)
    if higher := [pod for pod in victims if view.priority(pod) >= unit.priority]:
        return f"{higher} have no lower priority"
    return unit.priority < CRITICAL and sharing.why_not_preempted(view, placement, victims, surely)


def _nobody_would_reclaim(view, unit, placement, gone):
    """At its quota's limit a unit may take a guaranteed one's place to borrow, if that can last."""
    team, asks = unit.namespace, total(placement)
    if not Quotas(view, held=view.others_holds(unit)).problem(team, asks, surely=True):
        return False
    borrowed = Quotas(view, view.leaving | set(gone)).over_min(team, asks)
    rivals = [pod for pod in [*view.pending, *view.leaving] if pod.namespace in view.quotas]
    return not any(borrowed & pod.asks.keys() for pod in rivals if pod.namespace != team)


def _shortages(view, unit, placement, victims, surely):
    """By node. A resource is short for each member in turn, as the ones before it leave things."""
    if not surely:
        room = Room(view, held=view.others_holds(unit))
        return {node: room.short(placement, node) for node in placement.values()}
    # A bind wakes nobody, though it may be what makes a resource short.
    ignored, found = view.leaving | unit.bound_since_its_attempt, {}
    for node in set(placement.values()):
        members = [pod for pod in placement if placement[pod] == node]
        earlier = _subsets([pod for pod in victims if pod.node == node]) if members[1:] else [()]
        rooms = [Room(view, ignored.union(gone)) for gone in earlier]
        shorts = [
            r.short(dict.fromkeys(some, node), node) for r in rooms for some in _subsets(members)
        ]
        found[node] = set.intersection(*filter(None, shorts)) if any(shorts) else set()
    return found


def _subsets(pods):
    return [some for size in range(len(pods) + 1) for some in combinations(pods, size)]


def _borrowed(view, victims, shortages, surely):
    """Whether the victims, all of one team, are outside its min."""
    team, broken = victims[0].namespace, broken_gangs(view, victims)
    held = () if surely else view.holds

    def uncovered(pods, gone):
        whole = next((gang.bound for gang in broken if pods[0] in gang.bound), pods)
        short = shortages and {r for pod in whole for r in shortages.get(pod.node, ())}
        return Quotas(view, gone, held).uncovered(team, total(pods), short)

    def cores(gang):
        size = max(1, min(len(gang.bound), gang.need([])))
        return map(list, combinations(gang.bound, size))

    singles = [[pod] for pod in victims if not any(pod in gang.bound for gang in broken)]
    if surely:  # no victim's replacement is guaranteed, even once all have gone
        elastic = [gang for gang in broken if len(gang.bound) != gang.minimum]
        units = singles + [core for gang in broken for core in cores(gang)]
        units += [[pod] for gang in elastic for pod in gang.bound]
        return all(uncovered(pods, view.leaving | set(victims)) for pods in units)

    # In some order, each goes while the team is above its min. Giving one back only helps those
    # that went before it, so it is enough to give back whichever could have been the last.
    gone = view.leaving | set(victims)
    waiting = [[pods] for pods in singles] + [list(cores(gang)) for gang in broken]
    while waiting:
        last = next((w for w in waiting if any(uncovered(pods, gone) for pods in w)), None)
        if last is None:
            return False
        waiting.remove(last)
        gone -= {pod for pods in last for pod in pods}
    return True


def plans(view, unit, allowed=lambda pod: True):
    """The placements, each with its victims, by which the unit could surely make room."""
    candidates = [
        pod for pod in view.bound if not pod.leaving and allowed(pod) and _might_go(view, unit, pod)
    ]
    if not (candidates and unit.preempts):
        return
    emptied = Room(view, candidates, binding_holds(view, unit))
    for pods in choices(unit):
        if over_limit(view, pods, candidates, view.others_holds(unit), surely=True):
            continue
        if not _has_min_resources(view, unit, pods):
            continue
        for placement in emptied.placements(pods):
            for victims in _victim_sets(view, unit, placement, candidates):
                if not (
                    obstacle(view, unit, placement, victims, surely=True)
                    or protection(view, unit, placement, victims, surely=True)
                ):
                    yield placement, victims


def _might_go(view, unit, pod):
    if unit.gang and pod in unit.gang.bound:
        return False
    if pod.namespace != unit.namespace and {pod.namespace, unit.namespace} <= view.quotas.keys():
        quotas = Quotas(view, view.leaving | {pod})
        return quotas.uncovered(pod.namespace, pod.asks, None) and any(
            standing(view, unit, pods, surely=True) == GUARANTEED for pods in choices(unit)
        )
    if view.queue(pod):
        return not all(_protection_by_queue(view, unit, p, [pod], True) for p in choices(unit))
    return view.priority(pod) < unit.priority


def _victim_sets(view, unit, placement, candidates, at_most=4):
    """Pods on the members' nodes or under their limit, with the rest of the gangs they break."""
    near = [
        pod
        for pod in candidates
        if pod.node in placement.values()
        or pod.namespace == unit.namespace in view.quotas
        or (view.queue(pod) and view.share_a_limit(pod, unit.pods[0]))
    ]
    for size in range(1, at_most + 1):
        for pods in combinations(near, size):
            rest = [pod for gang in broken_gangs(view, pods) for pod in gang.bound]
            victims = list(dict.fromkeys([*pods, *rest]))
            if all(pod in candidates for pod in victims):
                yield victims
