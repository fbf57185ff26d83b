"""A group of tasks that end together, and do end.

asyncio's TaskGroup cancels each task once. redis-py can swallow a cancellation that coincides with
a reply, and the group would then wait for ever, so this one cancels until it is obeyed.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_CANCEL_EVERY = 0.02


class Scope:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None
        self._over = asyncio.Event()

    def create_task(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        if self._over.is_set():  # a timer can outlive the scope
            task.cancel()
        return task

    async def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Until `main` returns, any task fails, or this call is cancelled. No task outlives it."""
        self.create_task(main).add_done_callback(lambda _: self._over.set())
        try:
            await self._over.wait()
        finally:
            self._over.set()
            await self._cancel_all()
        if self._failure:
            raise self._failure

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (failure := task.exception()):
            self._failure = self._failure or failure
            self._over.set()

    async def _cancel_all(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            with contextlib.suppress(asyncio.CancelledError):  # we are ending already
                await asyncio.wait(self._tasks, timeout=_CANCEL_EVERY)
