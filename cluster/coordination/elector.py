"""Runs the election on a thread of its own, so that renewal never waits behind scheduling."""

import queue
import secrets
import threading
import time
from collections.abc import Callable

from cluster.coordination.election import POLL_EVERY, Change, Election, LockUnavailable
from cluster.coordination.lock import STEP_DOWN, RedisLock
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage


class Elector(threading.Thread):
    """`unfit` and `on_change` are called on this thread."""

    def __init__(
        self,
        *,
        address: RedisAddress,
        keys: Keys,
        replica_id: str,
        ttl: float,
        outage: Outage,
        unfit: Callable[[], str | None],
        on_change: Callable[[Change], None],
    ) -> None:
        super().__init__(name="elector", daemon=True)
        candidate = f"{replica_id}/{secrets.token_hex(8)}"
        self._lock = RedisLock(address.client(ttl / 2), keys, candidate, ttl, outage)
        self._election = Election(self._lock, candidate, ttl, time.monotonic)
        self._unfit = unfit
        self._on_change = on_change
        # Not a SimpleQueue: it waits for ever if a signal comes past its timeout, after a pause.
        self._resignations: queue.Queue[tuple[str | None, str]] = queue.Queue()
        self._stopping = False

    @property
    def failure(self) -> str:
        """Why the lock cannot be used just now, if it cannot."""
        return self._lock.failure

    @property
    def warning(self) -> str:
        return self._lock.warning

    def resign(self, token: str, reason: str) -> None:
        self._resignations.put((token, reason))

    def stop(self) -> None:
        self._stopping = True
        self._resignations.put((None, ""))

    def run(self) -> None:
        while not self._stopping:
            self._report(self._election.step(self._unfit()))
            self._wait()
        self._report(self._election.resign("this replica is shutting down"))
        self._lock.close()

    def _wait(self) -> None:
        """A standby listens for the lock's release, and a leader for a reason to resign."""
        leading = self._election.token
        try:
            message = self._lock.listen(0 if leading else POLL_EVERY)
            if leading and message == STEP_DOWN + leading:
                self._report(self._election.resign("it was asked to step down"))
            if not leading:
                return
        except LockUnavailable:
            self._election.disconnected()
        try:
            token, reason = self._resignations.get(timeout=POLL_EVERY)
        except queue.Empty:
            return
        if token and token == self._election.token:
            self._report(self._election.resign(reason))

    def _report(self, change: Change | None) -> None:
        if change is not None:
            self._on_change(change)
