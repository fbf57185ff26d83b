"""Batch size, shards, kept replies and lost or slow messages never change a decision."""

import itertools
import random
from collections import Counter, deque

import pytest

from tests.differential.story import Story
from workers.engine import SHARDS, Engine, Placed
from workers.sharding import ShardReplica, ShardSender
from workers.sharding.work import WorkItems

SEEDS = range(100, 112)
AS_IF_EXTERNAL = {"TaintToleration", "NodePorts", "NodeResourcesBalancedAllocation"}
ROUNDS, PODS_A_ROUND = 6, 12


class Workers:
    """Workers whose shards move about, whose messages get lost, and who restart."""

    def __init__(self, engine, count, dice):
        self.dice = dice
        self.senders = [ShardSender(engine) for _ in range(count)]
        self.replicas = [ShardReplica(None) for _ in range(count)]
        self.evaluator, self.items = engine.state.evaluator, WorkItems(engine)
        self.under_way = [deque() for _ in range(count)]
        self.seen = Counter()
        self._deal()

    def _deal(self):
        """Now and then some shards go to nobody, and so stay with the leader."""
        hands = len(self.senders) + (not self.senders or self.dice.random() < 0.3)
        self.owners = [self.dice.randrange(hands) for _ in range(SHARDS)]

    def ask(self, batch):
        """Only what has no answer, in tasks of any size, with some shards left to the leader."""
        dice = self.dice
        if dice.random() < 0.1:
            self._deal()
        new = self.items.raised_by(batch)[1] if batch else []
        self.seen["classes not asked about"] += len(batch.classes) - len(new) if batch else 0
        for worker, sender in enumerate(self.senders):
            shards = frozenset(s for s, owner in enumerate(self.owners) if owner == worker)
            skipped = frozenset(s for s in shards if dice.random() < 0.1)
            cut = dice.randint(0, len(new))
            for task in filter(None, (new[:cut], new[cut:])) if new else [[]]:
                while len(self.under_way[worker]) > 3:
                    self._deliver(worker)
                self.under_way[worker].append(sender.request(task, shards, skipped))
        self.work(chance=0.8)

    def work(self, chance):
        for worker, requests in enumerate(self.under_way):
            while requests and self.dice.random() < chance:
                self._deliver(worker)

    def _deliver(self, worker):
        request = self.under_way[worker].popleft()
        fault = self.dice.choice([None] * 18 + ["request lost", "reply lost", "restart"])
        if fault == "restart":
            self.replicas[worker] = ShardReplica(None)
        if fault != "request lost":
            reply = self.replicas[worker].handle(request).reply
            if fault != "reply lost":
                answer = self.senders[worker].accept(reply)
                self.evaluator.learn(answer)
                self.seen["results"] += len(answer.results)
                self.seen["on demand"] += len(answer.evaluated)


def essentials(decision):
    if isinstance(decision, Placed):
        return (
            decision.pod.key,
            decision.node,
            decision.feasible,
            decision.ranking,
            decision.writes,
        )
    victims = {victim.key for victim in decision.victims}
    return decision.pod.key, decision.message, decision.plugins, decision.nominated_node, victims


def replay(story, batch_size, worker_count, dice):
    engine = Engine(story.config)
    workers = Workers(engine, worker_count, dice)
    for played in story.rounds:
        for method, *arguments in played.calls:
            getattr(engine, method)(*arguments)
            if dice.random() < 0.02:
                workers.ask(None)
        queue = list(played.decisions)
        while queue:
            batch = engine.plan([engine.get("Pod", d.pod.key) for d in queue[:batch_size]])
            workers.ask(batch)
            # Pods that are expected next.
            ahead = [engine.get("Pod", d.pod.key) for d in queue[batch_size : 2 * batch_size]]
            if ahead and dice.random() < 0.5:
                workers.ask(engine.plan(ahead))
            # A leader may stop early, and explain a pod between two decisions.
            stop = dice.choice([None, None, None, dice.randint(1, batch_size)])
            for decision in itertools.islice(engine.place(batch), stop):
                assert essentials(decision) == essentials(queue.pop(0))
                workers.work(chance=0.3)
                if queue and dice.random() < 0.03:
                    engine.explain(engine.get("Pod", dice.choice(queue).pod.key))
            assert not batch.rejected_winners
    assert bool(workers.seen["results"]) == bool(worker_count)
    return workers.seen


@pytest.mark.parametrize("seed", SEEDS)
def test_any_batching_and_sharding_decides_as_the_reference_does(seed, monkeypatch):
    story = Story(seed, "round-robin" if seed % 3 == 0 else "random")
    for _ in range(ROUNDS):
        story.play_round(PODS_A_ROUND)
    kinds = Counter(type(d) for played in story.rounds for d in played.decisions)
    assert len(kinds) == 2, "the story should both place and refuse pods"

    if seed % 2:  # these are then evaluated on demand, behind guards
        monkeypatch.setattr("workers.framework.calls.is_external", AS_IF_EXTERNAL.__contains__)
    dice, seen = random.Random(seed), Counter()
    for batch_size, worker_count in (128, 0), (128, 1), (dice.randint(2, 9), 3), (1, 2):
        seen += replay(story, batch_size, worker_count, dice)
    assert seen["classes not asked about"]
    assert bool(seen["on demand"]) == bool(seed % 2)
