"""A model scheduler on a lagging watch, whose binds land in any order or fail."""

import random
from collections import Counter

import pytest

from cluster.lab.sandbox.objects import node, pod, spread
from tests.cluster.lab.audit.story import Story

WEB = {"app": "web"}
ZONES = "abc"


class Model:
    """Spreads by maxSkew 1 on what it has seen. A `forgetful` one ignores its open intents."""

    def __init__(self, seed, forgetful):
        self.random = random.Random(seed)
        self.forgetful = forgetful
        self.story = Story(*(node(zone, 100, zone=zone) for zone in ZONES))
        self.unseen, self.seen, self.watermark = [], {}, 0
        self.reserved, self.sent = {}, []

    def changed(self, name):
        found = self.story.objects.get(("Pod", name))
        where = found and found["spec"].get("nodeName", "")
        self.unseen.append((self.story.version, name, where))

    def create(self):
        name = f"p{self.story.version}"
        self.story.add(pod(name, labels=WEB, topologySpreadConstraints=[spread(WEB)]))
        self.changed(name)

    def delete(self):
        if bound := [name for name, (_, where) in self.seen.items() if where]:
            name = self.random.choice(bound)
            if self.story.version_of(name):
                self.story.delete(name)
                self.changed(name)

    def cycle(self):
        for _ in range(self.random.randint(0, len(self.unseen))):
            self.watermark, name, where = self.unseen.pop(0)
            self.seen[name] = (self.watermark, where)
            self.reserved.pop(name, None)
        counts = Counter(where for _, where in self.seen.values())
        if not self.forgetful:
            counts.update(self.reserved.values())
        batch = {}
        for name, (_, where) in self.seen.items():
            if where == "" and name not in self.reserved:
                batch[name] = min(self.random.sample(ZONES, 3), key=counts.__getitem__)
                counts[batch[name]] += 1
        self.reserved |= batch
        self.sent += batch.items()
        self.story.commit(watermark=self.watermark, **batch)

    def land(self):
        if self.sent:
            name, where = self.sent.pop(self.random.randrange(len(self.sent)))
            if self.random.random() < 0.2:
                self.story.change(name, metadata={"annotations": {"berth/fenced": "1"}})
            else:
                self.story.bind(name, where)
            self.changed(name)

    def run(self):
        steps = (self.create, self.delete, self.cycle, self.land)
        for step in self.random.choices(steps, (3, 1, 3, 4), k=200):
            step()
        return self.story.checks()


@pytest.mark.parametrize("forgetful", [False, True])
def test_only_a_wrong_scheduler_is_reported(forgetful):
    runs = [Model(seed, forgetful).run() for seed in range(30)]
    assert sum(run.judged["skew"] for run in runs) > 1000
    assert {found.check for run in runs for found in run.violations} <= {"skew"}
    caught = sum(bool(run.violations) for run in runs)
    assert caught >= 20 if forgetful else caught == 0
