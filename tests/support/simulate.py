"""Runs `berth simulate` in this process."""

import json

import yaml
from typer.testing import CliRunner

from cluster.cli import app


def run(*args, input=None):
    return CliRunner().invoke(app, ["simulate", *map(str, args)], input, catch_exceptions=False)


def stream(objects):
    """Objects or pieces of YAML, as one stream."""
    return "\n---\n".join(o if isinstance(o, str) else yaml.safe_dump(o) for o in objects)


def simulate(*objects, args=()):
    result = run("-", "--json", *args, input=stream(objects))
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def placements(*objects, args=()):
    return {pod["name"]: pod["node"] for pod in simulate(*objects, args=args)["pods"]}


def refusal(*objects, args=()):
    result = run("-", *args, input=stream(objects))
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    return line
