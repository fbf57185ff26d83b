"""How many intents may be open, and whose.

The window holds `--max-intents`. A namespace is slow while one of its intents is overdue. Its
intents then leave the window for an allowance of its own, and its further pods wait in a side lane
until that has room. So neither its binds nor its backlog stand in another namespace's way.
"""

import logging
import time
from collections import Counter
from collections.abc import Container, Mapping

from cachetools import TTLCache

from cluster.coordination.commit_log import CommitLog, Intent
from cluster.queue.units import Entry
from workers.state.containers import SetsByKey, add_count

_log = logging.getLogger("berth")

# An allowance, in windows: for one slow namespace, and for all of them together. A slow bind stays
# open for long, so it takes more of them to keep up a rate. But each needs room in the Lease.
_ONE_NAMESPACE = 1.5
_ALL_NAMESPACES = 3
_LEAST_ALLOWANCE = 8  # intents, so that every namespace gets on
_DELEGATED = 128  # intents. They are outside the window, which a slow extender would fill.
_LANE = "binds/"  # and the namespace
_TOP_UP_EVERY = 0.25
_REPORT_EVERY = 60.0


class Window:
    def __init__(self, log: CommitLog, size: int) -> None:
        self.size = size
        self._log = log
        # Inherited intents are not among these, or a takeover would wait for them to be given up.
        self._own: set[str] = set()
        self._open: Counter[str] = Counter()  # by namespace
        self._overdue: SetsByKey[str, str] = SetsByKey()  # pod UIDs, by slow namespace
        self._topped_up_at = 0.0
        self._reported: TTLCache[str, bool] = TTLCache(maxsize=1024, ttl=_REPORT_EVERY)

    @property
    def free(self) -> int:
        in_slow_namespaces = sum(self._open[namespace] for namespace in self._overdue)
        return self.size - len(self._own) + in_slow_namespaces

    @property
    def overdue(self) -> int:
        return sum(len(uids) for uids in self._overdue.values())

    @property
    def free_for_delegated(self) -> int:
        return _DELEGATED - len(self._log.delegated)

    def free_for(self, namespace: str) -> int:
        if namespace in self._overdue:
            return self._allowance() - self._open[namespace]
        return self.free

    def open(self, intent: Intent) -> None:
        self._log.add(intent)
        self._own.add(intent.uid)
        self._open[intent.namespace] += 1
        if intent.namespace in self._overdue:
            self._topped_up_at = time.monotonic()

    def closed(self, intent: Intent) -> None:
        if intent.uid not in self._own:
            return
        self._own.remove(intent.uid)
        namespace = intent.namespace
        add_count(self._open, namespace, -1)
        self._overdue.remove(namespace, intent.uid)

    def mark_overdue(self, intent: Intent) -> None:
        """The API server is slow to answer its bind or its fence, or refuses both."""
        if intent.uid in self._own:
            self._overdue.add(intent.namespace, intent.uid)

    def holding_up(self, lanes: Container[str]) -> str:
        """A slow namespace whose lane is among these."""
        return next((name for name in self._overdue if _LANE + name in lanes), "")

    # What the queue calls.

    def lane_for(self, entry: Entry) -> str:
        return _LANE + entry.unit.namespace if entry.unit.namespace in self._overdue else ""

    def allowance(self, lane: str, waiting: Mapping[str, int], count: int) -> int | None:
        if not lane.startswith(_LANE):
            return None
        namespace, others = lane.removeprefix(_LANE), sum(waiting.values()) - waiting[lane]
        part = count - min(others, count // 2)  # half of the batch is for others, if they need it
        free = self.free_for(namespace)
        if free <= 0 and namespace in self._overdue and namespace not in self._reported:
            self._reported[namespace] = True
            _log.info("Binds in namespace %s are slow, so its other pods wait for them.", namespace)
        # Topping an allowance up as each bind lands would cost a write of the Lease a pod.
        patient = time.monotonic() - self._topped_up_at < _TOP_UP_EVERY
        return 0 if patient and free < min(waiting[lane], part) else min(free, part)

    def _allowance(self) -> int:
        least = min(_LEAST_ALLOWANCE, self.size)
        if self._log.half_full:  # the rest of the Lease is kept for the window
            return least
        share = _ALL_NAMESPACES * self.size // len(self._overdue)
        return max(least, min(share, int(_ONE_NAMESPACE * self.size)))
