"""The cluster's images, in one containerd store that is kept between runs.

Unpacking is the slow step, so it happens once for a layer. Each node gets hard links to the result.
"""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import CHART, DEPLOY, ROOT, run
from tests.kubelets import layers, machine
from tests.upgrade.release import COMMIT

HOME = binaries.cache_directory() / "kubelets"
STORE = HOME / "store"
RELEASE = HOME / f"release-{COMMIT}"  # a checkout of the last release

PAUSE = "localhost/pause:stand-in"
BUSYBOX = "localhost/busybox:stand-in"
KUBE_SCHEDULER = "localhost/kube-scheduler:stand-in"
REDIS = "docker.io/library/" + yaml.safe_load((CHART / "values.yaml").read_text())["redis"]["image"]
# Under the name that docs/install.md uses. No node can reach a registry.
BERTH = "registry.example.com/berth"
TAG = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
RELEASE_TAG = "released"

CONTAINERD_CONFIG = """
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs", {more}
]
"""
_OCI = "application/vnd.oci.image"
_ENV = ["PATH=/opt/berth/bin:/usr/local/bin:/bin", f"LD_LIBRARY_PATH=/{layers.LIBRARIES}"]


def copy_store(target):
    """Only the databases are ever written in place, so only they are copied."""
    run("cp", "--archive", "--link", STORE / "root", target)
    for database in target.glob("*/*.db"):
        database.unlink()
        shutil.copy(STORE / "root" / database.relative_to(target), database)


def _wanted():
    """Each image's layers, and its settings."""
    base, python = layers.busybox(), layers.python()
    dockerfile = dict(re.findall(r"^(\w+) (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE))
    variables = [each for each in dockerfile["ENV"].split() if not each.startswith("PATH=")]
    berth = {
        "Env": [*_ENV, *variables, f"PYTHONPATH=/{layers.SITE}"],
        "User": dockerfile["USER"],
        "Entrypoint": json.loads(dockerfile["ENTRYPOINT"]),
    }
    return {
        PAUSE: ([layers.pause()], {"Entrypoint": ["/pause", "-P"], "User": "65535"}),
        BUSYBOX: ([base], {"Env": _ENV}),
        REDIS: ([base, layers.programs("redis-server", "redis-cli")], {"Env": _ENV}),
        KUBE_SCHEDULER: ([base, layers.programs("kube-scheduler")], {"Env": _ENV}),
        f"{BERTH}:{TAG}": ([base, python, layers.berth(ROOT)], berth),
        f"{BERTH}:{RELEASE_TAG}": ([base, python, layers.berth(_release())], berth),
    }


def _release():
    if not RELEASE.exists():
        partial = Path(tempfile.mkdtemp(dir=HOME))
        archive = f"git archive {COMMIT} cluster workers deploy/helm"
        run("bash", "-o", "pipefail", "-c", f'{archive} | tar -x -C "$0"', partial, cwd=ROOT)
        partial.rename(RELEASE)
    return RELEASE


class _Archive:
    """An OCI layout on its way to `ctr`. It leaves out the layers that the store has."""

    def __init__(self, pipe, known):
        self._tar = tarfile.TarFile.open(fileobj=pipe, mode="w|", bufsize=2**20)
        self._known = known
        self._manifests = []
        self.layers = {}  # by fingerprint: the descriptor

    def add(self, name, parts, settings):
        descriptors = [self._layer(layer) for layer in parts]
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
        rootfs = {"type": "layers", "diff_ids": [each["digest"] for each in descriptors]}
        config = {"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs}
        config = self._blob("config.v1+json", _json(config))
        manifest = {"schemaVersion": 2, "config": config, "layers": descriptors}
        named = {"annotations": {"io.containerd.image.name": name}}
        self._manifests.append(self._blob("manifest.v1+json", _json(manifest)) | named)

    def close(self):
        self._file("oci-layout", _json({"imageLayoutVersion": "1.0.0"}))
        self._file("index.json", _json({"schemaVersion": 2, "manifests": self._manifests}))
        self._tar.close()

    def _layer(self, layer):
        key = layers.fingerprint(layer)
        if key in self._known:
            self.layers[key] = self._known[key]
        elif key not in self.layers:
            layers.write(layer, content := io.BytesIO())
            self.layers[key] = self._blob("layer.v1.tar", content)
        return self.layers[key]

    def _blob(self, kind, content):
        digest = hashlib.sha256(content.getbuffer()).hexdigest()
        size = self._file(f"blobs/sha256/{digest}", content)
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": size}

    def _file(self, name, content):
        entry = tarfile.TarInfo(name)
        entry.size = len(content.getbuffer())
        content.seek(0)
        self._tar.addfile(entry, content)
        return entry.size


def _json(value):
    return io.BytesIO(json.dumps(value).encode())


def _fill_store():
    """The list of layers is written last, so a store without it is from an interrupted run."""
    listing = STORE / "layers.json"
    known = json.loads(listing.read_text()) if listing.exists() else {}
    if not known:
        shutil.rmtree(STORE, ignore_errors=True)
    STORE.mkdir(exist_ok=True)
    listing.unlink(missing_ok=True)
    run("mount", "--types=tmpfs", "tmpfs", "/run")
    config = Path("/run/containerd.toml")
    config.write_text(CONTAINERD_CONFIG.format(more='"io.containerd.grpc.v1.cri"'))
    command = ["containerd", f"--config={config}", f"--root={STORE / 'root'}", "--log-level=error"]
    containerd = subprocess.Popen(command)
    wait_until(Path("/run/containerd/containerd.sock").exists, "containerd", 120)
    command = ["ctr", "--namespace=k8s.io", "--connect-timeout=2m", "images", "import", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as ctr:
        archive = _Archive(ctr.stdin, known)
        for name, (parts, settings) in _wanted().items():
            archive.add(name, parts, settings)
        archive.close()
    assert ctr.returncode == 0, "containerd refused the images"
    containerd.terminate()
    containerd.wait()
    listing.write_text(json.dumps(archive.layers))


if __name__ == "__main__":
    machine.insist_on_namespaces(sys.argv[1:])
    _fill_store()
