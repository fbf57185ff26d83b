"""Each extension point, used by a plugin that imports nothing but the public API."""

from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from cluster.lab.sandbox.objects import fleet, node, pod, spread
from tests.workers.engine.scene import Scene, edit, on, profile, record, thing
from workers.engine import Failed, Gated, Placed, Unschedulable, default_config
from workers.model import KINDS
from workers.plugins import (
    ClusterFilter,
    ClusterScore,
    Failure,
    Filter,
    FilterState,
    Group,
    Index,
    Patch,
    PodGroup,
    PostFilter,
    PostFilterResult,
    PreBind,
    PreEnqueue,
    Ready,
    Rejected,
    Reserve,
    ScoreState,
    Waiting,
)

SWITCH = thing("Service", "switch")


def switched_on(cluster):
    return cluster.get("Service", "default/switch")


def test_only_the_kinds_that_plugins_need_are_watched():
    assert default_config().kinds.keys() >= KINDS.keys()
    bare = profile(filters=("NodePorts",), scores={}, post_filters=(), reserve=(), pre_bind=())
    bare = replace(bare, pre_enqueue=(), queue_sort=(), groups=())
    assert list(Scene(profile=bare).engine.config.kinds) == ["Node", "Pod"]


class NeedsSwitch(PreEnqueue):
    woken_by = ("Service",)

    def pre_enqueue(self, pod, cluster):
        return None if switched_on(cluster) else "the switch is off"


def test_a_gate_opens_and_closes_with_the_objects_that_it_reads(with_plugin):
    scene = with_plugin(node("n"), pod("p"), pre_enqueue=NeedsSwitch)
    assert scene.engine.gate(record(pod("p"))) == "the switch is off"
    assert scene.engine.explain(record(pod("p"))).gate == "the switch is off"
    scene.add(node("m"))
    assert scene.engine.regated() == []
    scene.add(SWITCH)
    assert [each.name for each in scene.engine.regated()] == ["p"]
    scene.delete(SWITCH)
    assert scene.one(pod("p")) == Gated(record(pod("p")), "the switch is off")


def test_scheduling_gates_are_a_plugin():
    gated, placed = Scene(node("n")).place(pod("p", schedulingGates=[{"name": "x"}]), pod("q"))
    assert (type(gated), placed.node) == (Gated, "n")


class AfterLeader(Filter[int]):
    """Reads other pods, and gives no hint."""

    def prepare(self, pod, cluster):
        if pod.name == "follower" and cluster.get("Pod", "default/leader") is None:
            raise Rejected("the leader does not exist")
        return len(cluster.records("Pod")) if pod.name == "third" else None

    def reject_node(self, input, info):
        return input < 3


@pytest.mark.parametrize(("name", "helpful"), [("follower", "leader"), ("third", "any")])
def test_a_plugin_that_reads_other_pods_is_woken_when_they_change(with_plugin, name, helpful):
    scene = with_plugin(node("n"), filter=AfterLeader)
    assert isinstance(scene.one(pod(name)), Unschedulable)
    scene.add(pod("bystander"))
    assert scene.woken() == []
    scene.add(pod(helpful))
    assert scene.woken() == [name]


class PodsByNamespace(Index):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.counts = Counter()

    def pod_moved(self, placement, change):
        self.counts[placement.pod.namespace] += change


class Used(FilterState):
    def __init__(self, namespace, cluster):
        self.namespace, self.rows = namespace, len(cluster.table.infos)
        self.count = cluster.index(PodsByNamespace).counts[namespace]

    def add(self, pod, row, change):
        self.count += change * (pod.namespace == self.namespace)

    def checks(self):
        return [(1, np.full(self.rows, self.count < 2))]


class TwoPods(ClusterFilter[str]):
    reason = "namespace is full"

    def prepare(self, pod, cluster):
        return pod.namespace

    def start(self, input, cluster):
        return Used(input, cluster)


def test_a_cluster_wide_filter_follows_batches_wake_ups_and_dry_runs(with_plugin):
    scene = with_plugin(*fleet(3), filter=TwoPods, indexes=(PodsByNamespace,))
    *_, third, other = scene.place_by_worker(*map(pod, "abc"), pod("d", namespace="other"))
    assert "3 namespace is full" in third.message
    assert isinstance(other, Placed)
    scene.delete(pod("d", namespace="other"))
    assert scene.woken() == []
    scene.delete(pod("a"))
    assert scene.woken() == ["c"]
    scene.place(pod("c"))
    assert len(scene.one(pod("urgent", priority=1)).victims) == 1


class LastRow(ScoreState):
    def scores(self, rows):
        return (rows == rows.max()) * 100


class PreferLast(ClusterScore[bool]):
    def prepare(self, pod, cluster):
        return True

    def start(self, input, cluster):
        return LastRow()


def test_a_cluster_wide_score(with_plugin):
    assert with_plugin(*map(node, "abc"), score=PreferLast).nodes(pod("p"), pod("q")) == ["c", "c"]


class Ticket(Reserve, PreBind):
    held = None

    def reserve(self, pod, node, state, cluster):
        self.held[pod.name] = node
        return [Patch(pod, {"metadata": {"labels": {"ticket": node}}})]

    def unreserve(self, pod, cluster):
        self.held.pop(pod.name, None)

    def pre_bind(self, pod, node, cluster):
        if pod.name == "doomed":
            return Failure("no ticket for you")
        return Ready() if switched_on(cluster) else Waiting("the switch", timeout=5)


@pytest.fixture
def tickets(monkeypatch):
    monkeypatch.setattr(Ticket, "held", {})
    return Ticket.held


def test_reserve_and_pre_bind(with_plugin, tickets):
    scene = with_plugin(node("n"), reserve=Ticket, pre_bind=Ticket)
    doomed, placed = scene.place(pod("doomed", 4), pod("p", 4))
    assert doomed.message == 'running PreBind plugin "Mine": no ticket for you'
    assert (placed.waits, placed.writes[0].target.name, tickets) == (True, "p", {"p": "n"})
    assert scene.engine.pre_bind(placed.pod.uid) == Waiting("the switch", 5, plugin="Mine")
    scene.add(SWITCH)
    assert scene.engine.pre_bind(placed.pod.uid) == Ready()
    scene.add(on("n", "p", 4))
    assert tickets == {}


class EvictScavengers(PostFilter):
    woken_by = ()

    def post_filter(self, attempt):
        for row in attempt.resolvable.tolist():
            placements = attempt.cluster.pods.on(row)
            victims = tuple(p.pod for p in placements if "scavenger" in p.pod.labels)
            with attempt.dry_run(row) as dry_run:
                for victim in victims:
                    dry_run.remove(victim)
                if not dry_run.verdict():
                    return PostFilterResult(attempt.cluster.table.infos[row].node.name, victims)
        return PostFilterResult(message="no scavengers either.")


def test_a_post_filter_evicts_where_preemption_would_not(with_plugin):
    scene = with_plugin(node("n"), on("n", "e", 4, priority=9), post_filter=EvictScavengers)
    assert scene.one(pod("p", 4)).message.endswith("for incoming pod. no scavengers either.")
    scene.add(on("n", "e", 4, priority=9, labels={"scavenger": ""}))
    assert scene.woken() == ["p"]
    decision = scene.one(pod("p", 4))
    assert (decision.nominated_node, [victim.name for victim in decision.victims]) == ("n", ["e"])
    scene.delete(pod("e"))
    assert scene.nodes(pod("thief", 1), pod("p", 4)) == [None, "n"]


class Gang(Group):
    def group_of(self, pod, cluster):
        if name := pod.labels.get("gang"):
            members = [p for p in cluster.records("Pod").values() if p.labels.get("gang") == name]
            return PodGroup(f"gang {name}", members, int(pod.labels["minimum"]))
        return None


def gang(size, minimum, cpu=4, **fields):
    labels = {"gang": "g", "minimum": str(minimum)}
    return [pod(f"g{i}", cpu, labels=labels, **fields) for i in range(size)]


@pytest.mark.parametrize(("minimum", "placed"), [(3, 3), (2, 3), (4, 0)])
def test_a_group_is_one_transaction_whichever_member_is_asked_for(with_plugin, minimum, placed):
    members = gang(4, minimum)
    scene = with_plugin(*fleet(3, cpu=4), *members, group=Gang)
    [decisions] = scene.engine.transactions(scene.plan(members[2], members[0]))
    assert len(decisions) == 4
    assert sum(isinstance(decision, Placed) for decision in decisions) == placed


def test_a_refused_group_says_why_and_waits_for_a_change(with_plugin):
    members = gang(3, 3)
    scene = with_plugin(*fleet(2, cpu=4), group=Gang)
    message = "gang g needs 3 pods placed together, and only 2 would fit. For g2: 0/2 nodes"
    assert all(decision.message.startswith(message) for decision in scene.place(*members))
    assert scene.engine.explain(record(members[0])).message.startswith(message)
    assert scene.woken() == []
    scene.add(node("extra"))
    assert scene.woken() == ["g0", "g1", "g2"]
    assert None not in scene.nodes(*members)


@pytest.mark.parametrize("tie_break", ["random", "round-robin"])
def test_a_refused_group_leaves_no_trace(with_plugin, tickets, tie_break):
    settings = with_plugin(group=Gang, reserve=Ticket).engine.config.profiles["berth"]
    rule = {"topologySpreadConstraints": [spread({"gang": "g"})]}
    before, after = [pod("a"), pod("b")], [pod(f"p{i}", **rule) for i in range(9)]

    def others(*members):
        tickets.clear()
        scene = Scene(*fleet(6, cpu=4), profile=settings, tie_break=tie_break)
        decisions = scene.place_by_worker(*before, *members, *after)
        assert len(tickets) == 11
        return [(d.pod.name, d.ranking) for d in decisions if isinstance(d, Placed)]

    assert others(*gang(7, 7, cpu=3, **rule)) == others()


def test_a_group_past_the_limit_is_refused_by_name(with_plugin):
    members = gang(2001, 1, cpu=0)
    decision = with_plugin(node("n"), *members, group=Gang).one(members[0])
    assert isinstance(decision, Failed)
    assert decision.message.endswith("gang g has 2001 pods, over Berth's limit of 2000")


def test_a_member_of_another_scheduler_or_with_gates_is_not_placed(with_plugin):
    first, gated, foreign = gang(3, 2, cpu=1)
    gated = edit(gated, spec={"schedulingGates": [{"name": "x"}]})
    foreign = edit(foreign, spec={"schedulerName": "other"})
    [decision] = with_plugin(node("n"), gated, foreign, group=Gang).place(first)
    assert decision.message == "gang g needs 2 pods placed together, and only 1 are pending."
