"""No pod that its queue's share protects is evicted for a pod of another queue.

Shares follow demand from moment to moment, which the audit cannot retrace. But where the cluster
has room for all that the queues deserve, each is sure of that much, or of its demand if less.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from cluster.lab.audit import resources
from cluster.lab.audit.history import Clock, History, Version
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.profiles import Profiles
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.stays import Placements
from cluster.lab.audit.tenancy import ROOT, Queue
from cluster.lab.audit.tree import Path, Tree

_SYSTEM_PRIORITY = 2_000_000_000


class Reclaims:
    def __init__(
        self, history: History, placements: Placements, profiles: Profiles, lag: float
    ) -> None:
        self.judged = 0
        self._history, self._stays = history, placements.stays
        self._profiles, self._lag = profiles, lag

    def check(self) -> Iterator[Violation]:
        history = self._history
        if not history.queues.versions:
            return
        clock = Clock(history)
        nominations = [v for v in history.pods.all_versions() if v.value.nominated]
        nominations = [v for v in nominations if not v.value.node]
        for victim in self._victims():
            at, pod = victim.start, victim.value
            nominees = {
                v.value.uid
                for v in nominations
                if v.start < at < v.end and v.value.nominated == pod.node
            }
            if not nominees:
                continue
            # The plan is as old as the nomination, and may have been an earlier leader's.
            planned = min(v.at for v in nominations if v.value.uid in nominees)
            low = clock.version_at(planned - self._lag)
            rivals = [v.value for v in nominations if v.start < at and v.end > low]
            if found := self._judge(victim, rivals, low):
                yield found

    def _victims(self) -> Iterator[Version[Pod]]:
        for versions in self._history.pods.versions.values():
            for old, new in pairwise(versions):
                profile = self._profiles.get(new.value.evicted_by)
                if profile and Check.RECLAIM not in profile.unchecked and not old.value.evicted_by:
                    yield new

    def _judge(self, victim: Version[Pod], nominees: list[Pod], low: int) -> Violation | None:
        pod, high = victim.value, victim.start
        tree = Tree(self._history, low, high)
        if not (path := tree.path_of(pod)) or self._history.pods.is_blind(low, high):
            return None
        self.judged += 1
        if self._may_be_rolled_back(pod, low) or any(
            _may_evict_protected(each, tree.path_of(each), pod, path) for each in nominees
        ):
            return None
        governed = {name for q in tree.versions for name in (*q.deserved, *q.guarantee)}
        ahead: list[Pod] = []
        behind: list[Pod] = []
        outside = Counter[str]()
        for other in self._holders(low, high):
            its = tree.path_of(other)
            if not its or its[0].name in tree.children:
                outside.update(other.requests)
            if its is None or its[:1] == path[:1]:
                (behind if self._comes_after(other, pod) else ahead).append(other)
        fellows = (each for each in ahead if pod.group and each.group == pod.group)
        if any(each.tenancy.promises_an_end for each in (pod, *fellows)):
            return None
        if not governed:
            return None
        supply = self._supply(low, high)
        sure = {
            name: _sure_share(tree, path, name, supply[name] - outside[name]) for name in governed
        }
        if not _fit(ahead, sure):
            return None
        # It may have gone in the place of later pods of its rank, if those that stay hold as much.
        spare = resources.total(
            each.requests
            for each in behind
            if _have_one_rank(each, pod) and not self._was_evicted_by(each, high)
            if not _fit([*ahead, *(p for p in behind if not self._comes_after(p, each))], sure)
        )
        if spare and all(pod.requests.get(name, 0) <= spare[name] for name in governed):
            return None
        message = f"evicted for another's pod, though the share of Queue {path[0].name} held it"
        return Violation(Check.RECLAIM, pod.key, message, victim.at)

    def _may_be_rolled_back(self, pod: Pod, low: int) -> bool:
        writes = (each for each in self._history.lease.all_versions() if each.end > low)
        return any(group.name == str(pod.group) for w in writes for group in w.value.groups)

    def _was_evicted_by(self, pod: Pod, at: int) -> bool:
        return any(
            v.value.evicted_by and v.start <= at for v in self._history.pods.versions[pod.uid]
        )

    def _holders(self, low: int, high: int) -> Iterator[Pod]:
        """The pods that may have held room, with a bind or before it."""
        versions = self._history.pods.versions
        stays = (s for s in self._stays if s.end > low and versions[s.pod.uid][0].start <= high)
        yield from {stay.pod.uid: stay.pod for stay in stays if stay.node}.values()

    def _comes_after(self, other: Pod, pod: Pod) -> bool:
        """Surely, in the walk that hands out a share. A moved pod passes its place on."""
        if other.group or pod.group or other.tenancy.pinned:
            return False
        if other.priority != pod.priority:
            return other.priority < pod.priority
        namespaces = self._history.namespaces.versions.get(other.namespace, ())
        movable = other.tenancy.movable or any(each.value.tenancy.movable for each in namespaces)
        return not movable and "" < pod.bound_at < other.bound_at

    def _supply(self, low: int, high: int) -> Counter[str]:
        log = self._history.nodes
        return resources.total(
            node.allocatable
            for name in log.versions
            if (node := log.steady(name, low, high)) and not (node.cordon or node.conditions)
            if not any(taint.key.startswith("node.") for taint in node.taints)
        )


def _may_evict_protected(nominee: Pod, its: Path | None, victim: Pod, path: Path) -> bool:
    """A gang may have a priority that its pods do not show."""
    if nominee.priority >= _SYSTEM_PRIORITY:
        return True
    outranks = nominee.priority > victim.priority or bool(nominee.group or victim.group)
    return outranks and (its is None or its[:1] == path[:1])


def _have_one_rank(one: Pod, other: Pod) -> bool:
    return (one.priority, one.tenancy.pinned) == (other.priority, other.tenancy.pinned)


def _fit(pods: list[Pod], share: dict[str, int]) -> bool:
    """Surely. The audit does not count the devices of claims."""
    used = resources.total(each.requests for each in pods)
    fits = all(used[name] <= amount for name, amount in share.items())
    return fits and not any(each.device_claims for each in pods)


def _sure_share(tree: Tree, path: Path, resource: str, supply: int) -> int:
    """What the queue deserves, if all that is deserved fits at each level above it."""

    def deserved(queue: Queue, above: frozenset[str] = frozenset()) -> int:
        """No less than the scheduler takes it to be."""
        below = (c for c in tree.children.get(queue.name, ()) if c.name not in above)
        children = sum(deserved(child, above | {queue.name}) for child in below)
        return max(queue.deserved.get(resource, 0), queue.guarantee.get(resource, 0), children)

    def at_least(queue: Queue) -> int:
        children = (c for c in tree.children.get(queue.name, ()) if tree.path(c.name))
        own = queue.deserved.get(resource, sum(map(at_least, children)))
        own = max(own, queue.guarantee.get(resource, 0))
        return min(own, queue.capability.get(resource, own))

    share, parent = supply, ROOT
    for queue in reversed(path):
        if sum(map(deserved, tree.children[parent])) > share:
            return 0
        share, parent = at_least(queue), queue.name
    return 0 if parent in tree.children else share
