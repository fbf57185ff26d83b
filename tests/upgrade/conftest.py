import pytest

from tests.upgrade import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    root, plugins = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("plugins")
    release.check_out(root)
    release.install_plugins(root, plugins)
    return release.Version(root, plugins)


@pytest.fixture(scope="session")
def current(released):
    """The working tree, with the plugins that were written for the release."""
    return release.Version(release.WORKING_TREE, released.plugins)
