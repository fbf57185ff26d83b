"""The chart's Redis and Sentinel containers, as real servers on loopback."""

import psutil
import pytest
import redis

from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import example, render
from tests.deploy.host import UNREACHABLE, Host, RedisPod, wait_master


@pytest.fixture(scope="module")
def processes():
    with Sandbox(kubernetes=False, redis=False) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def host(processes):
    return Host(processes, render({"redis": {"downAfterMilliseconds": 1500}}))


@pytest.fixture(scope="module")
def pods(host):
    return [RedisPod(host, ordinal) for ordinal in range(3)]


@pytest.fixture
def master(pods, request):
    """The master of a settled set, all of whose members hold the test's name under "written"."""
    master = wait_master(pods)
    master.client.set("written", request.node.name)
    wait_until(lambda: holders(pods, request.node.name) == 3, "the write to be replicated")
    return master


def holders(pods, value):
    return sum(pod.client.get("written") == value.encode() for pod in pods)


def test_the_password_is_needed_and_never_shown(pods, master):
    for pod in pods:
        for port in (pod.port, pod.sentinel_port):
            with pytest.raises(redis.AuthenticationError):
                pod.connect(port, None).ping()
        for process in (pod.server, pod.sentinel):
            shown = [*process.command, *psutil.Process(process.pid).cmdline(), process.log()]
            assert pod.password not in " ".join(shown)


def test_probes_pass_until_the_servers_are_gone(pods, master):
    replica = next(pod for pod in pods if pod is not master)

    def verdicts(pod):
        return [
            container.passes(container.spec[probe])
            for container in (pod.container, pod.sentinel_container)
            for probe in ("livenessProbe", "readinessProbe")
        ]

    assert verdicts(master) == verdicts(replica) == [True] * 4
    replica.server.kill()
    replica.sentinel.kill()
    assert verdicts(replica) == [False] * 4
    replica.start()


def test_a_master_that_restarts_empty_does_not_wipe_its_replicas(pods, master, request):
    master.server.restart()
    wait_master(pods, other_than=master)
    assert holders(pods, request.node.name) == 3


def test_a_deleted_master_hands_over_and_rejoins_as_the_same_sentinel(pods, master, request):
    assert master.container.passes(master.container.spec["lifecycle"]["preStop"])
    others = [pod for pod in pods if pod is not master]
    assert {pod.sentinel_view()["port"] for pod in others} != {master.port}
    identity = master.sentinel_client.execute_command("SENTINEL", "MYID")
    master.delete()
    master.start()
    wait_master(pods, other_than=master)
    assert holders(pods, request.node.name) == 3
    assert master.sentinel_client.execute_command("SENTINEL", "MYID") == identity
    assert [pod.sentinel_view()["num-other-sentinels"] for pod in pods] == [2, 2, 2]


def test_two_members_fail_over_without_the_third(pods, master, request):
    master.delete()
    others = [pod for pod in pods if pod is not master]
    assert wait_master(others).client.set("after", "failover")
    assert holders(others, request.node.name) == 2
    master.start()


def test_a_master_without_replicas_refuses_writes_and_the_set_survives_losing_all(pods, master):
    for pod in pods:
        if pod is not master:
            pod.server.kill()
    wait_until(lambda: not master.client.info("replication")["connected_slaves"])
    with pytest.raises(redis.ResponseError, match="Not enough good replicas"):
        master.client.set("lock", "renewed")
    master.server.kill()
    for pod in pods:
        pod.server.restart()
    assert wait_master(pods).client.set("lock", "taken", nx=True)


def test_a_password_that_would_break_the_url_is_refused(host):
    container = host.container("berth-redis-0", "server")
    container.env["REDISCLI_AUTH"] = "with@sign"
    refused = container.start()
    assert refused.wait() == 2
    assert "must consist of letters" in refused.log(1)


def test_the_trials_lone_member_takes_writes_at_once_after_a_restart():
    with Sandbox(kubernetes=False, redis=False) as sandbox:
        pod = RedisPod(Host(sandbox, render(example("trial.yaml"))), 0)
        for _ in range(2):
            wait_until(lambda: pod.client.set("written", "x"), "a write", 30, 0.05, UNREACHABLE)
            assert "waiting for a failover" not in pod.server.log()
            pod.server.restart()
        view = wait_until(pod.sentinel_view, "its Sentinel", 30, 0.05, UNREACHABLE)
        assert view["port"] == pod.port
