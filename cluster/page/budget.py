"""Keeps viewers from taking the event loop away from scheduling."""

import asyncio
import time
from collections.abc import Callable, Generator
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

    @property
    def is_idle(self) -> bool:
        """Whether a job would start at once."""
        return not self._waiting and time.monotonic() >= self._rested_at

    async def run(self, job: Callable[[], T]) -> T:
        def in_one_step() -> Generator[None, None, T]:
            yield
            return job()

        return await self.run_in_steps(in_one_step())

    async def run_in_steps(self, steps: Generator[None, None, T]) -> T:
        """The event loop gets a turn wherever the job yields."""
        if self._waiting >= self._max_waiting:
            raise Busy
        self._waiting += 1
        try:
            async with self._turn:
                await asyncio.sleep(self._rested_at - time.monotonic())
                return await self._finish(steps)
        finally:
            self._waiting -= 1

    async def _finish(self, steps: Generator[None, None, T]) -> T:
        spent = 0.0
        while True:
            started = time.monotonic()
            try:
                next(steps)
            except StopIteration as finished:
                result: T = finished.value
                return result
            finally:
                ended = time.monotonic()
                spent += ended - started
                self._rested_at = ended + spent * self._rest_per_second
            await asyncio.sleep(0)
