"""ElasticQuotas: no bind takes a namespace past its max, and no pod waits on a quota with room."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cluster.lab.audit import on_node, resources
from cluster.lab.audit.history import History, Version
from cluster.lab.audit.objects import Pod, Quota
from cluster.lab.audit.queue_limits import may_count_devices
from cluster.lab.audit.resources import Amounts
from cluster.lab.audit.result import Check, Violation
from cluster.lab.audit.stays import Decision, Placements, Stay


def _oldest(quotas: Iterable[Quota]) -> Quota | None:
    return min(quotas, key=lambda quota: (quota.created, quota.name), default=None)


def _asked(pods: Iterable[Pod]) -> Counter[str]:
    """An ElasticQuota does not count pods."""
    total = resources.total(pod.requests for pod in pods)
    del total["pods"]
    return total


class QuotaBinds:
    def __init__(self, history: History, placements: Placements) -> None:
        self._versions: defaultdict[str, list[Version[Quota]]] = defaultdict(list)
        for version in history.quotas.all_versions():
            self._versions[version.value.namespace].append(version)
        self._placements = placements

    def applies(self, decision: Decision) -> bool:
        return decision.stay.pod.namespace in self._versions

    def check_binds(self) -> Iterator[Violation]:
        stays = [stay for stay in self._placements.stays if stay.pod.namespace in self._versions]
        bind_of = {id(decision.stay): decision for decision in self._placements.decisions}
        present: defaultdict[str, list[tuple[int, int, Stay]]] = defaultdict(list)  # heaps, by end
        used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for number, stay in enumerate(sorted(stays, key=lambda stay: stay.start)):
            others, total = present[stay.pod.namespace], used[stay.pod.namespace]
            while others and others[0][0] <= stay.start:
                total.subtract(heapq.heappop(others)[-1].pod.requests)
            heapq.heappush(others, (stay.end, number, stay))
            total.update(stay.pod.requests)
            decision = bind_of.get(id(stay))
            if not decision or Check.QUOTA in decision.profile.unchecked:
                continue
            if self._excess(decision, total):
                # The scheduler may not yet have seen pods that others bound.
                known = (s.pod for _, _, s in others if s.own or s.start <= decision.view.pods)
                if over := self._excess(decision, _asked(known)):
                    yield on_node.violation(Check.QUOTA, decision, f"its namespace asks for {over}")

    def _excess(self, decision: Decision, used: Amounts) -> str:
        """Over the most generous max that the scheduler can have seen."""
        pod, low, high = decision.stay.pod, decision.view.rest, decision.stay.start
        versions = self._versions[pod.namespace]
        changes = {at for each in versions for at in (each.start, each.end) if low < at <= high}
        maxima = []
        for at in (low, *changes):
            quota = _oldest(each.value for each in versions if each.start <= at < each.end)
            maxima.append(quota.max if quota else {})
        return ", ".join(
            resources.excess(name, used[name], max(each[name] for each in maxima))
            for name in _asked([pod])
            if all(name in each and used.get(name, 0) > each[name] for each in maxima)
        )


class QuotaRoom:
    """The present state."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._unknown = "ElasticQuota" not in history.unserved and not history.quotas.blind
        by_namespace = defaultdict(list)
        for quota in history.quotas.current.values():
            by_namespace[quota.namespace].append(quota)
        self._quotas = {
            name: oldest for name, found in by_namespace.items() if (oldest := _oldest(found))
        }
        self._used: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for pod in history.pods.current.values() if self._quotas else ():
            if pod.namespace in self._quotas and pod.may_hold_room:
                self._used[pod.namespace].update(pod.requests)
        self._all_used = resources.total(
            {name: self._used[namespace][name] for name in quota.min}
            for namespace, quota in self._quotas.items()
        )
        self._all_min = resources.total(quota.min for quota in self._quotas.values())

    def has_a_quota(self, pod: Pod) -> bool:
        return pod.namespace in self._quotas

    def may_refuse(self, pods: Sequence[Pod]) -> bool:
        """Whether the quota may keep these pods of one namespace from all being bound."""
        if (quota := self._quotas.get(pods[0].namespace)) is None:
            return self._unknown and pods[0].reason == "QuotaExceeded"
        limits = (quota.max, self._all_min)
        if pods[0].reason == "QuotaExceeded" and may_count_devices(self._history, pods, limits):
            return True
        asked, used = _asked(pods), self._used[quota.namespace]
        if any(used[name] + asked[name] > quota.max[name] for name in asked.keys() & quota.max):
            return True
        if own := asked.keys() & quota.min:
            borrows = any(used[name] + asked[name] > quota.min[name] for name in own)
            return borrows and any(self._exceeds_pool(name, asked[name]) for name in own)
        # It can only borrow, and what it has borrowed so far is not in the pool's sum.
        lent = asked.keys() & self._all_min
        return any(self._exceeds_pool(name, used[name] + asked[name]) for name in lent)

    def _exceeds_pool(self, resource: str, amount: int) -> bool:
        """The pool is the sum over the quotas whose min names the resource."""
        return self._all_used[resource] + amount > self._all_min[resource]
