"""The last release, taken from git history and run beside the working tree."""

import json
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

from cluster.lab.sandbox.processes import clean_environment

COMMIT = "4fca2be"
WORKING_TREE = Path(__file__).parents[2]
HERE = Path(__file__).parent

# The environment has the working tree on its path too, so each process says whose code it runs.
_ANNOUNCE = (
    "import cluster, workers, sys\n"
    "print('Running', *cluster.__path__, *workers.__path__, file=sys.stderr)\n"
)


@dataclass(frozen=True)
class Version:
    """One version of Berth's source, and the plugin packages installed beside it."""

    root: Path
    plugins: Path

    @property
    def env(self):
        return {"PYTHONPATH": f"{self.root}:{self.plugins}"}

    @property
    def announcement(self):
        return f"Running {self.root / 'cluster'} {self.root / 'workers'}\n"

    @property
    def berth(self):
        return self.python("from cluster.cli import main; main()")

    def python(self, code):
        return [sys.executable, "-P", "-c", _ANNOUNCE + code]

    def run(self, command, input=""):
        """Returns the standard output."""
        env = clean_environment() | self.env
        done = subprocess.run(command, env=env, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stderr.startswith(self.announcement)
        return done.stdout

    def evaluate(self, module, expression):
        """The value of an expression among a module's names."""
        code = f"import json, {module}; print(json.dumps(eval({expression!r}, vars({module}))))"
        return json.loads(self.run(self.python(code)))


def check_out(directory):
    """Berth is pure Python, so its source is all that installing it would add."""
    paths = ["cluster", "workers", "examples"]
    archive = subprocess.run(
        ["git", "-C", WORKING_TREE, "archive", COMMIT, *paths], capture_output=True
    )
    assert archive.returncode == 0, (
        f"these tests need commit {COMMIT}; in a shallow clone, run git fetch --unshallow: "
        f"{archive.stderr.decode()}"
    )
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)


def install_plugins(release, directory):
    """The released examples and the tests' own plugins, with the metadata that pip would write."""
    examples = [release / "examples" / name for name in ("new-pool", "licenses")]
    sources = [source for example in examples for source in example.glob("berth_*.py")]
    for source in (*sources, HERE / "every_name.py", HERE / "every_point.py"):
        (directory / source.name).write_text(source.read_text())
    points = {}
    for example in examples:
        project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
        points |= project["entry-points"]["berth.plugins"]
    points |= {
        "Crews": "every_point:PLUGIN",
        "Quiet": "every_name:QUIET",
        "Roomy": "every_name:ROOMY",
    }
    info = directory / "plugins-1.0.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1.0.0\n")
    lines = [f"{name} = {target}" for name, target in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[berth.plugins]", *lines]))


def profile_with(*plugins):
    enabled = [{"name": name, "weight": 5} for name in plugins]
    return {"schedulerName": "berth", "plugins": {"multiPoint": {"enabled": enabled}}}


def configuration(profile):
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [profile],
    }
