"""The contract of a store, on a real Redis and in memory. Then what only Redis has."""

import asyncio
import random

import pytest

from cluster.coordination import queues
from cluster.coordination.queues import LockLost, RecordedDecision, RedisStore
from cluster.coordination.view import RedisView
from cluster.lab.sandbox import objects
from cluster.queue.history import Backoff
from cluster.queue.stages import Stage
from cluster.queue.store import MemoryStore
from tests.cluster.queue.rig import START, Rig
from tests.workers.engine.scene import edit, record
from tests.workers.plugins.gangs import group, members, quota
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys

KEYS = Keys("berth")


def pod(name, priority=0, second=0, version=1, **fields):
    created = f"2030-01-01T00:00:{second:02}Z"
    metadata = {"uid": name, "creationTimestamp": created, "resourceVersion": str(version)}
    return edit(objects.pod(name, priority=priority, **fields), metadata=metadata)


class Blocking:
    """A RedisStore that has just taken the lock, behind blocking calls."""

    def __init__(self, run, client, token):
        run(self._take_lock(client, token))
        self.run, self.store = run, RedisStore(client, KEYS, token)
        self.view = RedisView(client, KEYS)

    async def _take_lock(self, client, token):
        await client.set(KEYS.lock, token)

    def reset(self):
        return self.run(self.store.reset())

    def exchange(self, request):
        return self.run(self.store.exchange(request))


@pytest.fixture
def in_redis(redis_sandbox):
    with asyncio.Runner() as runner:
        client = RedisAddress.parse(redis_sandbox.redis_url).async_client(10)
        yield lambda token="a/x.1": Blocking(runner.run, client, token)
        runner.run(client.aclose())


@pytest.fixture
def redis(redis_sandbox):
    return redis_sandbox.redis_servers.client()


@pytest.fixture(params=["redis", "memory"])
def store(request):
    return request.getfixturevalue("in_redis")() if request.param == "redis" else MemoryStore()


def test_order_is_priority_then_creation_then_arrival(store):
    rig = Rig(
        pod("lowest", -(2**31)),
        pod("later", second=9),
        pod("a-second", version=17),
        pod("z-first", version=9),
        pod("highest", 2**31 - 1, second=59),
        store=store,
    )
    assert rig.take() == ["highest", "z-first", "a-second", "later", "lowest"]


def test_the_order_in_which_fences_landed_does_not_count(store):
    status = {"conditions": [{"type": "berth/Fenced", "status": "True"}]}
    fenced = pod("c", version=7), pod("a", version=8), pod("b", version=9), pod("z", 1, version=10)
    rig = Rig(*(edit(each, status=status) for each in fenced), pod("a-new", version=6), store=store)
    assert rig.take() == ["z", "a", "b", "c", "a-new"]


def test_a_retried_pod_keeps_its_place(store):
    rig = Rig(pod("old"), store=store)
    rig.take()
    rig.fail("old")
    rig.create(pod("new", version=2), pod("old", version=3))
    rig.now += 1
    assert rig.take() == ["old", "new"]


@pytest.mark.parametrize(("early_retry", "expected"), [(True, ["p"]), (False, [])])
def test_a_woken_pod_is_taken_early_only_if_allowed(store, early_retry, expected):
    rig = Rig(pod("p"), store=store, backoff=Backoff(early_retry=early_retry))
    rig.take()
    rig.refuse("p")
    assert (rig.take(), rig.stages()) == ([], {"unschedulable": 1})
    rig.wake("p")
    assert rig.take() == expected


def test_a_busy_leader_takes_nothing_early(store):
    rig = Rig(pod("old"), pod("new", second=5), store=store)
    rig.take(1)
    rig.refuse("old")
    rig.wake("old")
    assert (rig.take(), rig.take()) == (["new"], ["old"])


def test_an_error_is_never_retried_early(store):
    rig = Rig(pod("p"), store=store)
    rig.take()
    rig.fail("p")
    assert (rig.take(), rig.stages(), rig.batches.ready_in(1)) == ([], {"backoff": 1}, 1)
    rig.now += 1
    assert rig.take() == ["p"]


def test_old_pods_that_keep_failing_get_only_a_share_of_each_batch(store):
    denied = [pod(f"denied-{n}") for n in range(64)]
    rig = Rig(*denied, *(pod(f"fine-{n}", second=5) for n in range(64)), store=store)
    for name in rig.take(64):
        rig.fail(name)
    rig.now += 1
    assert sum(name.startswith("denied") for name in rig.take(32)) == 4


def test_a_backoff_ends_in_the_units_own_lane(store):
    rig = Rig(quota("a", 5), pod("guaranteed", -1, namespace="a"), store=store)
    rig.take()
    rig.fail("guaranteed")
    rig.take()
    rig.create(quota("b", 1), pod("borrower", 9, cpu=2, namespace="b"))
    rig.now += 1
    assert rig.take() == ["guaranteed", "borrower"]


def test_a_successor_keeps_attempts_and_backoff_and_loses_no_pod(store):
    gang = [group("g", 2), *members("g", 2)]
    pods = [pod(name) for name in ("parked", "failed", "in-flight", "deleted")]
    old = Rig(*gang, *pods, store=store)
    old.take()
    old.refuse("parked")
    old.fail("failed")
    old.fail("g0", overran=True)
    old.take()

    new = Rig(*gang, *pods[:-1], pod("unseen"), store=store)
    assert (new.take(), new.take(), new.take()) == (["in-flight", "unseen"], ["parked"], [])
    assert new.stages() == {"backoff": 3, "deciding": 3}
    assert new.entry("parked").history.attempts == 1
    assert (new.entry("g1").history.errors, new.entry("g1").side_lane) == (1, "slow")
    assert not new.batches.ledger.suspect
    assert "deleted" not in store.reset()


def test_a_leader_can_change_stores_and_lose_nothing(store):
    rig = Rig(pod("failed"), pod("parked"), pod("waits", second=5), store=store)
    rig.take(2)
    rig.fail("failed")
    rig.refuse("parked")
    rig.store = MemoryStore()
    rig.batches.restore(rig.store.reset())
    assert rig.take() == ["waits"]
    rig.store = store
    rig.batches.restore(store.reset())
    rig.now += 1
    assert (rig.take(), rig.batches.ledger.suspect) == (["failed"], False)
    assert rig.stages() == {"unschedulable": 1, "deciding": 2}


class Both:
    def __init__(self, other):
        self.memory, self.other = MemoryStore(), other

    def reset(self):
        histories = self.memory.reset()
        assert histories == self.other.reset()
        return histories

    def exchange(self, request):
        reply = self.memory.exchange(request)
        assert reply == self.other.exchange(request)
        return reply


def test_the_stores_agree_and_the_stages_add_up_through_random_stories(in_redis):
    dice, alive = random.Random(1), {}
    gangs = [group(f"g{n}", 2, "a") for n in range(3)]
    rig = Rig(objects.node("n", 6), quota("a", 3), quota("b", 2), *gangs, store=Both(in_redis()))
    for step in range(1500):
        rig.now += dice.choice((0, 0.3, 2))
        entries = list(rig.queue.units.by_key.values())
        entry = dice.choice(entries) if entries else None
        if (roll := dice.random()) < 0.3 and len(alive) < 25:
            labels = {"scheduling.x-k8s.io/pod-group": f"g{step % 3}"} if roll < 0.12 else {}
            namespace = "a" if labels else dice.choice("abc")
            alive[f"p{step}"] = pod(f"p{step}", step % 2, cpu=1, namespace=namespace, labels=labels)
            rig.create(alive[f"p{step}"])
        elif roll < 0.45 and entry:
            rig.delete(alive.pop(entry.head.uid))
        elif roll < 0.65 and entry and entry.stage in (Stage.RESERVED, Stage.UNSCHEDULABLE):
            rig.queue.fail(entry.head.uid, "bad")
        elif roll < 0.8 and entry and entry.stage is Stage.RESERVED:
            rig.queue.ready(entry.head.uid)
            rig.queue.outdated(entry.head.uid)
        elif roll > 0.98:
            rig.batches.restore(rig.store.reset())
        else:
            rig.cycle(dice.choice((0, 1, 3, 50)))
        units = rig.queue.units
        assert units.by_uid.keys() == alive.keys() and not rig.batches.ledger.suspect
        for stage in Stage:
            assert units.pods_in[stage] == sum(e.stage is stage for e in units.by_uid.values())
        holding = {entry.head.uid for entry in units.staged[Stage.RESERVED]}
        assert holding == set(rig.engine.state.pods.reserved)
    seen = {str(move.reason) for move in rig.moves}
    assert seen >= {"gated", "backed_off", "rejected", "woken", "placed", "outdated", "failed"}


def test_only_the_locks_holder_can_change_the_queues(in_redis, redis):
    old = Rig(pod("p"), store=in_redis())
    old.take(0)
    in_redis("b/x.1")
    for change in (old.take, old.store.reset):
        with pytest.raises(LockLost):
            change()
    assert redis.zcard(KEYS.active) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda redis: redis.delete(KEYS.active),
        lambda redis: redis.decr(KEYS.sequence),
        lambda redis: redis.zadd(KEYS.active, {"junk": 0}),
    ],
    ids=["a queue is deleted", "a write is forgotten", "a stranger is added"],
)
def test_damage_is_noticed_and_repaired(in_redis, redis, damage):
    rig = Rig(pod("p"), store=in_redis())
    rig.take(0)
    damage(redis)
    rig.take(0)
    assert rig.batches.ledger.suspect
    rig.batches.restore(rig.store.reset())
    assert (rig.take(), rig.batches.ledger.suspect) == (["p"], False)


def test_a_large_backlog_leaves_nothing_behind(in_redis, redis):
    pods = [pod(f"p{n}", version=n) for n in range(3500)]
    rig = Rig(*pods, store=in_redis())
    assert rig.take(2) == ["p0", "p1"]
    for each in pods:
        rig.delete(each)
    rig.take()
    assert {key.decode() for key in redis.scan_iter()} == {KEYS.lock, KEYS.sequence}


def test_only_the_latest_decisions_are_kept(in_redis, redis, monkeypatch):
    monkeypatch.setattr(queues, "DECISIONS_KEPT", 2)
    rig = Rig(store=(leader := in_redis()))
    for uid in "abc":
        leader.store.record(uid, RecordedDecision(f"node-{uid}", 0, 1, 1, 1, ()))
        rig.take()
    assert leader.run(leader.view.decision("a")) is None
    assert leader.run(leader.view.decision("c")).node == "node-c"
    assert redis.hlen(KEYS.decisions) == 2


def test_others_read_the_stored_stage_of_every_member(in_redis):
    pods = [pod(name, 9, version=n) for n, name in enumerate(("placed", "paused", "first"))]
    gang = [edit(each, metadata={"uid": f"g{n}"}) for n, each in enumerate(members("g", 2))]
    rig = Rig(objects.node("n"), group("g", 2), *pods, *gang, store=(leader := in_redis()))
    rig.cycle(1)
    rig.take(1)
    rig.queue.pause(rig.entry("paused"), lambda: True)
    for uid in ("placed", "paused"):  # the second is from an attempt whose bind failed
        leader.store.record(uid, RecordedDecision("n", 0, 1, 1, 1, ()))
    rig.take(0)
    found = [leader.run(leader.view.position(record(each))) for each in (*pods, *gang)]
    assert [(each.queue, each.stage, each.ahead) for each in found] == [
        ("inflight", "reserved", None),
        ("inflight", "paused", None),
        ("active", "active", 0),
        ("active", "active", 1),
        ("active", "active", 1),
    ]
    assert leader.run(leader.view.holding_room()).keys() == {"placed"}


def test_what_release_0_2_stored_still_opens(in_redis, redis):
    redis.zadd("berth:{berth}:v1:unschedulable", {"7fffffff:070dbd880:0000000000000001:p": 1})
    history = '{"enqueued":5.0,"since":6.0,"attempts":3,"rejections":3,"backoff":4.0,"parked":true}'
    redis.hset("berth:{berth}:v1:pods", "p", history)
    rig = Rig(pod("p"), store=in_redis(), now=START)
    assert (rig.take(), rig.batches.ledger.suspect) == (["p"], False)
    assert (rig.entry("p").history.attempts, rig.entry("p").history.enqueued) == (3, 5.0)
