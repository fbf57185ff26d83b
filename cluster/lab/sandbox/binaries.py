"""Pinned programs from conda-forge, installed into the user's cache on first use.

Each package has a prefix of its own, so versions coexist and only what is used is downloaded.
"""

import asyncio
import fcntl
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from cluster.lab.sandbox.errors import LabError

KUBERNETES = "1.34.3"
PREVIOUS_KUBERNETES = "1.33.4"

# program: (package, version)
PINS = {
    "kube-apiserver": ("kubernetes-server", KUBERNETES),
    "kube-controller-manager": ("kubernetes-server", KUBERNETES),
    "kube-scheduler": ("kubernetes-server", KUBERNETES),
    "kubectl": ("kubernetes-client", KUBERNETES),
    "etcd": ("etcd", "3.4.16"),
    "etcdctl": ("etcd", "3.4.16"),
    "redis-server": ("redis-server", "8.8.0"),
    "redis-sentinel": ("redis-server", "8.8.0"),
    "redis-cli": ("redis-server", "8.8.0"),
    "jaeger-all-in-one": ("jaeger-all-in-one", "1.31.0"),
    "helm": ("kubernetes-helm", "3.19.0"),
    "prometheus": ("prometheus", "2.34.0"),
    "docker-compose": ("docker-compose", "5.5.1"),
    "firefox": ("firefox", "157.0"),
    "geckodriver": ("geckodriver", "0.37.1"),
}


class NoBuildError(LabError):
    """conda-forge has no build of the pinned version for this platform."""


def cache_directory() -> Path:
    if chosen := os.environ.get("BERTH_CACHE_DIR"):
        return Path(chosen).absolute()
    if xdg := os.environ.get("XDG_CACHE_HOME"):
        return Path(xdg) / "berth"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "berth"


def find(program: str, version: str | None = None) -> Path:
    """The path of a program in `PINS`, installed first if need be."""
    package, pinned = PINS[program]
    path = install(package, version or pinned) / "bin" / program
    if not path.exists():
        raise LabError(f"the package {package} has no program {program}")
    return path


def install(package: str, version: str) -> Path:
    """The prefix that holds any conda-forge package with its dependencies."""
    prefix = cache_directory() / f"{package}-{version}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        lock = prefix.with_name(f"{prefix.name}.lock").open("w")
    except OSError as error:
        raise LabError(
            f"cannot write to {prefix.parent} ({error.strerror}): set BERTH_CACHE_DIR"
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
            # A thread of its own, because the caller's may already run an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _download(package, version, prefix)).result()
            complete.touch()
    return prefix


async def _download(package: str, version: str, prefix: Path) -> None:
    import rattler  # slow to import, and needed only once
    from rattler.exceptions import SolverError

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    downloads = prefix.parent / "downloads"
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(f"Installing {package} {version}", total=None)

        class Reporter(rattler.InstallerReporter):
            def on_transaction_operation_complete(self, operation: int) -> None:
                progress.advance(task)

        reporter = Reporter()  # type: ignore[abstract]  # its other hooks do nothing
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [f"{package} =={version}"],
                gateway=rattler.Gateway(cache_dir=downloads / "index"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            progress.update(task, total=len(records))
            await rattler.install(
                records, prefix, cache_dir=downloads, show_progress=False, reporter=reporter
            )
        except SolverError as error:
            raise NoBuildError(
                f"conda-forge has no build of {package} {version} for this platform"
            ) from error
        except Exception as error:  # rattler's errors share no base class
            raise LabError(
                f"cannot install {package} {version} from conda-forge: {error}"
            ) from error
