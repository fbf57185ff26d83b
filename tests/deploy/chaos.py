"""Running `berth chaos` on an installation in containers. A stack has its `api` and `env`."""

import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.processes import clean_environment
from cluster.lab.sandbox.waiting import wait_until


class Chaos:
    def __init__(self, stack, report, process):
        self._api, self._report, self._process = stack.api, report, process

    def wait_for(self, condition, what):
        def is_met():
            assert self._process.poll() is None, self._process.stdout.read()
            return condition()

        return wait_until(is_met, what, timeout=120)

    def press_ctrl_c(self):
        """As a terminal does, to every process of the command."""
        os.killpg(self._process.pid, signal.SIGINT)

    def has_ended(self):
        return self._process.poll() is not None

    def finish(self, *statuses):
        """Its output, once nothing of its own is left in the cluster."""
        output = self._process.communicate()[0]
        print(output)
        assert self._process.returncode in statuses
        assert not self._leftovers("PriorityClass")
        wait_until(lambda: not self._leftovers("Namespace"), "its namespace to go", interval=0.5)
        return output

    def faults(self):
        return json.loads((self._report / "installation.json").read_text())["faults"]

    def _leftovers(self, kind):
        return [each for each in self._api.list(kind) if "chaos" in each["metadata"]["name"]]


@contextmanager
def started(stack, report, *args):
    """On a terminal, where its question is answered with yes."""
    keyboard, terminal = pty.openpty()
    with (
        os.fdopen(keyboard, "wb", buffering=0) as keys,
        os.fdopen(terminal) as stdin,
        subprocess.Popen(
            [*BERTH, "chaos", f"--report={report}", *args],
            env=clean_environment() | stack.env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        keys.write(b"y\n")
        try:
            yield Chaos(stack, report, process)
        finally:
            process.terminate()
