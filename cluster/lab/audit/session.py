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
from cluster.lab.audit.queues import Queues
from cluster.lab.audit.recorder import Recorder
from cluster.lab.audit.result import Bind, Check, Fault, Gap, Progress, Result, Violation, counted
from cluster.lab.audit.source import AuditError, Source, resources

DEFAULT_LAG = 15.0
_CATCH_UP_SECONDS = 60
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


class Audit:
    """Audits the pods of `scheduler_name`, and of its further `profiles`. It only ever reads."""

    def __init__(
        self,
        kubeconfig: Path | None,
        scheduler_name: str = "berth",
        lease_namespace: str = "kube-system",
        redis_url: str | None = None,
        *,
        profiles: Collection[str] = (),
        skip: Collection[Check] = (),
        lag: float = DEFAULT_LAG,
    ) -> None:
        for name in (scheduler_name, lease_namespace):
            if not _NAME.fullmatch(name):
                raise AuditError(f"{name!r} is not a valid Kubernetes name")
        self._name = scheduler_name
        self._schedulers = {scheduler_name, *profiles}
        self._skip = set(skip)
        self._lag = lag
        self._source = Source(kubeconfig)
        self._queues = Queues(redis_url, scheduler_name) if redis_url else None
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
        except BaseException:
            self.close()
            raise
        self._started = time.time()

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
                if pod.scheduler not in self._schedulers or pod.finished:
                    continue
                if pod.node:
                    bound += 1
                elif awaits_a_node(pod):
                    unschedulable += pod.reason == "Unschedulable"
                    waiting += pod.reason != "Unschedulable"
        return Progress(bound, unschedulable, waiting)

    def binds(self) -> list[Bind]:
        with self._recorder.lock:
            return timeline.binds(self._recorder.read("Pod"), self._schedulers)

    def finish(self, settle: float = 30, at_rest: bool = True) -> Result:
        """Judge the recording. Unfinished work gets `settle` seconds before it is a violation.

        With `at_rest` false the scheduler was stopped in mid-work, so that work is not judged.
        """
        with self._recorder.lock:
            horizon = self._recorder.catch_up(_CATCH_UP_SECONDS)
            unfinished: list[Violation] = []
            end = EndState(self._recorder.history, self._schedulers, None)
            if at_rest:
                end, unfinished, horizon = self._settle(time.monotonic() + settle, horizon)
            checks = BindChecks(self._recorder.history, self._schedulers, self._lag, horizon)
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
        end = EndState(self._recorder.read(), self._schedulers, queued)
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
        found = [*checks.violations, *end.overcommitted(), *unfinished]
        violations = [each for each in found if each.check not in self._skip]
        pods, binds, gaps = self.progress(), self.binds(), timeline.gaps(history)
        leaders = timeline.leaders(history)
        judged = checks.judged | {Check.OVERCOMMIT: len(history.nodes.current)}
        if at_rest:
            judged[Check.LOST_POD] = pods.bound + pods.unschedulable + pods.waiting
            judged[Check.WOULD_FIT] = max(0, pods.unschedulable - end.unjudged)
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
            notes=[*checks.notes, *self._notes(end, gaps, at_rest)],
            gaps=gaps,
            faults=timeline.faults(self._marks, binds, leaders, ended),
            leaders=leaders,
            binds=binds,
        )

    def _notes(self, end: EndState, gaps: list[Gap], at_rest: bool) -> Iterator[str]:
        pods = self._recorder.history.pods.versions.values()
        if not any(versions[0].value.scheduler in self._schedulers for versions in pods):
            yield f"No pod asks for the scheduler {self._name}. Check --scheduler-name."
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
        elif end.unjudged:
            yield (
                f"{counted(end.unjudged, 'pending pod')} not tested for a fit: "
                "their volumes are unbound, or not CSI volumes."
            )
