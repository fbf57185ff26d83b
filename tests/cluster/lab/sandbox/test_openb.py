"""The trace reader, on files as editors and spreadsheets save them."""

import pytest

from cluster.lab.sandbox import openb
from cluster.lab.sandbox.errors import InputError

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn0,32000,1024,0,\nn1,96000,2048,8,V100\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np0,500,64,1,460,T4|V100\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "list.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        NODES,
        NODES.encode("utf-16"),
        NODES.encode("utf-8-sig"),
        NODES.replace("\n", "\r\n"),
        NODES.replace(",", ";"),
        NODES.replace(",", ", "),
        NODES.replace("cpu_milli", "CPU Milli"),
        NODES.replace("96000", "96000.0"),
        NODES.replace("96000", "9.6E+04"),
        f"My cluster\n\n{NODES},,,,\n",
    ],
)
def test_nodes(saved, content):
    plain, gpu = openb.read_nodes(saved(content))
    assert plain["status"]["allocatable"] == {"cpu": "32000m", "memory": "1024Mi", "pods": "110"}
    assert gpu["status"]["allocatable"]["cpu"] == "96000m"
    assert gpu["status"]["allocatable"]["nvidia.com/gpu"] == "8"
    assert gpu["metadata"]["labels"]["nvidia.com/gpu.product"] == "V100"


def test_a_pod_takes_whole_gpus_of_the_models_that_it_names(saved):
    [pod] = openb.read_pods(saved(PODS))
    requests = pod["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": "500m", "memory": "64Mi", "nvidia.com/gpu": "1"}
    assert "'operator': 'In', 'values': ['T4', 'V100']" in str(pod["spec"]["affinity"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PODS, "has no column sn, gpu, model"),
        ("", "has no column sn"),
        (NODES.splitlines()[0], "has no rows"),
        (NODES.replace("96000", "96.000"), "line 3: cpu_milli is '96.000'"),
        (NODES.replace("96000", '"96,000"'), "line 3: cpu_milli is '96,000'"),
        (NODES.replace("96000", "96,000"), "line 3: 6 fields under a header of 5"),
        (NODES.replace("96000", "-1"), "line 3: cpu_milli is '-1'"),
        (NODES.replace("96000", "9e99"), "line 3: cpu_milli is '9e99'"),
        (NODES.replace("n1", "n0"), "line 3: sn is 'n0', not unique"),
        (NODES.replace("n1", "\x1b[2J"), r"line 3: sn is '\x1b[2J'"),
        (NODES.replace("V100", "Tesla V100"), "line 3: model is 'Tesla V100'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(saved, content, message):
    with pytest.raises(InputError) as refused:
        openb.read_nodes(saved(content))
    assert message in str(refused.value)
