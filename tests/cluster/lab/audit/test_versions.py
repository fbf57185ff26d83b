"""The audit judges by the rules of the server's version."""

import random
from contextlib import closing

import pytest

from cluster.lab.audit import resources
from cluster.lab.audit.fit import Cluster
from cluster.lab.audit.source import Source
from cluster.lab.sandbox.objects import node, pod
from tests.cluster.lab.audit.story import Story, disk, using, volume_limit
from tests.workers.plugins.test_newer_rules import RESIZES
from workers.model import parse


@pytest.mark.parametrize(("obj", "expected"), RESIZES.values(), ids=RESIZES)
def test_what_a_resized_pod_holds(obj, expected):
    held = [resources.requests(obj["spec"], obj["status"], minor) for minor in (34, 36, 37)]
    assert tuple(each["cpu"] // 1000 for each in held) == expected


def test_the_audit_and_the_scheduler_count_random_resizes_alike():
    dice = random.Random(0)

    def some(**fields):
        return {name: value for name, value in fields.items() if dice.random() < 0.7}

    def size():
        return some(cpu=str(dice.randint(1, 3)), memory=str(dice.randint(1, 3)))

    def reported():
        return some(allocatedResources=size(), resources=some(requests=size()))

    def containers(names, **fields):
        return [{"name": n, "resources": {"requests": size()}, **some(**fields)} for n in names]

    infeasible = {"type": "PodResizePending", "reason": "Infeasible"}
    for _ in range(500):
        spec = some(
            initContainers=containers("ij", restartPolicy="Always"),
            resources={"requests": size()},
            overhead=size(),
        )
        spec["containers"] = containers("ab")
        status = reported() | {
            "containerStatuses": [{"name": name, **reported()} for name in "ab"],
            "initContainerStatuses": [{"name": "i", **reported()}],
            "conditions": [infeasible] * (dice.random() < 0.3),
        }
        record = parse("Pod", {"metadata": {"name": "p"}, "spec": spec, "status": status})
        for minor in (34, 35, 37):
            held = dict(record.as_of(minor).held.resources, pods=1)
            assert resources.requests(spec, status, minor) == held, (minor, spec, status)


def fits(minor, *objects):
    story = Story()
    story.history.minor = minor
    story.add(*objects)
    fit, waiting = Cluster(story.history), story.history.pods.current["uid-p"]
    return fit.can_judge(waiting) and fit.node_for(waiting) is not None


def test_a_pod_that_a_newer_rule_may_refuse_is_not_said_to_fit():
    for objects in (
        [node("n", 4), RESIZES["pod shrinking"][0], pod("p", 3)],
        [node("n"), pod("p", hostNetwork=True, hostUsers=False)],
        [node("n"), *disk("x"), using("p", "x")],
    ):
        assert fits(34, *objects) and not fits(36, *objects)
    assert fits(36, node("n"), volume_limit("n", 1), *disk("x"), using("p", "x"))


@pytest.mark.parametrize(("operator", "tolerates"), [("Gt", True), ("Lt", False)])
def test_tolerations_that_compare(operator, tolerates):
    tainted = node("n", taints=[{"key": "sla", "value": "1000", "effect": "NoSchedule"}])
    waiting = pod("p", tolerations=[{"key": "sla", "operator": operator, "value": "950"}])
    assert fits(35, tainted, waiting) == tolerates


def test_the_version_is_the_servers(sandbox):
    with closing(Source(sandbox.kubeconfig)) as source:
        minor = source.minor_version()
    assert sandbox.kubernetes_version.startswith(f"1.{minor}.")
