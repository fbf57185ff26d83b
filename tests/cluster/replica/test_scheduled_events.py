"""Who writes a bind's event: the rules alone, then with real replicas."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from cluster.coordination.view import ReplicaEntry
from cluster.kube.client import ApiClient
from cluster.kube.credentials import Credentials
from cluster.kube.writes import Writer
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from cluster.lab.sandbox.webhook import Webhook
from cluster.leader import events as events_module
from cluster.leader.events import EventRecorder
from cluster.replica.scheduled_events import PATIENCE, ScheduledEvents
from tests.cluster.kube.following import until
from workers.model import parse


class Replicas:
    """Replicas by name, of which "a" leads. A bind is known by its version."""

    def __init__(self, *names):
        self.now, self.version, self.leader = 0.0, 0, "a"
        self.members, self.written = {}, []
        for name in names:
            self.start(name)
        self.exchange()

    def start(self, name):
        queue = []
        events = ScheduledEvents(name, lambda *job: queue.append(job), lambda: self.now)
        self.members[name] = SimpleNamespace(events=events, queue=queue, listed_at=self.version)

    def bind(self):
        self.version += 1
        for member in self.members.values():
            member.events.bound(SimpleNamespace(resource_version=self.version))

    def write(self, name, count=None, unanswered=False):
        queue = self.members[name].queue
        for pod, on_finish in queue[:count]:
            if not unanswered:
                self.written.append((name, pod.resource_version))
            on_finish(unanswered=unanswered)
        del queue[:count]

    def exchange(self):
        entries = [
            entry(name, events=member.events.progress(member.listed_at, self.version))
            for name, member in self.members.items()
        ]
        for name, member in self.members.items():
            member.events.update([each for each in entries if each.id != name], self.leader)

    def settle(self):
        for _ in range(3):
            self.exchange()
            for name in self.members:
                self.write(name)
            self.now += PATIENCE / 2
        return self.written


def entry(name, **fields):
    return ReplicaEntry(id=name, version="", ready=True, **fields)


@pytest.mark.parametrize(("names", "writer"), [("a", "a"), ("ab", "b"), ("abc", "b")])
def test_one_replica_writes_and_it_is_a_standby_if_there_is_one(names, writer):
    replicas = Replicas(*names)
    replicas.bind()
    assert replicas.settle() == [(writer, 1)]


def test_what_a_dead_writer_had_not_announced_is_written_by_the_next():
    replicas = Replicas("a", "b")
    for _ in range(3):
        replicas.bind()
    replicas.write("b", count=1)
    replicas.exchange()
    del replicas.members["b"]
    replicas.start("b")  # it is back before it was missed, and knows nothing of those binds
    assert replicas.settle() == [("b", 1), ("a", 2), ("a", 3)]


def test_a_writer_that_the_api_server_does_not_answer_is_passed_over():
    replicas = Replicas("a", "b")
    replicas.bind()
    for _ in range(4):
        replicas.write("b", unanswered=True)
        replicas.exchange()
        replicas.write("a")
        replicas.now += PATIENCE / 2
    assert replicas.written == [("a", 1)]


@pytest.mark.parametrize("seed", range(5))
def test_no_event_is_lost_while_one_replica_that_saw_the_bind_lives(seed):
    chance = random.Random(seed)
    for _ in range(50):
        replicas = Replicas("a", "b", "c")
        survivor = chance.choice("abc")
        for _ in range(60):
            name = chance.choice("abc")
            match chance.randrange(7):
                case 0 | 1:
                    replicas.bind()
                case 2:
                    replicas.write(name, chance.randrange(3), unanswered=chance.random() < 0.3)
                case 3:
                    replicas.exchange()
                case 4:
                    replicas.leader = name
                case 5 if name != survivor:
                    replicas.start(name)
                case 6:
                    chance.shuffle(replicas.members[name].queue)
        assert {version for _, version in replicas.settle()} == {*range(1, replicas.version + 1)}


def scheduled_events(api):
    """Each event's pod and writer."""
    path = "/apis/events.k8s.io/v1/namespaces/default/events"
    return sorted(
        (event["regarding"]["name"], event["reportingInstance"].removeprefix("berth-"))
        for event in api.request("GET", path)["items"]
        if event["reason"] == "Scheduled"
    )


def test_a_standby_writes_them_and_the_leader_makes_up_for_its_death(sandbox, api):
    api.create(objects.node("node"))
    leader = sandbox.start_berth(replicas=2, workers=0, args=["--lock-ttl=20"])
    (standby,) = (each for each in sandbox.replicas.values() if each is not leader)

    def standby_writes(numbers=iter(range(100))):  # noqa: B008
        name = f"early-{next(numbers)}"
        api.create(objects.pod(name, cpu="1m"))
        return (
            wait_until(lambda: dict(scheduled_events(api)).get(name), "its event") == standby.name
        )

    wait_until(standby_writes, "the replicas to hear of each other")
    api.create(objects.pod("foreign", cpu=1000))
    binding = {"metadata": {"name": "foreign"}, "target": {"kind": "Node", "name": "other"}}
    api.request("POST", "/api/v1/namespaces/default/pods/foreign/binding", binding)
    standby.freeze()
    api.create(objects.pod("late"))
    sandbox.wait_bound("late")
    standby.kill()
    wait_until(lambda: ("late", leader.name) in scheduled_events(api), "the leader's event")
    pods = [pod for pod, _ in scheduled_events(api)]
    assert len(pods) == len(set(pods)) and "foreign" not in pods
    assert leader.metrics().value("berth_dropped_events_total") == 0


def test_slow_events_in_one_namespace_neither_delay_nor_crowd_out_anothers(
    sandbox, api, monkeypatch
):
    monkeypatch.setattr(events_module, "_QUEUE_SIZE", 150)
    api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "slow"}})
    dropped, finished = [], []

    def bound(name, namespace):
        pod = objects.pod(name, nodeName="node")
        pod["metadata"] |= {"namespace": namespace, "uid": name}
        return parse("Pod", pod)

    async def scenario(webhook):
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            recorder = EventRecorder(Writer(client), "me", lambda: dropped.append(1))
            running = asyncio.create_task(recorder.run())
            for number in range(200):
                recorder.scheduled(bound(f"slow-{number}", "slow"))
            await until(lambda: webhook.holding >= 8)
            for _ in range(2):
                recorder.scheduled(bound("quick", "default"), lambda **how: finished.append(how))
            await until(lambda: len(finished) == 2)
            assert len(webhook.reviewed) == webhook.holding  # none of the slow ones is through
            running.cancel()
            await asyncio.wait([running])

    with Webhook(sandbox, ["events"], namespaces=["slow"], delay=25) as webhook:
        asyncio.run(scenario(webhook))
    assert scheduled_events(api) == [("quick", "me")]
    assert len(dropped) == 50
