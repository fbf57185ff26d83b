"""Limits the time of work on the main thread.

An outside plugin that overruns is interrupted, be it in a loop, a sleep or a regex. Berth's own
code, and any library that it has called, only learns of it from `overrun.check`.

Time is counted in ticks of the kernel's interval timer. A process that was frozen gets one tick
for the whole pause, so the pause is not held against the work. The timer runs only while limits
are in use, and entering a limit costs no system call.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from workers.state.overrun import Unlimited, check, interruptible, work

_TICK = 0.02
_SHARE_BEFORE_WARNING = 0.5
_OUR_PACKAGES = ("workers", "cluster")
# A plugin's inputs are keys in Berth's caches, which call these in the middle of a change.
_CALLED_BY_CONTAINERS = ("__hash__", "__eq__")


class TimeLimit(Unlimited):
    """Reusable. One that is entered inside another, or off the main thread, has no effect."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread_is_main = threading.current_thread() is threading.main_thread()
        self._afresh = _Afresh(self)
        self.ticks = 0

    def timer(self, share: float) -> Callable[[], bool]:
        deadline = time.monotonic() + share * self._seconds
        return lambda: time.monotonic() < deadline

    def __enter__(self) -> None:
        if self._thread_is_main:
            if not _timer.entered:
                self.ticks, self.running_out = 0, False
            _timer.entered.append(self)
            if not _timer.running:
                _timer.start()

    def __exit__(self, *exception: object) -> None:
        if self._thread_is_main:
            _timer.entered.pop()
            if not _timer.entered:
                work.overrun = ""

    @property
    def afresh(self) -> AbstractContextManager[None]:
        return self._afresh

    def count(self, ticks: int) -> None:
        self.ticks += ticks
        allowed = self._seconds / _TICK
        self.running_out = self.ticks > allowed * _SHARE_BEFORE_WARNING
        work.overrun = f"it took longer than {self._seconds:g} s" if self.ticks > allowed else ""


class _Afresh:
    """The whole of a limit's time again. What is used of it counts for the outer work too."""

    def __init__(self, limit: TimeLimit) -> None:
        self._limit = limit
        self._set_aside: list[int] = []

    def __enter__(self) -> None:
        limit = self._limit
        limit.__enter__()
        self._set_aside.append(ticks := limit.ticks)
        if ticks:
            limit.count(-ticks)

    def __exit__(self, *exception: object) -> None:
        if ticks := self._set_aside.pop():
            self._limit.count(ticks)
        self._limit.__exit__()


def _is_a_plugins(frame: FrameType | None) -> bool:
    """Whether this is an outside plugin's own code, or a library that the plugin has called."""
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in _OUR_PACKAGES:
            return False
        if package in interruptible and frame.f_code.co_name not in _CALLED_BY_CONTAINERS:
            return True
        frame = frame.f_back
    return False


class _Timer:
    def __init__(self) -> None:
        self.entered: list[TimeLimit] = []
        self.running = False
        atexit.register(self._stop)  # or a last tick, with no handler left, kills the process

    def start(self) -> None:
        self.running = True
        signal.signal(signal.SIGALRM, self._on_tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)

    def _stop(self) -> None:
        if self.running:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self.running = False

    def _on_tick(self, number: int, frame: FrameType | None) -> None:
        if not self.entered:
            self._stop()
        elif frame and frame.f_globals is not globals():  # never between entering and leaving
            self.entered[0].count(1)
            if work.overrun and _is_a_plugins(frame):
                check()


_timer = _Timer()


def time_limit(seconds: float) -> TimeLimit:
    return TimeLimit(seconds)
