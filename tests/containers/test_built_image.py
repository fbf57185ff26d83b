"""The image alone, with as few rights as a container can have."""

import json

import yaml

from cluster.cli import COMMANDS
from cluster.lab.sandbox import objects
from tests.containers.engine import READ_ONLY, engine

CONFINED = ["--rm", "--network=none", "--cap-drop=ALL", *READ_ONLY]


def python(image, code):
    return engine("run", *CONFINED, "--entrypoint=python", image, "-c", code)


def test_it_lists_its_commands_by_default(image):
    assert set(COMMANDS) <= set(engine("run", *CONFINED, image).split())


def test_it_schedules(image, tmp_path):
    manifest = tmp_path / "cluster.yaml"
    manifest.write_text(yaml.safe_dump_all([objects.node("only"), objects.pod("web")]))
    manifest.chmod(0o644)
    mount = f"--volume={manifest}:/cluster.yaml:ro"
    result = engine("run", *CONFINED, mount, image, "simulate", "/cluster.yaml", "--json")
    assert [pod["node"] for pod in json.loads(result)["pods"]] == ["only"]


def test_every_module_finds_what_it_imports(image):
    code = """
import cluster, importlib, pkgutil, workers
for package in (cluster, workers):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            print(importlib.import_module(module.name).__name__)
"""
    assert "cluster.replica" in python(image, code).split()


def test_it_runs_as_a_user_of_its_own(image):
    assert python(image, "import os; print(os.getuid(), os.getgid())") == "65532 65532"


def test_its_size(image, capsys):
    used = engine("run", *CONFINED, "--entrypoint=du", image, "-sb", "/opt/berth")
    megabytes = int(used.split()[0]) / 1e6
    with capsys.disabled():
        print(f"\nBerth adds {megabytes:.0f} MB to its base image.")
    assert megabytes < 360
