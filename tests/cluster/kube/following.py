"""A reflector on the real API server, with a sink that a test can look into."""

import asyncio
import contextlib

from cluster.kube.client import ApiClient
from cluster.kube.credentials import Credentials
from cluster.kube.reflector import Reflector
from workers.runtime.outage import Outage


class Store:
    def __init__(self):
        self.records = {}
        self.lists = 0

    def get(self, kind, key):
        return self.records.get(key)

    def listed(self, kind, records, version):
        self.records = {record.key: record for record in records}
        self.lists += 1

    def watched(self, kind, key, record, version):
        if record:
            self.records[key] = record
        else:
            self.records.pop(key, None)

    def bookmarked(self, kind, version):
        pass


@contextlib.asynccontextmanager
async def following(kubeconfig, resource, store, answers=None):
    """The status of each answer is appended to `answers`."""
    answers = [] if answers is None else answers
    credentials = Credentials(kubeconfig)
    async with ApiClient(credentials, observe=lambda _, status: answers.append(status)) as client:
        reflector = Reflector(client, resource, store, Outage("the API server"))
        running = asyncio.create_task(reflector.run())
        try:
            yield client, reflector
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
