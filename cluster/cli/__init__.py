"""The `berth` command. Each subcommand is the `command` function of the module named after it."""

from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from workers import __version__

COMMANDS = (
    "run",
    "worker",
    "status",
    "explain",
    "simulate",
    "step-down",
    "up",
    "demo",
    "replay",
    "chaos",
    "audit",
    "bench",
)


class _LazyGroup(TyperGroup):
    """Imports a subcommand on use: a replica never loads the lab, nor a worker the API client."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"{__name__}.{cmd_name.replace('-', '_')}")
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
