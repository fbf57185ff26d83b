"""The Dockerfile's own COPY and RUN steps, carried out in an empty directory.

Installing the dependencies takes a minute, so they are borrowed from the tests' environment unless
FULL_INSTALL=1 is set.
"""

import json
import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cluster.cli import COMMANDS
from cluster.lab.sandbox import objects
from tests.deploy.chart import DEPLOY, ROOT, run

IS_FULL = os.environ.get("FULL_INSTALL") == "1"
LINES = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
STEPS = [line.split(None, 1) for line in LINES if line and not line.startswith("#")]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """What the image has as /opt/berth. The sources are gone again."""
    sources, prefix = tmp_path_factory.mktemp("src"), tmp_path_factory.mktemp("berth")
    allowed = (ROOT / ".dockerignore").read_text().split()
    for instruction, rest in STEPS:
        if instruction == "COPY" and not rest.startswith("--from"):
            *names, target = rest.split()
            for name in names:
                assert f"!{name}" in allowed
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, sources / target)
        elif instruction == "RUN":
            script = rest if IS_FULL else rest.replace(" install ", " install --no-deps ")
            env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            run("sh", "-c", script.replace("/opt/berth", str(prefix)), cwd=sources, env=env)
    shutil.rmtree(sources)
    if not IS_FULL:
        (packages,) = prefix.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return prefix


def test_every_dependency_of_the_wheel_is_pinned(prefix):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(name): pin for name, _, pin in (x.partition("==") for x in lines)}
    (wheel,) = prefix.glob("lib/*/site-packages/berth_scheduler-*.dist-info")
    seen = set()

    def check(distribution, extra):
        for needed in map(Requirement, distribution.requires or ()):
            if needed not in seen and (
                not needed.marker or needed.marker.evaluate({"extra": extra})
            ):
                seen.add(needed)
                assert needed.specifier.contains(pins[canonicalize_name(needed.name)])
                for wanted in ("", *needed.extras):
                    check(metadata.distribution(needed.name), wanted)

    check(metadata.Distribution.at(wheel), "")
    assert "hiredis" in {needed.name for needed in seen}


def test_every_command_loads_and_completes_outside_the_checkout(prefix, tmp_path):
    words = {"_BERTH_COMPLETE": "complete_bash", "COMP_WORDS": "berth ", "COMP_CWORD": "1"}
    assert run(prefix / "bin" / "berth", env=words, cwd=tmp_path).split() == list(COMMANDS)


def test_the_installed_wheel_schedules_and_has_all_its_files(prefix, tmp_path):
    (packages,) = prefix.glob("lib/*/site-packages")
    for package in ("cluster", "workers"):
        files = [p for p in (ROOT / package).rglob("*") if p.is_file() and p.suffix != ".pyc"]
        assert [p for p in files if not (packages / p.relative_to(ROOT)).exists()] == []

    manifest = tmp_path / "cluster.yaml"
    manifest.write_text(yaml.safe_dump_all([objects.node("only"), objects.pod("web")]))
    result = run(prefix / "bin" / "berth", "simulate", manifest, "--json", cwd=tmp_path)
    assert [pod["node"] for pod in json.loads(result)["pods"]] == ["only"]
