"""Outages, choosing nodes by label, and finding how many nodes to add."""

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.queues import queue, team
from tests.support.simulate import placements, refusal, run, running, simulate, stream, workload

NODES = [
    o.node("a1", zone="a", labels={"spot": ""}),
    o.node("b1", zone="b"),
    o.node("b2", zone="b", labels={"spot": ""}),
    o.node("c1", zone="c"),
]
ZONE_B = f"{o.ZONE}=b"


def web(*nodes, **fields):
    labels = {"app": "web"}
    return [running(f"web-{n}", n, 1, "ReplicaSet/web", labels=labels, **fields) for n in nodes]


@pytest.mark.parametrize("flag", ["--remove-nodes", "--fail-nodes"])
@pytest.mark.parametrize(
    ("written", "chosen"),
    [
        ("b1", "b1"),
        ("[!b]*", "a1 c1"),
        (ZONE_B, "b1 b2"),
        (f"{o.ZONE}!=b", "a1 c1"),
        (f"{o.ZONE} in (a, b),!spot", "b1"),
        (f"spot, {o.ZONE} notin (a)", "b2"),
    ],
)
def test_nodes_are_chosen_by_name_glob_or_selector(flag, written, chosen):
    answer = simulate(*NODES, *web("a1", "b1", "b2", "c1"), args=(flag, written))
    assert [pod["moved_from"] for pod in answer["pods"]] == chosen.split()


def test_a_selector_that_matches_nothing_is_refused():
    assert f'did you mean "{ZONE_B}"' in refusal(*NODES, args=("--fail-nodes", f"{ZONE_B}b"))
    assert "no node matches" in refusal(*NODES, args=("--fail-nodes", "spot in ("))


def test_a_failed_zone_still_counts_as_a_spread_domain():
    pods = web("a1", "b1", "c1", topologySpreadConstraints=[o.spread({"app": "web"})])
    removed = simulate(*NODES, *pods, args=("--remove-nodes", ZONE_B))
    assert removed["pods"][0]["node"] in ("a1", "c1")
    assert removed["notes"][-1].endswith("--fail-nodes leaves 1 pod pending")

    failed = run("-", "--fail-nodes", ZONE_B, "--check", input=stream([*NODES, *pods]))
    assert failed.exit_code == 1
    assert "2 node(s) didn't match pod topology spread constraints" in failed.stdout
    assert "Unreachable, and not counted: b1, b2" in failed.stdout


def test_an_outage_says_which_pods_would_not_move_by_themselves():
    pods = [
        running("db-0", "b1", 1, "StatefulSet/db"),
        running("bare", "b1", 1),
        running("logs-x", "b1", 1, "DaemonSet/logs"),
        *web("b2", tolerations=[{"operator": "Exists"}]),
    ]
    answer = simulate(*NODES, *pods, args=("--fail-nodes", ZONE_B))
    assert {pod["name"] for pod in answer["pods"]} == {"db-0", "bare"}
    assert {pod["node"] for pod in answer["pods"]} <= {"a1", "c1"}
    assert {pod["name"] for pod in answer["down"]} == {"db-0", "bare", "web-b2"}


def test_an_evicted_pod_still_repels_its_replacement():
    pods = web("a1", "b1", "c1", affinity=o.pod_anti_affinity({"app": "web"}, o.ZONE))
    assert placements(*NODES, *pods, args=("--remove-nodes", "b1")) == {"web-b1": "b2"}
    assert placements(*NODES, *pods, args=("--fail-nodes", "b1")) == {"web-b1": None}


@pytest.mark.parametrize(("replicas", "copies"), [(3, 0), (4, 1), (9, 2), (10, 3), (40, 13)])
def test_auto_finds_the_fewest_copies(replicas, copies):
    # The daemon leaves room for three pods a node.
    world = [o.node("n1", 4), workload("DaemonSet", o.pod("agent", 1))]
    answer = simulate(
        *world, o.deployment(o.pod("web", 1), replicas), args=("--add-nodes", "n1=auto")
    )
    assert answer["auto"] == {"copies": {"n1": copies}, "unhelped": []}
    assert len(answer["nodes"]) == 1 + copies
    assert all(pod["node"] for pod in answer["pods"])


def test_auto_names_the_pods_that_no_number_would_help():
    world = [o.node("n1", 4), o.pod("huge", 5), o.deployment(o.pod("web", 2), 5)]
    result = run("-", "--add-nodes", "n1=auto", "--check", input=stream(world))
    assert result.exit_code == 1
    assert (
        "Add 2 nodes like n1.\nNo number of nodes like n1 would help default/huge." in result.stdout
    )


def test_auto_adds_a_node_rather_than_lose_a_pod_to_preemption():
    urgent = o.pod("urgent", 4, priorityClassName="system-cluster-critical")
    answer = simulate(o.node("n1"), running("bare", "n1"), urgent, args=("--add-nodes", "n1=auto"))
    assert (answer["auto"]["copies"], answer["preempted"]) == ({"n1": 1}, [])


def test_copies_of_a_selection_are_dealt_over_its_zones():
    answer = simulate(*NODES, args=("--add-nodes", f"{o.ZONE}!=c=3"))
    added = [node["name"] for node in answer["nodes"] if "new" in node["name"]]
    assert added == ["a1-new-1", "a1-new-2", "b1-new-1"]


@pytest.mark.parametrize(
    ("rules", "copies"),
    [
        # Each zone needs three nodes, and b has two.
        ({"topologySpreadConstraints": [o.spread({"app": "web"})]}, {"a1": 2, "b1": 1, "c1": 2}),
        ({"nodeSelector": {o.ZONE: "c"}}, {"a1": 0, "b1": 0, "c1": 8}),
        ({}, {"a1": 2, "b1": 2, "c1": 1}),
    ],
)
def test_auto_adds_to_each_zone_what_it_needs(rules, copies):
    web = o.deployment(o.pod("web", 4, **rules), 9)
    answer = simulate(*NODES, web, args=("--add-nodes", "kubernetes.io/os=linux=auto"))
    assert answer["auto"] == {"copies": copies, "unhelped": []}


@pytest.mark.parametrize(
    ("kind", "api", "spec"),
    [
        ("ResourceQuota", "v1", {"hard": {"requests.cpu": 20}}),
        ("ElasticQuota", "scheduling.x-k8s.io/v1alpha1", {"min": {"cpu": 20}}),
        ("Queue", "scheduling.volcano.sh/v1beta1", {"capability": {"cpu": 20}}),
    ],
)
def test_auto_says_when_a_quota_and_not_the_nodes_is_the_limit(kind, api, spec):
    limit = {"apiVersion": api, "kind": kind, "metadata": {"name": "team"}, "spec": spec}
    notes = {"scheduling.volcano.sh/queue-name": "team"}
    namespace = {"kind": "Namespace", "metadata": {"name": "default", "annotations": notes}}
    world = [o.node("n1", 4), limit, namespace, o.deployment(o.pod("web", 4), 17), o.pod("huge", 5)]
    said = run("-", "--add-nodes", "n1=auto", input=stream(world)).stdout
    assert "Add 4 nodes like n1.\nQuotas or queues, not nodes, are the limit for 12 pods" in said
    assert "you would have to add 16 nodes like n1 in all." in said
    assert "No number of nodes like n1 would help default/huge." in said


def test_auto_adds_the_nodes_that_cover_other_queues_guarantees():
    queues = [queue("ours"), queue("idle", guarantee={"cpu": 20}), team("default", "ours")]
    answer = simulate(o.node("n1", 4), *queues, o.pod("p", 4), args=("--add-nodes", "n1=auto"))
    assert answer["auto"] == {"copies": {"n1": 5}, "unhelped": []}


def test_auto_does_not_blame_queues_for_the_order_in_which_they_place_pods():
    def tied(name, namespace, cpu):
        return o.pod(name, cpu, namespace=namespace, nodeSelector={o.HOSTNAME: "n1"})

    world = [o.node("n1", 4), queue("a", {"cpu": 4}), queue("b"), team("a"), team("b")]
    world += [o.node("n2", 4), running("busy", "n2", 4, namespace="b")]
    pods = [tied("small-1", "b", 2), tied("small-2", "b", 2), tied("large", "a", 4)]
    answer = simulate(*world, *pods, args=("--add-nodes", "n1=auto"))
    assert answer["auto"] == {"copies": {"n1": 0}, "unhelped": ["b/small-1", "b/small-2"]}
