"""`berth chaos`: faults on a sandbox or on an installation, judged by the audit."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from cluster.cli import chaos_installation, shared
from cluster.cli.audit import configured_profiles
from cluster.cli.options import ConfigFile, Kubeconfig, LeaseNamespace, SchedulerName, fail, option
from cluster.lab.chaos.failover import TARGETS, failover
from cluster.lab.chaos.faults import FAULTS
from cluster.lab.chaos.mix import mix
from cluster.lab.chaos.pressure import deny_binds, saturation
from cluster.lab.chaos.rig import Report, Settings
from cluster.lab.chaos.soak import soak
from cluster.lab.sandbox import terminal

Scenario = Callable[[Settings], Report]

SCENARIOS: dict[str, Scenario] = {
    "mix": mix,
    "failover": failover,
    "deny-binds": deny_binds,
    "saturation": saturation,
    "soak": soak,
}


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SCENARIO] [FAULT]...",
            help="A scenario (default: mix). Name faults to limit mix or failover to them.",
        ),
    ] = None,
    faults: Annotated[
        int | None,
        option("--faults", "Default: one of each kind; five in failover.", min=1, max=10_000),
    ] = None,
    seed: Annotated[int | None, option("--seed", "Orders the faults. Default: random.")] = None,
    nodes: Annotated[
        int | None, option("--nodes", "Default: 30; failover 5000; soak 100.", min=6, max=5000)
    ] = None,
    rate: Annotated[
        int, option("--rate", "Pods replaced a second, in mix and saturation.", min=5, max=500)
    ] = 40,
    backlog: Annotated[
        int, option("--backlog", "Pods queued for each fault of failover.", min=100, max=50_000)
    ] = 3000,
    pods: Annotated[
        int | None, option("--pods", "Default: soak 100000; deny-binds 1000.", min=10, max=500_000)
    ] = None,
    duration: Annotated[
        int, option("--duration", "Seconds of saturation.", min=1, max=86_400)
    ] = 600,
    ordinary_wait: Annotated[
        int,
        option("--ordinary-wait", "Seconds that a pod may wait beside odd ones.", min=1, max=600),
    ] = 5,
    report: Annotated[
        Path, option("--report", "The directory for the JSON, the HTML and the logs.")
    ] = Path("chaos-report"),
    config: ConfigFile = None,
    compose: Annotated[
        str | None, option("--compose", "Break this Compose project.", metavar="PROJECT")
    ] = None,
    engine: Annotated[str, option("--engine", "The command that runs its containers.")] = "docker",
    helm: Annotated[
        str | None, option("--helm", "Break this Helm release.", metavar="NAMESPACE/RELEASE")
    ] = None,
    kubeconfig: Kubeconfig = None,
    scheduler_name: SchedulerName = "berth",
    lease_namespace: LeaseNamespace = "kube-system",
    tolerate: Annotated[
        list[str] | None,
        option("--tolerate", "A taint of the installation's nodes.", metavar="KEY"),
    ] = None,
    yes: Annotated[bool, option("--yes", "Break the installation without asking.")] = False,
    show_list: Annotated[bool, option("--list", "List the scenarios and faults.")] = False,
) -> None:
    """Break Berth while it schedules, and check that its promises held.

    It starts a sandbox to break, unless --compose or --helm names an installation.
    """
    if show_list:
        for title, entries in (("Scenarios", SCENARIOS), ("Faults", FAULTS)):
            rows = [{title: name, "": run.__doc__} for name, run in entries.items()]
            typer.echo(terminal.table(rows) + "\n")
        return
    seed = secrets.randbelow(10_000) if seed is None else seed
    if compose or helm:
        choice = chaos_installation.Choice(
            compose=compose,
            engine=engine,
            helm=helm,
            kubeconfig=kubeconfig,
            scheduler_name=scheduler_name,
            lease_namespace=shared.namespace(lease_namespace),
            profiles=configured_profiles(config, scheduler_name) if config else None,
            tolerated=tolerate or [],
            kinds=names or [],
            faults=faults,
            seed=seed,
        )
        with terminal.command_errors():
            terminal.prepare_report(report)
            outcome = chaos_installation.run(choice, ask=not yes)
        _finish(outcome, report / "installation")
    name, scenario = _choose(names or [])
    loaded = shared.configuration(config, "berth")  # a mistake shows now, not in a replica's log
    profiles = configured_profiles(config, "berth") if config else None
    if profiles and "berth" not in profiles:
        fail(f"{config}: the sandbox's pods ask for the scheduler berth, which has no profile here")
    settings = Settings(
        seed=seed,
        nodes=nodes,
        faults=faults,
        rate=rate,
        backlog=backlog,
        pods=pods,
        duration=duration,
        ordinary_wait=ordinary_wait,
        config=config.resolve() if config else None,
        plugin_collections=shared.plugin_collections(loaded),
        profiles=profiles,
        logs=report / f"{name}-logs",
    )
    with terminal.command_errors():
        terminal.prepare_report(report)
        terminal.say(f"Starting a sandbox for {name}, with seed {seed}...")
        with terminal.progress_bar(name) as advance:
            outcome = scenario(replace(settings, on_progress=advance))
    _finish(outcome, report / name)


def _finish(outcome: Report, stem: Path) -> NoReturn:
    with terminal.command_errors():
        outcome.write(stem)
    for title, table in outcome.tables.items():
        typer.echo(f"\n{title}\n{terminal.table(table)}")
    typer.echo(f"\n{outcome.audit.summary()}")
    for failure in outcome.failures:
        typer.echo(f"Failed: {failure}")
    typer.echo(f"Report: {stem}.html and .json")
    raise typer.Exit(0 if outcome.ok else 1)


def _choose(names: list[str]) -> tuple[str, Scenario]:
    name, *kinds = names if names and names[0] in SCENARIOS else ["mix", *names]
    kinds = list(dict.fromkeys(kinds))
    for kind in kinds:
        if kind in SCENARIOS:
            fail(f"name one scenario, before any faults: {kind} is out of place")
        if kind not in FAULTS:
            fail(f"no scenario or fault is named {kind!r}: see berth chaos --list")
        if name == "failover" and kind not in TARGETS:
            fail(f"failover does not time {kind}, only {', '.join(TARGETS)}")
    if not kinds:
        return name, SCENARIOS[name]
    if name not in ("mix", "failover"):
        fail(f"{name} takes no faults")
    scenario = mix if name == "mix" else failover
    return name, partial(scenario, kinds=kinds)
