"""Seeded stories: a small cluster, a few dozen things that happen to it, and then a long quiet.

To add a feature, name it in `FEATURES`, give it steps in `play` or fields in `_submit`, and teach
`rules` what it allows. Roll the dice only in stories that have it, as `_has` does. All other
stories then stay as they are, and so do those that `safeguards` pins.
"""

import random

from cluster.lab.sandbox.objects import priority_class
from tests.reference.objects import ZONE, dig, name, terminating
from tests.world import objects
from tests.world.judge import SMALL_CLUSTER
from tests.world.objects import (
    CRITICAL,
    MOVABLE,
    NEVER,
    PREEMPTABLE,
    QUEUE_NAME,
    RACK,
    Job,
    Role,
    amounts,
)
from tests.world.world import World

FEATURES = (
    "gangs", "elastic", "roles", "topology", "affinity", "quotas", "cpu quotas", "priorities",
    "budgets", "disks", "cards", "stuck victims", "nodes", "failovers",
    "queues", "queue limits", "queue edits", "time limits", "moves", "card quotas",
)  # fmt: skip
_OFTEN = {"gangs": 0.8, "priorities": 0.8, "quotas": 0.5, "queues": 0.5, "card quotas": 0}
_PRIORITIES = (0, 10, 20)
_TEAMS = ("a", "b", "c")
_LEAVES = ("p", "q", "r", "s")
_DEPARTMENTS = ("x", "y")
_QUIET = 1500  # long enough for a dead node's pods to be deleted, and for a turn at keeping room


def features_of(seed):
    """A story has only some of the features, so that failures come small as well as rich."""
    richness = random.Random(f"{seed} richness").choice((0.3, 0.5, 0.8))
    rolls = {each: random.Random(f"{seed} {each}").random() for each in FEATURES}
    return {each for each in FEATURES if rolls[each] < _OFTEN.get(each, richness)}


class Story:
    def __init__(self, seed, features=None):
        self.dice = dice = random.Random(seed)
        self.features = features_of(seed) if features is None else set(features)
        assert self.features <= set(FEATURES), f"{self.features - set(FEATURES)} are no features"
        classes = [priority_class(f"p{value}", value) for value in _PRIORITIES]
        classes.append(priority_class("polite", 20, preemptionPolicy="Never"))
        haste = random.Random(seed)
        pauses = (lambda: haste.random() < 0.3) if seed % 4 == 3 else None
        options = {"batch_size": dice.choice((1, 3, 64)), "pauses": pauses}
        if self._has("queues", 0.8) | self._has("moves", 0.8):  # so that a loop shows in time
            options |= {"min_run": 30, "moves_after": 10}
        self.world = World(*classes, **options)
        self._shares_cpu = self._has("queues", 0.5) and "cpu quotas" in self.features
        self._nodes = self._jobs = 0

    def _set_the_scene(self):
        dice, world = self.dice, self.world
        for _ in range(dice.randint(1, 5)):
            self._add_node()
        if "quotas" in self.features:
            for team in _TEAMS[: dice.randint(2, 3)]:
                self._set_quota(team)
        if "queues" in self.features:
            self._plant_tree()
        if "moves" in self.features:
            self._scatter()
        if dice.random() < (
            0.3 if "moves" in self.features else 0.7
        ):  # evictions need a full cluster
            for _ in range(self._nodes + 2):
                self._submit(modest=True)
                world.run(dice.choice((1, 11)))

    def play(self):
        dice, world = self.dice, self.world
        self._set_the_scene()
        steps = {self._submit: 12, self._finish: 2, self._cancel: 1, self._delete_pod: 1.5}
        if "quotas" in self.features:
            steps[self._edit_quota] = 1
        if self.features >= {"queues", "queue edits"}:
            steps |= {self._edit_queue: 2, self._edit_annotation: 0.5}
        if "nodes" in self.features:
            steps |= {self._add_node: 1, self._lose_node: 1.5}
        if "failovers" in self.features:
            steps[self._fail_over] = 3
        for _ in range(dice.randint(5, 20)):
            dice.choices(list(steps), list(steps.values()))[0]()
            if dice.random() < 0.85:
                world.run(dice.choice((0, 1, 1, 3, 12, 12, 40, 320)))
        world.run(_QUIET)

    def _has(self, feature, chance):
        return feature in self.features and self.dice.random() < chance

    # Steps

    def _add_node(self):
        dice, world = self.dice, self.world
        if len(world.api.all("Node")) >= SMALL_CLUSTER:
            return
        node, rack = f"n{self._nodes}", dice.randrange(3)
        self._nodes += 1
        sizes = {"gpu": dice.choice((2, 4, 4, 8)), "cpu": dice.choice((4, 8, 16))}
        label = None if self._has("topology", 0.1) else f"r{rack}"
        world.add(objects.node(node, zone=f"z{rack // 2}", rack=label, **sizes))
        if self._has("cards", 0.8):
            world.add(objects.cards(node, dice.choice((2, 4))))
        if self._has("disks", 0.8):
            world.add(*(objects.disk(node, number) for number in range(dice.randint(1, 3))))

    def _lose_node(self):
        if nodes := self.world.api.all("Node"):
            node = self.dice.choice(nodes)
            gone = dig(node, "spec.taints") or self.dice.random() < 0.3
            (self.world.remove_node if gone else self.world.kill_node)(name(node))

    def _set_quota(self, team):
        dice = self.dice
        gpus = dice.choice((0, 2, 2, 4, 4, 6, 8))
        least = amounts(gpu=gpus)
        if self._has("cpu quotas", 0.5):
            least = amounts(dice.choice((2, 4, 8)), dice.choice((gpus, gpus, None)))
        if "card quotas" in self.features:
            least |= amounts(cards=dice.choice((0, 1, 2, 4)))
        most = gpus + dice.choice((0, 2, 4)) if dice.random() < 0.4 else None
        self.world.add(objects.quota(team, least, most))

    def _edit_quota(self):
        self._set_quota(self.dice.choice(_TEAMS))

    def _plant_tree(self):
        """The queue `idle` keeps a resource governed, whatever becomes of the others."""
        self.world.add(objects.queue("idle", amounts(0 if self._shares_cpu else None, 0)))
        for queue in (*_DEPARTMENTS, *_LEAVES):
            self._set_queue(queue)
        self.world.add(*(objects.team(leaf) for leaf in _LEAVES))

    def _set_queue(self, queue, **spec):
        dice = self.dice
        gpus = dice.choice((None, 0, 2, 2, 4, 4, 8))
        cpus = dice.choice((None, 2, 4, 8)) if self._shares_cpu else None
        least = dice.choice((1, 2, 4)) if self._has("queue limits", 0.2) else None
        most = (least or 0) + dice.choice((2, 4, 6)) if self._has("queue limits", 0.3) else None
        parents = ("root", *_DEPARTMENTS) if queue in _LEAVES else ("root", "root", "x")
        spec = {"parent": "root" if queue == "x" else dice.choice(parents)} | spec
        for field, value in (("weight", 3), ("priority", 1), ("reclaimable", False)):
            if dice.random() < 0.12:
                spec[field] = value
        self.world.add(objects.queue(queue, amounts(cpus, gpus), least, most, **spec))

    def _edit_queue(self):
        dice = self.dice
        queue = dice.choice((*_DEPARTMENTS, *_LEAVES))
        faults = ({"weight": -1}, {"parent": queue}, {"state": "Closed"}, {"users": "p,q"})
        if dice.random() < 0.1 and self.world.api.get("Queue", queue):
            self.world.remove_queue(queue)
        else:
            self._set_queue(queue, **(dice.choice(faults) if dice.random() < 0.3 else {}))

    def _edit_annotation(self):
        pods = [p for p in self.world.api.all("Pod") if dig(p, "spec.nodeName")]
        jobs = self.world.controllers.jobs
        if pods := [pod for pod in pods if not jobs[pod["metadata"]["labels"]["job"]].minimum]:
            queue = self.dice.choice((*_LEAVES, "missing"))
            self.world.annotate(name(self.dice.choice(pods)), {QUEUE_NAME: queue})

    def _scatter(self):
        """Small pods on every node, which leave no large room."""
        nodes = self.world.api.all("Node")
        for size in (1, 1, 2):
            on = tuple(name(node) for node in nodes if self.dice.random() < 0.6)
            on = on if size == 1 else tuple(n for n in on if self._gpus_of(n) > 2)
            job = self._job(Role(count=len(on), gpu=size, on=on))
            job.owner = job.owner or "ReplicaSet"
            self.world.add(*[job] * bool(on)).run(self.dice.choice((0, 20)))

    def _gpus_of(self, node):
        return int(self.world.api.get("Node", node)["status"]["allocatable"][objects.GPU])

    def _fail_over(self):
        self.world.fail_over(self.dice.choice((None, None, 0, 1, 1, 2)))

    def _some_job(self):
        jobs = list(self.world.controllers.jobs.values())
        return self.dice.choice(jobs) if jobs else None

    def _cancel(self):
        if job := self._some_job():
            self.world.cancel(job.name)

    def _delete_pod(self):
        if pods := self.world.api.all("Pod"):
            self.world.delete_pod(name(self.dice.choice(pods)), replace=self.dice.random() < 0.6)

    def _finish(self):
        """One pod of a Job, or all of them. Then it may run again."""
        world, job = self.world, self._some_job()
        pods = world.controllers.pods(job.name) if job and job.owner == "Job" else []
        running = [name(pod) for pod in pods if dig(pod, "spec.nodeName") and not terminating(pod)]
        if running and not job.owner_per_role and self.dice.random() < 0.4:
            world.finish(self.dice.choice(running))
        elif running and len(running) == len(pods):
            world.finish(*running)
            if self.dice.random() < 0.6:
                world.run(self.dice.choice((2, 30))).add(job)

    def _job(self, role):
        dice = self.dice
        self._jobs += 1
        team = dice.choice((*_TEAMS, "a", "b", "free")) if "quotas" in self.features else "free"
        if self._has("queues", 0.6 if "quotas" in self.features else 0.9):
            team = dice.choice((*_LEAVES, "p", "q"))
        job = Job(f"j{self._jobs}", [role], team, grace=dice.choice((0, 2, 5, 30)))
        job.owner = dice.choice(("Job", "Job", "Job", "ReplicaSet", "StatefulSet", ""))
        job.preempts = not self._has("priorities", 0.07)
        if self._has("card quotas", 0.7):
            job.claims_last = dice.choice((1, 20))
        if self._has("stuck victims", 0.2):
            job.grace = dice.choice((400, 900, NEVER))
        if self._has("budgets", 0.4):
            job.budget = dice.choice((0, 1))
        if self._has("queues", 0.12):
            job.queue = dice.choice((*_LEAVES, "missing"))
        if self._has("queues", 0.1):
            job.notes[PREEMPTABLE] = "false"
        if self._has("moves", 0.85):
            job.notes[MOVABLE], job.ready_after = "true", dice.choice((0, 0, 8, 8, 400))
            job.retries_count = dice.random() < 0.1
        if job.owner in ("Job", "") and self._has("time limits", 0.85):
            job.limit, job.enforced = dice.choice((60, 200, 700, 1000)), dice.random() < 0.5
            job.runs = job.limit * dice.choice((0.5, 1, 1, 1, 1, 3))
        return job

    def _submit(self, modest=False):
        dice = self.dice
        job = self._job(self._role())
        if self._has("time limits", 0.6) and not job.limit:
            job.owner = "Job"
            job.limit = job.runs = dice.choice((60, 200, 700, 1000))
        if self._has("gangs", 0.5):
            self._make_a_gang(job)
        elif job.namespace == "free" and not job.queue and self._has("priorities", 0.08):
            job.roles[0].priority = CRITICAL
        if modest:
            job.group_class = job.group_class and "p0"
            for role in job.roles:
                role.priority, role.gpu = min(role.priority, dice.choice((0, 10))), role.gpu or 1
        self.world.add(job)

    def _role(self):
        dice = self.dice
        role = Role(count=dice.choice((1, 1, 2, 2, 3)), gpu=dice.choice((0, 1, 1, 2, 2, 4)))
        role.cpu = dice.choice((1, 1, 1, 2, 4))
        role.priority = dice.choice(_PRIORITIES) if "priorities" in self.features else 0
        role.zone = dice.choice(("z0", "z1")) if self._has("affinity", 0.15) else ""
        role.apart = self._has("affinity", 0.2)
        role.disk = self._has("disks", 0.25)
        if self._has("card quotas", 0.8):
            role.cards, role.gpu = dice.choice((1, 1, 2)), dice.choice((0, 0, role.gpu))
        elif self._has("cards", 0.25):
            role.cards = dice.choice((1, 1, 2))
            role.allocated_on = f"lost{self._jobs + 1}" if dice.random() < 0.3 else ""
        return role

    def _make_a_gang(self, job):
        dice, [workers] = self.dice, job.roles
        workers.name, workers.count = "w", dice.randint(2, 4)
        job.volcano = dice.random() < 0.5
        if self._has("roles", 0.5):
            head = self._role()
            head.name, head.count = "h", dice.randint(1, min(2, 5 - workers.count))
            head.priority = dice.choice((head.priority, workers.priority))
            head.allocated_on = ""
            job.roles.insert(dice.randrange(2), head)
            job.owner_per_role = dice.random() < 0.5
            workers.near = "h" if self._has("affinity", 0.4) else ""
        if not workers.near and self._has("affinity", 0.25):
            for role in job.roles:
                role.near = "all"
        job.minimum = size = sum(role.count for role in job.roles)
        if self._has("elastic", 0.5):
            job.minimum = dice.randint(1, size - 1)
        if job.volcano:
            self._add_volcanos_fields(job)
        if self._has("topology", 0.5):
            label = dice.choice((RACK, RACK, ZONE))
            for role in job.roles:
                setattr(role, dice.choice(("required", "required", "preferred")), label)
            job.tied = dice.random() < 0.3
        if dice.random() < 0.4:  # as operators do; it asks for no more than any minimum would
            pods = [role for role in job.roles for _ in range(role.count)]
            cpus, gpus = sorted(r.cpu for r in pods), sorted(r.gpu for r in pods)
            job.min_resources = amounts(sum(cpus[: job.minimum]), sum(gpus[: job.minimum]) or None)

    def _add_volcanos_fields(self, job):
        if self._has("priorities", 0.5):
            job.group_class = self.dice.choice(("p0", "p10", "p10", "p20", "p20", "polite"))
        if self._has("roles", 0.6):
            left = job.minimum
            for role in job.roles:
                role.minimum = self.dice.randint(0, min(left, role.count))
                left -= role.minimum
