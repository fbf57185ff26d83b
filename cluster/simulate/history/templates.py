"""Makes a job's pods: the fewest equal ones that the nodes allow, with a Job to replace them."""

from collections import Counter
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from cluster.explain.section import some
from cluster.simulate.admission import Admission
from cluster.simulate.history.jobs import Job
from cluster.simulate.objects import Inventory, Manifest, Origin
from cluster.simulate.simulation import NodeLoad
from workers.config.errors import InputError
from workers.framework.groups import MAX_GROUP_SIZE
from workers.model import Namespace, Pod, format_quantity
from workers.model.base import Owner
from workers.model.gangs import ElasticQuota
from workers.model.jobs import Job as JobRecord
from workers.model.membership import Membership
from workers.model.queues import Queue
from workers.model.tenancy import MOVABLE, QUEUE_NAME

_USUAL_GPU = "nvidia.com/gpu"


class Workload(NamedTuple):
    controller: JobRecord
    template: Pod
    size: int

    def pods(self, run: int, now: float) -> list[Pod]:
        """Those of one run. Each eviction begins another."""
        owner = self.controller
        return [
            replace(self.template, name=name, key=key, uid=key, created=now)
            for index in range(self.size)
            for name in [f"{owner.name}-{run}-{index}"]
            for key in [f"{owner.namespace}/{name}"]
        ]


class Templates:
    def __init__(self, inventory: Inventory, loads: list[NodeLoad], scheduler_name: str) -> None:
        """`loads` are the nodes with the pods that were there before the history."""
        self._inventory, self._scheduler_name = inventory, scheduler_name
        self._admission = Admission(inventory)
        self.gpu = _gpu_resource(loads, inventory)
        self._rooms = Counter(
            tuple(
                max(0, load.node.allocatable.get(name, 0) - load.requested[name])
                for name in (self.gpu, "cpu", "memory", "pods")
            )
            for load in loads
            if self._is_open(load)
        )
        self.gpus = sum(room[0] * nodes for room, nodes in self._rooms.items())
        """How many the jobs can use."""
        self._size_of, self._template = cache(self._fewest_pods), cache(self._make_template)

    def _is_open(self, load: NodeLoad) -> bool:
        node = load.node
        closing = [t.key for t in node.taints if t.effect != "PreferNoSchedule"]
        if (
            closing := [key for key in closing if key != self.gpu]
        ) and self.gpu in node.allocatable:
            self._inventory.note(f"jobs do not tolerate the taint {closing[0]} of some GPU nodes")
        return not (closing or node.unschedulable)

    def check(self, jobs: Collection[Job]) -> None:
        if not self.gpus and any(job.gpus for job in jobs):
            raise InputError(f"the jobs need GPUs, and no node that takes them has {self.gpu} free")

    def workload_of(self, job: Job) -> Workload | None:
        """None if the nodes could never hold it."""
        if not (size := self._size_of(job.gpus, job.cpu, job.memory)):
            return None
        name = f"line-{job.line:07}"  # of pods that are equally old, the first by name goes first
        key = f"{job.team}/{name}"
        pod = self._template(job.team, *_share(size, job.gpus, job.cpu, job.memory))
        pod = replace(
            pod,
            resource_version=job.line,
            controller=Owner("batch/v1", JobRecord.kind, name, key, controller=True),
            membership=Membership("Job gang", key, size=size) if size > 1 else None,
            priority=pod.priority if job.priority is None else job.priority,
            tenancy=replace(pod.tenancy, run_seconds=job.limit) if job.limit else pod.tenancy,
        )
        controller = JobRecord(
            uid=key,
            namespace=job.team,
            name=name,
            key=key,
            resource_version=0,
            ignores_disruptions=True,
        )
        return Workload(controller, pod, size)

    def _fewest_pods(self, gpus: int, cpu: int, memory: int) -> int:
        for size in range(1, min(gpus or MAX_GROUP_SIZE, MAX_GROUP_SIZE) + 1):
            if gpus % size == 0:
                asked = (*_share(size, gpus, cpu, memory), 1)
                fitting = (
                    nodes * min(free // n for free, n in zip(room, asked, strict=True) if n)
                    for room, nodes in self._rooms.items()
                )
                if sum(fitting) >= size:
                    return size
        return 0

    def _make_template(self, team: str, gpus: int, cpu: int, memory: int) -> Pod:
        asked = {self.gpu: gpus, "cpu": cpu, "memory": memory}
        requests = {name: format_quantity(name, n) for name, n in asked.items() if n}
        limits = {self.gpu: str(gpus)} if gpus else {}
        spec = {
            "schedulerName": self._scheduler_name,
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{"key": self.gpu, "operator": "Exists"}] if gpus else [],
            "containers": [{"name": "job", "resources": {"requests": requests, "limits": limits}}],
        }
        annotations = {QUEUE_NAME: team} if _goes_by_name(team, self._inventory) else {}
        metadata = {"name": "job", "namespace": team, "annotations": annotations}
        pod = Manifest("Pod", {"metadata": metadata, "spec": spec}, Origin(f"a job of {team}"))
        return self._admission.admit(pod).record(Pod)


def _share(pods: int, *amounts: int) -> tuple[int, ...]:
    return tuple(-(-amount // pods) for amount in amounts)


def _gpu_resource(loads: list[NodeLoad], inventory: Inventory) -> str:
    totals: Counter[str] = Counter()
    for load in loads:
        totals.update({r: n for r, n in load.node.allocatable.items() if r.endswith("/gpu")})
    names = [name for name, total in totals.most_common() if total] or [_USUAL_GPU]
    if names[1:]:
        inventory.note(f"jobs ask for {names[0]}, and not for {some(names[1:])}")
    return names[0]


def _namespace(team: str, inventory: Inventory) -> Namespace:
    return inventory[Namespace.kind][team].record(Namespace)


def _all(kind: str, inventory: Inventory) -> list[Manifest]:
    return inventory.all(kind) if kind in inventory.plugin_kinds else []


def _is_governed(team: str, inventory: Inventory) -> bool:
    quotas = (quota.namespace for quota in _all(ElasticQuota.kind, inventory))
    return bool(_namespace(team, inventory).tenancy.queue) or team in quotas


def _goes_by_name(team: str, inventory: Inventory) -> bool:
    """Its jobs name the Queue that is called as it is, unless its Namespace says otherwise."""
    queues = (queue.name for queue in _all(Queue.kind, inventory))
    return team in queues and not _is_governed(team, inventory)


def add_teams(teams: Collection[str], inventory: Inventory) -> None:
    """Gives each a Namespace, and notes what a reader may wrongly think applies to its jobs."""
    for team in teams:
        if team not in inventory[Namespace.kind]:
            inventory.put(Manifest(Namespace.kind, {"metadata": {"name": team}}, Origin(team)))
    if not inventory["Node"]:
        raise InputError("there are no nodes: add `kubectl get nodes -o yaml` to the input")
    loose = [team for team in teams if not _is_governed(team, inventory)]
    if named := [team for team in loose if _goes_by_name(team, inventory)]:
        inventory.note(
            f"the jobs of {some(named)} are taken to name the Queue of their team's name"
        )
    has_policy = _all(Queue.kind, inventory) or _all(ElasticQuota.kind, inventory)
    if has_policy and (outside := sorted(set(loose) - set(named))):
        inventory.note(f"no Queue or quota governs {some(outside)}: see {QUEUE_NAME}")
    if all(_namespace(team, inventory).tenancy.movable is None for team in teams):
        inventory.note(f'no job is moved, since no team\'s Namespace has {MOVABLE}: "true"')
    if limited := sorted({q.namespace for q in inventory.all("ResourceQuota")} & set(teams)):
        inventory.note(f"the ResourceQuotas of {some(limited)} are not applied to jobs")
