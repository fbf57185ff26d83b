"""Where pods that are slow to decide wait, so that the others need not wait behind them.

A namespace is slow for a while after one of its pods overran its time, or after its pods used up
two batches in a row with hardly any decided. Its pods then leave the queue for this lane, and are
tried in batches of their own: when no other pod waits, and otherwise once a second.
"""

import heapq
import logging
import time

from cachetools import TTLCache

from cluster.coordination.queues import History, ticket_for
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOW_FOR = 5.0
_TURN_EVERY = 1.0
_HARDLY_ANY = 10


class SlowLane:
    def __init__(self) -> None:
        self.pods: dict[str, History] = {}  # by UID
        self._order: list[tuple[str, str]] = []  # a heap of ticket and UID
        self._slow: TTLCache[str, bool] = TTLCache(maxsize=4096, ttl=_SLOW_FOR)
        self._suspect = ""
        self._turn_at = 0.0

    def mark(self, namespace: str) -> None:
        if namespace not in self._slow:
            _log.info("Pods in namespace %s are slow to decide, so others go first.", namespace)
        self._slow[namespace] = True

    def note_batch(self, decided: int, slowest_namespace: str, *, ran_out: bool) -> None:
        suspect = slowest_namespace if ran_out and decided < _HARDLY_ANY else ""
        if suspect and (suspect == self._suspect or suspect in self._slow):
            self.mark(suspect)
        self._suspect, self._turn_at = suspect, self._turn_at or time.monotonic()

    def admit(self, pod: Pod, history: History) -> bool:
        """Take the pod, if it is likely to be slow. Its history tells a new leader so."""
        if not (history.overran or pod.namespace in self._slow):
            return False
        self.pods[pod.uid] = history
        heapq.heappush(self._order, (ticket_for(pod), pod.uid))
        return True

    @property
    def overdue(self) -> bool:
        return bool(self._turn_at) and time.monotonic() - self._turn_at > _TURN_EVERY

    def take(self, limit: int) -> list[tuple[str, History]]:
        """In queue order."""
        taken: list[tuple[str, History]] = []
        while self._order and len(taken) < limit:
            _, uid = heapq.heappop(self._order)
            if history := self.pods.pop(uid, None):  # unless the pod has left since
                taken.append((uid, history))
        self._turn_at = 0.0  # counted from the end of this batch
        return taken
