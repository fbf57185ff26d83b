"""An engine fed with plain API objects, and builders for what the lab's do not cover."""

import copy

from cluster.lab.sandbox.objects import pod
from workers.engine import (
    ALL_SHARDS,
    Engine,
    Placed,
    Profile,
    SchedulerConfig,
    default_config,
    parse_args,
)
from workers.model import parse
from workers.sharding import ShardReplica, ShardSender, WorkItem

ALL_KINDS = default_config().kinds


def record(obj):
    return parse(ALL_KINDS[obj["kind"]], obj)


def edit(obj, **sections):
    """A copy with fields set in its metadata, spec or status."""
    obj = copy.deepcopy(obj)
    for section, fields in sections.items():
        obj.setdefault(section, {}).update(fields)
    return obj


def thing(kind, name, metadata=None, **fields):
    return {"kind": kind, "metadata": {"name": name, **(metadata or {})}, **fields}


def on(node, name, *args, **fields):
    return pod(name, *args, nodeName=node, **fields)


def terminating(obj):
    return edit(obj, metadata={"deletionTimestamp": "2025-01-01T00:00:00Z"})


def profile(args=None, **fields):
    parsed = {name: parse_args(name, value) for name, value in (args or {}).items()}
    return Profile(args=parsed, **fields)


class Scene:
    def __init__(self, *objects, profile=None, limit=None, **config):
        profiles = {"berth": profile or Profile()}
        self.engine = Engine(SchedulerConfig(profiles=profiles, **config), limit)
        self.add(*objects)

    def add(self, *objects):
        for obj in objects:
            self.engine.apply(record(obj))

    def delete(self, obj):
        self.engine.delete(obj["kind"], record(obj).key)

    def plan(self, *pods):
        self.add(*pods)
        return self.engine.plan([record(obj) for obj in pods])

    def place(self, *pods):
        return list(self.engine.place(self.plan(*pods)))

    def place_by_worker(self, *pods):
        batch, sender = self.plan(*pods), ShardSender(self.engine)
        answer = sender.accept(
            ShardReplica().handle(sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply
        )
        assert answer.shards == ALL_SHARDS
        return list(self.engine.place(batch, [answer]))

    def one(self, obj):
        return self.place(obj)[0]

    def nodes(self, *pods):
        return [d.node if isinstance(d, Placed) else None for d in self.place(*pods)]

    def reasons(self, obj):
        return {n: ", ".join(r) for n, r in self.engine.evaluate(record(obj)).reasons.items()}

    def scores(self, obj, plugin):
        """By node, before weighting."""
        weight = self.engine.config.profiles["berth"].scores[plugin]
        scores = self.engine.evaluate(record(obj)).scores
        return {node: by_plugin.get(plugin, 0) // weight for node, by_plugin in scores.items()}

    def woken(self):
        return sorted(pod.name for pod in self.engine.woken())


def storage_class(name="fast", provisioner="csi.example", **fields):
    fields.setdefault("volumeBindingMode", "WaitForFirstConsumer")
    return thing("StorageClass", name, provisioner=provisioner, **fields)


def claim(name, size="1Gi", volume=None, mode="ReadWriteOnce", storage_class="fast"):
    spec = {
        "accessModes": [mode],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": size}},
        "volumeName": volume,
    }
    annotations = {"pv.kubernetes.io/bind-completed": "yes"} if volume else {}
    return thing("PersistentVolumeClaim", name, {"annotations": annotations}, spec=spec)


def volume(name, size="1Gi", host=None, labels=None):
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "fast",
        "capacity": {"storage": size},
        "csi": {"driver": "csi.example", "volumeHandle": name},
    }
    if host:
        rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": [host]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}
    status = {"phase": "Available"}
    return thing("PersistentVolume", name, {"labels": labels}, spec=spec, status=status)


def mounting(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]


def csi_node(name, count):
    drivers = [{"name": "csi.example", "allocatable": {"count": count}}]
    return thing("CSINode", name, spec={"drivers": drivers})
