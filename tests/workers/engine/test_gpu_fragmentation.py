import math
import random

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.workers.engine.scene import Scene, profile
from workers.plugins.pod_shapes import PodShapes

GPU = "nvidia.com/gpu"
NAME = "GPUFragmentation"


def scene_of(*objects, **args):
    return Scene(*objects, profile=profile({NAME: args}, scores={NAME: 1}))


def job(name, gpus, cpu=1, memory=1, resource=GPU, **spec):
    return pod(name, cpu, f"{memory}Gi", resources={resource: gpus}, **spec)


@pytest.mark.parametrize("resource", [GPU, "amd.com/gpu"])
def test_small_pods_share_a_node_and_leave_the_others_whole(resource):
    nodes = [node(f"n{i}", 64, resources={resource: 8}) for i in range(4)]
    small = [job(f"small-{i}", 1, resource=resource) for i in range(8)]
    large = [job(f"large-{i}", 8, resource=resource) for i in range(3)]
    placed = scene_of(*nodes, resource=resource).nodes(*small, *large)
    assert len(set(placed[:8])) == 1 and None not in placed


def test_a_pod_without_gpus_keeps_off_the_cpu_that_gpus_need():
    scene = scene_of(node("gpu", 8, resources={GPU: 2}), node("plain", 8), job("waiting", 1, cpu=4))
    assert scene.scores(pod("web", 6), NAME) == {"gpu": 11, "plain": 50}


@pytest.mark.parametrize("seed", range(5))
def test_scores_follow_the_formula_here_and_on_a_worker(seed):
    dice = random.Random(seed)
    rooms = {f"n{i}": [dice.randint(8, 20), dice.randint(8, 20), i % 9] for i in range(30)}
    sizes = [(dice.randint(1, 8), dice.randint(1, 8), dice.choice((1, 2, 4))) for _ in range(20)]
    nodes = [node(n, cpu, f"{gi}Gi", resources={GPU: g}) for n, (cpu, gi, g) in rooms.items()]
    pods = [job(f"p{i}", gpus, cpu, gi) for i, (cpu, gi, gpus) in enumerate(sizes)]

    def stranded(room):
        lost = sum(size[2] for size in sizes if any(map(int.__gt__, size, room)))
        return room[2] * lost / sum(size[2] for size in sizes)

    decisions = scene_of(*nodes).place(*pods)
    for size, decision in zip(sizes, decisions, strict=True):
        before = rooms[decision.node]
        rooms[decision.node] = after = list(map(int.__sub__, before, size))
        expected = int(100 / (1 + math.exp(stranded(after) - stranded(before))))
        assert decision.ranking[0].scores[NAME] == expected
    assert [d.node for d in scene_of(*nodes).place_by_worker(*pods)] == [d.node for d in decisions]


def test_the_mix_is_kept_until_many_pods_have_changed():
    scene = scene_of(*(job(f"p{i}", 1) for i in range(20)))
    shapes = scene.engine.state.cluster.index(PodShapes)
    first = shapes.mix(GPU)
    scene.add(job("large", 8))
    assert shapes.mix(GPU) == first
    for i in range(10):
        scene.delete(job(f"p{i}", 1))
    assert [(shape.devices, shape.weight) for shape in shapes.mix(GPU)] == [(1, 10), (8, 8)]
