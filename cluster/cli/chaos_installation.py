"""`berth chaos --compose` and `--helm`: say what will be broken, ask, and break it."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import typer
from kubernetes import client, config

from cluster.lab.audit import Audit
from cluster.lab.audit.profiles import Profiles
from cluster.lab.chaos.installation.api import api_errors, connect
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
    with connect(choice.kubeconfig) as api, api_errors():
        target = _target(choice, api)
        kinds = list(dict.fromkeys(choice.kinds or target.faults))
        if unknown := [kind for kind in kinds if kind not in target.faults]:
            known = ", ".join(target.faults)
            raise InputError(f"{target.name} has no fault {unknown[0]!r}, only {known}")
        order = fault_order(kinds, choice.faults or len(kinds), choice.seed)
        chaos = Run(api, target, name, lease_namespace, choice.tolerated)
        terminal.say(f"Context {_context(choice.kubeconfig)}, at {api.configuration.host}")
        terminal.say(chaos.plan(order))
        if ask:
            typer.confirm("Go ahead?", abort=True, err=True)
        with (
            Audit(choice.kubeconfig, name, lease_namespace, configured=choice.profiles) as audit,
            terminal.progress_bar("faults") as advance,
        ):
            return chaos.execute(order, audit, advance)


def _target(choice: Choice, api: client.ApiClient) -> Target:
    if choice.compose:
        return ComposeStack(choice.compose, choice.engine, choice.seed)
    namespace, _, release = (choice.helm or "").partition("/")
    if not (namespace and release.replace("-", "").replace(".", "").isalnum()):
        raise InputError(f"--helm takes NAMESPACE/RELEASE, not {choice.helm!r}")
    return HelmRelease(api, namespace, release, choice.seed)


def _context(kubeconfig: Path | None) -> str:
    chosen = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    if not chosen and "KUBERNETES_SERVICE_HOST" in os.environ:
        return "in-cluster"
    _, current = config.list_kube_config_contexts(chosen or None)
    return str(current["name"])
