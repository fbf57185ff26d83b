"""How the commit log paces its requests when they fail."""

import asyncio
from types import SimpleNamespace

import pytest

from cluster.coordination.commit_log import CommitLog, Log, Outraced, Stored, Unconfirmed


class Store:
    def __init__(self):
        self.stored = Stored("uid", "1", Log(lease="uid"), "")
        self.failures = []

    async def read(self):
        if self.failures:
            raise self.failures.pop(0)
        return self.stored

    async def swap(self, current, log):
        self.stored = (await self.read())._replace(log=log)
        return self.stored


@pytest.mark.parametrize("step", ["claim", "commit"])
@pytest.mark.parametrize(
    ("failures", "pauses"),
    [
        ([Unconfirmed("no answer")] * 7, [0.05, 0.1, 0.2, 0.4, 0.8, 1, 1]),
        ([Unconfirmed("too many requests", retry_after=3)] * 4, [3, 3, 3, 3]),
        ([Outraced("conflict")] * 3, [0.05, 0.05, 0.05]),
    ],
)
def test_every_failed_request_is_followed_by_a_pause(step, failures, pauses):
    store, slept = Store(), []

    async def sleep(seconds):
        slept.append(seconds)

    log = CommitLog(store, SimpleNamespace(watermark=7), None, "token", sleep)
    asyncio.run(log.claim())
    store.failures = list(failures)
    asyncio.run(getattr(log, step)())
    assert slept == pauses
