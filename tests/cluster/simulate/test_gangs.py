"""PodGroups, ElasticQuotas and Topologies in the input, and what is said about their pods."""

import json
from collections import Counter

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.gangs import elastic_quota, member, pod_group
from tests.deploy.chart import DEPLOY
from tests.support.simulate import placements, refusal, run, simulate, stored, stream
from tests.workers.engine.scene import edit

TWO_TEAMS = [DEPLOY / "examples" / name for name in ("gpu-node.yaml", "two-teams.yaml")]
NODES = [o.node("n1"), o.node("n2")]


def members(count, group="g", cpu=4, **fields):
    return [member(f"{group}{i}", group, cpu, **fields) for i in range(count)]


def volcano(count):
    annotations = {"scheduling.k8s.io/group-name": "g"}
    pods = [edit(o.pod(f"g{i}", 4), metadata={"annotations": annotations}) for i in range(count)]
    return [pod_group("g", count) | {"apiVersion": "scheduling.volcano.sh/v1beta1"}, *pods]


def kubernetes(count, **spec):
    spec |= {"schedulingPolicy": {"gang": {"minCount": count}}, "disruptionMode": {"all": {}}}
    pods = [o.pod(f"g{i}", 4, schedulingGroup={"podGroupName": "g"}) for i in range(count)]
    return [pod_group("g", 0) | {"apiVersion": "scheduling.k8s.io/v1beta1", "spec": spec}, *pods]


def scheduler_plugins(count):
    return [pod_group("g", count), *members(count)]


def explained(*objects):
    return " ".join(run("-", "--explain", input=stream(objects)).stdout.split())


@pytest.mark.parametrize("gang", [scheduler_plugins, volcano, kubernetes])
def test_each_format_is_all_or_nothing(gang):
    assert set(placements(*NODES, *gang(2)).values()) == {"n1", "n2"}
    assert set(placements(*NODES, *gang(3)).values()) == {None}


def test_a_group_of_another_format_does_not_count():
    result = simulate(*NODES, volcano(3)[0], *members(3))
    assert sum(bool(pod["node"]) for pod in result["pods"]) == 2
    assert result["unchecked"][0]["subject"] == "default/g"


def test_a_misspelt_field_is_an_error():
    assert 'did you mean "minMember"' in refusal(pod_group("g", 1) | {"spec": {"minMembers": 3}})
    assert "spec.max.cpu" in refusal(elastic_quota("default", max={"cpu": "lots"}))


def test_members_that_have_succeeded_count_while_their_run_goes_on():
    done = stored(member("done", "g", nodeName="n1")) | {"status": {"phase": "Succeeded"}}
    beside = stored(member("beside", "g", nodeName="n1"))
    assert placements(*NODES, pod_group("g", 3), done, beside, *members(1))["g0"]
    assert not any(placements(*NODES, pod_group("g", 3), done, *members(2)).values())


def test_a_topology_gives_the_wider_level():
    topology = {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Topology",
        "metadata": {"name": "racks"},
        "spec": {"levels": [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]},
    }
    nodes = [o.node(block, labels={"block": block, "rack": "1"}) for block in "ab"]
    required = {"annotations": {"kueue.x-k8s.io/podset-required-topology": "rack"}}
    gang = [pod_group("g", 2), *(edit(pod, metadata=required) for pod in members(2))]
    assert set(placements(*nodes, *gang).values()) == {"a", "b"}
    assert set(placements(*nodes, *gang, topology).values()) == {None}


def test_a_guaranteed_pod_evicts_a_borrowing_gang_whole():
    quotas = [elastic_quota(team, {"cpu": 4}) for team in ("default", "b")]
    running = [stored(member(f"on-{n}", "g", 4, nodeName=n)) for n in ("n1", "n2")]
    result = simulate(*NODES, *quotas, pod_group("g", 2), *running, o.pod("p", 4, namespace="b"))
    victims = {victim["name"]: victim["node"] for victim in result["preempted"]}
    assert victims == {"on-n1": "n1", "on-n2": "n2"}
    assert result["pods"][0]["node"]


@pytest.mark.parametrize(("policy", "evicted"), [("PreemptLowerPriority", 2), ("Never", 0)])
def test_kubernetes_groups_preempt_by_their_own_class_and_policy(policy, evicted):
    running = [stored(o.pod(f"on-{n}", 4, nodeName=n)) for n in ("n1", "n2")]
    gang = kubernetes(2, priorityClassName="high", preemptionPolicy=policy)
    result = simulate(*NODES, o.priority_class("high", 9), *running, *gang)
    assert len(result["preempted"]) == sum(bool(pod["node"]) for pod in result["pods"]) == evicted


def test_a_part_of_a_composite_group_is_refused():
    [pod] = simulate(*NODES, *kubernetes(1, parentCompositePodGroupName="all"))["pods"]
    assert pod["message"].endswith("spec.parentCompositePodGroupName: not supported")


def test_auto_adds_the_nodes_for_a_whole_gang():
    result = simulate(NODES[0], *scheduler_plugins(6), args=["--add-nodes", "n1=auto"])
    assert result["auto"] == {"copies": {"n1": 5}, "unhelped": []}


def test_one_of_the_examples_two_teams_starts_and_the_other_holds_nothing():
    pods = json.loads(run(*TWO_TEAMS, "--add-nodes", "gpu=11", "--json").stdout)["pods"]
    assert Counter(pod["namespace"] for pod in pods if pod["node"]) == {"team-a": 8}
    text = run(*TWO_TEAMS, "--add-nodes", "gpu=11", "--explain").stdout
    assert "Borrowing nvidia.com/gpu: team-a 16." in text and "fits now" not in text


@pytest.mark.parametrize(
    ("gang", "said"),
    [
        (scheduler_plugins(3), "Smallest change Add a node with"),
        ([pod_group("g", 3), *members(1)], "It is short of 2 pods"),
        ([pod_group("other", 1), *members(1)], "waiting for PodGroup default/g to exist"),
        (
            [o.pod("p", schedulingGates=[{"name": "a.example/b"}])],
            "waiting for its scheduling gates",
        ),
    ],
)
def test_a_pod_that_would_fit_alone_is_not_said_to_fit(gang, said):
    text = explained(*NODES, *gang)
    assert said in text and "can take it" not in text
    assert "fits now" not in str(simulate(*NODES, *gang, args=["--explain"]))


def test_a_gang_of_unlike_pods_has_its_message_once():
    gang = scheduler_plugins(3)
    gang[-1]["spec"]["tolerations"] = [{"key": "launcher", "operator": "Exists"}]
    assert explained(*NODES, *gang).count("needs 3 pods placed") == 1
