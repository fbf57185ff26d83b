"""The engine: follows the cluster, and turns each decision into held room."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import structs

from workers.engine.attempt import Attempts
from workers.engine.classes import Batch, PodClass
from workers.engine.decisions import Decision, Evaluation, Failed, Placed, Unschedulable
from workers.engine.explain import Explanation, evaluate, explain
from workers.engine.judge import Judge, RuledOut
from workers.engine.parking import Parking
from workers.engine.preemption import Preemption
from workers.engine.queries import PluginError
from workers.engine.round import Answer, Round, World
from workers.framework.profile import SchedulerConfig
from workers.model import Node, Pod, Record
from workers.state.pod_index import Placement
from workers.state.shards import shard_of
from workers.state.storage import VolumeProgress
from workers.state.table import ABSENT

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.world = World(config)
        self._cluster = self.world.cluster
        self._nominations = self.world.nominations
        self._pods: dict[str, Pod] = self._cluster.objects[Pod.kind]
        self._placements = self._cluster.pods.by_uid
        self._reserved: dict[str, None] = {}
        self._pending: dict[str, Pod] = {}
        """By UID, the pods that the API server shows without a node."""
        self._preemption = Preemption(self.world)
        self._parking = Parking(self.world, self._preemption)

    # Following the watches

    def get(self, kind: str, key: str) -> Record | None:
        return self._cluster.get(kind, key)

    def records(self, kind: str) -> Mapping[str, Record]:
        return self._cluster.records(kind)

    def apply(self, record: Record) -> None:
        if isinstance(record, Pod):
            self._apply_pod(record)
        else:
            self._store(record.kind, record.key, record)

    def delete(self, kind: str, key: str) -> None:
        if kind != Pod.kind:
            self._store(kind, key, None)
        elif pod := self._pods.pop(key, None):
            self._cluster.count_term_keys(pod, -1)
            self._leave_pending(pod)
            self._unplace(pod.uid)

    def _store(self, kind: str, key: str, new: Record | None) -> None:
        old = self.get(kind, key)
        if self._cluster.store(kind, key, new):
            self._parking.record_changed(old, new)
            if kind == Node.kind and new is None:
                self.world.layout.last_removal[shard_of(key)] = self.world.table.changes.clock

    def _apply_pod(self, pod: Pod) -> None:
        old = self._pods.get(pod.key)
        if old and old.uid != pod.uid:
            self.delete(Pod.kind, pod.key)
            old = None
        self._pods[pod.key] = pod
        if pod.spec.affinity_terms or (old and old.spec.affinity_terms):
            self._count_term_keys(old, pod)

        placement = self._placements.get(pod.uid)
        if pod.node_name:
            self._leave_pending(pod)
            self._occupy(pod, pod.node_name, placement)
            return
        self._pending[pod.uid] = pod
        if placement and pod.uid in self._reserved:
            self._occupy(pod, placement.node, placement)
        elif placement:
            self._unplace(pod.uid)  # only a restored backup makes a bound pod pending again
        if old:
            self._parking.pod_updated(old, pod)
        self._sync_nomination(pod)

    def _count_term_keys(self, old: Pod | None, new: Pod) -> None:
        known = len(self._cluster.term_keys)
        self._cluster.count_term_keys(new, 1)
        if len(self._cluster.term_keys) > known:
            self._parking.term_key_added()
        if old:
            self._cluster.count_term_keys(old, -1)

    def _leave_pending(self, pod: Pod) -> None:
        uid = pod.uid
        if self._pending.pop(uid, None) or uid in self._reserved:
            self._end_reservation(uid)
            self._parking.unpark(uid)
            self._nominations.unwritten.pop(uid, None)
            self._nominations.victims.pop(uid, None)
            self._sync_nomination(pod)

    def _occupy(self, pod: Pod, node: str, placement: Placement | None) -> None:
        if placement is not None:
            old = placement.pod
            if placement.node == node and _footprint(old) == _footprint(pod):
                placement.pod = pod
                if old.started != pod.started:
                    self.world.table.changes.touch(placement.row)  # it ranks victims
                return
            self._unplace(pod.uid)
        self._cluster.place(pod, node)
        self._parking.pod_moved(pod, 1)

    def _unplace(self, uid: str) -> None:
        if placement := self._placements.get(uid):
            self._cluster.unplace(placement)
            self._parking.room_freed(placement.node)
            self._parking.pod_moved(placement.pod, -1)

    # Reservations and nominations

    def reserve(self, pod: Pod, node: str) -> None:
        """Hold room for an unbound pod until it is released, shown bound, or deleted."""
        if pod.key not in self._pods:
            self._apply_pod(pod)
        if placement := self._placements.get(pod.uid):
            if pod.uid in self._reserved and placement.node != node:
                raise ValueError(f"{pod.key} already holds room on {placement.node}")
            return
        self._reserved[pod.uid] = None
        self._occupy(self._pending.get(pod.uid, pod), node, None)
        self._parking.unpark(pod.uid)
        self._sync_nomination(pod)

    def release(self, uid: str) -> None:
        if uid in self._reserved:
            self._end_reservation(uid)
            self._unplace(uid)
            if pod := self._pending.get(uid):
                self._sync_nomination(pod)

    def _end_reservation(self, uid: str) -> None:
        self._reserved.pop(uid, None)
        for record in self._cluster.storage.forget(uid):
            self._parking.record_changed(record, None)

    def _sync_nomination(self, pod: Pod) -> None:
        """Make the pod hold the room that its status, or a newer decision, nominates it for."""
        nominations, uid = self._nominations, pod.uid
        node = nominations.unwritten.get(uid, pod.nominated_node)
        if node == pod.nominated_node:
            nominations.unwritten.pop(uid, None)
        if node and not (
            uid in self._pending
            and uid not in self._reserved
            and pod.scheduler_name in self.config.profiles
            and not (pod.terminating or pod.gated)
        ):
            node = ""
        if node or uid in nominations.node_of:
            self._parking.room_freed(nominations.set(pod, node))

    def _nominate(self, uid: str, node: str) -> None:
        if pod := self._pending.get(uid):
            self._nominations.unwritten[uid] = node
            self._nominations.victims.pop(uid, None)
            self._sync_nomination(pod)

    def clear_nomination(self, uid: str) -> None:
        self._nominate(uid, "")

    def preemption_failed(self, uid: str) -> None:
        """Its victims no longer count as leaving. Retrying the pod is up to the caller."""
        self._nominations.victims.pop(uid, None)

    def volume_progress(self, uid: str) -> VolumeProgress:
        return self._cluster.storage.progress(uid)

    def reset(self) -> None:
        """Forget all that this leader decided and the API server does not show."""
        self._parking = Parking(self.world, self._preemption)
        self._nominations.victims.clear()
        unwritten = list(self._nominations.unwritten)
        self._nominations.unwritten.clear()
        for uid in list(self._reserved):
            self.release(uid)
        for uid in unwritten:
            self._sync_nomination(self._pending[uid])

    # Deciding

    def plan(self, pods: Iterable[Pod]) -> Batch:
        """Group pods into classes. A pod that was never applied is applied first."""
        pods = list(pods)
        for pod in pods:
            if pod.key not in self._pods:
                self._apply_pod(pod)
        return self.world.planner.plan(pods)

    def place(self, batch: Batch, answers: Iterable[Answer] = ()) -> Iterator[Decision]:
        """Decide for each pod in turn. Shards that no answer covers are evaluated here."""
        answers = [answer for answer in answers if answer.batch is batch]
        last_turn = {cls: turn for turn, cls in enumerate(batch.class_of)}
        last_user = {
            query: cls
            for cls in sorted(last_turn, key=last_turn.__getitem__)
            for query in cls.filters + cls.scores
        }
        attempts, version = None, -1
        for turn, (pod, cls) in enumerate(zip(batch.pods, batch.class_of, strict=True)):
            if attempts is None or version != self._cluster.version:
                attempts = Attempts(Round(self.world, answers), self._preemption)
            decision = self._decide(pod, cls, attempts)
            batch.rejected_winners += attempts.rejected_winners
            attempts.rejected_winners, version = 0, self._cluster.version
            if turn == last_turn[cls]:
                attempts.forget(cls, [q for q in cls.filters + cls.scores if last_user[q] is cls])
            yield decision

    def _decide(self, pod: Pod, cls: PodClass, attempts: Attempts) -> Decision:
        if placement := self._placements.get(pod.uid):
            return Failed(pod, f"the pod already holds room on {placement.node}")
        try:
            if pod.gated:
                raise PluginError("the pod still has scheduling gates")
            if pod.scheduler_name not in self.config.profiles:
                raise PluginError(f"no profile is named {pod.scheduler_name!r}")
            decision = attempts.decide(pod, cls)
        except PluginError as error:
            return self._fail(pod, str(error))
        except Exception as error:
            log.exception("Scheduling %s failed", pod.key)
            self._cluster.version += 1  # so that the next pod starts from fresh state
            return self._fail(pod, f"internal error: {error!r}"[:500])
        if isinstance(decision, Unschedulable):
            self._park(decision, cls)
            return decision
        return self._hold(decision, attempts.round)

    def _fail(self, pod: Pod, message: str) -> Failed:
        self._parking.unpark(pod.uid)
        self.clear_nomination(pod.uid)
        return Failed(pod, message)

    def _hold(self, decision: Placed, round: Round) -> Placed:
        pod = decision.pod
        self.reserve(pod, decision.node)
        round.placed.append(self._placements[pod.uid])
        self.world.ties.last_chosen = decision.node
        if not decision.waits_for_volumes:
            return decision
        writes = self._cluster.storage.assume(pod.uid, decision.volume_writes)
        return structs.replace(decision, volume_writes=writes)

    def _park(self, decision: Unschedulable, cls: PodClass) -> None:
        pod = decision.pod
        if decision.nominated_node is not None:
            self._nominate(pod.uid, decision.nominated_node)
        if decision.victims:
            self._nominations.evict(pod, decision.victims)
        for rival in decision.displaced:
            self.clear_nomination(rival.uid)
            self._parking.wake(rival.uid)
        self._parking.park(decision, cls)

    def woken(self) -> list[Pod]:
        """Unpark and return the pods that changes since the last call could help."""
        return self._parking.woken()

    def unpark(self, uid: str) -> None:
        self._parking.unpark(uid)

    # Questions. A pod that holds room is judged as if it did not.

    def recheck(self, uid: str) -> str | None:
        """Why a reserved pod no longer fits its node."""
        if uid not in self._reserved:
            return "the pod holds no room"
        pod, node = self._placements[uid].pod, self._placements[uid].node
        row = self._placements[uid].row
        if self.world.table.infos[row].node is ABSENT:
            return f'node "{node}" not found'
        with self._lifted(pod):
            cls = self.world.planner.classify(pod)
            try:
                verdict = Judge(cls, Round(self.world)).verdict(row, nominees=False)
                return (
                    ", ".join(verdict.query.reasons(verdict.code)) if verdict else cls.error or None
                )
            except (RuledOut, PluginError) as error:
                return str(error)

    def evaluate(self, pod: Pod) -> Evaluation:
        """Raises `PluginError` where `place` would give `Failed`."""
        with self._lifted(pod):
            return evaluate(self.world, pod)

    def rehearse(self, pod: Pod) -> None:
        """Decide, and keep nothing but the columns that were read."""
        with self._lifted(pod):
            cls = self.world.planner.classify(pod)
            Attempts(Round(self.world), self._preemption).decide(pod, cls)

    def explain(self, pod: Pod) -> Explanation:
        with self._lifted(pod):
            return explain(self.world, self._preemption, pod)

    @contextmanager
    def _lifted(self, pod: Pod) -> Iterator[None]:
        placement = self._placements.get(pod.uid)
        if placement:
            self._cluster.unplace(placement)
        self._cluster.count_term_keys(pod, 1)
        try:
            yield
        finally:
            self._cluster.count_term_keys(pod, -1)
            if placement:
                self._cluster.place(placement.pod, placement.node)


def _footprint(pod: Pod) -> tuple[object, ...]:
    """All that the node table and the indexes hold of a placed pod."""
    return pod.spec, pod.held, pod.labels, pod.terminating, pod.priority
