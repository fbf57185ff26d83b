"""Fixtures on a container engine. `make test-containers` runs these tests, and pytest does not."""

import secrets

import pytest

from tests.containers import stand_ins
from tests.containers.engine import ENGINE, HAS_REAL_IMAGES, engine
from tests.containers.stack import SERVICES, Stack
from tests.deploy.chart import DEPLOY, ROOT

collect_ignore_glob = [] if ENGINE else ["test_*.py"]


@pytest.fixture(scope="session")
def image():
    """The name of an image built from deploy/Dockerfile."""
    assert ENGINE, "Run these tests with `make test-containers`."
    name = f"localhost/berth-test:{secrets.token_hex(4)}"
    flags = [] if HAS_REAL_IMAGES else stand_ins.import_base()
    engine("build", f"--file={DEPLOY / 'Dockerfile'}", f"--tag={name}", *flags, ROOT)
    yield name
    engine("rmi", name)


@pytest.fixture(scope="module")
def stack(image, tmp_path_factory):
    """All of compose.yaml, healthy, for one module."""
    with Stack(tmp_path_factory.mktemp("stack"), image).running() as stack:
        stack.wait_healthy(*(name for name, spec in SERVICES.items() if "healthcheck" in spec))
        yield stack


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the logs of the containers that a failed test had as fixtures."""
    report = yield
    if report.failed and call.when == "call" and "stack" in item.funcargs:
        report.sections.append(("stack logs", item.funcargs["stack"].logs()))
    return report
