import asyncio
import contextlib

import pytest

from cluster.leader.scope import Scope


async def stubborn():
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.Event().wait()


def test_a_task_that_swallows_a_cancellation_still_ends_with_its_scope():
    async def scenario():
        scope = Scope()
        child = scope.create_task(stubborn())
        running = asyncio.create_task(scope.run(stubborn()))
        await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled(), child.cancelled()

    assert asyncio.run(scenario()) == (True, True)


def test_one_failure_ends_all_and_is_raised():
    async def fail():
        raise KeyError("first")

    async def scenario():
        scope = Scope()
        scope.create_task(fail())
        await scope.run(stubborn())

    with pytest.raises(KeyError, match="first"):
        asyncio.run(scenario())
