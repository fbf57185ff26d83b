"""Whether this replica is alive, ready, and fit to lead.

The loop writes the observations; the elector's and the probes' threads read the verdicts.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

_WEDGED_AFTER = 30.0


@dataclass
class Health:
    lock_ttl: float
    ticked_at: float = field(default_factory=time.monotonic)
    api_heard_at: float = field(default_factory=time.monotonic)
    synced: bool = False
    barred: str = ""  # why this replica must not lead, however the others are
    writing_since: float | None = None
    watch_stale_for: float = 0.0
    others_fit_since: dict[str, float] = field(default_factory=dict)

    def note_fit(self, replicas: Iterable[str]) -> None:
        """The other replicas that report no doubt about themselves just now."""
        now = time.monotonic()
        self.others_fit_since = {name: self.others_fit_since.get(name, now) for name in replicas}

    def wedged(self) -> str | None:
        silence = time.monotonic() - self.ticked_at
        return (
            f"the event loop has not run for {silence:.0f} s" if silence > _WEDGED_AFTER else None
        )

    def unready(self) -> str | None:
        """Redis plays no part: restarting or unlisting replicas would not bring it back."""
        return self.wedged() or (None if self.synced else "it is still listing the cluster")

    def unfit(self) -> str | None:
        """Why this replica should not lead.

        Trouble with the API server counts only if another replica has had none for a whole TTL.
        When the server is slow or away for everyone, changing leaders helps nobody.
        """
        now = time.monotonic()
        rival = now - min(self.others_fit_since.values(), default=now) >= self.lock_ttl
        return self._unable(now) or (self._impaired(now, 1) if rival else None)

    def doubt(self) -> str | None:
        """What the others are told. It trips sooner, so a shared outage is known to be shared."""
        now = time.monotonic()
        return self._unable(now) or self._impaired(now, 0.5)

    def _unable(self, now: float) -> str | None:
        if now - self.ticked_at > 2 * self.lock_ttl:
            return "its event loop has stalled"
        return self.barred or self.unready()

    def _impaired(self, now: float, share: float) -> str | None:
        patience = self.lock_ttl * share
        if now - self.api_heard_at > patience:
            return "the API server is not answering it"
        if now - (self.writing_since or now) > 2.5 * patience:
            return "it cannot write the Lease"
        if self.watch_stale_for > 2.5 * patience:
            return "its watch has stalled"
        return None
