"""Waiting for a condition instead of for a time, and doing something meanwhile."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from cluster.lab.sandbox.errors import LabError

T = TypeVar("T")


class WaitTimeoutError(LabError, TimeoutError):
    """The condition did not come true in time."""


def wait_until(
    condition: Callable[[], T | None],
    what: str = "a condition",
    timeout: float = 60,
    interval: float = 0.05,
    ignore: tuple[type[Exception], ...] = (),
) -> T:
    """The first true value of `condition`. Exceptions in `ignore` count as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        last_error = ""
        try:
            if value := condition():
                return value
        except ignore as error:
            last_error = f" ({error})"
        if time.monotonic() >= deadline:
            raise WaitTimeoutError(f"waited {timeout:g} s for {what}{last_error}")
        time.sleep(interval)


@contextmanager
def repeating(action: Callable[[], object], period: float) -> Iterator[None]:
    """Begin `action` every `period` seconds on a thread. If it fails, leaving raises its error."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            began = time.monotonic()
            action()
            stop.wait(began + period - time.monotonic())

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()
