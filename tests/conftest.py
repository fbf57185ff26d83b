"""Fixtures on real servers. One API server and one Redis serve the whole run."""

import logging

import pytest

from cluster.lab.sandbox import Sandbox, binaries
from tests.support.wipe import wipe
from workers.runtime import time_limit


def pytest_addoption(parser):
    parser.addoption(
        "--previous-kubernetes",
        action="store_const",
        const=binaries.PREVIOUS_KUBERNETES,
        default=binaries.KUBERNETES,
        dest="kubernetes_version",
        help=f"run the shared API server at {binaries.PREVIOUS_KUBERNETES}",
    )


@pytest.fixture(autouse=True)
def restore_logging(monkeypatch):
    """A command that runs in this process configures logging, for a stream that then closes."""
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    yield
    logging.getLogger("berth").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def stop_the_time_limits_timer():
    """The next test's timeout takes the signal over, which a running timer would not notice."""
    yield
    time_limit._timer._stop()


@pytest.fixture(scope="session")
def shared_sandbox(pytestconfig):
    """etcd, kube-apiserver and Redis, with no controllers or kubelets. Not wiped."""
    with Sandbox(kubernetes_version=pytestconfig.option.kubernetes_version) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def module_sandbox(shared_sandbox):
    """The shared sandbox, wiped after the module: for tests that share running replicas."""
    yield shared_sandbox
    wipe(shared_sandbox)


@pytest.fixture
def sandbox(shared_sandbox):
    """The shared sandbox. What the test started is killed afterwards, and its objects deleted."""
    for process in shared_sandbox.supervisor.processes:
        if not process.alive:
            process.log_path.write_text("")
    yield shared_sandbox
    wipe(shared_sandbox)


@pytest.fixture
def api(sandbox):
    return sandbox.api


@pytest.fixture(scope="session")
def shared_redis():
    with Sandbox(kubernetes=False) as sandbox:
        yield sandbox


@pytest.fixture
def redis_sandbox(shared_redis):
    """A sandbox with only an empty Redis, for tests that need no API server."""
    yield shared_redis
    shared_redis.stop_schedulers()
    shared_redis.restart_redis()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the logs of any sandbox that a failed test had as a fixture."""
    report = yield
    if report.failed:
        fixtures = getattr(item, "funcargs", {}).values()
        for sandbox in {value for value in fixtures if isinstance(value, Sandbox)}:
            if sandbox.path.exists():
                report.sections.append(("sandbox logs", sandbox.logs()))
    return report
