"""A running Berth with `--config`: several profiles, an optional plugin and a user's own."""

import json
import shutil
from pathlib import Path

import pytest

from cluster.lab.sandbox.objects import node, node_affinity, pod
from tests.reference.objects import name
from tests.support.plugins import write_metadata

PACKING = {"scoringStrategy": {"type": "MostAllocated"}}
AVOID_PODS = {"name": "NodePreferAvoidPods", "weight": 100}
CONFIG = {
    "apiVersion": "kubescheduler.config.k8s.io/v1",
    "kind": "KubeSchedulerConfiguration",
    "percentageOfNodesToScore": 1,
    "profiles": [
        {"schedulerName": "berth"},
        {
            "schedulerName": "packing",
            "pluginConfig": [{"name": "NodeResourcesFit", "args": PACKING}],
        },
        {
            "schedulerName": "pooled",
            "pluginConfig": [
                {
                    "name": "NodeAffinity",
                    "args": {"addedAffinity": node_affinity("pool", "batch")["nodeAffinity"]},
                }
            ],
        },
        {"schedulerName": "avoiding", "plugins": {"score": {"enabled": [AVOID_PODS]}}},
        {"schedulerName": "faulty", "plugins": {"filter": {"enabled": [{"name": "Faulty"}]}}},
    ],
}


def install_plugin(directory):
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), directory)
    write_metadata(directory, "faulty-plugin", {"Faulty": "faulty_plugin:PLUGIN"})


@pytest.fixture(scope="module")
def installation(module_sandbox, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    install_plugin(directory)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    env = {"PYTHONPATH": str(directory), "BERTH_CONFIG": str(directory / "config.json")}
    module_sandbox.start_berth(1, 1, ["--tie-break=round-robin"], env)
    return module_sandbox


def test_each_profile_scores_in_its_own_way(scene):
    scene.given(node("busy"), node("idle"), pod("tenant", 2, "8Gi", nodeName="busy"))
    scene.submit(pod("spread"), pod("packed", scheduler="packing"))
    assert (scene.bound("spread"), scene.bound("packed")) == ("idle", "busy")
    assert scene.metric("scheduler_schedule_attempts_total", profile="packing") == 1


def test_profiles_share_the_room_on_a_node(scene):
    scene.given(node("n1"))
    profiles = ["berth", "packing"] * 4
    scene.api.create_many(pod(f"p{i}", 1, scheduler=each) for i, each in enumerate(profiles))
    assert scene.placements() == {"n1": 4, None: 4}


def test_added_affinity_confines_a_profile_and_wakes_its_pods(scene):
    scene.given(node("n1"))
    scene.submit(pod("p", scheduler="pooled"))
    scene.pending("p", "1 node(s) didn't match scheduler-enforced node affinity")
    scene.label("Node", "n1", {"pool": "batch"})
    assert scene.bound("p") == "n1"


def test_prefer_avoid_pods_counts_only_where_it_is_enabled(scene):
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1"}
    owner["controller"] = True
    avoid = json.dumps({"preferAvoidPods": [{"podSignature": {"podController": owner}}]})
    roomy = node("roomy", 64)
    roomy["metadata"]["annotations"] = {"scheduler.alpha.kubernetes.io/preferAvoidPods": avoid}
    scene.given(roomy, node("tight", 2))
    for profile in ("berth", "avoiding"):
        made = pod(profile, 1, scheduler=profile)
        made["metadata"]["ownerReferences"] = [owner]
        scene.submit(made)
    assert (scene.bound("berth"), scene.bound("avoiding")) == ("roomy", "tight")


def test_every_node_is_scored_whatever_the_percentage_says(scene):
    """kube-scheduler would stop after 100 nodes, and so miss the best one every other time."""
    scene.api.create_many(node(f"n{i}") for i in range(200))
    scene.given(node("best", 1000, "1Ti"))
    scene.submit(*(pod(f"p{i}", 1, "1Gi") for i in range(10)))
    assert scene.placements() == {"best": 10}


def test_round_robin_takes_tied_nodes_in_turn(scene):
    nodes = [node(f"n{i}", None, None) for i in range(5)]
    scene.given(*nodes)
    chosen = []
    for i in range(10):
        scene.submit(pod(f"p{i}", None))
        chosen.append(scene.bound(f"p{i}"))
    assert sorted(chosen[:5]) == [name(each) for each in nodes]
    assert chosen[5:] == chosen[:5]


@pytest.mark.parametrize("step", ["prepare", "reject_node", "exit"])
def test_a_plugin_that_raises_fails_its_pod_and_no_other(scene, step):
    scene.given(node("n1"))
    labels = [{}, {"fault": step}, {}]
    scene.api.create_many(
        pod(f"p{i}", labels=each, scheduler="faulty") for i, each in enumerate(labels)
    )
    assert "Faulty" in scene.pending("p1", f"a bug in {step}", reason="SchedulerError")
    assert [scene.bound("p0"), scene.bound("p2")] == ["n1", "n1"]
    scene.label("Pod", "p1", {"fault": None})
    assert scene.bound("p1") == "n1"
