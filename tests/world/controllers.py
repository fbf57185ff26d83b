"""All that acts on a cluster besides the scheduler: workloads' controllers, kubelets, and those of
budgets, volumes and claims. They react through `later`, so never in the middle of a cycle."""

from collections import Counter
from functools import partial
from typing import NamedTuple

from tests.reference.objects import dig, key, labels, name, namespace, terminating
from tests.support import devices
from tests.world import objects
from tests.world.api import merged

UNREACHABLE = "node.kubernetes.io/unreachable"
TOLERATED_FOR = 300


class Slot(NamedTuple):
    """A place in a job, which a pod and then its replacements fill."""

    job: objects.Job
    role: objects.Role
    index: int
    run: int


class Controllers:
    def __init__(self, api, later):
        self.api, self.later = api, later
        self.jobs = {}
        self._runs, self._made = Counter(), Counter()
        self._slots = {}  # by UID, for the pods that are to be replaced
        api.watchers.append(self._changed)

    def pods(self, job_name):
        return [pod for pod in self.api.all("Pod") if labels(pod)["job"] == job_name]

    def submit(self, job):
        """A job that has run before runs again under the same PodGroup, as a CronJob does."""
        if job.name not in self.jobs:
            if job.minimum:
                self.api.create(job.group())
            if job.budget is not None:
                spec = {"selector": {"matchLabels": {"job": job.name}}}
                budget = objects.thing("PodDisruptionBudget", job.name, job.namespace, spec=spec)
                self.api.create(budget)
        self.jobs[job.name] = job
        self._runs[job.name] += 1
        for role in job.roles:
            if job.owner == "Job" and not job.retries_count:
                batch_job = job.batch_job(role, self._runs[job.name])
                if key(batch_job) not in self.api.objects["Job"]:
                    self.api.create(batch_job)
            for index in range(role.count):
                self._make(Slot(job, role, index, self._runs[job.name]))
        self._count_budget(job)

    def cancel(self, job_name):
        for pod in self.pods(job_name):
            self.delete(pod, replace=False)

    def delete(self, pod, replace=True):
        if not replace:
            self._slots.pop(pod["metadata"]["uid"], None)
        if not pod["spec"].get("nodeName"):
            self.api.delete(pod)
        elif not terminating(pod):
            due = self.api.timestamp(pod["spec"]["terminationGracePeriodSeconds"])
            self.api.patch(pod, {"metadata": {"deletionTimestamp": due}})

    def spend_budget(self, pod):
        """As the Eviction API does. False is its 429."""
        if budget := self.api.get("PodDisruptionBudget", labels(pod)["job"], namespace(pod)):
            if not (allowed := dig(budget, "status.disruptionsAllowed")):
                return False
            self.api.patch(budget, {"status": {"disruptionsAllowed": allowed - 1}})
        return True

    def running(self, job):
        """The status of a pod that has just been bound."""
        ready = {"type": "Ready", "status": str(not job.ready_after)}
        return {"phase": "Running", "startTime": self.api.timestamp(), "conditions": [ready]}

    def succeed(self, pod):
        """The watch of pods loses it, and that of Succeeded pods gains it."""
        self._slots.pop(pod["metadata"]["uid"], None)
        self.api.delete(pod)
        ended = {"exitCode": 0, "finishedAt": self.api.timestamp()}
        container = {"name": "main", "state": {"terminated": ended}}
        status = {"phase": "Succeeded", "containerStatuses": [container]}
        self.api.create(merged(pod, {"kind": "SucceededPod", "status": status}))

    def kill_node(self, node):
        taints = [{"key": UNREACHABLE, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
        status = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
        self.api.patch(node, {"spec": {"taints": taints}, "status": status})
        self.later(TOLERATED_FOR, lambda: [self.delete(pod) for pod in self._on(node)])

    def remove_node(self, node):
        self.api.delete(node)
        for obj in [*self._on(node), self.api.get("ResourceSlice", name(node))]:
            if obj:
                self.api.delete(obj)

    def _on(self, node):
        return [pod for pod in self.api.all("Pod") if pod["spec"].get("nodeName") == name(node)]

    def _make(self, slot):
        job, role, index, run = slot
        place = "-".join(filter(None, (job.name, role.name, str(index))))
        earlier = self._made[place]
        self._made[place] += 1
        again = run - 1 if job.owner == "StatefulSet" else earlier
        pod = job.pod(role, f"{place}.{again}" if again else place, run)
        if not earlier and index < len(role.on):
            pod["spec"]["nodeName"] = role.on[index]
            pod["status"] = self.running(job)
        if role.disk:
            pod["spec"]["volumes"] = [{"name": "d", "persistentVolumeClaim": {"claimName": place}}]
            if not earlier:
                self.api.create(objects.disk_claim(place, job.namespace))
        if role.cards:
            claim = devices.claim(f"{place}-{earlier}", devices.wanting(count=role.cards))
            claim["metadata"]["namespace"] = job.namespace
            if role.allocated_on and not (earlier or index):
                claim["status"] = objects.allocation(role.allocated_on, role.cards)
            pod["spec"]["resourceClaims"] = [{"name": "c", "resourceClaimName": name(claim)}]
            pod["metadata"]["labels"]["cards"] = str(role.cards)
            self.api.create(claim)
        uid = self.api.create(pod)["metadata"]["uid"]
        if job.owner:
            self._slots[uid] = slot

    def _changed(self, old, new):
        obj = new or old
        if obj["kind"] == "PersistentVolume" and dig(obj, "status.phase") == "Available":
            if reference := dig(obj, "spec.claimRef"):
                self._bind_volume(obj, reference)
        elif obj["kind"] == "Pod" and (job := self.jobs.get(labels(obj).get("job"))):
            if new and dig(new, "spec.nodeName") and not dig(old or {}, "spec.nodeName"):
                self._start(new, job)
            if not old:
                return
            self.later(0, lambda: self._count_budget(job))
            if new is None:
                self.later(0, lambda: self._gone(old))
            elif terminating(new) and not terminating(old):
                self.later(job.grace, lambda: self._stop(new))
                if job.owner != "StatefulSet":
                    self.later(0, lambda: self._replace(new))

    def _start(self, pod, job):
        def if_it_runs(action):
            if (now := self.api.latest(pod)) and not terminating(now) and self._has_kubelet(pod):
                action(now)

        def be_ready(now):
            self.api.patch(now, {"status": {"conditions": [{"type": "Ready", "status": "True"}]}})

        if job.ready_after:
            self.later(job.ready_after, lambda: if_it_runs(be_ready))
        if (runs := min(job.runs, job.limit if job.enforced else job.runs)) < objects.NEVER:
            self.later(runs, lambda: if_it_runs(self.succeed))

    def _has_kubelet(self, pod):
        node = self.api.get("Node", pod["spec"]["nodeName"])
        return node and all(taint["key"] != UNREACHABLE for taint in dig(node, "spec.taints", []))

    def _stop(self, pod):
        if self._has_kubelet(pod):
            self.api.delete(pod)

    def _gone(self, pod):
        for entry in pod["spec"].get("resourceClaims", []):
            claim = self.api.get("ResourceClaim", entry["resourceClaimName"], namespace(pod))
            self.later(self.jobs[labels(pod)["job"]].claims_last, partial(self.api.delete, claim))
        self._replace(pod)

    def _replace(self, pod):
        if slot := self._slots.pop(pod["metadata"]["uid"], None):
            self._make(slot)

    def _count_budget(self, job):
        if budget := self.api.get("PodDisruptionBudget", job.name, job.namespace):
            up = [p for p in self.pods(job.name) if dig(p, "spec.nodeName") and not terminating(p)]
            down = sum(role.count for role in job.roles) - len(up)
            self.api.patch(budget, {"status": {"disruptionsAllowed": max(0, job.budget - down)}})

    def _bind_volume(self, volume, reference):
        """At once, since the driver binds a pod without waiting for PreBind."""
        claim = self.api.get("PersistentVolumeClaim", reference["name"], reference["namespace"])
        self.api.patch(volume, {"status": {"phase": "Bound"}})
        patch = {
            "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": key(volume)},
            "status": {"phase": "Bound"},
        }
        self.api.patch(claim, patch)
