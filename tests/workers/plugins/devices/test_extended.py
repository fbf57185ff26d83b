"""Extended resources: through a device plugin where a node has one, and else through a claim."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.support.devices import device_class, offer
from tests.workers.engine.scene import Scene, edit, profile
from workers.engine import Failed
from workers.framework.points import Ready, Waiting
from workers.model import ServerVersion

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


def containers(*counts):
    """A count that ends in + is a sidecar's."""
    return [
        {"name": f"c{i}", "resources": {"requests": {GPU: int(str(count).rstrip("+"))}}}
        | ({"restartPolicy": "Always"} if str(count).endswith("+") else {})
        for i, count in enumerate(counts)
    ]


@pytest.mark.parametrize(
    ("minor", "init", "main", "requests", "mappings"),
    [
        (34, [1], [1], {0: 1, 1: 1}, {0: [0], 1: [1]}),
        (35, [1], [1], {1: 1}, {0: [1], 1: [1]}),
        (35, [2], [1, 1, 1], {1: 1, 2: 1, 3: 1}, {0: [1, 2], 1: [1], 2: [2], 3: [3]}),
        (35, [2, 4], [1], {1: 3, 2: 1}, {0: [1, 2], 1: [1, 2], 2: [2]}),
        (35, ["1+", 2, "1+"], [0], {0: 1, 1: 1, 2: 1}, {0: [0], 1: [1, 2], 2: [2]}),
    ],
    ids=["1.34", "borrows", "borrows several", "share the rest", "only from later sidecars"],
)
def test_init_containers_reuse_devices_since_1_35(minor, init, main, requests, mappings):
    """Containers, and the requests named after them, go by their positions."""
    scene = Scene(node("n"), offer("n", *"abcdef"), device_class(extendedResourceName=GPU))
    scene.engine.apply(ServerVersion.of(minor))
    listed = containers(*init, *main)
    spec = {"initContainers": listed[: len(init)], "containers": listed[len(init) :]}
    [status] = scene.one(edit(pod("p"), spec=spec)).writes
    [creation] = scene.engine.claim_writes(())

    def position(name):
        return int(name.split("-")[1])

    made = creation.patch["spec"]["devices"]["requests"]
    assert {position(each["name"]): each["exactly"]["count"] for each in made} == requests
    found = {}
    for each in status.patch["status"]["extendedResourceClaimStatus"]["requestMappings"]:
        found.setdefault(int(each["containerName"][1:]), []).append(position(each["requestName"]))
    assert {container: sorted(names) for container, names in found.items()} == mappings


def test_resource_scores_count_devices_since_1_35():
    resources = [{"name": GPU}, {"name": "cpu"}]
    args = {
        "NodeResourcesFit": {
            "scoringStrategy": {"type": "MostAllocated", "resources": resources[:1]}
        },
        "NodeResourcesBalancedAllocation": {"resources": resources},
    }
    scene = cluster(profile=profile(args))
    scene.add(node("large"), offer("large", *"abcd"))
    fit = {"plugin": 100, "driver": 0, "large": 0}
    assert scene.scores(wanting("p", 1), "NodeResourcesFit") == fit
    scene.engine.apply(ServerVersion.of(35))
    assert scene.scores(wanting("p", 1), "NodeResourcesFit") == fit | {"driver": 50, "large": 25}
    balance = scene.scores(wanting("p", 1), "NodeResourcesBalancedAllocation")
    assert balance == {"plugin": 50, "driver": 75, "large": 87}

    placed = scene.place(wanting("three", 3), wanting("full", 1), wanting("q", 1))
    assert placed[0].node == "large"
    assert {each.node for each in placed[1:]} == {"large", "plugin"}
    assert placed[1].ranking[0].scores["NodeResourcesFit"] == 100
