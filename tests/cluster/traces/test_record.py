"""Yesterday's questions, asked of a real Jaeger after the pods, the leader and Redis have gone."""

import json
from types import SimpleNamespace

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import gangs
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.jaeger import Jaeger
from cluster.lab.sandbox.waiting import wait_until
from cluster.lab.sandbox.webhook import Webhook
from cluster.observe.pod_trace import trace_id
from tests.e2e.scene import held
from tests.support.browser import browser
from tests.support.wipe import wipe

NEVER_SAMPLED = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}


class Record:
    def __init__(self, sandbox):
        self.sandbox, self.api, self.jaeger = sandbox, sandbox.api, Jaeger(sandbox.supervisor)
        self.jaeger.wait_ready()

    def replica(self, name, env):
        return self.sandbox.start_replica(name, f"--jaeger-url={self.jaeger.url}", env=env)

    def create(self, pod):
        return self.api.create(pod)["metadata"]["uid"]

    def wait_for_span(self, uid, name):
        """Its tags."""

        def tags():
            for span in (self.jaeger.trace(trace_id(uid)) or {"spans": []})["spans"]:
                if span["operationName"] == name:
                    return {tag["key"]: tag["value"] for tag in span["tags"]}
            return None

        return wait_until(tags, f"the span {name}")

    def wait_evicted(self, name, namespace="default"):
        def terminating():
            return "deletionTimestamp" in self.api.get("Pod", name, namespace)["metadata"]

        wait_until(terminating, f"{name} to be evicted")

    def let_go(self, name, namespace="default"):
        self.api.patch("Pod", name, {"metadata": {"finalizers": None}}, namespace)
        self.api.delete("Pod", name, namespace)

    def run(self, command, *args, exit_code=0):
        flags = [f"--jaeger-url={self.jaeger.url}"]
        if command == "explain":
            sandbox = self.sandbox
            flags += [f"--kubeconfig={sandbox.replica_kubeconfig}", f"--redis={sandbox.redis_url}"]
        result = CliRunner().invoke(app, [command, *flags, *args], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    def end(self):
        self.jaeger.process.kill()
        wipe(self.sandbox)


def in_order(text, *facts):
    for fact in facts:
        assert fact in text
        text = text.partition(fact)[2]


class TestEverythingSampled:
    @pytest.fixture(scope="class")
    @classmethod
    def day(cls, shared_sandbox):
        """`db-0` is evicted for another tenant's `urgent`, and its namesake waits on."""
        record, sandbox = Record(shared_sandbox), shared_sandbox
        api, env = record.api, record.jaeger.exporter_variables
        api.create_many([o.node("large", 8), o.node("small", 4), o.namespace("other")])
        api.create_many([o.priority_class("high", 100), gangs.pod_group("train", 2)])
        first = record.replica("first", env).wait_ready()
        sandbox.wait_leader()
        second = record.replica("second", env)
        uids = {
            "gated": record.create(o.pod("gated", None, schedulingGates=[{"name": "a.b/c"}])),
            "member": record.create(gangs.member("member", "train")),
            "old": record.create(held(o.owned(o.pod("db-0", 3), "StatefulSet", "db", "apps/v1"))),
        }
        assert sandbox.wait_bound("db-0") == "large"
        started = {"status": {"startTime": "2020-01-01T00:00:00Z"}}
        api.patch("Pod", "db-0", started, subresource="status")
        uids["urgent"] = record.create(
            o.pod("urgent", 8, namespace="other", priorityClassName="high")
        )
        record.wait_evicted("db-0")
        record.let_go("db-0")
        uids["new"] = record.create(o.owned(o.pod("db-0", 5), "StatefulSet", "db", "apps/v1"))
        last_spans = {"urgent": "schedule", "new": "attempt", "old": "evicted"}
        for name, span in (last_spans | {"gated": "held back", "member": "held back"}).items():
            record.wait_for_span(uids[name], span)
        counted = first.metrics().value("berth_evictions_total", cause="preemption", queue="")
        second.wait_ready()
        first.kill()
        sandbox.restart_redis()
        sandbox.wait_leader(other_than=first)
        yield SimpleNamespace(record=record, uids=uids, first=first, second=second, counted=counted)
        record.end()

    def test_pods_that_shared_a_name_have_a_story_each(self, day):
        in_order(
            day.record.run("explain", "db-0"),
            "default/db-0 is pending",
            "2 pods have had this name",
            day.uids["new"],
            "It was refused: 0/2 nodes are available: 2 Insufficient cpu",
            "An earlier pod of this name",
            day.uids["old"],
            "Berth chose large, the best of 2 nodes",
            "It was bound to large",
            "It was evicted from large, after running for",
            "Cause: preemption",
            "The room was for other/urgent",
            "Its priority was 0, and the preemptor's 100",
            "Why the earlier pod got its node",
            "weighted mean",
        )

    def test_the_scores_and_weights_give_the_totals(self, day):
        decision = day.record.run("explain", "db-0", "--json")["past"]["stories"][1]["decision"]
        weights = decision["weights"]
        assert [ranked["node"] for ranked in decision["ranking"]] == ["large", "small"]
        for ranked in decision["ranking"]:
            total = sum(score * weights[plugin] for plugin, score in ranked["scores"].items())
            assert ranked["total"] == pytest.approx(total / sum(weights.values()), abs=0.1)

    def test_a_preemptor_that_is_gone_says_whom_it_evicted_and_why_it_has_no_ranking(self, day):
        record = day.record
        assert "No ranking is on record" not in record.run("explain", "other/urgent")
        record.api.create(o.pod("filler", 8, nodeName="large", priorityClassName="high"))
        record.api.delete("Pod", "urgent", "other")
        in_order(
            record.run("explain", "other/urgent"),
            "other/urgent no longer exists",
            "It was refused",
            "It evicted default/db-0",
            "It had been nominated to that node",
            "It was bound to large",
        )
        assert record.run("explain", "other/urgent", "--json")["state"] == "gone"
        assert "has no trace of it" in record.run("explain", "other/never", exit_code=2)

    def test_victim_and_preemptor_lead_to_each_other(self, day):
        record, old, urgent = day.record, day.uids["old"], day.uids["urgent"]
        assert record.wait_for_span(old, "evicted")["berth.preemptor.trace_id"] == trace_id(urgent)
        assert record.wait_for_span(urgent, "preempt")["berth.victim.trace_ids"] == trace_id(old)

    def test_the_event_names_no_other_tenants_pod_and_the_log_does(self, day):
        [event] = day.record.api.list("Event", fieldSelector="reason=Preempted")
        assert "Cause: preemption" in event["message"]
        assert "urgent" not in event["message"]
        in_order(day.first.log(), "Evicted default/db-0 from large.", "for other/urgent")
        assert day.counted == 1

    def test_a_workload_that_is_gone(self, day):
        text = day.record.run("explain", "sts/db")
        in_order(text, "statefulset/db no longer exists", "1 waiting, 1 evicted", "other/urgent")

    def test_the_page_tells_it_too(self, day):
        with browser() as page:

            def shown(text):
                script = "return document.getElementById('story').innerText"
                wait_until(lambda: text in page.execute_script(script), text)

            page.get(f"{day.second.ui_url}#pod=default/member")
            shown("to have 2 members")
            link = page.find_element(By.LINK_TEXT, "Trace in Jaeger").get_attribute("href")
            assert link == f"{day.record.jaeger.url}/trace/{trace_id(day.uids['member'])}"
            box = page.find_element(By.ID, "story-of")
            wait_until(box.is_displayed, "the form")
            for name, text in (("db-0", "It was evicted"), ("never", "has no trace of it")):
                box.clear()
                box.send_keys(name, Keys.ENTER)
                shown(text)
            assert not page.find_elements(By.LINK_TEXT, "Trace in Jaeger")

    def test_the_report_has_losses_and_the_waits_that_go_on(self, day, tmp_path):
        path = tmp_path / "report.html"
        report = day.record.run("traces", "--json", "--since=1h", f"--html={path}")
        [loss] = report["losses"]
        assert (loss["loser"], loss["winner"]) == ("default/statefulset/db", "other/urgent")
        assert (loss["cause"], loss["held"]) == ("preemption", {"cpu": "3"})
        pending = {(w["name"], w["cause"]): w["pending"] for w in report["waits_by_namespace"]}
        assert pending["default", "Insufficient cpu"] == 1
        assert pending["default", "Waiting for its scheduling gates to be removed"] == 1
        assert pending["default", "Waiting for its gang to have 2 members"] == 1
        assert pending["other", "Its victims to leave"] == 0
        for text in (path.read_text(), day.record.run("traces")):
            in_order(text, "Waits by namespace", "Evictions", "The room was for other/urgent")
        early = day.record.run("traces", "--since=3h", "--until=2h", exit_code=1)
        assert "has no trace of a pod" in early

    def test_a_gate_that_opens_under_the_next_leader_is_part_of_the_wait(self, day):
        record = day.record
        wait_until(lambda: "Leading epoch" in day.second.log(), "the takeover")

        def marks():
            spans = record.jaeger.trace(trace_id(day.uids["gated"]))["spans"]
            return sum(span["operationName"] == "held back" for span in spans)

        wait_until(lambda: marks() == 2, "the successor to report the gate")
        record.api.patch("Pod", "gated", {"spec": {"schedulingGates": None}})
        record.wait_for_span(day.uids["gated"], "schedule")
        text = record.run("explain", "gated")
        assert text.count("held it back") == 1
        in_order(text, "SchedulingGates held it back", "no longer held back", "It was bound to")
        slowest = record.run("traces", "--json")["slowest"][0]
        assert slowest["pod"] == "default/gated"
        assert slowest["stages"]["gated"] > 1
        assert "untraced" not in slowest["stages"]


@pytest.fixture
def record(shared_sandbox):
    record = Record(shared_sandbox)
    yield record
    record.end()


def test_a_successor_tells_of_evictions_whose_spans_died_with_their_leader(record):
    """No pod is sampled, and the first leader's spans reach nobody."""
    sandbox, api = record.sandbox, record.api

    def on(node):
        return {"nodeSelector": {"kubernetes.io/hostname": node}}

    api.create_many([o.node(name, 4) for name in ("a", "b", "c")])
    api.create_many([o.priority_class("high", 100), o.namespace("owner"), o.namespace("borrower")])
    api.create(gangs.elastic_quota("owner", {"cpu": 8}, {"cpu": 20}))
    api.create(gangs.elastic_quota("borrower", {"cpu": 0}, {"cpu": 20}))
    api.create(gangs.pod_group("g", 3, scheduleTimeoutSeconds=1))
    first = record.replica("first", {}).wait_ready()
    sandbox.wait_leader()
    second = record.replica("second", record.jaeger.exporter_variables | NEVER_SAMPLED)
    uids = {"lone": record.create(held(o.pod("lone", 4, nodeName="b")))}
    for name in ("b0", "b1"):
        uids[name] = record.create(held(o.pod(name, 2, namespace="borrower", nodeName="a")))
    second.wait_ready()
    mine = record.create(o.pod("mine", 4, namespace="owner", **on("a")))
    record.create(o.pod("urgent", 4, priorityClassName="high", **on("b")))
    for name, namespace in (("lone", "default"), ("b0", "borrower"), ("b1", "borrower")):
        record.wait_evicted(name, namespace)
    record.let_go("b0", "borrower")
    with (
        Webhook(sandbox, ["pods/binding"], refusal="not you", names=["g2"]),
        Webhook(sandbox, ["pods"], operations=["DELETE"], refusal="not yet", names=["g1"]),
    ):
        for name in ("g0", "g1", "g2"):
            uids[name] = record.create(held(gangs.member(name, "g", 1, **on("c"))))
        record.wait_evicted("g0")
        first.kill()
        sandbox.wait_leader(other_than=first)
        assert record.wait_for_span(uids["g0"], "evicted")["berth.cause"] == "roll-back"
        assert record.jaeger.trace(trace_id(uids["g1"])) is None  # which still runs
        assert record.run("explain", "g1", "--json")["trace_url"] is None
    for name in ("b0", "b1"):
        tags = record.wait_for_span(uids[name], "evicted")
        assert (tags["berth.cause"], tags["berth.preemptor"]) == ("reclaim", "owner/mine")
    victims = record.wait_for_span(mine, "preempt")["berth.victim.trace_ids"]
    assert set(victims.split(",")) == {trace_id(uids["b0"]), trace_id(uids["b1"])}
    assert record.wait_for_span(uids["lone"], "evicted")["berth.preemptor"] == "default/urgent"
    text = record.run("explain", "borrower/b0")
    in_order(text, "no longer exists", "not sampled", "evicted from a", "Cause: reclaim")
    in_order(text, "Its queue was borrower", "used 4 cpu", "preemptor's queue was owner", "share")
    causes = {loss["cause"] for loss in record.run("traces", "--json")["losses"]}
    assert causes == {"reclaim", "preemption", "roll-back"}
    assert second.metrics().value("berth_evictions_total", cause="reclaim") == 0
    assert len(api.list("Event", "borrower", fieldSelector="reason=Preempted")) == 2
