"""Queues in the input, and the annotations that lead pods to them."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.queues import queue, team
from tests.support.simulate import placements, refusal, run, running, simulate, stored, stream

NODE = o.node("n1", 8)


def test_a_namespaces_queue_limits_its_pods():
    pods = [o.pod(name, 2, namespace="a") for name in ("first", "second")]
    placed = placements(NODE, queue("a", capability={"cpu": 3}), team("a"), *pods)
    assert placed == {"first": "n1", "second": None}


def test_the_emptier_queue_goes_first_whatever_the_order_of_the_input():
    world = [
        NODE,
        queue("a"),
        queue("b"),
        team("a"),
        team("b"),
        running("x", "n1", 4, namespace="b"),
    ]
    pods = [o.pod(name, 4, namespace=name) for name in "ba"]
    assert placements(*world, *pods) == {"b": None, "a": "n1"}


def test_a_namespace_may_be_refused():
    result = simulate(NODE, queue("a", namespaces=["a"]), team("b", "a"), o.pod("p", namespace="b"))
    [pod] = result["pods"]
    assert not pod["node"]
    assert "Queue a does not list the namespace b" in pod["message"]


def test_a_misspelt_field_is_an_error():
    assert 'did you mean "deserved"' in refusal(queue("a", deserve={"cpu": 1}))
    assert "spec.guarantee.resource.cpu" in refusal(queue("a", guarantee={"cpu": "lots"}))


@pytest.mark.parametrize(("minutes", "node"), [(11, "n1"), (5, None)])
def test_a_borrower_is_reclaimed_if_it_has_run_long_enough(minutes, node):
    since = (datetime.now(UTC) - timedelta(minutes=minutes)).strftime("%Y-%m-%dT%H:%M:%SZ")
    borrower = stored(o.pod("borrower", 8, namespace="a", nodeName="n1"))
    borrower["status"] = {"phase": "Running", "startTime": since}
    tree = [*(queue(name, {"cpu": 4}) for name in "ab"), team("a"), team("b")]
    assert placements(NODE, *tree, borrower, o.pod("owner", 4, namespace="b"))["owner"] == node


def test_explain_shows_the_moves_that_would_open_room():
    old = [running(f"old{i}", f"n{i}", 3, owner=f"ReplicaSet/old{i}") for i in (1, 2)]
    for pod in old:
        pod["metadata"]["ownerReferences"][0] |= {"apiVersion": "apps/v1", "uid": "u"}
        pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    objects = [NODE, o.node("n2", 8), *old, o.pod("large", 8)]
    said = run("-", "--explain", input=stream(objects)).stdout
    assert "10 of cpu is free, but no whole node" in said
    assert re.search(r"default/old1 +n1 +n2 +has not opted in", said)
    said = run("-", "--explain", input=stream([*objects, team("default", movable=True)])).stdout
    assert re.search(r"default/old1 +n1 +n2 +may move", said)
