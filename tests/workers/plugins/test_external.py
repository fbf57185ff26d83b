"""Plugins from other packages, found through their entry points."""

import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.support.plugins import write_metadata
from tests.support.simulate import placements
from tests.workers.engine.scene import Scene, edit, on, profile, record
from workers.engine import (
    ALL_SHARDS,
    DEFAULT_FILTERS,
    DEFAULT_SCORES,
    Failed,
    Placed,
    PluginLoadError,
    installed_plugins,
    registry,
)
from workers.plugins import Filter, Plugin, Score
from workers.sharding import ShardReplica, ShardSender, WireError, WorkItem

EXAMPLE = Path(__file__).parents[3] / "examples" / "new-pool"
DOCS = Path(__file__).parents[3] / "docs" / "plugins.md"


class AtMost(Filter[int]):
    """Only the vector form."""

    reason = "node(s) were too busy"

    def prepare(self, pod, cluster):
        limit = pod.annotations.get("at-most")
        return None if limit is None else int(limit)

    def reject(self, input, table, rows):
        return table.column("test: pods", lambda info: info.pods, table.changes)[rows] >= input


class Moody(Score[str]):
    def prepare(self, pod, cluster):
        return pod.labels.get("mood")

    def score_node(self, input, info):
        return {"high": 101, "vague": 0.5, "silent": None, "fine": np.int8(7)}[input]


AT_MOST, MOODY = Plugin("AtMost", filter=AtMost), Plugin("Moody", score=Moody)
BOTH = {"filters": (*DEFAULT_FILTERS, "AtMost"), "scores": {"Moody": 1}}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The metadata that an installer would write for the example, and for the plugins above."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["berth.plugins"] | {
        "AtMost": "plugins_under_test:AT_MOST",
        "Moody": "plugins_under_test:MOODY",
        "Misnamed": "plugins_under_test:MOODY",
        "Broken": "no_such_module:PLUGIN",
    }
    write_metadata(tmp_path, project["name"], points, project["version"])
    monkeypatch.setitem(sys.modules, "plugins_under_test", sys.modules[__name__])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    registry.cache_clear()
    yield
    registry.cache_clear()


def created(obj, day):
    return edit(obj, metadata={"creationTimestamp": f"2025-01-{day:02}T00:00:00Z"})


def test_the_example_prefers_a_new_pool_for_a_while():
    settings = profile(
        {"PreferNewPool": {"poolLabel": "group", "newForHours": 48}},
        scores={**DEFAULT_SCORES, "PreferNewPool": 2},
    )
    scene = Scene(
        created(node("old-1", 64, labels={"group": "old"}), 1),
        created(node("old-2", 64, labels={"group": "old"}), 11),
        created(node("new-1", 1, labels={"group": "new"}), 10),
        profile=settings,
    )
    soon, late = scene.place_by_worker(created(pod("soon"), 11), created(pod("late"), 20))
    assert (soon.node, soon.ranking[0].scores["PreferNewPool"]) == ("new-1", 100)
    assert late.node.startswith("old")
    assert scene.engine.config.external_plugins == {"PreferNewPool": "1.0.0"}


def docs_blocks(language):
    return re.findall(f"```{language}\n(.*?)```", DOCS.read_text(), re.DOTALL)


def test_the_docs_configuration_turns_the_example_on(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(docs_blocks("yaml")[0])
    objects = (
        created(node("old", 64, labels={"pool": "old"}), 1),
        created(node("new", 2, labels={"pool": "new"}), 10),
        created(pod("p", 1), 10),
    )
    assert placements(*objects) == {"p": "old"}
    assert placements(*objects, args=("--config", config)) == {"p": "new"}


@pytest.mark.parametrize("name", ["Broken", "Misnamed"])
def test_a_broken_package_is_named_when_it_is_used(name):
    assert name in installed_plugins()
    with pytest.raises(PluginLoadError, match=f"plugin {name} "):
        registry()[name]


@pytest.mark.parametrize("place", [Scene.place, Scene.place_by_worker])
@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"annotations": {"at-most": "x"}}, 'running Filter plugin "AtMost": ValueError'),
        ({"labels": {"mood": "odd"}}, 'running Score plugin "Moody": KeyError'),
        ({"labels": {"mood": "high"}}, "are not in 0 to 100"),
        ({"labels": {"mood": "vague"}}, "one integer for each node"),
        ({"labels": {"mood": "silent"}}, "one integer for each node"),
    ],
)
def test_a_faulty_plugin_fails_only_its_pod(place, metadata, message):
    scene = Scene(node("a"), node("b"), profile=profile(**BOTH))
    fine = {"mood": "fine"}
    batch = pod("before", labels=fine), edit(pod("p"), metadata=metadata), pod("after", labels=fine)
    decisions = place(scene, *batch)
    assert [type(decision) for decision in decisions] == [Placed, Failed, Placed]
    assert message in decisions[1].message


def test_a_filter_takes_part_in_batches_wake_ups_preemption_and_explanations():
    def limited(name, **fields):
        return edit(pod(name, **fields), metadata={"annotations": {"at-most": "2"}})

    scene = Scene(node("n"), first := on("n", "e"), profile=profile(**BOTH))
    placed, refused = scene.place_by_worker(limited("a"), limited("b"))
    assert placed.node == "n"
    assert refused.message.startswith("0/1 nodes are available: 1 node(s) were too busy.")
    assert scene.engine.explain(refused.pod).nearest[0].obstacles == ("were too busy",)
    assert scene.engine.explain(record(limited("urgent", priority=1))).preemption.helps
    scene.delete(first)
    assert scene.woken() == ["b"]


def test_a_worker_without_the_plugin_says_so(monkeypatch):
    scene = Scene(node("n"), profile=profile(**BOTH))
    batch = scene.plan(pod("p", labels={"mood": "fine"}))
    request = ShardSender(scene.engine).request(WorkItem.all_of(batch), ALL_SHARDS)
    monkeypatch.delitem(registry().points, "Moody")
    with pytest.raises(WireError, match="'Moody' is not installed"):
        ShardReplica().handle(request)
