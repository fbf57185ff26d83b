"""Plugins that were written for the release work unchanged."""

import json

from cluster.lab.sandbox import objects
from tests.upgrade import every_name
from tests.upgrade.release import configuration, profile_with
from workers import plugins


def test_every_released_name_is_still_public_and_is_tried(released):
    names = set(released.evaluate("workers.plugins", "__all__"))
    assert names <= set(plugins.__all__)
    assert names <= set(vars(every_name))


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
