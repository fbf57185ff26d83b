"""How the engine, which has no clock, is told that a piece of work has had its time.

Berth's own code is never interrupted, since it could be left in the middle of a change. Its long
loops call `check` instead, between steps that leave the state whole.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager


class Overrun(BaseException):
    """It is no Exception, so that no plugin swallows it by habit."""


PLUGIN_FAULTS = (Exception, SystemExit, GeneratorExit, Overrun)
"""All that a plugin can raise, short of the user's Ctrl-C."""

interruptible: set[str] = set()
"""The packages of outside plugins. They may never call `check`, so a signal raises in them."""


class _WorkInHand(threading.local):
    overrun = ""
    """Set by the limit that is in force, once the time is up."""


work = _WorkInHand()


def check() -> None:
    """Raise `Overrun` if the work in hand has had its time. Outside a limit it does nothing."""
    if work.overrun:
        raise Overrun(work.overrun)


class Unlimited:
    """A limit to enter around each piece of work. This one never runs out."""

    running_out = False
    """Work that can stop early with a useful result should do so now."""
    ticks = 0
    """Of the timer, since the work began. Most work sees none."""

    def timer(self, share: float) -> Callable[[], bool]:
        """Whether there is time left, of that share of the limit. For work of many pieces."""
        return lambda: not self.running_out

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def check(self) -> None:
        check()

    @property
    def afresh(self) -> AbstractContextManager[None]:
        """For bookkeeping that must be done even if the work around it has had its time."""
        return self
