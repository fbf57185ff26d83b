"""The chart, installed and used by the commands in docs/install.md."""

import json
from contextlib import contextmanager

from cluster.lab.sandbox import objects
from tests.deploy.chart import CHART, NAMESPACE, RESTRICTED, run
from tests.kubelets import images
from tests.kubelets.cluster import is_ready


class Release:
    def __init__(self, cluster, namespace=NAMESPACE, scheduler="berth"):
        self.cluster, self.api = cluster, cluster.api
        self.namespace, self._scheduler = namespace, scheduler

    def helm(self, *args, input=None):
        return run(
            "helm", *args, f"--namespace={self.namespace}", input=input, env=self.cluster.env
        )

    def install(self, values=None, chart=CHART):
        self.api.create_missing([objects.namespace(self.namespace, RESTRICTED)])
        flags = [f"--set=image.repository={images.BERTH}", "--values=-"]
        self.helm("install", "berth", chart, *flags, input=json.dumps(values or {}))

    def uninstall(self):
        self.helm("uninstall", "berth", "--wait")
        self.cluster.wait(lambda: not self.pods(), "the release's pods to end")
        self.api.delete("Lease", self._scheduler, "kube-system")

    @contextmanager
    def installed(self, values=None, chart=CHART):
        self.install(values, chart)
        try:
            self.wait_whole()
            yield self
        except BaseException:
            print(self.cluster.describe(), self.logs())
            raise
        finally:
            self.uninstall()

    def wait_whole(self):
        """Until every rollout has ended, and a replica leads."""

        def is_rolled_out(owner):
            status, wanted = owner["status"], owner["spec"]["replicas"]
            counts = [
                status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")
            ]
            is_seen = status.get("observedGeneration") == owner["metadata"]["generation"]
            return is_seen and counts == [wanted] * 3

        def is_whole():
            owners = self.api.list("Deployment", self.namespace)
            owners += self.api.list("StatefulSet", self.namespace)
            return all(map(is_rolled_out, owners)) and all(map(is_ready, self.pods().values()))

        self.cluster.wait(is_whole, "every pod of the release to be ready")
        self.leader()

    def pods(self, component=None):
        selector = "app.kubernetes.io/name=berth"
        selector += f",app.kubernetes.io/component={component}" if component else ""
        pods = self.api.list("Pod", self.namespace, labelSelector=selector)
        return {pod["metadata"]["name"]: pod for pod in pods}

    def node_of(self, name):
        return self.cluster.nodes[self.api.get("Pod", name, self.namespace)["spec"]["nodeName"]]

    def exec(self, name, *command, container=None):
        flags = [f"--namespace={self.namespace}", f"--container={container or ''}"]
        return self.cluster.kubectl("exec", *flags, name, "--", *command)

    def leader(self, other_than=None):
        def holder():
            lease = self.api.find("Lease", self._scheduler, "kube-system")
            name = lease and lease["spec"].get("holderIdentity")
            return name != other_than and name in self.pods("scheduler") and name

        return self.cluster.wait(holder, "a leader")

    def status(self):
        return json.loads(self.exec(self.leader(), "berth", "status", "--json"))

    def wait_workers_synced(self, count):
        """Which shows that the leader uses Redis."""

        def are_synced():
            workers = self.status()["workers"]
            return [0 < each["synced"] == each["shards"] for each in workers] == [True] * count

        self.cluster.wait(are_synced, "the workers to sync their shards", (AssertionError,))

    def redis(self, name, *command, port=6379):
        script = f'redis-cli -h "$POD_IP" -p {port} "$@"'
        return self.exec(name, "sh", "-c", script, "sh", *command, container="server")

    def redis_master(self):
        """Once the others follow it."""

        def settled():
            infos = {name: self.redis(name, "info", "replication") for name in self.pods("redis")}
            masters = [name for name, info in infos.items() if "role:master" in info]
            following = sum("master_link_status:up" in info for info in infos.values())
            return len(masters) == 1 and following == len(infos) - 1 and masters[0]

        return self.cluster.wait(settled, "the Redis set to settle", (AssertionError,))

    def logs(self):
        """From the nodes' disks, which outlast a node that is off."""
        pattern = f"node-*/var/log/pods/{self.namespace}_*/*/*.log"
        paths = sorted(self.cluster.plane.directory.glob(pattern))
        return "\n".join(f"{path}:\n{path.read_text()[-1500:]}" for path in paths)
