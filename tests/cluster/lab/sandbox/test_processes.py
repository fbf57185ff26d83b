"""However a sandbox's owner ends, its processes and files go too."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.processes import clean_environment
from cluster.lab.sandbox.waiting import wait_until

OWNER = """
import json, sys
from cluster.lab.sandbox import Sandbox
with Sandbox(kubernetes=False) as sandbox:
    sandbox.spawn("frozen", ["sleep", "600"]).freeze()
    pids = [process.pid for process in sandbox.supervisor.processes]
    print(json.dumps([str(sandbox.path), [*pids, sandbox.supervisor.group]]), flush=True)
    sys.stdin.read()
    raise RuntimeError
"""


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_owner(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        directory, pids = json.loads(owner.stdout.readline())
        children = [psutil.Process(pid) for pid in pids]
        assert len(children) == 3
        assert all(map(running, children))
        if ending:
            owner.send_signal(ending)
    wait_until(lambda: not any(map(running, children)), "the children to end")
    wait_until(lambda: not Path(directory).exists(), "the directory to be removed")


def test_a_server_that_cannot_start_is_reported_with_its_log():
    sandbox = Sandbox(kubernetes=False, redis_args=["--no-such-option"])
    with pytest.raises(LabError, match=r"(?s)redis-\d+ exited.*no-such-option"), sandbox:
        pass
    assert not sandbox.path.exists()


def test_the_users_cluster_and_redis_stay_out_of_a_sandbox(monkeypatch):
    for name in ("KUBECONFIG", "BERTH_REDIS", "OTEL_TRACES_EXPORTER"):
        monkeypatch.setenv(name, "the user's")
    assert "the user's" not in clean_environment().values()
