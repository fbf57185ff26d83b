"""A control plane and its nodes, and what the tests ask of any cluster."""

import itertools
import shutil
from contextlib import ExitStack, contextmanager

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import in_parallel
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import run
from tests.kubelets import images
from tests.kubelets.control_plane import ControlPlane
from tests.kubelets.node import Node

PATIENCE = 400  # seconds; several nodes may share one busy core


class Cluster:
    def __init__(self, directory):
        self.plane = ControlPlane(directory)
        self.api = self.plane.api
        self.kubeconfig = self.plane.kubeconfig("admin")
        self.env = {"KUBECONFIG": str(self.kubeconfig)}
        self.nodes = {}
        self._numbers = itertools.count()

    @contextmanager
    def running(self, count, bare=False):
        """A bare cluster has neither kube-scheduler nor a network plugin."""
        with ExitStack() as undo:
            undo.callback(self.plane.stop)
            self.plane.start()
            if not bare:
                self.plane.start_kube_scheduler()
            for node in in_parallel(lambda n: Node(self.plane, n + 1, not bare), range(count)):
                self.nodes[node.name] = node
                undo.callback(shutil.rmtree, node.home / "var/lib")
                undo.callback(node.power_off)
                node.power_on()
            self.wait(lambda: len(self.api.list("Node")) == count, "the nodes to register")
            self.wait(lambda: self.api.find("ServiceAccount", "default"), "the controllers")
            if not bare:
                self.wait_nodes_ready()
            yield self

    def wait(self, condition, what, ignore=()):
        def is_met():
            self.plane.check_running()
            for node in self.nodes.values():
                node.check_running()
            return condition()

        return wait_until(is_met, what, PATIENCE, 0.5, ignore)

    def wait_nodes_ready(self):
        def is_usable(node):
            taints = [taint["key"] for taint in node["spec"].get("taints", ())]
            return is_ready(node) and not any(k.startswith("node.kubernetes.io/") for k in taints)

        self.wait(lambda: all(map(is_usable, self.api.list("Node"))), "the nodes to be ready")

    def wait_ready(self, name, namespace="default"):
        def ready_pod():
            pod = self.api.find("Pod", name, namespace)
            return pod and is_ready(pod) and pod

        return self.wait(ready_pod, f"the pod {name} to be ready")

    def kubectl(self, *args):
        return run("kubectl", *args, env=self.env)

    def run_a_pod(self, scheduler="berth", **spec):
        """Sees a new pod's container run to its end, and returns the pod."""
        name = f"once-{next(self._numbers)}"
        self.api.create(pod(name, "echo it ran", scheduler, restartPolicy="Never", **spec))
        self.wait(lambda: self.api.get("Pod", name)["status"]["phase"] == "Succeeded", name)
        assert self.api.request("GET", self.api.path("Pod", name, "default", "log")) == "it ran\n"
        ended = self.api.get("Pod", name)
        self.api.delete("Pod", name)
        return ended

    def rejections(self):
        return [line for node in self.nodes.values() for line in node.rejections()]

    def describe(self):
        events = self.kubectl("get", "events", "-A", "--field-selector=type=Warning").splitlines()
        listing = self.kubectl("get", "nodes,pods", "--all-namespaces", "--output=wide")
        return "\n".join([listing, *events[-40:], f"All logs are in {self.plane.directory}"])


def pod(name, script="exec sleep 100000", scheduler="berth", **as_pod):
    """Other keywords are those of `objects.pod`."""
    as_pod = {"cpu": "10m", "terminationGracePeriodSeconds": 1} | as_pod
    made = objects.pod(name, scheduler=scheduler, **as_pod)
    made["spec"]["containers"][0] |= {"image": images.BUSYBOX, "command": ["sh", "-c", script]}
    return made


def is_ready(obj):
    conditions = [(c["type"], c["status"]) for c in obj["status"].get("conditions", ())]
    return ("Ready", "True") in conditions and "deletionTimestamp" not in obj["metadata"]


def bound_by_berth(pod):
    return "berth/epoch" in pod["metadata"].get("annotations", {})
