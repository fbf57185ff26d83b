"""Runs the election on a thread of its own, so that renewal never waits behind scheduling."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from cluster.coordination.election import POLL_EVERY, Change, Election, LockUnavailable, Vacancy
from cluster.coordination.lock import STEP_DOWN, RedisLock
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage

_STEP_EVERY = 0.05  # for a leader, and while Redis is away


class Elector(threading.Thread):
    """The functions that it is given are called on this thread."""

    def __init__(
        self,
        *,
        address: RedisAddress,
        keys: Keys,
        candidate: str,
        ttl: float,
        outage: Outage,
        unfit: Callable[[], str | None],
        on_change: Callable[[Change], None],
        vetoed: Callable[[], bool] = lambda: False,
        holder_lives: Callable[[], bool] = lambda: False,
        on_new_holder: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(name="elector", daemon=True)
        self._lock = RedisLock(address.client(ttl / 2), keys, candidate, ttl, outage, vetoed)
        self.election = Election(self._lock, candidate, ttl, time.monotonic)
        self._unfit = unfit
        self._holder_lives = holder_lives
        self._on_change = on_change
        self._on_new_holder = on_new_holder
        # Not a SimpleQueue: it waits for ever if a signal comes past its timeout, after a pause.
        self._orders: queue.Queue[Callable[[], None]] = queue.Queue()
        self._stopping = False

    @property
    def failure(self) -> str:
        """Why the lock cannot be used just now, if it cannot."""
        return self._lock.failure

    @property
    def warning(self) -> str:
        return self._lock.warning

    def adopt(self, token: str, vacancy: Vacancy) -> None:
        self._orders.put(partial(self.election.adopt, token, vacancy))

    def resign(self, token: str, reason: str) -> None:
        self._orders.put(partial(self._resign, token, reason))

    def stop(self) -> None:
        self._stopping = True
        self._orders.put(lambda: None)

    def run(self) -> None:
        while not self._stopping:
            holder = self.election.last_holder
            self._report(self.election.step(self._unfit(), self._holder_lives()))
            if holder not in ("", self.election.last_holder):
                self._on_new_holder()
            self._wait()
        self._report(self.election.resign("this replica is shutting down"))
        self._lock.close()

    def _wait(self) -> None:
        """A standby listens for the lock's release, and a leader for a reason to resign."""
        leading = self.election.token
        patience = _STEP_EVERY
        try:
            message = self._lock.listen(0 if leading else POLL_EVERY)
            if not leading:
                patience = 0
            elif message == STEP_DOWN + leading:
                self._resign(leading, "it was asked to step down")
        except LockUnavailable:
            self.election.disconnected()
        with contextlib.suppress(queue.Empty):
            while True:
                self._orders.get(timeout=patience)()
                patience = 0

    def _resign(self, token: str, reason: str) -> None:
        if token == self.election.token:
            self._report(self.election.resign(reason))

    def _report(self, change: Change | None) -> None:
        if change is not None:
            self._on_change(change)
