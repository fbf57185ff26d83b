"""A seeded world on injected time, in which replicas run the real election and commit log.

Requests and replies are delayed, reordered and lost; replicas freeze, die and lag; the lock is
flushed or held twice; the Lease is deleted. Nodes hold one pod each, so any slip overcommits.
"""

import contextlib
import heapq
import itertools
import math
import random
import types

from cluster.coordination.commit_log import CannotLead, CommitLog, Intent, Stored, Unconfirmed
from cluster.coordination.election import Election, Holder, LockUnavailable, candidate_of

NODES = ("n1", "n2", "n3")
TTL = 1.0
FAULTS_END = 4.0
LONGEST_DELAY = 2.0
GIVE_UP = 60.0


class Overcommit(AssertionError):
    pass


@types.coroutine
def suspend(arrange):
    """Wait until `arrange(resume)` has `resume` called, first call wins."""
    return (yield arrange)


class World:
    def __init__(
        self, seed, log_class=CommitLog, preconditions=True, frozen=(), wait=math.inf, burst=False
    ):
        self.random = random.Random(seed)
        self.log_class, self.preconditions = log_class, preconditions
        self.now, self._agenda, self._ids = 0.0, [], itertools.count(1)
        self.pods, self.history = {}, []  # name: (version, node); and every change to them
        self.lease = None
        self.locks = [{}, {}]  # two Redis masters, for split brains
        self.frozen, self.wait = frozen, wait  # pods that cannot be fenced, and the wait for them
        self.takeovers = self.unfenced = 0
        self.replicas = [self.start(f"r{n}/x") for n in range(3)]
        if burst:  # of pods, which two lagging watches have yet to show when the Lease is lost
            self.after(self.random.uniform(1.2, 2), setattr, self, "lease", None)
            for replica in self.replicas[1:]:
                replica.lag = self.random.uniform(1, 3)
        for n in range(7):
            at = self.random.uniform(1, 1.2) if burst else self.random.uniform(0, FAULTS_END)
            self.after(at, self.write_pod, f"p{n}", "")
        for _ in range(6):
            self.after(self.random.uniform(0.3, FAULTS_END), self.fault)

    def start(self, name):
        return Replica(self, name)

    @property
    def calm(self):
        return self.now > FAULTS_END

    def after(self, delay, action, *args):
        heapq.heappush(self._agenda, (self.now + delay, next(self._ids), action, args))

    def step(self):
        self.now, _, action, args = heapq.heappop(self._agenda)
        action(*args)

    def run(self):
        """True once the faults are over, every node is used and no intent is left."""
        while self.now < GIVE_UP:
            self.step()
            if self.calm and self.lease and not self.lease.log.intents:
                used = sum(bool(node) for _, node in self.pods.values())
                if used == min(len(NODES), len(self.pods)):
                    return True
        return False

    def latency(self):
        slow = not self.calm and self.random.random() < 0.2
        return self.random.uniform(0, LONGEST_DELAY if slow else 0.05)

    def lost(self):
        return not self.calm and self.random.random() < 0.05

    def fault(self):
        leaders = [replica for replica in self.replicas if replica.election.token]
        victim, other = (
            self.random.choice(leaders or self.replicas),
            self.random.choice(self.replicas),
        )
        match self.random.randrange(7):
            case 0:
                victim.frozen_until = self.now + self.random.uniform(0.5, 2)
            case 1:
                victim.dead = True
                self.replicas[self.replicas.index(victim)] = self.start(f"r{next(self._ids)}/x")
            case 2:
                self.locks[0].clear()
            case 3:
                other.master = 1
            case 4:
                self.lease = None
            case 5:
                other.lag = self.random.uniform(0.5, 3)
            case 6:
                if bound := [name for name, (_, node) in self.pods.items() if node]:
                    self.write_pod(self.random.choice(bound), None)

    # The API server.

    def write_pod(self, name, node):
        version = len(self.history) + 1
        if node is None:
            del self.pods[name]
        else:
            self.pods[name] = (version, node)
        self.history.append((self.now, name, version, node))

    def bind(self, intent):
        version, node = self.pods.get(intent.name, (None, "gone"))
        if node or (self.preconditions and version != intent.resource_version):
            return
        if any(node == intent.node for _, node in self.pods.values()):
            raise Overcommit(f"{intent.name} was bound to {intent.node}, which is full")
        self.write_pod(intent.name, intent.node)

    def fence(self, intent):
        unchanged = self.pods.get(intent.name) == (intent.resource_version, "")
        if unchanged and intent.name not in self.frozen:
            self.write_pod(intent.name, "")

    def swap(self, current, log):
        if (current and current[:2]) != (self.lease and self.lease[:2]):
            return Unconfirmed("conflict")
        uid = current.uid if current else f"lease-{next(self._ids)}"
        self.lease = Stored(uid, str(next(self._ids)), log, "")
        return self.lease


class Replica:
    """Plays the election's Lock, the commit log's Store, Pods and Fences, and a scheduler."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.dead, self.frozen_until, self.lag, self.master = False, 0.0, 0.0, 0
        self.pods, self.position, self.watermark = dict(world.pods), len(world.history), 0
        self.watermark = max((version for version, _ in self.pods.values()), default=0)
        self.election = Election(self, name, TTL, lambda: world.now)
        self.term = None
        self.later(world.random.uniform(0, 0.2), self.campaign)

    def later(self, delay, action, *args):
        def when_awake():
            if self.world.now < self.frozen_until:
                self.world.after(self.frozen_until - self.world.now + 0.001, when_awake)
            elif not self.dead:
                action(*args)

        self.world.after(delay, when_awake)

    def campaign(self):
        if self.world.calm:
            self.lag, self.master = 0.0, 0
        if change := self.election.step(None):
            self.term = self.lead(change.token) if change.token else None
            self.resume(self.term, None)
        if self.term is None:
            self.apply()
        self.later(0.25, self.campaign)

    def resign(self, reason):
        self.election.resign(reason)
        self.term = None

    def resume(self, term, value):
        if term is None or term is not self.term:
            return
        try:
            arrange = term.throw(value) if isinstance(value, Exception) else term.send(value)
        except CannotLead:
            self.resign("deposed")
            return
        unanswered = [True]

        def once(result=None):
            if unanswered and unanswered.pop():
                self.resume(term, result)

        arrange(once)

    async def lead(self, token):
        log = self.world.log_class(self, self, self, token, self.sleep)
        await self.claim(log)
        self.world.takeovers += 1
        committed = set(await log.catch_up())
        while True:
            self.apply()
            for uid in list(log.open):
                log.settle(uid)
            self.fence(log.open.values())
            for intent in log.open.values():
                if intent.name in self.world.frozen and intent in committed:
                    self.send(self.world.bind, intent)
            taken = {node for _, node in self.pods.values()} | {i.node for i in log.open.values()}
            waiting = [intent for intent in self.unbound() if intent.uid not in log.open]
            self.world.random.shuffle(waiting)
            free = [node for node in NODES if node not in taken]
            batch = [pod._replace(node=node) for pod, node in zip(waiting, free, strict=False)]
            for intent in batch:
                log.add(intent)
            if batch or log.outdated:
                await log.commit()
            else:
                with contextlib.suppress(Unconfirmed):
                    await log.verify()
            committed.update(batch)
            for intent in batch:
                self.send(self.world.bind, intent)
            await self.sleep(0.2)

    async def claim(self, log):
        await log.claim()

    def sleep(self, seconds):
        return suspend(lambda resume: self.later(seconds, resume))

    def send(self, action, *args):
        if not self.world.lost():
            self.world.after(self.world.latency(), action, *args)

    def call(self, action, *args):
        def arrange(resume):
            def serve():
                result = action(*args)
                if not self.world.lost():
                    self.later(self.world.latency(), resume, result)

            self.send(serve)
            self.later(0.5, resume, Unconfirmed("timeout"))

        return suspend(arrange)

    # Lock

    def lock(self):
        lock = self.world.locks[self.master]
        if self.world.lost():
            raise LockUnavailable
        if lock and lock["expires"] <= self.world.now:
            lock.clear()
        return lock

    def inspect(self, evict):
        if not (lock := self.lock()):
            return None
        connected = any(other.name == candidate_of(lock["token"]) for other in self.world.replicas)
        if not connected and lock["token"] == evict:
            lock.clear()
            return None
        return Holder(lock["token"], connected, lock["expires"] - self.world.now)

    def acquire(self, token):
        lock = self.lock()
        lock.setdefault("token", token)
        lock.setdefault("expires", self.world.now + TTL)
        if self.world.lost():
            raise LockUnavailable
        return lock["token"] == token

    def renew(self, token):
        if (lock := self.lock()).get("token") == token:
            lock["expires"] = self.world.now + TTL
        return lock.get("token") == token

    def release(self, token):
        if (lock := self.lock()).get("token") == token:
            lock.clear()

    # Store

    def read(self):
        return self.call(lambda: self.world.lease)

    def swap(self, current, log):
        return self.call(self.world.swap, current, log)

    # Pods

    def apply(self):
        before = self.position
        for at, name, version, node in self.world.history[self.position :]:
            if at > self.world.now - self.lag:
                break
            self.position = self.watermark = version
            if node is None:
                del self.pods[name]
            else:
                self.pods[name] = (version, node)
        return self.position > before

    def unchanged(self, intent):
        return self.pods.get(intent.name, (None,))[0] == intent.resource_version

    def unbound(self):
        pods = self.pods.items()
        return [Intent("ns", name, name, version, "") for name, (version, node) in pods if not node]

    async def advance(self, timeout):
        await self.sleep(timeout / 8)
        return self.apply()

    async def latest_version(self):
        if self.world.random.random() < 0.25:  # as in a small cluster
            await self.relist()
            return self.position
        while True:
            with contextlib.suppress(Unconfirmed):
                # Other kinds use up versions too, so only a later change takes the watch that far.
                return await self.call(lambda: len(self.world.history) + 0.5)

    async def relist(self):
        world = self.world
        while True:
            with contextlib.suppress(Unconfirmed):
                self.pods, self.position = await self.call(
                    lambda: (dict(world.pods), len(world.history))
                )
                self.watermark = max(
                    [self.watermark, *(version for version, _ in self.pods.values())]
                )
                return

    # Fences

    def fence(self, intents):
        for intent in intents:
            self.send(self.world.fence, intent)

    def fence_all(self, intents, first_start):
        term = self.term

        def keep_trying():
            if self.term is term and (left := [pod for pod in intents if self.unchanged(pod)]):
                self.fence(left)
                self.later(0.5, keep_trying)

        self.fencing_since = self.world.now
        keep_trying()

    def waited_enough(self):
        return self.world.now - self.fencing_since > self.world.wait

    def go_on_without(self, intents):
        self.world.unfenced += len(intents)
