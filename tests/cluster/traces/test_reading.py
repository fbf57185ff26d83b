"""Stories, waits and losses from spans whose answers can be worked out by hand."""

import pytest

from cluster.explain.story import story_of
from cluster.lab.sandbox import objects
from cluster.observe.evictions import Eviction
from cluster.observe.names import owners
from cluster.traces.losses import eviction_in, losses
from cluster.traces.page import page
from cluster.traces.replies import Span
from cluster.traces.summary import summarise, with_waits_and_evictions
from cluster.traces.times import moment
from cluster.traces.waits import waits
from workers.model import parse

NAMES = {"k8s.namespace.name": "ns", "k8s.pod.name": "p", "k8s.pod.uid": "u"}
NO_GPU = "0/9 nodes are available: 9 Insufficient gpu. preemption: not eligible."
AT_CAPABILITY = "Queue a has too little left of its capability of 12 nvidia.com/gpu"
RECLAIMED = Eviction(
    at=5,
    namespace="ns",
    name="p",
    uid="u",
    node="n",
    cause="reclaim",
    workload="job/j",
    queue="a",
    held={"cpu": "1500m", "memory": "1Gi"},
    ran_seconds=60,
    preemptor="other/secret",
    facts={
        "victim.used": "9 cpu",
        "victim.share": "4 cpu",
        "preemptor.queue": "b",
        "preemptor.used": "1 cpu",
        "preemptor.share": "6 cpu",
    },
)


def span(name, start, end, **tags):
    return Span(name, start, end, NAMES | {f"berth.{tag}": value for tag, value in tags.items()})


def refused(at, reasons=NO_GPU, **tags):
    return span("attempt", at, at, result="unschedulable", reasons=reasons, **tags)


def span_of(eviction, **more):
    tags = {tag: str(value) for tag, value in eviction.attributes().items()}
    return Span("evicted", eviction.at, eviction.at, tags | more)


# A pod's spans when it is 1,000, and the seconds that it has waited for each cause.
WAITS = {
    "still gated": ([span("held back", 10, 10, plugins="G")], {"Held back by G": 990}),
    "one gate and then another": (
        [
            span("held back", 0, 0, plugins="G"),
            span("gated", 0, 400),
            span("held back", 400, 400, plugins="H"),
        ],
        {"Held back by G": 400, "Held back by H": 600},
    ),
    "refused, and not heard of since": ([refused(0)], {"Insufficient gpu": 300}),
    "a gang, a quota and then victims": (
        [
            refused(0, f"PodGroup ns/g10/x needs 4, and only 2 fit. For m: {NO_GPU}"),
            span("unschedulableQ", 0, 10),
            refused(10, "over its max", plugins="Quota"),
            span("unschedulableQ", 10, 30),
            refused(30, nominated_node="n"),
            span("unschedulableQ", 30, 70),
            span("activeQ", 70, 71),
            span("schedule", 0, 71, result="deleted"),
        ],
        {"Insufficient gpu": 10, "Over its max": 20, "Its victims to leave": 40, "Its turn": 1},
    ),
    "refused, and then under a leader that knew nothing of that": (
        [span("activeQ", 0, 900), refused(1), refused(900)],
        {"Its turn": 1, "Insufficient gpu": 999},
    ),
    "gangs that are held back for different causes": (
        [
            span("held back", 0, 0, reasons="waiting for KAI PodGroup ns/g to have 3 members"),
            span("gated", 0, 400),
            span("held back", 400, 400, reasons="berth/gang-size must be a number, 1 or more"),
        ],
        {
            "Waiting for its gang to have 3 members": 400,
            "Berth/gang-size must be a number, 1 or more": 600,
        },
    ),
    "a gang over its queue's capability": (
        [refused(0, f"Job gang ns/j: {AT_CAPABILITY}. Room is kept.", plugins="Coscheduling")],
        {AT_CAPABILITY: 300},
    ),
    "only evicted": ([span_of(RECLAIMED)], {}),
}


@pytest.mark.parametrize(("spans", "wanted"), WAITS.values(), ids=WAITS)
def test_each_moment_of_a_wait_has_the_cause_of_the_last_verdict(spans, wanted):
    by_namespace, by_queue = waits({"t": spans}, now=1000)
    assert {wait.cause: wait.total for wait in by_namespace} == wanted
    assert not by_queue


def test_waits_add_up_by_queue():
    traces = {str(at): [refused(at, queue="a")] for at in (900, 990)}
    [wait] = waits(traces, now=1000)[1]
    assert (wait.name, wait.pods, wait.pending, wait.total, wait.longest) == ("a", 2, 2, 110, 100)


def test_an_eviction_comes_back_from_its_span_and_the_first_hand_account_counts():
    hearsay = span_of(RECLAIMED, **{"berth.inherited": "true", "berth.cause": "x"})
    assert eviction_in([hearsay._replace(start=0), span_of(RECLAIMED)]) == RECLAIMED
    [loss] = losses([RECLAIMED] * 3)
    assert (loss.loser, loss.winner_queue, loss.ran_seconds) == ("ns/job/j", "b", 180)
    assert loss.held == {"cpu": "4500m", "memory": "3Gi"}


def test_a_tenant_hears_of_its_own_queue_alone():
    own = "Its queue was a, which used 9 cpu; its share was 4 cpu."
    assert RECLAIMED.why(for_tenant=True).endswith(f"borrowed). {own}")
    theirs = "The preemptor's queue was b, which used 1 cpu; its share was 6 cpu."
    assert RECLAIMED.why().endswith(f"other/secret. {own} {theirs}")


def test_refusals_for_one_cause_are_told_once():
    spans = [refused(at, NO_GPU.replace("9", str(at))) for at in (1, 2, 3)]
    steps = story_of("t", [*spans, refused(4, "over its max")]).steps
    assert [step.at for step in steps] == [1, 4]
    assert "This happened 3 times, the last at 1970-01-01 00:00:03 UTC" in steps[0].text


def test_a_trace_of_release_0_2_does_not_pass_for_a_nominated_pod():
    [step] = story_of("t", [span("attempt", 0, 1, result="placed", feasible_nodes="3")]).steps
    assert "Its trace has no scores" in step.text


def test_the_html_report_keeps_names_as_text():
    evicted = {'"><img>': [span_of(RECLAIMED, **{"berth.queue": "<img>", "k8s.pod.name": "<img>"})]}
    html = page(with_waits_and_evictions(summarise([], [], [], ""), {}, evicted, 0, "http://j"))
    assert "<img>" not in html
    assert html.count("&lt;img&gt;") == 4


@pytest.mark.parametrize(
    ("kind", "name", "tags"),
    [
        ("ReplicaSet", "web-abc", ["deployment/web", "replicaset/web-abc"]),
        ("Job", "nightly-29500000", ["cronjob/nightly", "job/nightly-29500000"]),
        ("Job", "run-7", ["job/run-7"]),
        ("Job", "run-20260301", ["job/run-20260301"]),
    ],
)
def test_a_pod_is_found_by_its_workload_and_by_its_controller(kind, name, tags):
    pod = objects.owned(objects.pod("p", labels={"pod-template-hash": "abc"}), kind, name)
    assert list(owners(parse("Pod", pod)).values()) == tags


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("90m", 94_600),
        (" 1h30m ", 94_600),
        ("99w", 0),
        ("1970-01-02", 86_400),
        ("1970-01-01 03:00:00 UTC", 10_800),
        ("1970-01-01T03:00+01:00", 7200),
    ],
)
def test_moments(text, wanted):
    assert moment(text, now=100_000) == wanted


@pytest.mark.parametrize("text", ["yesterday", "5", "-1h", "03:00"])
def test_what_is_no_moment(text):
    with pytest.raises(ValueError, match="such as 90m"):
        moment(text, now=0)
