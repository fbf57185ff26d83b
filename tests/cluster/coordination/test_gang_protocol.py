"""A gang in the protocol simulation. The window holds one intent, so leaders die between binds."""

import contextlib

import pytest

from cluster.coordination.commit_log import CommitLog, OpenGroup, Unconfirmed
from tests.cluster.coordination import simulation
from tests.cluster.coordination.simulation import FAULTS_END, NODES, Replica, World
from tests.cluster.coordination.test_protocol import forgetting

SEEDS = range(300)
MEMBERS = ("g0", "g1")
TIMEOUT = 8.0


class GangReplica(Replica):
    async def lead(self, token):
        world = self.world
        log = world.log_class(self, self, self, token, self.sleep)
        await log.claim()
        await log.catch_up()
        while True:
            self.apply()
            for uid in list(log.open):
                log.settle(uid)
            self.fence(log.open.values())
            self.see_to_the_gang(log)
            if intent := self.next_intent(log):
                log.add(intent)
            if intent or log.outdated:
                await log.commit()
            else:
                with contextlib.suppress(Unconfirmed):
                    await log.verify()
            if intent:
                self.send(world.bind, intent)
            await self.sleep(0.2)

    def bound_members(self):
        return [name for name in MEMBERS if self.pods.get(name, (0, ""))[1]]

    def see_to_the_gang(self, log):
        if (record := log.groups.get("gang")) is None:
            return
        bound, late = self.bound_members(), self.world.now > record.deadline
        if len(bound) == len(MEMBERS):
            log.close_group("gang")
        elif late and not log.open.keys() & set(MEMBERS):
            if bound and record.roll_back:
                self.send(self.world.delete, bound[0])
            else:
                log.close_group("gang")

    def next_intent(self, log):
        taken = {node for _, node in self.pods.values()} | {i.node for i in log.open.values()}
        free = [node for node in NODES if node not in taken]
        waiting = [intent for intent in self.unbound() if intent.uid not in log.open]
        members = [intent for intent in waiting if intent.name in MEMBERS]
        others = [intent for intent in waiting if intent.name not in MEMBERS]
        now, record = self.world.now, log.groups.get("gang")
        if record:  # its members come first, and the room of one that is denied stays its own
            waiting = members if now < record.deadline else []
        elif len(members) == len(MEMBERS) <= len(free) and not self.world.tried_in_vain:
            log.open_group(OpenGroup("", "gang", now, now + TIMEOUT, self.world.rolls_back))
            waiting = members
        else:
            waiting = others
        return waiting[0]._replace(node=free[0]) if waiting and free else None


class GangWorld(World):
    def __init__(self, seed, log_class=CommitLog, denied="", rolls_back=True):
        self.denied, self.rolls_back, self.tried_in_vain = denied, rolls_back, False
        super().__init__(seed, log_class)
        for name in MEMBERS:
            self.after(0.01, self.write_pod, name, "")

    def fault(self):
        """A lost Lease loses the record, and a whole gang may lose a member like any pod."""
        lease, write_pod = self.lease, self.write_pod
        self.write_pod = lambda name, node: name in MEMBERS or write_pod(name, node)
        super().fault()
        self.lease = lease
        del self.write_pod

    def bind(self, intent):
        if intent.name != self.denied:
            super().bind(intent)

    def delete(self, name):
        if name in self.pods:
            self.tried_in_vain = True
            self.write_pod(name, None)

    def bound_in_the_end(self):
        assert self.run(), "it stalled"
        return sum(bool(self.pods.get(name, (0, ""))[1]) for name in MEMBERS)

    def run(self):
        while super().run():
            if not self.lease.log.groups and self.now > FAULTS_END:
                return True
        return False


@pytest.fixture(autouse=True)
def gang_replicas(monkeypatch):
    monkeypatch.setattr(simulation, "Replica", GangReplica)


def test_a_gang_ends_whole_or_not_at_all():
    ends = [GangWorld(seed).bound_in_the_end() for seed in SEEDS]
    assert 1 not in ends
    assert ends.count(len(MEMBERS)) > len(SEEDS) / 2


def test_a_gang_with_a_member_that_is_always_denied_is_rolled_back():
    assert {GangWorld(seed, denied="g1").bound_in_the_end() for seed in SEEDS[:100]} == {0}


@pytest.mark.parametrize(
    "weakened",
    [
        pytest.param({"log_class": forgetting(groups=())}, id="record"),
        pytest.param({"denied": "g1", "rolls_back": False}, id="rollback"),
    ],
)
def test_some_schedule_leaves_a_gang_partly_bound_without_the(weakened):
    assert any(GangWorld(seed, **weakened).bound_in_the_end() == 1 for seed in SEEDS)
