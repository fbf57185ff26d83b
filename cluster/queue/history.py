"""What a unit has been through, and how long that makes it back off."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace


class History(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """It outlives the leader that wrote it, so its times are the wall clock's."""

    enqueued: float
    since: float  # the end of its last attempt
    attempts: int = 0
    rejections: int = 0
    errors: int = 0  # in a row
    backoff: float = 0.0
    parked: bool = False
    overran: bool = False  # its last attempt used up its time
    waiting_since: float = 0.0  # when it first had a node and had to wait for its bind
    timed_from: float = 0.0  # when the wait began that a PreBind plugin's timeout applies to

    @property
    def retry_at(self) -> float:
        return self.since + self.backoff

    def attempted(self, *, overran: bool = False) -> "History":
        return replace(self, attempts=self.attempts + 1, overran=overran)


class Backoff(NamedTuple):
    initial: float = 1.0
    cap: float = 120.0
    early_retry: bool = True
    """An idle scheduler ends a backoff early, except after an error."""
    after_rejection: bool = True
    """Without this, only errors make a unit back off."""

    def seconds(self, failures: int) -> float:
        return min(self.initial * 2.0 ** min(failures - 1, 62), self.cap) if failures else 0.0

    def rejected(self, history: History, now: float, *, urgent: bool) -> History:
        rejections = history.rejections + 1
        return replace(
            history,
            since=now,
            rejections=rejections,
            errors=0,
            backoff=self.seconds(rejections) if self.after_rejection and not urgent else 0.0,
            parked=True,
            waiting_since=0.0,
            timed_from=0.0,
        )

    def failed(self, history: History, now: float) -> History:
        errors = history.errors + 1
        backoff = self.seconds(errors)
        return replace(history, since=now, errors=errors, backoff=backoff, parked=False)

    def outdated(self, history: History, now: float) -> History:
        backoff = self.seconds(history.attempts)
        return replace(history, since=now, errors=0, backoff=backoff, parked=False)
