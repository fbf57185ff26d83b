"""The engine's face: it follows the cluster, places batches, wakes pods and answers questions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec import structs

from workers.engine import holding, keeping
from workers.engine.admission import denial_of, limits_on, reach_of
from workers.engine.attempt import Attempts, TryOptions
from workers.engine.batch import Batch, plan
from workers.engine.batch_state import BatchState
from workers.engine.census import Census
from workers.engine.consultation import Consultations, Question, Reply
from workers.engine.decider import pre_bind
from workers.engine.decisions import (
    Asking,
    Decision,
    Evaluation,
    Failed,
    Gated,
    Placed,
    Unfinished,
    Unschedulable,
)
from workers.engine.explain import (
    Explanation,
    concluded,
    evaluate,
    explain,
    held_back,
    with_its_group,
)
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.findings import Planner
from workers.engine.gates import Gate
from workers.engine.moving.carrier import Carrier
from workers.engine.order_check import OrderCheck
from workers.engine.placing import Placer
from workers.engine.repair import guarded
from workers.engine.replies import WorkerResults
from workers.engine.state import EngineState
from workers.engine.victim_rules import group_key
from workers.engine.waking.parked import ParkedUnits
from workers.framework.calls import PluginError
from workers.framework.claim_writes import ClaimWrite, ClaimWriter
from workers.framework.extenders import deciding_for
from workers.framework.groups import GroupProgress
from workers.framework.points import Failure, Progress, Write
from workers.framework.profile import SchedulerConfig
from workers.framework.units import Unit
from workers.model import Pod, Record, ServerVersion, kubernetes_minor
from workers.state.holds import Hold, Reason, is_marked_victim
from workers.state.kept_room import KeptRoom
from workers.state.moves import PlanRecord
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
        self._parked = self._cluster.listener = ParkedUnits(self.state)
        self._holds, self._planner = self.state.holds, Planner()
        self.moves, self.census = Carrier(self.state), Census(self.state)
        self._order = OrderCheck(self.state)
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
            if pod := self.get(kind, key):
                self._planner.forget(pod.uid)
            self._pods.delete(key)
        else:
            self._cluster.store(kind, key, None)

    def set_served(self, kind: str, *, served: bool, listed: bool = True) -> None:
        self._cluster.set_served(kind, served=served, listed=listed)

    def set_time(self, now: float) -> None:
        self._cluster.set_time(now)

    def begin_term(self, now: float) -> None:
        self._cluster.set_time(now)
        self._cluster.term_began = now
        self.state.settle()  # the lanes that pods are filed in depend on the tree of queues

    @property
    def next_alarm(self) -> float:
        """When to give it the time and call `woken`, even if nothing else happens."""
        return self._cluster.next_alarm

    # Before the queue

    def gate(self, pod: Pod) -> str:
        """Why a pending pod is not yet worth trying. Ask again whenever the pod changes."""
        self.state.mend()
        if reason := self.state.gate(pod):
            self._parked.forget(pod.uid)
        return reason

    def forget_gate(self, uid: str) -> None:
        self.state.gates.forget(uid)

    def gate_of(self, uid: str) -> Gate | None:
        """What `gate` last said."""
        return self.state.gates.held.get(uid)

    def warnings(self, pod: Pod) -> list[str]:
        steps = self.state.pipelines[pod.scheduler_name].warning
        said = [step.ask(step.extension.warning, pod, self._cluster) for step in steps]
        return [str(warning) for warning in (*said, pod.tenancy.problem) if warning]

    def score_weights(self, pod: Pod, scored: Collection[str]) -> Mapping[str, int]:
        """By plugin, for a ranking with these plugins' scores. Its totals are their means."""
        return self.state.pipelines[pod.scheduler_name].weights_in(kubernetes_minor(self), scored)

    def unit_of(self, pod: Pod) -> Unit:
        """For a pending pod that holds no room and that no gate holds back."""
        return self.state.units.of(pod)

    def queue_of(self, pod: Pod) -> str:
        """The name of the queue or quota that the pod counts against, if any."""
        with suppress(PluginError), self.state.limit:
            scopes = limits_on(self.state, [pod]).values()
            return next((str(getattr(each, "name", "")) for each in scopes), "")
        return ""

    def in_queue_order(self, units: Iterable[tuple[Unit, Collection[Pod]]]) -> Iterator[Unit]:
        """Units, each given with its pods, as activeQ would hand them out. It is lazy."""
        return self.state.queue_order.sort(units)

    def regated(self, keep_going: Callable[[], bool] = _always) -> list[Pod]:
        """The pending pods whose gate or unit has changed, because other objects have."""
        state = self.state
        self.state.settle()
        changed = {pod.uid: pod for pod in state.gates.changed(keep_going)}
        for uid, unit in state.units.doubtful():
            pod = self._pods.pending.get(uid)
            if pod is None or pod.terminating or uid in self._pods.reserved:
                continue
            if uid not in state.gates.held and (self.gate(pod) or self.unit_of(pod) != unit):
                changed[uid] = pod
        return list(changed.values())

    # Deciding

    def plan(self, pods: Iterable[Pod], keep_going: Callable[[], bool] = _always) -> Batch:
        """Sort pods into classes. A pod that was never applied is applied first."""
        pods = list(pods)
        for pod in pods:
            self._pods.apply_if_new(pod)
        self.moves.catch_up()
        self.state.settle()
        self._adopt_nominations()
        return plan(self.state, pods, keep_going)

    def transactions(
        self,
        batch: Batch,
        answers: Iterable[WorkerResults] = (),
        *,
        ask_extenders: bool = False,
        from_queue: bool = False,
    ) -> Iterator[list[Decision]]:
        """Decide for each pod, or each group of pods, in turn. A caller may stop between two.

        Extenders keep state, so only the leader may ask them. For others, they do not exist.
        A batch that is `from_queue` ends early if a refusal has changed who is next.
        """
        consultations = self._consultations if ask_extenders and self.config.extenders else None
        for answer in answers:
            self.state.evaluator.learn(answer)
        placer = Placer(self.state, self._planner, self._parked, self.moves, batch, consultations)
        order = self._order if from_queue else None
        return guarded(self.state, placer.transactions(order), self._give_up)

    def _give_up(self, failure: Failed) -> None:
        self.unpark(failure.pod.uid)
        self.clear_nomination(failure.pod.uid)

    def place(
        self, batch: Batch, answers: Iterable[WorkerResults] = ()
    ) -> Iterator[Placed | Unschedulable | Failed | Gated | Unfinished]:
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
        """Hold the node for a pending pod without its status saying so."""
        if pod := self._pods.pending.get(uid):
            self._holds.begin(Hold({uid: node}, Reason.BINDING, self._cluster.priority_of(pod)))

    def resume_evictions(self, nodes: Mapping[str, str], victims: Collection[str]) -> None:
        """Adopt an earlier leader's plan: its members' nodes by UID, and its victims' UIDs.

        A victim may outlast its plan's record, and is then known by its mark.
        """
        self.state.settle()
        pending, placements = self._pods.pending, self._cluster.pods.by_uid
        if not (
            nodes := {uid: node for uid, node in nodes.items() if self.state.awaits_a_node(uid)}
        ):
            return
        pods = [pending[uid] for uid in nodes]
        ranked = [structs.replace(pod, priority=self._cluster.priority_of(pod)) for pod in pods]
        reach, residents = reach_of(self.state, pods), self._cluster.residents(nodes.values())
        leaving = [placements[uid].pod for uid in victims if uid in placements] or [
            each.pod for each in residents if is_marked_victim(each, reach, or_moved=True)
        ]
        holding.nominate(self.state, ranked, nodes, leaving)

    def resume_moves(self, record: PlanRecord, waiting: Iterable[Pod]) -> None:
        """Adopt an earlier leader's plan of moves, which is for the unit of these pods."""
        nodes = {pod.uid: pod.nominated_node for pod in waiting if pod.nominated_node}
        there = {each.pod.uid for each in self._cluster.residents(nodes.values())}
        if in_the_way := [move.uid for move in record.moves if move.uid in there]:
            self.resume_evictions(nodes, in_the_way)
        self.moves.resume(record)

    def kept_room(self) -> list[KeptRoom]:
        """For the next leader's `resume_kept_room`."""
        return keeping.kept_room(self.state)

    def resume_kept_room(self, room: KeptRoom) -> None:
        self.state.settle()
        keeping.resume(self.state, room)

    def _adopt_nominations(self) -> None:
        """Those that only the pods' status tells of become their units' holds."""
        by_unit: dict[str, dict[str, str]] = {}
        for uid in filter(self.state.awaits_a_node, sorted(self._holds.inherited)):
            unit = self.unit_of(self._pods.pending[uid])
            by_unit.setdefault(unit.key, {})[uid] = self._holds.node_of[uid]
        for nodes in by_unit.values():
            self.resume_evictions(nodes, ())

    def group_progress(self, plugin: str, name: str) -> GroupProgress | None:
        for pipeline in self.state.pipelines.values():
            for step in pipeline.groups:
                if step.name == plugin:
                    progress = step.ask(step.extension.progress, name, self._cluster)
                    return progress if isinstance(progress, GroupProgress) else None
        return None

    def status_writes(self) -> list[Write]:
        """What plugins want written to objects' status."""
        self.state.settle()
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

    def clear_nomination(self, uid: str) -> None:
        """End the hold that the pod has a part in."""
        self._holds.end(uid)

    def preemption_failed(self, uid: str) -> None:
        """Its victims no longer count as leaving. Retrying the pod is up to the caller."""
        self._holds.spare_victims(uid)

    def woken(self, keep_going: Callable[[], bool] = _always) -> list[Pod]:
        """Unpark and return pods that the changes so far could help."""
        self.moves.catch_up()
        self.state.settle()
        return self._parked.woken(keep_going)

    @property
    def has_more_to_wake(self) -> bool:
        """`woken` or `regated` was ended early."""
        return self._parked.has_work or self.state.gates.has_work

    def unpark(self, uid: str) -> None:
        self._parked.unpark(uid)

    def reset(self) -> None:
        """Forget all that this leader decided and the API server does not show."""
        self._parked = self._cluster.listener = ParkedUnits(self.state)
        self._planner = Planner()
        self.moves.forget()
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
                    if verdict or cls.error:
                        return ", ".join(verdict.reasons) if verdict else cls.error
                    denial = denial_of(self.state, [placement.pod])
                    return str(denial.rejected) if denial else None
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
                Attempts(BatchState(self.state)).decide(pod, cls, TryOptions())

    def explain(self, pod: Pod) -> Explanation:
        state = self.state
        with self._lifted(pod), state.transaction():
            found = explain(state, pod)
        if pod.node_name:
            return found
        if gate := state.gates.reason(pod):
            found = held_back(found, gate)
        elif state.awaits_a_node(pod.uid):
            with state.transaction():
                found = concluded(state, pod, with_its_group(state, pod, found))
        if found.only_waits:
            return found
        details: list[str] = []
        with self._holds.lifted(self._holders_with(pod)):  # or its queue would count them twice
            for step in state.pipelines[pod.scheduler_name].steps():
                with suppress(PluginError), state.limit:
                    said = step.call(step.extension.explain_pod, pod, self._cluster)
                    step.call(details.extend, said)
        details += [
            f"The extender {extender.url_prefix} has a say in this pod, and may decide otherwise."
            " It was not asked, since a question can change its state."
            for extender in deciding_for(pod, self.config.extenders)
        ]
        unique = tuple(dict.fromkeys(map(str, details)))
        return structs.replace(found, details=unique)

    def _holders_with(self, pod: Pod) -> list[str]:
        """Its unit's pods that hold room. Holds that were read from pods' status have one each."""
        own, gang = self._holds.of.get(pod.uid), group_key(pod)
        fellows = self._cluster.nominees.items() if gang else ()
        return [*(own.nodes if own else ()), *(u for u, p in fellows if group_key(p) == gang)]

    @contextmanager
    def _lifted(self, pod: Pod) -> Iterator[None]:
        self.state.settle()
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
