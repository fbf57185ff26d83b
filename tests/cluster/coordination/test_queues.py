"""The three queues on a real Redis."""

import asyncio

import pytest
from msgspec.structs import replace

from cluster.coordination import queues as queues_module
from cluster.coordination.commit_log import CannotLead
from cluster.coordination.queues import Depths, Queues, RecordedDecision, backoff_seconds
from cluster.coordination.view import RedisView
from cluster.lab.sandbox import objects
from workers.model import parse
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys

KEYS = Keys("berth")
HOUR = 3600


def pod(name, priority=0, second=0, version=1):
    obj = objects.pod(name, priority=priority)
    created = f"2030-01-01T00:00:{second:02}Z"
    obj["metadata"] |= {"uid": name, "creationTimestamp": created, "resourceVersion": str(version)}
    return parse("Pod", obj)


class Leader:
    """Queues behind blocking calls. Backoffs last an hour, so none ends by itself."""

    def __init__(self, runner, client, token="a/x.1", **settings):
        self.run, self.client = runner.run, client
        self.run(self._take_lock(token))
        settings = {"initial_backoff": HOUR, "max_backoff": 9 * HOUR} | settings
        self.queues = Queues(client, KEYS, token, **settings)
        self.histories = {}

    async def _take_lock(self, token):
        await self.client.set(KEYS.lock, token)

    def reconcile(self, *pods, held=()):
        self.run(self.queues.reconcile({pod.uid: (pod, 1.0) for pod in pods}, held))

    def pop(self, count=100):
        popped = self.run(self.queues.pop(count))
        self.histories |= {uid: replace(h, attempts=h.attempts + 1) for uid, h in popped}
        return [uid for uid, _ in popped]

    def requeue(self, verb, uid):
        getattr(self.queues, verb)(uid, self.histories[uid])


@pytest.fixture
def lead(redis_sandbox):
    with asyncio.Runner() as runner:
        client = RedisAddress.parse(redis_sandbox.redis_url).async_client(10)
        yield lambda *args, **settings: Leader(runner, client, *args, **settings)
        runner.run(client.aclose())


@pytest.fixture
def redis(redis_sandbox):
    return redis_sandbox.redis_servers.client()


def test_backoff_doubles_up_to_two_minutes():
    waits = [backoff_seconds(n, 1, 120) for n in (1, 2, 3, 7, 8, 100_000)]
    assert waits == [1, 2, 4, 64, 120, 120]


def test_order_is_priority_then_creation_then_arrival(lead):
    leader = lead()
    leader.reconcile(
        pod("lowest", -(2**31)),
        pod("later", second=9),
        pod("a-second", version=17),
        pod("z-first", version=9),
        pod("highest", 2**31 - 1, second=59),
    )
    assert leader.pop() == ["highest", "z-first", "a-second", "later", "lowest"]


def test_a_retried_pod_keeps_its_place_by_creation_time(lead):
    leader = lead(initial_backoff=0)
    leader.reconcile(pod("old"))
    leader.pop()
    leader.queues.add(pod("new", second=5), 1.0)
    leader.requeue("retry", "old")
    assert leader.pop() == ["old", "new"]


@pytest.mark.parametrize(("early_retry", "expected"), [(True, ["p"]), (False, [])])
def test_a_woken_pod_is_taken_early_only_if_allowed(lead, early_retry, expected):
    leader = lead(early_retry=early_retry)
    leader.reconcile(pod("p"))
    leader.pop()
    leader.requeue("park", "p")
    assert (leader.pop(), leader.queues.depths) == ([], Depths(unschedulable=1))
    leader.queues.wake("p")
    assert leader.pop() == expected


def test_a_busy_leader_takes_nothing_early(lead):
    leader = lead()
    leader.reconcile(pod("old"), pod("new", second=5))
    leader.pop(1)
    leader.requeue("park", "old")
    leader.queues.wake("old")
    assert (leader.pop(), leader.pop()) == (["new"], ["old"])


def test_an_error_is_never_retried_early(lead):
    leader = lead()
    leader.reconcile(pod("p"))
    leader.pop()
    leader.requeue("fail", "p")
    leader.queues.wake("p")
    assert (leader.pop(), leader.queues.depths) == ([], Depths(backoff=1))
    assert leader.queues.ready_in() > HOUR / 2


def test_old_pods_that_keep_failing_get_only_a_share_of_each_batch(lead):
    leader = lead(initial_backoff=0)
    denied = [pod(f"denied-{n}") for n in range(64)]
    leader.reconcile(*denied, *(pod(f"fine-{n}", second=5) for n in range(64)))
    for uid in leader.pop(64):
        leader.requeue("fail", uid)
    assert sum(uid.startswith("denied") for uid in leader.pop(32)) == 4


def test_a_successor_keeps_attempts_and_backoff_and_loses_no_pod(lead, redis):
    old = lead()
    pods = [pod(name) for name in ("parked", "failed", "in-flight", "held", "deleted")]
    old.reconcile(*pods)
    old.pop()
    old.requeue("park", "parked")
    old.requeue("fail", "failed")
    old.pop()

    new = lead("b/x.1")
    with pytest.raises(CannotLead):
        old.pop()
    new.reconcile(*pods[:-1], pod("unseen"), held={"held"})
    assert (new.pop(), new.pop(), new.pop()) == (["in-flight", "unseen"], ["parked"], [])
    assert new.histories["parked"].attempts == 2
    assert new.queues.depths == Depths(backoff=1, inflight=4)
    assert not new.queues.suspect
    assert not redis.hexists(KEYS.pods, "deleted")


@pytest.mark.parametrize(
    "damage",
    [
        lambda redis: redis.delete(KEYS.active),
        lambda redis: redis.decr(KEYS.sequence),
        lambda redis: redis.zadd(KEYS.active, {"junk": 0}),
    ],
    ids=["a queue is deleted", "a write is forgotten", "a stranger is added"],
)
def test_damage_is_noticed_and_repaired(lead, redis, damage):
    leader = lead()
    leader.reconcile(pod("p"))
    leader.pop(0)
    damage(redis)
    leader.pop(0)
    assert leader.queues.suspect
    leader.reconcile(pod("p"))
    assert (leader.pop(), leader.queues.suspect) == (["p"], False)


def test_a_large_backlog_leaves_nothing_behind(lead, redis):
    leader = lead()
    pods = [pod(f"p{n}", version=n) for n in range(2500)]
    leader.reconcile(*pods)
    assert leader.pop(2) == ["p0", "p1"]
    for each in pods:
        leader.queues.drop(each.uid)
    leader.pop()
    assert {key.decode() for key in redis.scan_iter()} == {KEYS.lock, KEYS.sequence}


def test_only_the_latest_decisions_are_kept(lead, redis, monkeypatch):
    monkeypatch.setattr(queues_module, "DECISIONS_KEPT", 2)
    leader = lead()
    for uid in "abc":
        leader.queues.record(uid, RecordedDecision(f"node-{uid}", 0, 1, 1, 1, ()))
        leader.pop()
    view = RedisView(leader.client, KEYS)
    assert leader.run(view.decision("a")) is None
    assert leader.run(view.decision("c")).node == "node-c"
    assert redis.hlen(KEYS.decisions) == 2


def test_a_pods_position_can_be_looked_up(lead):
    leader = lead()
    pods = [pod(name, version=n) for n, name in enumerate(("parked", "first", "second"))]
    leader.reconcile(*pods)
    leader.pop(1)
    leader.requeue("park", "parked")
    leader.pop(0)
    parked, _, second = (leader.run(RedisView(leader.client, KEYS).position(each)) for each in pods)
    assert (parked.queue, parked.history.attempts) == ("unschedulable", 1)
    assert HOUR / 2 < parked.backoff_left <= HOUR
    assert (second.queue, second.ahead) == ("active", 1)


def test_format_1_still_opens(lead, redis):
    ticket = "7fffffff:070dbd880:0000000000000001:p"
    redis.zadd("berth:{berth}:v1:unschedulable", {ticket: 1})
    history = '{"enqueued":5.0,"since":6.0,"attempts":3,"rejections":3,"backoff":4.0,"parked":true}'
    redis.hset("berth:{berth}:v1:pods", "p", history)
    leader = lead()
    leader.reconcile(pod("p"))
    assert leader.pop() == ["p"]
    assert (leader.histories["p"].attempts, leader.histories["p"].enqueued) == (4, 5.0)
