"""`berth shadow` beside the real kube-scheduler, with a service account that may only read."""

import json
import random
import subprocess

import pytest

from cluster.lab.sandbox import devices
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.objects import node, pod, pod_anti_affinity, spread
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import ROOT

PACKING = {"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": "MostAllocated"}}}
GPUS = 12
X = {"app": "x"}
RULES = [
    {},
    {},
    {},
    {"topologySpreadConstraints": [spread(X)]},
    {"affinity": pod_anti_affinity(X, weight=9)},
]


@pytest.fixture
def reader(sandbox):
    role = ROOT / "deploy" / "examples" / "shadow-reader.yaml"
    sandbox.kubectl("apply", "-f", role)
    yield sandbox.write_kubeconfig("reader", sandbox.service_account_token("berth-shadow"))
    sandbox.kubectl("delete", "-f", role)


def shadow(sandbox, kubeconfig, tmp_path, config, rules):
    api, dice = sandbox.api, random.Random(1)
    nodes = [node(f"n{i}", dice.choice([8, 16]), zone="abc"[i % 3]) for i in range(120)]
    claims = [devices.claim(f"c{i}") for i in range(GPUS)]
    api.create_many([*nodes, *devices.equip(nodes[:GPUS], 1), *claims])
    sandbox.start_kube_scheduler({"percentageOfNodesToScore": 100, **config})
    api.create(pod("warm-up", scheduler="default-scheduler"))
    sandbox.wait_bound("warm-up")
    flags = [f"--kubeconfig={kubeconfig}", f"--report={tmp_path / 'r.html'}", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*BERTH, "shadow", *flags, "--seconds=120"], **pipes) as process:
        assert any("Watching" in line for line in process.stderr)
        pods = [
            pod(
                f"p{i}",
                dice.choice(["500m", 1]),
                "1Gi",
                labels=X,
                scheduler="default-scheduler",
                **dice.choice(rules),
            )
            for i in range(120)
        ]
        for i in range(GPUS):
            pods[i * 8] = devices.pod(f"p{i * 8}", f"c{i}", cpu=1, scheduler="default-scheduler")
        for each in pods[:20]:
            api.create(each)
            sandbox.wait_bound(each["metadata"]["name"])
        api.create_many(pods[20:])
        wait_until(lambda: not api.list("Pod", fieldSelector="spec.nodeName="), "the burst")
        # Its own watch may be a little behind ours.
        api.create(pod("marker", scheduler="default-scheduler"))
        sandbox.wait_bound("marker")
        process.terminate()
        findings = json.loads(process.communicate()[0])
    assert findings["observed"] >= len(pods)
    assert findings["observed"] == (
        findings["agreed"] + len(findings["differed"]) + sum(findings["not_judged"].values())
    )
    return findings


def test_it_finds_no_difference_from_the_default_profile(sandbox, reader, tmp_path):
    findings = shadow(sandbox, reader, tmp_path, {}, RULES)
    assert findings["differed"] == findings["would_place"] == []
    assert findings["agreed"] >= 20


def test_it_finds_the_differences_from_a_packing_profile(sandbox, reader, tmp_path):
    # Balance can cancel packing out, and a random tie would then decide whether a bind differs.
    unbalanced = {"score": {"disabled": [{"name": "NodeResourcesBalancedAllocation"}]}}
    packing = {"profiles": [{"pluginConfig": [PACKING], "plugins": unbalanced}]}
    findings = shadow(sandbox, reader, tmp_path, packing, [{}])
    assert "default/p0" in [each["pod"] for each in findings["differed"]]  # it has a claim
    assert len(findings["differed"]) >= 15
    assert "NodeResourcesFit" in (tmp_path / "r.html").read_text()


def test_missing_rights_are_named(sandbox, tmp_path):
    sandbox.api.create({"kind": "ServiceAccount", "metadata": {"name": "no-rights"}})
    kubeconfig = sandbox.write_kubeconfig("nobody", sandbox.service_account_token("no-rights"))
    done = sandbox.berth("shadow", f"--kubeconfig={kubeconfig}", "--seconds=1")
    assert (done.returncode, "cannot list resource" in done.stderr) == (1, True)
