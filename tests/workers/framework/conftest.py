import contextlib

import pytest

from tests.support import plugins
from tests.workers.engine.scene import Scene
from workers.config import loads
from workers.plugins import Plugin

CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles: [{plugins: {multiPoint: {enabled: [{name: Mine}]}}}]
"""


@pytest.fixture
def with_plugin(tmp_path):
    """A scene whose configuration enables an external plugin, Mine, with the given parts."""
    with contextlib.ExitStack() as stack:

        def scene(*objects, limit=None, **parts):
            stack.enter_context(plugins.installed(tmp_path, Plugin("Mine", **parts)))
            return Scene(*objects, profile=loads(CONFIG).config.profiles["berth"], limit=limit)

        yield scene
