"""Child processes that never outlive their owner, and free loopback ports for them."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cluster.lab.sandbox import watchdog
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.waiting import wait_until

HOST = "127.0.0.1"
Command = Sequence[str | Path]

# Below the ephemeral range, so that no outgoing connection takes the port of a restarting server.
_PORTS = range(15000, 32000)
_given_ports: set[int] = set()
# The user's own cluster, Redis and collector must stay out of a sandbox.
_PRIVATE_VARIABLES = ("BERTH_", "OTEL_", "KUBE", "ETCD", "CELERY_")


def free_port() -> int:
    for _ in range(1000):
        port = secrets.choice(_PORTS)
        if port not in _given_ports:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind((HOST, port))
                _given_ports.add(port)
                return port
    raise LabError(f"found no free port on {HOST}")


def clean_environment() -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_PRIVATE_VARIABLES)}
    return kept | {"NO_PROXY": HOST, "no_proxy": HOST, "PYTHONUNBUFFERED": "1"}


class Process:
    """One program. It keeps its name, arguments and log file across restarts."""

    def __init__(
        self, owner: "Supervisor", name: str, command: Command, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.command = [str(part) for part in command]
        self.log_path = owner.log_directory / f"{name}.log"
        self._owner = owner
        self._env = clean_environment() | dict(env or {})
        self._popen = self._launch()
        owner.processes.append(self)

    def _launch(self) -> subprocess.Popen[bytes]:
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                self.command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._owner.group,
            )

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    @property
    def returncode(self) -> int | None:
        return self._popen.poll()

    def kill(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def terminate(self) -> None:
        """Send SIGTERM and return at once; `wait` gives the exit status."""
        self._popen.terminate()

    def freeze(self) -> None:
        self._popen.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._popen.send_signal(signal.SIGCONT)

    def wait(self, timeout: float = 60) -> int:
        return self._popen.wait(timeout)

    def stop(self, grace: float = 10) -> None:
        """SIGTERM, then SIGKILL after the grace period, as a kubelet does."""
        self.terminate()
        self.thaw()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(grace)
        self.kill()

    def restart(self) -> None:
        """Kill it if it still runs, and start it again."""
        self.kill()
        self._popen = self._launch()

    def log(self, lines: int | None = None) -> str:
        """Everything that it wrote, or the last lines."""
        text = self.log_path.read_text(errors="replace")
        return text if lines is None else "\n".join(text.splitlines()[-lines:])

    def wait_for(
        self,
        ready: Callable[[], object],
        timeout: float = 120,
        ignore: tuple[type[Exception], ...] = (OSError,),
    ) -> None:
        """Wait until `ready` is true, but fail at once, with the log, if the process exits."""
        wait_until(
            lambda: not self.alive or ready(),
            f"{self.name} to start",
            timeout,
            interval=0.1,
            ignore=ignore,
        )
        self.check_alive()

    def check_alive(self) -> None:
        if not self.alive:
            raise LabError(f"{self.name} exited with status {self.returncode}:\n{self.log(15)}")


class Supervisor:
    """Starts processes in one group of their own, out of reach of the terminal's Ctrl-C."""

    def __init__(self, log_directory: Path, remove_if_killed: Sequence[Path] = ()) -> None:
        log_directory.mkdir(parents=True, exist_ok=True)
        self.log_directory = log_directory
        self.processes: list[Process] = []
        self._closing = threading.Lock()
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *remove_if_killed],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self.group = self._watchdog.pid

    def spawn(self, name: str, command: Command, env: Mapping[str, str] | None = None) -> Process:
        return Process(self, name, command, env)

    def close(self) -> None:
        with self._closing:
            if self._watchdog.returncode is not None:
                return
            # The watchdog is not yet reaped, so the group's id cannot have been reused.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            self._watchdog.communicate()
            for process in self.processes:
                process.kill()
