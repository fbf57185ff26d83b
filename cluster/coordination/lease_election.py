"""Who should lead when the lock cannot say: the election through the Lease. No I/O, no clock.

A leader renews the Lease whether or not it has Redis. A replica without Redis contends only for a
Lease that has gone stale, so it never deposes a leader that works. A replica that wins the lock
claims the Lease regardless, so leadership moves towards Redis, and never back and forth.

As with the lock, nothing here is needed for safety.
"""

import math
from collections.abc import Callable
from typing import Protocol

from cluster.coordination.commit_log import Stored
from cluster.coordination.election import Change, Vacancy, replica_of

# In lock TTLs.
RENEW_EVERY = 0.5
DURATION = 1.5  # so that one renewal may be a whole TTL late
_WITHOUT_REDIS_AFTER = 0.5  # as long as a request for the lock may take
_UNCONFIRMED_AT_MOST = 2  # past DURATION, after which another may lead
_GAP_COUNTS_FOR = 1 / 3
_IDLE_OLD_LEADER = 15  # long, since an idle leader of release 0.2 is silent too

ASKED_TO_STEP_DOWN = "it was asked through the Lease to step down"


class LockElection(Protocol):
    """What the election through Redis shows of itself, to any thread."""

    @property
    def answered_at(self) -> float: ...

    def renewed_at(self, token: str) -> float: ...


class LeaseElection:
    def __init__(
        self, lock: LockElection, candidate: str, ttl: float, clock: Callable[[], float]
    ) -> None:
        self.token: str | None = None  # of the running term, however it was won
        self.stored: Stored | None = None
        self.holder_lives = False
        """The Lease's holder is known to be at work, and would take a free lock back."""
        self._lock, self._candidate, self._ttl, self._clock = lock, candidate, ttl, clock
        self._terms = 0
        self._observed_at = self._abstain_until = -math.inf
        self._changed_at = self._confirmed_at = self._unfit_at = clock()
        self._quiet = 0.0  # for how long the Lease has been seen to stay as it is
        self._seen_to_change = self._overruled = False
        self._asked = self._last_won = ""

    def observe(self, stored: Stored | None) -> None:
        """The API server has just shown the Lease like this. Only our own clock times it."""
        now, before = self._clock(), self.stored
        if _version(stored) == _version(before):
            self._quiet += self._counted(now - self._observed_at)
        else:
            self._quiet, self._changed_at = 0.0, now
            self._seen_to_change = before is not None
        self.stored, self._observed_at = stored, now
        self.holder_lives = bool(
            stored
            and stored.notice
            and self.is_held
            and (self._seen_to_change or stored.notice.without_redis)
        )
        if stored and stored.log.token == self.token:
            self._confirmed_at = now
            self._asked = stored.step_down or self._asked
        elif stored and before and not stored.notice and before.log.token == self._last_won:
            self._overruled = True

    @property
    def is_held(self) -> bool:
        """By a leader that renews it."""
        notice = self.stored and self.stored.notice
        return bool(notice and not notice.released and self._quiet < notice.duration)

    def began(self, token: str) -> None:
        self.token, self._confirmed_at = token, self._clock()

    def ended(self) -> None:
        self.token, self._abstain_until = None, self._clock() + self._ttl

    def step(self, unfit: str | None, pods_waited: float) -> Change | None:
        """What is due. `pods_waited` is for how long no waiting pod has had a verdict."""
        if self.token:
            reason = self._reason_to_end(self.token, unfit)
            return Change(None, reason, ended=self.token) if reason else None
        now = self._clock()
        if unfit:
            self._unfit_at = now
        if not self._is_without_redis(now) or now < self._abstain_until:
            return None
        if now - self._observed_at > self._ttl or not (reason := self._vacant(pods_waited)):
            return None
        self._terms += 1
        self._last_won = token = f"{self._candidate}.lease{self._terms}"
        vacancy = Vacancy(_version(self.stored), self.stored.log.token if self.stored else "")
        reason = f"Redis cannot be used, and {reason}"
        return Change(token, reason, now - self._changed_at, vacancy)

    def _counted(self, gap: float) -> float:
        """While we could not read the Lease, its holder may have been unable to write it."""
        return min(gap, _GAP_COUNTS_FOR * self._ttl)

    def _is_without_redis(self, now: float) -> bool:
        """A replica that has only just become fit tries the lock first."""
        return now - max(self._lock.answered_at, self._unfit_at) > _WITHOUT_REDIS_AFTER * self._ttl

    def _reason_to_end(self, token: str, unfit: str | None) -> str | None:
        now = self._clock()
        if self._asked == token:
            return ASKED_TO_STEP_DOWN
        if now - self._lock.renewed_at(token) < self._ttl:
            return None
        # Another may well lead by now, and evictions are not fenced as binds are.
        if now - self._confirmed_at > _UNCONFIRMED_AT_MOST * self._ttl:
            return "it can reach neither Redis nor the Lease"
        return unfit

    def _vacant(self, pods_waited: float) -> str:
        if self.stored is None:
            return "there is no Lease"
        holder, notice = replica_of(self.stored.log.token), self.stored.notice
        if notice is None:
            gone = self._old_leader_is_gone(pods_waited)
            return f"{holder} shows no sign of leading" if gone else ""
        if self.is_held:
            return ""
        return f"{holder} {'released' if notice.released else 'stopped renewing'} the Lease"

    def _old_leader_is_gone(self, pods_waited: float) -> bool:
        """Release 0.2 writes the Lease only to bind, so it is silent while no pod waits.

        Parked pods need a leader too. So a long silence counts, unless it has misled us before.
        """
        if min(self._quiet, pods_waited) >= DURATION * self._ttl:
            return True
        return self._quiet >= _IDLE_OLD_LEADER * self._ttl and not self._overruled


def _version(stored: Stored | None) -> str:
    return stored.resource_version if stored else ""
