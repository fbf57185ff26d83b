"""Tries one pod under its time limit, and holds room for it if it fits."""

import logging

from msgspec import structs

from workers.engine.attempt import Attempts, TryOptions
from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.consultation import Consultation, Consultations, Question
from workers.engine.decisions import Failed, Placed
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.state import EngineState
from workers.framework.calls import CheckedState, PluginError
from workers.framework.cluster_rules import FilterState
from workers.framework.points import READY, Failure, Progress, Ready, Waiting, Write
from workers.model import Pod
from workers.state.overrun import Overrun

_log = logging.getLogger("berth")


class Decider:
    def __init__(
        self,
        state: EngineState,
        consultations: Consultations | None = None,
        *,
        use_replies: bool = False,
    ) -> None:
        """Without `consultations`, it decides as if there were no extenders."""
        self.questions: dict[str, Question | None] = {}
        """By UID, what the latest tentative decision for a pod still depends on."""
        self._consultations = consultations
        self._state, self._cluster = state, state.cluster
        self._use_replies = use_replies
        self._attempts = Attempts(BatchState(state, use_replies=use_replies))
        self._as_of = self._cluster.version
        self._rejected_winners: list[str] = []

    @property
    def attempts(self) -> Attempts:
        """They follow this decider's own placements, and start afresh after any other change."""
        if self._as_of != self._cluster.version:
            self._rejected_winners += self._attempts.rejected_winners
            self._attempts = Attempts(BatchState(self._state, use_replies=self._use_replies))
            self._as_of = self._cluster.version
        return self._attempts

    def take_rejected_winners(self) -> list[str]:
        nodes = self._rejected_winners + self._attempts.rejected_winners
        self._rejected_winners, self._attempts.rejected_winners = [], []
        return nodes

    def decide(
        self, pod: Pod, cls: PodClass, options: TryOptions
    ) -> Placed | FailedAttempt | Failed | Question:
        self._state.stopwatch.start(pod)
        try:
            with self._state.limit:
                if self._consultations:
                    decision = self._consult(pod, cls, options, self._consultations.of(pod))
                else:
                    decision = self.attempts.decide(pod, cls, options)
                if isinstance(decision, Placed) and not options.holds_nothing:
                    return self._hold(decision, cls)
                return decision
        except PluginError as error:
            self._state.suspect(error)
            failure = Failed(pod, str(error), error.overran)
        except Overrun as overrun:
            failure = Failed(pod, f"deciding for the pod: {overrun}", overran=True)
        except Exception as error:
            self._state.suspect(error)
            _log.exception("Scheduling %s failed.", pod.key)
            failure = Failed(pod, f"internal error: {error!r}"[:500])
        finally:
            self._state.stopwatch.stop()
        if not (cls.error or self._state.damage):  # the work was cut off at some unknown point
            self._undo(pod)
            self._as_of = -1
        if failure.overran:  # so would the other pods of its class
            cls.error, cls.overran = failure.message, True
        return failure

    def _consult(
        self, pod: Pod, cls: PodClass, options: TryOptions, consultation: Consultation | None
    ) -> Placed | FailedAttempt | Question:
        if consultation is None:
            return self.attempts.decide(pod, cls, options)
        consultation.begin_try(tentative=options.tentative)
        decision = self.attempts.decide(pod, cls, options._replace(consultation=consultation))
        if options.tentative:
            self.questions[pod.uid] = consultation.question
        elif consultation.question:
            return consultation.question
        return decision

    def _hold(self, decision: Placed, cls: PodClass) -> Placed:
        pod, node, state = decision.pod, decision.node, self._state
        state.reserving[pod.uid] = pod
        writes: list[Write] = []
        for step in cls.pipeline.reserve:
            own_state = self._filter_state(cls, step.name)
            if asked := step.call(step.extension.reserve, pod, node, own_state, self._cluster):
                step.call(writes.extend, asked)
        state.pods.reserve(pod, node)
        self._attempts.batch.placed.append(self._cluster.pods.by_uid[pod.uid])
        self._as_of = self._cluster.version
        state.stopwatch.lap("Reserve")
        progress = pre_bind(state, pod, node)
        state.ties.last_chosen = node
        if writes or not isinstance(progress, Ready):
            return structs.replace(decision, writes=tuple(writes), waits=True)
        state.stopwatch.lap("PreBind")
        return decision

    def _filter_state(self, cls: PodClass, plugin: str) -> FilterState | None:
        for query in cls.filters:
            if query.step.name == plugin and not query.step.local:
                state = self._attempts.batch.state(query)
                state = state.state if isinstance(state, CheckedState) else state
                return state if isinstance(state, FilterState) else None
        return None

    def _undo(self, pod: Pod) -> None:
        if pod.uid in self._state.pods.reserved:
            self._state.pods.release(pod.uid)
        else:
            self._state.unreserve(pod)


def pre_bind(state: EngineState, pod: Pod, node: str) -> Ready | Waiting:
    """The first plugin's wait, if any waits. The failure of any raises `PluginError`."""
    progress: Ready | Waiting = READY
    for step in state.pipelines[pod.scheduler_name].pre_bind:
        said = step.call(step.extension.pre_bind, pod, node, state.cluster)
        if isinstance(said, Failure):
            raise PluginError(step.says(said.message))
        if said is not READY:
            step.returning(Progress, said)
            if isinstance(said, Waiting) and isinstance(progress, Ready):
                step.returning(int | float, said.timeout)
                progress = structs.replace(said, what=str(said.what), plugin=step.name)
    return progress
