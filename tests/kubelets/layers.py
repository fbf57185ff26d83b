"""Image layers, made of files that are on this machine already.

A layer maps each path in the image to its source: a `Path` to copy, `bytes` to write, or a `str`
to link to.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement

from cluster.lab.sandbox import binaries
from tests.deploy.chart import ROOT, run

LIBRARIES = "usr/local/lib"
SITE = "opt/berth/lib"
# As in deploy/Dockerfile.
_UNUSED = re.compile(r"(^|/)tests/|^kubernetes/aio/client/(api/|models/v)|^\.\./|\.pyc$")
_LAUNCHER = b"#!/usr/local/bin/python\nfrom cluster.cli import main\nmain()\n"


def busybox():
    """The chart's Redis image is Alpine's, whose sh, awk, grep and timeout are BusyBox's."""
    program = Path(shutil.which("busybox"))
    applets = {f"bin/{name}": "busybox" for name in run(program, "--list").split()}
    return applets | {"bin/busybox": program, "tmp/.keep": b""} | _needed_by([program])


def pause():
    return {"pause": Path(shutil.which("catatonit"))}


def programs(*names):
    paths = [binaries.find(name) for name in names]
    return {f"usr/local/bin/{path.name}": path for path in paths} | _needed_by(paths)


def python():
    """The interpreter that runs these tests, and the libraries that Berth's wheel asks for."""
    stdlib, interpreter = Path(sysconfig.get_path("stdlib")), Path(sys.executable).resolve()
    unwanted = re.compile(r"^(test|idlelib|ensurepip|config-.*|site-packages)/|\.pyc$|_tkinter")
    names = [str(path.relative_to(stdlib)) for path in stdlib.rglob("*") if path.is_file()]
    home = f"usr/local/{sys.platlibdir}/{stdlib.name}"
    files = {f"{home}/{name}": stdlib / name for name in names if not unwanted.search(name)}
    for distribution in _dependencies():
        wanted = (file for file in distribution.files if not _UNUSED.search(str(file)))
        files |= {f"{SITE}/{file}": Path(file.locate()) for file in wanted}
    native = [interpreter, *(path for path in files.values() if path.suffix == ".so")]
    bundled = {path.name for path in files.values()}
    needed = {name: path for name, path in _needed_by(native).items() if path.name not in bundled}
    return _with_bytecode(files) | needed | {"usr/local/bin/python": interpreter}


def berth(checkout):
    packages = [checkout / "cluster", checkout / "workers"]
    run(sys.executable, "-m", "compileall", "-q", *packages)
    files = {
        f"{SITE}/{path.relative_to(checkout)}": path
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    return _with_bytecode(files) | {"opt/berth/bin/berth": _LAUNCHER}


def fingerprint(layer):
    """Changes when the layer would, and reads no file."""

    def identity(source):
        if isinstance(source, Path):
            status = source.stat()
            return status.st_size, status.st_mtime_ns
        return source

    entries = [(name, identity(source)) for name, source in sorted(layer.items())]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def write(layer, file):
    """As an uncompressed tar, which any user may read."""
    directories = {str(parent) for name in layer for parent in PurePosixPath(name).parents[:-1]}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name in sorted(directories | layer.keys()):
            entry, source = tarfile.TarInfo(name), layer.get(name)
            entry.mode = 0o755
            match source:
                case None:
                    entry.type = tarfile.DIRTYPE
                case str():
                    entry.type, entry.linkname = tarfile.SYMTYPE, source
                case Path():
                    # Bytecode is valid only beside a source of the same age.
                    entry.mtime, source = int(source.stat().st_mtime), source.read_bytes()
            content = source if isinstance(source, bytes) else b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def _dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found, seen = {}, set()
    waiting = [(line, "") for line in project["dependencies"] if "py-rattler" not in line]
    while waiting:
        line, extra = waiting.pop()
        needed = Requirement(line)
        if line not in seen and (not needed.marker or needed.marker.evaluate({"extra": extra})):
            seen.add(line)
            distribution = metadata.distribution(needed.name)
            found[distribution.name] = distribution
            lines = distribution.requires or ()
            waiting += [(line, wanted) for line in lines for wanted in ("", *needed.extras)]
    return found.values()


def _with_bytecode(files):
    """The root is read-only, so a module without it would be compiled at every start."""

    def cached(path):
        return path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"

    modules = [(name, path) for name, path in files.items() if path.suffix == ".py"]
    bytecode = {str(cached(PurePosixPath(name))): cached(path) for name, path in modules}
    return files | {name: path for name, path in bytecode.items() if path.exists()}


def _needed_by(paths):
    """Their shared libraries, and the loader. ldd fails for a static program, which needs none."""
    env = {"PATH": os.environ["PATH"]}
    listing = subprocess.run(["ldd", *paths], env=env, capture_output=True, text=True).stdout
    libraries = re.findall(r"^\t([^/\s]+) => (/\S+)", listing, re.MULTILINE)
    loaders = re.findall(r"^\t/(\S+)", listing, re.MULTILINE)
    files = {f"{LIBRARIES}/{name}": Path(path) for name, path in libraries}
    return files | {loader: Path("/", loader) for loader in loaders}
