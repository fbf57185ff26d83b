"""A shared cluster as `berth queues`, `berth explain`, the page and the metrics show it."""

import json
import re
import time

import pytest
from selenium.webdriver.common.by import By
from typer.testing import CliRunner

from cluster.cli import app
from cluster.explain.line import UNKNOWN_HOLDS
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.gangs import elastic_quota, member, pod_group
from cluster.lab.sandbox.queues import QUEUE, RUN_SECONDS, queue, team
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.monitoring import queries, selectors
from tests.support.browser import browser, shows, text

GPU = "nvidia.com/gpu"
CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- schedulerName: berth
  pluginConfig:
  - {name: Coscheduling, args: {keepRoomAfterSeconds: 1}}
  - {name: FairShare, args: {minRunSeconds: 0}}
"""


def gpus(name, count, namespace, **fields):
    return o.pod(name, namespace=namespace, resources={GPU: count}, **fields)


@pytest.fixture(scope="module")
def cluster(module_sandbox, tmp_path_factory):
    """Vision runs 2 GPUs on each of three nodes. Speech's gang keeps two, and a later pod waits."""
    sandbox, api = module_sandbox, module_sandbox.api
    config = tmp_path_factory.mktemp("queues") / "config.yaml"
    config.write_text(CONFIG)
    api.create_many([team("vision"), team("speech"), o.namespace("quoted")])

    def old(i):
        pod = gpus(f"old-{i}", 2, "vision", nodeName=f"n{i}", annotations={RUN_SECONDS: f"{i}000"})
        return o.owned(pod, "ReplicaSet", "old", "apps/v1")

    api.create_many(
        [
            *(o.node(f"n{i}", resources={GPU: 8}) for i in (1, 2, 3)),
            o.priority_class("high", 10),
            queue("research"),
            queue("vision", {GPU: 8}, parent="research"),
            queue("speech", {GPU: 16}, parent="research"),
            elastic_quota("quoted", {"cpu": 1}, {"cpu": 2}),
            *map(old, (1, 2, 3)),
            pod_group("train", 2, "speech"),
            *(member(f"train-{i}", "train", namespace="speech", resources={GPU: 8}) for i in "01"),
        ]
    )
    sandbox.start_berth(2, 0, ["--config", str(config)])
    wait_until(lambda: "starts by" in str(api.get("Pod", "train-0", "speech")), "room to be kept")
    api.create(gpus("late", 1, "vision", nodeSelector={o.HOSTNAME: "n1"}))
    sandbox.wait_unschedulable("late", "vision")
    for redis in (True, False):
        wait_until(lambda redis=redis: as_json(sandbox, "queues", redis=redis)["held"], "its word")
    return sandbox


def run(sandbox, *args, redis=True):
    flags = ["--kubeconfig", str(sandbox.kubeconfig), "--scheduler-name", sandbox.scheduler_name]
    return CliRunner().invoke(
        app, [*args, *flags, *(["--redis", sandbox.redis_url] * redis)], catch_exceptions=False
    )


def as_json(sandbox, *args, redis=True):
    return json.loads(run(sandbox, *args, "--json", redis=redis).stdout)


def standby_of(sandbox):
    leader = sandbox.leader()
    return next(each for each in sandbox.replicas.values() if each is not leader)


def test_queues_prints_the_tree_the_quotas_and_the_line(cluster):
    said = re.sub(" +", " ", run(cluster, "queues").stdout)
    for line in (
        "Queue guarantee deserved limit share used held demand waiting pods",
        "research - 24 - 23 6 16 23 3",
        "speech - 16 - 16 0 16 16 2",
        "vision - 8 - 7 6 0 7 1",
        "quoted - 1 2 1 0 0 0 0",
        "PodGroup speech/train it has waited long n1, n2",
    ):
        assert line in said


@pytest.mark.parametrize("redis", [True, False])
def test_json_has_places_and_the_promised_start(cluster, redis):
    found = as_json(cluster, "queues", redis=redis)
    waiting = {unit["name"]: unit for unit in found["waiting"]}
    assert sorted(unit["place"] for unit in waiting.values()) == [1, 2]
    assert waiting["vision/late"]["starts_by"] is None
    assert 1500 < waiting["PodGroup speech/train"]["starts_by"] - time.time() < 2100
    assert sorted(found["held"][0]["nodes"].values()) == ["n1", "n2"]


def test_a_name_narrows_it_to_a_subtree(cluster):
    found = as_json(cluster, "queues", "vision")
    assert [each["name"] for each in (*found["queues"], *found["waiting"])] == [
        "vision",
        "vision/late",
    ]
    assert len(as_json(cluster, "queues", "research")["queues"]) == 3
    result = run(cluster, "queues", "visoin")
    assert (result.exit_code, "no Queue" in result.stderr) == (2, True)


@pytest.mark.parametrize("redis", [True, False])
def test_explain_names_the_hold_that_keeps_a_pod_out(cluster, redis):
    said = run(cluster, "explain", "vision/late", redis=redis).stdout
    assert "fits now" not in said
    assert re.search(r"PodGroup speech/train +it has waited long +n1, n2", said)
    assert "and 1 of 1 in Queue vision" in said


def test_without_redis_the_lease_tells_of_the_leader_and_its_configuration(cluster):
    said = run(cluster, "explain", "vision/late", redis=False).stdout
    assert f"{cluster.leader().id} holds the Lease" in said and "led last" not in said
    assert "default profile" not in said + run(cluster, "queues", redis=False).stdout


def test_without_a_leaders_word_explain_says_that_it_cannot_tell(cluster):
    args = ("explain", "vision/late", "--lease-namespace", "default")
    assert UNKNOWN_HOLDS in run(cluster, *args, redis=False).stdout


def test_explain_tells_a_gang_of_scattered_room_and_who_holds_it(cluster):
    said = run(cluster, "explain", "speech/train-0").stdout
    assert "18 GPUs are free, but no whole node, and it needs 2" in said
    assert len(re.findall(r"vision/old-\d +n\d +n\d +has not opted in", said)) == 2
    assert "By team: queue vision has 6." in said
    assert "It starts by " in said
    assert "Queue speech uses 0 nvidia.com/gpu and holds 16 nvidia.com/gpu" in said


def test_the_dashboard_reads_series_that_exist(cluster):
    scrape = cluster.leader().metrics()
    read = {name for query in queries() for name, _ in selectors(query) if "_queue_" in name}
    assert len(read) > 3
    assert [name for name in read if name not in scrape] == []
    assert scrape.value("berth_queue_used", queue="research", resource=GPU) == 6
    assert scrape.value("berth_queue_used", queue="vision", resource="cpu") == 0.3
    assert scrape.value("berth_queue_waiting_pods", queue="speech") == 2


def test_a_standbys_page_shows_the_same_and_the_evictions(cluster):
    api = cluster.api
    with browser() as page:
        page.get(f"{standby_of(cluster).ui_url}#pod=vision/late")
        shows(page, "#queues", r"speech\s+-\s+16\s+-\s+16\s+0\s+16\s+16\s+2")
        shows(page, "#queues", r"PodGroup speech/train\s+speech\s+2\s+16 nvidia.com/gpu.*UTC")
        shows(page, "#explanation", r"Room that is held[\s\S]*PodGroup speech/train")
        assert "fits now" not in text(page, "#explanation")
        shows(page, "#maps", "18 of 24 free, with 0 whole nodes")
        tiles = [
            tile.get_attribute("title") for tile in page.find_elements(By.CSS_SELECTOR, ".map li")
        ]
        assert tiles[1:] == ["n2: 6 of 8 free, held for PodGroup speech/train", "n3: 6 of 8 free"]

        api.delete("Pod", "late", "vision")  # it would start if the gang lost its turn
        api.create(o.pod("lesser", 1, namespace="quoted", nodeName="n3"))
        api.create(o.pod("urgent", 1, namespace="quoted", priorityClassName="high"))
        shows(page, "#evictions", r"preemption\s+quoted/lesser on n3[\s\S]*quoted/urgent")


def test_resource_seconds_are_counted_once_over_a_failover(cluster):
    def counted(replica):
        return replica.metrics().value(
            "berth_queue_resource_seconds_total", queue="vision", resource=GPU
        )

    first, second = cluster.leader(), standby_of(cluster)
    assert "berth_queue_resource_seconds_total" in second.metrics()
    assert "berth_queue_used" not in second.metrics()
    assert (counted(second), counted(first) > 0) == (0, True)
    evictions = [s for s in second.metrics().samples if s.name == "berth_evictions_total"]
    assert {"cause": "reclaim", "queue": "vision"} in [sample.labels for sample in evictions]
    alive_at = time.monotonic()
    first.kill()
    cluster.wait_leader(other_than=first)
    seconds = wait_until(lambda: counted(second), "the successor to count") / 6
    assert 1 <= seconds <= time.monotonic() - alive_at + 2  # its last sign of life came earlier

    cluster.api.delete(QUEUE, "speech")
    wait_until(lambda: 'queue="speech"' not in second.metrics().text, "its series to go")
