import asyncio
import itertools
from types import SimpleNamespace

from cluster.lab.sandbox import objects
from cluster.leader import cache as cache_module
from cluster.leader.cache import Cache
from workers.engine import default_config
from workers.model import parse
from workers.runtime.outage import Outage


def new_cache():
    return Cache(None, default_config("berth"), Outage("the API server"))


def test_a_watch_pauses_at_a_full_inbox_and_a_catch_up_frees_it(monkeypatch):
    monkeypatch.setattr(cache_module, "INBOX_LIMIT", 10)
    delivered = []

    async def watch(cache):
        for version in range(1, 101):
            await cache.room()
            cache.bookmarked("Pod", version)
            delivered.append(version)

    async def scenario():
        cache = new_cache()
        watching = asyncio.create_task(watch(cache))
        await asyncio.sleep(0.01)
        assert len(delivered) == 10
        while cache.position < 100:
            assert await cache.advance(30)
        await watching

    asyncio.run(scenario())


def test_apply_yields_between_slow_events(monkeypatch):
    seconds = itertools.count()
    monkeypatch.setattr(cache_module, "time", SimpleNamespace(monotonic=lambda: next(seconds)))

    async def scenario():
        cache, seen = new_cache(), set()
        cache.listed("Node", [parse("Node", node) for node in objects.fleet(5)], 1)
        applying = asyncio.create_task(cache.apply())
        while not applying.done():
            seen.add(len(cache.engine.records("Node")))
            await asyncio.sleep(0)
        return seen

    assert asyncio.run(scenario()) == {0, 1, 2, 3, 4, 5}
