"""The `berth` command. Each subcommand is the `command` function of the module named after it."""

import gc
import os
from importlib import import_module
from types import ModuleType
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from workers import __version__

COMMANDS = (
    "run",
    "worker",
    "status",
    "explain",
    "queues",
    "traces",
    "simulate",
    "shadow",
    "step-down",
    "up",
    "demo",
    "replay",
    "chaos",
    "audit",
    "bench",
)
# OpenTelemetry reads these while it is being imported, and raises if it cannot use them.
_READ_ON_IMPORT = ("OTEL_PYTHON_TRACER_PROVIDER", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT")


def _import_command(name: str) -> ModuleType:
    """Tracing is set up later, where a bad variable is logged and stops nothing."""
    hidden = {key: os.environ.pop(key) for key in _READ_ON_IMPORT if key in os.environ}
    # Berth does no linear algebra, and OpenBLAS would start a thread for each core of the host.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # modules never become garbage, and looking through them slows every start
    try:
        return import_module(f"{__name__}.{name.replace('-', '_')}")
    finally:
        gc.freeze()
        gc.enable()
        os.environ.update(hidden)


class _LazyGroup(TyperGroup):
    """Imports a subcommand on use: a replica never loads the lab, nor a worker the API client."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module = _import_command(cmd_name)
        single = typer.Typer(add_completion=False)
        single.command(cmd_name)(module.command)
        return typer.main.get_command(single)


# Typer's own tracebacks print local variables, and those include the Redis URL.
app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"berth {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Berth, a highly available Kubernetes scheduler."""


def main() -> None:
    app(prog_name="berth")
