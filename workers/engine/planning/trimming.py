"""Finishes a plan: gives back the victims that it can do without, and gets it within its limits."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from workers.engine.admission import denial_of
from workers.engine.planning.evictable import Evictable, Harm, flatten, started
from workers.engine.planning.members import Members
from workers.engine.planning.path import Move
from workers.engine.planning.room import Shape
from workers.engine.trial import Trial
from workers.engine.victim_rules import VictimRules, group_key
from workers.framework.evictions import Demand, Victims
from workers.framework.limits import OverLimit
from workers.model import Pod
from workers.state.pod_index import Placement

_TRIED_SINGLY = 32
"""Each try repeats the whole plan, so more doubtful victims than this are tried all at once."""


class Finished(NamedTuple):
    victims: Victims
    harm: Harm
    elsewhere: list[Move]
    """Victims that free room on nodes which were not chosen for it."""


def finish(
    trial: Trial, members: Members, evictable: Evictable, moves: Sequence[Move]
) -> Finished | None:
    """Rolls the trial back. None if no evictions get the unit within its limits."""
    trial.roll_back()
    evictable.begin_plan()
    placing = {move.uid: move.node for move in moves if move.uid}
    pods = [members.by_uid[uid].pod for uid in placing]
    victims: Victims = evictable.rules.together(
        flatten([e for move in moves for e in move.victims])
    )
    if len(moves) > 1:
        victims = _without_needless(trial, evictable, pods, placing, victims)
    for_nodes = {pod.uid for pod in flatten(victims)}
    if evictable.evicts:
        if (within := _within_limits(trial, evictable, pods, victims)) is None:
            return None
        victims = within
        if members.has_a_choice and not _are_permitted(trial, pods, moves, victims):
            return None
    shorts = {pod.uid: move.short for move in moves for pod in flatten(move.victims)}
    elsewhere = [
        Move("", "", [each], next((shorts[p.uid] for p in each if p.uid in shorts), frozenset()))
        for each in victims
        if each[0].uid not in for_nodes or (len(each) > 1 and len(placing) > 1)
    ]
    return Finished(victims, evictable.harm(flatten(victims)), elsewhere if for_nodes else [])


def _are_permitted(trial: Trial, pods: list[Pod], moves: Sequence[Move], victims: Victims) -> bool:
    """The permits were given for one choice of members, and the plan may have made another."""
    demand = Demand.of(pods)
    evictable = Evictable.by_policy(demand, trial.pipeline, trial.cluster)
    by_plugins = {pod.uid for move in moves if move.short is None for pod in flatten(move.victims)}
    placements = trial.cluster.pods.by_uid
    return all(
        evictable.may_go(placements[pod.uid])
        for pod in flatten(victims)
        if pod.uid not in by_plugins
    )


def _without_needless(
    trial: Trial, evictable: Evictable, pods: list[Pod], nodes: dict[str, str], victims: Victims
) -> Victims:
    def suffice(some: Victims) -> bool:
        for victim in flatten(some):
            trial.remove(victim)
        fits = all(trial.place_on(pod, nodes[pod.uid]) for pod in pods)
        trial.roll_back()
        return fits

    slack = _Slack(trial, pods, nodes, victims)
    doubtful = sorted(filter(slack.has_room_for, victims), key=evictable.harm, reverse=True)
    if len(doubtful) > _TRIED_SINGLY:
        spared = {each[0].uid for each in doubtful if slack.take_back(each)}
        fewer = [each for each in victims if each[0].uid not in spared]
        return fewer if suffice(fewer) else victims
    for each in doubtful:
        fewer = [other for other in victims if other is not each]
        if slack.has_room_for(each) and suffice(fewer):
            slack.take_back(each)
            victims = fewer
    return victims


class _Slack:
    """What the plan leaves free on its nodes, of the resources that its members there ask for."""

    def __init__(
        self, trial: Trial, pods: list[Pod], nodes: dict[str, str], victims: Victims
    ) -> None:
        table, self._placements = trial.cluster.table, trial.cluster.pods.by_uid
        self._free: dict[tuple[str, str], int] = {}
        for pod in pods:
            info = table.infos[table.row_of[node := nodes[pod.uid]]]
            for name, amount in Shape.of(trial.class_of[pod.uid]).takes:
                if name != "pods":
                    free = info.node.allocatable.get(name, 0) - info.requested.get(name, 0)
                    self._free[node, name] = self._free.get((node, name), free) - amount
        for key, amount in self._held_by(flatten(victims)).items():
            self._free[key] += amount

    def has_room_for(self, pods: Sequence[Pod]) -> bool:
        return all(amount <= self._free[key] for key, amount in self._held_by(pods).items())

    def take_back(self, pods: Sequence[Pod]) -> bool:
        if fits := self.has_room_for(pods):
            for key, amount in self._held_by(pods).items():
                self._free[key] -= amount
        return fits

    def _held_by(self, pods: Sequence[Pod]) -> Counter[tuple[str, str]]:
        held: Counter[tuple[str, str]] = Counter()
        for pod in pods:
            for name, amount in pod.held.resources:
                if (key := (self._placements[pod.uid].node, name)) in self._free:
                    held[key] += amount
        return held


def _within_limits(
    trial: Trial, evictable: Evictable, pods: list[Pod], for_nodes: Victims
) -> Victims | None:
    """With more victims, on any nodes, if a limit asks for them."""
    state, at_least, rules = trial.state, trial.group.at_least, evictable.rules
    victims = for_nodes
    while denial := denial_of(state, pods, victims, at_least):
        over, gone = denial.rejected, flatten(victims)
        if not isinstance(over, OverLimit) or evictable.below is None:
            return None
        named = {pod.uid for pod in gone}
        offers = [
            (placement, amount)
            for placement, amount in denial.step.call(list, over.relief(evictable.below))
            if placement.pod.uid not in named and evictable.may_go(placement)
        ]
        if not (more := _least_harmful(evictable, offers, over.excess, gone)):
            return None
        victims = rules.together([*gone, *more])
    kept = {pod.uid for pod in flatten(for_nodes)}
    added = [each for each in victims if kept.isdisjoint(pod.uid for pod in each)]
    for each in sorted(added, key=evictable.harm, reverse=True)[:_TRIED_SINGLY]:
        fewer = [other for other in victims if other is not each]
        if not denial_of(state, pods, fewer, at_least):
            victims = fewer
    return victims


def _least_harmful(
    evictable: Evictable, offers: list[tuple[Placement, int]], excess: int, gone: list[Pod]
) -> list[Pod]:
    """Pods that together make up the excess, or none."""
    rules = evictable.rules

    def harm(offer: tuple[Placement, int]) -> tuple[bool, int, bool, int, int, float, str]:
        """Of one priority, as few as will do, and then as small."""
        (placement, amount), pod = offer, offer[0].pod
        share, free = -min(amount, excess), evictable.is_free(pod)
        takes_others = rules.takes_others(pod)
        return not free, placement.priority, takes_others, share, amount, -started(pod), pod.key

    offers.sort(key=harm)
    over = evictable.over_budget([*gone, *(placement.pod for placement, _ in offers)])
    offers.sort(key=lambda offer: offer[0].pod.uid in over)
    chosen: list[Pod] = []
    for _, alike in groupby(offers, key=lambda o: (o[0].pod.uid in over, o[0].priority)):
        for placement, amount in _spare_members_first(list(alike), rules, gone):
            chosen.append(placement.pod)
            if (excess := excess - amount) <= 0:
                return chosen
    return []


def _spare_members_first(
    offers: list[tuple[Placement, int]], rules: VictimRules, gone: list[Pod]
) -> Iterator[tuple[Placement, int]]:
    """Two members that can each be spared may break their gang together. The second goes last."""
    lost: dict[Hashable, list[Pod]] = {}
    for pod in gone:
        lost.setdefault(group_key(pod), []).append(pod)
    last, at_minimum = [], set()
    for offer in offers:
        pod, key = offer[0].pod, group_key(offer[0].pod)
        if key and (key in at_minimum or rules.entailed([pod, *lost.get(key, ())])):
            at_minimum.add(key)
            last.append(offer)
        else:
            lost.setdefault(key, []).append(pod)
            yield offer
    yield from last
