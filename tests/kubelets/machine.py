"""What the cluster needs of this machine, and what keeps it from changing the machine.

Everything runs in the *hub*: a network, mount and PID namespace with no link to the machine. When
its init ends, so does every process, mount, link and firewall rule. Cgroups would outlive it, so
they all lie in one tree below the caller's own, which is removed afterwards.
"""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from cluster.lab.sandbox.waiting import wait_until

# Debian's package: a program that it brings.
PACKAGES = {
    "busybox": "busybox",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "containernetworking-plugins": "/usr/lib/cni/ptp",
    "iproute2": "ip",
    "iptables": "iptables",
    "nftables": "nft",
    "runc": "runc",
}
CONTROLLERS = ["cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"]
HIERARCHIES = [*CONTROLLERS, "systemd"]
# The kubelet sets these for the whole kernel, unless it finds them so.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
HUB_NAMESPACES = ["net", "mount", "pid"]
# Set by `python -m tests.kubelets`. Without it, pytest leaves this folder out.
OUTSIDE_VARIABLE = "KUBELET_TESTS_OUTSIDE"

_CGROUPS = Path("/sys/fs/cgroup")
_BUSY_PROCESSES = 16  # what the whole cluster weighs, against others of the caller's niceness


def missing_packages():
    return [package for package, program in PACKAGES.items() if not shutil.which(program)]


def obstacle():
    """Why no installing could make a cluster run here, if that is so."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it needs root on Linux"
    own = _own_cgroups()
    if not all(name in own and os.access(own[name] / "tasks", os.W_OK) for name in HIERARCHIES):
        return "it needs cgroup v1, with each controller writable and mounted on its own"
    if "overlay" not in Path("/proc/filesystems").read_text().split():
        return "the kernel has no overlay file system"
    trial = "ip link add br0 type bridge && ip link add veth9 type veth"
    command = ["unshare", "--fork", *(f"--{name}" for name in HUB_NAMESPACES), "--cgroup"]
    command += ["sh", "-c", trial if shutil.which("ip") else "true"]
    done = subprocess.run(command, capture_output=True, text=True)
    return (
        f"it cannot make namespaces and links: {done.stderr.strip()}" if done.returncode else None
    )


def confined(command, namespaces=HUB_NAMESPACES):
    """`command` in new namespaces, under an init whose death ends all that it started."""
    flags = [f"--{name}" for name in namespaces]
    return ["unshare", *flags, "--mount-proc", "--kill-child", "catatonit", "--", *command]


def own_namespaces():
    return [str(Path("/proc/self/ns", name).readlink()) for name in ("net", "mnt", "pid")]


def insist_on_namespaces(outside):
    """Comes before any mount or link. `outside` is `own_namespaces` of whoever confined us."""
    if len(outside) != 3 or set(outside) & set(own_namespaces()):
        sys.exit("This changes mounts and links, so it runs only under `python -m tests.kubelets`.")


def state():
    """What a kubelet or kube-proxy would change, if it were not confined."""
    sysctls = [*KUBELET_SYSCTLS, "net/ipv4/ip_forward", "net/netfilter/nf_conntrack_max"]
    files = [Path("/proc/sys", name) for name in sysctls]
    files += [Path("/sys/module/nf_conntrack/parameters/hashsize"), Path("/proc/net/route")]
    found = {str(path): path.read_text() for path in files if path.exists()}
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return found | {
        "links": sorted(path.name for path in Path("/sys/class/net").iterdir()),
        "mounts": sorted(line.split()[4] for line in mounts),
        "kubepods": sorted(_CGROUPS.glob("*/kubepods")),
    }


class Cgroup:
    """One cgroup in each hierarchy, below this process's own: what limits us limits it too."""

    def __init__(self, name):
        self._paths = {key: path / name for key, path in _own_cgroups().items()}
        for path in self._paths.values():
            path.mkdir()
        cpuset = self._paths["cpuset"]
        for file in ("cpuset.cpus", "cpuset.mems"):
            self.set(file, (cpuset.parent / file).read_text())

    def set(self, file, value):
        (self._paths[file.partition(".")[0]] / file).write_text(str(value))

    def joining(self, command):
        """`command`, as a member of this cgroup."""
        script = (
            'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        )
        return ["sh", "-ec", script, "sh", *self._paths.values(), "--", *command]

    def remove(self):
        """With all below it, once their processes have gone."""

        def is_removed():
            for root in self._paths.values():
                for directory, _, _ in os.walk(root, topdown=False):
                    Path(directory).rmdir()
            return True

        wait_until(is_removed, "the cgroups to empty", 120, 0.2, ignore=(OSError,))


@contextmanager
def hub_cgroup():
    """The scheduler ignores a process's niceness outside its cgroup, so the weight carries it."""
    cgroup = Cgroup(f"berth-kubelets-{secrets.token_hex(4)}")
    try:
        cgroup.set("cpu.shares", min(round(_BUSY_PROCESSES * 1024 / 1.25 ** os.nice(0)), 2**18))
        yield cgroup
    finally:
        cgroup.remove()


def _own_cgroups():
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name.removeprefix("name="): path.lstrip("/") for _, name, path in lines}
    return {name: _CGROUPS / name / paths[name] for name in HIERARCHIES if name in paths}
