"""`workers.plugins.testing`. The examples' own tests use the rest of it."""

import pytest

from cluster.lab.sandbox.gangs import member, pod_group
from workers.engine import registry
from workers.plugins import Filter, Plugin, Score
from workers.plugins.testing import node, pod, schedule


def avoiding(name):
    class Avoid(Filter[bool]):
        reason = "node(s) were avoided"

        def prepare(self, pod, cluster):
            return True

        def reject_node(self, input, info):
            return info.node.name == name

    return Plugin("Avoid", filter=Avoid)


class Fussy(Score[int]):
    def prepare(self, pod, cluster):
        return int(pod.annotations.get("score", 7))

    def score_node(self, input, info):
        return input


def test_each_call_runs_the_plugin_that_it_is_given_and_leaves_none_installed():
    for avoided, expected in ("ab", "ba"):
        outcome = schedule(avoiding(avoided), node("a"), node("b"), pod("p", namespace="team"))
        assert outcome.nodes == {"team/p": expected}
    assert "Avoid" not in registry()


@pytest.mark.parametrize(("score", "message"), [("x", "ValueError"), ("101", "0 to 100")])
def test_a_plugins_fault_is_its_pods_message(score, message):
    pods = pod("bad", annotations={"score": score}), pod("good")
    outcome = schedule(Plugin("Fussy", score=Fussy), node("a"), node("b"), *pods, weight=3)
    assert message in outcome.pending["bad"]
    assert (list(outcome.nodes), outcome.scores["good"]) == (["good"], {"a": 7, "b": 7})


def test_the_built_in_plugins_run_beside_it():
    gang = [pod_group("g", 2), member("g0", "g", 4), member("g1", "g", 4), member("g2", "g", 4)]
    outcome = schedule(avoiding("a"), node("a"), node("b"), node("c"), *gang)
    assert (sorted(outcome.nodes.values()), list(outcome.pending)) == (["b", "c"], ["g2"])
    assert schedule(avoiding("a"), node("a"), node("b"), *gang).nodes == {}


@pytest.mark.parametrize(
    ("obj", "message"),
    [({"kind": "Widget"}, "no plugin watches"), (pod("p", scheduler="other"), "schedulerName")],
)
def test_what_would_be_passed_over_is_an_error(obj, message):
    with pytest.raises(ValueError, match=message):
        schedule(avoiding("a"), obj)
