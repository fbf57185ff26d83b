"""Places a batch: turns each decision into held room, a parked pod or a failure."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from workers.engine.attempt import Attempts
from workers.engine.batch import Batch, PlannedGroup
from workers.engine.batch_state import Answer, BatchState
from workers.engine.classes import PodClass
from workers.engine.decisions import Decision, Failed, Gated, Placed, Unschedulable
from workers.engine.state import EngineState
from workers.engine.unschedulable import UnschedulablePods
from workers.framework.calls import CheckedState, PluginError
from workers.framework.cluster_rules import FilterState
from workers.framework.points import READY, Failure, Progress, Ready, Waiting, Write
from workers.model import Pod
from workers.state.overrun import Overrun
from workers.state.table import Change

_log = logging.getLogger("berth")
Members = Sequence[tuple[Pod, PodClass]]


class Placer:
    """For one batch. Shards that no answer covers are evaluated here."""

    def __init__(
        self, state: EngineState, parked: UnschedulablePods, batch: Batch, answers: Iterable[Answer]
    ) -> None:
        self._state, self._parked, self._batch = state, parked, batch
        self._cluster = state.cluster
        self._answers = [answer for answer in answers if answer.batch is batch]
        self._attempts: Attempts
        self._as_of: int
        self._start_afresh()

    def transactions(self) -> Iterator[list[Decision]]:
        batch = self._batch
        pods = list(zip(batch.pods, batch.class_of, strict=True))
        last_turn = {cls: turn for turn, cls in enumerate(batch.class_of)}
        last_user = {
            query: cls
            for cls in sorted(last_turn, key=last_turn.__getitem__)
            for query in cls.filters + cls.scores
        }
        turn = 0
        while turn < len(pods):
            if self._as_of != self._cluster.version:  # the caller has changed something
                self._start_afresh()
            pod, cls = pods[turn]
            if batch.groups and (group := batch.groups.get(turn)):
                decisions = self._place_group(group, pods[turn : turn + group.size])
            else:
                decisions = [self._place(pod, cls)]
            if turn == last_turn[cls]:
                done = [query for query in cls.filters + cls.scores if last_user[query] is cls]
                self._attempts.forget(cls, done)
            self._count_rejected_winners()
            self._as_of = self._cluster.version
            turn += len(decisions)
            yield decisions

    def _start_afresh(self) -> None:
        self._attempts = Attempts(BatchState(self._state, self._answers))
        self._as_of = self._cluster.version

    def _count_rejected_winners(self) -> None:
        self._batch.rejected_winners += self._attempts.rejected_winners
        self._attempts.rejected_winners = 0

    # One pod

    def _place(self, pod: Pod, cls: PodClass) -> Decision:
        if placement := self._cluster.pods.by_uid.get(pod.uid):
            return Failed(pod, f"the pod already holds room on {placement.node}")
        if not self._state.is_ours(pod):
            return self._fail(Failed(pod, f"no profile is named {pod.scheduler_name!r}"))
        if reason := self._state.gates.check(pod):
            self._parked.unpark(pod.uid)
            return Gated(pod, reason)
        decision = self._try(pod, cls, post_filter=True)
        if isinstance(decision, Unschedulable):
            self._park(decision, cls)
        return self._fail(decision) if isinstance(decision, Failed) else decision

    def _try(
        self, pod: Pod, cls: PodClass, *, post_filter: bool
    ) -> Placed | Unschedulable | Failed:
        try:
            with self._state.limit:
                decision = self._attempts.decide(pod, cls, post_filter=post_filter)
                return self._hold(decision, cls) if isinstance(decision, Placed) else decision
        except PluginError as error:
            failure = Failed(pod, str(error), error.overran)
        except Overrun as overrun:
            failure = Failed(pod, f"deciding for the pod: {overrun}", overran=True)
        except Exception as error:
            _log.exception("Scheduling %s failed.", pod.key)
            failure = Failed(pod, f"internal error: {error!r}"[:500])
        if not cls.error:  # the work was cut off at some unknown point
            self._undo(pod)
            self._count_rejected_winners()
            self._start_afresh()
        if failure.overran:  # so would the other pods of its class
            cls.error, cls.overran = failure.message, True
        return failure

    def _hold(self, decision: Placed, cls: PodClass) -> Placed:
        pod, node, state = decision.pod, decision.node, self._state
        writes: list[Write] = []
        for step in cls.pipeline.reserve:
            own_state = self._filter_state(cls, step.name)
            asked = step.call(step.extension.reserve, pod, node, own_state, self._cluster)
            step.call(writes.extend, asked or ())
        state.pods.reserve(pod, node)
        self._attempts.batch.placed.append(self._cluster.pods.by_uid[pod.uid])
        progress = pre_bind(state, pod, node)
        state.ties.last_chosen = node
        if writes or not isinstance(progress, Ready):
            return structs.replace(decision, writes=tuple(writes), waits=True)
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

    def _fail(self, failure: Failed) -> Failed:
        self._parked.unpark(failure.pod.uid)
        self._state.pods.nominate(failure.pod.uid, "")
        return failure

    def _park(self, decision: Unschedulable, cls: PodClass) -> None:
        pods, pod = self._state.pods, decision.pod
        if decision.nominated_node is not None:
            pods.nominate(pod.uid, decision.nominated_node)
        if decision.victims:
            pods.nominations.evict(pod, decision.victims)
        for rival in decision.displaced:
            pods.nominate(rival.uid, "")
            self._parked.wake(rival.uid)
        self._parked.park(decision, cls)

    # A group

    def _place_group(self, group: PlannedGroup, members: Members) -> list[Decision]:
        decisions, refusal = self.try_group(group, members, keep=True)
        if refusal:
            plugins = frozenset([group.step.name])
            decisions = [
                decision
                if isinstance(decision, Failed)
                else Unschedulable(decision.pod, refusal, plugins, cluster_wide=True)
                for decision in decisions
            ]
        for decision, (_, cls) in zip(decisions, members, strict=True):
            if isinstance(decision, Placed):
                self._parked.unpark(decision.pod.uid)
                placement = self._cluster.pods.by_uid[decision.pod.uid]
                self._cluster.announce_move(placement, Change.ADD)
                if left := decision.pod.nominated_node:
                    self._cluster.listener.room_freed(left)
            elif isinstance(decision, Unschedulable):
                self._parked.park(decision, cls, grouped=True)
            elif isinstance(decision, Failed):
                self._fail(decision)
        return decisions

    def try_group(
        self, group: PlannedGroup, members: Members, *, keep: bool
    ) -> tuple[list[Decision], str]:
        """Each member's result, and why the group is refused, if it is.

        Only an accepted group that is to be kept leaves any trace. The members share one limit.
        """
        state, last_chosen = self._state, self._state.ties.last_chosen
        decisions: list[Decision] = []
        overrun: Failed | None = None
        with self._cluster.quietly():
            try:
                with state.limit:
                    for pod, cls in members:
                        decisions.append(decision := self._try(pod, cls, post_filter=False))
                        if isinstance(decision, Failed) and decision.overran:
                            overrun = decision
                            break
            except Overrun as error:
                overrun = Failed(members[0][0], f"deciding for {group.name}: {error}", overran=True)
            refusal = overrun.message if overrun else _refusal(group, decisions)
            if refusal or not keep:
                for pod, _ in reversed(members):
                    state.pods.release(pod.uid)
                state.ties.last_chosen = last_chosen
                self._count_rejected_winners()
                self._start_afresh()
        if overrun:
            decisions = [structs.replace(overrun, pod=pod) for pod, _ in members]
        return decisions, refusal


def _refusal(group: PlannedGroup, decisions: list[Decision]) -> str:
    fitting = sum(isinstance(decision, Placed) for decision in decisions)
    if fitting >= group.minimum:
        return ""
    needs = f"{group.name} needs {group.minimum} pods placed together"
    refused = next((d for d in decisions if not isinstance(d, Placed)), None)
    if refused is None or group.size < group.minimum:
        return f"{needs}, and only {group.size} are pending."
    return f"{needs}, and only {fitting} would fit. For {refused.pod.name}: {refused.message}"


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
