"""One running Berth for a whole module, on a cluster that is emptied between its tests."""

import pytest

from tests.e2e.scene import Scene


@pytest.fixture(scope="module")
def installation(module_sandbox):
    """A replica and a worker with default settings. A module overrides this to change them."""
    module_sandbox.start_berth(replicas=1, workers=1)
    return module_sandbox


@pytest.fixture
def scene(installation):
    scene = Scene(installation)
    yield scene
    scene.clear()
