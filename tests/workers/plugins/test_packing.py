import pytest

from tests.world.objects import cards, job, nodes, quota
from tests.world.world import World
from workers.config import loads

FIT = "{pluginConfig: [{name: NodeResourcesFit, args: {%s}}]}"


def nodes_used(*things, **fields):
    world = World(*things, job("a/small", 8, cpu=4, **fields)).run()
    assert len(world.running("small")) == 8
    return len(set(world.running("small")))


@pytest.mark.parametrize(
    ("quotas", "used"), [([], 8), ([quota("a", {"cpu": "99"})], 8), ([quota("b", 8)], 2)]
)
def test_gpus_are_packed_only_where_they_are_shared_out(quotas, used):
    assert nodes_used(*nodes(8), *quotas) == used


def test_devices_from_claims_are_packed_too():
    devices = [cards(f"n{i}", 4) for i in range(8)]
    governed = quota("b", {"deviceclass/gpu": "8"})
    assert nodes_used(*nodes(8, gpu=0), *devices, governed, gpu=0, cards=1) == 2


@pytest.mark.parametrize(
    ("profile", "packs"),
    [
        ("{}", True),
        (FIT % "ignoredResources: [a/b]", True),
        ("{plugins: {score: {enabled: [{name: GPUFragmentation}]}}}", False),
        ("{plugins: {score: {enabled: [{name: ImageLocality, weight: 5}]}}}", False),
        ("{plugins: {score: {enabled: [{name: Packing}], disabled: [{name: '*'}]}}}", True),
        (FIT % "scoringStrategy: {type: MostAllocated}", False),
    ],
)
def test_a_profile_that_sets_its_own_scores_keeps_them(profile, packs):
    head = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration"
    [read] = loads(f"{head}\nprofiles: [{profile}]").config.profiles.values()
    assert ("Packing" in read.scores) == packs
