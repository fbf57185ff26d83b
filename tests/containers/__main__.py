"""Finds a container engine and runs this folder's tests on it. Other arguments go to pytest."""

import argparse
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.containers import podman, stand_ins
from tests.containers.engine import BASE, ENGINE_VARIABLE, PYTEST, failure
from tests.deploy.chart import run


def docker_obstacle():
    if not shutil.which("docker"):
        return "it is not installed"
    if failure("docker", "info"):
        return "no engine answers"
    if not docker_is_local():
        return "its containers' addresses cannot be reached from here"
    if failure("docker", "pull", BASE, timeout=300):
        return f"it cannot pull {BASE}"
    return None


def docker_is_local():
    """Not so for a remote or a rootless engine, or for one in a virtual machine."""
    if failure("docker", "network", "inspect", "bridge"):
        return False
    (bridge,) = json.loads(run("docker", "network", "inspect", "bridge"))
    config = bridge["IPAM"]["Config"][0]
    gateway = config.get("Gateway") or str(ipaddress.ip_network(config["Subnet"])[1])
    try:
        socket.create_server((gateway, 0)).close()
    except OSError:
        return False
    return True


def run_on_docker(arguments):
    print("Testing on Docker, with the real images.", flush=True)
    return wait_for([*PYTEST, *arguments], os.environ | {ENGINE_VARIABLE: "docker"})


def run_on_podman(arguments):
    print("Testing on a private podman, with stand-ins for the images of others.", flush=True)
    stand_ins.download()
    with tempfile.TemporaryDirectory(prefix="berth-podman-") as directory:
        return wait_for(podman.isolated(Path(directory), [*PYTEST, *arguments]), os.environ)


def wait_for(command, env):
    # Ctrl-C reaches pytest too, which needs time to take its containers down.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=env)


ENGINES = {"docker": (docker_obstacle, run_on_docker), "podman": (podman.obstacle, run_on_podman)}


def main():
    parser = argparse.ArgumentParser("python -m tests.containers", description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, help="by default, the first that works")
    parser.add_argument("--may-skip", action="store_true", help="succeed if no engine works")
    options, arguments = parser.parse_known_args()
    obstacles = []
    for name in [options.engine] if options.engine else ENGINES:
        find_obstacle, run_tests = ENGINES[name]
        if not (obstacle := find_obstacle()):
            return run_tests(arguments)
        obstacles.append(f"{name}: {obstacle}")
    verdict = "SKIPPED the container tests" if options.may_skip else "Cannot test in containers"
    print(f"{verdict}, because no engine works here ({'; '.join(obstacles)}).")
    return 0 if options.may_skip else 1


if __name__ == "__main__":
    sys.exit(main())
