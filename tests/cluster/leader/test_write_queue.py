import asyncio
from functools import partial

from cluster.kube.client import RateLimit
from cluster.leader import write_queue
from cluster.leader.scope import Scope
from cluster.leader.write_queue import WriteQueue


def test_namespaces_take_turns():
    order = []

    async def write(name):
        order.append(name)

    async def scenario():
        queue = WriteQueue(Scope(), slots=1, per_namespace=1)
        names = ["a1", "a2", "a3", "a4", "b1", "b2"]
        await asyncio.wait([queue.submit(name[0], partial(write, name)) for name in names])

    asyncio.run(scenario())
    assert order == ["a1", "a2", "b1", "a3", "b2", "a4"]


def test_writes_wait_out_the_longest_pause():
    order = []

    async def write():
        order.append("written")

    async def scenario():
        queue = WriteQueue(Scope(), slots=1, per_namespace=1)
        queue.pause(0)
        asyncio.get_running_loop().call_later(0.01, order.append, "still paused")
        queue.pause(0.02)
        await queue.submit("a", write)

    asyncio.run(scenario())
    assert order == ["still paused", "written"]


def test_slow_writes_count_only_against_their_namespace_and_end_with_the_scope(monkeypatch):
    monkeypatch.setattr(write_queue, "SLOW_AFTER", 0.001)
    started = []

    async def hang():
        started.append(1)
        await asyncio.Event().wait()

    async def scenario():
        scope = Scope()
        queue = WriteQueue(scope, slots=2, per_namespace=5)

        async def main():
            for _ in range(100):
                queue.submit("slow", hang)
            while len(started) < 5 or queue.busy:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            await queue.submit("other", partial(asyncio.sleep, 0))

        await asyncio.wait_for(scope.run(main()), 30)
        queue.submit("late", hang)
        await asyncio.sleep(0.01)

    asyncio.run(scenario())
    assert len(started) == 5


def test_under_a_rate_limit_only_the_write_that_the_server_holds_is_slow(monkeypatch):
    monkeypatch.setattr(write_queue, "SLOW_AFTER", 0.1)
    limit, slow = RateLimit(qps=10, burst=1), []

    async def scenario():
        queue, noticed = WriteQueue(Scope(), slots=8, per_namespace=8), asyncio.Event()

        async def held():
            await limit.wait()
            await noticed.wait()

        quick = [queue.submit("a", limit.wait, partial(slow.append, n)) for n in range(5)]
        await asyncio.wait([*quick, queue.submit("b", held, noticed.set)])

    asyncio.run(asyncio.wait_for(scenario(), 30))
    assert slow == []


def test_slow_namespaces_come_to_share_what_one_alone_may_have(monkeypatch):
    monkeypatch.setattr(write_queue, "SLOW_AFTER", 0.001)
    running, slow = {"a": [], "b": [], "c": []}, set()

    async def hang(namespace, number):
        running[namespace].append(end := asyncio.Event())
        await end.wait()
        running[namespace].remove(end)
        slow.remove((namespace, number))

    async def settled(queue):
        await asyncio.sleep(0.01)
        while queue.busy or len(slow) < sum(map(len, running.values())):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return [len(each) for each in running.values()]

    async def scenario():
        queue = WriteQueue(Scope(), slots=6, per_namespace=6)
        for namespace in running:
            for number in range(20):
                job = namespace, number
                queue.submit(namespace, partial(hang, *job), partial(slow.add, job))
        assert await settled(queue) == [6, 2, 2]
        for end in running["a"]:
            end.set()
        assert await settled(queue) == [2, 2, 2]

    asyncio.run(asyncio.wait_for(scenario(), 30))
