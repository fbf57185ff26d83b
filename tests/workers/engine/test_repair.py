"""Wherever an exception is raised, the engine ends up as if the work had never begun."""

import contextlib
import logging
import os
import random
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

import workers
from cluster.lab.sandbox.objects import node, pod
from tests.support import devices
from tests.workers.engine.scene import (
    Scene,
    claim,
    csi_node,
    edit,
    mounting,
    on,
    record,
    storage_class,
    volume,
)
from tests.workers.plugins.gangs import group, members, quota, running
from workers.engine import ALL_SHARDS, Failed, Placed
from workers.sharding import ShardReplica, ShardSender, WorkItem
from workers.state.overrun import Overrun

SOURCE = str(Path(workers.__file__).parent)
THE_NET = {"guarded", "transaction", "rebuild", "mend"}
EVERY_LINE = bool(os.environ.get("EVERY_LINE"))  # a trial has over 2,000, which take two minutes
NODES = ["n0", "n1", "n2"]


def avoiding(app):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def labelled(obj, app):
    return edit(obj, metadata={"labels": obj["metadata"].get("labels", {}) | {"app": app}})


def with_a_device(obj, name):
    return edit(obj, spec={"resourceClaims": devices.user(name)["spec"]["resourceClaims"]})


GANG = [labelled(p, "new") for p in members("new", 3, 3, priority=9, affinity=avoiding("new"))]
GANG[0] = edit(GANG[0], spec={"volumes": mounting("data")})
GANG[1] = with_a_device(GANG[1], "card")
HOLDER = with_a_device(pod("holder", 1, priority=99, volumes=mounting("held")), "held")
HOLDER["spec"]["nodeName"], HOLDER["spec"]["nodeSelector"] = "", {"kubernetes.io/hostname": "n2"}
RUNNING = [
    *running([labelled(p, "old") for p in members("old", 2, 2)], NODES[:2]),
    on("n0", "lone", 2, labels={"app": "old"}, affinity=avoiding("web"), volumes=mounting("used")),
]
PROBES = [
    pod("two", 2),
    pod("three", 3),
    pod("web", 0, labels={"app": "web"}),
    pod("new", 0, labels={"app": "new"}),
    pod("shy", 0, affinity=avoiding("old")),
    pod("past-the-quota", 14),
    pod("disk", 0, volumes=mounting("spare")),
    devices.user("spare"),
]
RECORDS = [
    record(each)
    for each in (
        *(node(name, 4) for name in NODES),
        *(csi_node(name, 1 + (name == "n2")) for name in NODES),
        *(devices.offer(name, devices.device("a")) for name in NODES),
        *(devices.device_class(), storage_class(), quota("default", 20, 20)),
        *(devices.claim(name, devices.wanting()) for name in ("card", "held", "spare")),
        *(claim(name) for name in ("data", "held", "spare")),
        *(claim("used", volume="v0"), volume("v0", "1Mi"), volume("v1"), volume("v2")),
        *(group("old", 2), group("new", 3), *RUNNING, *GANG, HOLDER),
    )
]
MEMBERS, ASKED = [record(each) for each in GANG], [record(each) for each in PROBES]


def start(records=RECORDS):
    """One pod holds room, a volume and a device, which only the leader's memory shows."""
    engine = Scene().engine
    for each in records:
        engine.apply(each)
    assert [each.node for each in engine.place(engine.plan([record(HOLDER)]))] == ["n2"]
    return engine


def try_the_gang(engine):
    """Returns the victims, having withdrawn whatever was decided."""
    decisions = next(engine.transactions(engine.plan(MEMBERS)))
    for decision in decisions:
        engine.unpark(decision.pod.uid)
        engine.clear_nomination(decision.pod.uid)
    return sorted(victim.name for victim in getattr(decisions[0], "victims", ()))


def behaviour(engine):
    """All that the sums and the indexes have a say in."""
    sums = {i.node.name: (i.pods, i.requested["cpu"]) for i in engine.state.table.infos}
    found = [engine.evaluate(probe) for probe in ASKED]
    waits = engine.pre_bind(record(HOLDER).uid)
    return sums, [(each.reasons, each.scores) for each in found], waits, try_the_gang(engine)


@cache
def expected():
    found, recount = behaviour(start()), defaultdict(Counter)
    for obj, name in [*((each, each["spec"]["nodeName"]) for each in RUNNING), (HOLDER, "n2")]:
        recount[name].update(pods=1, cpu=record(obj).held.get("cpu"))
    assert found[0] == {name: (sums["pods"], sums["cpu"]) for name, sums in recount.items()}
    assert found[-1] == ["lone", "old0", "old1"]
    return found


class Bug(Exception):
    pass


@contextlib.contextmanager
def tracing(wanted, at_line):
    """Calls `at_line` before each line that runs within a frame that is `wanted`."""

    def on_line(frame, event, _):
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame, *_):
        if not frame.f_code.co_filename.startswith(SOURCE) or frame.f_code.co_name in THE_NET:
            return None
        while frame and not wanted(frame):
            frame = frame.f_back
        return on_line if frame else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def raise_at_each_line(prepare, work, wanted, one_in=1):
    """Yields each line, with an engine whose work met a bug there, on some pass of it."""
    passes, rng = Counter(), random.Random(0)
    for _ in range(2):  # the first run fills caches that outlive an engine
        engine = prepare()
        passes.clear()
        with tracing(wanted, lambda line: passes.update([line])):
            work(engine)
    for line in list(passes)[:: 1 if EVERY_LINE else one_in]:
        left = [rng.randrange(passes[line])]

        def at_line(reached, line=line, left=left):
            left[0] -= reached == line
            if left[0] < 0:
                raise Bug

        engine = prepare()
        with contextlib.suppress(Bug), tracing(wanted, at_line):
            work(engine)
        yield line, engine


@pytest.fixture(autouse=True)
def no_tracebacks():
    logging.getLogger("berth").setLevel(logging.CRITICAL)


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    """More dives would only run the same lines again."""
    monkeypatch.setattr("workers.engine.planning.search._TO_BETTER_A_PLAN", 4)
    monkeypatch.setattr("workers.engine.planning.search._TO_BETTER_A_DOMAIN", -12)


def is_the_net(frame):
    return frame.f_code.co_name == "guarded"


@pytest.mark.timeout(600)
def test_a_bug_at_any_line_of_a_gangs_trial_leaves_no_trace():
    tried = 0
    for line, engine in raise_at_each_line(start, try_the_gang, is_the_net, one_in=11):
        assert behaviour(engine) == expected(), line
        tried += 1
    assert tried > 200


def test_an_overrun_at_any_check_leaves_no_trace_and_needs_no_rebuild(monkeypatch):
    def is_a_check(frame):
        return frame.f_code.co_name == "check" and frame.f_globals["__name__"].endswith("overrun")

    checks, want = Counter(), expected()
    with tracing(is_a_check, lambda line: checks.update(all=1)):
        try_the_gang(start())
    assert checks["all"] > 50
    for count in range(0, checks["all"], checks["all"] // 30):
        engine, left = start(), [count]
        batch = engine.plan(MEMBERS)
        monkeypatch.setattr(engine.state, "rebuild", None)

        def at_line(line, left=left):
            left[0] -= 1
            if left[0] < 0:
                raise Overrun("time is up")

        with tracing(is_a_check, at_line):
            decisions = list(engine.place(batch))
        for decision in decisions:
            assert not isinstance(decision, Placed)
            engine.clear_nomination(decision.pod.uid)
        assert behaviour(engine) == want, count


def test_a_bug_at_any_line_of_an_index_leaves_no_trace():
    def churn(engine):
        for each in RECORDS:
            if each.name not in ("holder", "held"):
                engine.delete(each.kind, each.key)
                engine.apply(each)

    def is_an_index(frame):
        return frame.f_back is not None and frame.f_back.f_code.co_name == "tell"

    files = set()
    for line, engine in raise_at_each_line(start, churn, is_an_index):
        engine.regated()
        assert behaviour(engine) == expected(), line
        files.add(Path(line[0]).stem)
    assert len(files) >= 5


def test_a_rebuild_changes_nothing_and_workers_follow_it():
    engine, worker = start(), ShardReplica()
    sender = ShardSender(engine)

    def place_by_worker(obj):
        batch = engine.plan([record(obj)])
        answer = sender.accept(
            worker.handle(sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply
        )
        [decision] = engine.place(batch, [answer])
        return decision, len(batch.rejected_winners)

    engine.state.cluster.unplace(engine.state.cluster.pods.by_uid[record(RUNNING[-1]).uid])
    place_by_worker(pod("syncs", 99))
    engine.state.rebuild()
    assert behaviour(engine) == expected()
    decision, rejected = place_by_worker(pod("p", 2, nodeSelector={"kubernetes.io/hostname": "n0"}))
    assert (isinstance(decision, Placed), rejected) == (False, 0)


DAMAGE = {
    "sums": lambda cluster, placed: cluster.table.infos[placed.row].add(placed.pod, -1),
    "a victim never put back": lambda cluster, placed: cluster.unplace(placed),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bind_that_rests_on_wrong_sums_is_refused(damage):
    scene = Scene(node("n", 4), on("n", "full", 3))
    engine, cluster = scene.engine, scene.engine.state.cluster
    DAMAGE[damage](cluster, *cluster.pods.by_uid.values())
    both = scene.place(pod("p", 1), pod("q", 1))
    for placed in both:
        assert "but the node table has" in engine.miscount(placed.pod.uid)
        engine.release(placed.pod.uid)
    first, second = scene.place(pod("p", 1), pod("q", 1))
    assert engine.miscount(first.pod.uid) == ""
    assert not isinstance(second, Placed | Failed)
