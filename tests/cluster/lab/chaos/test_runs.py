"""A short chaos run, and the proof that its checker can fail."""

import json
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.chaos.churn import tight_cluster
from cluster.lab.chaos.faults import FAULTS
from cluster.lab.chaos.mix import fault_order, mix
from cluster.lab.chaos.rig import Settings
from cluster.lab.chaos.soak import growth
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.objects import HOSTNAME
from cluster.lab.sandbox.processes import Supervisor
from tests.support import no_commit_log

SHORT_RUN = [
    "hold-binds",
    "delay-watch",
    "two-leaders",
    "freeze-leader",
    "restart-apiserver",
    "cut-apiserver",
    "delete-lease",
    "future-watermark",
    "flush-redis",
    "mend-one-side",
    "lose-replies",
    "answer-500",
    "freeze-all-workers",
    "switch-redis",
    "deep-objects",
    "full-annotations",
    "huge-running-pod",
    "huge-pending-pods",
    "many-odd-pods",
    "slow-webhook",
]


def clean_run(tmp_path, *args):
    supervisor = Supervisor(tmp_path)
    try:
        flags = ["--seed=1", "--nodes=12", "--ordinary-wait=30", f"--report={tmp_path}"]
        chaos = supervisor.spawn("chaos", [*BERTH, "chaos", *args, *flags])
        assert chaos.wait(280) == 0, chaos.log()
    finally:
        supervisor.close()
    return json.loads((tmp_path / "mix.json").read_text())


def test_a_short_run_breaks_no_promise(tmp_path):
    report = clean_run(tmp_path, *SHORT_RUN)
    rows = {row["fault"]: row for row in report["extra"]["Faults by kind"]}
    assert {kind: row["with binds in flight"] for kind, row in rows.items()} == Counter(SHORT_RUN)
    assert int(rows["restart-apiserver"]["seen"].removesuffix(" requests forbidden"))
    assert "late binds answered 409" in rows["hold-binds"]["seen"]
    for kind in "switch-redis", "deep-objects", "slow-webhook":
        assert "ordinary pods bound within" in rows[kind]["seen"]
    for check in ("capacity", "host-ports", "volume-limits", "anti-affinity", "skew", "commit-log"):
        assert report["judged"][check] > 0, check
    assert report["extra"]["Run"][0]["binds"] == len(report["binds"])
    assert "hold-binds" in (tmp_path / "mix.html").read_text()


def test_a_failover_in_mid_eviction_changes_no_plan(tmp_path):
    report = clean_run(tmp_path, "urgent-borrowers", "gang-as-victim", "cheapest-rack", "--rate=5")
    assert all("1 failovers" in row["seen"] for row in report["extra"]["Faults by kind"])
    assert report["judged"]["eviction-loop"] == 14
    assert report["judged"]["gang-topology"] == 2


def test_the_replicas_and_the_audit_follow_a_configuration(tmp_path):
    """The node that it rules out stays empty, and the audit blames no pending pod on that."""
    spared, other = (each["metadata"]["name"] for each in tight_cluster(12)[:2])
    term = {"matchExpressions": [{"key": HOSTNAME, "operator": "NotIn", "values": [spared]}]}
    added = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [
            {
                "schedulerName": "berth",
                "pluginConfig": [{"name": "NodeAffinity", "args": {"addedAffinity": added}}],
            }
        ],
    }
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    report = clean_run(tmp_path, "kill-leader", f"--config={path}")
    assert {bind["node"] for bind in report["binds"]} & {spared, other} == {other}


def test_without_the_commit_log_the_checker_reports_overcommit():
    settings = Settings(nodes=6, replica_command=[sys.executable, no_commit_log.__file__])
    report = mix(settings, ["hold-binds"])
    assert not report.ok
    overcommits = [found for found in report.audit.violations if found.check == "capacity"]
    assert any("contested-late" in found.subject for found in overcommits), report.audit.summary()
    assert "cpu 2000m of 1000m" in " ".join(found.message for found in overcommits)


def test_five_hundred_faults_have_each_kind_equally_often_in_an_order_that_the_seed_fixes():
    order = fault_order(list(FAULTS), 500, seed=7)
    assert {order.count(kind) - 500 // len(FAULTS) for kind in FAULTS} <= {0, 1}
    assert order == fault_order(list(FAULTS), 500, seed=7) != fault_order(list(FAULTS), 500, seed=8)


def test_the_soak_tells_growth_from_noise():
    half_way = {"pods": 50_000, "Redis keys": 9, "replica-0 MiB": 120.0}
    assert not list(growth(half_way, {"pods": 100_000, "Redis keys": 11, "replica-0 MiB": 123.0}))
    leaks = growth(half_way, {"pods": 100_000, "Redis keys": 60, "replica-0 MiB": 125.0})
    assert [leak.partition(" grew")[0] for leak in leaks] == ["Redis keys", "replica-0 MiB"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["kill-everything"], "no scenario or fault is named 'kill-everything'"),
        (["soak", "kill-leader"], "soak takes no faults"),
        (["failover", "delete-lock"], "failover does not time delete-lock"),
        (["kill-leader", "soak"], "name one scenario"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(args, message):
    result = CliRunner().invoke(app, ["chaos", *args])
    assert result.exit_code == 2
    assert message in result.stderr
