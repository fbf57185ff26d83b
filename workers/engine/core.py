"""The engine's face: it follows the cluster, places batches, wakes pods and answers questions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from msgspec import structs

from workers.engine.attempt import Attempts, Terms
from workers.engine.batch import Batch, plan
from workers.engine.batch_state import BatchState
from workers.engine.consultation import Consultations, Question, Reply
from workers.engine.decider import Decider, pre_bind
from workers.engine.decisions import (
    Asking,
    Decision,
    Evaluation,
    Failed,
    Gated,
    Placed,
    Unschedulable,
)
from workers.engine.explain import Explanation, evaluate, explain, held_back, with_its_group
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.gates import Gate
from workers.engine.group_trial import Trial
from workers.engine.placing import Placer
from workers.engine.repair import guarded
from workers.engine.replies import Answer
from workers.engine.state import EngineState
from workers.engine.unschedulable import UnschedulablePods
from workers.framework.calls import PluginError, Step
from workers.framework.claim_writes import ClaimWrite, ClaimWriter
from workers.framework.extenders import deciding_for
from workers.framework.groups import GroupProgress, GroupRefusal, PodGroup, Rank
from workers.framework.points import Failure, Progress, Write
from workers.framework.profile import SchedulerConfig
from workers.framework.units import Unit
from workers.model import Pod, Record, ServerVersion
from workers.state.cluster import Cluster
from workers.state.overrun import Overrun, Unlimited
from workers.state.table import ABSENT, Change

T = TypeVar("T")


def _always() -> bool:
    return True


class Engine:
    """It has no clock. `limit` bounds one pod's work, and `keep_going` ends a run of them early."""

    def __init__(self, config: SchedulerConfig, limit: Unlimited | None = None) -> None:
        self.config = config
        self.state = EngineState(config, limit or Unlimited())
        self._cluster, self._pods = self.state.cluster, self.state.pods
        self._parked = self._cluster.listener = UnschedulablePods(self.state)
        self._consultations = Consultations(
            config.extenders, self._cluster, lambda: self._parked.events
        )

    # Following the watches

    def get(self, kind: str, key: str) -> Record | None:
        return self._cluster.get(kind, key)

    def records(self, kind: str) -> Mapping[str, Record]:
        return self._cluster.records(kind)

    def apply(self, record: Record) -> None:
        if isinstance(record, Pod):
            self._pods.apply(record)
        else:
            self._cluster.store(record.kind, record.key, record)
            if isinstance(record, ServerVersion):
                self._pods.recount()

    def delete(self, kind: str, key: str) -> None:
        if kind == Pod.kind:
            self._pods.delete(key)
        else:
            self._cluster.store(kind, key, None)

    def set_served(self, kind: str, *, served: bool) -> None:
        self._cluster.set_served(kind, served=served)

    def set_time(self, now: float) -> None:
        self._cluster.now = now

    # Before the queue

    def gate(self, pod: Pod) -> str:
        """Why a pending pod is not yet worth trying. Ask again whenever the pod changes."""
        self.state.mend()
        return self.state.gates.check(pod)

    def forget_gate(self, uid: str) -> None:
        self.state.gates.held.pop(uid, None)

    def gate_of(self, uid: str) -> Gate | None:
        """What `gate` last said."""
        return self.state.gates.held.get(uid)

    def warnings(self, pod: Pod) -> list[str]:
        steps = self.state.pipelines[pod.scheduler_name].warning
        said = [self._ask(step, step.extension.warning, pod) for step in steps]
        return [str(warning) for warning in said if warning]

    def rank(self, pod: Pod) -> Rank | None:
        """For a member of a group, the group's place in the queue."""
        for step in self.state.pipelines[pod.scheduler_name].groups:
            if isinstance(rank := self._ask(step, step.extension.rank, pod), Rank):
                return rank
        return None

    def unit_of(self, pod: Pod) -> Unit:
        """For a pending pod that holds no room and that no gate holds back."""
        key, rank = pod.uid, self.rank(pod) or Rank(pod.priority, pod.created, pod.name)
        for step in self.state.pipelines[pod.scheduler_name].groups:
            group = self._ask(step, step.extension.group_of, pod)
            if isinstance(group, PodGroup) and (len(group.members) > 1 or group.source):
                key = group.name
        return Unit(key, pod.namespace, *rank)

    def in_queue_order(self, units: Iterable[tuple[Unit, Collection[Pod]]]) -> Iterator[Unit]:
        """Units, each given with its pods, as activeQ would hand them out. It is lazy."""
        return self.state.queue_order.sort(units)

    def regated(self, keep_going: Callable[[], bool] = _always) -> list[Pod]:
        """The pods whose gate has changed or gone, because other objects have changed."""
        self.state.mend()
        return self.state.gates.changed(keep_going)

    # Deciding

    def plan(self, pods: Iterable[Pod], keep_going: Callable[[], bool] = _always) -> Batch:
        """Sort pods into classes. A pod that was never applied is applied first."""
        pods = list(pods)
        for pod in pods:
            self._pods.apply_if_new(pod)
        self.state.mend()
        return plan(self.state, pods, keep_going)

    def transactions(
        self, batch: Batch, answers: Iterable[Answer] = (), *, ask_extenders: bool = False
    ) -> Iterator[list[Decision]]:
        """Decide for each pod, or each group of pods, in turn. A caller may stop between two.

        Extenders keep state, so only the leader may ask them. For others, they do not exist.
        """
        consultations = self._consultations if ask_extenders and self.config.extenders else None
        for answer in answers:
            self.state.evaluator.learn(answer)
        placer = Placer(self.state, self._parked, batch, consultations)
        return guarded(self.state, placer.transactions(), self._give_up)

    def _give_up(self, failure: Failed) -> None:
        self.unpark(failure.pod.uid)
        self.clear_nomination(failure.pod.uid)

    def place(
        self, batch: Batch, answers: Iterable[Answer] = ()
    ) -> Iterator[Placed | Unschedulable | Failed | Gated]:
        for decisions in self.transactions(batch, answers):
            for decision in decisions:
                assert not isinstance(decision, Asking)
                yield decision

    def reply(self, question: Question, reply: Reply) -> None:
        question.consultation.record(question, reply)

    def forget_replies(self, uid: str) -> None:
        """The pod's attempt has ended without a decision."""
        self._consultations.end(uid)

    # After a decision

    def pre_bind(self, uid: str) -> Progress:
        if uid not in self._pods.reserved:
            return Failure("the pod holds no room")
        placement = self._cluster.pods.by_uid[uid]
        try:
            with self.state.limit:
                return pre_bind(self.state, placement.pod, placement.node)
        except (PluginError, Overrun) as error:
            return Failure(str(error))

    def miscount(self, uid: str) -> str:
        """Before a bind: how the sums that gave the pod its room are wrong, if they are.

        The rebuild waits for the next decision, so that the rest of a group is checked as well.
        """
        if (node := self._pods.reserved.get(uid)) is None:
            return "the pod holds no room"
        table = self.state.table
        problem = self._pods.roster.mismatch(node, table.infos[table.row_for(node)])
        self.state.damage = self.state.damage or problem
        return problem

    def reserve(self, pod: Pod, node: str) -> None:
        """Hold room that an earlier leader promised. No Reserve plugin is asked."""
        self._pods.reserve(pod, node)

    def release(self, uid: str) -> None:
        self._pods.release(uid)

    def keep_room(self, uid: str, node: str) -> None:
        """Hold the node for a pending pod as a nomination would, without its status saying so."""
        self._pods.nominate(uid, node)

    def resume_evictions(self, nodes: Mapping[str, str], victims: Collection[str]) -> None:
        """Adopt an earlier leader's plan: its members' nodes by UID, and its victims' UIDs."""
        for uid, node in nodes.items():
            self._pods.nominate(uid, node)
            if uid in self._pods.pending:
                self._pods.nominations.victims[uid] = frozenset(victims)

    def group_progress(self, plugin: str, name: str) -> GroupProgress | None:
        for pipeline in self.state.pipelines.values():
            for step in pipeline.groups:
                if step.name == plugin:
                    progress = self._ask(step, step.extension.progress, name)
                    return progress if isinstance(progress, GroupProgress) else None
        return None

    def status_writes(self) -> list[Write]:
        """What plugins want written to objects' status."""
        pipelines = self.state.pipelines.values()
        steps = {step.name: step for each in pipelines for step in each.status_writers}
        writes: list[Write] = []
        for step in steps.values():
            with suppress(PluginError), self.state.limit:
                step.call(writes.extend, step.call(step.extension.writes, self._cluster))
        return writes

    def claim_writes(self, changed: Collection[str]) -> list[ClaimWrite]:
        """The writes to ResourceClaims that have come due. `changed` are keys of claims."""
        steps = (step for pipeline in self.state.pipelines.values() for step in pipeline.reserve)
        for step in steps:
            if isinstance(step.extension, ClaimWriter):  # the profiles share what it holds
                with suppress(PluginError):
                    return list(step.call(step.extension.claim_writes, changed, self._cluster))
        return []

    def _ask(self, step: Step[Any], method: Callable[[T, Cluster], object], subject: T) -> object:
        """For answers that scheduling can do without. A failure is logged, and gives None."""
        try:
            with self.state.limit:
                return step.call(method, subject, self._cluster)
        except PluginError:
            return None

    def clear_nomination(self, uid: str) -> None:
        self._pods.nominate(uid, "")

    def preemption_failed(self, uid: str) -> None:
        """Its victims no longer count as leaving. Retrying the pod is up to the caller."""
        self._pods.nominations.victims.pop(uid, None)

    def woken(self, keep_going: Callable[[], bool] = _always) -> list[Pod]:
        """Unpark and return pods that the changes so far could help."""
        return self._parked.woken(keep_going)

    @property
    def has_more_to_wake(self) -> bool:
        """`woken` or `regated` was ended early."""
        return self._parked.has_work or self.state.gates.has_work

    def unpark(self, uid: str) -> None:
        self._parked.unpark(uid)

    def reset(self) -> None:
        """Forget all that this leader decided and the API server does not show."""
        self._parked = self._cluster.listener = UnschedulablePods(self.state)
        self._pods.forget_decisions()
        self._consultations.clear()

    # Questions. A pod that holds room is judged as if it did not.

    def recheck(self, uid: str) -> str | None:
        """Why a reserved pod no longer fits its node."""
        if uid not in self._pods.reserved:
            return "the pod holds no room"
        placement = self._cluster.pods.by_uid[uid]
        if self.state.table.infos[placement.row].node is ABSENT:
            return f'node "{placement.node}" not found'
        with self._lifted(placement.pod):
            cls = self.state.classifier().class_of(placement.pod)
            try:
                with self.state.limit:
                    runner = FilterRunner(cls, BatchState(self.state))
                    verdict = runner.verdict(placement.row, nominees=False)
                    return ", ".join(verdict.reasons) if verdict else cls.error or None
            except (PodRejected, PluginError, Overrun) as error:
                return str(error)

    def evaluate(self, pod: Pod) -> Evaluation:
        """Raises `PluginError` where `place` would give `Failed`."""
        with self._lifted(pod):
            return evaluate(self.state, pod)

    def rehearse(self, pod: Pod) -> None:
        """Filter and score, and keep nothing but the columns that were read."""
        with self._lifted(pod):
            cls = self.state.classifier().class_of(pod)
            with self.state.limit:
                Attempts(BatchState(self.state)).decide(pod, cls, Terms(post_filter=False))

    def explain(self, pod: Pod) -> Explanation:
        state = self.state
        with self._lifted(pod):
            found = explain(state, pod)
        if pod.node_name:
            return found
        if gate := state.gates.reason(pod):
            found = held_back(found, gate)
        elif state.awaits_a_node(pod.uid) and (refusal := self._group_refusal(pod)):
            found = with_its_group(found, refusal)
        details: list[str] = []
        for step in state.pipelines[pod.scheduler_name].steps():
            with suppress(PluginError), state.limit:
                step.call(details.extend, step.call(step.extension.explain_pod, pod, self._cluster))
        details += [
            f"The extender {extender.url_prefix} has a say in this pod, and may decide otherwise."
            " It was not asked, since a question can change its state."
            for extender in deciding_for(pod, self.config.extenders)
        ]
        unique = tuple(dict.fromkeys(map(str, details)))
        return structs.replace(found, details=unique)

    def _group_refusal(self, pod: Pod) -> GroupRefusal | Failed | None:
        batch = plan(self.state, [pod], _always)
        if not batch.groups:
            return None
        with self.state.transaction(), self._cluster.quietly():
            return Trial(self.state, Decider(self.state), batch, 0, only_asking=True).run()

    @contextmanager
    def _lifted(self, pod: Pod) -> Iterator[None]:
        placement = self._cluster.pods.by_uid.get(pod.uid)
        with self._cluster.quietly():
            if placement:
                self._cluster.unplace(placement)
            self._cluster.count_term_keys(pod, Change.ADD)
            try:
                yield
            finally:
                self._cluster.count_term_keys(pod, Change.REMOVE)
                if placement:
                    self._cluster.place(placement.pod, placement.node)
