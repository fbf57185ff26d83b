"""Keeps viewers from taking the event loop away from scheduling."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Busy(Exception):
    """Too many requests are already waiting."""


class Budget:
    """Runs one job at a time, then rests for long enough that jobs get `share` of the time."""

    def __init__(self, share: float, max_waiting: int) -> None:
        self._rest_per_second = 1 / share - 1
        self._max_waiting = max_waiting
        self._waiting = 0
        self._turn = asyncio.Lock()
        self._rested_at = 0.0

    async def run(self, job: Callable[[], T]) -> T:
        if self._waiting >= self._max_waiting:
            raise Busy
        self._waiting += 1
        try:
            async with self._turn:
                await asyncio.sleep(self._rested_at - time.monotonic())
                started = time.monotonic()
                try:
                    return job()
                finally:
                    ended = time.monotonic()
                    self._rested_at = ended + (ended - started) * self._rest_per_second
        finally:
            self._waiting -= 1
