"""Who held room where, and what the scheduler can have known when it decided.

A scheduler's cache trails the API server. The audit cannot see by how much, but it can bound the
versions that the cache had reached. It blames a decision only for what the scheduler must have
seen, and excuses it by anything that it may have seen. So timing alone never causes a report.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cluster.lab.audit.history import NEVER, Clock, History, Version
from cluster.lab.audit.objects import Intent, Pod
from cluster.lab.audit.profiles import Profile, Profiles

ANYWHERE = ""


@dataclass(slots=True)
class Stay:
    """One pod on one node, with the same labels and requests throughout."""

    pod: Pod
    node: str
    start: int  # NEVER for room that was reserved but not bound
    end: int
    terminating: int = NEVER
    own: bool = False  # begun by a bind of the audited scheduler, which needs no watch to know it
    order: int = NEVER  # of its intent, among all in the commit log
    reserved: int = NEVER  # from here on it may have been reserved outside the commit log


class View(NamedTuple):
    """A decision saw pods at some version in [pods, taken], and the rest in [rest, taken]."""

    pods: int
    rest: int
    taken: int


class Decision(NamedTuple):
    """A bind that landed. Its `stay` has an order if the commit log showed the intent."""

    stay: Stay
    view: View
    at: float
    watched: bool
    ordered: bool  # everything decided and changed before it is known
    profile: Profile


class _Commit(NamedTuple):
    order: int
    view: View
    watched: bool


class Placements:
    """The stays and decisions of a history. `lag` bounds how stale, in seconds, a watch may be."""

    def __init__(self, history: History, profiles: Profiles, lag: float) -> None:
        self.stays: list[Stay] = []
        self.decisions: list[Decision] = []
        self._history = history
        self._profiles = profiles
        self._lag = lag
        self._clock = Clock(history)
        commits: dict[str, dict[Intent, _Commit]] = {}
        for intent, commit in self._commits():
            commits.setdefault(intent.uid, {})[intent] = commit
        for uid, versions in history.pods.versions.items():
            if versions[0].value.scheduler in profiles:
                self._add_own(versions, commits.get(uid, {}))
            else:
                self._add_bound(versions)
        self.decisions.sort(key=lambda decision: decision.stay.start)

    def _commits(self) -> Iterator[tuple[Intent, _Commit]]:
        """Each intent as it first appears in the Lease."""
        known: set[Intent] = set()
        watermark = newest_node = 0
        term = None
        for write in self._history.lease.all_versions():
            if (write.value.epoch, write.value.holder) != term:
                term, newest_node = (write.value.epoch, write.value.holder), 0
            rest = self._clock.version_at(write.at - self._lag)
            for intent in write.value.intents:
                if intent in known:
                    continue
                known.add(intent)
                # Whoever chose a node has seen it, and all that its watch carried earlier.
                if node := self._history.nodes.versions.get(intent.node):
                    newest_node = max(newest_node, node[0].start if node[0].watched else 0)
                # It was decided after the previous write, on at least that write's view.
                view = View(max(watermark, intent.version), max(rest, newest_node), write.start)
                yield intent, _Commit(len(known), view, write.watched)
            watermark = write.value.watermark if write.value.watermark < write.start else 0

    def _add_own(self, versions: list[Version[Pod]], commits: dict[Intent, _Commit]) -> None:
        pending = [version for version in versions if not version.value.node]
        first = self._add_bound(versions)
        if first and (pending or first.pod.epoch is not None):
            first.own = True
        if first and pending:
            self._add_decision(first, pending[-1], versions[len(pending)], commits)
        for intent, commit in commits.items():
            if first and first.order == commit.order:
                continue
            # An intent that failed still held its room until the pod next changed.
            version = next((v for v in reversed(pending) if v.start <= intent.version), None)
            if version:
                stay = Stay(version.value, intent.node, NEVER, version.end, order=commit.order)
                self.stays.append(stay)
        if pending:
            self._add_unlogged(pending, first)

    def _add_unlogged(self, pending: list[Version[Pod]], bound: Stay | None) -> None:
        """Room that may have been reserved without ever reaching the commit log."""
        last = pending[-1]
        if last.value.claims or last.value.device_claims:
            # It is reserved while its claims are written, and committed later.
            node = bound.node if bound else ANYWHERE
            self.stays.append(Stay(last.value, node, NEVER, last.end, reserved=pending[0].start))
        elif bound is None and last.end != NEVER:  # deleted, perhaps between decision and commit
            self.stays.append(Stay(last.value, ANYWHERE, NEVER, last.end, reserved=last.end))

    def _add_decision(
        self, stay: Stay, before: Version[Pod], bound: Version[Pod], commits: dict[Intent, _Commit]
    ) -> None:
        named = [
            commit
            for intent, commit in commits.items()
            if intent.node == stay.node and (intent.version == before.start or not bound.watched)
        ]
        if named:
            stay.order, view, ordered = named[-1]
            logs = (self._history.pods, self._history.lease)
            ordered &= not any(log.is_blind(view.pods, view.taken) for log in logs)
        else:
            rest = min(self._clock.version_at(bound.at - self._lag), stay.start)
            view, ordered = View(before.start, rest, stay.start), False
        profile = self._profiles[stay.pod.scheduler]
        self.decisions.append(Decision(stay, view, bound.at, bound.watched, ordered, profile))

    def _add_bound(self, versions: list[Version[Pod]]) -> Stay | None:
        """Add the stays of a pod from its bind on, and return the first."""
        stays: list[Stay] = []
        for version in versions:
            pod = version.value
            if not pod.node:
                continue
            if not stays or (pod.labels, pod.requests) != (
                stays[-1].pod.labels,
                stays[-1].pod.requests,
            ):
                stays.append(Stay(pod, pod.node, version.start, version.start))
            if pod.finished:
                break
            stays[-1].end = version.end
            if pod.terminating:
                stays[-1].terminating = min(stays[-1].terminating, version.start)
        self.stays += stays
        return stays[0] if stays else None
