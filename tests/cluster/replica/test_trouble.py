"""Two replicas and a worker, while Redis and the API server misbehave.

Each reaches the API server by a path of its own, and Redis through one address.
"""

import itertools
import json
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.lab.chaos.proxy import Network, Service
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.processes import HOST
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.replica.routes import SlowApi

TTL = 1
_names = (f"p{n}" for n in itertools.count())


def install_plugin(directory):
    """Returns a configuration that enables it."""
    shutil.copy(Path(__file__).with_name("two_faced_plugin.py"), directory)
    info = directory / "two_faced_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: two-faced-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[berth.plugins]\nTwoFaced = two_faced_plugin:PLUGIN\n")
    profile = {"schedulerName": "berth", "plugins": {"filter": {"enabled": [{"name": "TwoFaced"}]}}}
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [profile],
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory / "config.json"


@pytest.fixture(scope="module")
def started(module_sandbox, tmp_path_factory):
    sandbox = module_sandbox
    site = tmp_path_factory.mktemp("site")
    env = {"PYTHONPATH": str(site), "BERTH_CONFIG": str(install_plugin(site))}
    with Network() as network:
        address = Service(network, sandbox.redis_servers.master_port())
        url = f"redis://{HOST}:{address.port}"
        routes = {}
        for name, flags in {"a": [], "b": ["--tie-break=round-robin"]}.items():
            routes[name] = SlowApi(network, sandbox)
            kubeconfig = sandbox.write_kubeconfig(name, server=routes[name].url)
            flags = [*flags, f"--lock-ttl={TTL}", "--stall-after=1", "--max-intents=4"]
            sandbox.start_replica(name, *flags, env=env, kubeconfig=kubeconfig, redis_url=url)
        env |= {"ON_WORKER": "1"}
        sandbox.start_worker("w", "--task-timeout=1", env=env, redis_url=url)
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


def total(rig, metric, **labels):
    return sum(each.metrics().value(metric, **labels) for each in rig.sandbox.replicas.values())


def wait_worker_helps(rig):
    before = total(rig, "berth_shard_evaluations_total", by="worker")

    def helped():
        name = next(_names)  # as the plugin's input, it makes a question that has no answer yet
        rig.sandbox.api.create(objects.pod(name, cpu=None, labels={"fault": f"none.{name}"}))
        rig.sandbox.wait_bound(name)
        return total(rig, "berth_shard_evaluations_total", by="worker") > before

    wait_until(helped, "a task through Celery", interval=0.3)


def provoke_worker(rig, fault, seen):
    """Again and again, since on a busy machine the leader may not be using the worker just now."""

    def provoked():
        if seen():
            return True
        name = next(_names)
        rig.sandbox.api.create(objects.pod(name, cpu=None, labels={"fault": f"{fault}.{name}"}))
        return False

    wait_until(provoked, f"the worker to {fault}", interval=0.5)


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
def test_a_leader_stays_while_the_server_is_slow_for_all_and_goes_once_a_standby_does_better(
    rig, trouble, label, words
):
    for route in rig.routes.values():
        vars(route).update(trouble)
    began = time.monotonic()
    add_pod(rig)
    wait_stall(rig, label, words)
    time.sleep(max(0, began + 4 * TTL - time.monotonic()))  # it would resign after 2.5
    assert not [why for why in resignations(rig) if re.search("API server|Lease|watch", why)]
    # Retry-After is 1 s. A standby has its probe; a leader also writes, and reads after a write.
    standby, leader = sorted(len(route.throttled) for route in rig.routes.values())
    turns = 1 + time.monotonic() - began
    assert standby <= turns and leader <= 3 * turns

    holder = rig.sandbox.wait_leader()
    (better,) = rig.routes.keys() - {holder.id}
    rig.routes[better].heal()
    rig.sandbox.wait_leader(other_than=holder)


def test_a_full_window_is_named(rig):
    for route in rig.routes.values():
        route.holds_binds = True
    for _ in range(12):
        add_pod(rig)
    wait_stall(rig, "window", "binds")


@pytest.mark.parametrize(("fault", "logged"), [("exit", "SystemExit"), ("hang", "longer than 1 s")])
def test_a_worker_outlives_a_plugin_that_exits_or_hangs(rig, fault, logged):
    worker = rig.sandbox.workers["w"]
    provoke_worker(rig, fault, lambda: logged in worker.log())
    wait_worker_helps(rig)


def test_a_plugin_that_fails_on_a_worker_alone_is_reported(rig):
    provoke_worker(rig, "exit", lambda: "failed on worker w" in " ".join(status(rig)["warnings"]))
    assert any("On worker w" in replica.log() for replica in rig.sandbox.replicas.values())
    assert total(rig, "berth_shard_fallbacks_total", cause="error") > 0


def test_a_worker_whose_winners_are_rejected_is_reported(rig):
    provoke_worker(rig, "lie", lambda: "Worker w helped" in " ".join(status(rig)["warnings"]))
    assert total(rig, "berth_rejected_winners_total") > 0


def test_queues_that_cannot_be_used_move_to_memory_and_back_within_one_term(rig):
    redis, key = rig.sandbox.redis_servers.client(), rig.sandbox.key("sequence")
    redis.set(key, "not a number")
    try:
        rig.sandbox.wait_bound(add_pod(rig))
        wait_until(lambda: "not an integer" in status(rig)["without_redis"], "the report")
    finally:
        redis.delete(key)
    wait_until(lambda: not status(rig)["without_redis"], "the return")
    assert not resignations(rig)


def test_at_maxmemory_a_leader_is_elected_through_the_lease_and_status_says_why(rig):
    redis = rig.sandbox.redis_servers.client()
    redis.config_set("maxmemory", 1)
    try:
        redis.delete(rig.sandbox.key("lock"))
        wait_until(lambda: resignations(rig), "the end of the term")
        rig.sandbox.wait_bound(add_pod(rig))
        printed = rig.sandbox.berth("status").stdout
    finally:
        redis.config_set("maxmemory", 0)
    assert re.search(r"Warning [ab] leads without Redis, which is slower: .*maxmemory", printed)
    assert "Warning Writes to Redis fail: Redis has reached its maxmemory" in printed
    assert (printed.count("standby"), printed.count(" leader ")) == (1, 1)


def test_a_replica_of_a_second_cluster_is_refused_and_running_ones_go_on_without_redis(rig):
    redis, key = rig.sandbox.redis_servers.client(), rig.sandbox.key("cluster")
    uid = rig.sandbox.api.get("Namespace", "kube-system")["metadata"]["uid"]
    assert (redis.get(key).decode(), redis.ttl(key) > 0) == (uid, True)
    newcomer = rig.sandbox.start_replica("newcomer")

    def refused():
        redis.set(key, "other", px=1500)
        return not newcomer.alive

    def alone():
        return "another cluster" in " ".join(status(rig)["warnings"])

    try:
        wait_until(refused, "the refusal")
        wait_until(lambda: refused() and not rig.sandbox.lock_holder(), "the lock to be left")
        pod = add_pod(rig)
        wait_until(lambda: refused() and rig.sandbox.api.get("Pod", pod)["spec"].get("nodeName"))
        wait_until(lambda: refused() and alone(), "the report")
    finally:
        del rig.sandbox.replicas["newcomer"]
    assert newcomer.returncode == 2
    assert "another cluster, whose kube-system has the UID other" in newcomer.log(1)
    assert all(replica.alive for replica in rig.sandbox.replicas.values())
    rig.sandbox.wait_leader()  # the claim lapses, as that of a deleted cluster does


def test_every_client_follows_a_failover_behind_one_address(rig):
    old = rig.sandbox.redis_servers.client()
    old_port = rig.address.target

    with Sandbox(kubernetes=False) as spare:
        new = spare.redis_servers.client()
        new.replicaof(HOST, old_port)
        wait_until(lambda: old.info("replication").get("slave0", {}).get("state") == "online")
        try:
            old.execute_command("FAILOVER")
            wait_until(lambda: old.info("replication")["role"] == "slave", "the demotion")
            rig.address.target = spare.redis_servers.master_port()
            wait_worker_helps(rig)
            alive = rig.sandbox.key("alive:*")
            wait_until(lambda: len(new.pubsub_channels(alive)) == 2, "both electors to move")
            wait_until(lambda: len(status(rig)["replicas"]) == 2, "the announcements")
            wait_until(lambda: not status(rig)["without_redis"], "the queues to move")
        finally:
            old.replicaof("NO", "ONE")
            rig.address.target = old_port
