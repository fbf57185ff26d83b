"""The engine's face: it follows the cluster, places batches, wakes pods and answers questions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import structs

from workers.engine.attempt import Attempts
from workers.engine.batch import Batch, plan
from workers.engine.batch_state import Answer, BatchState
from workers.engine.decisions import Decision, Evaluation
from workers.engine.explain import Explanation, evaluate, explain
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.placing import Placer, pre_bind
from workers.engine.state import EngineState
from workers.engine.unschedulable import UnschedulablePods
from workers.framework.calls import PluginError
from workers.framework.points import Failure, Progress
from workers.framework.profile import SchedulerConfig
from workers.model import Pod, Record
from workers.state.overrun import Overrun, Unlimited
from workers.state.table import ABSENT, Change


def _always() -> bool:
    return True


class Engine:
    """It has no clock. `limit` bounds one pod's work, and `keep_going` ends a run of them early."""

    def __init__(self, config: SchedulerConfig, limit: Unlimited | None = None) -> None:
        self.config = config
        self.state = EngineState(config, limit or Unlimited())
        self._cluster, self._pods = self.state.cluster, self.state.pods
        self._parked = self._cluster.listener = UnschedulablePods(self.state)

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

    def delete(self, kind: str, key: str) -> None:
        if kind == Pod.kind:
            self._pods.delete(key)
        else:
            self._cluster.store(kind, key, None)

    # Before the queue

    def gate(self, pod: Pod) -> str:
        """Why a pending pod is not yet worth trying. Ask again whenever the pod changes."""
        return self.state.gates.check(pod)

    def forget_gate(self, uid: str) -> None:
        self.state.gates.held.pop(uid, None)

    def gate_of(self, uid: str) -> str:
        """What `gate` last said."""
        gate = self.state.gates.held.get(uid)
        return gate.reason if gate else ""

    def regated(self, keep_going: Callable[[], bool] = _always) -> list[Pod]:
        """The pods whose gate has changed or gone, because other objects have changed."""
        return self.state.gates.changed(keep_going)

    # Deciding

    def plan(self, pods: Iterable[Pod], keep_going: Callable[[], bool] = _always) -> Batch:
        """Sort pods into classes. A pod that was never applied is applied first."""
        pods = list(pods)
        for pod in pods:
            self._pods.apply_if_new(pod)
        return plan(self.state, pods, keep_going)

    def transactions(
        self, batch: Batch, answers: Iterable[Answer] = ()
    ) -> Iterator[list[Decision]]:
        """Decide for each pod, or each group of pods, in turn. A caller may stop between two."""
        return Placer(self.state, self._parked, batch, answers).transactions()

    def place(self, batch: Batch, answers: Iterable[Answer] = ()) -> Iterator[Decision]:
        for decisions in self.transactions(batch, answers):
            yield from decisions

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

    def reserve(self, pod: Pod, node: str) -> None:
        """Hold room that an earlier leader promised. No Reserve plugin is asked."""
        self._pods.reserve(pod, node)

    def release(self, uid: str) -> None:
        self._pods.release(uid)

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
                Attempts(BatchState(self.state)).decide(pod, cls, post_filter=False)

    def explain(self, pod: Pod) -> Explanation:
        with self._lifted(pod):
            found = explain(self.state, pod)
        if found.feasible and (refusal := self._group_refusal(pod)):
            found = structs.replace(found, message=refusal, feasible=0, ranking=())
        return structs.replace(found, gate="" if pod.node_name else self.state.gates.reason(pod))

    def _group_refusal(self, pod: Pod) -> str:
        if not (
            self.state.pipelines[pod.scheduler_name].groups and self.state.awaits_a_node(pod.uid)
        ):
            return ""
        batch = plan(self.state, [pod], _always)
        if not batch.groups:
            return batch.class_of[0].error
        members = list(zip(batch.pods, batch.class_of, strict=True))
        placer = Placer(self.state, self._parked, batch, ())
        return placer.try_group(batch.groups[0], members, keep=False)[1]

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
