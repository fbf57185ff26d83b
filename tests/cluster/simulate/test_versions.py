"""Whose scheduling rules `berth simulate` follows."""

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.support.simulate import placements, refusal, run, running, stream


def version(text):
    return ["--kubernetes-version", text]


def test_the_flag_chooses_the_rules():
    shrinking = running("shrinking", "n", None)
    shrinking["spec"]["resources"] = {"requests": {"cpu": "1"}}
    shrinking["status"] = {"resources": {"requests": {"cpu": "3"}}}
    cluster = [node("n", 4), shrinking, pod("p", 3)]
    assert placements(*cluster) == {"p": "n"}
    assert placements(*cluster, args=version("v1.36.2")) == {"p": None}


def test_an_added_node_declares_its_models_features():
    model = node("n", 1)
    model["status"]["declaredFeatures"] = ["UserNamespacesHostNetworkSupport"]
    pods = [pod(name, 1, hostNetwork=True, hostUsers=False) for name in "pq"]
    args = [*version("1.36"), "--add-nodes", "n=1"]
    assert set(placements(model, node("old"), *pods, args=args).values()) == {"n", "n-new-1"}


def test_tolerations_compare_from_1_35():
    tainted = node("n", taints=[{"key": "sla", "value": "950", "effect": "NoSchedule"}])

    def tolerating(value):
        return pod("p", tolerations=[{"key": "sla", "operator": "Gt", "value": value}])

    assert "Gt needs --kubernetes-version 1.35" in refusal(tainted, tolerating("900"))
    assert placements(tainted, tolerating("900"), args=version("1.35")) == {"p": "n"}
    assert "expected an integer" in refusal(tainted, tolerating("9.5"), args=version("1.35"))


@pytest.mark.parametrize("written", ["", "latest", "36"])
def test_what_is_no_version_is_refused(written):
    assert "not a Kubernetes version" in refusal(node("n"), args=version(written))


def test_a_dump_of_a_newer_cluster_gets_its_rules():
    newer = node("n")
    newer["status"]["nodeInfo"] = {"kubeletVersion": "v1.36.1-gke.100"}
    needy = pod("p", hostNetwork=True, hostUsers=False)
    assert placements(newer, needy) == {"p": None}
    assert placements(newer, needy, args=version("1.34")) == {"p": "n"}
    assert "nodes run Kubernetes 1.36" in run("-", *version("1.34"), input=stream([newer])).stderr
