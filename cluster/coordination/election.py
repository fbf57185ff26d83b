"""Who should lead: the decisions of the election, with no I/O and no clock of its own.

Nothing here is needed for safety, which rests on the commit log. It decides how soon a dead
leader is replaced, and that a live one is left alone.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

POLL_EVERY = 0.05
_RENEWALS_PER_TTL = 8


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


class Change(NamedTuple):
    token: str | None  # the term that began, or None if one ended
    reason: str
    vacant_for: float = 0.0  # since the previous holder's last sign of life


class Election:
    def __init__(self, lock: Lock, candidate: str, ttl: float, clock: Callable[[], float]) -> None:
        self.token: str | None = None
        self._lock = lock
        self._candidate = candidate  # unique to this process
        self._ttl = ttl
        self._clock = clock
        self._terms = 0
        self._renewed_at = 0.0
        self._abstain_until = float("-inf")
        # The holder that was seen connected since our own connection last broke. When Redis
        # restarts or fails over, everyone looks disconnected and that proves nothing.
        self._witnessed = ""
        self._witnessed_at = self._expiry = 0.0

    def step(self, unfit: str | None) -> Change | None:
        """Do what is due. `unfit` says why this replica should not lead just now."""
        if self.token and self._clock() >= self._renewed_at + self._ttl:
            return self._end("the lock could not be renewed before it expired")
        if self.token and unfit:
            return self.resign(unfit)
        try:
            return self._renew(self.token) if self.token else self._campaign(unfit)
        except LockUnavailable:
            self.disconnected()
            return None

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
        self._witnessed = ""

    def _renew(self, token: str) -> Change | None:
        # The TTL is counted from before the request, as Redis may have started it that early.
        now = self._clock()
        if now - self._renewed_at < self._ttl / _RENEWALS_PER_TTL:
            return None
        if not self._lock.renew(token):
            return self._end("the lock is gone from Redis, or another replica has it")
        self._renewed_at = now
        return None

    def _campaign(self, unfit: str | None) -> Change | None:
        previous = self._witnessed
        holder = self._lock.inspect(evict=previous)
        if holder and candidate_of(holder.token) == self._candidate:
            self._lock.release(holder.token)  # from a term that we gave up, or an unanswered try
            return None
        now = self._clock()
        if holder:
            self._witnessed = holder.token if holder.connected else ""
            self._witnessed_at, self._expiry = now, now + holder.expires_in
            return None
        if unfit or now < self._abstain_until:
            return None
        self._terms += 1
        token = f"{self._candidate}.{self._terms}"
        if not self._lock.acquire(token):
            return None
        self.token, self._renewed_at, self._witnessed = token, now, ""
        if not previous:
            return Change(token, "the lock was free")
        if now >= self._expiry:
            silence = now - self._expiry + self._ttl
            return Change(token, f"{replica_of(previous)} let the lock expire", silence)
        reason = f"{replica_of(previous)} released the lock or disconnected"
        return Change(token, reason, now - self._witnessed_at)

    def _end(self, reason: str) -> Change:
        self.token = None
        return Change(None, reason)


def candidate_of(token: str) -> str:
    """A token reads `REPLICA/RANDOM.TERM`; all but the term names the process."""
    return token.rpartition(".")[0]


def replica_of(token: str) -> str:
    return token.rpartition("/")[0] or token
