"""The simulated world, with a Redis that some or all replicas cannot reach.

Its replicas run both elections, joined as `Leadership` joins them, and renew the Lease.
"""

import contextlib
import math

from cluster.coordination.commit_log import CannotLead, Unconfirmed
from cluster.coordination.election import Election, LockUnavailable, replica_of
from cluster.coordination.lease_election import DURATION, RENEW_EVERY, LeaseElection
from cluster.coordination.notice import Notice
from tests.cluster.coordination.simulation import TTL, Replica, World, suspend


class OutageWorld(World):
    """Beside the other faults, Redis goes and comes. For odd seeds it is gone at the end."""

    def __init__(self, seed, lock_election=Election, lease_election=LeaseElection, **settings):
        self.lock_election, self.lease_election = lock_election, lease_election
        self.redis_down = self.api_down = False
        self.terms = []  # when each claimed the Lease, and who
        super().__init__(seed, **settings)
        self.plan_outages(seed)

    def plan_outages(self, seed):
        for _ in range(4):
            self.after(self.random.uniform(0, 4), self.set_redis, self.random.random() < 0.4)
            self.after(self.random.uniform(0, 4), self.cut_somebody_off)
        self.after(4, self.set_redis, seed % 2 == 0)

    def start(self, name):
        return OutageReplica(self, name)

    def set_redis(self, up):
        self.redis_down = not up
        if not up:
            self.locks[0].clear()

    def cut_somebody_off(self):
        self.random.choice(self.replicas).cut_off ^= True

    def write_lease(self, current, log, notice):
        before = self.lease
        if isinstance(refusal := self.swap(current, log), Unconfirmed):
            return refusal
        self.lease = self.lease._replace(notice=notice)
        if not before or before.log.token != log.token:
            self.terms.append((self.now, replica_of(log.token)))
        return self.lease


class QuietWorld(OutageWorld):
    """Nothing goes wrong but what a story says, so every term has to have a reason."""

    calm = True

    def plan_outages(self, seed):
        pass

    def fault(self):
        pass

    def play(self, seconds):
        end = self.now + seconds
        while self._agenda[0][0] < end:
            self.step()
        self.now = end

    @property
    def leader(self):
        leaders = [each for each in self.replicas if each.term and not each.dead]
        assert len(leaders) == 1
        return leaders[0]

    @property
    def standbys(self):
        return [each for each in self.replicas if each is not self.leader]


class OutageReplica(Replica):
    def __init__(self, world, name):
        super().__init__(world, name)
        self.cut_off = self.api_cut_off = False
        self.old = False  # release 0.2: it has no Lease election, and does not renew
        self.election = world.lock_election(self, name, TTL, lambda: world.now)
        self.lease = world.lease_election(self.election, name, TTL, lambda: world.now)
        self.won, self.written_at, self.waiting_since = None, 0.0, math.inf
        self.later(world.random.uniform(0, 0.2), self.probe)

    def campaign(self):
        world = self.world
        if world.calm:
            self.lag, self.master = 0.0, 0
        self.change_role(self.election.step(None, self.lease.holder_lives and not self.old))
        if self.term is None:
            self.apply()
        if not self.old:
            self.change_role(self.lease.step(None, self.pods_waited()))
        self.later(world.random.uniform(0.05, 0.15), self.campaign)

    def pods_waited(self):
        """A pod that fits nowhere counts as having had its verdict."""
        used = sum(bool(node) for _, node in self.pods.values())
        waiting = self.unbound() and used < 3
        self.waiting_since = min(self.waiting_since, self.world.now) if waiting else math.inf
        return max(0.0, self.world.now - self.waiting_since)

    def change_role(self, change):
        if change and change.token:
            if change.vacancy:
                self.election.adopt(change.token, change.vacancy)
            self.lease.began(change.token)
            self.won, self.term = change, self.lead(change.token)
            self.resume(self.term, None)
        elif change:
            self.resign(change.reason)

    def resign(self, reason):
        self.lease.ended()
        super().resign(reason)

    def spawn(self, job, value=None):
        """Run a coroutine beside the term."""
        with contextlib.suppress(StopIteration):
            arrange = job.throw(value) if isinstance(value, Exception) else job.send(value)
            unanswered = [True]
            arrange(lambda result=None: unanswered and unanswered.pop() and self.spawn(job, result))

    def probe(self):
        async def forever():
            while True:
                with contextlib.suppress(Unconfirmed):
                    await self.read()
                await self.sleep(TTL / 6)

        self.spawn(forever())

    async def claim(self, log):
        vacancy = self.won.vacancy
        await log.claim(only_version=vacancy.resource_version if vacancy else None)
        if not self.old:
            self.spawn(self.keep_renewing(log, self.term))

    async def keep_renewing(self, log, term):
        """Unlike a real term's renewals, these also overlap its commits."""
        while self.term is term:
            if self.world.now - self.written_at >= RENEW_EVERY * TTL:
                with contextlib.suppress(Unconfirmed, CannotLead):
                    await log.renew()
            await self.sleep(0.1)

    def lock(self):
        if self.cut_off or self.world.redis_down:
            raise LockUnavailable
        return super().lock()

    def call(self, action, *args):
        if self.api_cut_off or self.world.api_down:
            return suspend(lambda resume: self.later(0.1, resume, Unconfirmed("refused")))
        return super().call(action, *args)

    async def read(self):
        stored = await super().read()
        self.lease.observe(stored)
        return stored

    async def swap(self, current, log):
        alone = self.world.now - self.election.renewed_at(log.token) > TTL
        notice = None if self.old else Notice(DURATION * TTL, without_redis="down" * alone)
        stored = await self.call(self.world.write_lease, current, log, notice)
        self.written_at = self.world.now
        self.lease.observe(stored)
        return stored
