"""Gangs: none is left with fewer members bound than it needs, and none strays from its rack."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cluster.lab.audit.history import NEVER, History, Version
from cluster.lab.audit.objects import GANG_SIZE, Group, GroupName, Pod, PodSet
from cluster.lab.audit.profiles import Profile, Profiles
from cluster.lab.audit.result import Check, Violation, counted

_ROLLBACK_SECONDS = 15  # for the deletions, and for a new leader if one is needed


class _Run(NamedTuple):
    """A member's time on its node, until it finishes, is evicted or begins to terminate."""

    bind: Version[Pod]
    end: int
    last: Version[Pod]


@dataclass
class _Members:
    runs: list[_Run] = field(default_factory=list)  # of past members too
    pending: list[Pod] = field(default_factory=list)

    def add(self, versions: list[Version[Pod]]) -> None:
        last = versions[-1]
        if bound := [version for version in versions if version.value.node]:
            end = next((each.start for each in bound if _is_over(each.value)), last.end)
            self.runs.append(_Run(bound[0], end, last))
        elif last.end == NEVER and not (_is_over(last.value) or last.value.gated):
            self.pending.append(last.value)

    @cached_property
    def running(self) -> list[_Run]:
        return [run for run in self.runs if run.end == NEVER]

    @cached_property
    def succeeded(self) -> list[_Run]:
        """Those of the present run: they share a live member's controller, or ran beside one."""
        live = [*self.pending, *(run.last.value for run in self.running)]
        controllers = {pod.controller for pod in live} - {""}
        oldest = min((run.bind.start for run in self.running), default=NEVER)
        return [
            run
            for run in self.runs
            if run.last.end == NEVER and run.last.value.succeeded and not run.last.value.terminating
            if run.last.value.controller in controllers or oldest < run.end
        ]

    @cached_property
    def implied_group(self) -> Group | None:
        """For the pods of a controller. The size that the newest of them states holds."""
        live = [*self.pending, *(run.last.value for run in self.running)]
        if not (stated := sorted((pod.created, pod.gang_size) for pod in live)):
            return None
        return Group(created=stated[0][0], minimum=stated[-1][1], timeout=0, asks_for_more=False)

    @property
    def started(self) -> int:
        return len(self.running) + len(self.succeeded)

    def binds_since_empty(self) -> list[Version[Pod]]:
        """Each member's bind, in order, since the gang last had no member that counted."""
        counting = {run.bind.start for run in self.succeeded}
        binds: list[Version[Pod]] = []
        occupied_until = 0
        for run in sorted(self.runs, key=lambda run: run.bind.start):
            if run.bind.start > occupied_until:
                binds.clear()
            binds.append(run.bind)
            occupied_until = max(occupied_until, NEVER if run.bind.start in counting else run.end)
        return binds

    def broken_by_eviction(self, minimum: int) -> _Run | None:
        """The victim that left it below its minimum, if members that ran then still run."""
        oldest = min(run.bind.start for run in self.running)
        for victim in self.runs:
            if victim.last.value.evicted_by == victim.last.value.scheduler and oldest < victim.end:
                left = sum(run.bind.start < victim.end < run.end for run in self.runs)
                if left + sum(run.end < victim.end for run in self.succeeded) < minimum:
                    return victim
        return None


def _is_over(pod: Pod) -> bool:
    return pod.finished or pod.terminating or bool(pod.evicted_by)


class Gangs:
    def __init__(self, history: History, profiles: Profiles, now: float) -> None:
        self._history, self._profiles, self._now = history, profiles, now
        self._members: defaultdict[GroupName, _Members] = defaultdict(_Members)
        for versions in history.pods.versions.values():
            if (name := versions[-1].value.group) and versions[-1].value.scheduler in profiles:
                self._members[name].add(versions)
        self.unjudged: Counter[str] = Counter()
        """How many partly bound gangs may or may not be wrong, by cause."""
        self.judged = 0
        self.violations = list(self._partly_bound())
        self.may_keep_room = any(map(self._may_keep_room, self._members))

    def _group(self, name: GroupName) -> Group | None:
        if name.kind not in self._history.logs:
            return self._members[name].implied_group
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

    def is_refused_as_written(self, pod: Pod) -> bool:
        """Its SchedulerError names something that it or its group does ask for."""
        if pod.misstates_gang_size:
            return GANG_SIZE in pod.error
        group = self._group(pod.group) if pod.group and self.is_member(pod) else None
        return group is not None and any(words in pod.error for words in group.refusable)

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

    def check_topology(self) -> tuple[int, list[Violation]]:
        """How many binds were of pod sets, and those that left their running peers' domain."""
        sets: defaultdict[tuple[GroupName, PodSet], list[_Run]] = defaultdict(list)
        for name, members in self._members.items():
            for run in members.runs:
                pod = run.bind.value
                if pod.pod_set and run.bind.watched and self.is_member(pod):
                    sets[name, pod.pod_set].append(run)
        strays = []
        for (_, (label, _)), runs in sets.items():
            peer = None  # of those bound so far, the one that runs longest
            for run in sorted(runs, key=lambda run: run.bind.start):
                if peer and run.bind.start < peer.end and self._are_apart(label, peer, run):
                    message = f"its {label} is not that of {peer.bind.value.key}, in its pod set"
                    at, key = run.bind.at, run.bind.value.key
                    strays.append(Violation(Check.GANG_TOPOLOGY, key, message, at))
                elif peer is None or run.end > peer.end:
                    peer = run
        return sum(map(len, sets.values())), strays

    def _are_apart(self, label: str, *runs: _Run) -> bool:
        """Their nodes never had the same value, so relabelling a node blames nobody."""
        nodes = (self._history.nodes.during(run.bind.value.node, 0, NEVER) for run in runs)
        ours, theirs = ({each.labels.get(label) for each in versions} for versions in nodes)
        return bool(ours and theirs) and ours.isdisjoint(theirs)

    def _partly_bound(self) -> Iterator[Violation]:
        for name, members in self._members.items():
            group = self._group(name)
            if group is None or not members.running:
                continue
            if not self.is_member(pod := members.running[0].last.value):
                continue
            self.judged += 1
            if members.started >= group.minimum:
                continue
            message = f"{counted(members.started, 'member')} bound, of the {group.minimum} it needs"
            binds, profile = members.binds_since_empty(), self._profiles[pod.scheduler]
            if victim := self._unfinished_eviction(name, members):
                message += f", since {victim.last.value.key} was evicted without them"
            elif excuse := self._excuse(name, group, binds, profile):
                self.unjudged[excuse] += 1
                continue
            yield Violation(Check.PARTIAL_GANG, str(name), message)

    def _least_minimum(self, name: GroupName, since: int) -> int:
        if name.kind not in self._history.logs:
            members = self._members[name]
            pods = [run.bind.value for run in members.runs if run.end > since] + members.pending
            return min(pod.gang_size for pod in pods)
        groups = self._history.logs[name.kind].during(name.key, since, NEVER)
        return min(int(each.minimum) for each in groups)

    def _log_was_lost(self, since: int) -> bool:
        writes = self._history.lease.all_versions()
        return any(write.value.recovering and write.start > since for write in writes)

    def _unfinished_eviction(self, name: GroupName, members: _Members) -> _Run | None:
        if name.kind == "Kubernetes PodGroup":  # its members go singly, unless it says otherwise
            return None
        victim = members.broken_by_eviction(self._least_minimum(name, 0))
        return victim if victim and not self._log_was_lost(victim.end) else None

    def _excuse(
        self, name: GroupName, group: Group, binds: list[Version[Pod]], profile: Profile
    ) -> str | None:
        history, first = self._history, binds[0]
        if len(binds) >= self._least_minimum(name, first.start):
            return "they were whole, and have lost members or grown since"
        if not first.watched or history.pods.is_blind(first.start, NEVER):
            return "the recording does not show all of their binds"
        if not profile.rolls_back:
            return "the profile does not roll gangs back"
        if self._log_was_lost(first.start):
            return "the commit log was lost while they were being bound"
        # Berth records a gang before its first bind, so nobody will finish one that has no record.
        in_hand = self._is_recorded(name) or not history.lease.versions
        deadline = first.at + (group.timeout or profile.gang_timeout) + _ROLLBACK_SECONDS
        return "their timeout has not passed" if in_hand and self._now < deadline else None
