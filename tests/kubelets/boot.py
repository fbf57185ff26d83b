"""A node's start, inside its own namespaces: containerd, the kubelet and kube-proxy."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import run
from tests.kubelets import images, machine, network

NAMESPACES = [*machine.HUB_NAMESPACES, "uts", "ipc", "cgroup"]
_CRI_CONFIG = f"""
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true  # lowering it needs CAP_SYS_RESOURCE
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
"""


def confine(home):
    """Leaves writable the node's own files and cgroups, and the sysctls of its own network."""
    os.chdir("/")
    _bind(home, home)
    _bind(home / "var", "/var")
    upper = f"lowerdir=/etc,upperdir={home / 'etc'},workdir={home / 'etc-work'}"
    _mount("overlay", "/etc", upper)
    _mount("tmpfs", "/run")
    _mount("tmpfs", "/dev/shm")
    # With the machine's mounts gone, the kubelet finds no cgroup but the node's.
    run("umount", "--lazy", "/sys")
    _mount("sysfs", "/sys", "ro")
    _mount("tmpfs", "/sys/fs/cgroup")
    for name in machine.HIERARCHIES:
        Path("/sys/fs/cgroup", name).mkdir()
        options = name if name in machine.CONTROLLERS else f"none,name={name}"
        _mount("cgroup", f"/sys/fs/cgroup/{name}", options)
    _bind("/proc/sys", "/proc/sys")
    _bind("/proc/sys/net", "/proc/sys/net")
    _make_read_only("/proc/sys")
    for name, value in machine.KUBELET_SYSCTLS.items():
        plain = Path("/run", name.replace("/", "."))
        plain.write_text(f"{value}\n")
        _bind(plain, f"/proc/sys/{name}")
    _bind("/dev/null", "/dev/kmsg")
    _make_read_only("/")
    run("mount", "--make-rshared", "/")


def _mount(kind, target, options="defaults"):
    run("mount", f"--types={kind}", f"--options={options}", kind, target)


def _bind(source, target):
    run("mount", "--bind", source, target)


def _make_read_only(target):
    run("mount", "--options=remount,bind,ro", target)


def kubelet_config():
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}},
        "staticPodPath": "/etc/kubernetes/manifests",
        "volumePluginDir": "/var/lib/kubelet/volumeplugins",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "protectKernelDefaults": True,  # exit rather than change a sysctl
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "podPidsLimit": 1024,
        # The disk and the memory are the machine's, and no image could be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {f"{name}.available": "0%" for name in ("memory", "nodefs", "imagefs")},
        # There is no DNS, which shows that the chart needs none.
        "resolvConf": "",
        "clusterDNS": [network.HUB],
    }


def proxy_config():
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": "/etc/kubernetes/proxy.conf"},
        "mode": "iptables",
        "clusterCIDR": network.PODS,
        "oomScoreAdj": 0,
        # Any other maxPerCore resizes the whole kernel's table.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }


def start(home, program, config, *flags):
    path = Path(f"/run/{program}.config")
    path.write_text(config)
    with (home / f"{program}.log").open("a") as log:
        command = [program, f"--config={path}", *flags]
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TMPDIR": "/var/tmp"})


def main(home, number, *hub):
    machine.insist_on_namespaces(hub)
    home, number = Path(home), int(number)
    socket.sethostname(home.name)
    confine(home)
    network.join(number)
    start(home, "containerd", images.CONTAINERD_CONFIG.format(more="") + _CRI_CONFIG)
    wait_until(Path("/run/containerd/containerd.sock").exists, "containerd", 180)
    flags = ["--kubeconfig=/etc/kubernetes/kubelet.conf", f"--node-ip={network.address(number)}"]
    start(home, "kubelet", json.dumps(kubelet_config()), *flags, "--v=2")
    start(home, "kube-proxy", json.dumps(proxy_config()))
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
