"""Batch size, shards and lost messages never change a decision."""

import itertools
import random
from collections import Counter

import pytest

from tests.differential.story import Story
from workers.engine import SHARDS, Engine, Placed
from workers.sharding import ShardReplica, ShardSender

SEEDS = range(100, 112)
ROUNDS, PODS_A_ROUND = 6, 12


class Workers:
    """Workers whose shards move about, whose messages get lost, and who restart."""

    def __init__(self, engine, count, dice):
        self.dice = dice
        self.senders = [ShardSender(engine) for _ in range(count)]
        self.replicas = [ShardReplica(None) for _ in range(count)]
        self.answered_shards = 0
        self._deal()

    def _deal(self):
        """Now and then some shards go to nobody, and so stay with the leader."""
        hands = len(self.senders) + (not self.senders or self.dice.random() < 0.3)
        self.owners = [self.dice.randrange(hands) for _ in range(SHARDS)]

    def evaluate(self, batch):
        if self.dice.random() < 0.1:
            self._deal()
        answers = []
        for worker, sender in enumerate(self.senders):
            shards = frozenset(s for s, owner in enumerate(self.owners) if owner == worker)
            request = sender.request(batch, shards)
            fault = self.dice.choice([None] * 12 + ["request lost", "reply lost", "restart"])
            if fault == "restart":
                self.replicas[worker] = ShardReplica(None)
            if fault != "request lost":
                reply = self.replicas[worker].handle(request).reply
                if fault != "reply lost":
                    answers.append(sender.accept(reply))
        self.answered_shards += sum(len(answer.shards) for answer in answers)
        return answers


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
                workers.evaluate(None)
        queue = list(played.decisions)
        while queue:
            batch = engine.plan([engine.get("Pod", d.pod.key) for d in queue[:batch_size]])
            # A leader may stop early, and explain a pod between two decisions.
            stop = dice.choice([None, None, None, dice.randint(1, batch_size)])
            for decision in itertools.islice(engine.place(batch, workers.evaluate(batch)), stop):
                assert essentials(decision) == essentials(queue.pop(0))
                if queue and dice.random() < 0.03:
                    engine.explain(engine.get("Pod", dice.choice(queue).pod.key))
            assert batch.rejected_winners == 0
    assert bool(workers.answered_shards) == bool(worker_count)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_batching_and_sharding_decides_as_the_reference_does(seed):
    story = Story(seed, "round-robin" if seed % 3 == 0 else "random")
    for _ in range(ROUNDS):
        story.play_round(PODS_A_ROUND)
    kinds = Counter(type(d) for played in story.rounds for d in played.decisions)
    assert len(kinds) == 2, "the story should both place and refuse pods"

    dice = random.Random(seed)
    for batch_size, worker_count in (128, 0), (128, 1), (dice.randint(2, 9), 3), (1, 2):
        replay(story, batch_size, worker_count, dice)
