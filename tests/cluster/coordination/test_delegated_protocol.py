"""The protocol simulation with an extender that changes each pod, and then binds it by UID."""

import contextlib
import math

import pytest
from msgspec.structs import replace

from cluster.coordination.commit_log import CommitLog, Unconfirmed
from tests.cluster.coordination import simulation
from tests.cluster.coordination.simulation import NODES, Overcommit, Replica, World

SEEDS = range(400)


class ExtenderWorld(World):
    def __init__(self, seed, log_class=CommitLog, patience=math.inf, keeps_lease=True):
        """`patience` is how long after a call in doubt a refusal may free the room."""
        self.patience, self.keeps_lease, self.formats = patience, keeps_lease, set()
        self.refusals = 0
        super().__init__(seed, log_class, preconditions=False)

    def fault(self):
        lease = self.lease
        super().fault()
        if self.keeps_lease:
            self.lease = lease

    def swap(self, current, log):
        self.formats.add((log.format, bool(log.intents)))
        return super().swap(current, log)

    def extender(self, intent):
        """False is an Error, after which this call binds nothing."""
        if not self.calm and self.random.random() < 0.3:
            self.refusals += 1
            return False
        if self.pods.get(intent.name, (0, "gone"))[1] == "":
            self.write_pod(intent.name, "")
        self.after(self.latency(), self.bind, intent)
        return True


class Delegating(Replica):
    async def lead(self, token):
        world = self.world
        log = world.log_class(self, self, self, token, self.sleep)
        await log.claim()
        in_doubt_at = {intent.uid: world.now for intent in await log.catch_up()}
        while True:
            self.apply()
            for uid in list(log.open):
                log.settle(uid)
            taken = {node for _, node in self.pods.values()} | {i.node for i in log.open.values()}
            waiting = [intent for intent in self.unbound() if intent.uid not in log.open]
            world.random.shuffle(waiting)
            free = [node for node in NODES if node not in taken]
            for pod, node in zip(waiting, free, strict=False):
                log.add(pod._replace(node=node), delegated=True)
            if (waiting and free) or log.outdated:
                await log.commit()
            else:
                with contextlib.suppress(Unconfirmed):
                    await log.verify()
            for uid, intent in list(log.open.items()):
                if not await self.is_refused(intent):
                    in_doubt_at[uid] = world.now
                elif uid not in in_doubt_at or world.now - in_doubt_at[uid] >= world.patience:
                    log.abandon(uid)
            await self.sleep(0.2)

    async def is_refused(self, intent):
        with contextlib.suppress(Unconfirmed):
            return not await self.call(self.world.extender, intent)
        return False

    def bindable(self, intent):
        return self.pods.get(intent.name, (0, "gone"))[1] == ""


@pytest.fixture(autouse=True)
def delegating_replicas(monkeypatch):
    monkeypatch.setattr(simulation, "Replica", Delegating)


def test_no_schedule_overcommits_or_stalls_and_format_2_ends_with_the_last_mark():
    refusals, formats = 0, set()
    for seed in SEEDS:
        world = ExtenderWorld(seed)
        assert world.run(), f"seed {seed} stalled"
        refusals, formats = refusals + world.refusals, formats | world.formats
    assert refusals > 100
    assert formats == {(1, False), (2, True)}


class NeverMarks(CommitLog):
    def add(self, intent, *, delegated=False):
        super().add(intent)


class ForgetsMarks(CommitLog):
    async def catch_up(self):
        self._stored = self._stored._replace(log=replace(self._stored.log, delegated=()))
        return await super().catch_up()


@pytest.mark.parametrize(
    "weakened",
    [
        pytest.param({"log_class": NeverMarks}, id="mark"),
        pytest.param({"log_class": ForgetsMarks}, id="mark in the Lease"),
        pytest.param({"patience": 0}, id="wait for a call in doubt"),
        pytest.param({"keeps_lease": False}, id="Lease, whose loss no fence can make up for"),
    ],
)
def test_some_schedule_overcommits_without_the(weakened):
    with pytest.raises(Overcommit):
        for seed in range(3000):
            ExtenderWorld(seed, **weakened).run()
