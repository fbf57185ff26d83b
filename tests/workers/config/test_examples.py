"""The configurations in the docs and in deploy/examples do what their text says."""

import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from cluster.lab.sandbox import objects as o
from tests.support.simulate import placements, simulate
from workers.config import load

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "deploy" / "examples"
HEADER = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}


def yaml_block(page):
    return re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.yaml").write_text(text)
        assert load(tmp_path / "config.yaml").warnings == []
        return "--config", tmp_path / "config.yaml"

    return write


GPU = "nvidia.com/gpu"
GPU_NODES = [o.node(f"n{n}", 64, "256Gi", zone="abc"[n % 3], resources={GPU: 8}) for n in range(12)]


@pytest.mark.parametrize(
    ("profile", "pod", "per_node"),
    [
        ("berth-packing", {"resources": {GPU: 1}}, [8, 8]),
        ("berth-packing", {"cpu": 16}, [4, 4, 4, 4]),
        ("berth", {"resources": {GPU: 1}}, [1] * 8 + [2] * 4),
    ],
)
def test_the_packing_profile_packs_and_the_plain_one_spreads(config, profile, pod, per_node):
    train = o.deployment(o.pod("train", scheduler=profile, **pod), 16)
    answer = placements(*GPU_NODES, train, args=config(yaml_block("configuration-file.md")))
    assert None not in answer.values()
    assert sorted(Counter(answer.values()).values()) == per_node


def test_the_node_pool_example_keeps_the_web_example_in_the_pool(config):
    values = yaml.safe_load((EXAMPLES / "node-pool.yaml").read_text())
    world = [
        o.node("in", labels={"pool": "berth"}),
        o.node("out"),
        (EXAMPLES / "web.yaml").read_text(),
    ]
    assert set(placements(*world).values()) == {"in", "out"}
    answer = placements(*world, args=config(yaml.safe_dump(HEADER | values["config"])))
    assert list(answer.values()) == ["in"] * 20


def test_the_short_node_is_as_the_docs_describe_it():
    selector = {o.HOSTNAME: "n1", "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    answer = simulate(yaml_block("simulate.md"), o.pod("p", nodeSelector=selector))
    assert answer["pods"][0]["node"] == "n1"
    assert answer["nodes"][0]["allocatable"] == {"cpu": "4", "memory": "16Gi", "pods": "110"}


def test_the_gpu_packing_example_leaves_whole_nodes_for_large_pods(config):
    values = yaml.safe_load((EXAMPLES / "gpu-packing.yaml").read_text())
    small = o.deployment(o.pod("small", resources={GPU: 1}), 16)
    large = o.deployment(o.pod("large", resources={GPU: 8}), 10)
    assert None in placements(*GPU_NODES, small, large).values()
    packed = config(yaml.safe_dump(HEADER | values["config"]))
    assert None not in placements(*GPU_NODES, small, large, args=packed).values()
