"""Two replicas and a worker, while Redis and the API server misbehave.

Each reaches the API server by a path of its own, and Redis through one address.
"""

import itertools
import json
import re
import time
from types import SimpleNamespace

import pytest

from cluster.lab.chaos.proxy import Network
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.processes import HOST
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.replica.routes import OneAddress, SlowApi

TTL = 1
_names = (f"p{n}" for n in itertools.count())


@pytest.fixture(scope="module")
def started(module_sandbox):
    sandbox = module_sandbox
    with Network() as network:
        address = OneAddress(network, sandbox.redis_servers.master_port())
        routes = {}
        for name, flags in {"a": [], "b": ["--tie-break=round-robin"]}.items():
            routes[name] = SlowApi(network, sandbox)
            kubeconfig = sandbox.write_kubeconfig(name, server=routes[name].url)
            flags = [*flags, f"--lock-ttl={TTL}", "--stall-after=1", "--max-intents=2"]
            sandbox.start_replica(name, *flags, kubeconfig=kubeconfig, redis_url=address.url)
        sandbox.start_worker("w", redis_url=address.url)
        sandbox.api.create_many([objects.node("n"), objects.pod("too-big", cpu=1000)])
        sandbox.wait_unschedulable("too-big")
        yield SimpleNamespace(sandbox=sandbox, address=address, routes=routes)


@pytest.fixture
def rig(started):
    """It starts healthy, and must bind every pod once the trouble is over."""
    sandbox = started.sandbox

    def healthy():
        now = status(started)
        fit = [replica for replica in now["replicas"] if not replica["reason"]]
        return now["leader"] and len(fit) == 2 and not now["stall"]

    wait_until(healthy, "two fit replicas", ignore=(ConnectionError,))
    started.logged = {name: len(replica.log()) for name, replica in sandbox.replicas.items()}
    started.pods = []
    yield started
    for route in started.routes.values():
        route.heal()
    for name in started.pods:
        sandbox.wait_bound(name)


def status(rig):
    return json.loads(http_get(rig.sandbox.replicas["a"].ui_url + "/api/status").data)


def add_pod(rig):
    rig.pods.append(name := next(_names))
    rig.sandbox.api.create(objects.pod(name, cpu=None))
    return name


def resignations(rig):
    replicas = rig.sandbox.replicas
    logs = "".join(replicas[name].log()[start:] for name, start in rig.logged.items())
    return re.findall(r"No longer leading: (.*)\.", logs)


def wait_stall(rig, label, words):
    def reported():
        stall = status(rig)["stall"]
        scrapes = (replica.metrics() for replica in rig.sandbox.replicas.values())
        seconds = max(scrape.value("berth_stall_seconds", cause=label) for scrape in scrapes)
        return stall and words in stall["cause"] and min(stall["seconds"], seconds) >= 1

    wait_until(reported, f"a stall caused by {label}", interval=0.2)


def test_replicas_that_differ_are_reported_and_a_parked_pod_is_no_stall(rig):
    now = rig.sandbox.status()
    (warning,) = now["warnings"]
    assert warning.endswith("differ in --tie-break")
    assert (now["stall"], now["queues"]["unschedulable"]) == (None, 1)
    assert all("differ in --tie-break" in each.log() for each in rig.sandbox.replicas.values())


@pytest.mark.parametrize(
    ("trouble", "label", "words"),
    [
        ({"writes": 60}, "lease", "a write of the Lease"),
        ({"throttles_leases": True}, "lease", "429"),
        ({"binds_unseen": True}, "watch", "watch of Pod objects"),
    ],
    ids=["writes", "throttled", "watch"],
)
def test_a_leader_stays_and_reports_the_stall_when_the_server_is_slow_for_all(
    rig, trouble, label, words
):
    for route in rig.routes.values():
        vars(route).update(trouble)
    began = time.monotonic()
    add_pod(rig)
    wait_stall(rig, label, words)
    time.sleep(max(0, began + 4 * TTL - time.monotonic()))  # it would resign after 2.5
    assert not [why for why in resignations(rig) if re.search("API server|Lease|watch", why)]
    # Retry-After is 1 s. Unheeded, the standby's probe would ask six times as often.
    probes = min(len(route.throttled) for route in rig.routes.values())
    assert probes <= 1 + time.monotonic() - began


def test_a_leader_that_alone_cannot_write_hands_over(rig):
    leader = rig.sandbox.wait_leader()
    rig.routes[leader.id].writes = 60
    rig.sandbox.wait_bound(add_pod(rig))
    assert resignations(rig)


def test_queues_that_cannot_be_used_cost_the_lock_and_are_reported(rig):
    redis, key = rig.sandbox.redis_servers.client(), rig.sandbox.key("sequence")
    redis.set(key, "not a number")
    try:
        add_pod(rig)
        wait_stall(rig, "redis", "not an integer")
        wait_until(lambda: "it cannot use the queues in Redis" in resignations(rig), "a handover")
    finally:
        redis.delete(key)


def test_at_maxmemory_status_lists_the_replicas_and_says_why_none_leads(rig):
    redis = rig.sandbox.redis_servers.client()
    redis.config_set("maxmemory", 1)
    try:
        redis.delete(rig.sandbox.key("lock"))
        add_pod(rig)
        wait_stall(rig, "redis", "maxmemory")
        printed = rig.sandbox.berth("status").stdout
    finally:
        redis.config_set("maxmemory", 0)
    assert re.search(r"Stalled for \d+ s: no leader can be elected: .*maxmemory", printed)
    assert "Warning Writes to Redis fail: Redis has reached its maxmemory" in printed
    assert printed.count("standby") == 2


def test_a_replica_of_a_second_cluster_is_refused_and_running_ones_wait_for_the_claim(rig):
    redis, key = rig.sandbox.redis_servers.client(), rig.sandbox.key("cluster")
    uid = rig.sandbox.api.get("Namespace", "kube-system")["metadata"]["uid"]
    assert (redis.get(key).decode(), redis.ttl(key) > 0) == (uid, True)
    newcomer = rig.sandbox.start_replica("newcomer")

    def refused():
        redis.set(key, "other", px=1500)
        return not newcomer.alive

    try:
        redis.set(key, "other", px=1500)
        add_pod(rig)
        wait_until(refused, "the refusal")
    finally:
        del rig.sandbox.replicas["newcomer"]
    assert newcomer.returncode == 2
    assert "another cluster, whose kube-system has the UID other" in newcomer.log(1)
    assert all(replica.alive for replica in rig.sandbox.replicas.values())
    rig.sandbox.wait_bound(add_pod(rig))  # the claim lapses, as that of a deleted cluster does


def test_every_client_follows_a_failover_behind_one_address(rig):
    old = rig.sandbox.redis_servers.client()
    old_port = rig.address.port

    def helped():
        scrapes = (replica.metrics() for replica in rig.sandbox.replicas.values())
        return sum(each.value("berth_shard_evaluations_total", by="worker") for each in scrapes)

    with Sandbox(kubernetes=False) as spare:
        new = spare.redis_servers.client()
        new.replicaof(HOST, old_port)
        wait_until(lambda: old.info("replication").get("slave0", {}).get("state") == "online")
        try:
            old.execute_command("FAILOVER")
            wait_until(lambda: old.info("replication")["role"] == "slave", "the demotion")
            rig.address.port = spare.redis_servers.master_port()
            before = helped()

            def worker_helps():
                rig.sandbox.wait_bound(add_pod(rig))
                return helped() > before

            wait_until(worker_helps, "a task through Celery", interval=0.3)
            alive = rig.sandbox.key("alive:*")
            wait_until(lambda: len(new.pubsub_channels(alive)) == 2, "both electors to move")
            wait_until(lambda: len(status(rig)["replicas"]) == 2, "the announcements")
            assert "it cannot use the queues in Redis" not in resignations(rig)
        finally:
            old.replicaof("NO", "ONE")
            rig.address.port = old_port
