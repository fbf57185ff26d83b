"""A unit's pods as the search sees them: which are alike, which are enough, and what they lack."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from workers.engine.planning.evictable import Evictable
from workers.engine.planning.room import Room, Shape
from workers.engine.trial import Trial
from workers.framework.evictions import Demand
from workers.framework.limits import Shortfall
from workers.model import Pod

Rooms = WeakValueDictionary[Hashable, Room]
"""The gauges that parked units wait on."""
_SUMS_TRIED = 8


class Member(NamedTuple):
    pod: Pod
    kind: int
    """Members of one kind can stand in for each other."""
    pod_set: int | None
    part: int | None
    own_priority: int


class Members:
    def __init__(self, trial: Trial) -> None:
        group, pending = trial.group, trial.state.pods.pending
        self._trial = trial
        self.minimum = max(group.minimum, 1)
        self.spare = len(group.members) - self.minimum
        self.part_minimums = [minimum for _, minimum in group.parts]
        set_of = {uid: i for i, each in enumerate(group.sets) for uid in each.uids}
        part_of = {uid: i for i, (uids, _) in enumerate(group.parts) for uid in uids}
        kinds: dict[Hashable, int] = {}
        self.all: list[Member] = []
        for pod in group.members:
            traits = (set_of.get(pod.uid), part_of.get(pod.uid), pending.get(pod.uid, pod).priority)
            kind = kinds.setdefault((trial.class_of[pod.uid], traits), len(kinds))
            self.all.append(Member(pod, kind, *traits))
        self.kinds = len(kinds)
        self.top_priority = max(member.own_priority for member in self.all)
        self.by_uid = {member.pod.uid: member for member in self.all}

    @property
    def needed(self) -> list[Pod]:
        """The minimum that is most wanted."""
        return [member.pod for member in self.all[: self.minimum]]

    @property
    def leanest(self) -> list[Pod]:
        """The minimum that asks for least, which a limit or a policy may allow if no other."""
        tally, pods = Tally(self), []
        totals = Demand.of([member.pod for member in self.all]).total

        def size(member: Member) -> float:
            return sum(
                amount / totals[name]
                for name, amount in member.pod.spec.requests.resources
                if amount
            )

        for member in sorted(self.all, key=size):
            if tally.is_helped_by(member):
                tally.add(member)
                pods.append(member.pod)
        return pods

    @property
    def has_a_choice(self) -> bool:
        """Whether it matters which of its members make up the minimum."""
        return self.spare > 0 and self.kinds > 1

    @cached_property
    def in_order(self) -> list[Member]:
        """Of the most wanted, those with a domain and with the fewest nodes choose first."""
        if self.kinds == 1:
            return self.all
        sets, choices = self._trial.group.sets, {}
        for member in self.all[: min(self.minimum, 8 * _SUMS_TRIED)]:
            if member.kind not in choices:
                choices[member.kind] = len(self._trial.feasible(member.pod))

        def constraint(member: Member) -> tuple[int, bool, bool, int]:
            free = member.pod_set is None
            loose = member.pod_set is None or not sets[member.pod_set].required
            return (
                -member.own_priority if self.spare else 0,
                free,
                loose,
                choices.get(member.kind, 2**31),
            )

        return sorted(self.all[: self.minimum], key=constraint) + self.all[self.minimum :]

    def needed_of(self, some: Collection[Member]) -> int:
        """How many of these any plan must place."""
        counts = Counter(member.part for member in some if member.part is not None)
        everyone = self.all if counts else ()
        outside = Counter(member.part for member in everyone if member.part is not None) - counts
        by_parts = sum(max(0, self.part_minimums[part] - outside[part]) for part in counts)
        return max(len(some) - self.spare, by_parts)

    def shortfall(self, rooms: Rooms, evictable: Evictable | None) -> Shortfall | None:
        """A sum that is too small, even if all that is evictable goes."""
        state = self._trial.state
        below = evictable.below if evictable else None
        # A gauge by priority alone is shared between namespaces, and so is tried first.
        variants: dict[Hashable, Evictable | None] = {None: None}
        if evictable and evictable.has_any() and evictable.rules.active:
            variants[evictable.demand.namespace, evictable.key(), evictable.rules.token()] = (
                evictable
            )
        for variant, exactly in variants.items():
            for shape, labels, needed in self._sums:
                key = (shape.key(), labels, below, variant)
                room = rooms.get(key) or rooms.setdefault(
                    key, Room(state, shape, labels, below, exactly)
                )
                with state.limit:
                    if room.read(state.cluster) < needed:
                        return Shortfall(room, needed)
        return None

    @cached_property
    def _sums(self) -> list[tuple[Shape, tuple[str, ...], int]]:
        trial = self._trial
        shapes = {cls: Shape.of(cls) for cls in dict.fromkeys(trial.class_of.values())}
        shape_of = {uid: shapes[cls] for uid, cls in trial.class_of.items()}
        sums = []
        for some, labels in self._subsets(shape_of):
            least = Shape.least(list(dict.fromkeys(shape_of[each.pod.uid] for each in some)))
            if least.takes and (needed := self.needed_of(some)) > 0:
                sums.append((least, labels, needed))
            if len(sums) == _SUMS_TRIED:
                break
        return sums

    def _subsets(
        self, shape_of: dict[str, Shape]
    ) -> Iterator[tuple[list[Member], tuple[str, ...]]]:
        for i, pod_set in enumerate(self._trial.group.sets[: _SUMS_TRIED // 2]):
            if pod_set.required and (some := [each for each in self.all if each.pod_set == i]):
                yield some, pod_set.levels[0]
        yield self.all, ()
        by_shape: dict[Shape, list[Member]] = {}
        for member in self.all:
            by_shape.setdefault(shape_of[member.pod.uid], []).append(member)
        for some in by_shape.values() if len(by_shape) > 1 else ():
            yield some, ()


class Tally:
    """What a partial plan still lacks."""

    def __init__(self, members: Members) -> None:
        self._in_all = members.minimum
        self._by_part = list(members.part_minimums)

    def add(self, member: Member) -> None:
        self._in_all -= 1
        if member.part is not None:
            self._by_part[member.part] = max(0, self._by_part[member.part] - 1)

    @property
    def lacking(self) -> int:
        return max(self._in_all, sum(self._by_part))

    def is_helped_by(self, member: Member) -> bool:
        if member.part is not None and self._by_part[member.part]:
            return True
        return self._in_all > sum(self._by_part)
