"""Carries out the engine's plans to make room, and says which of them stopped short."""

from collections import deque
from collections.abc import Iterator, Sequence

from cluster.leader.binding.evictor import EvictionFailed, Evictor, Nominee
from cluster.leader.binding.waits import Waits
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from workers.engine import Unschedulable
from workers.model import Pod


class Preemptions:
    def __init__(self, services: Services, evictor: Evictor, waits: Waits, scope: Scope) -> None:
        self._services = services
        self._evictor = evictor
        self._waits = waits
        self._scope = scope
        self._latest: dict[str, Attempt] = {}  # each pod's latest attempt that chose victims
        self._stopped: deque[tuple[Attempt, str]] = deque()

    def begin(self, refused: Sequence[tuple[Attempt, Unschedulable]]) -> None:
        """Evict the victims, if any, of one transaction. Its nominations have been noted."""
        evicting = [(attempt, each) for attempt, each in refused if each.victims]
        if not evicting:
            return
        nominees = [(attempt, each.nominated_node or "") for attempt, each in evicting]
        preemptor, victims = evicting[0][0].pod.uid, evicting[0][1].victims
        self._services.metrics.victims.observe(len(victims))
        victims = tuple(pod for pod in victims if not self._waits.preempt(pod.uid, preemptor))
        self._latest.update({attempt.pod.uid: attempt for attempt, _ in nominees})
        self._scope.create_task(self._evict(nominees, victims))

    def forget(self, uid: str) -> None:
        """The pod no longer waits for a node."""
        self._latest.pop(uid, None)

    def stopped(self) -> Iterator[tuple[Attempt, str]]:
        """Between cycles: the preemptors whose victims are not leaving after all.

        Each comes with the error that it should be failed with, or "" to be tried again at once.
        """
        while self._stopped:
            attempt, problem = self._stopped.popleft()
            uid = attempt.pod.uid
            if self._latest.get(uid) is attempt:  # or it has left, or chosen other victims since
                self._services.cache.engine.preemption_failed(uid)
                yield attempt, problem

    async def _evict(self, nominees: list[Nominee], victims: tuple[Pod, ...]) -> None:
        problem = ""
        try:
            if await self._evictor.evict(nominees, victims):
                return
        except EvictionFailed as failure:
            problem = str(failure)
        # A cycle may be under way.
        self._stopped.extend((attempt, problem) for attempt, _ in nominees)
        self._services.cache.interrupt_wait()
