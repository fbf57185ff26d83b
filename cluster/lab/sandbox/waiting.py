"""Waiting for a condition instead of for a time."""

import time
from collections.abc import Callable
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
