"""Who should lead: the decisions of the election, with no I/O and no clock of its own.

Nothing here is needed for safety, which rests on the commit log. It decides how soon a dead
leader is replaced, and that a live one is left alone. A term outlasts an outage of Redis, and takes
the lock back afterwards; `lease_election` decides meanwhile.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

POLL_EVERY = 0.02  # a standby learns of a leader's death only by asking
_RENEWALS_PER_TTL = 8  # so that a pause of most of a TTL does not cost the lock
LOCK_GONE = "the lock is gone from Redis, or another replica has it"


class Holder(NamedTuple):
    token: str
    connected: bool  # Redis still has the holder's subscription
    expires_in: float


class LockUnavailable(Exception):
    """No answer from Redis. The request may have taken effect."""


class Lock(Protocol):
    def inspect(self, evict: str) -> Holder | None:
        """The holder, after removing the lock if it is `evict`'s and that one has disconnected."""

    def acquire(self, token: str) -> bool: ...
    def renew(self, token: str) -> bool: ...
    def release(self, token: str) -> None: ...


class Vacancy(NamedTuple):
    """The Lease that was found stale. Both parts are empty if there was none."""

    resource_version: str
    token: str


class Change(NamedTuple):
    token: str | None  # the term that began, or None if one ended
    reason: str
    vacant_for: float = 0.0  # since the previous holder's last sign of life
    vacancy: Vacancy | None = None  # if the term was won through the Lease
    ended: str = ""  # the token of the term that ended


class Election:
    def __init__(self, lock: Lock, candidate: str, ttl: float, clock: Callable[[], float]) -> None:
        self.token: str | None = None
        self.last_holder = ""  # the latest token that the lock was seen to have
        self.answered_at = -math.inf  # when Redis last served a whole step
        self._lock = lock
        self._candidate = candidate  # unique to this process
        self._ttl = ttl
        self._clock = clock
        self._terms = 0
        self._renewal = ("", -math.inf)  # one value, since other threads read it
        self._interrupted = False  # Redis has failed to answer since then
        self._superseded = ""  # the term from which this one took the Lease
        self._abstain_until = self._defer_until = -math.inf
        # The holder that was seen connected since our own connection last broke. When Redis
        # restarts or fails over, everyone looks disconnected and that proves nothing.
        self._witnessed = ""
        self._witnessed_at = self._expiry = 0.0

    def renewed_at(self, token: str) -> float:
        """When that term last made sure of the lock."""
        holder, at = self._renewal
        return at if holder == token else -math.inf

    def step(self, unfit: str | None, holder_lives: bool = False) -> Change | None:
        """Do what is due. `unfit` says why this replica should not lead just now.

        `holder_lives` says that a leader is renewing the Lease.
        """
        if self.token and unfit:
            return self.resign(unfit)
        try:
            change = self._renew(self.token) if self.token else self._campaign(unfit, holder_lives)
        except LockUnavailable:
            self.disconnected()
            return None
        self.answered_at = self._clock()
        return change

    def adopt(self, token: str, vacancy: Vacancy) -> None:
        """Take the lock for a term that was won through the Lease, as soon as that is possible."""
        if self.token is None:
            self.token, self._superseded = token, vacancy.token

    def resign(self, reason: str) -> Change | None:
        """Give up the lock, and leave it to the others for one TTL."""
        if self.token is None:
            return None
        try:
            self._lock.release(self.token)
        except LockUnavailable:
            self.disconnected()
        self._abstain_until = self._clock() + self._ttl
        return self._end(reason)

    def disconnected(self) -> None:
        self._witnessed, self._interrupted = "", True
        self._defer_until = self._clock() + self._ttl

    def _renew(self, token: str) -> Change | None:
        # The TTL is counted from before the request, as Redis may have started it that early.
        now = self._clock()
        age = now - self.renewed_at(token)
        if age < self._ttl / _RENEWALS_PER_TTL and not self._interrupted:
            return None
        if not self._lock.renew(token):
            expired = self._clock() - self.renewed_at(token) >= self._ttl
            if not (expired or self._interrupted):
                return self._end(LOCK_GONE)  # somebody removed it
            if holder := self._lock.inspect(evict=""):
                return self._end(LOCK_GONE) if self._is_rival(holder.token) else None
            if not self._lock.acquire(token):
                return None
        self._renewal, self._interrupted = (token, now), False
        return None

    def _is_rival(self, token: str) -> bool:
        """A term that has lost the Lease to this one is over, though its lock may linger."""
        return token not in (self.token, self._superseded)

    def _defers(self, holder_lives: bool) -> bool:
        """After an outage, a free lock is left for one TTL to a leader that has come through it."""
        return holder_lives and not self._witnessed and self._clock() < self._defer_until

    def _campaign(self, unfit: str | None, holder_lives: bool) -> Change | None:
        previous = self._witnessed
        holder = self._lock.inspect(evict=previous)
        if holder and candidate_of(holder.token) == self._candidate:
            self._lock.release(holder.token)  # from a term that we gave up, or an unanswered try
            return None
        now = self._clock()
        if holder:
            self.last_holder = holder.token
            self._witnessed = holder.token if holder.connected else ""
            self._witnessed_at, self._expiry = now, now + holder.expires_in
            return None
        if unfit or now < self._abstain_until or self._defers(holder_lives):
            return None
        self._terms += 1
        token = f"{self._candidate}.{self._terms}"
        if not self._lock.acquire(token):
            return None
        self.token, self._renewal, self._interrupted = token, (token, now), False
        self.last_holder, self._witnessed, self._superseded = token, "", ""
        if not previous:
            return Change(token, "the lock was free")
        if now >= self._expiry:
            silence = now - self._expiry + self._ttl
            return Change(token, f"{replica_of(previous)} let the lock expire", silence)
        reason = f"{replica_of(previous)} released the lock or disconnected"
        return Change(token, reason, now - self._witnessed_at)

    def _end(self, reason: str) -> Change:
        ended, self.token = self.token, None
        return Change(None, reason, ended=ended or "")


def candidate_of(token: str) -> str:
    """A token reads `REPLICA/RANDOM.TERM`; all but the term names the process."""
    return token.rpartition(".")[0]


def replica_of(token: str) -> str:
    return token.rpartition("/")[0] or token
