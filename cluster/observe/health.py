"""Whether this replica is alive, ready, and fit to lead.

The loop writes the observations; the elector's and the probes' threads read the verdicts.
"""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

TICK_EVERY = 0.1
_WEDGED_AFTER = 30.0
_PAUSES_KEPT = 1000

# In lock TTLs.
_LOOP_STALLED_AFTER = 2
_API_SILENT_AFTER = 1
_WRITE_OR_WATCH_STALLED_AFTER = 2.5
_SLOW_PROBE_REMEMBERED_FOR = 2

_log = logging.getLogger("berth")


@dataclass
class Health:
    """All times are monotonic."""

    lock_ttl: float
    synced: bool = False
    ticked_at: float = field(default_factory=time.monotonic)
    api_heard_at: float = field(default_factory=time.monotonic)
    probe_slow_at: float = float("-inf")  # when a probe of the API server was last late or failing
    writing_since: float | None = None
    watch_stale_since: float | None = None
    redis_veto: str = ""  # why the Redis that answers must not be used
    others_fit_since: dict[str, float] = field(default_factory=dict)
    barred: str = ""  # why this replica must not lead, however the others are
    _bars: dict[str, str] = field(default_factory=dict)
    _pauses: tuple[tuple[float, float], ...] = ()  # when the loop was blocked: start, end

    def tick(self, now: float) -> None:
        blocked_from = self.ticked_at + 2 * TICK_EVERY
        if now > blocked_from:
            self._pauses = (*self._pauses[-_PAUSES_KEPT:], (blocked_from, now))
        self.ticked_at = now

    def waited(self, since: float | None) -> float:
        """How long the loop has been free to hear an answer. Its own busy time is not counted."""
        if since is None:
            return 0.0
        blocked = sum(end - max(start, since) for start, end in self._pauses if end > since)
        return max(0.0, self.ticked_at - since - blocked)

    def bar(self, check: str, reason: str) -> None:
        """Keep this replica from leading until that check calls `lift`."""
        if self._bars.get(check) != reason:
            _log.warning("Will not lead while %s.", reason)
        self._bars[check] = reason
        self.barred = next(iter(self._bars.values()))

    def lift(self, check: str) -> None:
        self._bars.pop(check, None)
        self.barred = next(iter(self._bars.values()), "")

    def note_fit(self, replicas: Iterable[str]) -> None:
        """The other replicas that would do better than this one, should it be in trouble."""
        now = time.monotonic()
        self.others_fit_since = {name: self.others_fit_since.get(name, now) for name in replicas}

    def wedged(self) -> str | None:
        silence = time.monotonic() - self.ticked_at
        if silence > _WEDGED_AFTER:
            return f"the event loop has not run for {silence:.0f} s"
        return None

    def unready(self) -> str | None:
        """Redis plays no part: restarting or unlisting replicas would not bring it back."""
        return self.wedged() or (None if self.synced else "it is still listing the cluster")

    def unfit(self) -> str | None:
        """Why this replica should not lead.

        Trouble with the API server counts only if another replica has had none for a whole TTL.
        When the server is slow or away for everyone, changing leaders helps nobody.
        """
        if reason := self._unable():
            return reason
        now = time.monotonic()
        if now - min(self.others_fit_since.values(), default=now) >= self.lock_ttl:
            return self._api_trouble(patience=self.lock_ttl)
        return None

    def unfit_alone(self) -> str | None:
        """Without Redis nothing is known of the others, so they get a chance to do better."""
        return self._unable() or self._watch_trouble(patience=self.lock_ttl)

    def doubt(self) -> str | None:
        """What the others are told. It trips sooner, so a shared outage is known to be shared."""
        if reason := self._unable() or self._api_trouble(patience=self.lock_ttl / 2):
            return reason
        if time.monotonic() - self.probe_slow_at < _SLOW_PROBE_REMEMBERED_FOR * self.lock_ttl:
            return "its requests to the API server are slow or failing"
        return None

    def _unable(self) -> str | None:
        if time.monotonic() - self.ticked_at > _LOOP_STALLED_AFTER * self.lock_ttl:
            return "its event loop has stalled"
        return self.unready() or self.barred or None

    def _api_trouble(self, patience: float) -> str | None:
        if self.waited(self.api_heard_at) > _API_SILENT_AFTER * patience:
            return "the API server is not answering it"
        if self.waited(self.writing_since) > _WRITE_OR_WATCH_STALLED_AFTER * patience:
            return "it cannot write the Lease"
        return self._watch_trouble(patience)

    def _watch_trouble(self, patience: float) -> str | None:
        if self.waited(self.watch_stale_since) > _WRITE_OR_WATCH_STALLED_AFTER * patience:
            return "its watch has stalled"
        return None
