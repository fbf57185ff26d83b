"""The vocabulary of the end-to-end cases: arrange a cluster, then see what the scheduler does."""

import itertools
from collections import Counter

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.reference.objects import condition, dig, name
from tests.support import wipe
from workers.model import KINDS

# Far longer than any wake-up takes, and far shorter than the sweep that retries every parked pod.
PROMPTLY = 30
CACHE_SIZE = "scheduler_scheduler_cache_size"
HOLD = ["example.com/hold"]
PRIORITIES = {"low": 10, "medium": 50, "high": 100}


def held(pod):
    """A pod that stays terminating once it is deleted, until `Scene.let_go`."""
    pod["metadata"]["finalizers"] = HOLD
    return pod


def priority_classes():
    return [objects.priority_class(name, value) for name, value in PRIORITIES.items()]


class Scene:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.api = sandbox.api
        self._markers = itertools.count()

    def metric(self, metric, **labels):
        return self.sandbox.wait_leader().metrics().value(metric, **labels)

    def given(self, *things):
        """Create objects in order, and wait until the scheduler knows them."""
        for thing in things:
            self.api.create(thing)
            if thing["kind"] != "Node" and "status" in thing:
                self.set_status(thing["kind"], name(thing), thing["status"], _namespace(thing))
        self.wait_seen(*{thing["kind"] for thing in things}.intersection(KINDS) - {"Pod"})

    def wait_seen(self, *kinds, replica=None):
        """Kinds have separate watches, so a pod could otherwise overtake what it depends on."""
        counts = {self.api.path(kind).rpartition("/")[2]: self._count(kind) for kind in kinds}

        def seen():
            metrics = (replica or self.sandbox.wait_leader()).metrics()
            return counts == {plural: metrics.value(CACHE_SIZE, type=plural) for plural in counts}

        self.until(seen, f"the scheduler to know {counts}")

    def _count(self, kind):
        on_a_node = {"fieldSelector": "spec.nodeName!="} if kind == "Pod" else {}
        return len(self.api.list(kind, **on_a_node))

    def submit(self, *pods):
        for pod in pods:
            self.api.create(pod)

    def set_status(self, kind, name, status, namespace="default"):
        self.api.patch(kind, name, {"status": status}, namespace, "status")

    def label(self, kind, name, labels, namespace="default"):
        self.api.patch(kind, name, {"metadata": {"labels": labels}}, namespace)

    def change_node(self, name, **spec):
        self.api.patch("Node", name, {"spec": spec})

    def let_go(self, name):
        self.api.delete("Pod", name)
        self.api.patch("Pod", name, {"metadata": {"finalizers": None}})

    def pod(self, name, namespace="default"):
        return self.api.get("Pod", name, namespace)

    def until(self, check, what):
        return wait_until(check, what, PROMPTLY, interval=0.02)

    def bound(self, name, namespace="default"):
        return self.until(
            lambda: self.pod(name, namespace)["spec"].get("nodeName"), f"{name} to be bound"
        )

    def pending(self, name, saying="", namespace="default", reason="Unschedulable"):
        """Wait until the pod is refused with these words, and return the whole message."""

        def refusal():
            pod = self.pod(name, namespace)
            assert "nodeName" not in pod["spec"], f"{name} was bound to {pod['spec']['nodeName']}"
            found = condition(pod, "PodScheduled")
            return found.get("reason") == reason and saying in found["message"] and found["message"]

        return self.until(refusal, f"{name} to be {reason}, saying {saying!r}")

    def nomination(self, name):
        return dig(self.pod(name), "status.nominatedNodeName", "")

    def wait_nominated(self, name, node):
        self.until(lambda: self.nomination(name) == node, f"{name} to be nominated to {node!r}")

    def is_terminating(self, name, namespace="default"):
        return "deletionTimestamp" in self.pod(name, namespace)["metadata"]

    def wait_evicted(self, name, namespace="default"):
        self.until(lambda: self.is_terminating(name, namespace), f"{name} to be evicted")

    def settle(self):
        """Return once the scheduler has dealt with every earlier change to a pod."""
        marker = f"marker-{next(self._markers)}"
        self.submit(objects.pod(marker, nodeSelector={"example.com/nowhere": "true"}))
        self.pending(marker)
        self.api.delete("Pod", marker)
        self.until(self._is_idle, "the scheduler to be idle")

    def _is_idle(self):
        metrics = self.sandbox.wait_leader().metrics()
        queued = [metrics.value("scheduler_pending_pods", queue=q) for q in ("active", "backoff")]
        return not any(queued) and not metrics.value("berth_open_intents")

    def placements(self):
        """How many pods each node has, with the pending ones under None."""
        self.settle()
        return Counter(pod["spec"].get("nodeName") for pod in self.api.list("Pod"))

    def clear(self):
        for kind in wipe.NAMESPACED + wipe.CLUSTER_WIDE:
            if kind != "Lease" and (kind not in wipe.OPTIONAL or wipe.serves(self.api, kind)):
                wipe.remove_all(self.api, kind)
        self.wait_seen(*KINDS)


def _namespace(thing):
    return thing["metadata"].get("namespace", "default")
