import json
from importlib.resources import files

import pytest
import yaml

from cluster.kube import pod_decoding
from workers.model import parse

POD = yaml.safe_load(files("cluster.lab.bench").joinpath("running_pod.yaml").read_text())
POD["metadata"]["resourceVersion"] = "7"


def both_ways(pod):
    """As a watch's object, and as a list's item."""
    event = json.dumps({"type": "MODIFIED", "object": pod}).encode()
    page = json.dumps({"metadata": {}, "items": [pod]}).encode()
    (item,) = pod_decoding.decode_page(page)["items"]
    return [pod_decoding.decode_event(event)["object"], pod_decoding.decode_item(item)]


def test_a_pod_is_read_as_the_model_reads_it():
    assert both_ways(POD) == 2 * [parse("Pod", POD)]


@pytest.mark.parametrize(
    "spec", [{"nodeSelector": None}, {"priority": "high"}, {"overhead": {"cpu": "plenty"}}]
)
def test_an_unusual_pod_is_left_whole_for_the_lenient_reader(spec):
    pod = POD | {"spec": POD["spec"] | spec}
    assert both_ways(pod) == [pod, pod]


@pytest.mark.parametrize("change", ["DELETED", "BOOKMARK", "ERROR"])
def test_only_an_addition_or_a_change_becomes_a_pod(change):
    event = {"type": change, "object": POD}
    assert pod_decoding.decode_event(json.dumps(event).encode()) == event
