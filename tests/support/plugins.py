"""Makes plugins look as if another package had installed them."""

import contextlib
import sys
import types
from unittest import mock

from workers.engine import registry


def write_metadata(directory, package, entry_points, version="1.0.0"):
    """What an installer writes. `directory` must then be on the path."""
    info = directory / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[berth.plugins]", *lines]))


@contextlib.contextmanager
def installed(directory, *plugins):
    """In this process only."""
    module = types.ModuleType("plugins_under_test")
    vars(module).update({plugin.name: plugin for plugin in plugins})
    points = {plugin.name: f"{module.__name__}:{plugin.name}" for plugin in plugins}
    write_metadata(directory, "under-test", points)
    registry.cache_clear()
    sys.modules[module.__name__] = module
    try:
        with mock.patch.object(sys, "path", [str(directory), *sys.path]):
            yield
    finally:
        del sys.modules[module.__name__]
        registry.cache_clear()
