"""Carries out the engine's plan of moves, under this leader and the next.

1. The unit is nominated first, so its pods' status says where the room is being opened.
2. The plan is in the Lease before the first pod is evicted, and until the last has a replacement.
3. Pods go one at a time through the Eviction API, so a budget's refusal spares the rest.
4. A successor holds the destinations again, reports the pods that have left, and evicts the rest.

Release 0.2 passes over the record and drops it, as it does with `plan_log`'s.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from cluster.coordination.commit_log import MOVES_SHARE, CommitLog, size_of
from cluster.kube.client import ApiError, retried
from cluster.leader.reporting.evictions import Evictions, Preemptor
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from workers.engine.moving.carrier import DueMove
from workers.framework.evictions import MOVE, Grounds
from workers.model import Pod
from workers.state.moves import PlanRecord

_log = logging.getLogger("berth")
_TOO_MANY_REQUESTS = 429
_RECORD_WITHIN = 60.0
_WAIT_FOR_THE_WATCH = 2.0


class _Refused(Exception):
    """A budget's 429 looks like any other, which `retried` would repeat."""


class Mover:
    def __init__(self, services: Services, log: CommitLog, scope: Scope) -> None:
        self._services, self._cache, self._engine = services, services.cache, services.cache.engine
        self._carrier = self._engine.moves
        self._log, self._scope = log, scope
        self._evictions = Evictions(services)
        self._committed: PlanRecord | None = None
        self._evicting = False
        self._refusal: tuple[DueMove, Exception] | None = None

    def take_over(self, unit_of: Callable[[str], Iterable[Pod]]) -> None:
        """Resume an earlier leader's plan. `unit_of` gives the pods that wait with a UID's."""
        if not (record := self._log.moves):
            return
        _log.info("Resuming an earlier leader's plan of %d moves.", len(record.moves))
        self._engine.resume_moves(record, unit_of(record.preemptor))
        self._committed = record
        self._repeat(record)

    def _repeat(self, record: PlanRecord) -> None:
        """Report the pods that have left, in case the earlier leader did not live to."""
        pods = self._engine.records(Pod.kind).values()
        waiting = next((pod for pod in pods if pod.uid == record.preemptor), None)
        preemptor = Preemptor.of(waiting) if isinstance(waiting, Pod) else None
        for move in record.moves:
            pod, left_at = self._cache.evicted.get(move.uid, (None, 0.0))
            if pod and pod.evicted_by_api:
                facts = {"destination": move.destination}
                grounds = Grounds(MOVE, self._engine.queue_of(pod), facts)
                self._evictions.repeat(pod.uid, grounds, preemptor)
                if preemptor:
                    node = pod.node_name
                    self._evictions.preempted(preemptor, node, [pod], left_at, inherited=True)

    # The record

    def open_due(self) -> bool:
        """Make the log hold the engine's plan. True if that awaits a commit."""
        record, logged = self._carrier.record, self._log.moves
        if record and not (logged and logged.since == record.since) and not self._may_open(record):
            record = None
        self._log.set_moves(record)
        return record is not logged

    def send_committed(self) -> None:
        if self._committed is not self._log.moves:
            self._committed = self._log.moves
            self._cache.interrupt_wait()

    def _may_open(self, record: PlanRecord) -> bool:
        size = size_of(record)
        if size > MOVES_SHARE:
            self._carrier.give_up("the plan is too large for the Lease")
        elif not self._shows_nominations(record.preemptor):
            if time.time() > record.since + _RECORD_WITHIN:
                self._carrier.give_up("the nomination of the waiting pod could not be written")
        else:
            return self._log.has_room(size)
        return False

    def _shows_nominations(self, preemptor: str) -> bool:
        """In the watch. The log's watermark then makes a successor see them too."""
        hold, pending = self._engine.state.holds.of.get(preemptor), self._cache.pending
        return hold is not None and all(
            uid in pending and pending[uid][0].nominated_node == node
            for uid, node in hold.nodes.items()
        )

    # The evictions

    def advance(self) -> None:
        """Between cycles."""
        if self._refusal:
            self._refused(*self._refusal)
            self._refusal = None
        if self._committed and self._committed is self._carrier.record and not self._evicting:
            for move in self._carrier.due(at_most=1):
                self._evicting = True
                # An earlier leader's record names no queue.
                grounds = move.grounds._replace(queue=self._engine.queue_of(move.pod))
                self._scope.create_task(self._carry_out(move._replace(grounds=grounds)))

    def _refused(self, move: DueMove, error: Exception) -> None:
        if self._carrier.refused(move.pod.uid, str(error), by_budget=isinstance(error, _Refused)):
            _log.info("Will ask again to evict %s: %s", move.pod.key, error)
            return
        # The server's words name the other tenant's pod or budget.
        said = f": {error}" if move.pod.namespace == move.preemptor.namespace else "."
        note = f"The API server would not evict {_as_told_to(move.preemptor, move.pod)}{said}"
        self._services.events.moves_stopped(move.preemptor, note)

    async def _carry_out(self, move: DueMove) -> None:
        pod, started, unanswered = move.pod, time.time(), False

        async def evict() -> None:
            nonlocal unanswered
            try:
                await self._services.writer.evict(pod)
            except ApiError as error:
                unanswered = unanswered or error.in_doubt
                if error.status == _TOO_MANY_REQUESTS:
                    raise _Refused(str(error)) from None
                raise

        try:
            await retried(evict, attempts=3)
        except (ApiError, _Refused) as error:
            if unanswered or (isinstance(error, ApiError) and error.moved_on):
                await asyncio.sleep(_WAIT_FOR_THE_WATCH)
            if self._runs(pod):
                self._refusal = move, error
            elif unanswered:
                self._report(move, started)
        else:
            self._report(move, started)
        self._evicting = False
        self._cache.interrupt_wait()

    def _runs(self, victim: Pod) -> bool:
        pod = self._cache.pod(victim.key)
        return pod is not None and pod.uid == victim.uid and not pod.terminating

    def _report(self, move: DueMove, started: float) -> None:
        pod, waiting = move.pod, move.preemptor
        preemptor = Preemptor.of(waiting)
        self._evictions.report(pod, pod.node_name, move.grounds, preemptor)
        self._evictions.preempted(preemptor, pod.node_name, [pod], started)
        note = f"Moving {_as_told_to(waiting, pod)} from {pod.node_name} to {move.destination}."
        self._services.events.opening_room(waiting, note)


def _as_told_to(reader: Pod, pod: Pod) -> str:
    return f"pod {pod.name}" if pod.namespace == reader.namespace else "a pod of another namespace"
