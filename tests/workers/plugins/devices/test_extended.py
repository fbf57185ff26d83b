"""Extended resources: through a device plugin where a node has one, and else through a claim."""

from cluster.lab.sandbox.objects import node, pod
from tests.support.devices import device_class, offer
from tests.workers.engine.scene import Scene, edit, profile
from workers.engine import Failed
from workers.framework.points import Ready, Waiting

GPU = "example.com/gpu"


def wanting(name, count, **spec):
    made = pod(name, **spec)
    made["spec"]["containers"][0]["resources"] = {"requests": {GPU: count}}
    return made


def cluster(**options):
    plugin = node("plugin")
    plugin["status"]["allocatable"][GPU] = "1"
    driver = (node("driver"), offer("driver", "a", "b"))
    return Scene(plugin, *driver, device_class(extendedResourceName=GPU), **options)


def test_each_node_serves_the_resource_its_own_way():
    scene = cluster()
    two, one, none = scene.place(wanting("two", 2), wanting("one", 1), wanting("none", 1))
    assert (two.node, one.node, one.writes, one.waits) == ("driver", "plugin", (), False)
    assert f"1 Insufficient {GPU}, 1 cannot allocate all claims" in none.message

    [creation] = scene.engine.claim_writes(())
    made = edit(dict(creation.patch), metadata={"uid": "new"})
    scene.add(made)
    [write] = scene.engine.claim_writes([creation.claim.key])
    assert [use.device[2] for use in write.takes] == ["a", "b"]
    scene.add(edit(made, **write.patch))
    assert isinstance(scene.engine.pre_bind("default/two"), Waiting)
    scene.add(edit(wanting("two", 2), **two.writes[0].patch))
    assert isinstance(scene.engine.pre_bind("default/two"), Ready)


def test_preemption_still_frees_an_advertised_resource():
    scene = cluster()
    scene.add(wanting("low", 1, nodeName="plugin"), offer("driver"))
    assert [victim.name for victim in scene.one(wanting("high", 1, priority=9)).victims] == ["low"]


def test_a_new_class_wakes_the_pod():
    scene = Scene(node("driver"), offer("driver", "a"))
    assert f"Insufficient {GPU}" in scene.one(wanting("p", 1)).message
    scene.add(device_class(extendedResourceName=GPU))
    assert scene.woken() == ["p"]


def test_a_profile_that_cannot_allocate_safely_does_not_try():
    failed = cluster(profile=profile(pre_bind=())).one(wanting("p", 1))
    assert isinstance(failed, Failed)
    assert "disables DynamicResources" in failed.message
