"""What `berth explain`, the status page and `berth simulate --live` say about gangs and quotas."""

import json
from urllib.request import urlopen

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.gangs import elastic_quota, member, pod_group

SAID = {
    "default/large-0": "PodGroup default/large needs 2 pods placed together, and only 1 would fit",
    "default/early": "It is short of 2 pods",
    "default/orphan": "waiting for PodGroup default/missing to exist",
    "team/greedy": "ElasticQuota team/team uses 0 cpu",
}


@pytest.fixture(scope="module")
def cluster(module_sandbox):
    api = module_sandbox.api
    api.create(o.namespace("team"))
    api.create_many(
        [
            o.node("n1", 4),
            pod_group("large", 2),
            member("large-0", "large", 3),
            member("large-1", "large", 3),
            pod_group("few", 3),
            member("early", "few"),
            member("orphan", "missing"),
            elastic_quota("team", max={"cpu": 1}),
            o.pod("greedy", 2, namespace="team"),
        ]
    )
    module_sandbox.start_berth()
    for key in SAID:
        namespace, name = key.split("/")
        module_sandbox.wait_unschedulable(name, namespace)
    return module_sandbox


def berth(cluster, *args):
    line = [*args, "--json", f"--kubeconfig={cluster.replica_kubeconfig}"]
    return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)


@pytest.mark.parametrize("key", SAID)
def test_a_pod_that_would_fit_alone_is_told_what_holds_it(cluster, key):
    explanation = berth(cluster, "explain", key)["explanation"]
    with urlopen(f"{cluster.leader().ui_url.rstrip('/')}/api/explain?pod={key}") as page:
        sections = json.load(page)["sections"]
    for answer in (str(explanation), str(sections)):
        assert SAID[key].lower() in answer.lower()
        assert "fits now" not in answer and "can take it" not in answer


def test_a_live_simulation_follows_the_groups_and_the_quota(cluster):
    pods = berth(cluster, "simulate", "--add-nodes", "n1=1")["pods"]
    assert {pod["name"] for pod in pods if pod["node"]} == {"large-0", "large-1"}
