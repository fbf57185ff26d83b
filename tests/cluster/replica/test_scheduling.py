"""Replicas, workers, Redis and the API server together."""

import json

import pytest

from cluster.lab.audit import Audit
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.reference.objects import condition
from tests.support import devices


def events(api, name, reason):
    found = api.list("Event", "default")
    about = lambda event: (event.get("regarding") or event["involvedObject"])["name"]  # noqa: E731
    return [event for event in found if (about(event), event["reason"]) == (name, reason)]


def test_a_pod_is_refused_in_kube_schedulers_words_and_bound_when_room_comes(sandbox, api):
    sandbox.start_berth(replicas=1, workers=1)
    api.create_many([objects.node(f"small-{n}", cpu=1) for n in range(3)])
    api.create(objects.pod("other", scheduler="someone-else"))
    api.create(objects.pod("huge", memory="50E"))
    api.create(objects.pod("big", cpu=2))
    words = "0/3 nodes are available: 3 Insufficient cpu."
    wait_until(lambda: sandbox.wait_unschedulable("big")["message"].startswith(words), words)
    assert sandbox.wait_unschedulable("big")["reason"] == "Unschedulable"
    assert "Insufficient memory" in sandbox.wait_unschedulable("huge")["message"]

    api.create(objects.node("large"))
    assert sandbox.wait_bound("big") == "large"
    wait_until(lambda: events(api, "big", "Scheduled"), "the event")
    described = sandbox.kubectl("describe", "pod", "big")
    assert "Successfully assigned default/big to large" in described
    assert "FailedScheduling" in described and words in described
    annotations = api.get("Pod", "big")["metadata"]["annotations"]
    assert annotations["berth/epoch"] == str(sandbox.commit_log()["epoch"])
    assert len(annotations["berth/trace-id"]) == 32
    assert "conditions" not in api.get("Pod", "other")["status"]


def test_workers_evaluate_the_shards_and_the_leader_steps_in_for_a_frozen_one(sandbox, api):
    api.create_many(objects.fleet(200))
    leader = sandbox.start_berth(replicas=1, workers=2, args=["--worker-timeout=3"])
    with Audit(sandbox.kubeconfig, redis_url=sandbox.redis_url) as audit:
        api.create_many(objects.pod(f"p{n}", cpu=f"{100 + n}m") for n in range(200))
        wait_until(lambda: audit.progress().bound == 200, "the pods")
        metrics = leader.metrics()
        assert metrics.value("berth_shard_evaluations_total", by="worker") > 0
        assert metrics.value("berth_shard_fallbacks_total") == 0

        sandbox.workers["worker-0"].freeze()
        api.create(objects.pod("meanwhile", cpu="7m"))
        sandbox.wait_bound("meanwhile")
        assert leader.metrics().value("berth_shard_fallbacks_total", cause="late") > 0
        sandbox.workers["worker-0"].thaw()
        sandbox.wait_workers(2)
        result = audit.finish()
    assert result.ok, result.summary()


def test_other_pods_go_first_while_a_slow_selector_is_matched(sandbox, api):
    for n in range(10):
        cards = [devices.device(f"d{i}", id=100 * n + i) for i in range(100)]
        api.create_many([objects.node(f"n{n}"), devices.offer(f"n{n}", *cards)])
    nested = "cel.bind(a, [$.id], " + "cel.bind(a, [a, a, a, a], " * 8 + "a == a" + ")" * 9
    api.create_many([devices.device_class(), devices.claim("slow", devices.wanting(nested))])
    sandbox.start_berth(replicas=1, workers=0, args=["--pod-timeout=0.2"])
    api.create(devices.user("slow"))
    api.create(objects.pod("plain"))
    sandbox.wait_bound("plain")
    assert sandbox.wait_unschedulable("slow")["reason"] == "SchedulerError"
    assert "took longer" in sandbox.wait_unschedulable("slow")["message"]


def test_status_names_everyone_and_says_why_a_worker_is_unused(sandbox, api, tmp_path):
    config = tmp_path / "other.yaml"
    config.write_text(
        "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"
        "profiles: [{plugins: {score: {disabled: [{name: ImageLocality}]}}}]\n"
    )
    sandbox.start_worker("odd [bold]one", f"--config={config}")
    leader = sandbox.start_berth(replicas=2, workers=1)
    api.create(objects.node("n"))
    api.create(objects.pod("big", cpu=99))

    def settled():
        status = sandbox.status()
        explained = any("differs" in worker["reason"] for worker in status["workers"])
        return explained and status["queues"]["unschedulable"] and status

    status = wait_until(settled, "the status")
    assert (status["leader"], status["epoch"]) == (leader.id, sandbox.commit_log()["epoch"])
    assert sorted(replica["role"] for replica in status["replicas"]) == ["leader", "standby"]
    assert status["queues"] == {"active": 0, "backoff": 0, "unschedulable": 1}
    assert [worker["usable"] for worker in status["workers"]] == [False, True]
    assert "odd [bold]one" in sandbox.berth("status").stdout


def test_leadership_passes_on_request_on_sigterm_and_on_sigkill(sandbox, api):
    # No takeover here can come from the lock's expiry.
    leader = sandbox.start_berth(replicas=3, args=["--lock-ttl=300", "--log-format=json"])
    api.create(objects.node("n"))

    def step_down(old):
        wait_until(lambda: sandbox.berth("step-down").returncode == 0, "a handover")
        assert "asked to step down" in old.log()
        old.restart()  # or it would abstain for the whole TTL
        old.wait_ready()

    epochs = []
    for n, depose in enumerate((step_down, lambda old: old.terminate(), lambda old: old.kill())):
        depose(leader)
        old, leader = leader, sandbox.wait_leader(other_than=leader)
        api.create(objects.pod(f"p{n}"))
        sandbox.wait_bound(f"p{n}")
        epochs.append(int(api.get("Pod", f"p{n}")["metadata"]["annotations"]["berth/epoch"]))
        if n == 1:
            assert old.wait() == 0
    assert epochs == [epochs[0], epochs[0] + 1, epochs[0] + 2]
    lines = [json.loads(line) for line in leader.log().splitlines() if line.startswith("{")]
    assert any(line["message"].startswith("Won the election") for line in lines)


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({}, "belongs to another program"),
        ({"annotations": {"berth/commit-log": '{"format":99}'}}, "from a newer Berth"),
    ],
)
def test_a_lease_that_is_not_ours_to_read_is_left_alone(sandbox, api, metadata, reason):
    metadata = metadata | {"name": "berth", "namespace": "kube-system"}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    created = api.create(lease | {"spec": {"holderIdentity": "someone"}})
    replica = sandbox.start_replica("r").wait_ready()
    wait_until(lambda: reason in replica.log(), "the refusal")
    assert api.get("Lease", "berth", "kube-system") == created


def test_the_epoch_rises_though_the_lease_and_every_replica_are_lost(sandbox, api):
    api.create_many([objects.node("n"), objects.pod("before")])
    first = sandbox.start_replica("first")
    sandbox.wait_bound("before")
    first.kill()
    api.delete("Lease", "berth", "kube-system")
    api.create(objects.pod("after"))
    sandbox.start_replica("second")
    sandbox.wait_bound("after")
    annotations = [api.get("Pod", name)["metadata"]["annotations"] for name in ("before", "after")]
    assert [each["berth/epoch"] for each in annotations] == ["1", "2"]


FORMAT_2 = {
    "format": 2,
    "claim_watermark": 0,
    "groups": [["Coscheduling", "PodGroup default/gone", 1.7e9, 1.8e9, True]],
    "claims": [["default", "gone", "u", 7, [[["driver", "pool", "a"], [["memory", 5]]]], ["v"]]],
    "delegated": [],
}


@pytest.mark.parametrize("more", [{}, FORMAT_2], ids=["format 1", "format 2"])
def test_a_released_lease_is_taken_over_with_its_intents(sandbox, api, more):
    api.create(objects.node("n"))
    pod = api.create(objects.pod("p"))["metadata"]
    metadata = {"name": "berth", "namespace": "kube-system"}
    lease = api.create(
        {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    )
    version = int(pod["resourceVersion"])
    log = {"format": 1, "epoch": 41, "token": "gone/x.1", "watermark": version, "recovering": False}
    log |= {
        "intents": [["default", "p", pod["uid"], version, "n"]],
        "lease": lease["metadata"]["uid"],
    }
    annotations = {"berth/commit-log": json.dumps(log | more)}
    api.patch("Lease", "berth", {"metadata": {"annotations": annotations}}, "kube-system")

    replica = sandbox.start_replica("r")
    sandbox.wait_bound("p")
    bound = api.get("Pod", "p")
    assert bound["metadata"]["annotations"]["berth/epoch"] == "42"
    assert f"resourceVersion {version} " in condition(bound, "berth/Fenced")["message"]
    assert "with 1 inherited intents" in replica.log()
    wait_until(lambda: sandbox.commit_log()["format"] == 1, "the other records to be closed")
    assert replica.metrics().value("berth_groups_total", result="deleted") == bool(more)
