"""Carries out the engine's plans to make room, under this leader and the next.

`plan_log` has the protocol. A plan with more victims than a record holds is carried out in parts,
and a successor finishes the part in hand. The engine then plans for what is still missing.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cluster.coordination.commit_log import PLANS_SHARE, CommitLog
from cluster.coordination.plan_log import OpenPlan, digest, in_parts
from cluster.coordination.shares import Share
from cluster.leader.binding.evictor import EvictionFailed, Evictor, Plan, gang_of
from cluster.leader.binding.waits import Waits
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.reporting.evictions import Evictions, Preemptor
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.pod_trace import trace_id
from workers.engine import Unschedulable
from workers.framework.evictions import Grounds
from workers.model import Pod

_log = logging.getLogger("berth")
_VICTIMS_NAMED = 64
_CHECK_EVERY = 0.25


@dataclass(eq=False)
class _Unwritten:
    plan: Plan
    record: OpenPlan
    written: asyncio.Future[bool]  # False if the plan was given up first
    reported: bool = False


class Preemptions:
    def __init__(
        self, services: Services, log: CommitLog, evictor: Evictor, waits: Waits, scope: Scope
    ) -> None:
        self._services, self._cache, self._engine = services, services.cache, services.cache.engine
        self._log = log
        self._evictor = evictor
        self._evictions = Evictions(services)
        self._waits = waits
        self._scope = scope
        self._share = Share(PLANS_SHARE)
        self._latest: dict[str, Plan] = {}  # by each nominee's UID
        self._stopped: deque[tuple[Plan, str]] = deque()
        self._due: list[_Unwritten] = []
        self._uncommitted: list[_Unwritten] = []
        # Records whose victims have all been deleted. They tell a successor whom to wait for.
        self._carried_out: dict[OpenPlan, Plan] = {}
        self._checked_at = 0.0

    def begin(self, refused: Sequence[tuple[Attempt, Unschedulable]]) -> None:
        """Evict the victims, if any, of one transaction. Its nominations have been noted."""
        evicting = [(attempt, each) for attempt, each in refused if each.victims]
        if not evicting:
            return
        nominees = [(attempt.pod, each.nominated_node or "") for attempt, each in evicting]
        attempt, decision = evicting[0]
        uid = attempt.pod.uid
        self._services.metrics.victims.observe(len(decision.victims))
        victims = [pod for pod in decision.victims if not self._waits.preempt(pod.uid, uid)]
        plan = Plan(Preemptor.of(attempt.pod), nominees, victims, decision.grounds)
        self._follow(plan)
        self._scope.create_task(self._carry_out(plan))

    def take_over(self, unit_of: Callable[[str], Iterable[Pod]]) -> None:
        """Finish an earlier leader's plans. `unit_of` gives the pods that wait with a UID's."""
        self._repeat_unrecorded()
        if not self._log.plans:
            return
        pods = {digest(pod.uid): pod for pod in self._engine.records(Pod.kind).values()}
        leaving = {digest(pod.uid): pod for pod, _ in self._cache.preempted()}
        for record in reversed(self._log.plans):  # a unit's latest plan is the one that counts
            recorded = record.grounds_by_digest()
            victims = [pod for each in recorded if isinstance(pod := pods.get(each), Pod)]
            evicted = [leaving[each] for each in recorded if each in leaving]
            grounds = {pod.uid: Grounds(*recorded[digest(pod.uid)]) for pod in (*victims, *evicted)}
            waiting = () if record.preemptor in self._latest else unit_of(record.preemptor)
            nominees = [(pod, pod.nominated_node) for pod in waiting if pod.nominated_node]
            names = record.namespace, record.name, record.preemptor, record.scheduler_name
            pod = pods.get(digest(record.preemptor))
            preemptor = Preemptor(*names, pod if isinstance(pod, Pod) else None)
            plan = Plan(preemptor, nominees, victims, grounds, evicted)
            for victim in evicted:
                self._evictions.repeat(victim.uid, grounds[victim.uid], preemptor)
            if len(nominees) < record.nominees:
                plan.over, plan.nominees = True, ()
            else:
                nodes = {pod.uid: node for pod, node in nominees}
                self._engine.resume_evictions(nodes, [victim.uid for victim in victims])
                self._follow(plan)
            self._evictor.adopt(plan)
            self._share.take(record, record.namespace, record.size)
            self._scope.create_task(self._resume(plan, record))

    def _repeat_unrecorded(self) -> None:
        """Report the victims that needed no record, where only one pod can have evicted them."""
        recorded = {each for record in self._log.plans for each in record.digests()}
        leaving = [pod for pod, _ in self._cache.preempted() if not pod.membership]
        nominees: dict[str, list[Pod]] = {pod.node_name: [] for pod in leaving}
        for pod, _ in self._cache.pending.values() if leaving else ():
            if pod.nominated_node in nominees and not pod.membership:
                nominees[pod.nominated_node].append(pod)
        for victim in leaving:
            above = [pod for pod in nominees[victim.node_name] if pod.priority > victim.priority]
            if len(above) == 1 and digest(victim.uid) not in recorded:
                preemptor, node = Preemptor.of(above[0]), victim.node_name
                _, left_at = self._cache.evicted.get(victim.uid, (victim, 0.0))
                if left_at >= above[0].created:
                    self._evictions.repeat(victim.uid, Grounds(), preemptor)
                    self._evictions.preempted(preemptor, node, [victim], left_at, inherited=True)

    def forget(self, uid: str) -> None:
        """The pod no longer waits for a node."""
        if plan := self._latest.pop(uid, None):
            plan.over = True

    def stopped(self) -> Iterator[tuple[str, str]]:
        """Between cycles: the UIDs of preemptors whose victims are not leaving after all.

        Each comes with the error that it should be failed with, or "" to be tried again at once.
        """
        while self._stopped:
            plan, problem = self._stopped.popleft()
            for pod, _ in plan.nominees:
                if self._latest.get(pod.uid) is plan:  # or it has left, or has another plan
                    self._engine.preemption_failed(pod.uid)
                    yield pod.uid, problem

    def _follow(self, plan: Plan) -> None:
        for pod, _ in plan.nominees:
            self.forget(pod.uid)
            self._latest[pod.uid] = plan

    # The records

    def open_due(self) -> bool:
        """Put in the log the records that there is room for. True if some now await a commit."""
        if self._carried_out and time.monotonic() - self._checked_at > _CHECK_EVERY:
            self._checked_at = time.monotonic()
            for record, plan in list(self._carried_out.items()):
                if not (self._evictor.is_wanted(plan) and any(map(self._exists, plan.victims))):
                    self._close(record)
        due, self._due = self._due, []
        for each in due:
            if not self._evictor.is_wanted(each.plan):
                each.written.set_result(False)
            elif self._make_room(each.record):
                self._share.take(each.record, each.record.namespace, each.record.size)
                self._log.open_plan(each.record)
                self._uncommitted.append(each)
            else:
                self._due.append(each)
                self._report_wait(each)
        return bool(self._uncommitted)

    def send_committed(self) -> None:
        for each in self._uncommitted:
            each.written.set_result(True)
        self._uncommitted = []

    def _make_room(self, record: OpenPlan) -> bool:
        """Victims that never stop must not hold up other plans, so their records go first.

        Those of the record's own namespace go before others', and none goes in vain.
        """
        namespace, size = record.namespace, record.size

        def fits(without: Sequence[OpenPlan] = ()) -> bool:
            freed = sum(each.size for each in without)
            return self._share.has_room(namespace, size, without) and self._log.has_room(
                size - freed
            )

        if fits():
            return True
        spare = sorted(self._carried_out, key=lambda each: each.namespace != namespace)
        if not fits(spare):
            return False
        while not fits():
            self._close(spare.pop(0))
        return True

    def _report_wait(self, unwritten: _Unwritten) -> None:
        if not unwritten.reported:
            unwritten.reported, pod = True, unwritten.plan.nominees[0][0]
            note = "Its evictions wait until earlier ones have made room in the Lease."
            _log.info("%s: %s", pod.key, note)
            self._services.events.waiting(pod, note)

    def _close(self, record: OpenPlan) -> None:
        self._carried_out.pop(record, None)
        self._share.give_back(record)
        self._log.close_plan(record)

    def _exists(self, victim: Pod) -> bool:
        return (pod := self._cache.pod(victim.key)) is not None and pod.uid == victim.uid

    async def _write(self, plan: Plan, victims: Sequence[Pod]) -> OpenPlan | None:
        """None if the plan was given up before it was in the Lease."""
        namespace, name, uid, scheduler_name, _ = plan.preemptor
        record = OpenPlan(
            namespace, uid, scheduler_name, len(plan.nominees), time.time(), name=name
        )
        record = record.evicting([(victim.uid, plan.grounds_of(victim)) for victim in victims])
        written = asyncio.get_running_loop().create_future()
        self._due.append(_Unwritten(plan, record, written))
        self._cache.interrupt_wait()
        return record if await asyncio.shield(written) else None

    # The evictions

    async def _carry_out(self, plan: Plan) -> None:
        (pod, node), started, problem = plan.nominees[0], time.time(), ""
        try:
            if await self._evictor.nominate(plan):
                described = self._describe(plan.victims) or "pods that were not bound yet"
                extra = {"trace_id": trace_id(pod.uid)}
                _log.info("Preempting %s for %s.", described, pod.key, extra=extra)
                await self._evict(plan)
            else:
                plan.over = True
        except EvictionFailed as failure:
            problem = str(failure)
        self._evictions.preempted(plan.preemptor, node, plan.evicted, started, error=problem)
        self._conclude(plan, problem)

    async def _evict(self, plan: Plan) -> None:
        if not _needs_a_record(plan):
            await self._evictor.evict(plan, plan.victims)
            return
        await self._evictor.see_nominations(plan)
        last: OpenPlan | None = None
        for victims in in_parts((gang_of(victim), victim) for victim in plan.victims):
            if last and last in self._carried_out:
                self._close(last)
            if (last := await self._write(plan, victims)) is None:
                return
            await self._evict_recorded(plan, last, victims)

    async def _resume(self, plan: Plan, record: OpenPlan) -> None:
        left = [victim for victim in plan.victims if not victim.terminating]
        if left := [each for each in left if not plan.over or gang_of(each) in plan.broken]:
            _log.info("Finishing an earlier leader's eviction of %s.", self._describe(left))
        node, problem = plan.nominees[0][1] if plan.nominees else "", ""
        try:
            await self._evict_recorded(plan, record, left)
        except EvictionFailed as failure:
            problem = str(failure)
        self._evictions.preempted(
            plan.preemptor, node, plan.evicted, record.since, error=problem, inherited=True
        )
        self._conclude(plan, problem)

    async def _evict_recorded(self, plan: Plan, record: OpenPlan, victims: Sequence[Pod]) -> None:
        try:
            await self._evictor.evict(plan, victims)
        except EvictionFailed:
            self._scope.create_task(self._finish_broken_gangs(plan, record, victims))
            raise
        if self._evictor.is_wanted(plan):
            self._carried_out[record] = plan
        else:
            self._close(record)

    async def _finish_broken_gangs(
        self, plan: Plan, record: OpenPlan, victims: Sequence[Pod]
    ) -> None:
        await self._evictor.finish_broken_gangs(plan, victims)
        self._close(record)

    def _conclude(self, plan: Plan, problem: str) -> None:
        if problem or not self._evictor.is_wanted(plan):
            plan.over = True
            self._stopped.append((plan, problem))  # a cycle may be under way
            self._cache.interrupt_wait()

    def _describe(self, victims: Sequence[Pod]) -> str:
        named = (f"{pod.key} on {self._evictor.node_of(pod)}" for pod in victims[:_VICTIMS_NAMED])
        more = len(victims) - _VICTIMS_NAMED
        return ", ".join(named) + (f" and {more} more" if more > 0 else "")


def _needs_a_record(plan: Plan) -> bool:
    """A lone pod's one victim is known by its mark, if that is of lower priority on the node.

    The mark does not say why, so priority must be all that there is to say.
    """
    if len(plan.nominees) > 1 or len(plan.victims) > 1:
        return True
    pod, node = plan.nominees[0]
    return any(
        victim.node_name != node
        or plan.grounds_of(victim) != Grounds()
        or victim.priority >= pod.priority
        or bool(victim.membership or pod.membership)
        or (victim.terminating and not victim.preempted)
        for victim in plan.victims
    )
