"""Eviction loops: a controller's pods are evicted again and again, and nothing new causes it.

Every eviction is traced to a cause: the newcomer for which the node was nominated. A pod that
replaces a victim is no newcomer. It inherits the cause of that eviction, and passes it on if it
evicts in turn. So a busy cluster may evict one Deployment any number of times, for new causes.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from cluster.lab.audit.history import History, Version
from cluster.lab.audit.objects import GroupName, Pod
from cluster.lab.audit.profiles import Profiles
from cluster.lab.audit.result import Check, Violation

# One cause can rightly hit a pod and its replacements, as it ripples down through the priorities.
_LOOP = 4


class _Descent(NamedTuple):
    cause: Pod
    evictions: int = 0  # of the pods that this one replaces, in a row and for that cause


class EvictionLoops:
    def __init__(self, history: History, profiles: Profiles) -> None:
        self.judged = 0
        self.by_controller: dict[str, Violation] = {}
        self._descents: dict[str, _Descent] = {}
        self._to_replace: defaultdict[str, deque[_Descent]] = defaultdict(deque)  # by controller
        self._waiting_gangs: dict[GroupName, _Descent] = {}
        self._nominees: dict[str, Version[Pod]] = {}  # the latest comes last
        self._latest: Pod | None = None  # the cause of the latest nomination
        before: dict[str, Pod] = {}
        for version in sorted(history.pods.all_versions(), key=lambda version: version.start):
            pod = version.value
            if (old := before.get(pod.uid)) is None:
                self._created(pod)
            before[pod.uid] = pod
            self._follow_nomination(old, version)
            if pod.node and not (old and old.node):
                self._bound(pod, version.start)
            if pod.evicted_by in profiles and old and not old.evicted_by:
                self._evicted(version)

    def _created(self, pod: Pod) -> None:
        descent = _Descent(pod)
        if victims := self._to_replace.get(pod.controller):
            descent = victims.popleft()
        elif pod.group:  # a gang is one cause, whichever member is nominated
            descent = self._waiting_gangs.setdefault(pod.group, descent)
        self._descents[pod.uid] = descent

    def _follow_nomination(self, old: Pod | None, version: Version[Pod]) -> None:
        pod = version.value
        if pod.node or not (old and old.nominated == pod.nominated):
            self._nominees.pop(pod.uid, None)
        if pod.nominated and not pod.node:
            if pod.uid not in self._nominees:
                self._latest = self._descents[pod.uid].cause
            self._nominees[pod.uid] = version

    def _nominated_to(self, node: str, at: int) -> list[str]:
        self._nominees = {uid: each for uid, each in self._nominees.items() if each.end > at}
        return [uid for uid, each in self._nominees.items() if each.value.nominated == node]

    def _bound(self, pod: Pod, at: int) -> None:
        if pod.group:
            self._waiting_gangs.pop(pod.group, None)
        descent = self._descents[pod.uid]
        if not descent.evictions:  # a newcomer took the room, so evicting again is its doing
            self._descents |= dict.fromkeys(self._nominated_to(pod.node, at), descent)

    def _evicted(self, version: Version[Pod]) -> None:
        pod = version.value
        # A gang's other members, and victims of a quota's limit, may be on any node.
        nominees = self._nominated_to(pod.node, version.start)
        cause = self._descents[nominees[-1]].cause if nominees else self._latest
        if not (pod.controller and cause):
            return
        self.judged += 1
        descent = self._descents[pod.uid]
        times = 1 + (descent.evictions if descent.cause is cause else 0)
        self._to_replace[pod.controller].append(_Descent(cause, times))
        if times >= _LOOP:
            message = f"a pod and its replacements were evicted {times} times, all for {cause.key}"
            found = Violation(Check.EVICTION_LOOP, pod.controller, message, version.at)
            self.by_controller[pod.controller] = found
