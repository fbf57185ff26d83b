"""Whatever a plugin does at any point, only the pod in hand suffers."""

import sys
import time

import pytest

from cluster.lab.sandbox.objects import fleet, node, pod
from tests.workers.engine.scene import on
from workers.engine import ALL_SHARDS, Failed, Gated, Placed
from workers.plugins import (
    ClusterFilter,
    Filter,
    FilterState,
    Group,
    Index,
    PostFilter,
    PreBind,
    PreEnqueue,
    Ready,
    Reserve,
    Score,
)
from workers.runtime.time_limit import TimeLimit
from workers.sharding import ShardReplica, ShardSender, WorkItem

pytestmark = pytest.mark.timeout(method="thread")  # the usual method needs TimeLimit's signal
GPU = "example.com/gpu"
FAULTS = {
    "raises": (lambda: 1 / 0, "ZeroDivisionError"),
    "exits": (sys.exit, "SystemExit"),
    "hangs": (lambda: time.sleep(600), "it took longer than 0.2 s"),
}


def misbehave(name):
    if name in FAULTS:
        FAULTS[name][0]()


class InPrepare(Filter[str]):
    def prepare(self, pod, cluster):
        misbehave(pod.name)


class InFilter(Filter[str]):
    def prepare(self, pod, cluster):
        return pod.name

    def reject_node(self, input, info):
        return bool(misbehave(input))


class InScore(Score[str]):
    prepare = InFilter.prepare

    def score_node(self, input, info):
        return misbehave(input) or 0


class InState(ClusterFilter[str], FilterState):
    prepare = InFilter.prepare

    def start(self, input, cluster):
        self.input = input
        return self

    def checks(self):
        return misbehave(self.input) or []


class Elsewhere(PreEnqueue, Group, Reserve, PreBind, PostFilter):
    def pre_enqueue(self, pod, cluster):
        misbehave(pod.name)

    group_of = pre_enqueue

    def reserve(self, pod, node, state, cluster):
        misbehave(pod.name)

    def pre_bind(self, pod, node, cluster):
        return misbehave(pod.name) or Ready()

    def post_filter(self, attempt):
        misbehave(attempt.pod.name)


PARTS = {
    "prepare": {"filter": InPrepare},
    "filter": {"filter": InFilter},
    "score": {"score": InScore},
    "state": {"filter": InState},
    **{p: {p: Elsewhere} for p in ("pre_enqueue", "group", "reserve", "pre_bind", "post_filter")},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("part", PARTS)
def test_a_fault_stays_with_its_pod(with_plugin, part, fault):
    scene = with_plugin(node("n"), limit=TimeLimit(0.2), **PARTS[part])
    odd = pod(fault, 9 if part == "post_filter" else 2)
    before, failed, after = scene.place(pod("before", 1), odd, pod("after", 3))
    assert (type(before), type(after)) == (Placed, Placed)
    assert isinstance(failed, Gated if part == "pre_enqueue" else Failed)
    assert 'plugin "Mine"' in failed.message
    assert FAULTS[fault][1] in failed.message
    if isinstance(failed, Failed):
        assert failed.overran == (fault == "hangs")


def test_the_traceback_and_the_node_are_logged_once(with_plugin, caplog):
    class Picky(InFilter):
        def reject_node(self, input, info):
            return {"a": False}[info.node.name]

    first, _ = with_plugin(node("a"), node("b"), filter=Picky).place(pod("p"), pod("q"))
    assert first.message.endswith("KeyError: 'b' (on node b)")
    assert caplog.text.count("in reject_node") == 1


class Names(Index):
    rebuilds = 0

    def __init__(self, cluster):
        super().__init__(cluster)
        self.placed = set()

    def carry_over(self, old, reserved):
        Names.rebuilds += 1

    def pod_moved(self, placement, change):
        if change > 0:
            misbehave(placement.pod.name)
        self.placed ^= {placement.pod.name}


class ReadsNames(InFilter):
    def prepare(self, pod, cluster):
        if pod.name.startswith("reads"):
            ReadsNames.saw = set(cluster.index(Names).placed)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_index_that_keeps_failing_fails_only_the_pods_that_read_it(with_plugin, fault):
    Names.rebuilds = 0
    odd, parts = on("n", fault, 2), {"filter": ReadsNames, "indexes": (Names,)}
    scene = with_plugin(node("n"), odd, limit=TimeLimit(0.1), **parts)
    assert scene.nodes(pod("big", 3), pod("small", 1)) == [None, "n"]
    for second in range(8):
        scene.engine.set_time(second)
        failed = scene.one(pod("reads", 1))
        assert f"Names.pod_moved failed on Pod default/{fault}" in failed.message
    assert Names.rebuilds == 4  # after 0, 1, 3 and 7 seconds

    scene.delete(odd)
    scene.engine.set_time(15)
    assert (scene.nodes(pod("reads", 1)), ReadsNames.saw) == (["n"], {"small"})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_pod_whose_placement_fails_an_index_is_set_aside_alone(with_plugin, fault):
    parts = {"filter": ReadsNames, "indexes": (Names,)}
    scene = with_plugin(node("n"), limit=TimeLimit(0.1), **parts)
    _, failed, after = scene.place(pod("before", 1), pod(fault, 2), pod("after", 3))
    assert failed.overran and "Names.pod_moved failed" in failed.message
    assert after.node == "n"
    scene.one(pod("reads"))
    assert ReadsNames.saw == {"before", "after"}


def test_no_index_is_blamed_for_the_time_that_another_took(with_plugin):
    limit = TimeLimit(60)

    class Slow(Index):
        def pod_moved(self, placement, change):
            limit.count(2000)  # 40 s
            limit.check()

    class AlsoSlow(Slow):
        pass

    scene = with_plugin(node("n"), limit=limit, filter=InFilter, indexes=(Slow, AlsoSlow))
    scene.add(on("n", "p"))
    assert scene.engine.state.cluster.index(AlsoSlow)


class GpuShare(Score[int]):
    """Undefined on a node without GPUs."""

    calls = 0

    def prepare(self, pod, cluster):
        return dict(pod.spec.requests.resources).get(GPU)

    def score_node(self, input, info):
        GpuShare.calls += 1
        return 100 * input // info.node.allocatable.get(GPU, 0)


def gpu_node(name, count):
    made = node(name)
    made["status"]["allocatable"][GPU] = str(count)
    return made


def gpu_pod(name):
    made = pod(name)
    made["spec"]["containers"][0]["resources"]["requests"][GPU] = "1"
    return made


@pytest.mark.parametrize("by_worker", [False, True])
def test_a_score_runs_only_on_feasible_nodes(with_plugin, by_worker):
    scene = with_plugin(*fleet(40), gpu_node("big", 8), gpu_node("small", 2), score=GpuShare)
    GpuShare.calls = 0
    [placed] = (scene.place_by_worker if by_worker else scene.place)(gpu_pod("p"))
    assert (placed.node, GpuShare.calls) == ("small", 2)


def test_an_external_filter_runs_only_on_nodes_that_passed_the_built_in_ones(with_plugin):
    seen = []

    class Recording(InFilter):
        def reject_node(self, input, info):
            return bool(seen.append(info.node.name))

    scene = with_plugin(*fleet(40), gpu_node("big", 8), filter=Recording)
    scene.place(gpu_pod("p"))
    scene.place_by_worker(gpu_pod("q"))
    assert set(seen) == {"big"}


def test_what_fails_on_a_worker_alone_is_evaluated_on_the_leader(with_plugin, monkeypatch):
    scene = with_plugin(gpu_node("big", 8), gpu_node("small", 2), score=GpuShare)
    batch, sender = scene.plan(gpu_pod("p")), ShardSender(scene.engine)
    with monkeypatch.context() as worker:
        worker.setattr(GpuShare, "score_node", lambda *_: sys.exit("no such file"))
        answer = sender.accept(
            ShardReplica().handle(sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply
        )
    assert "no such file" in answer.errors[0]
    assert next(scene.engine.place(batch, [answer])).node == "small"
