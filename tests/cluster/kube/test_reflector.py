"""Back-pressure and optional kinds, on the real API server."""

import asyncio
import time

from cluster.kube.resources import PODS
from cluster.lab.sandbox import objects
from tests.cluster.kube.following import Store, following, until


class StoreWithLimit(Store):
    def __init__(self):
        super().__init__()
        self.open = asyncio.Event()
        self.waiting = False

    async def room(self):
        if self.records:
            self.waiting = True
            await self.open.wait()


def test_a_full_sink_stops_the_watch_which_loses_nothing_and_is_not_failing(sandbox, api):
    async def follow():
        store = StoreWithLimit()
        async with following(sandbox.kubeconfig, PODS, store) as (client, reflector):
            await until(lambda: store.lists)
            api.create(objects.pod("first"))
            await until(lambda: store.waiting)
            pods = [objects.pod(f"p{number}") for number in range(50)]
            await asyncio.to_thread(api.create_many, pods)
            now = time.monotonic()
            assert list(store.records) == ["default/first"]
            assert reflector.heard_at >= now and client.heard_at >= now
            store.open.set()
            await until(lambda: len(store.records) == 51)
            assert (store.lists, reflector.failing_since) == (1, None)

    asyncio.run(follow())
