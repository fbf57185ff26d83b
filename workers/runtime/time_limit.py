"""Interrupts work on the main thread that overruns its time, be it in a loop, a sleep or a regex.

Time is counted in ticks of the kernel's interval timer. A process that was frozen gets one tick
for the whole pause, so the pause is not held against the work. The timer runs only while limits
are in use, and entering a limit costs no system call.
"""

import atexit
import signal
import threading
from types import FrameType

from workers.state.overrun import Overrun, Unlimited

_TICK = 0.02
_SHARE_BEFORE_WARNING = 0.5
# These packages keep shared state, which an exception at just any line could leave half changed.
_KEEPS_STATE = ("workers.state", "workers.engine", "workers.sharding")
_GRACE_TICKS = 10


class TimeLimit(Unlimited):
    """Reusable. One that is entered inside another, or off the main thread, has no effect."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread_is_main = threading.current_thread() is threading.main_thread()
        self._ticks = 0

    def __enter__(self) -> None:
        if self._thread_is_main:
            if not _timer.entered:
                self._ticks, self.running_out = 0, False
            _timer.entered.append(self)
            if not _timer.running:
                _timer.start()

    def __exit__(self, *exception: object) -> None:
        if self._thread_is_main:
            _timer.entered.pop()

    def tick(self, frame: FrameType | None) -> None:
        self._ticks += 1
        allowed = self._seconds / _TICK
        self.running_out = self._ticks > allowed * _SHARE_BEFORE_WARNING
        if self._ticks > allowed + (_GRACE_TICKS if _keeps_state(frame) else 0):
            self._ticks = int(allowed) - 1  # time to unwind, before code that goes on is hit again
            raise Overrun(f"it took longer than {self._seconds:g} s")


def _keeps_state(frame: FrameType | None) -> bool:
    """Whether the innermost of Berth's own frames is in the middle of its bookkeeping."""
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        if module.startswith("workers."):
            return module.startswith(_KEEPS_STATE)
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
            self.entered[0].tick(frame)


_timer = _Timer()


def time_limit(seconds: float) -> TimeLimit:
    return TimeLimit(seconds)
