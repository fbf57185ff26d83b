"""Plugins that were written for the release work unchanged."""

import json

from cluster.lab.sandbox import objects
from tests.upgrade import every_name, every_point
from tests.upgrade.release import configuration, profile_with
from workers import plugins


def test_every_released_name_is_still_public_and_is_tried(released):
    names = set(released.evaluate("workers.plugins", "__all__"))
    assert names <= set(plugins.__all__)
    in_the_example = released.evaluate("berth_licenses", "list(globals())")
    assert names <= {*vars(every_name), *vars(every_point), *in_the_example}


def test_released_plugins_place_refuse_and_explain(current, tmp_path):
    def created(obj, day):
        obj["metadata"]["creationTimestamp"] = f"2025-01-{day:02}T00:00:00Z"
        return obj

    banned = objects.pod("banned")
    banned["metadata"]["annotations"] = {"example.com/banned": "true"}
    manifests = [
        created(objects.node("old", cpu=64, labels={"pool": "old"}), 1),
        created(objects.node("new", cpu=1, labels={"pool": "new"}), 10),
        *(created(objects.pod(name), 10) for name in ("p1", "p2", "p3")),
        banned,
    ]
    profile = profile_with("PreferNewPool", "Quiet")
    profile["pluginConfig"] = [{"name": "Quiet", "args": {"mostPods": 1}}]
    (tmp_path / "config.json").write_text(json.dumps(configuration(profile)))
    (tmp_path / "cluster.yaml").write_text("\n---\n".join(map(json.dumps, manifests)))

    flags = [f"--config={tmp_path / 'config.json'}", "--explain", "--json"]
    output = current.run([*current.berth, "simulate", tmp_path / "cluster.yaml", *flags])

    nodes = {pod["name"]: pod.get("node") for pod in json.loads(output)["pods"]}
    assert nodes == {"p1": "new", "p2": "old", "p3": None, "banned": None}
    for words in "2 node(s) were too busy", "runs 1 of 1 pods", "the pod is banned":
        assert words in output


def test_released_plugins_at_the_other_points_decide_as_they_did(released, current, tmp_path):
    def on(node, name, **labels):
        return objects.pod(name, 2, labels=labels, nodeName=node)

    def to(node, name, **fields):
        return objects.pod(name, 2, nodeSelector={objects.HOSTNAME: node}, **fields)

    pool = {"apiVersion": "licenses.example.com/v1", "kind": "LicensePool", "spec": {"seats": 0}}
    manifests = [
        objects.priority_class("high", 100),
        pool | {"metadata": {"name": "cad", "namespace": "default"}},
        *(objects.node(name, cpu=4) for name in ("flagship", "tender")),
        *(objects.node(name, cpu=2) for name in ("bridge", "hold")),
        on("bridge", "captain", captain="yes"),
        on("hold", "stowaway", stowaway="yes"),
        to("bridge", "mutineer", priorityClassName="high"),
        to("hold", "cargo"),
        *(objects.pod(f"small{i}", 1, labels={"crew": "small"}) for i in range(2)),
        *(objects.pod(f"large{i}", 3, labels={"crew": "large"}) for i in range(3)),
        objects.pod("away", 1, labels={"leave": "yes"}),
        objects.pod("draughtsman", 1, labels={"licenses.example.com/pool": "cad"}),
    ]
    config, cluster = tmp_path / "config.json", tmp_path / "cluster.yaml"
    config.write_text(json.dumps(configuration(profile_with("Crews", "Licenses"))))
    cluster.write_text("\n---\n".join(map(json.dumps, manifests)))

    for version in released, current:
        output = version.run([*version.berth, "simulate", cluster, f"--config={config}", "--json"])
        nodes = {pod["name"]: pod["node"] for pod in json.loads(output)["pods"] if pod.get("node")}
        assert nodes == {"cargo": "hold", "small0": "flagship", "small1": "flagship"}
        for words in "crew large stays ashore", "the pod is on leave", "no free license seat":
            assert words in output
