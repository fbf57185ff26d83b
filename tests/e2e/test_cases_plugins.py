"""Outside packages on a running Berth: the licenses example, groups, and plugins that hang."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest

from cluster.lab.sandbox import roles
from cluster.lab.sandbox.objects import namespace, node, pod
from tests.e2e import storage
from tests.reference.objects import dig
from tests.support.plugins import write_metadata

EXAMPLE = Path(__file__).parents[2] / "examples" / "licenses"
POOLS = "/apis/licenses.example.com/v1/namespaces/default/licensepools"
LICENSED = {"licenses.example.com/pool": "cad"}
TIMEOUT = 8
CONFIG = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "profiles": [
        {
            "plugins": {"multiPoint": {"enabled": [{"name": "Licenses"}, {"name": "Faulty"}]}},
            "pluginConfig": [{"name": "VolumeBinding", "args": {"bindTimeoutSeconds": TIMEOUT}}],
        }
    ],
}


@pytest.fixture(scope="module")
def installation(module_sandbox, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    write_metadata(site, project["name"], project["entry-points"]["berth.plugins"])
    write_metadata(site, "faulty", {"Faulty": "tests.e2e.faulty_plugin:PLUGIN"})
    (site / "config.json").write_text(json.dumps(CONFIG))
    path = os.pathsep.join(map(str, (site, EXAMPLE, EXAMPLE.parents[1])))
    env = {"PYTHONPATH": path, "BERTH_CONFIG": str(site / "config.json")}
    module_sandbox.start_berth(2, 1, ["--max-intents=8", "--batch-size=4"], env)
    return module_sandbox


def notes(scene, name):
    events = scene.api.request("GET", "/apis/events.k8s.io/v1/namespaces/default/events")["items"]
    return [event["note"] for event in events if event["regarding"]["name"] == name]


def noted(scene, name, words):
    def found():
        return [note for note in notes(scene, name) if words in note]

    return scene.until(found, f"an event about {name} that says {words!r}")[0]


def grant(scene, name):
    """Do the license server's part."""
    uid = scene.pod(name)["metadata"]["uid"]
    scene.until(
        lambda: uid in dig(scene.api.get("LicensePool", "cad"), "status.requested", {}),
        f"a request for {name}",
    )
    assert "nodeName" not in scene.pod(name)["spec"]
    scene.set_status("LicensePool", "cad", {"granted": [uid]})


def step_down(scene):
    leader = scene.sandbox.wait_leader()
    assert scene.sandbox.berth("step-down").returncode == 0
    scene.sandbox.wait_leader(other_than=leader)


def test_the_licenses_example_with_a_kind_that_is_installed_late(scene):
    scene.given(node("n1"))
    scene.submit(pod("first", labels=LICENSED), pod("plain"))
    assert scene.bound("plain") == "n1"
    noted(scene, "first", "waiting for LicensePool default/cad to exist")
    assert scene.metric("scheduler_pending_pods", queue="gated") == 1

    scene.sandbox.kubectl("apply", "-f", EXAMPLE / "crd.yaml")
    roles.bind(scene.api, "berth-licenses")
    try:
        scene.sandbox.kubectl("wait", "--for=condition=established", "crd", "--all")
        pool = {"apiVersion": "licenses.example.com/v1", "kind": "LicensePool"}
        scene.api.request("POST", POOLS, pool | {"metadata": {"name": "cad"}, "spec": {"seats": 1}})
        grant(scene, "first")
        assert scene.bound("first") == "n1"

        scene.submit(pod("second", labels=LICENSED), pod("third", labels=LICENSED))
        scene.pending("third", "1 node(s) had no free license seat")
        assert "no free license seat" in scene.sandbox.berth("explain", "third").stdout
        scene.api.delete("Pod", "first")
        grant(scene, "second")
        assert scene.bound("second") == "n1"
        scene.api.patch("LicensePool", "cad", {"spec": {"seats": 2}})
        grant(scene, "third")
        assert scene.bound("third") == "n1"
    finally:
        scene.sandbox.kubectl("delete", "-f", EXAMPLE / "crd.yaml")


def test_a_group_larger_than_the_batch_and_the_window_is_all_or_nothing(scene):
    scene.given(node("n1", 19))
    members = [pod(f"m{i}", 1, labels={"together": "job", "size": "20"}) for i in range(20)]
    scene.api.create_many(members)
    for i in range(20):
        scene.pending(f"m{i}", "job needs 20 pods placed together, and only 19 would fit")
    scene.given(node("n2", 1))
    for i in range(20):
        scene.bound(f"m{i}")
    assert scene.placements() == {"n1": 19, "n2": 1}


def test_pods_on_which_a_plugin_hangs_are_set_aside_and_others_overtake_them(scene):
    scene.given(node("n1"), namespace("noisy"))
    epoch = scene.sandbox.commit_log()["epoch"]
    hanging = [pod(f"h{i}", labels={"fault": "hang"}, namespace="noisy") for i in range(60)]
    scene.api.create_many(hanging[:1])
    scene.pending("h0", "set aside: running Filter", namespace="noisy", reason="SchedulerError")
    scene.api.create_many(hanging[1:])
    scene.submit(pod("ordinary"))
    assert scene.bound("ordinary") == "n1"
    assert 1 <= scene.metric("berth_pods_set_aside_total") < 20
    assert scene.sandbox.commit_log()["epoch"] == epoch

    step_down(scene)
    uid = scene.pod("h0", "noisy")["metadata"]["uid"]
    history = scene.sandbox.redis_servers.client().hget(scene.sandbox.key("pods"), uid)
    assert json.loads(history)["overran"]
    scene.submit(pod("later"))
    assert scene.bound("later") == "n1"
    assert scene.metric("berth_pods_set_aside_total") < 20
    scene.api.delete_all("Pod", "noisy")


def test_a_wait_for_a_dead_provisioner_is_reported_and_timed_across_leaders(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", volumes=storage.mounts("data")))
    awaited = 'provisioner "disk.example.com" to make a volume for persistentvolumeclaim "data"'
    noted(scene, "p", f"on node n1 for {awaited}")
    assert scene.metric("scheduler_pending_pods", queue="waiting") == 1
    assert "disk.example.com" in scene.sandbox.berth("explain", "p").stdout

    def history():
        uid = scene.pod("p")["metadata"]["uid"]
        return json.loads(scene.sandbox.redis_servers.client().hget(scene.sandbox.key("pods"), uid))

    before = history()
    step_down(scene)
    scene.until(lambda: history()["attempts"] > before["attempts"], "another attempt")
    after = history()
    assert after["waiting_since"] == before["waiting_since"]
    assert after.get("errors") or after["timed_from"] == before["timed_from"]
    scene.pending(
        "p", f"timed out after {TIMEOUT} s waiting for {awaited}", reason="SchedulerError"
    )
    scene.until(lambda: scene.metric("berth_oldest_waiting_pod_age_seconds") > TIMEOUT, "the age")


def test_a_gang_that_overruns_backs_off_and_is_logged_once_an_attempt(scene):
    scene.given(node("n1"))
    leader = scene.sandbox.wait_leader()
    labels = {"together": "slow", "size": "12", "fault": "hang"}
    scene.api.create_many([pod(f"s{n}", labels=labels) for n in range(12)])
    uid = scene.pod("s11")["metadata"]["uid"]

    def failed_twice():
        stored = scene.sandbox.redis_servers.client().hget(scene.sandbox.key("pods"), uid)
        return (history := json.loads(stored or "{}")).get("errors", 0) >= 2 and history

    history = scene.until(failed_twice, "a second overrun")
    scene.pending("s11", "set aside", reason="SchedulerError")
    assert history["backoff"] == 2 ** (history["errors"] - 1)
    logged = re.findall(r"Cannot schedule (?:slow|default/s\d+): ", leader.log())
    assert history["errors"] <= len(logged) <= history["errors"] + 2 < 12
    scene.api.delete_all("Pod", "default")
