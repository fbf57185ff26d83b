"""The engine under test, through the commands that Docker and podman share."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.deploy.chart import DEPLOY, run

# Set by `python -m tests.containers`. Without it, pytest leaves this folder out.
ENGINE_VARIABLE = "CONTAINER_TESTS_ENGINE"
ENGINE = os.environ.get(ENGINE_VARIABLE)
HAS_REAL_IMAGES = ENGINE == "docker"
# Unlike Docker and the kubelet, podman would add a writable /tmp and /run.
READ_ONLY = ["--read-only", "--read-only-tmpfs=false"] if ENGINE == "podman" else ["--read-only"]
BASE = re.search(r"ARG BASE=(\S+)", (DEPLOY / "Dockerfile").read_text())[1]
PYTEST = [sys.executable, "-m", "pytest", Path(__file__).parent]
PYTEST += ["--timeout=900", "--session-timeout=1800"]


def engine(*args):
    """The output of a `docker` or `podman` command that must succeed."""
    return run(ENGINE, *args).strip()


def inspect(name):
    return json.loads(engine("inspect", name))[0]


def logs(container):
    command = [ENGINE, "logs", "--tail=30", container]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def failure(*command, timeout=60):
    """Why a command failed, or None if it succeeded."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout} s"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
