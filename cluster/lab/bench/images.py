"""Prepared etcd data. Creating the objects takes longer than a run, so it is done once."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import msgspec

from cluster.lab.audit import Audit
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox import Sandbox, binaries, terminal
from cluster.lab.sandbox.objects import Object

# Without it, a new installation's first leader would patch every pod of the backlog.
_LEASE = {
    "apiVersion": "coordination.k8s.io/v1",
    "kind": "Lease",
    "metadata": {"name": "berth", "namespace": "kube-system"},
}


class Images:
    """A directory of etcd data, named by content, so that later invocations can use it too."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def prepare(self, workload: Workload) -> Path:
        nodes = self._layer(None, [_LEASE, *workload.nodes])
        rest = [*workload.setup, *workload.backlog]
        return self._layer(nodes, rest) if rest else nodes

    def _layer(self, base: Path | None, objects: list[Object]) -> Path:
        content = msgspec.json.encode([binaries.KUBERNETES, base and base.name, objects])
        image = self._directory / hashlib.sha256(content).hexdigest()[:16]
        if image.exists():
            return image
        terminal.say(f"Preparing {len(objects):,} objects...")
        with tempfile.TemporaryDirectory(dir=self._directory) as scratch:
            if base:
                shutil.copytree(base, Path(scratch, "etcd"))
            with Sandbox(directory=Path(scratch), redis=False) as sandbox:
                for _, of_one_kind in groupby(objects, lambda obj: obj["kind"]):
                    sandbox.api.create_many(of_one_kind)
                if not base:
                    _begin_commit_log(sandbox)
            Path(scratch, "etcd").rename(image)
        return image


@contextmanager
def fresh_sandbox(image: Path) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="berth-bench-") as scratch:
        shutil.copytree(image, Path(scratch, "etcd"))
        with Sandbox(directory=Path(scratch)) as sandbox:
            try:
                yield sandbox
            finally:
                sandbox.control_plane.etcd.kill()  # this copy needs no clean stop


@contextmanager
def audited_sandbox(image: Path) -> Iterator[tuple[Sandbox, Audit]]:
    with fresh_sandbox(image) as sandbox, Audit(sandbox.kubeconfig) as audit:
        audit.progress()  # parse the first list now, before anything is timed
        yield sandbox, audit


def _begin_commit_log(sandbox: Sandbox) -> None:
    lease = sandbox.api.get("Lease", "berth", "kube-system")
    log = {"format": 1, "epoch": 0, "intents": [], "lease": lease["metadata"]["uid"]}
    lease["metadata"]["annotations"] = {"berth/commit-log": msgspec.json.encode(log).decode()}
    sandbox.api.replace(lease)
