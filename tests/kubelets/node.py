"""One node, as seen from the hub."""

import re
import shutil
import subprocess
import sys

import psutil

from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import ROOT, run
from tests.kubelets import boot, images, machine, network


class Node:
    def __init__(self, plane, number, has_network):
        self.name, self.number = f"node-{number}", number
        self.home = plane.directory / self.name
        self.etc = self.home / "etc"  # laid over the machine's /etc
        self._init = None
        folders = ["var/lib", "var/log", "var/tmp", "etc-work"]
        for folder in [*folders, "etc/cni/net.d", "etc/kubernetes/manifests"]:
            (self.home / folder).mkdir(parents=True)
        (self.home / "var/run").symlink_to("/run")
        images.copy_store(self.home / "var/lib/containerd")
        own = self.etc / "kubernetes"
        plane.write_kubeconfig(own / "kubelet.conf", f"system:node:{self.name}", "system:nodes")
        for path in (plane.pki / "ca.crt", *map(plane.kubeconfig, ("admin", "proxy", "scheduler"))):
            shutil.copy(path, own)
        if has_network:
            (self.etc / "cni/net.d/pods.conflist").write_text(network.cni_config(number))

    def power_on(self):
        self._cgroup = machine.Cgroup(self.name)
        self._cgroup.set("memory.limit_in_bytes", "3G")
        self._cgroup.set("pids.max", 3000)
        self._cgroup.set("cpu.shares", 4096)  # a node is many processes
        command = [sys.executable, "-m", boot.__name__, self.home, str(self.number)]
        command = machine.confined([*command, *machine.own_namespaces()], boot.NAMESPACES)
        with (self.home / "boot.log").open("a") as log:
            self._unshare = psutil.Popen(
                self._cgroup.joining(command), cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
            )
        (self._init,) = wait_until(self._unshare.children, f"the init of {self.name}", 120)
        network.plug_in(self.number, self._init.pid)

    def power_off(self):
        """The link goes first, so that no peer hears a connection close."""
        if self._init:
            network.unplug(self.number)
            self._init.kill()
            self._unshare.wait()
            self._cgroup.remove()
            self._init = None

    def set_link(self, state):
        network.set_link(self.number, state)

    def run(self, *command, input=None, env=None):
        flags = [f"--{name}" for name in boot.NAMESPACES]
        return run("nsenter", f"--target={self._init.pid}", *flags, *command, input=input, env=env)

    def processes(self):
        return self._init.children(recursive=True)

    def check_running(self):
        assert not self._init or self._unshare.poll() is None, self.log("boot")

    def log(self, program):
        path = self.home / f"{program}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def rejections(self):
        """From its log, since a rejected pod may be deleted before its status says so."""
        return re.findall(r'.*"Pod admission denied".*', self.log("kubelet"))

    def sandboxes_started(self, namespace):
        return len(re.findall(f"RunPodSandbox .*Namespace:{namespace}", self.log("containerd")))
