"""The engine's questions for extenders, and what it makes of replies that the cluster outran."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import Scene, on, record, thing
from workers.engine import (
    Asking,
    ErrorReply,
    Failed,
    NodesReply,
    Placed,
    Refusal,
    Unschedulable,
    VictimsReply,
)
from workers.framework.extenders import Extender
from workers.framework.points import NodeVictims
from workers.model import parse
from workers.model.gangs import GANG_KINDS
from workers.model.version import ServerVersion

GPU = {"example.com/gpu": 1}
EXTENDER = Extender(
    url_prefix="http://gpus",
    filter_verb="filter",
    prioritize_verb="prioritize",
    preempt_verb="preempt",
    weight=5,
    managed_resources=frozenset(GPU),
)


class Asked(Scene):
    def __init__(self, *objects):
        nodes = [node(name, cpu=2, resources={"example.com/gpu": 8}) for name in "ab"]
        super().__init__(*nodes, *objects, extenders=(EXTENDER,))

    def place(self, *pods):
        transactions = self.engine.transactions(self.plan(*pods), ask_extenders=True)
        return [decision for decisions in transactions for decision in decisions]

    def allow(self, asking, *passed, scores=None):
        question = asking.question
        refused = {n: Refusal("no GPU", True) for n in question.nodes if n not in passed}
        reply = NodesReply(frozenset(passed), refused, {EXTENDER: scores or {}})
        self.engine.reply(question, reply)


def managed(name="p", cpu=1, **fields):
    return pod(name, cpu, resources=GPU, **fields)


def test_only_a_managed_pod_waits_and_it_holds_no_room_meanwhile():
    scene = Asked()
    asking, *others = scene.place(managed(), pod("x", 2), pod("y", 2))
    assert asking.question.nodes == ("a", "b")
    assert [type(decision) for decision in others] == [Placed, Placed]


@pytest.mark.parametrize(
    ("scores", "winner"), [({"a": 10}, "a"), ({"b": 10}, "b"), ({"a": -9000, "b": -8000}, "b")]
)
def test_scores_are_added(scores, winner):
    scene = Asked()
    scene.allow(scene.one(managed()), "a", "b", scores=scores)
    assert [ranked.node for ranked in scene.one(managed()).ranking] == sorted(
        "ab", key=lambda name: name != winner
    )


def test_a_node_that_filled_up_meanwhile_is_not_taken():
    scene = Asked()
    question = scene.one(managed()).question
    scene.engine.reply(question, NodesReply(frozenset("ab"), {}, {}))
    scene.add(on("a", "x", 2), on("b", "y", 2), node("c", resources=GPU))
    assert scene.one(managed()).question.nodes == ("c",)


def test_replies_that_always_come_too_late_end_in_an_error():
    scene, asked = Asked(on("a", "x", 2), on("b", "y", 2)), 0
    scene.add(node("n0", resources=GPU))
    while isinstance(decision := scene.one(managed()), Asking):
        scene.allow(decision, f"n{asked}")
        scene.delete(node(f"n{asked}"))
        asked += 1
        scene.add(node(f"n{asked}", resources=GPU))
    assert asked == 9 and "too late" in decision.message


def test_a_refused_pod_wakes_on_any_change_and_is_asked_about_again():
    scene = Asked(on("b", "x", 2))
    scene.allow(scene.one(managed()))
    refusal = scene.one(managed())
    assert refusal.message.startswith("0/2 nodes are available: 1 Insufficient cpu, 1 no GPU.")
    assert scene.woken() == []
    scene.add(on("b", "unrelated", None))
    assert scene.woken() == ["p"]
    assert isinstance(scene.one(managed()), Asking)


def test_a_change_during_the_question_is_not_missed():
    scene = Asked(on("a", "x", None))
    scene.allow(scene.one(managed()))
    scene.delete(on("a", "x"))
    assert isinstance(scene.one(managed()), Unschedulable)
    assert scene.woken() == ["p"]


def test_an_error_fails_one_attempt():
    scene = Asked()
    scene.engine.reply(scene.one(managed()).question, ErrorReply("down"))
    assert scene.one(managed()) == Failed(record(managed()), "down")
    assert isinstance(scene.one(managed()), Asking)


def test_the_nominated_node_is_asked_about_first_and_alone():
    scene, nominee = Asked(), managed() | {"status": {"nominatedNodeName": "b"}}
    first = scene.one(nominee)
    scene.allow(first)
    assert (first.question.nodes, scene.one(nominee).question.nodes) == (("b",), ("a", "b"))


def test_the_extender_may_drop_candidates_and_add_victims():
    scene = Asked(on("a", "x", 2), on("b", "y", 2, priority=1), on("b", "z", None))
    urgent = managed(priority=9)
    question = scene.one(urgent).question
    assert question.candidates.keys() == {"a", "b"}
    both = NodeVictims(tuple(question.residents["b"].values()), 0)
    scene.engine.reply(question, VictimsReply({"b": both}))
    decision = scene.one(urgent)
    assert (decision.nominated_node, [victim.name for victim in decision.victims]) == (
        "b",
        ["y", "z"],
    )


@pytest.mark.parametrize(("minor", "named"), [(37, None), (38, ()), (38, ("x",))])
def test_from_1_38_it_may_name_victims_where_only_it_refused(minor, named):
    scene, urgent = Asked(on("a", "x", None)), managed(priority=9)
    scene.engine.apply(ServerVersion.of(minor))
    scene.allow(scene.one(urgent))
    if named is not None:
        question = scene.one(urgent).question
        assert question.candidates == {"a": NodeVictims((), 0)}
        victims = tuple(each for each in question.residents["a"].values() if each.name in named)
        scene.engine.reply(question, VictimsReply({"a": NodeVictims(victims, 0)}))
    assert tuple(victim.name for victim in scene.one(urgent).victims) == (named or ())


def test_an_approval_lapses_when_other_victims_are_needed():
    scene, urgent = Asked(on("a", "x", 2), on("b", "y", 2, priority=99)), managed(priority=9)
    question = scene.one(urgent).question
    scene.engine.reply(question, VictimsReply(question.candidates))
    scene.delete(on("a", "x"))
    scene.add(on("a", "w", 2))
    assert [victim.name for victim in scene.one(urgent).question.candidates["a"].pods] == ["w"]


def test_nothing_is_evicted_without_approval():
    scene, urgent = Asked(on("a", "x", 2), on("b", "y", 2)), managed(priority=9)
    scene.engine.reply(scene.one(urgent).question, VictimsReply({}))
    decision = scene.one(urgent)
    assert not decision.victims and "2 node(s) had victims that an extender" in decision.message


def gang(scene, size, cpu):
    group = thing("PodGroup", "job", {"namespace": "default"}, spec={"minMember": size})
    scene.engine.apply(parse(GANG_KINDS[0], group))
    labels = {"scheduling.x-k8s.io/pod-group": "job"}
    return [managed(f"m{index}", cpu, labels=labels) for index in range(size)]


def test_a_gangs_members_are_asked_about_once_each_and_in_order():
    scene, asked = Asked(), []
    members = gang(scene, 2, cpu=2)
    while isinstance((decisions := scene.place(*members))[0], Asking):
        assert len(decisions) == 2 and not scene.engine.state.pods.reserved
        question = decisions[0].question
        asked.append((question.pod.name, question.nodes))
        scene.allow(decisions[0], question.nodes[-1])
    assert asked == [("m0", ("a", "b")), ("m1", ("a",))]
    assert [decision.node for decision in decisions] == ["b", "a"]


def test_one_refused_member_refuses_the_gang_and_one_that_cannot_fit_is_not_asked_about():
    scene = Asked()
    members = gang(scene, 2, cpu=1)
    scene.allow(scene.place(*members)[0], "a")
    scene.allow(scene.place(*members)[0])
    assert all("2 no GPU" in decision.message for decision in scene.place(*members))
    assert not scene.engine.state.pods.reserved
    scene = Asked()
    assert {type(decision) for decision in scene.place(*gang(scene, 3, cpu=2))} == {Unschedulable}


def test_simulate_and_explain_do_not_ask_and_explain_says_so():
    scene = Asked()
    assert "http://gpus has a say" in scene.engine.explain(record(managed())).details[0]
    assert isinstance(Scene.place(scene, managed())[0], Placed)
