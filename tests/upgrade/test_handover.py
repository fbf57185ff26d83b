"""The release and the working tree take over from each other, on one Redis and one Lease."""

import json

import pytest

from cluster.lab.audit import Audit
from cluster.lab.chaos.proxy import Network
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.follower import Follower
from cluster.lab.sandbox.waiting import wait_until
from tests.e2e.route import Route
from tests.e2e.scene import Scene, held, priority_classes
from tests.upgrade.release import configuration, profile_with

INTENTS = 8
PODS = 3 * INTENTS


class Rollout:
    """Replicas of either version, each behind a proxy that can hold its writes."""

    def __init__(self, sandbox, network, config):
        self.sandbox = sandbox
        self.api = sandbox.api
        self.network = network
        self.config = f"--config={config}"
        self.routes = {}
        self.versions = {}

    def start_replica(self, id, version):
        route = Route(self.network, self.sandbox)
        replica = self.sandbox.start_replica(
            id,
            self.config,
            f"--max-intents={INTENTS}",
            "--lock-ttl=10",  # so that a busy machine changes no leader
            kubeconfig=self.sandbox.write_kubeconfig(id, server=route.url),
            command=version.berth,
            env=version.env,
        )
        self.routes[replica], self.versions[replica] = route, version
        return replica

    def start_worker(self, id, version):
        worker = self.sandbox.start_worker(id, command=version.berth, env=version.env)
        self.versions[worker] = version

    def fill_a_pool(self, pool):
        """Pods that fill three new nodes exactly, so that a bind on a stale view overcommits."""
        labels = {"pool": pool}
        nodes = [objects.node(f"{pool}-{i}", cpu=PODS // 3, labels=labels) for i in range(3)]
        pods = [objects.pod(f"{pool}-{i}", cpu=1, nodeSelector=labels) for i in range(PODS)]
        self.api.create_many(nodes)
        self.api.create_many(pods)
        return [pod["metadata"]["name"] for pod in pods]

    def hand_over(self, stage, leader, successor, stop):
        """Stop the leader while it has a pod parked, pods queued and binds in flight."""
        sandbox, route = self.sandbox, self.routes[leader]
        successor.wait_ready()
        assert sandbox.wait_leader() is leader
        parked = f"{stage}-parked"
        self.api.create(objects.pod(parked, nodeSelector={objects.HOSTNAME: parked}))
        sandbox.wait_unschedulable(parked)
        route.binds.close()
        pods = self.fill_a_pool(stage)
        wait_until(
            lambda: route.held and leader.metrics().value("scheduler_pending_pods", queue="active"),
            "binds in flight, and a backlog",
        )
        log = sandbox.commit_log()
        assert log["intents"]

        stop()
        assert sandbox.wait_leader(other_than=leader) is successor
        assert sandbox.commit_log()["epoch"] == log["epoch"] + 1
        for name in pods:
            sandbox.wait_bound(name)
        route.bind_statuses.clear()
        route.binds.open()
        wait_until(lambda: not route.in_flight, "the late binds to be answered")
        assert set(route.bind_statuses) == {409}
        self.api.create(objects.node(parked))
        assert sandbox.wait_bound(parked) == parked

    def hand_over_evictions(self, stage, leader, successor, stop):
        """Stop the leader when two of four victims are terminating. Returns the Lease's log."""
        scene, route = Scene(self.sandbox), self.routes[leader]
        successor.wait_ready()
        assert self.sandbox.wait_leader() is leader
        victims = [f"{stage}-victim-{i}" for i in range(4)]
        scene.given(objects.node(stage, cpu=5))
        scene.submit(*(held(objects.pod(name, 1, nodeName=stage)) for name in victims))
        scene.submit(objects.pod(f"{stage}-spared", 1, nodeName=stage, priorityClassName="medium"))
        route.hold_deletes(after=2)
        here = {objects.HOSTNAME: stage}
        scene.submit(objects.pod(stage, 4, priorityClassName="high", nodeSelector=here))
        scene.until(lambda: sum(map(scene.is_terminating, victims)) == 2, "two evictions")
        log = self.sandbox.commit_log()

        stop()
        assert self.sandbox.wait_leader(other_than=leader) is successor
        for name in sorted(victims, key=scene.is_terminating, reverse=True):
            scene.wait_evicted(name)
            scene.let_go(name)
        assert scene.bound(stage) == stage
        assert not scene.is_terminating(f"{stage}-spared")
        return log

    def check_workers(self, leader, usable):
        """The workers that the leader may use answer it, and it can read their answers."""
        self.sandbox.wait_workers(usable)
        pool = f"of-{leader.id}"
        for name in self.fill_a_pool(pool):
            self.sandbox.wait_bound(name)
        metrics = leader.metrics()
        assert metrics.value("berth_shard_evaluations_total", by="worker")
        assert not metrics.value("berth_malformed_messages_total")

    def status(self, version):
        flags = [f"--redis={self.sandbox.redis_url}", f"--kubeconfig={self.sandbox.kubeconfig}"]
        return json.loads(version.run([*version.berth, "status", "--json", *flags]))


@pytest.fixture
def rollout(sandbox, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(configuration(profile_with("PreferNewPool"))))
    with Network() as network:
        yield Rollout(sandbox, network, config)


def test_an_upgrade_and_a_rollback_break_no_promise(sandbox, rollout, released, current):
    # A leader uses only the workers that have its own version number.
    numbers = {version.evaluate("workers", "__version__") for version in (released, current)}
    usable_workers = 2 if len(numbers) == 1 else 1
    old = rollout.start_replica("old", released)
    rollout.start_worker("old-worker", released)
    rollout.start_worker("new-worker", current)
    assert sandbox.wait_leader(timeout=120) is old
    new = rollout.start_replica("new", current)

    leases = []
    with (
        Audit(sandbox.kubeconfig, redis_url=sandbox.redis_url) as audit,
        Follower(sandbox.api, "Lease", leases.append, field_selector="metadata.name=berth"),
    ):
        rollout.check_workers(old, usable_workers)
        rollout.hand_over("upgrade", old, new, stop=old.terminate)
        assert old.wait() == 0
        back = rollout.start_replica("rolled-back", released)
        rollout.check_workers(new, usable_workers)
        back.wait_ready()
        for version in released, current:
            status = rollout.status(version)
            assert {replica["id"] for replica in status["replicas"]} == {"new", "rolled-back"}
            assert {worker["id"] for worker in status["workers"]} == {"old-worker", "new-worker"}
        rollout.hand_over("rollback", new, back, stop=new.kill)
        rollout.check_workers(back, usable_workers)
        result = audit.finish()

    assert result.ok, result.summary()
    assert [term.holder for term in result.leaders] == ["old", "new", "rolled-back"]
    assert len(result.binds) == result.judged["commit-log"] == 5 * PODS + 2
    # A replica that could not read the other version's log would have started a new one.
    logs = [json.loads(lease["metadata"]["annotations"]["berth/commit-log"]) for lease in leases]
    assert {(log["format"], log["recovering"]) for log in logs} == {(1, False)}
    for member, version in rollout.versions.items():
        assert member.log().startswith(version.announcement)
        assert "Traceback" not in member.log()


def test_either_version_finishes_the_others_evictions(sandbox, rollout, released, current):
    sandbox.api.create_many(priority_classes())
    old = rollout.start_replica("old", released)
    assert sandbox.wait_leader(timeout=120) is old
    new = rollout.start_replica("new", current)
    log = rollout.hand_over_evictions("upgrade", old, new, stop=old.kill)
    assert "plans" not in log

    back = rollout.start_replica("rolled-back", released)
    log = rollout.hand_over_evictions("rollback", new, back, stop=new.kill)
    assert (log["format"], len(log["plans"])) == (1, 1)
    assert "The Lease is new or was lost" not in new.log() + back.log()
    assert "Traceback" not in old.log() + new.log() + back.log()
