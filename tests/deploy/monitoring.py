"""The queries of the alerts and the dashboard, and promtool to check them with."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import yaml

from cluster.lab.sandbox import binaries
from tests.deploy.chart import CHART, run

ALERTS = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())


def queries(alerts=ALERTS, dashboard=DASHBOARD):
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    return [entry["expr"] for entry in alerts + targets]


def selectors(query):
    """(metric, {label: value}) for each series that a query reads of Berth's own."""
    for metric, matchers in re.findall(r"(\w+)\{(.*?)\}", query):
        if not metric.startswith("kube_"):
            yield metric, dict(re.findall(r'(\w+)="(.*?)"', matchers))


def promtool():
    """From PATH, or else out of Debian's package: conda-forge's Prometheus comes without it."""
    cached = binaries.cache_directory() / "promtool"
    if found := shutil.which("promtool") or shutil.which(cached):
        return found
    assert shutil.which("apt-get"), "Install Prometheus, so that promtool is on PATH"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as name:
        scratch = Path(name)
        # Package lists of its own, so that this needs no root and changes nothing.
        (scratch / "lists" / "partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={scratch / 'lists'}", f"-oDir::Cache={scratch}"]
        run(*apt, "update")
        # Later releases of Debian have split the package.
        is_split = "Package: promtool" in run("apt-cache", *apt[1:], "dumpavail")
        run(*apt, "download", "promtool" if is_split else "prometheus", cwd=scratch)
        run("dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch)
        (scratch / "usr" / "bin" / "promtool").rename(cached)
    return cached
