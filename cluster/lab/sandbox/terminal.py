"""What the sandbox's commands show, and how they end."""

import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cluster.lab.audit import AuditError
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.errors import InputError, LabError


@contextmanager
def command_errors() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, and report a failure without a traceback."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A shell starts a background job with SIGINT ignored; nohup's SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (LabError, AuditError, OSError) as error:
        typer.echo(f"berth: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. Everything that was started has stopped.", err=True)
        raise typer.Exit(130) from None


def say(text: str) -> None:
    """Progress goes to standard error, which leaves standard output to results."""
    typer.echo(text, err=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the number done and the total."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        task = progress.add_task(title, total=None)
        tenths = 0

        def advance(done: int, total: int) -> None:
            nonlocal tenths
            progress.update(task, completed=done, total=total)
            # A bar is drawn only on a terminal; a log gets a line for each tenth.
            if not progress.console.is_terminal and tenths < 10 * done // total < 10:
                tenths = 10 * done // total
                say(f"{title}: {done:,} of {total:,} after {progress.tasks[0].elapsed:.0f} s")

        yield advance


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Rows with the same keys, as plain aligned text under a header."""
    if not rows:
        return ""
    lines = [list(rows[0])] + [[str(value) for value in row.values()] for row in rows]
    return "\n".join("  ".join(line).rstrip() for line in padded(lines))


def padded(lines: list[list[str]]) -> list[list[str]]:
    """Each cell as wide as its column."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [list(map(str.ljust, line, widths)) for line in lines]


def prepare_report(directory: Path | None) -> None:
    """Find out before a long run, not after it, that its report cannot be written."""
    try:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error


def describe(sandbox: Sandbox) -> str:
    """Where everything is, as lines to paste into another terminal."""
    target = ["--redis", sandbox.redis_url, "--kubeconfig", str(sandbox.kubeconfig)]
    rows = {
        "Kubeconfig": str(sandbox.kubeconfig),
        "kubectl": shlex.join([*sandbox.kubectl_command(), "get", "nodes"]),
        "Status": shlex.join([*_own_command(), "status", *target]),
        "API server": sandbox.control_plane.url,
        "Redis": sandbox.redis_url,
        "Jaeger": sandbox.jaeger_url or "not running",
        "Logs": str(sandbox.supervisor.log_directory),
    }
    for replica in sandbox.replicas.values():
        rows[replica.id] = f"pid {replica.pid}, page {replica.ui_url}, {replica.url}/metrics"
    for worker in sandbox.workers.values():
        rows[worker.id] = f"pid {worker.pid}"
    members = {member.pid for member in (*sandbox.replicas.values(), *sandbox.workers.values())}
    servers = (each for each in sandbox.supervisor.processes if each.pid not in members)
    rows["Servers"] = ", ".join(f"{each.name} pid {each.pid}" for each in servers if each.alive)
    lines = [f"  {name:<11} {value}" for name, value in rows.items()]
    return "\n".join([*lines, *sandbox.notes])


def _own_command() -> list[str]:
    return [sys.executable, "-m", "cluster"] if sys.argv[0].endswith(".py") else [sys.argv[0]]


def stay_up(sandbox: Sandbox) -> None:
    """Until Ctrl-C, restart replicas and workers that exit, as their Deployments would."""
    typer.echo("Kill a replica or a worker and it comes back in 5 s. Ctrl-C stops everything.")
    members = [*sandbox.replicas.values(), *sandbox.workers.values()]
    try:
        while True:
            time.sleep(0.5)
            if exited := [member for member in members if not member.alive]:
                time.sleep(5)
                for member in exited:
                    member.restart()
                    typer.echo(f"{member.id} exited; restarted as pid {member.pid}.")
    except KeyboardInterrupt:
        say("Stopping.")
