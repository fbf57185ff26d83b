"""Writes the history that an API server would show, one step at a time."""

import copy
import json

from cluster.lab.audit.at_bind import BindChecks
from cluster.lab.audit.at_end import EndState
from cluster.lab.audit.history import History
from cluster.lab.audit.profiles import DEFAULT
from cluster.lab.sandbox import objects

LAG = 15


class Story:
    """`given` is there before the recording begins."""

    def __init__(self, *given):
        self.history = History()
        self.profiles = {"berth": DEFAULT}
        self.version = 0
        self.now = 0.0
        self.objects = {}
        self.intents = {}
        self.watching = False
        self.add(*given)
        self.relist()

    def relist(self):
        for kind, log in self.history.logs.items():
            listed = [obj for (each, _), obj in self.objects.items() if each == kind]
            log.replace(copy.deepcopy(listed), self.version, self.now)
        self.watching = True

    def _event(self, change, obj):
        self.version += 1
        obj["metadata"]["resourceVersion"] = str(self.version)
        if self.watching:
            event = {"type": change, "object": copy.deepcopy(obj)}
            self.history.logs[obj["kind"]].apply(event, self.now)

    def add(self, *added):
        """Create or replace."""
        for obj in copy.deepcopy(added):
            obj["metadata"]["uid"] = f"uid-{obj['metadata']['name']}"
            self.objects[obj["kind"], obj["metadata"]["name"]] = obj
            self._event("ADDED", obj)

    def delete(self, name, kind="Pod"):
        self._event("DELETED", self.objects.pop((kind, name)))

    def change(self, name, **parts):
        pod = self.objects["Pod", name]
        for part, fields in parts.items():
            pod.setdefault(part, {}).update(fields)
        self._event("MODIFIED", pod)

    def evict(self, name):
        condition = {"type": "DisruptionTarget", "status": "True", "message": "berth: preempting"}
        earlier = self.objects["Pod", name].get("status", {}).get("conditions", [])
        condition["reason"] = "PreemptionByScheduler"
        self.change(name, status={"conditions": [*earlier, condition]})
        self.delete(name)

    def wait(self):
        """Long enough for every change so far to have reached the scheduler."""
        self.now += LAG + 1

    def version_of(self, name):
        pod = self.objects.get(("Pod", name))
        return pod and int(pod["metadata"]["resourceVersion"])

    def commit(self, watermark=None, **nodes):
        """Write the Lease with the open intents and these, in the order given."""
        self.intents = {
            name: intent
            for name, intent in self.intents.items()
            if self.version_of(name) == intent[3]
        }
        for name, node in nodes.items():
            self.intents[name] = ["default", name, f"uid-{name}", self.version_of(name), node]
        watermark = self.version if watermark is None else watermark
        self.add(lease(list(self.intents.values()), watermark))

    def bind(self, name, node):
        written = self.objects["Pod", name]["metadata"].get("annotations", {})
        annotations = written | {"berth/epoch": "1"}
        self.change(name, spec={"nodeName": node}, metadata={"annotations": annotations})

    def place(self, pod, node):
        """Create, commit and bind, on a view that is up to date."""
        name = pod["metadata"]["name"]
        self.add(pod)
        self.commit(**{name: node})
        self.bind(name, node)

    def at_bind(self):
        return [(v.check, v.subject.removeprefix("default/")) for v in self.checks().violations]

    def checks(self):
        return BindChecks(self.history, self.profiles, LAG, configured=self.profiles)

    def at_end(self, queued=None):
        end = EndState(self.history, self.profiles, queued)
        found = [*end.overcommitted(), *(violation for _, violation in end.unfinished())]
        return [(v.check, v.subject.removeprefix("default/")) for v in found]


def lease(intents=(), watermark=0, holder="replica-0", epoch=1):
    log = {"format": 1, "epoch": epoch, "watermark": watermark, "intents": intents}
    annotations = {"berth/commit-log": json.dumps(log)}
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": "berth", "namespace": "kube-system", "annotations": annotations},
        "spec": {"holderIdentity": holder},
    }


def refusal(reason="Unschedulable"):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}


def refused(pod, reason="Unschedulable", **status):
    return pod | {"status": refusal(reason) | status}


def disk(name, modes=("ReadWriteOnce",), **spec):
    """A CSI volume and the claim that is bound to it."""
    annotations = {"pv.kubernetes.io/bind-completed": "yes"}
    return [
        {
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": {"csi": {"driver": "disks", "volumeHandle": name}, **spec},
        },
        {
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "namespace": "default", "annotations": annotations},
            "spec": {"volumeName": name, "accessModes": list(modes)},
        },
    ]


def volume_limit(node, count):
    drivers = [{"name": "disks", "allocatable": {"count": count}}]
    return {"kind": "CSINode", "metadata": {"name": node}, "spec": {"drivers": drivers}}


def using(name, claim, **spec):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    return objects.pod(name, volumes=volumes, **spec)
