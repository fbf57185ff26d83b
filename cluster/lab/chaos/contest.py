"""Jobs that compete for a few nodes of their own, with controllers that replace the victims.

The nodes are tainted and offer a resource that nobody else has. So the outcome is certain, whatever
the rest of the cluster does meanwhile.
"""

import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cluster.lab.chaos.departments import IMPATIENT
from cluster.lab.chaos.rig import Rig
from cluster.lab.sandbox import gangs, objects, queues
from cluster.lab.sandbox.api import Object, in_parallel
from cluster.lab.sandbox.waiting import repeating, wait_until

RACK = "example.com/rack"
_AFTERMATH = 3  # seconds in which a needless eviction would show
_PLANNING = 600  # seconds; a large gang's plan needs much CPU, and a busy machine has little
_HOPELESS = 12  # evictions beyond those expected, by which the audit has seen any loop


@dataclass(frozen=True)
class Job:
    name: str
    pods: int
    gpus: int = 1  # for each pod
    team: str = "a"
    priority: str | None = None
    gang: bool = False
    group_priority: str | None = None
    in_one_rack: bool = False
    rack: str | None = None  # to which it is pinned
    budget: int | None = None  # disruptions allowed
    apart: int = 0  # anti-affinity terms on each pod
    starts_on: str = ""  # its first pods' node, as RACK-NUMBER
    movable: bool = False
    seconds: int = 0  # that it runs
    may_lose: int = 0  # pods, at most


@dataclass(frozen=True)
class Case:
    racks: Mapping[str, Sequence[int]]  # each node's GPUs
    running: Sequence[Job]
    arriving: Job
    victims: int  # none means that the arriving job must wait
    min: Mapping[str, int] = field(default_factory=dict)  # by team
    max: Mapping[str, int] = field(default_factory=dict)
    deserved: Mapping[str, int] = field(default_factory=dict)  # by each team that has a Queue
    others: Sequence[Job] = ()  # that arrive too


class Contest:
    def __init__(self, rig: Rig, case: Case) -> None:
        self._rig, self._case = rig, case
        self._id = rig.unique("contest")
        self._gpu = f"example.com/{self._id}"
        self._jobs = [*case.running, case.arriving, *case.others]
        teams = {*case.min, *(job.team for job in self._jobs)}
        self._namespaces = {team: f"{self._id}-{team}" for team in teams}
        self._moves = any(job.movable for job in self._jobs)
        self._numbers = itertools.count()
        self._live: dict[str, Job] = {}  # by the pod's name
        self._lost = Counter[str]()  # by the job's name

    def play(self) -> None:
        """The first time and every other, the leader dies when it has evicted one victim."""
        rig, case = self._rig, self._case
        repeats = sum(each.kind == rig.fault for each in rig.injections)
        fail_over = case.victims > 1 and repeats % 2 == 0
        made = self._set_up()
        for job in case.running:
            self._submit(job)
        rig.wait(lambda: rig.pods.bound.issuperset(self._live), "the first jobs to start")
        with rig.inject() as leader:
            route = rig.routes[leader].api
        if fail_over:
            route.evictions.close()
            route.first_victim, route.one_victim_in = b"", set(self._namespaces.values())
        for job in (case.arriving, *case.others):
            self._submit(job)
        with repeating(self._replace_victims, 0.1):
            rig.check_an_ordinary_pod()
            if fail_over:
                wait_until(lambda: self._lost, "the first eviction", _PLANNING)
                leader.kill()
                route.one_victim_in = set()
                route.evictions.open()
                rig.wait_takeover()
                leader.restart()
            wait_until(self._is_decided, f"job {case.arriving.name} to be decided", _PLANNING, 0.1)
            time.sleep(_AFTERMATH)
            rig.wait(self._is_decided, "the evictions to end", interval=0.1)
        rig.last.evidence |= {"victims": self._lost.total(), "failovers": int(fail_over)}
        self._judge()
        self._clean_up(made)

    def _is_decided(self) -> bool:
        pods, arriving = self._rig.pods, self._case.arriving
        names = [name for name, job in self._live.copy().items() if job is arriving]
        if self._lost.total() >= self._case.victims + _HOPELESS:
            return True
        if self._moves:  # the moved pods must all run again too
            return len(pods.bound & self._live.copy().keys()) == sum(j.pods for j in self._jobs)
        if self._case.victims:
            return len(names) == arriving.pods and pods.bound.issuperset(names)
        return not self._lost and pods.unschedulable.issuperset(names)

    def _judge(self) -> None:
        case, lost = self._case, self._lost
        if lost.total() != case.victims or any(lost[j.name] > j.may_lose for j in self._jobs):
            victims = ", ".join(f"{count} of {name}" for name, count in lost.items()) or "none"
            self._rig.failures.append(
                f"{self._rig.fault}: the wrong pods were evicted ({victims}); "
                f"the right plan has {case.victims} victims"
            )

    def _set_up(self) -> list[Object]:
        case, api = self._case, self._rig.api
        namespace_of = queues.team if case.deserved else objects.namespace
        api.create_many(map(namespace_of, self._namespaces.values()))
        made = [
            objects.node(
                f"{self._id}-{rack}-{number}",
                labels={RACK: f"{self._id}-{rack}"},
                resources={self._gpu: gpus},
                taints=[objects.taint(self._id)],
            )
            for rack, nodes in case.racks.items()
            for number, gpus in enumerate(nodes)
        ]
        for team, least in case.min.items():
            most = {self._gpu: case.max[team]} if team in case.max else None
            made.append(gangs.elastic_quota(self._namespaces[team], {self._gpu: least}, most))
        for team, amount in case.deserved.items():
            made.append(queues.queue(self._namespaces[team], {self._gpu: amount}))
        for job in self._jobs:
            namespace = self._namespaces[job.team]
            if job.gang:  # Volcano's format, since scheduler-plugins' has no priority
                spec = {"priorityClassName": job.group_priority} if job.group_priority else {}
                group = gangs.pod_group(job.name, job.pods, namespace, **spec)
                made.append(group | {"apiVersion": gangs.VOLCANO})
            if job.budget is not None:
                made.append(self._budget(job, namespace))
        api.create_missing(made)
        return made

    def _budget(self, job: Job, namespace: str) -> Object:
        budget = {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": job.name, "namespace": namespace},
            "spec": {"maxUnavailable": job.budget, "selector": {"matchLabels": {"job": job.name}}},
        }
        # No controller writes the status here.
        status = {"disruptionsAllowed": job.budget, "observedGeneration": 1}
        self._rig.api.replace(self._rig.api.create(budget) | {"status": status}, "status")
        return budget

    def _clean_up(self, made: list[Object]) -> None:
        api = self._rig.api
        for namespace in self._namespaces.values():
            api.delete_all("Pod", namespace)

        def delete(obj: Object) -> None:
            kind, meta = f"{obj['apiVersion']}/{obj['kind']}", obj["metadata"]
            api.delete(kind, meta["name"], meta.get("namespace", ""))

        in_parallel(delete, made)

    def _submit(self, job: Job) -> list[str]:
        pods = [self._pod(job) for _ in range(job.pods)]
        for pod in pods if job.starts_on else ():
            pod["spec"]["nodeName"] = f"{self._id}-{job.starts_on}"
        self._rig.api.create_many(pods)
        return [pod["metadata"]["name"] for pod in pods]

    def _replace_victims(self) -> None:
        victims = [name for name in self._live.copy() if name in self._rig.pods.preempted]
        jobs = [self._live.pop(name) for name in victims]
        self._lost.update(job.name for job in jobs)
        self._rig.api.create_many([self._pod(job) for job in jobs])

    def _pod(self, job: Job) -> Object:
        name = f"{self._id}-{job.name}-{next(self._numbers)}"
        pod = objects.pod(
            name,
            None,
            namespace=self._namespaces[job.team],
            labels={"job": job.name},
            resources={self._gpu: job.gpus},
            scheduler=IMPATIENT if self._moves or self._case.deserved else "berth",
            priorityClassName=job.priority,
            nodeSelector={RACK: f"{self._id}-{job.rack}"} if job.rack else None,
            tolerations=[{"key": self._id, "operator": "Exists"}],
            affinity=_apart(job, name) if job.apart else None,
            terminationGracePeriodSeconds=1,
        )
        annotations = pod["metadata"]["annotations"] = {}
        if job.gang:
            annotations["scheduling.k8s.io/group-name"] = job.name
        if job.in_one_rack:
            annotations["kueue.x-k8s.io/podset-required-topology"] = RACK
        if job.seconds:
            annotations[queues.RUN_SECONDS] = str(job.seconds)
        self._live[name] = job
        if job.movable:
            annotations[queues.MOVABLE] = "true"
            return objects.owned(pod, "ReplicaSet", f"{self._id}-{job.name}", "apps/v1")
        return objects.owned(pod, "Job", job.name)


def _apart(job: Job, pod: str) -> Object:
    """One member to a node. The other terms are the pod's own, so no two members are alike."""
    selectors = [{"job": job.name}, *({"avoids": f"{pod}-{n}"} for n in range(job.apart - 1))]
    terms = [
        {"labelSelector": {"matchLabels": labels}, "topologyKey": objects.HOSTNAME}
        for labels in selectors
    ]
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
