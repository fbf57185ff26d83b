"""`berth audit`: check a cluster against Berth's promises, read-only."""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import Kubeconfig, LeaseNamespace, SchedulerName, fail, option
from cluster.lab.audit import Audit, AuditError, Check, read_profiles
from cluster.lab.audit.profiles import Profiles
from cluster.lab.audit.report import write_html
from cluster.lab.audit.session import DEFAULT_LAG
from workers.config import documents
from workers.config.errors import InputError, printable
from workers.config.loading import MAX_BYTES

_WEEK = 7 * 24 * 3600


def command(
    kubeconfig: Kubeconfig = None,
    scheduler_name: SchedulerName = "berth",
    config: Annotated[
        Path | None, option("--config", "The scheduler's configuration, or the chart's values.")
    ] = None,
    profile: Annotated[
        list[str] | None, option("--profile", "A further schedulerName of this installation.")
    ] = None,
    lease_namespace: LeaseNamespace = "kube-system",
    redis: Annotated[
        str | None, option("--redis", "Also check the queues in this Redis.", metavar="URL")
    ] = None,
    duration: Annotated[
        float | None, option("--duration", "Record for this many seconds.", min=0, max=_WEEK)
    ] = None,
    watch: Annotated[bool, option("--watch", "Record until Ctrl-C or SIGTERM.")] = False,
    settle: Annotated[
        float, option("--settle", "Seconds for unfinished work to finish.", min=0, max=3600)
    ] = 30,
    lag: Annotated[
        float, option("--lag", "Seconds that a node's change may take to be seen.", min=0, max=3600)
    ] = DEFAULT_LAG,
    skip: Annotated[
        list[Check] | None, option("--skip", "Leave out a check.", metavar="CHECK")
    ] = None,
    json_file: Annotated[Path | None, option("--json-file", "Write the result as JSON.")] = None,
    html_file: Annotated[Path | None, option("--html-file", "Write a one-file report.")] = None,
) -> None:
    """Check a cluster against Berth's promises. It only reads, and exits 1 on a violation.

    Without --duration or --watch it checks the present state. While it records, each line typed
    becomes a fault on the report's timeline.
    """
    for path in (json_file, html_file):
        if path and (path.is_dir() or not os.access(path.parent / ".", os.W_OK)):
            fail(f"cannot write {path}")
    configured = configured_profiles(config, scheduler_name) if config else None
    try:
        with Audit(
            kubeconfig,
            scheduler_name,
            lease_namespace,
            redis,
            profiles=profile or (),
            configured=configured,
            skip=skip or (),
            lag=lag,
        ) as audit:
            if watch or duration:
                _record(audit, duration)
            result = audit.finish(settle)
            if result.ok and not audit.has_seen_a_pod():
                fail("no pod asks for this scheduler, so nothing was audited; see --scheduler-name")
    except AuditError as error:
        fail(str(error))
    typer.echo(result.summary())
    try:
        if json_file:
            result.write_json(json_file)
        if html_file:
            write_html(result, html_file)
    except OSError as error:
        fail(f"cannot write {error.filename}: {error.strerror}")
    raise typer.Exit(0 if result.ok else 1)


def configured_profiles(path: Path, scheduler_name: str) -> Profiles:
    """Only the YAML parser is the scheduler's. What the fields mean, the audit decides."""
    try:
        found = documents.parse(documents.read_file(path, MAX_BYTES), str(path))
    except InputError as error:
        fail(str(error))
    if len(found) != 1:
        fail(f"{path}: expected one KubeSchedulerConfiguration, found {len(found)} documents")
    try:
        return read_profiles(found[0].value, scheduler_name)
    except AuditError as error:
        fail(printable(f"{path}: {error}"))


def _record(audit: Audit, duration: float | None) -> None:
    stop = threading.Event()
    handlers = {
        number: signal.signal(number, lambda *_: stop.set())
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    # In the background of a shell, reading the terminal must fail, not suspend the recording.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    threading.Thread(target=_mark_typed_lines, args=(audit,), daemon=True).start()
    until = f"for {duration:g} s" if duration else "until Ctrl-C"
    typer.echo(f"Recording {until}. Type a line to mark a fault.", err=True)
    stop.wait(duration)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    typer.echo("Judging the recording.", err=True)


def _mark_typed_lines(audit: Audit) -> None:
    try:
        # Unbuffered, since a thread that holds the lock of sys.stdin breaks Python's shutdown.
        with open(0, "rb", buffering=0, closefd=False) as lines:
            while line := lines.readline(200):
                if text := line.decode(errors="replace").strip():
                    audit.mark(text)
    except OSError:
        return
