"""Volume binding and attach limits on a running Berth. The tests play the storage controllers."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.e2e import storage
from tests.reference.objects import annotations, dig
from tests.reference.volumes import NO_PROVISIONER, SELECTED_NODE

DATA = storage.mounts("data")


def selected_node(scene, claim="data"):
    return scene.until(
        lambda: annotations(scene.api.get("PersistentVolumeClaim", claim)).get(SELECTED_NODE),
        f"a node to be selected for {claim}",
    )


def provision(scene, on, claim="data"):
    scene.given(storage.bound_pair(claim, node=on)[0])
    storage.complete_binding(scene.api, claim, claim)


def test_a_pod_waits_for_its_volume_and_holds_up_no_other(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"), node("n2"))
    scene.submit(pod("p", 3, volumes=DATA))
    chosen = selected_node(scene)

    scene.submit(pod("q", 3), pod("r", 3))
    assert scene.bound("q") != chosen
    scene.pending("r", "2 Insufficient cpu")
    assert "nodeName" not in scene.pod("p")["spec"]

    provision(scene, chosen)
    assert scene.bound("p") == chosen


def test_a_pod_is_rescheduled_when_the_provisioner_gives_up_on_its_node(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", 3, volumes=DATA))
    assert selected_node(scene) == "n1"
    scene.change_node("n1", unschedulable=True)
    scene.given(node("n2"))
    giving_up = {"metadata": {"annotations": {SELECTED_NODE: None}}}
    scene.api.patch("PersistentVolumeClaim", "data", giving_up)
    assert selected_node(scene) == "n2"
    provision(scene, "n2")
    assert scene.bound("p") == "n2"


def test_deleting_a_pod_that_waits_for_its_volume_frees_its_room(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", 3, volumes=DATA))
    selected_node(scene)
    scene.submit(pod("q", 3))
    scene.pending("q", "Insufficient cpu")
    scene.api.delete("Pod", "p")
    assert scene.bound("q") == "n1"


def test_a_pod_is_not_bound_to_a_node_that_went_while_it_waited(scene):
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", volumes=DATA))
    assert selected_node(scene) == "n1"
    scene.api.delete("Node", "n1")
    scene.wait_seen("Node")
    scene.given(node("n2"), node("n3", unschedulable=True))
    provision(scene, on=None)
    assert scene.bound("p") == "n2"


def test_a_local_volume_goes_to_one_claim_only(scene):
    local = storage.storage_class(provisioner=NO_PROVISIONER)
    scene.given(local, storage.claim("a"), storage.claim("b"), node("n1"), node("n2"))
    scene.submit(*(pod(name, volumes=storage.mounts(name)) for name in "ab"))
    for name in "ab":
        scene.pending(name, "didn't find available persistent volumes")

    scene.given(storage.volume("disk", node="n2"))
    winner = scene.until(
        lambda: dig(scene.api.get("PersistentVolume", "disk"), "spec.claimRef.name"), "a claimRef"
    )
    storage.complete_binding(scene.api, winner, "disk")
    assert scene.bound(winner) == "n2"
    assert scene.placements() == {"n2": 1, None: 1}


def test_an_ephemeral_volume_waits_for_its_claim(scene):
    template = {"volumeClaimTemplate": {"spec": storage.claim("")["spec"]}}
    scene.given(storage.storage_class(), node("n1"))
    scene.submit(pod("p", volumes=[{"name": "data", "ephemeral": template}]))
    scene.pending("p", "waiting for ephemeral volume controller")

    claim, uid = storage.claim("p-data"), scene.pod("p")["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": uid, "controller": True}
    claim["metadata"]["ownerReferences"] = [owner]
    scene.given(claim)
    provision(scene, selected_node(scene, "p-data"), "p-data")
    assert scene.bound("p") == "n1"


@pytest.mark.parametrize("change", ["class created", "capacity grown", "tracking turned off"])
def test_provisioning_starts_once_it_becomes_possible(scene, change):
    if change != "class created":
        scene.given(storage.csi_driver(), storage.capacity("1Mi"), storage.storage_class())
    scene.given(storage.claim("data"), node("n1"))
    scene.submit(pod("p", volumes=DATA))
    scene.pending("p", "unbound immediate" if change == "class created" else "enough free storage")
    if change == "class created":
        scene.given(storage.storage_class())
    elif change == "capacity grown":
        scene.api.delete("CSIStorageCapacity", "pool")
        scene.given(storage.capacity("1Ti"))
    else:
        scene.api.patch("CSIDriver", storage.DRIVER, {"spec": {"storageCapacity": False}})
    assert selected_node(scene) == "n1"


def test_a_shared_volume_takes_one_slot_and_keeps_it_while_attached(scene):
    scene.given(storage.csi_node("n1", 1), *storage.bound_pair("x"), *storage.bound_pair("y"))
    scene.given(node("n1"))
    scene.submit(*(pod(name, volumes=storage.mounts("x")) for name in "ab"))
    assert [scene.bound(name) for name in "ab"] == ["n1", "n1"]
    scene.given(storage.attachment("x", "n1"))
    scene.submit(pod("c", volumes=storage.mounts("y")))
    scene.pending("c", "1 node(s) exceed max volume count")

    for name in "ab":
        scene.api.delete("Pod", name)
    assert scene.placements() == {None: 1}
    scene.api.delete("VolumeAttachment", "x")
    assert scene.bound("c") == "n1"
