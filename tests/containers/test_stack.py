"""compose.yaml in containers, used as docs/install.md says."""

import pytest

from cluster.lab.audit import Audit
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.waiting import wait_until
from tests.containers.engine import engine


def epochs(pods):
    return {int(pod["metadata"]["annotations"]["berth/epoch"]) for pod in pods}


@pytest.fixture
def audited(stack):
    with Audit(stack.kubeconfig) as audit:
        yield
        result = audit.finish()
    assert result.binds
    assert not result.violations


def test_status_lists_every_member(stack):
    stack.leader()
    assert stack.members("replicas") == {"berth-1", "berth-2", "berth-3"}
    assert stack.members("workers") == {"worker-1", "worker-2"}


@pytest.mark.parametrize("port", [10271, 10272, 10273])
def test_status_pages_are_published(stack, port):
    page = http_get(f"http://127.0.0.1:{port}/")
    assert (page.status, page.headers["Content-Type"].partition(";")[0]) == (200, "text/html")


def test_a_bound_pod_has_a_trace_in_jaeger(stack, audited):
    pod = stack.grow_web(by=20)[0]
    url = f"http://127.0.0.1:16686/api/traces/{pod['metadata']['annotations']['berth/trace-id']}"

    def names_the_pod():
        return pod["metadata"]["name"] in http_get(url).data.decode()

    wait_until(names_the_pod, "the pod's trace", interval=0.5)


def test_a_killed_leader_is_replaced_and_can_be_started_again(stack, audited):
    before = stack.grow_web(by=5)
    killed = stack.leader()
    stack.compose("kill", killed)
    after = stack.grow_web(by=20)
    assert stack.leader() != killed
    assert min(epochs(after)) > max(epochs(before))
    stack.compose("start", killed)
    stack.wait_healthy(killed)


def test_a_paused_leader_is_replaced_and_does_no_harm_when_it_wakes(stack, audited):
    before = stack.grow_web(by=5)
    paused = stack.leader()
    stack.compose("pause", paused)
    try:
        after = stack.grow_web(by=20)
        assert stack.leader() != paused
    finally:
        # On podman 4.3, Compose's own unpause finds no container and reports success.
        engine("unpause", stack.compose("ps", "--all", "--quiet", paused).strip())
    wait_until(lambda: paused in stack.members("replicas"), f"{paused} to be back", interval=1)
    assert stack.compose("ps", "--all", "--format={{.State}}", paused).strip() == "running"
    after += stack.grow_web(by=20)
    assert min(epochs(after)) > max(epochs(before))


@pytest.mark.parametrize("service", ["berth-1", "worker-1"])
def test_members_stop_cleanly_as_process_one(stack, service):
    stack.compose("stop", "--timeout=60", service)
    assert stack.compose("ps", "--all", "--format={{.ExitCode}}", service).strip() == "0"
