"""A podman that shares no storage, network, mount or process with the machine.

It lives in namespaces that end with the command that it was started for, and every container,
bridge and firewall rule ends with them.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster.lab.sandbox.waiting import wait_until
from tests.containers.engine import ENGINE, ENGINE_VARIABLE, engine, failure
from tests.deploy.chart import run

PROGRAMS = ["podman", "runc", "catatonit", "mmdebstrap", "unshare", "ip", "iptables"]
SOCKET = Path("/run/podman.sock")
# The defaults can exceed what this process may grant, and then runc starts nothing.
_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
_PROCESSES = resource.getrlimit(resource.RLIMIT_NPROC)[1]
ULIMITS = [f"nofile={_FILES}:{_FILES}", f"nproc={_PROCESSES}:{_PROCESSES}"]
CONTAINERS_CONF = """
[containers]
default_ulimits = {ulimits}
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
pull_policy = "never"
runtime = "runc"
[network]
network_backend = "netavark"
network_config_dir = "{directory}/networks"
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{directory}/storage"
runroot = "/run/containers/storage"
"""


def obstacle():
    """Why podman cannot run here, if it cannot."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"not installed: {', '.join(missing)}"
    if os.geteuid() != 0:
        return "it needs root"
    with tempfile.TemporaryDirectory(prefix="berth-podman-") as directory:
        # A container of one static program, to learn whether any starts.
        root = Path(directory, "root")
        root.mkdir()
        init = Path(shutil.copy(shutil.which("catatonit"), root))
        trial = ["podman", "run", "--rm", "--rootfs", root, f"/{init.name}", "--version"]
        return failure(*isolated(Path(directory), trial), timeout=120)


def isolated(directory, command):
    """`command`, in new namespaces where `podman` and DOCKER_HOST mean a store in `directory`."""
    namespaces = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    return [*namespaces, "catatonit", "--", sys.executable, "-m", __name__, directory, *command]


def check_health():
    """Runs the health checks that have yet to pass, which podman leaves to systemd's timers."""
    if ENGINE == "podman":
        for state in ("starting", "unhealthy"):
            for container in engine("ps", "--quiet", f"--filter=health={state}").split():
                failure("podman", "healthcheck", "run", container)


def _serve(directory, *command):
    if os.getppid() != 1 or Path("/proc/1/comm").read_text().strip() != "catatonit":
        sys.exit("This mounts over /run, so it runs only in the namespaces that `isolated` makes.")
    run("ip", "link", "set", "lo", "up")
    # What podman writes outside its store, whatever its configuration says.
    for path in ("/run", "/dev/shm", "/var/lib/containers"):
        run("mount", "--mkdir", "--types=tmpfs", "tmpfs", path)
    files = {"CONTAINERS_CONF": CONTAINERS_CONF, "CONTAINERS_STORAGE_CONF": STORAGE_CONF}
    for variable, template in files.items():
        path = Path(directory, variable.lower())
        path.write_text(template.format(directory=directory, ulimits=ULIMITS))
        os.environ[variable] = str(path)
    os.environ.pop("CONTAINER_HOST", None)
    os.environ.pop("DOCKER_CONTEXT", None)
    os.environ.update({ENGINE_VARIABLE: "podman", "DOCKER_HOST": f"unix://{SOCKET}"})
    os.environ["DISABLE_HC_SYSTEMD"] = "true"  # see check_health
    service = subprocess.Popen(["podman", "system", "service", "--time=0", f"unix://{SOCKET}"])
    wait_until(lambda: SOCKET.exists() or service.poll() is not None, "podman's socket")
    return service.returncode or subprocess.call(command)


if __name__ == "__main__":
    sys.exit(_serve(*sys.argv[1:]))
