"""Each check of a bind can fail, and the near miss beside it passes."""

import pytest

from cluster.lab.sandbox.objects import (
    ZONE,
    namespace,
    node,
    node_affinity,
    pod,
    pod_affinity,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.cluster.lab.audit.story import Story, disk, using, volume_limit

WEB, DB = {"app": "web"}, {"app": "db"}
GPU = "example.com/gpu"
TERMINATING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}


def nodes():
    return [node(name, 4, zone=name[0]) for name in ("a1", "a2", "b1")]


def init(cpu, **fields):
    return {"name": f"init-{cpu}", "resources": {"requests": {"cpu": cpu}}, **fields}


def port(name, **fields):
    made = pod(name, host_port=80)
    made["spec"]["containers"][0]["ports"][0] |= fields
    return made


def avoiding(name, **term):
    affinity = pod_anti_affinity(DB, ZONE)
    affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0] |= term
    return pod(name, affinity=affinity)


def web(name, constraint=None, **spec):
    constraints = [spread(WEB) | (constraint or {})]
    return pod(name, labels=WEB, topologySpreadConstraints=constraints, **spec)


def on(where, made):
    made["spec"]["nodeName"] = where
    return made


def near(name, labels=None):
    return pod(name, labels=labels, affinity=pod_affinity(DB))


SIDECAR = init("1", restartPolicy="Always")
TEAM = {"namespaceSelector": {"matchLabels": {"team": "x"}}}
TAINTED_B = node("b1", zone="b", taints=[taint("repair")])

# What is there, the pod that is bound to a1, and the check that must object.
CASES = {
    "exactly full": ([on("a1", pod("old", 3))], pod("p", 1), None),
    "one millicore over": ([on("a1", pod("old", 3))], pod("p", "1001m"), "capacity"),
    "memory": ([on("a1", pod("old", memory="16Gi"))], pod("p", memory="1"), "capacity"),
    "pod count": ([node("a1", pods=1), on("a1", pod("old"))], pod("p"), "capacity"),
    "absent resource": ([], pod("p", resources={GPU: 1}), "capacity"),
    "init container alone": ([], pod("p", 1, initContainers=[init("4")]), None),
    "init after a sidecar": ([], pod("p", 1, initContainers=[SIDECAR, init("4")]), "capacity"),
    "init before a sidecar": ([], pod("p", 1, initContainers=[init("4"), SIDECAR]), None),
    "overhead": ([], pod("p", 4, overhead={"cpu": "1m"}), "capacity"),
    "same port": ([on("a1", port("old"))], port("p"), "host-ports"),
    "same port elsewhere": ([on("a2", port("old"))], port("p"), None),
    "other protocol": ([on("a1", port("old"))], port("p", protocol="UDP"), None),
    "wildcard address": ([on("a1", port("old"))], port("p", hostIP="10.0.0.1"), "host-ports"),
    "two addresses": ([on("a1", port("old", hostIP="::1"))], port("p", hostIP="10.0.0.1"), None),
    "second disk": (
        [volume_limit("a1", 1), *disk("x"), *disk("y"), on("a1", using("old", "x"))],
        using("p", "y"),
        "volume-limits",
    ),
    "shared disk": (
        [volume_limit("a1", 1), *disk("x"), on("a1", using("old", "x"))],
        using("p", "x"),
        None,
    ),
    "node selector": ([], pod("p", nodeSelector={ZONE: "b"}), "node-rules"),
    "node affinity": ([], pod("p", affinity=node_affinity(ZONE, "b")), "node-rules"),
    "taint": ([node("a1", taints=[taint("t")])], pod("p"), "node-rules"),
    "tolerated taint": (
        [node("a1", taints=[taint("t")])],
        pod("p", tolerations=[{"operator": "Exists"}]),
        None,
    ),
    "cordon": ([node("a1", unschedulable=True)], pod("p"), "node-rules"),
    "own anti-affinity": ([on("a2", pod("old", labels=DB))], avoiding("p"), "anti-affinity"),
    "their anti-affinity": ([on("a2", avoiding("old"))], pod("p", labels=DB), "anti-affinity"),
    "anti-affinity, other zone": ([on("b1", pod("old", labels=DB))], avoiding("p"), None),
    "anti-affinity, other namespace": (
        [namespace("n"), on("a2", pod("old", labels=DB, namespace="n"))],
        avoiding("p", **TEAM),
        None,
    ),
    "anti-affinity, selected namespace": (
        [namespace("n", {"team": "x"}), on("a2", pod("old", labels=DB, namespace="n"))],
        avoiding("p", **TEAM),
        "anti-affinity",
    ),
    "skew 2": ([on("a2", web("old"))], web("p"), "skew"),
    "skew 1": ([on("a2", web("old")), on("b1", web("older"))], web("p"), None),
    "skew 2 allowed": ([on("a2", web("old"))], web("p", {"maxSkew": 2}), None),
    "too few domains": (
        [on("a2", web("old")), on("b1", web("older"))],
        web("p", {"minDomains": 3}),
        "skew",
    ),
    "unselected zone": ([on("a2", web("old"))], web("p", nodeSelector={ZONE: "a"}), None),
    "tainted zone counts": ([TAINTED_B, on("a2", web("old"))], web("p"), "skew"),
    "tainted zone left out": (
        [TAINTED_B, on("a2", web("old"))],
        web("p", {"nodeTaintsPolicy": "Honor"}),
        None,
    ),
    "no topology key": ([node("a1")], web("p"), "skew"),
    "affinity met": ([on("a2", pod("old", labels=DB))], near("p"), None),
    "affinity, other zone": ([on("b1", pod("old", labels=DB))], near("p"), "affinity"),
    "affinity to nobody": ([], near("p"), "affinity"),
    "first of a group": ([], near("p", DB), None),
    "second of a group": ([on("b1", near("old", DB))], near("p", DB), "affinity"),
}


@pytest.mark.parametrize(("given", "incoming", "check"), CASES.values(), ids=CASES)
def test_one_bind(given, incoming, check):
    story = Story(*nodes(), *given)
    story.place(incoming, "a1")
    assert story.at_bind() == ([(check, "p")] if check else [])


@pytest.fixture
def story():
    return Story(*nodes())


def test_an_overcommit_shows_even_if_it_is_gone_by_the_end(story):
    story.place(pod("first", 3), "a1")
    story.place(pod("second", 3), "a1")
    story.delete("first")
    story.commit()
    assert (story.at_bind(), story.at_end()) == ([("capacity", "second")], [])


@pytest.mark.parametrize(
    ("change", "freed"),
    [({"metadata": TERMINATING}, False), ({"status": {"phase": "Succeeded"}}, True)],
)
def test_room_is_freed_by_finishing_but_not_by_terminating(story, change, freed):
    story.place(pod("first", 3), "a1")
    story.add(pod("second", 3))
    story.change("first", **change)
    story.commit(second="a1")
    story.bind("second", "a1")
    assert story.at_bind() == ([] if freed else [("capacity", "second")])


def test_another_schedulers_pod_counts_once_it_can_have_been_seen(story):
    story.add(pod("racing", 3))
    story.commit(racing="a1")
    story.add(on("a1", pod("foreign", 3, scheduler="other")))
    story.bind("racing", "a1")
    story.delete("racing")
    story.place(pod("late", 3), "a1")
    assert story.at_bind() == [("capacity", "late")]


@pytest.mark.parametrize("waited", [False, True])
@pytest.mark.parametrize(
    ("changed", "incoming", "check"),
    [
        (node("a1", 1, zone="a"), pod("p", 2), "capacity"),
        (node("a1", zone="a", unschedulable=True), pod("p"), "node-rules"),
        (node("c1", zone="c"), web("p"), "skew"),
    ],
)
def test_a_change_to_a_node_counts_after_the_lag(changed, incoming, check, waited):
    story = Story(*nodes(), on("a2", web("old")), on("b1", web("older")))
    story.add(changed)
    if waited:
        story.wait()
    story.place(incoming, "a1")
    assert story.at_bind() == ([(check, "p")] if waited else [])


def test_choosing_a_new_node_shows_that_the_earlier_ones_were_seen():
    story = Story()
    story.add(node("b1", zone="b"), node("a1", zone="a"))
    story.place(web("first"), "a1")
    story.place(web("second"), "a1")
    assert story.at_bind() == [("skew", "second")]


@pytest.mark.parametrize(
    ("decided", "found"), [("xyz", []), ("xzy", [("skew", "z")])], ids=["a b a", "a a b"]
)
@pytest.mark.parametrize("landed", ["xyz", "xzy"])
def test_skew_goes_by_the_order_of_decisions_not_of_binds(story, decided, landed, found):
    where = {"x": "a1", "y": "b1", "z": "a2"}
    story.add(*map(web, "xyz"))
    story.commit(**{name: where[name] for name in decided})
    for name in landed:
        story.bind(name, where[name])
    assert story.at_bind() == found


@pytest.mark.parametrize("failure_seen", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "check"),
    [(web("x"), web("p"), "skew"), (pod("x", labels=DB), near("p"), "affinity")],
)
def test_a_decision_may_rest_on_an_intent_until_it_is_seen_to_fail(
    first, second, check, failure_seen
):
    story = Story(*nodes(), on("a2", web("old")))
    story.add(first, second)
    story.commit(x="b1" if check == "skew" else "a2")
    story.change("x", metadata={"annotations": {"berth/fenced": "1"}})
    if failure_seen:
        story.commit()
    story.commit(p="a1")
    story.bind("p", "a1")
    assert story.at_bind() == ([(check, "p")] if failure_seen else [])


@pytest.mark.parametrize("watermark_passed_it", [False, True])
def test_a_decision_may_rest_on_a_deleted_pod_until_the_watermark_passes_it(watermark_passed_it):
    story = Story(*nodes(), on("a2", pod("db", labels=DB)))
    story.add(near("p"))
    before = story.version
    story.delete("db")
    story.commit(watermark=story.version if watermark_passed_it else before)
    story.commit(p="a1")
    story.bind("p", "a1")
    assert story.at_bind() == ([("affinity", "p")] if watermark_passed_it else [])


def test_a_watermark_from_the_future_is_not_believed():
    story = Story(*nodes(), on("a2", pod("db", labels=DB)))
    story.add(near("p"))
    story.commit(watermark=10**9)
    story.delete("db")
    story.commit(p="a1")
    story.bind("p", "a1")
    assert story.at_bind() == []


def test_a_terminating_pod_does_not_count_for_skew(story):
    story.place(web("old"), "a2")
    story.change("old", metadata=TERMINATING)
    story.place(web("p"), "a1")
    assert story.at_bind() == []


def test_a_pod_that_waits_for_its_volume_holds_its_place():
    story = Story(*nodes(), on("a2", web("old")))
    story.add(using("slow", "unbound", labels=WEB))
    story.place(web("p"), "a1")
    story.commit(slow="b1")
    story.bind("slow", "b1")
    assert story.at_bind() == []


def test_a_bind_needs_an_intent(story):
    story.place(pod("announced"), "a1")
    story.add(pod("silent"), pod("misdirected"))
    story.commit(misdirected="a2")
    story.bind("silent", "a1")
    story.bind("misdirected", "a1")
    assert sorted(story.at_bind()) == [("commit-log", "misdirected"), ("commit-log", "silent")]


def test_without_a_commit_log_the_notes_say_what_went_unchecked(story):
    story.add(web("x"), web("y"))
    story.bind("x", "a1")
    story.bind("y", "a1")
    assert story.at_bind() == []
    assert "Skew and affinity were not checked for 2 binds" in story.checks().notes[0]


@pytest.mark.parametrize("made_room", [True, False])
def test_binds_in_lost_history_are_judged_by_their_outcome(story, made_room):
    story.place(pod("first", 3), "a1")
    story.add(pod("second", 3))
    story.watching = False
    if made_room:
        story.delete("first")
    story.commit(second="a1")
    story.bind("second", "a1")
    story.commit()
    story.relist()
    assert story.at_bind() == ([] if made_room else [("capacity", "second")])
