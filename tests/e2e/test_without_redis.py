"""Real replicas while Redis is gone: from their start, and in the middle of a term."""

import json

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.waiting import wait_until

TTL = "--lock-ttl=3"  # so that a busy machine changes no leader


@pytest.fixture
def sandbox(sandbox):
    sandbox.api.create(objects.node("n"))
    yield sandbox
    sandbox.restart_redis()


def binds(sandbox, name, cpu="1m"):
    sandbox.api.create(objects.pod(name, cpu=cpu))
    sandbox.wait_bound(name)


def holder(sandbox):
    return sandbox.replicas[sandbox.commit_log()["holder"]]


def is_alone(replica):
    return replica.metrics().value("berth_leading_without_redis")


def test_replicas_that_start_without_redis_lead_report_it_and_hand_over(sandbox):
    sandbox.redis_servers.master.kill()
    for replica in [sandbox.start_replica(id, TTL) for id in "ab"]:
        replica.wait_ready()
    binds(sandbox, "first")
    sandbox.api.create(objects.pod("too-big", cpu=1000))
    sandbox.wait_unschedulable("too-big")
    leader = holder(sandbox)
    (standby,) = set(sandbox.replicas.values()) - {leader}
    assert (is_alone(leader), is_alone(standby)) == (1, 0)

    def page():
        status = json.loads(http_get(standby.ui_url + "/api/status").data)
        return status if status["queues"]["unschedulable"] else None

    for status in wait_until(page, "the standby's page"), sandbox.status():
        assert (status["leader"], status["epoch"], status["stall"]) == (leader.id, 1, None)
        assert status["queues"] == {"active": 0, "backoff": 0, "unschedulable": 1}
        assert status["without_redis"] and status["redis_error"]
    assert f"{leader.id} leads without Redis" in sandbox.berth("status").stdout

    assert sandbox.berth("step-down").stdout == f"'{leader.id}' handed over to '{standby.id}'.\n"
    binds(sandbox, "second")
    standby.terminate()
    binds(sandbox, "third")
    wait_until(lambda: holder(sandbox) is leader, "the second handover")
    assert f"{standby.id} released the Lease" in leader.log()

    leader.kill()
    done = sandbox.berth("status", "--json")
    status = json.loads(done.stdout)
    assert (done.returncode, status["leader"], status["last_leader"]) == (1, None, leader.id)
    assert sandbox.berth("step-down").returncode == 1


def test_one_term_goes_from_redis_to_memory_and_back_and_loses_no_pod(sandbox):
    leader = sandbox.start_berth(replicas=2, workers=1, args=[TTL])
    api, redis = sandbox.api, sandbox.redis_servers
    parked = [objects.pod(name, nodeSelector={objects.HOSTNAME: "late"}) for name in ("p1", "p2")]
    api.create(parked[0])
    sandbox.wait_unschedulable("p1")

    redis.master.kill()
    api.create(parked[1])
    binds(sandbox, "alone")
    assert is_alone(leader)
    wait_until(
        lambda: (
            not leader.metrics().value("berth_workers", state="unusable")
            and not leader.metrics().value("berth_workers", state="usable")
        ),
        "the lock to lapse",
    )

    sandbox.restart_redis()
    wait_until(lambda: redis.client().zcard(sandbox.key("unschedulable")) == 2, "the queues")
    sandbox.wait_workers(1)
    helped = leader.metrics().value("berth_shard_evaluations_total", by="worker")
    binds(sandbox, "helped", cpu="7m")
    assert leader.metrics().value("berth_shard_evaluations_total", by="worker") > helped
    api.create(objects.node("late"))
    assert [sandbox.wait_bound(name) for name in ("p1", "p2")] == ["late", "late"]
    status = sandbox.status()
    assert (status["leader"], status["epoch"], status["warnings"]) == (leader.id, 1, [])
    assert (is_alone(leader), leader.metrics().value("berth_redis_up")) == (0, 1)
    assert redis.client().zscore(sandbox.key("epoch"), "latest") == 1
    # Decided while Redis was away, and kept for `berth explain`.
    uid = api.get("Pod", "alone")["metadata"]["uid"]
    assert redis.client().hexists(sandbox.key("decisions"), uid)


def test_a_standby_takes_over_when_the_leader_dies_too(sandbox):
    leader = sandbox.start_berth(replicas=2, args=[TTL])
    sandbox.redis_servers.master.kill()
    leader.kill()
    binds(sandbox, "p")
    assert f"{leader.id} stopped renewing the Lease" in holder(sandbox).log()
    sandbox.restart_redis()
    assert sandbox.wait_leader() is holder(sandbox)
    assert sandbox.commit_log()["epoch"] == 2
