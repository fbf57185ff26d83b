"""On random clusters, the audit and the reference scheduler allow the same nodes."""

from collections import Counter

from cluster.lab.audit.fit import Cluster
from cluster.lab.audit.objects import READERS
from cluster.lab.audit.rules import read_node
from tests.cluster.lab.audit.story import Story
from tests.reference import scheduler
from tests.reference.generator.world import World


def cases(seeds):
    """(story, pod, the reference's verdict), with the pod not yet in the story."""
    for seed in seeds:
        if len((world := World(seed)).node_names) > 12:
            continue  # larger ones only take longer
        for pod in world.pending_pods(6):
            pod["spec"]["schedulerName"] = "berth"
            pod["status"].pop("nominatedNodeName", None)
            verdict = scheduler.schedule(scheduler.begin(world.cluster, world.config, pod))
            yield Story(*(obj for kind in READERS for obj in world.cluster.all(kind))), pod, verdict


def test_would_fit():
    outcomes = Counter()
    for story, pod, verdict in cases(range(20)):
        story.add(pod)
        cluster, read = Cluster(story.history), READERS["Pod"](pod)
        if cluster.can_judge(read):
            node = cluster.node_for(read)
            assert node in (verdict.feasible or {None}) or (node is None and read.claims), pod
            outcomes[bool(node)] += 1
    assert min(outcomes[True], outcomes[False]) > 10


def test_binds():
    checks = Counter()
    for number, (story, pod, verdict) in enumerate(cases(range(40, 80))):
        nodes = [obj for (kind, _), obj in story.objects.items() if kind == "Node"]
        node = read_node(nodes[number % len(nodes)])
        story.place(pod, node.name)
        found = story.at_bind()
        if node.name in verdict.feasible:
            assert found == [], pod
        elif not pod["spec"].get("volumes") and not node.conditions:
            assert found, (verdict.rejected_by[node.name], pod)
        checks.update(check for check, _ in found or [("none", "")])
    assert checks.keys() >= {"none", "capacity", "node-rules", "anti-affinity", "skew", "affinity"}
