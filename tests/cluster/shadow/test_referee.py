"""Scripts of watch events on injected time."""

import random

import pytest

from cluster.lab.sandbox import devices
from cluster.lab.sandbox.objects import HOSTNAME, ZONE, fleet, node, pod, spread, taint
from cluster.shadow.page import page
from cluster.shadow.referee import HELD_UP, OUT_OF_ORDER, UNKNOWN_CLAIM, UNSUPPORTED, Referee
from cluster.shadow.timeline import Timeline
from tests.workers.engine.scene import Scene, edit, on, record
from workers.engine import default_config

REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "<no>"}]}
X = {"app": "x"}
SPREAD = {
    "labels": X,
    "topologySpreadConstraints": [spread(X, key, 1, "ScheduleAnyway") for key in (ZONE, HOSTNAME)],
}
WITH_DEVICES = ("Node", "Pod", "DeviceClass", "ResourceSlice", "ResourceClaim")


class Script:
    def __init__(self, *objects, kinds=("Node", "Pod")):
        self.now = 100.0
        self.timeline = Timeline(lambda: self.now)
        self.referee = Referee(default_config("default-scheduler"), self.timeline)
        for kind in kinds:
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


def test_a_neighbour_that_starts_to_run_excuses_nothing():
    neighbour = on("a", "e", 2)
    script = Script(node("a"), node("b"), neighbour)
    script.see(pod("p"))
    script.see(edit(neighbour, status={"startTime": "2025-01-01T00:00:00Z"}), after=0.001)
    script.bind(pod("p"), "a")
    assert len(script.finish().differed) == 1


@pytest.mark.parametrize("rules", [{}, SPREAD], ids=["plain", "spread"])
@pytest.mark.parametrize("seed", range(20))
def test_berths_own_decisions_never_differ_in_whatever_order_they_land(seed, rules):
    dice = random.Random(seed)
    count = dice.choice([5, 60])
    nodes = [node(f"n{i}", dice.choice([4, 8, 16]), zone=dice.choice("abc")) for i in range(count)]
    sizes = [("100m", "1Gi"), ("100m", "10Mi"), (1, "1Gi"), (1, "10Mi")][seed % 4 :]
    pods = [pod(f"p{i}", *dice.choice(sizes), **rules) for i in range(25)]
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


@pytest.mark.parametrize(("zone", "differed"), [("a", 3), ("b", 0)])
def test_a_spread_burst_differs_only_from_a_better_node_in_the_same_domains(zone, differed):
    full = [node(f"n{i}", zone="a") for i in range(3)]
    script = Script(*full, *(on(f"n{i}", f"e{i}", 2) for i in range(3)), node("free", zone=zone))
    pods = [pod(f"p{i}", **SPREAD) for i in range(3)]
    script.see(*pods)
    for i, made in enumerate(pods):
        script.bind(made, f"n{i}")
    findings = script.finish()
    assert (findings.agreed, len(findings.differed)) == (0, differed)


def allocated(claim, user, node_name):
    result = {"request": "gpu", "driver": devices.DRIVER, "pool": node_name, "device": "gpu-0"}
    field = {"key": "metadata.name", "operator": "In", "values": [node_name]}
    allocation = {
        "devices": {"results": [result]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [field]}]},
    }
    consumer = {"resource": "pods", "name": user["metadata"]["name"], "uid": record(user).uid}
    return edit(claim, status={"allocation": allocation, "reservedFor": [consumer]})


class GpuScript(Script):
    """Two nodes with one GPU each, of which `busy` scores lower."""

    def __init__(self, kinds=WITH_DEVICES):
        nodes = [node("busy"), node("idle")]
        self.claim, self.pod = devices.claim("c"), devices.pod("p", "c")
        super().__init__(*nodes, *devices.equip(nodes, 1), on("busy", "e", 2), kinds=kinds)

    def allocate(self, name, after=0.001):
        self.see(allocated(self.claim, self.pod, name), after=after)


@pytest.mark.parametrize("claim_first", [True, False])
@pytest.mark.parametrize(("chosen", "outcome"), [("idle", (1, [])), ("busy", (0, ["idle"]))])
def test_a_pod_is_judged_as_before_its_claim_was_allocated(chosen, outcome, claim_first):
    script = GpuScript()
    script.see(script.pod, script.claim)
    steps = [lambda: script.allocate(chosen), lambda: script.bind(script.pod, chosen)]
    for step in steps if claim_first else reversed(steps):
        step()
    findings = script.finish()
    assert (findings.agreed, [each.ours for each in findings.differed]) == outcome


def test_a_device_that_came_free_meanwhile_excuses_a_bind():
    script, other = GpuScript(), devices.claim("other")
    script.see(allocated(other, pod("gone"), "idle"))
    script.see(script.pod, script.claim)
    script.see(other)
    script.allocate("busy")
    script.bind(script.pod, "busy")
    assert script.finish().not_judged == {OUT_OF_ORDER: 1}


@pytest.mark.parametrize(("waited_already", "differed"), [(True, 0), (False, 1)])
def test_a_later_allocation_excuses_a_bind_only_if_its_pod_was_waiting(waited_already, differed):
    script, claim, other = GpuScript(), devices.claim("other"), devices.pod("q", "other")
    script.see(script.pod, script.claim, claim, *[other] * waited_already)
    script.allocate("busy")
    script.bind(script.pod, "busy")
    script.see(other, allocated(claim, other, "idle"), after=0.1)
    assert len(script.finish().differed) == differed


def test_a_pod_that_waits_for_its_device_holds_its_node():
    script = GpuScript()
    script.see(script.pod, script.claim)
    script.allocate("idle")
    script.see(pod("plain"))
    script.bind(pod("plain"), "busy")
    assert script.finish().not_judged == {OUT_OF_ORDER: 1}


def test_a_bind_long_after_its_allocation_is_not_judged():
    script = GpuScript()
    script.see(script.pod, script.claim)
    script.allocate("busy")
    script.bind(script.pod, "busy", after=30)
    assert script.finish().not_judged == {HELD_UP: 1}


@pytest.mark.parametrize(
    ("kinds", "cause"), [(WITH_DEVICES, UNKNOWN_CLAIM), (("Node", "Pod"), UNSUPPORTED)]
)
def test_a_pod_whose_claim_cannot_be_seen_is_not_judged(kinds, cause):
    script = GpuScript(kinds)
    script.see(script.pod)
    script.bind(script.pod, "idle")
    findings = script.finish()
    assert findings.not_judged == {cause: 1}
    assert bool(findings.unsupported) == (cause == UNSUPPORTED)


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
    assert "&lt;no&gt;" in page(findings)
