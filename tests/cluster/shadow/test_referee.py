"""Scripts of watch events on injected time."""

import random

import pytest

from cluster.lab.sandbox.objects import fleet, node, pod, taint
from cluster.shadow import report
from cluster.shadow.referee import OUT_OF_ORDER, Referee
from cluster.shadow.timeline import Timeline
from tests.workers.engine.scene import Scene, edit, on, record
from workers.engine import default_config

REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "<no>"}]}


class Script:
    def __init__(self, *objects):
        self.now = 100.0
        self.timeline = Timeline(lambda: self.now)
        self.referee = Referee(default_config("default-scheduler"), self.timeline)
        for kind in ("Node", "Pod"):
            self.timeline.listed(kind, [record(o) for o in objects if o["kind"] == kind], 1)

    def see(self, *objects, after=5.0, gone=False):
        self.now += after
        for obj in objects:
            self.timeline.watched(obj["kind"], record(obj).key, None if gone else record(obj), 1)

    def bind(self, made, name, after=0.001):
        self.see(edit(made, spec={"nodeName": name}), after=after)

    def finish(self):
        self.now += 20
        while event := self.timeline.due():
            self.referee.take(event)
        return self.referee.finish(self.now)


def test_a_lower_score_and_a_failed_rule_differ():
    script = Script(node("a"), node("b"), node("t", taints=[taint("x")]), on("a", "e", 2))
    for name, chosen in (("best", "b"), ("packed", "a"), ("tainted", "t")):
        script.see(pod(name))
        script.bind(pod(name), chosen)
    findings = script.finish()
    packed, tainted = findings.differed
    assert (findings.observed, findings.agreed) == (3, 1)
    assert (packed.theirs, packed.ours, packed.sampling) == ("a", "b", False)
    assert packed.their_scores["NodeResourcesFit"] < packed.our_scores["NodeResourcesFit"]
    assert tainted.rule == "TaintToleration: node(s) had untolerated taint(s)"


def test_a_deletion_that_the_scheduler_may_not_have_seen_excuses_a_bind():
    script = Script(node("a"), node("b"), on("a", "e", 1), on("b", "f", 3))
    script.see(pod("p"))
    script.see(on("b", "f", 3), gone=True)
    script.bind(pod("p"), "a", after=5)
    assert script.finish().not_judged == {OUT_OF_ORDER: 1}


@pytest.mark.parametrize("seed", range(20))
def test_berths_own_decisions_never_differ_in_whatever_order_they_land(seed):
    dice = random.Random(seed)
    nodes = [node(f"n{i}", dice.choice([4, 8, 16])) for i in range(dice.choice([5, 60]))]
    pods = [pod(f"p{i}", dice.choice(["100m", 1]), dice.choice(["1Gi", "10Mi"])) for i in range(25)]
    binds = list(zip(pods, Scene(*nodes, seed=seed).nodes(*pods), strict=True))
    dice.shuffle(binds)
    script = Script(*nodes)
    script.see(*pods)
    for made, name in binds:
        if name:
            script.bind(made, name)
    findings = script.finish()
    assert findings.differed == []
    assert findings.agreed


def test_a_burst_that_packs_is_found_out():
    script, pods = Script(*fleet(3)), [pod(f"p{i}", "500m") for i in range(6)]
    script.see(*pods)
    for made in pods:
        script.bind(made, record(fleet(3)[0]).name)
    findings = script.finish()
    assert (findings.agreed, len(findings.differed)) == (1, 5)


def test_what_sampling_would_explain():
    script = Script(*fleet(150), node("best", 999, "9Ti"))
    script.see(pod("p", 2, "8Gi"))
    script.bind(pod("p", 2, "8Gi"), record(fleet(1)[0]).name)
    assert script.finish().sampling.binds == 1


def test_pending_pods_that_would_fit_count_room_once_and_text_stays_text():
    pending = [edit(pod(name, 3), status=REFUSED) for name in "pq"]
    odd = edit(pod("odd", tolerations=[{"key": f"k{i}"} for i in range(3000)]), status=REFUSED)
    findings = Script(node("n"), *pending, odd).finish()
    assert [(each.pod, each.node) for each in findings.would_place] == [("default/p", "n")]
    assert "over Berth's limit" in findings.unsupported[0].reason
    assert "&lt;no&gt;" in report.page(findings)
