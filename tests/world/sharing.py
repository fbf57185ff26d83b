"""What Queues allow: their limits, whom their shares protect, and who may reclaim from whom.

`surely` is as in `rules`.
"""

from collections import Counter
from math import inf

from tests.world.tree import ROOT
from tests.world.view import total


def _below(view, queue, pods):
    return [pod for pod in pods if queue in view.tree.paths.get(view.queue(pod), ())]


def _staying(view, gone=()):
    return [pod for pod in view.bound if not pod.leaving and pod not in gone]


# Shares


def supply(view):
    alive = list(filter(view.is_alive, view.nodes))
    inside = set(_below(view, ROOT, view.bound))
    outside = total(pod for pod in view.bound if pod.node in alive and pod not in inside)
    return sum((Counter(view.room[node]) for node in alive), Counter()) - outside


def recount(view, lost):
    """The shares. `lost` has victims that have just gone or are about to, with their queues."""
    demands, staying = {}, _staying(view, lost)
    victims = {pod: view.queue(pod) for pod in view.leaving} | lost
    for queue in view.tree.paths.keys() & {*map(view.queue, view.pods.values()), *lost.values()}:
        used = total(pod for pod in staying if view.queue(pod) == queue)
        coming = total(_waiting_within_limit(view, queue, staying))
        demands[queue] = used + (coming | total(p for p in victims if victims[p] == queue))
    return view.tree.shares(supply(view), demands)


def _waiting_within_limit(view, queue, staying):
    """A unit need not count the queue's pods of a lower priority."""
    own = [pod for pod in staying if view.queue(pod) == queue]
    for unit in dict.fromkeys(view.units.values()):
        if view.queue(unit.pods[0]) == queue and not view.is_refused(unit.pods[0]):
            used = total(pod for pod in own if view.priority(pod) >= unit.priority)
            for resource in view.tree.bounded:
                least = sum(sorted(pod.asks.get(resource, 0) for pod in unit.pods)[: unit.need])
                if least and used[resource] + least > view.tree.limit(queue, resource):
                    break
            else:
                yield from unit.pods


# Limits


def _taken(view, queue, resource, pods):
    """What its pods use, and what is kept idle for its descendants."""
    tree = view.tree
    return total(pod for pod in pods if view.queue(pod) == queue)[resource] + sum(
        max(_taken(view, child, resource, pods), tree.guarantee(child, resource))
        for child in tree.children[queue]
    )


def over_limit(view, pods, gone=(), held=()):
    """Why a unit's pods may not start, if those in `gone` had left and those in `held` started."""
    pods, tree = list(pods), view.tree
    if view.is_refused(pods[0]):
        return f"the queue of {pods[0]} takes no such pod"
    before = [pod for pod in view.bound if pod not in gone] + list(held)
    path = tree.paths.get(view.queue(pods[0]), ())
    for resource in tree.bounded & total(pods).keys():
        for queue in path:
            if total(_below(view, queue, before + pods))[resource] > tree.capability(
                queue, resource
            ):
                return f"{queue} would pass its capability of {resource}"
        for queue in path:
            taken = _taken(view, queue, resource, before + pods)
            if taken == _taken(view, queue, resource, before):
                break  # it comes out of a guarantee
            if taken > tree.capability(queue, resource):
                return f"{queue} would pass its capability of {resource}"
            if queue == ROOT:
                inside = _below(view, ROOT, before + pods)
                idle = taken - total(inside)[resource]
                on_nodes = total(p for p in inside if not p.node or view.is_alive(p.node))
                if idle and on_nodes[resource] + idle > view.supply[resource]:
                    return f"a guarantee of {resource} would be lent"
    return None


def firmly_held(view, pods, held):
    """Without the room that other queues hold under a guarantee."""
    tree, own = view.tree, view.queue(next(iter(pods)))

    def has_a_guarantee(pod):
        path = tree.paths.get(view.queue(pod), ())[:-1]
        return any(tree.guarantee(queue, resource) for queue in path for resource in pod.asks)

    return [pod for pod in held if view.queue(pod) == own or not has_a_guarantee(pod)]


def is_guaranteed(view, pods, gone=(), held=()):
    tree, pods = view.tree, list(pods)
    after = [pod for pod in view.bound if pod not in gone] + list(held) + pods
    return any(
        all(_taken(view, queue, r, after) <= tree.guarantee(queue, r) for r in named)
        for queue in tree.paths.get(view.queue(pods[0]), ())[:-1]
        if (named := [r for r in total(pods) if tree.guarantee(queue, r)])
    )


def is_entitled(view, pods, held=()):
    queue, asks = view.queue(next(iter(pods))), total(pods)
    share = view.shares.get(queue, {})
    used = total(_below(view, queue, [*_staying(view), *held]))
    governed = asks.keys() & share.keys()
    return bool(governed) and all(used[r] + asks[r] <= share[r] for r in governed)


# Protection


def protected(view, queue, newcomers=(), gone=()):
    """`newcomers` would be bound now."""
    return {pod for unit in _walk(view, queue, newcomers, gone) for pod in unit}


def _walk(view, queue, newcomers=(), gone=()):
    """Yields the protected units."""

    def place(pod):
        since = view.seniority.get(pod.uid, pod.since)
        return pod.preemptable, -view.priority(pod), since, pod.created, pod.key

    running = [pod for pod in [*_staying(view, gone), *newcomers] if view.queue(pod) == queue]
    units = [(place(pod), 0, [pod], []) for pod in running if not pod.group]
    for group in {pod.group for pod in running if pod.group}:
        members = [pod for pod in running if pod.group == group]
        members.sort(key=lambda pod: (-pod.priority, place(pod)))
        gang, first = view.gangs[group], min(map(place, members))
        core = members[: max(0, gang.minimum - len(gang.succeeded))]
        units.append((first, 0, core, []))
        units += [(max(first, place(pod)), 1, [pod], core) for pod in members[len(core) :]]
    if view.tree.is_stopped(queue):
        yield from ([pod] for pod in running)
        return
    left, found = _own_share(view, queue), set()
    for *_, pods, needs in sorted(units, key=lambda unit: unit[:2]):
        asks = total(pods)
        if (
            pods
            and found.issuperset(needs)
            and all(asks[r] <= amount for r, amount in left.items())
        ):
            left = {r: amount - asks[r] for r, amount in left.items()}
            found.update(pods)
            yield pods


def _own_share(view, queue):
    given = sum((Counter(view.shares[child]) for child in view.tree.children[queue]), Counter())
    return {resource: share - given[resource] for resource, share in view.shares[queue].items()}


def _is_over(view, queue, resource, held):
    used = total(_below(view, queue, [*_staying(view), *held]))
    return used[resource] > view.shares[queue][resource]


def why_not_reclaimed(view, pods, victims, surely):
    """The unit's `pods` are in one queue, and the victims in another."""
    tree, ours, theirs = view.tree, view.queue(next(iter(pods))), view.queue(victims[0])
    others = [pod for pod in view.holds if pod not in pods]
    if not is_entitled(view, pods, others if surely else ()):
        return f"{ours} would pass its share, so it takes nothing from {theirs}"
    safe = protected(view, theirs).intersection(victims)
    if safe and not _stand_in(view, list(pods), victims, surely):
        return f"the share of {theirs} protects {sorted(safe, key=str)}"
    if young := [pod for pod in victims if _age(view, pod, surely) < view.min_run]:
        return f"{young} have not run long enough"
    branch = [queue for queue in tree.paths[theirs] if queue not in tree.paths[ours]]
    if not all(tree.spec(queue, "reclaimable", True) for queue in (theirs, *branch)):
        return f"{theirs} is not reclaimable"
    asked = total(pods).keys() & view.shares[ours].keys()
    if surely and not all(_is_over(view, theirs, r, ()) for r in view.shares[theirs]):
        return f"{theirs} may borrow nothing that is short"
    if branch and not any(_is_over(view, branch[-1], r, () if surely else others) for r in asked):
        return f"{branch[-1]} is within its share"
    return None


def _stand_in(view, pods, victims, surely):
    """Whether the queue's share would protect as much afterwards, in pods that have run long."""
    if view.tree.is_stopped(queue := view.queue(victims[0])):
        return False

    def shape(pod):
        amounts = tuple(pod.asks.get(r, 0) for r in view.shares[queue])
        return pod.preemptable, view.priority(pod), amounts

    def held(some):
        amounts = Counter()
        for pod in some:
            for r in view.shares[queue]:
                amounts[pod.preemptable, view.priority(pod), r] += pod.asks.get(r, 0)
        return amounts

    safe = protected(view, queue)
    borrowers = [pod for pod in _staying(view) if view.queue(pod) == queue and pod not in safe]
    spare = {pod for pod in borrowers if _age(view, pod, surely) >= view.min_run}
    if not all(pod.group or any(shape(pod)[-1]) for pod in victims):
        return False
    if not _has_waited(view, pods, surely):
        return False
    # The search for an exchange is greedy, so only the plain case is asked of it.
    mixed = len({*map(shape, (*borrowers, *victims))}) > 1
    in_gangs = any(pod.group for pod in (*victims, *borrowers))
    if surely and (mixed or in_gangs or pods[1:] or view.share_a_limit(victims[0], pods[0])):
        return False
    return held(protected(view, queue, gone=victims) & (safe | spare)) >= held(safe)


def _has_waited(view, pods, surely):
    """Ten minutes for what a queue or its department deserves, and else an hour."""
    queue, tree = view.queue(pods[0]), view.tree
    if surely:  # a younger pod may speak for those that wait with it
        pods = [pod for pod in view.pods.values() if view.queue(pod) == queue]
        return view.api.now - max(pod.created for pod in pods) >= 6 * view.min_run
    deserved = any(
        all(used[r] <= tree.deserved(each, r) for r in total(pods).keys() & view.shares[queue])
        for each in tree.paths[queue][:-1]
        for used in [total(_below(view, each, [*_staying(view), *pods]))]
    )
    return view.api.now - max(pod.created for pod in pods) >= view.min_run * (1 if deserved else 6)


def _age(view, pod, surely):
    """A member of a gang's minimum is as old as the gang."""
    unit = view.gangs[pod.group].bound if pod.group and not surely else [pod]
    return view.api.now - min((each.since for each in unit), default=inf)


def why_not_preempted(view, pods, victims, surely):
    """The victims have a lower priority, and the unit's `pods` are in their queue or in none."""
    queue, pods = view.queue(victims[0]), list(pods)
    share = view.shares.get(queue, {})
    safe = [pod for pod in protected(view, queue) if pod in victims and pod.asks.keys() & share]
    if not safe:
        return None
    if view.queue(pods[0]) == queue and total(pods).keys() & share:
        held = [p for p in view.holds if view.queue(p) == queue and p not in pods]
        doubt = held or not all(pod.preemptable for pod in [*pods, *safe])
        if not (surely and doubt) and protected(view, queue, pods, victims).issuperset(pods):
            return None
    return f"the share of {queue} protects {sorted(safe, key=str)}"
