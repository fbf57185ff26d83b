"""Queues in the input, and the annotations that lead pods to them."""

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.queues import queue, team
from tests.support.simulate import placements, refusal, simulate

NODE = o.node("n1", 8)


def test_a_namespaces_queue_limits_its_pods():
    pods = [o.pod(name, 2, namespace="a") for name in ("first", "second")]
    placed = placements(NODE, queue("a", capability={"cpu": 3}), team("a"), *pods)
    assert placed == {"first": "n1", "second": None}


def test_a_namespace_may_be_refused():
    result = simulate(NODE, queue("a", namespaces=["a"]), team("b", "a"), o.pod("p", namespace="b"))
    [pod] = result["pods"]
    assert not pod["node"]
    assert "Queue a does not list the namespace b" in pod["message"]


def test_a_misspelt_field_is_an_error():
    assert 'did you mean "deserved"' in refusal(queue("a", deserve={"cpu": 1}))
    assert "spec.guarantee.resource.cpu" in refusal(queue("a", guarantee={"cpu": "lots"}))
