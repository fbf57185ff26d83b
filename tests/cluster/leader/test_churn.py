"""Pods and labels that have gone leave nothing in a leader, but in caches with a bound."""

import asyncio
import gc
import sys
import weakref
from collections import Counter
from functools import cache

import cachetools
from msgspec import Struct

from cluster.lab.bench.bare_leader import BareLeader, Job
from cluster.lab.chaos import soak
from cluster.lab.sandbox import objects
from cluster.queue.stages import Stage
from cluster.replica import garbage
from tests.cluster.kube.following import until
from workers.model import sharing

WAVE = 250  # which has every kind of pod that the soak makes
BOUNDED = (cachetools.Cache, sharing.ByContent, type(sharing._texts), type(cache(len)))


def is_ours(name):
    return name.startswith(("cluster.", "workers.")) and not name.startswith("cluster.lab")


def census(*roots):
    """By type, the objects that these and our modules lead to, and the items of containers."""
    found, seen = Counter(), {id(vars(module)) for module in list(sys.modules.values()) if module}
    seen.add(id(asyncio.current_task()))  # which has the earlier counts
    modules = [module for name, module in sys.modules.items() if is_ours(name)]
    todo = [*roots, *(value for module in modules for value in vars(module).values())]
    while todo:
        each = todo.pop()
        kind = type(each)
        if id(each) in seen or issubclass(kind, (*BOUNDED, type, type(sys), asyncio.BaseEventLoop)):
            continue
        seen.add(id(each))
        found[kind.__name__] += 1
        if issubclass(kind, dict | list | set):
            found["items"] += len(each)
        if issubclass(kind, Struct):  # most are hidden from the collector
            todo += [getattr(each, name) for name in each.__struct_fields__]
        else:
            todo += gc.get_referents(each)
    return found


async def pass_through(leader, fleet, first):
    api, term = leader.api, leader.term
    for node in fleet:
        api.show(node | {"metadata": node["metadata"] | {"labels": soak.new_labels(node, first)}})
    for number in range(first, first + WAVE):
        api.show(soak.pod(number))
    await until(lambda: len(api.bound_at) + term.pods_in[Stage.UNSCHEDULABLE] == WAVE)
    api.show(objects.pod("last"))  # the latest batch stays, so it is always the same
    await until(lambda: "default/last" in api.bound_at)
    for key in list(api.pods):
        api.remove(key)
    api.bound_at.clear()
    await leader.services.events.drain(10)
    await until(lambda: leader.services.cache.position == api.version)
    await until(lambda: not term.parts.stores.unsent)


def test_a_leader_holds_no_more_objects_after_more_waves(redis_sandbox):
    async def growth():
        leader = BareLeader(Job("", 0, 0, redis_sandbox.redis_url, None, []))
        fleet, counts = objects.fleet(20, cpu=1000, pods=WAVE), []
        async with leader.leading(fleet):
            for wave in range(13):
                await pass_through(leader, fleet, wave * WAVE)
                counts.append(census(leader.services, leader.term))
        # Some tables fill at first, and some are tidied now and then. So take the lowest of three.
        early, late = (counts[i] & counts[i + 1] & counts[i + 2] for i in (6, 10))
        return late - early

    grown = asyncio.run(growth())
    assert grown.total() < 50, grown  # for 1,000 pods of 100 templates, and 8,000 labels


def test_a_cache_of_short_contents_is_full_early():
    known = sharing.ByContent(2**20)
    for number in range(5000):
        known.put(str(number).encode(), number)
    assert list(known.values()) == list(range(5000 - 1024, 5000))


def test_an_old_cycle_is_collected_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(garbage, "_AT_MOST_EVERY", 0.01)

    async def abandon():
        cycle = Counter()
        cycle["self"], left = cycle, weakref.ref(cycle)
        gc.collect()  # which moves it to the oldest generation
        del cycle
        collecting = asyncio.create_task(garbage.keep_collecting())
        await until(lambda: left() is None)
        collecting.cancel()

    asyncio.run(abandon())
