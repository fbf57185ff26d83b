import pytest

from cluster.lab.sandbox.objects import ZONE, node, pod
from tests.workers.engine.scene import (
    Scene,
    claim,
    csi_node,
    edit,
    mounting,
    on,
    storage_class,
    terminating,
    thing,
    volume,
)
from workers.model import SELECTED_NODE
from workers.plugins import Failure, Ready, Waiting
from workers.plugins.volumes.storage import BindVolume, SelectNode

USER = pod("p", volumes=mounting("c"))
NO_VOLUME = "node(s) didn't find available persistent volumes to bind"
STATIC = storage_class(provisioner="kubernetes.io/no-provisioner")
TRACKED = thing("CSIDriver", "csi.example", spec={"storageCapacity": True})
WAITING = Waiting(
    'provisioner "csi.example" to make a volume for persistentvolumeclaim "c"',
    span="bind volumes",
    plugin="VolumeBinding",
)


def failure(problem):
    return Failure(f'running PreBind plugin "VolumeBinding": binding volumes: {problem}')


def capacity(size):
    topology = {"matchLabels": {ZONE: "a"}}
    fields = {"storageClassName": "fast", "nodeTopology": topology, "capacity": size}
    return thing("CSIStorageCapacity", "pool", **fields)


def scene_with(*objects):
    return Scene(node("a", zone="a"), node("b", zone="b"), *objects)


def selected(name, node_name):
    return edit(claim(name), metadata={"annotations": {SELECTED_NODE: node_name}})


@pytest.mark.parametrize(
    ("objects", "rejected", "reason"),
    [
        ([], "ab", 'persistentvolumeclaim "c" not found'),
        ([claim("c")], "ab", "pod has unbound immediate PersistentVolumeClaims"),
        ([terminating(claim("c", volume="v"))], "ab", '"c" is being deleted'),
        ([claim("c", volume="v"), volume("v", host="a")], "b", "PersistentVolume's node affinity"),
        ([claim("c", volume="v"), volume("v", labels={ZONE: "a__c"})], "b", "volume zone"),
        ([claim("c"), STATIC, volume("v", host="a")], "b", NO_VOLUME),
        ([claim("c", "2Gi"), STATIC, volume("v", host="a")], "ab", NO_VOLUME),
        ([claim("c"), storage_class()], "", ""),
        ([selected("c", "a"), storage_class()], "b", NO_VOLUME),
        ([claim("c"), storage_class(), TRACKED, capacity("1Gi")], "b", "enough free storage"),
        ([claim("c"), storage_class(), TRACKED, capacity("1Mi")], "ab", "enough free storage"),
        ([claim("c"), storage_class(), csi_node("a", 0)], "a", "exceed max volume count"),
        (
            [
                claim("c", volume="v", mode="ReadWriteOncePod"),
                volume("v"),
                on("a", "e", volumes=mounting("c")),
            ],
            "ab",
            "ReadWriteOncePod access mode already in-use",
        ),
    ],
)
def test_claims(objects, rejected, reason):
    reasons = scene_with(*objects).reasons(USER)
    assert reasons.keys() == set(rejected)
    assert all(reason in each for each in reasons.values())


@pytest.mark.parametrize(("read_only", "rejected"), [(True, set()), (False, {"a"})])
def test_an_inline_disk_is_shared_only_by_readers(read_only, rejected):
    disk = [{"name": "d", "gcePersistentDisk": {"pdName": "x", "readOnly": read_only}}]
    assert scene_with(on("a", "e", volumes=disk)).reasons(pod("p", volumes=disk)).keys() == rejected


def test_an_ephemeral_volume_needs_a_claim_that_the_pod_owns():
    incoming = pod("p", volumes=[{"name": "tmp", "ephemeral": {}}])
    scene = scene_with(storage_class())
    assert "waiting for ephemeral volume controller" in scene.reasons(incoming)["a"]
    scene.add(claim("p-tmp"))
    assert "pod is not owner" in scene.reasons(incoming)["a"]
    owners = [{"uid": "default/p", "controller": True}]
    scene.add(edit(claim("p-tmp"), metadata={"ownerReferences": owners}))
    assert scene.reasons(incoming) == {}


def test_a_shared_volume_takes_one_slot_until_it_is_detached():
    storage = claim("x", volume="x"), volume("x"), claim("y", volume="y"), volume("y")
    scene = Scene(node("n"), csi_node("n", 1), *storage)
    a, b, c = (pod(name, volumes=mounting(used)) for name, used in ("ax", "bx", "cy"))
    assert scene.nodes(a, b, c) == ["n", "n", None]
    spec = {"attacher": "csi.example", "nodeName": "n", "source": {"persistentVolumeName": "x"}}
    scene.add(attachment := thing("VolumeAttachment", "va", spec=spec))
    scene.delete(a)
    scene.delete(b)
    assert scene.woken() == []
    scene.delete(attachment)
    assert scene.woken() == ["c"]


def test_the_smallest_volume_is_held_for_one_claim_until_its_pod_is_released():
    volumes = volume("big", "9Gi"), volume("small", "2Gi")
    scene = Scene(node("n"), STATIC, *volumes, *map(claim, "xyz"))
    first, second, third = scene.place(*(pod(name, volumes=mounting(name)) for name in "xyz"))
    [write] = first.writes
    assert isinstance(write, BindVolume)
    assert (write.volume.name, second.writes[0].volume.name) == ("small", "big")
    assert NO_VOLUME in third.message
    scene.engine.release(first.pod.uid)
    assert scene.woken() == ["z"]


@pytest.mark.parametrize(
    ("events", "progress"),
    [
        ([], WAITING),
        ([claim("c")], WAITING),  # the write has not come back through the watch yet
        ([selected("c", "n")], WAITING),
        ([claim("c", volume="v")], WAITING),
        ([claim("c", volume="v"), volume("v")], Ready()),
        ([selected("c", "n"), claim("c")], failure('provisioning failed for PVC "c"')),
        (
            [edit(claim("c"), metadata={"uid": "another"})],
            failure('persistentvolumeclaim "c" was deleted'),
        ),
    ],
)
def test_provisioning(events, progress):
    scene = Scene(node("n"), storage_class(), claim("c"))
    placed = scene.one(USER)
    assert placed.writes == (SelectNode(scene.engine.get(claim("c")["kind"], "default/c"), "n"),)
    scene.add(*events)
    assert scene.engine.pre_bind(placed.pod.uid) == progress


def test_a_volume_provisioned_out_of_reach_fails_the_recheck():
    scene = Scene(node("n"), storage_class(), claim("c"))
    uid = scene.one(USER).pod.uid
    assert scene.engine.recheck(uid) is None
    scene.add(claim("c", volume="v"), volume("v", host="elsewhere"))
    assert scene.engine.recheck(uid) == "node(s) didn't match PersistentVolume's node affinity"


def test_one_of_two_pods_that_share_a_claim_writes_and_the_other_does_not_wait_in_vain():
    scene = scene_with(storage_class(), claim("c"))
    first, second = scene.place(USER, pod("q", volumes=mounting("c")))
    assert (second.node, second.waits, second.writes) == (first.node, True, ())
    assert scene.engine.pre_bind(second.pod.uid) == WAITING
    scene.engine.release(first.pod.uid)
    assert "gave up" in scene.engine.pre_bind(second.pod.uid).message


def test_a_pod_whose_node_is_gone_no_longer_holds_an_exclusive_claim():
    exclusive = claim("c", volume="v", mode="ReadWriteOncePod")
    scene = scene_with(exclusive, volume("v"), on("a", "e", volumes=mounting("c")))
    assert scene.nodes(USER) == [None]
    scene.delete(node("a"))
    assert scene.woken() == ["p"]
    assert scene.nodes(USER) == ["b"]


def test_a_nominated_pod_holds_its_exclusive_claim_on_its_node():
    nominee = edit(pod("e", volumes=mounting("c")), status={"nominatedNodeName": "a"})
    scene = scene_with(claim("c", volume="v", mode="ReadWriteOncePod"), volume("v"), nominee)
    reasons = scene.reasons(USER)
    assert reasons.keys() == {"a"}
    assert "already in-use" in reasons["a"]
