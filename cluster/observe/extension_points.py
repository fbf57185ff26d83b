"""Times the extension points of every attempt, or on a busy leader of the first few each second."""

import time

from cluster.observe.histogram import Histogram
from workers.engine.stopwatch import SUCCESS, Stopwatch
from workers.model import Pod

TIMED_PER_SECOND = 50


class _Allowance:
    def __init__(self) -> None:
        self._left = 0
        self._renewed_at = float("-inf")

    def take(self, now: float) -> bool:
        if now - self._renewed_at >= 1:
            self._left, self._renewed_at = TIMED_PER_SECOND, now
        self._left -= 1
        return self._left >= 0


class ExtensionPointTimer(Stopwatch):
    def __init__(self, seconds: Histogram) -> None:
        self._seconds = seconds
        self._attempts, self._requests = _Allowance(), _Allowance()
        self._profile = ""  # of the attempt that is being timed
        self._since = 0.0

    def start(self, pod: Pod) -> None:
        self._since = now = time.monotonic()
        self._profile = pod.scheduler_name if self._attempts.take(now) else ""

    def lap(self, extension_point: str, status: str = SUCCESS) -> None:
        if self._profile:
            spent = time.monotonic() - self._since
            self._seconds.labels(extension_point, self._profile, status).observe(spent)
            self._since = time.monotonic()

    def stop(self) -> None:
        self._profile = ""

    def observe(self, extension_point: str, pod: Pod, seconds: float, *, failed: bool) -> None:
        """For PreBind and Bind, which wait for the API server."""
        if self._requests.take(time.monotonic()):
            status = "Error" if failed else SUCCESS
            self._seconds.labels(extension_point, pod.scheduler_name, status).observe(seconds)
