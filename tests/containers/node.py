"""One node, doing the kubelet's part of the work.

It runs the pods of the chart's namespace as containers, from when the controllers make them until
they are deleted. `podman kube play` cannot: 4.3 refuses a variable taken from `status.podIP`.
Any other pod that is bound here is only reported as Running.
A Service is the address of the one pod that it selects, which that pod's successor inherits.
"""

import contextlib
import datetime
import threading
from concurrent.futures import ThreadPoolExecutor

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.api import ApiError, in_parallel
from cluster.lab.sandbox.waiting import repeating, wait_until
from tests.containers import exec_server
from tests.containers.container import Container
from tests.containers.engine import ENGINE, engine, failure, inspect, logs
from tests.deploy.chart import CHART, NAMESPACE, RESTRICTED, helm

NAME = "host"
_LEASES = "kube-node-lease"
_READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


class Node:
    def __init__(self, stack, image, directory):
        self.stack = stack
        self.api = stack.api
        self.image = image
        self.directory = directory
        self._containers = []
        self._created = []
        self._addresses = {}
        self._addressing = threading.Lock()
        self._pods = {}  # by UID: its thread's future, and the event of its deletion
        self._threads = ThreadPoolExecutor(32)
        self._closing = False

    @contextlib.contextmanager
    def running(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self._close)
            self._register(undo)
            undo.enter_context(repeating(self._renew_lease, 10))
            undo.enter_context(repeating(self._sync, 0.3))
            yield self

    @contextlib.contextmanager
    def release(self, values):
        """The chart, with every pod ready. It leaves as docs/install.md says."""
        helm("install", "berth", CHART, values=values, kubeconfig=self.stack.kubeconfig)
        try:
            self.wait_whole()
            self.stack.leader()
            yield
        finally:
            print(self.logs())  # pytest shows it if a pod did not come up
            helm("uninstall", "berth", "--wait", kubeconfig=self.stack.kubeconfig)
            self._wait(lambda: not self.api.list("Pod", NAMESPACE), "the release's pods to end")
            self.api.delete("Lease", "berth", "kube-system")

    def wait_whole(self):
        def is_whole():
            owners = [*self.api.list("Deployment", NAMESPACE)]
            owners += self.api.list("StatefulSet", NAMESPACE)
            ready = [
                pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
                for pod in self.api.list("Pod", NAMESPACE)
            ]
            return ready == [True] * sum(owner["spec"]["replicas"] for owner in owners)

        self._wait(is_whole, "every pod to be ready")

    def delete(self, pod_name):
        """As kubectl does. Returns the exit statuses of its containers, once it is replaced."""
        containers = [each for each in self._live() if each.pod_name == pod_name]
        self.api.delete("Pod", pod_name, NAMESPACE, grace=None)
        self.wait_whole()
        return [container.exit_status for container in containers]

    def named(self, name):
        return [container for container in self._live() if container.spec["name"] == name]

    def container(self, pod_name, name):
        (found,) = [each for each in self.named(name) if each.pod_name == pod_name]
        return found

    def leader(self):
        return self.container(self.stack.leader(), "scheduler")

    def logs(self):
        return "\n".join(f"{each.id}:\n{logs(each.id)}" for each in self._live())

    def address(self, pod_name):
        """As the pause container does, one that only sleeps holds the pod's network."""
        with self._addressing:
            if pod_name not in self._addresses:
                flags = [f"--network={self.stack.network}", f"--hostname={pod_name}"]
                holder = self.run(pod_name, *flags, "--entrypoint=sleep", self.image, "infinity")
                self._addresses[pod_name] = self._network_of(holder)["IPAddress"]
        return self._addresses[pod_name]

    def run(self, name, *args):
        name = f"{self.stack.project}-{name}"
        engine("create", f"--name={name}", *args)
        self._created.append(name)
        engine("start", name)
        return name

    def _live(self):
        return [container for container in self._containers if container.exit_status is None]

    def _network_of(self, container):
        return inspect(container)["NetworkSettings"]["Networks"][self.stack.network]

    def _wait(self, condition, what):
        def is_met():
            for future, _ in list(self._pods.values()):
                if future.done():
                    future.result()
            return condition()

        wait_until(is_met, what, timeout=240, interval=0.5)

    def _register(self, undo):
        api_server = self.stack.compose("ps", "--quiet", "kube-apiserver").strip()
        gateway = self._network_of(api_server)["Gateway"]
        serving = exec_server.serving(gateway, self.directory / "pki", self.container)
        node = objects.node(NAME, 64, "256Gi", pods=500)
        node["status"]["addresses"] = [{"type": "InternalIP", "address": gateway}]
        port = undo.enter_context(serving)
        node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": port}}
        self.api.create(node)
        self.api.create(objects.namespace(NAMESPACE, RESTRICTED))
        wait_until(lambda: self.api.find("ConfigMap", "kube-root-ca.crt", NAMESPACE), "its CA")
        self.api.create({"kind": "Lease", "metadata": {"name": NAME, "namespace": _LEASES}})

    def _renew_lease(self):
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.api.patch("Lease", NAME, {"spec": {"renewTime": now}}, _LEASES)

    def _sync(self):
        for pod in self.api.list("Pod"):
            metadata, uid = pod["metadata"], pod["metadata"]["uid"]
            if metadata["namespace"] != NAMESPACE:
                if "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                    self._report_ready(pod)
            elif uid not in self._pods:
                deleted = threading.Event()
                self._pods[uid] = self._threads.submit(self._run_pod, pod, deleted), deleted
            elif "deletionTimestamp" in metadata:
                self._pods[uid][1].set()

    def _run_pod(self, pod, deleted):
        name = pod["metadata"]["name"]
        self.api.bind(name, NAME, NAMESPACE)  # this control plane has no kube-scheduler
        links = self._service_variables()
        containers = [Container(self, pod, spec, links) for spec in pod["spec"]["containers"]]
        self._containers += containers
        while not deleted.wait(1):
            if all(container.passes_probes() for container in containers):
                self._report_ready(pod)
                deleted.wait()
        if not self._closing:
            in_parallel(Container.stop, containers)
            self.api.delete("Pod", name, NAMESPACE, uid=pod["metadata"]["uid"])

    def _report_ready(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        try:
            self.api.patch("Pod", name, {"status": _READY}, namespace, "status", "strategic")
        except ApiError as error:
            if error.status != 404:
                raise

    def _service_variables(self):
        variables = {}
        for service in self.api.list("Service", NAMESPACE):
            spec = service["spec"]
            if spec["clusterIP"] != "None":
                prefix = f"{service['metadata']['name']}_SERVICE"
                pod_name = spec["selector"]["statefulset.kubernetes.io/pod-name"]
                variables[f"{prefix}_HOST"] = self.address(pod_name)
                for port in spec["ports"]:
                    variables[f"{prefix}_PORT_{port['name']}"] = str(port["port"])
        return {name.upper().replace("-", "_"): value for name, value in variables.items()}

    def _close(self):
        self._closing = True
        for _, deleted in self._pods.values():
            deleted.set()
        self._threads.shutdown()
        if self._created:
            failure(ENGINE, "kill", *self._created)  # some have stopped already
        for name in reversed(self._created):
            engine("rm", "--force", "--volumes", name)
