"""The order in which QueueSort plugins hand units out."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import Scene, on, record
from tests.workers.plugins.gangs import quota
from workers.engine import Profile, registry
from workers.plugins import Plugin, QueueSort


def order(scene, *objects):
    scene.add(*objects)
    pods = [record(obj) for obj in objects]
    units = scene.engine.in_queue_order((scene.engine.unit_of(each), [each]) for each in pods)
    return [unit.name for unit in units]


def some(namespace, count, cpu=1, **fields):
    return [pod(f"{namespace}{n}", cpu, namespace=namespace, **fields) for n in range(count)]


def test_without_quotas_priority_decides():
    pods = [pod("low", priority=-1), pod("high", priority=7, namespace="x"), pod("middle")]
    assert order(Scene(), *pods) == ["high", "middle", "low"]


def test_guaranteed_units_go_before_borrowers_of_any_priority_and_are_charged():
    scene = Scene(quota("a", 1), quota("b", 2))
    assert order(scene, *some("a", 2, priority=9), *some("b", 2)) == ["a0", "b0", "b1", "a1"]


def test_borrowers_take_turns_by_used_over_min():
    full = [on("n", f"{team}-runs", cpu, namespace=team) for team, cpu in (("a", 1), ("b", 2))]
    scene = Scene(node("n"), quota("a", 1), quota("b", 2), *full)
    taken = order(scene, *some("a", 3, priority=9), *some("b", 4))
    assert taken == ["a0", "b0", "b1", "a1", "b2", "b3", "a2"]


def test_a_quotas_own_large_borrower_hides_no_guaranteed_unit():
    scene = Scene(quota("a", 2), quota("b", 1))
    large = pod("large", 8, namespace="a", priority=5)
    taken = order(scene, large, *some("a", 1), *some("b", 1, cpu=2, priority=9))
    assert taken == ["a0", "b0", "large"]


def test_a_unit_that_would_pass_the_max_is_not_charged():
    scene = Scene(quota("a", 1, 3), quota("b", 1))
    huge = pod("huge", 50, namespace="a", priority=9)
    taken = order(scene, huge, *some("a", 1, cpu=2), *some("b", 2, cpu=2, priority=1))
    assert taken == ["huge", "b0", "a0", "b1"]


def test_units_that_no_min_concerns_keep_priority_order_against_the_rest():
    scene = Scene(quota("a", 1))
    free = [pod("first", priority=9), pod("last", priority=-1)]
    asks_nothing = pod("second", None, namespace="a", priority=5)
    taken = order(scene, *some("a", 2), asks_nothing, *free)
    assert taken == ["first", "second", "a0", "a1", "last"]


def scene_with(monkeypatch, plugin, *objects):
    monkeypatch.setitem(registry()._loaded, plugin.name, plugin)
    return Scene(*objects, profile=Profile(queue_sort=(*Profile().queue_sort, plugin.name)))


def _same_lane_for_ever(self, lanes, cluster):
    while True:
        yield lanes[0]


@pytest.mark.parametrize(
    "fault",
    [
        {"lane": lambda *_: 1 / 0},
        {"lane": lambda *_: 7},
        {"turns": lambda *_: 1 / 0},
        {"turns": lambda *_: None},
        {"turns": lambda *_: iter(["a"])},
        {"turns": _same_lane_for_ever},
    ],
)
def test_a_faulty_plugin_loses_no_unit(monkeypatch, fault):
    faulty = type("Faulty", (QueueSort,), {"lane": lambda _, unit, *rest: unit.namespace} | fault)
    scene = scene_with(monkeypatch, Plugin("Faulty", queue_sort=faulty))
    assert order(scene, *some("a", 2, priority=1), *some("b", 1)) == ["a0", "a1", "b0"]
