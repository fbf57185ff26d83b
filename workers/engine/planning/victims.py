"""The least harmful victims that make room for one pod on one node."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning.evictable import Evictable, Harm, flatten, started
from workers.framework.evictions import Victims
from workers.framework.points import Verdict
from workers.model import Pod


class Candidate(NamedTuple):
    harm: Harm
    victims: Victims
    short: frozenset[str]
    """The resources that the node lacks for the pod."""


def select(attempt: FailedAttempt, row: int, evictable: Evictable) -> Candidate | Verdict | None:
    """The verdict if the pod would not fit even so, and None if nobody there may go."""
    pods = [each.pod for each in attempt.cluster.pods.on(row) if evictable.may_go(each)]
    if not pods:
        return None
    pods.sort(key=evictable.importance)
    if evictable.as_kube_scheduler and not evictable.rules.concern(pods):
        over = evictable.over_budget(pods)
        pods.sort(key=lambda pod: pod.uid not in over)
        victims = _reprieve(attempt, row, [(pod,) for pod in pods])
        if not isinstance(victims, list):
            return victims
        broken = sum(pod.uid in over for (pod,) in victims)
        return Candidate(evictable.harm(flatten(victims), broken), victims, frozenset())
    return _Choice(attempt, row, evictable).among(pods)


def _reprieve(attempt: FailedAttempt, row: int, pool: Victims) -> list[Sequence[Pod]] | Verdict:
    """Take them all off the node, then put back in turn each set that still leaves room."""
    with attempt.dry_run(row) as dry_run:
        for pod in flatten(pool):
            dry_run.remove(pod)
        if verdict := dry_run.verdict():
            return verdict
        victims = []
        for pods in pool:
            for pod in pods:
                dry_run.add(pod)
            if dry_run.verdict():
                for pod in pods:
                    dry_run.remove(pod)
                victims.append(pods)
        return victims


def _short_of(attempt: FailedAttempt, row: int) -> frozenset[str]:
    info = attempt.cluster.table.infos[row].copy()
    for nominee in attempt.engine.holds.ahead_of(attempt.cls.priority, info.node.name):
        info.add(nominee)
    free = {
        name: whole - info.requested.get(name, 0) for name, whole in info.node.allocatable.items()
    }
    requests = attempt.pod.spec.requests.resources
    return frozenset(name for name, amount in requests if amount > free.get(name, 0))


class _Choice:
    """Where victims take others with them, or may not all go, no one order of reprieve is best."""

    def __init__(self, attempt: FailedAttempt, row: int, evictable: Evictable) -> None:
        self._attempt, self._row, self._evictable = attempt, row, evictable
        self._rules = evictable.rules
        self._requests_short = self._short = _short_of(attempt, row)
        if attempt.cls.device_filters:
            with attempt.dry_run(row) as dry_run:
                self._short |= dry_run.lacks()

    def among(self, pods: list[Pod]) -> Candidate | Verdict | None:
        found: list[Candidate] = []
        for order in self._orders(pods):
            if not isinstance(chosen := self._needed_of(order), list):
                return chosen
            result = self._judged(chosen)
            if len(chosen) == len(pods):  # as for a whole node. Then no order spares any.
                return result
            found += [result] if result else []
            if result is None or any(len(each) > 1 for each in result.victims):
                found += self._narrower(order)
        return min(found, key=lambda candidate: candidate.harm, default=None)

    def _narrower(self, order: list[Pod]) -> Iterator[Candidate]:
        has_groups = any(len(each) > 1 for each in self._rules.together(order))
        for singly in (True, False) if has_groups else (False,):
            chosen = self._needed_of(self._allowed_together(order, singly=singly))
            if isinstance(chosen, list) and (result := self._judged(chosen)):
                yield result

    def _orders(self, pods: list[Pod]) -> Iterator[list[Pod]]:
        """To keep the oldest, then to keep the most, then to keep the largest."""
        evictable, rules = self._evictable, self._rules
        over = evictable.over_budget(pods)
        standing = {
            pod.uid: (
                evictable.is_free(pod),
                pod.uid not in over,
                -rules.priority_of(pod),
                not rules.takes_others(pod),
                rules.is_spare(pod),
            )
            for pod in pods
        }
        yield sorted(pods, key=lambda p: (standing[p.uid], started(p)))
        sizes = {pod.uid: self._size(pod) for pod in pods}
        for sign in (1, -1) if len(set(sizes.values())) > 1 else ():
            yield sorted(pods, key=lambda p: (standing[p.uid], sign * sizes[p.uid], started(p)))

    def _size(self, pod: Pod) -> float:
        wanted = self._attempt.pod.spec.requests
        size = sum(pod.held.get(name) / wanted.get(name) for name in self._requests_short)
        if self._short == self._requests_short:
            return size
        with self._attempt.dry_run(self._row) as dry_run:
            return size + dry_run.held_by(pod)

    def _allowed_together(self, order: list[Pod], *, singly: bool) -> list[Pod]:
        """As many as may all go, the least important first. If `singly`, with nobody else."""
        pool: list[Pod] = []
        for pod in reversed(order):
            sets = self._rules.together([pod, *pool])
            alone = all(len(each) == 1 for each in sets)
            if (alone or not singly) and self._evictable.judge(sets, self._short) is not None:
                pool.insert(0, pod)
        return pool

    def _needed_of(self, pool: list[Pod]) -> list[Sequence[Pod]] | Verdict:
        return _reprieve(self._attempt, self._row, [(pod,) for pod in pool])

    def _judged(self, chosen: Victims) -> Candidate | None:
        """None if they may not all go."""
        sets = self._rules.together(flatten(chosen))
        if len(sets) > 1 and any(len(each) > 1 for each in sets):
            sets = self._still_needed(sets)
        harm = self._evictable.judge(sets, self._short)
        return None if harm is None else Candidate(harm, sets, self._short)

    def _still_needed(self, sets: list[Sequence[Pod]]) -> list[Sequence[Pod]]:
        """A set that goes whole may free more of the node than was asked of it."""
        placements = self._attempt.cluster.pods.by_uid
        sets.sort(key=self._evictable.harm, reverse=True)
        here = [[pod for pod in each if placements[pod.uid].row == self._row] for each in sets]
        needed = _reprieve(self._attempt, self._row, here)
        if not isinstance(needed, list):
            return sets
        return [each for each, part in zip(sets, here, strict=True) if part in needed]
