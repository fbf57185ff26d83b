"""One audit: start recording, mark faults, finish with a result."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Self

from cluster.lab.audit import timeline
from cluster.lab.audit.at_bind import BindChecks
from cluster.lab.audit.at_end import EndState, awaits_a_node
from cluster.lab.audit.evictions import EvictionLoops
from cluster.lab.audit.objects import REFUSALS
from cluster.lab.audit.profiles import DEFAULT, Profiles
from cluster.lab.audit.queues import Queues
from cluster.lab.audit.recorder import Recorder
from cluster.lab.audit.result import Bind, Check, Fault, Gap, Progress, Result, Violation, counted
from cluster.lab.audit.source import AuditError, Source, resources

DEFAULT_LAG = 15.0
_CATCH_UP_SECONDS = 60
_OF_QUEUES = (Check.QUEUE_LIMIT, Check.RECLAIM)
# The checks that would pass for want of a kind.
_NEEDED_BY = {
    "Lease": (Check.COMMIT_LOG, Check.SKEW, Check.AFFINITY, Check.INTENT_LEFT, Check.MOVES),
    "Namespace": (Check.ANTI_AFFINITY, Check.AFFINITY, *_OF_QUEUES, Check.MOVES),
    "Queue": _OF_QUEUES,
    "PodDisruptionBudget": (Check.MOVES,),
    "ElasticQuota": (Check.QUOTA, *_OF_QUEUES),
    **dict.fromkeys(
        ("PersistentVolume", "PersistentVolumeClaim", "CSINode", "VolumeAttachment"),
        (Check.VOLUME_LIMITS,),
    ),
    **dict.fromkeys(
        ("PodGroup", "Volcano PodGroup", "Kubernetes PodGroup", "KAI PodGroup"),
        (Check.PARTIAL_GANG,),
    ),
    **dict.fromkeys(
        ("ResourceClaim", "ResourceSlice", "DeviceClass", "DeviceTaintRule"),
        (Check.DEVICES, Check.CLAIMS),
    ),
}
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


class Audit:
    """Audits the pods of `scheduler_name`, and of its further `profiles`. It only ever reads.

    With `configured`, which `read_profiles` gives, it audits the configuration's profiles instead
    of `scheduler_name`'s.
    """

    def __init__(
        self,
        kubeconfig: Path | None,
        scheduler_name: str = "berth",
        lease_namespace: str = "kube-system",
        redis_url: str | None = None,
        *,
        profiles: Collection[str] = (),
        configured: Profiles | None = None,
        skip: Collection[Check] = (),
        lag: float = DEFAULT_LAG,
    ) -> None:
        for name in (scheduler_name, lease_namespace):
            if not _NAME.fullmatch(name):
                raise AuditError(f"{name!r} is not a valid Kubernetes name")
        self._name = scheduler_name
        self._configured = configured is not None
        self._profiles = dict.fromkeys(profiles, DEFAULT)
        self._profiles.update(configured or {scheduler_name: DEFAULT})
        self._skip = set(skip)
        # Any pod of a node may have been placed by the profile that does not check.
        if any(Check.OVERCOMMIT in profile.unchecked for profile in self._profiles.values()):
            self._skip.add(Check.OVERCOMMIT)
        self._lag = lag
        self._queues = Queues(redis_url, scheduler_name) if redis_url else None
        self._source = Source(kubeconfig)
        self._recorder = Recorder(self._source, resources(lease_namespace, scheduler_name))
        self._marks: list[Fault] = []
        self._started = time.time()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        try:
            if self._queues:
                self._queues.read()  # a wrong URL must show now, not at the end of a long day
            self._recorder.start()
            self._refuse_blind_checks()
        except BaseException:
            self.close()
            raise
        self._started = time.time()

    def _refuse_blind_checks(self) -> None:
        kinds = [kind for kind in self._recorder.unreadable if set(_NEEDED_BY[kind]) - self._skip]
        if blind := {check for kind in kinds for check in _NEEDED_BY[kind]} - self._skip:
            flags = " ".join(f"--skip {check}" for check in sorted(blind))
            raise AuditError(
                f"not allowed to list {', '.join(kinds)}; grant that, or give berth audit {flags}"
            )

    def close(self) -> None:
        self._recorder.close()
        if self._queues:
            self._queues.close()

    def mark(self, kind: str, detail: str = "") -> None:
        """Put a fault on the timeline, now."""
        self._marks.append(Fault(time.time(), kind, detail))

    def progress(self) -> Progress:
        bound = unschedulable = waiting = 0
        with self._recorder.lock:
            for pod in self._recorder.read("Pod").pods.current.values():
                if pod.scheduler not in self._profiles or pod.finished:
                    continue
                if pod.node:
                    bound += 1
                elif awaits_a_node(pod):
                    unschedulable += pod.reason in REFUSALS
                    waiting += pod.reason not in REFUSALS
        return Progress(bound, unschedulable, waiting)

    def has_seen_a_pod(self) -> bool:
        """Of the audited scheduler."""
        with self._recorder.lock:
            pods = self._recorder.read("Pod").pods.versions.values()
            return any(versions[0].value.scheduler in self._profiles for versions in pods)

    def binds(self) -> list[Bind]:
        with self._recorder.lock:
            return timeline.binds(self._recorder.read("Pod"), self._profiles)

    def finish(self, settle: float = 30, at_rest: bool = True) -> Result:
        """Judge the recording. Unfinished work gets `settle` seconds before it is a violation.

        With `at_rest` false the scheduler was stopped in mid-work, so that work is not judged.
        """
        with self._recorder.lock:
            horizon = self._recorder.catch_up(_CATCH_UP_SECONDS)
            unfinished: list[Violation] = []
            end = EndState(self._recorder.history, self._profiles, None)
            if at_rest:
                end, unfinished, horizon = self._settle(time.monotonic() + settle, horizon)
            checks = BindChecks(
                self._recorder.history, self._profiles, self._lag, horizon, self._profiles
            )
            return self._result(checks, end, unfinished, at_rest)

    def _settle(self, deadline: float, horizon: int) -> tuple[EndState, list[Violation], int]:
        """Only what is wrong at every look counts, so a busy cluster can be audited too."""
        end, suspects = self._look(None, deadline)
        if not suspects:
            return end, [], horizon
        while suspects and time.monotonic() < deadline:
            time.sleep(0.25)
            end, suspects = self._look(suspects, deadline)
        horizon = self._recorder.catch_up(_CATCH_UP_SECONDS)
        end, suspects = self._look(suspects, deadline)
        return end, list(suspects.values()), horizon

    def _look(
        self, earlier: dict[object, Violation] | None, deadline: float
    ) -> tuple[EndState, dict[object, Violation]]:
        queued = self._read_queues(deadline)
        end = EndState(self._recorder.read(), self._profiles, queued)
        return end, {
            identity: found
            for identity, found in end.unfinished()
            if found.check not in self._skip and (earlier is None or identity in earlier)
        }

    def _read_queues(self, deadline: float) -> dict[str, str] | None:
        while self._queues:
            try:
                return self._queues.read()
            except AuditError:  # Redis may be failing over
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.25)
        return None

    def _result(
        self, checks: BindChecks, end: EndState, unfinished: list[Violation], at_rest: bool
    ) -> Result:
        history, ended = self._recorder.history, time.time()
        loops = EvictionLoops(history, self._profiles)
        in_sets, strays = end.gangs.check_topology()
        found = [*checks.violations, *loops.by_controller.values(), *strays]
        found += [*end.overcommitted(), *unfinished]
        violations = [each for each in found if each.check not in self._skip]
        pods, binds, gaps = self.progress(), self.binds(), timeline.gaps(history)
        leaders = timeline.leaders(history)
        judged = checks.judged | {
            Check.OVERCOMMIT: len(history.nodes.current),
            Check.EVICTION_LOOP: loops.judged,
            Check.GANG_TOPOLOGY: in_sets,
        }
        if at_rest:
            judged[Check.LOST_POD] = pods.bound + pods.unschedulable + pods.waiting
            judged[Check.WOULD_FIT] = end.tested
            judged[Check.PARTIAL_GANG] = end.gangs.judged
            judged[Check.INTENT_LEFT] = len(history.lease.current)
            if self._queues:
                judged[Check.QUEUE_LEFT] = len(history.pods.versions)
        return Result(
            ok=not violations,
            server=self._source.server,
            scheduler=self._name,
            started=self._started,
            ended=ended,
            nodes=len(history.nodes.current),
            pods=pods,
            judged={check: count for check, count in judged.items() if check not in self._skip},
            violations=violations,
            notes=[
                *checks.notes,
                *self._notes(end, gaps, at_rest),
                *self._profile_notes(violations),
            ],
            gaps=gaps,
            faults=timeline.faults(self._marks, binds, leaders, ended),
            leaders=leaders,
            binds=binds,
        )

    def _notes(self, end: EndState, gaps: list[Gap], at_rest: bool) -> Iterator[str]:
        if not self.has_seen_a_pod():
            names = " or ".join(self._profiles)
            yield f"No pod asks for the scheduler {names}. Check --scheduler-name."
        if gaps:
            relists = max(Counter(gap.kind for gap in gaps).values())
            yield (
                f"History was lost {counted(relists, 'time')}, as when the API server restarts. "
                f"{counted(sum(gap.changed for gap in gaps), 'object')} changed meanwhile, and "
                "were judged by the state that they ended in."
            )
        if kinds := self._recorder.unreadable:
            yield f"Not allowed to read {', '.join(kinds)}, so checks that need them did not run."
        if not at_rest:
            yield "The scheduler was not at rest, so pending pods were not judged."
            return
        for cause, pending in end.unjudged.items():
            yield f"{counted(pending, 'pending pod')} not tested for a fit: {cause}."
        for cause, gangs in end.gangs.unjudged.items():
            yield f"{counted(gangs, 'partly bound gang')} not blamed: {cause}."

    def _profile_notes(self, violations: list[Violation]) -> Iterator[str]:
        for name, profile in self._profiles.items():
            if profile.disabled:
                filters = ", ".join(sorted(profile.disabled))
                yield f"Rules that the profile {name} disables were not checked: {filters}."
            if profile.may_hold:
                yield (
                    f"Pending pods of the profile {name} count as lost only on an error, "
                    f"since {', '.join(profile.may_hold)} may be holding them."
                )
        if not self._configured and any(each.check == Check.WOULD_FIT for each in violations):
            yield (
                "would-fit assumed the default profile. If the scheduler has a configuration, "
                "such as a node pool or a plugin, give it with --config."
            )
