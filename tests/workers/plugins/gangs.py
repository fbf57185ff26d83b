"""Gangs and quotas on an engine alone. The test plays the API server and the kubelets."""

from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import Scene, edit, record, terminating, thing
from workers.engine import Placed, Unschedulable

LABEL = "scheduling.x-k8s.io/pod-group"
REQUIRED = "kueue.x-k8s.io/podset-required-topology"
PREFERRED = "kueue.x-k8s.io/podset-preferred-topology"


def group(name, minimum, namespace="default", kind="PodGroup", **spec):
    return thing(kind, name, {"namespace": namespace}, spec={"minMember": minimum, **spec})


def members(name, count, cpu=4, annotations=None, first=0, **fields):
    pods = (pod(f"{name}{i}", cpu, labels={LABEL: name}, **fields) for i in range(first, count))
    return [edit(each, metadata={"annotations": annotations or {}}) for each in pods]


def running(pods, nodes):
    return [edit(each, spec={"nodeName": name}) for each, name in zip(pods, nodes, strict=True)]


def quota(namespace, least=None, most=None, name="quota"):
    spec = {"min": least and {"cpu": least}, "max": most and {"cpu": most}}
    return thing("ElasticQuota", name, {"namespace": namespace}, spec=spec)


def nodes(count, prefix="n", **labels):
    return [node(f"{prefix}{i}", 4, labels=labels) for i in range(count)]


def names(pods):
    return sorted(each.name for each in pods)


class Gangs(Scene):
    def decide(self, *pods):
        """Binds land at once, and victims begin to terminate."""
        self.known = getattr(self, "known", {}) | {record(each).key: each for each in pods}
        decisions = self.place_by_worker(*pods)
        for decision in decisions:
            if isinstance(decision, Placed):
                self.add(edit(self.known[decision.pod.key], spec={"nodeName": decision.node}))
        return decisions

    def add(self, *objects):
        pods = {record(each).key: each for each in objects if each["kind"] == "Pod"}
        self.known = getattr(self, "known", {}) | pods
        super().add(*objects)

    def bound(self, *pods):
        return {d.pod.name: d.node for d in self.decide(*pods) if isinstance(d, Placed)}

    def victims(self, *pods):
        [first, *_] = refusals = self.decide(*pods)
        assert all(isinstance(each, Unschedulable) for each in refusals)
        for victim in first.victims:
            self.add(terminating(self.known[victim.key]))
        return names(first.victims)

    def finish_evictions(self):
        for key, each in list(self.known.items()):
            if "deletionTimestamp" in each["metadata"]:
                self.delete(self.known.pop(key))

    def gate(self, obj):
        self.add(obj)
        self.engine.gate(record(obj))
        gate = self.engine.gate_of(record(obj).uid)
        return gate and (gate.condition, gate.reason)
