"""What replicas do when the API server forbids them something."""

import json

import pytest

from cluster.lab.sandbox import gangs, roles
from cluster.lab.sandbox.objects import node, pod
from tests.e2e.extender import Extender
from tests.e2e.scene import Scene


@pytest.fixture
def scene(sandbox):
    yield Scene(sandbox)
    roles.install(sandbox.api, sandbox.scheduler_name)


def refusals(replica):
    return replica.metrics().value("rest_client_requests_total", code="403")


def test_gangs_and_quotas_outlast_a_server_that_forbids_everything(scene):
    """With the roles withdrawn, the seconds after the restart last as long as the test needs."""
    sandbox, api = scene.sandbox, scene.api
    api.create_many([node("n", cpu=8), gangs.pod_group("pair", 2)])
    api.create(gangs.elastic_quota("default", max={"cpu": 1}))
    running = sandbox.start_berth()
    scene.submit(gangs.member("half", "pair"), pod("greedy", 2))

    def check(replica):
        scene.settle()
        scene.pending("half", reason="WaitingForGang")
        scene.pending("greedy", reason="QuotaExceeded")
        assert not [line for line in replica.log().splitlines() if is_emptied(line)]

    def is_emptied(line):
        return "counts as empty" in line or ("Going on without" in line and "forbidden" in line)

    check(running)
    roles.withdraw(api)
    sandbox.restart_apiserver()
    starting = sandbox.start_replica("starting")
    starting.wait_for(lambda: min(map(refusals, (running, starting))) > 50)
    roles.install(api, sandbox.scheduler_name)
    check(running)
    running.kill()
    check(starting)


def test_an_ignorable_extender_that_cannot_be_sent_nodes_blocks_no_pod(scene, tmp_path):
    sandbox, api = scene.sandbox, scene.api
    rules = api.get("ClusterRole", roles.ROLE)["rules"]
    for rule in rules:
        if "get" in rule["verbs"] and "nodes" in rule["resources"]:
            rule["resources"].remove("nodes")
    api.patch("ClusterRole", roles.ROLE, {"rules": rules})
    api.create_many([node("a"), node("b")])
    with Extender() as extender:
        strict = [{"name": "example.com/strict", "ignoredByScheduler": True}]
        extenders = [
            {"filterVerb": "filter", "ignorable": True},
            {"prioritizeVerb": "prioritize", "weight": 1},
            {"filterVerb": "filter", "managedResources": strict},
        ]
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "extenders": [each | {"urlPrefix": extender.url} for each in extenders],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        leader = sandbox.start_berth(args=[f"--config={tmp_path / 'config'}"])
        scene.submit(pod("plain"), pod("strict", resources={"example.com/strict": 1}))
        assert scene.bound("plain")
        assert "reading the objects to send to an extender" in leader.log()
        scene.pending("strict", "is forbidden", reason="SchedulerError")
