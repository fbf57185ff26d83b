"""`berth chaos --compose` and `--helm`: say what will be broken, ask, and break it."""

import sys
from dataclasses import dataclass
from pathlib import Path

import typer

from cluster.lab.audit import Audit
from cluster.lab.audit.profiles import Profiles
from cluster.lab.chaos.installation.api import Client, api_errors
from cluster.lab.chaos.installation.compose import ComposeStack
from cluster.lab.chaos.installation.helm import HelmRelease
from cluster.lab.chaos.installation.run import Run
from cluster.lab.chaos.installation.target import Target
from cluster.lab.chaos.mix import fault_order
from cluster.lab.chaos.rig import Report
from cluster.lab.sandbox import terminal
from cluster.lab.sandbox.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Choice:
    compose: str | None
    engine: str
    helm: str | None
    kubeconfig: Path | None
    scheduler_name: str
    lease_namespace: str
    profiles: Profiles | None
    tolerated: list[str]
    kinds: list[str]
    faults: int | None
    seed: int


def run(choice: Choice, ask: bool) -> Report:
    if choice.compose and choice.helm:
        raise InputError("give --compose or --helm, not both")
    if ask and not sys.stdin.isatty():
        raise InputError("there is no terminal to ask on: add --yes to break the installation")
    name, lease_namespace = choice.scheduler_name, choice.lease_namespace
    with Client(choice.kubeconfig) as api, api_errors():
        target = _target(choice, api)
        kinds = list(dict.fromkeys(choice.kinds or target.faults))
        if unknown := [kind for kind in kinds if kind not in target.faults]:
            known = ", ".join(target.faults)
            raise InputError(f"{target.name} has no fault {unknown[0]!r}, only {known}")
        order = fault_order(kinds, choice.faults or len(kinds), choice.seed)
        chaos = Run(api, target, name, lease_namespace, choice.tolerated)
        terminal.say(f"Context {api.session.context or 'in-cluster'}, at {api.session.server}")
        terminal.say(chaos.plan(order))
        if ask:
            typer.confirm("Go ahead?", abort=True, err=True)
        with (
            Audit(choice.kubeconfig, name, lease_namespace, configured=choice.profiles) as audit,
            terminal.progress_bar("faults") as advance,
        ):
            return chaos.execute(order, audit, advance)


def _target(choice: Choice, api: Client) -> Target:
    if choice.compose:
        return ComposeStack(choice.compose, choice.engine, choice.seed)
    namespace, _, release = (choice.helm or "").partition("/")
    if not (namespace and release.replace("-", "").replace(".", "").isalnum()):
        raise InputError(f"--helm takes NAMESPACE/RELEASE, not {choice.helm!r}")
    return HelmRelease(api, namespace, release, choice.seed)
