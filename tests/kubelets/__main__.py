"""Runs this folder's tests on a cluster of real kubelets. Other arguments go to pytest."""

import argparse
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from cluster.lab.sandbox import binaries
from tests.deploy.chart import run
from tests.kubelets import images, machine, spawner

HERE = Path(__file__).parent


def obstacle(may_install):
    if found := machine.obstacle():
        return found
    if missing := machine.missing_packages():
        if not (may_install and shutil.which("apt-get")):
            return f"it needs Debian's packages {' '.join(missing)}"
        print(f"Installing {', '.join(missing)}.", flush=True)
        run("apt-get", "update")
        install = ["apt-get", "install", "--yes", "--no-install-recommends", *missing]
        run(*install, env={"DEBIAN_FRONTEND": "noninteractive"})
        return machine.obstacle()
    return None


def download(is_short):
    """Everything beforehand, because the tests have no way out of their network."""
    for program in ("kube-apiserver", "kubectl", "etcd", "helm", "redis-server"):
        binaries.find(program)
    if not is_short:
        spawner.download()


def run_tests(arguments):
    outside = machine.own_namespaces()
    print("Making the images.", flush=True)
    fill = machine.confined([sys.executable, "-m", images.__name__, *outside])
    subprocess.run(fill, check=True)
    # Ctrl-C reaches pytest too, which ends the hub.
    signal.signal(signal.SIGINT, lambda *_: None)
    pytest = [sys.executable, "-m", "pytest", HERE, "--timeout=900", "--session-timeout=3600"]
    pytest += [f"--basetemp={images.HOME / 'run'}", *arguments]
    with machine.hub_cgroup() as cgroup:
        env = os.environ | {machine.OUTSIDE_VARIABLE: " ".join(outside)}
        with subprocess.Popen(cgroup.joining(machine.confined(pytest)), env=env) as hub:
            signal.signal(signal.SIGTERM, lambda *_: hub.kill())
        return hub.returncode


def main():
    parser = argparse.ArgumentParser("python -m tests.kubelets", description=__doc__)
    parser.add_argument("--short", action="store_true", help="only the tests marked short")
    parser.add_argument("--install", action="store_true", help="get missing packages with apt-get")
    parser.add_argument("--may-skip", action="store_true", help="succeed if no cluster can run")
    options, arguments = parser.parse_known_args()
    if found := obstacle(options.install):
        verdict = "SKIPPED the tests" if options.may_skip else "Cannot test"
        print(f"{verdict} under real kubelets, because {found}.")
        return 0 if options.may_skip else 1
    download(options.short)
    images.HOME.mkdir(parents=True, exist_ok=True)
    with (images.HOME / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another run that uses {images.HOME}.", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        before = machine.state()
        status = run_tests(["-m", "short", *arguments] if options.short else arguments)
    after = machine.state()
    for key in before:
        if before[key] != after[key]:
            print(f"The machine has changed: {key} was {before[key]!r}, and is {after[key]!r}.")
            status = status or 1
    return status


if __name__ == "__main__":
    sys.exit(main())
