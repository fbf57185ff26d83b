"""`berth bench` at a tiny size, on real servers. Only counts are asserted, never speeds."""

import json
import subprocess

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.workloads import SYNTHETIC, build
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.processes import clean_environment

PATIENT = "--run-flag=--lock-ttl=20"  # a busy machine must not change the leader


def bench(out, *args):
    command = [*BERTH, "bench", *args, "--nodes=6", "--runs=1", f"--out={out}"]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert (out / "bench.json").exists(), done.stderr
    return json.loads((out / "bench.json").read_text())["parts"]


def test_both_schedulers_get_the_same_cluster_and_are_audited(tmp_path):
    contenders = ("--contender=berth", "--contender=kube-scheduler", "--replicas=1", "--workers=0")
    parts = bench(tmp_path, "--workload=preemption", "--pods=32", PATIENT, *contenders)
    outcomes = [
        (run["contender"], run.get("binds"), run["void"], run.get("audit"))
        for run in parts["throughput"]["runs"]
    ]
    assert outcomes == [
        ("berth", 4, "", "No violations"),
        ("kube-scheduler", 4, "", "No violations"),
    ]
    assert parts["throughput"]["ratios"][0]["ratio"] > 0


def test_only_one_of_a_pair_is_traced_and_a_cap_loses_none_of_its_spans(tmp_path):
    parts = bench(tmp_path, "tracing", "--pods=400", "--cap=0.3", "--replicas=1", "--workers=0")
    untraced, traced = parts["tracing"]["runs"]
    assert untraced["pods_traced"] == 0 < traced["pods_traced"]
    assert traced["pods_traced"] >= traced["binds"]
    assert untraced["audit"] == traced["audit"] == "No violations"
    assert ("cost_percent" in traced) == (untraced["void"] == traced["void"] == "")


def test_a_shadow_sees_every_bind_of_a_backlog(tmp_path):
    alone = ("--replicas=1", "--workers=0", PATIENT)
    (run,) = bench(tmp_path, "shadow", "--workload=distinct", "--pods=40", *alone)["shadow"]["runs"]
    assert (run["observed"], run["differed"], run["audit"]) == (40, 0, "No violations")


def test_without_an_api_server_the_pods_go_through_redis_and_a_worker(tmp_path):
    parts = bench(tmp_path, "no-api", "--workload=zone-spread", "--pods=300", "--workers=1")
    (run,) = parts["no-api"]["runs"]
    assert "audit" not in run
    assert run["redis_bytes_per_pod"] > 0
    assert run["worker_mib"] > 0
    assert run["worker_shards"] > 0
    assert run["void"] == ""


def test_the_contended_cases_reach_their_ends(tmp_path):
    alone = ("--replicas=1", "--workers=0", PATIENT)
    parts = bench(tmp_path, "waiting-gangs", "quotas", "evicting-gang", "--pods=16", *alone)
    runs = [run for part in parts.values() for run in part["runs"]]
    assert [(run.get("void", ""), run["timed_pods"] > 0) for run in runs] == [("", True)] * 7
    assert [run["victims"] for run in parts["evicting-gang"]["runs"]] == [12, 12]


def test_the_api_server_accepts_every_workload(api):
    for name in SYNTHETIC:
        workload = build(name, Settings(nodes=2, pods=4))
        objects = [*workload.nodes, *workload.setup, *workload.backlog, *workload.arrivals]
        api.create_missing(obj for obj in objects if obj["kind"] == "PriorityClass")
        for obj in objects:
            if obj["kind"] != "PriorityClass":
                assert api.create(obj, dryRun="All")["metadata"]["uid"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--workload=nope"], "no workload is named 'nope'"),
        (["--workload=openb"], "needs --openb"),
        (["--openb", "missing.csv", "missing.csv"], "cannot read missing.csv"),
        (["no-api", "--workload=churn"], "without an API server the workloads are"),
        (["latency", "--replicas=1"], "--replicas 2 or more"),
        (["--prepare-only"], "needs --data"),
        (["--cap=inf"], "finite"),
        (["--run-env=OTEL_PROPAGATORS"], "takes NAME=VALUE"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(args, cause, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # leave pytest's handlers alone
    result = CliRunner().invoke(app, ["bench", *args])
    assert result.exit_code == 2
    assert cause in result.stderr
