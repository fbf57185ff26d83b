"""compose.yaml, run as a project of its own."""

import json
import os
import secrets
import shutil
from contextlib import contextmanager
from functools import cached_property

import yaml

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.api import Api
from cluster.lab.sandbox.waiting import repeating, wait_until
from tests.containers import podman, stand_ins
from tests.containers.engine import HAS_REAL_IMAGES, engine
from tests.deploy.chart import DEPLOY, ROOT, example, run

SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


class Stack:
    """With `env`, a plain `docker-compose` reaches this stack from any directory."""

    def __init__(self, directory, image):
        self.project = f"berth-test-{secrets.token_hex(4)}"
        # A copy, so that the kubeconfig of the checkout's own stack is not overwritten.
        (directory / "deploy" / "compose").mkdir(parents=True)
        shutil.copy(DEPLOY / "compose" / "bootstrap.py", directory / "deploy" / "compose")
        self.kubeconfig = directory / "deploy" / "compose" / "kubeconfig"
        changes = {} if HAS_REAL_IMAGES else stand_ins.override(SERVICES)
        for name, service in SERVICES.items():
            if "build" in service:
                changes.setdefault(name, {})["image"] = image
        override = directory / "compose.override.yaml"
        override.write_text(yaml.safe_dump({"services": changes}))
        files = [shutil.copy(ROOT / "compose.yaml", directory), override]
        self.env = {
            "COMPOSE_FILE": os.pathsep.join(map(str, files)),
            "COMPOSE_PROJECT_NAME": self.project,
            "KUBECONFIG": str(self.kubeconfig),
            "PATH": f"{binaries.find('docker-compose').parent}{os.pathsep}{os.environ['PATH']}",
        }

    def compose(self, *args):
        return run("docker-compose", *args, env=self.env)

    @contextmanager
    def running(self):
        pull = "missing" if HAS_REAL_IMAGES else "never"
        try:
            with repeating(podman.check_health, period=3):
                self.compose("up", "--detach", "--no-build", f"--pull={pull}")
            yield self
        finally:
            print(self.logs())  # pytest shows it if the stack did not come up
            if paused := self.compose("ps", "--all", "--quiet", "--status=paused").split():
                engine("unpause", *paused)  # podman cannot stop them otherwise
            self.compose("down", "--volumes", "--timeout=0")

    def wait_healthy(self, *services):
        def are_healthy():
            podman.check_health()
            states = self.compose("ps", "--all", "--format={{.Health}}", *services).split()
            return states == ["healthy"] * len(services)

        wait_until(are_healthy, f"{', '.join(services)} to be healthy", timeout=180, interval=2)

    def logs(self):
        return self.compose("logs", "--tail=15", "--no-color")

    @cached_property
    def api(self):
        return Api.from_kubeconfig(self.kubeconfig)

    def leader(self):
        """The replica that holds the Lease. In compose.yaml, that is also its service's name."""

        def holder():
            lease = self.api.find("Lease", "berth", "kube-system")
            return lease and lease["spec"].get("holderIdentity")

        return wait_until(holder, "a leader", timeout=120, interval=0.2)

    def members(self, kind):
        status = json.loads(self.compose("exec", "-T", "worker-1", "berth", "status", "--json"))
        return {member["id"] for member in status[kind]}

    def grow_web(self, by):
        """Adds pods to the example Deployment, and returns them once they run."""

        def running():
            pods = self.api.list("Pod", "default", fieldSelector="status.phase=Running")
            return {pod["metadata"]["name"]: pod for pod in pods}

        before = running()
        if not self.api.find("Deployment", "web"):
            web = example("web.yaml")
            web["spec"]["replicas"] = 0
            self.api.create(web)
        wanted = len(before) + by
        self.api.patch("Deployment", "web", {"spec": {"replicas": wanted}})
        wait_until(lambda: len(running()) == wanted, f"{wanted} pods to run", 120, interval=0.5)
        return [pod for name, pod in running().items() if name not in before]
