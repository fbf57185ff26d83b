"""Reports a server that keeps failing once, not at every retry."""

import logging
import time

import redis

_log = logging.getLogger("berth")
_REMIND_EVERY = 60.0


class Outage:
    def __init__(self, server: str) -> None:
        self._server = server
        self._reported: float | None = None
        self.cause = ""  # of the latest failure, while the outage lasts

    @property
    def ongoing(self) -> bool:
        return self._reported is not None

    def failed(self, cause: object) -> None:
        now = time.monotonic()
        self.cause = describe(cause)
        if self._reported is None or now - self._reported > _REMIND_EVERY:
            self._reported = now
            _log.error("Cannot use %s, retrying: %s", self._server, self.cause)

    def recovered(self) -> None:
        if self._reported is not None:
            self._reported, self.cause = None, ""
            _log.info("Reached %s again.", self._server)


def describe(cause: object) -> str:
    """One line without a full stop, also for errors that carry no text, as timeouts do."""
    if isinstance(cause, redis.OutOfMemoryError):
        return "Redis has reached its maxmemory"
    text = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
    # redis-py goes on to list each Sentinel client with its settings.
    return text.partition(" : ")[0] if text.startswith("No master found") else text
