"""Gangs at rest: none is left with some of its members bound, and fewer than it needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from cluster.lab.audit.history import NEVER, History, Version
from cluster.lab.audit.objects import Group, GroupName, Pod
from cluster.lab.audit.profiles import Profile, Profiles
from cluster.lab.audit.result import Check, Violation, counted

_ROLLBACK_SECONDS = 15  # for the deletions, and for a new leader if one is needed


@dataclass
class _Members:
    histories: list[list[Version[Pod]]] = field(default_factory=list)  # of past members too
    running: list[Pod] = field(default_factory=list)
    pending: list[Pod] = field(default_factory=list)
    succeeded: int = 0

    @property
    def started(self) -> int:
        return len(self.running) + self.succeeded


class Gangs:
    def __init__(self, history: History, profiles: Profiles, now: float) -> None:
        self._history, self._profiles, self._now = history, profiles, now
        self._members: defaultdict[GroupName, _Members] = defaultdict(_Members)
        for versions in history.pods.versions.values():
            if (name := versions[-1].value.group) and versions[-1].value.scheduler in profiles:
                self._add(self._members[name], versions)
        self.unjudged: Counter[str] = Counter()
        """How many partly bound gangs may or may not be wrong, by cause."""
        self.judged = 0
        self.violations = list(self._partly_bound())
        self.may_keep_room = any(map(self._may_keep_room, self._members))

    @staticmethod
    def _add(members: _Members, versions: list[Version[Pod]]) -> None:
        members.histories.append(versions)
        pod = versions[-1].value
        if versions[-1].end != NEVER or pod.terminating:
            return
        if pod.finished:
            members.succeeded += pod.succeeded
        elif pod.node:
            members.running.append(pod)
        elif not pod.gated:
            members.pending.append(pod)

    def _group(self, name: GroupName) -> Group | None:
        group: Group | None = self._history.logs[name.kind].current.get(name.key)
        return group

    def is_member(self, pod: Pod) -> bool:
        """A pod is scheduled alone if the API of its group is not served."""
        enabled = Check.PARTIAL_GANG not in self._profiles[pod.scheduler].unchecked
        return enabled and pod.group is not None and pod.group.kind not in self._history.unserved

    def may_lack_members(self, pod: Pod) -> bool:
        if not (pod.group and self.is_member(pod)):
            return False
        group, members = self._group(pod.group), self._members[pod.group]
        if group is None or group.asks_for_more:
            return True
        return members.started + len(members.pending) < group.minimum

    def decided_with(self, pod: Pod) -> list[Pod] | None:
        """The pods that may need room along with this one. None if more than pods may count."""
        if not (pod.group and self.is_member(pod)):
            return [pod]
        group = self._group(pod.group)
        return self._members[pod.group].pending if group and not group.asks_for_more else None

    def _may_keep_room(self, name: GroupName) -> bool:
        """The room that is kept for a gang that has waited long shows nowhere in the API."""
        group, members = self._group(name), self._members[name]
        waiting = [pod for pod in members.pending if pod.reason == "Unschedulable"]
        if group is None or not waiting or members.started >= group.minimum:
            return False
        after = self._profiles[waiting[0].scheduler].keeps_room_after
        return self._is_recorded(name) or self._now >= group.created + after

    def _is_recorded(self, name: GroupName) -> bool:
        logs = self._history.lease.current.values()
        return any(group.name == str(name) for log in logs for group in log.groups)

    def _partly_bound(self) -> Iterator[Violation]:
        for name, members in self._members.items():
            group = self._group(name)
            if group is None or not (members.running and self.is_member(members.running[0])):
                continue
            self.judged += 1
            if members.started >= group.minimum:
                continue
            binds = _binds_since_empty(members)
            profile = self._profiles[members.running[0].scheduler]
            if excuse := self._excuse(name, group, binds, profile):
                self.unjudged[excuse] += 1
            else:
                message = (
                    f"{counted(members.started, 'member')} bound, of the {group.minimum} it needs"
                )
                yield Violation(Check.PARTIAL_GANG, str(name), message)

    def _excuse(
        self, name: GroupName, group: Group, binds: list[Version[Pod]], profile: Profile
    ) -> str | None:
        history, first = self._history, binds[0]
        groups = history.logs[name.kind]
        # Members may have been bound under a smaller minimum.
        minimums = [each.minimum for each in groups.during(name.key, first.start, NEVER)]
        if len(binds) >= min(minimums):
            return "they were whole, and have lost members or grown since"
        if not first.watched or history.pods.is_blind(first.start, NEVER):
            return "the recording does not show all of their binds"
        if not profile.rolls_back:
            return "the profile does not roll gangs back"
        writes = history.lease.all_versions()
        if any(write.value.recovering and write.start > first.start for write in writes):
            return "the commit log was lost while they were being bound"
        # Berth records a gang before its first bind, so nobody will finish one that has no record.
        in_hand = self._is_recorded(name) or not history.lease.versions
        deadline = first.at + (group.timeout or profile.gang_timeout) + _ROLLBACK_SECONDS
        return "their timeout has not passed" if in_hand and self._now < deadline else None


def _binds_since_empty(members: _Members) -> list[Version[Pod]]:
    """Each member's bind, in order, since the gang last had no member on a node."""
    stays = []
    for versions in members.histories:
        if bound := [version for version in versions if version.value.node]:
            stays.append((bound[0], bound[-1].end))
    binds: list[Version[Pod]] = []
    occupied_until = 0
    for bind, end in sorted(stays, key=lambda stay: stay[0].start):
        if bind.start > occupied_until:
            binds.clear()
        binds.append(bind)
        occupied_until = max(occupied_until, end)
    return binds
