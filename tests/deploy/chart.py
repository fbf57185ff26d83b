"""Rendering the chart, and finding things in what comes out."""

import json
import subprocess
from pathlib import Path

import yaml

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.processes import clean_environment

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "berth"
NAMESPACE = "berth-system"
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


def run(*command, input=None, env=None, cwd=None):
    """The output of a program that must succeed."""
    done = subprocess.run(
        command,
        input=input,
        env=clean_environment() | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def helm(*args, values=None, kubeconfig="/dev/null"):
    """Runs helm with `values` on top of the one value that the chart requires."""
    flags = [f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}"]
    if values is not None:
        flags += ["--set=image.repository=registry.example.com/berth", "--values=-"]
    return run(binaries.find("helm"), *args, *flags, input=json.dumps(values))


def render(values=None, release="berth"):
    text = helm("template", release, CHART, values=values or {})
    return [obj for obj in yaml.safe_load_all(text) if obj]


def example(name):
    return yaml.safe_load((DEPLOY / "examples" / name).read_text())


def of_kind(rendered, *kinds):
    return [obj for obj in rendered if obj["kind"] in kinds]


def named(rendered, kind, name):
    (found,) = [obj for obj in of_kind(rendered, kind) if obj["metadata"]["name"] == name]
    return found


def pod_templates(rendered):
    workloads = of_kind(rendered, "Deployment", "StatefulSet")
    return {obj["metadata"]["name"]: obj["spec"]["template"] for obj in workloads}
