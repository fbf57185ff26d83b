"""How Queues count devices, and take them back where claims are shared or are made by Berth."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from cluster.lab.sandbox.queues import QUEUE_NAME, queue
from tests.support.devices import (
    DRIVER,
    claim,
    device,
    device_class,
    offer,
    selectors,
    user,
    wanting,
)
from tests.workers.engine.scene import Scene, edit, profile, record, terminating
from workers.model import ServerVersion
from workers.plugins.devices.index import Devices
from workers.plugins.fair_share.ledger import Ledger

CARDS, GPU = "deviceclass/gpu", "example.com/gpu"
SLICEABLE = {"allowMultipleAllocations": True, "capacity": {"memory": {"value": "8Gi"}}}
HALF = wanting(capacity={"requests": {"memory": "4Gi"}})


class Queues(Scene):
    """Queue a deserves all the cards of one node, and b borrows them."""

    def __init__(self, *cards, **class_fields):
        queues = queue("a", {CARDS: len(cards)}), queue("b")
        gpus = device_class(extendedResourceName=GPU, **class_fields)
        no_wait = profile({"FairShare": {"minRunSeconds": 0}})
        super().__init__(node("n"), offer("n", *cards), gpus, *queues, profile=no_wait)
        self.now = 1000

    def tick(self):
        self.now += 2
        self.engine.set_time(self.now)
        self.engine.woken()
        return self

    def run(self, made, devices, *pods, queue="b", **result):
        """The pods are running, with the claim."""
        results = [
            {"request": "r0", "driver": DRIVER, "pool": "n", "device": each} | result
            for each in devices
        ]
        users = [{"resource": "pods", "name": (r := record(p)).name, "uid": r.uid} for p in pods]
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": users}
        bound = [edit(into(queue, each), spec={"nodeName": "n"}) for each in pods]
        self.add(edit(made, status=status), *bound)
        return bound

    def victims(self, obj):
        self.add(obj)
        return sorted(each.name for each in self.tick().one(obj).victims)

    def account(self, name):
        return self.tick().engine.state.cluster.index(Ledger).tree.accounts[name]


def into(name, obj):
    return edit(obj, metadata={"annotations": {QUEUE_NAME: name}})


def test_a_shared_claim_counts_once_and_goes_with_all_its_pods():
    scene = Queues("x")
    scene.run(claim("c"), "x", user("b0", "c"), user("b1", "c"))
    assert scene.account("b").placed[CARDS] == 1
    scene.add(claim("p"))
    assert scene.victims(into("a", user("p"))) == ["b0", "b1"]


def test_a_claim_that_a_pod_outside_the_queues_shares_stays():
    scene = Queues("x")
    _, outsider = scene.run(claim("c"), "x", user("b0", "c"), user("other", "c"))
    scene.add(edit(outsider, metadata={"annotations": {}}), claim("p"))
    assert scene.victims(into("a", user("p", priority=10))) == []


def test_a_replacement_cannot_keep_its_victims_claim_alive():
    scene, train = Queues("x"), into("a", user("p"))
    [victim] = scene.run(claim("c"), "x", user("b0", "c"))
    scene.add(claim("p"))
    assert scene.victims(train) == ["b0"]
    replacement = into("b", user("b1", "c", priority=100))
    scene.add(terminating(victim))
    assert scene.tick().nodes(replacement) == [None]
    scene.delete(victim)
    assert scene.tick().nodes(replacement, train) == [None, None]
    assert scene.account("a").share[CARDS] == 1
    scene.add(claim("c"))
    assert scene.tick().nodes(replacement, train) == [None, "n"]


def test_a_new_leader_waits_for_a_claim_whose_pod_it_saw_go_as_a_standby():
    scene = Queues("x", "y")
    [gone] = scene.run(claim("c"), "x", user("b0", "c"))
    scene.run(claim("d"), "y", user("b1", "d"))
    scene.delete(gone)
    scene.tick().now += 3600
    scene.engine.begin_term(scene.now)
    scene.add(claim("p"), claim("q"), into("a", user("q")))
    scene.add(train := into("a", user("p")))
    decision = scene.tick().one(train)
    assert (decision.nominated_node, decision.victims) == ("n", ())


def test_a_newcomer_gets_the_device_that_no_nominee_needs():
    scene = Queues(device("x", fast=True), device("y", fast=True), device("z", fast=False))
    scene.run(claim("c"), "y", user("b0", "c"))
    scene.add(claim("p", wanting("$.fast", count=2)), claim("q"), queue("b", {CARDS: 0}))
    scene.add(edit(into("a", user("p")), status={"nominatedNodeName": "n"}))
    assert scene.tick().nodes(into("b", user("q"))) == ["n"]
    [assumed] = scene.engine.state.cluster.index(Devices).assumed.values()
    assert [use.device[2] for use in assumed.allocation.uses] == ["z"]


def test_an_extended_resource_is_reclaimed_from_the_claim_that_serves_it():
    scene = Queues("x")
    holder = edit(
        pod("b0", resources={GPU: 1}),
        status={"extendedResourceClaimStatus": {"resourceClaimName": "c"}},
    )
    scene.run(claim("c"), "x", holder)
    assert [scene.account("b").placed[name] for name in (CARDS, GPU)] == [1, 1]
    assert scene.victims(into("a", pod("p", resources={GPU: 1}))) == ["b0"]


def test_a_device_plugins_gpu_is_no_device_of_the_class():
    scene, served = Queues("x"), into("b", pod("p", resources={GPU: 2}))
    scene.add(node("plugin", resources={GPU: 2}), served)
    assert scene.tick().nodes(served) == ["plugin"]
    scene.add(edit(served, spec={"nodeName": "plugin"}))
    assert [scene.account("b").placed[name] for name in (CARDS, GPU)] == [0, 2]


def test_a_class_asked_for_by_its_own_name_counts_as_its_extended_resource():
    scene = Queues("x", "y")
    scene.engine.apply(ServerVersion.of(36))
    scene.add(queue("b", capability={GPU: 1}))
    greedy = into("b", pod("p", resources={"deviceclass.resource.kubernetes.io/gpu": 2}))
    assert f"its capability of 1 {GPU}" in scene.tick().one(greedy).message


def test_a_share_of_a_device_counts_as_one_and_is_reclaimed_alone():
    scene = Queues(device("x", SLICEABLE))
    for name in ("b0", "b1"):
        share = {"shareID": name, "consumedCapacity": {"memory": "4Gi"}}
        scene.run(claim(name, HALF), "x", user(name), **share)
    scene.add(claim("p", HALF))
    assert scene.account("b").placed[CARDS] == 2
    assert len(scene.victims(into("a", user("p")))) == 1


@pytest.mark.parametrize(
    ("asked", "waiting", "given"),
    [
        (wanting(allocationMode="All"), 2, {"request": "r0"}),
        ([wanting(count=3), wanting(count=2)], 3, {"request": "r0/s1"}),
        (wanting(count=2, adminAccess=True), 0, {"adminAccess": True}),
    ],
    ids=["All", "firstAvailable", "admin access"],
)
def test_a_claim_counts_for_the_most_that_it_could_get_and_then_for_what_it_has(
    asked, waiting, given
):
    others = (device(f"nic{i}", gpu=False) for i in range(4))
    scene = Queues(
        device("x", gpu=True), device("y", gpu=True), *others, selectors=selectors("$.gpu")
    )
    scene.add(claim("p", asked), into("b", user("p")))
    assert scene.account("b").waiting[CARDS] == waiting
    scene.run(claim("p", asked), "xy", user("p"), **given)
    assert scene.account("b").placed[CARDS] == min(waiting, 2)
