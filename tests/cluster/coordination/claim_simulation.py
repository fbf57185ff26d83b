"""The protocol simulation with claims: each pod has one, and there are two devices.

Claims have a watch of their own, which lags apart from the pods'. `without` names a safeguard that
the simulated scheduler or API server leaves out.
"""

import contextlib
from typing import NamedTuple

from cluster.coordination.claim_log import ClaimIntent
from cluster.coordination.commit_log import CommitLog, Log, Stored, Unconfirmed
from tests.cluster.coordination.simulation import (
    FAULTS_END,
    GIVE_UP,
    LONGEST_DELAY,
    Overcommit,
    Replica,
    World,
)

DEVICES = ("d1", "d2")


class Claim(NamedTuple):
    version: int = 0
    finalizer: bool = False
    device: str = ""
    """An allocated claim is also reserved for its pod."""


class ClaimWorld(World):
    def __init__(self, seed, log_class=CommitLog, without=""):
        self.without = without
        self.claims, self.claim_history = {}, []
        self.removals = 0
        super().__init__(seed, log_class)
        # The cluster has run for a while, so that the faults meet a leader that is at work.
        self.lease = Stored("old", "0", Log(lease="old", claim_watermark=0), "")
        for n in range(7):
            self.write_claim(f"p{n}", Claim(finalizer=self.random.random() < 0.5))
        if self.random.random() < 0.3:
            self.after(self.random.uniform(0.5, FAULTS_END), setattr, self, "lease", None)
        for _ in range(3):
            self.after(self.random.uniform(0.5, FAULTS_END), self.delete_a_pod)
            self.after(self.random.uniform(0, FAULTS_END / 2), self.slow_a_claim_watch)

    def latency(self):
        """Fewer slow messages than usual, since claims need several steps to get anywhere."""
        return super().latency() if self.random.random() < 0.15 else self.random.uniform(0, 0.03)

    def perhaps_late(self, action, *args):
        late = not self.calm and self.random.random() < 0.4
        self.after(self.random.uniform(0, 2 * LONGEST_DELAY) if late else 0, action, *args)

    def adopt_replicas(self):
        for replica in self.replicas:
            if not isinstance(replica, ClaimReplica):
                replica.__class__ = ClaimReplica
                replica.claims = ClaimWatch(replica)

    def fault(self):
        super().fault()
        self.adopt_replicas()

    def run(self):
        """True once the faults are over, every device serves a bound pod and no intent is left."""
        self.adopt_replicas()
        self.after(FAULTS_END, self.check_for_the_end)
        with contextlib.suppress(StopIteration):
            super().run()
        return self.now < GIVE_UP

    def check_for_the_end(self):
        log = self.lease and self.lease.log
        bound = sum(bool(node) for _, node in self.pods.values())
        if log and not (log.intents or log.claims) and bound == min(len(DEVICES), len(self.pods)):
            raise StopIteration
        self.after(0.25, self.check_for_the_end)

    def delete_a_pod(self):
        if self.pods:
            self.write_pod(self.random.choice(list(self.pods)), None)

    def slow_a_claim_watch(self):
        replica = self.random.choice(self.replicas)
        if not replica.term:
            replica.claims.lag = self.random.uniform(0.5, 3)

    # The API server and the claim controller

    def write_pod(self, name, node):
        super().write_pod(name, node)
        if node is None:
            self.after(self.latency(), self.collect, name)

    def collect(self, name):
        if self.claims[name].device:
            self.write_claim(name, self.claims[name]._replace(device=""))

    def write_claim(self, name, claim):
        self.claims[name] = claim = claim._replace(version=len(self.claim_history) + 1)
        self.claim_history.append((self.now, name, claim))
        if claim.device and name not in self.pods:
            self.after(0.5 + self.latency(), self.collect, name)

    def patch_claim(self, name, version, changes):
        claim = self.claims[name]
        if version != claim.version and self.without != "precondition":
            return None
        device = changes.get("device")
        if device and claim.device:
            return None  # an allocation is immutable
        if device and any(other.device == device for other in self.claims.values()):
            raise Overcommit(f"{device} was given to {name} too")
        if device == "" and self.pods.get(name, (0, ""))[1]:
            raise Overcommit(f"{name} is bound, and lost its device")
        self.removals += device == ""
        self.write_claim(name, claim._replace(**changes))
        return self.claims[name].version

    def bind(self, intent):
        if self.pods.get(intent.name) == (intent.resource_version, ""):
            if not self.claims[intent.name].device:
                raise Overcommit(f"{intent.name} was bound without a device")
            self.write_pod(intent.name, intent.node)


class ClaimWatch:
    """Plays the claim log's `ClaimSource`."""

    def __init__(self, replica):
        self.replica, self.world, self.lag = replica, replica.world, 0.0
        self.seen, self.position = dict(self.world.claims), len(self.world.claim_history)

    @property
    def watermark(self):
        return self.position

    def apply(self):
        world = self.world
        for at, name, claim in world.claim_history[self.position :]:
            if not world.calm and at > world.now - self.lag:
                break
            self.seen[name], self.position = claim, claim.version

    def intent(self, name, **what):
        return ClaimIntent("ns", name, name, self.seen[name].version, **what)

    def unchanged(self, intent):
        return self.seen[intent.name].version == intent.resource_version

    def suspects(self):
        pending = {pod.name for pod in self.replica.unbound()}
        return [
            self.intent(name)
            for name, claim in self.seen.items()
            if (name in pending if claim.device else claim.finalizer)
        ]

    async def relist(self):
        world = self.world
        while True:
            with contextlib.suppress(Unconfirmed):
                seen, position = await self.replica.call(
                    lambda: (dict(world.claims), len(world.claim_history))
                )
                if position > self.position:
                    self.seen, self.position = seen, position
                return


class ClaimReplica(Replica):
    def apply(self):
        self.claims.apply()
        return super().apply()

    def beside_the_term(self, task):
        term = self.term

        def step(value=None):
            if self.term is not term:
                return task.close()
            try:
                arrange = task.throw(value) if isinstance(value, Exception) else task.send(value)
            except StopIteration:
                return None
            unanswered = [True]
            return arrange(lambda result=None: unanswered and unanswered.pop() and step(result))

        step()

    async def lead(self, token):
        world = self.world
        log = world.log_class(self, self, self, token, self.sleep, claims=self.claims)
        await log.claim()
        world.takeovers += 1
        await log.catch_up()
        self.beside_the_term(log.claims.catch_up(self.sleep, self.fence_suspects))
        while True:
            self.apply()
            self.settle(log)
            binds, writes = self.decide(log) if log.claims.ready else ([], [])
            if binds or writes or log.outdated:
                await log.commit()
            else:
                with contextlib.suppress(Unconfirmed):
                    await log.verify()
            for intent in binds:
                self.send(world.perhaps_late, world.bind, intent)
            for intent in writes:
                self.send(world.perhaps_late, self.write, intent)
            await self.sleep(0.1)

    def settle(self, log):
        for uid in list(log.open):
            log.settle(uid)
        log.claims.settle()
        if self.world.without == "hold after the pod has gone":
            for name in log.claims.open.keys() - self.pods.keys():
                log.claims.abandon(name)
        if self.world.random.random() < 0.3:
            self.fence(log.open.values())
            self.fence_claims(log.claims.open.values())

    def decide(self, log):
        world, seen, binds, writes = self.world, self.claims.seen, [], []
        taken = {claim.device for claim in seen.values()}
        taken |= {use[0][2] for intent in log.claims.open.values() for use in intent.takes}
        free = [device for device in DEVICES if device not in taken]
        pods = self.unbound()
        world.random.shuffle(pods)
        for pod in pods:
            claim = seen[pod.name]
            if not claim.device:
                if free and pod.name not in log.claims.open:
                    writes += self.allocate(log, pod.name, free.pop())
            elif not world.calm and world.random.random() < 0.4:
                writes += self.remove(log, pod.name)
            elif pod.uid not in log.open and (
                pod.name not in log.claims.open or world.without == "bind's wait for a removal"
            ):
                binds.append(pod._replace(node="node"))
                log.add(binds[-1])
        return binds, writes

    def allocate(self, log, name, device):
        intent = self.claims.intent(name, takes=((("driver", "pool", device), None),))
        if self.claims.seen[name].finalizer or self.world.without == "finalizer first":
            log.claims.add(intent)
            return [intent]
        self.send(self.world.patch_claim, name, intent.resource_version, {"finalizer": True})
        return []

    def remove(self, log, name):
        intent = self.claims.intent(name, releases=(name,))
        hasty = self.world.without == "removal's wait for a bind"
        if not log.claims.may_open(intent._replace(releases=()) if hasty else intent):
            return []
        if self.world.without != "intent for a removal":
            log.claims.add(intent)
        return [intent]

    def write(self, intent):
        """Runs at the API server. What it sends on is what the leader would, on the answer."""
        world, name, version = self.world, intent.name, intent.resource_version
        changes = {"device": intent.takes[0][0][2] if intent.takes else ""}
        if not world.claims[name].finalizer:
            if version := world.patch_claim(name, version, {"finalizer": True}):
                world.perhaps_late(world.patch_claim, name, version, changes)
        elif not world.patch_claim(name, version, changes) and world.without == "end at a conflict":
            self.send(world.patch_claim, name, world.claims[name].version, changes)

    def fence_claims(self, intents):
        for intent in intents:
            self.send(self.world.patch_claim, intent.name, intent.resource_version, {})

    async def fence_suspects(self, suspects):
        if self.world.without != "fences after a lost log":
            while suspects := [intent for intent in suspects if self.claims.unchanged(intent)]:
                self.fence_claims(suspects)
                await self.sleep(0.2)
