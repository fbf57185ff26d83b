"""A configuration removes the false alarms that it would cause, and no true one."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.audit import read_profiles
from cluster.lab.sandbox.objects import node, pod, pod_affinity, pod_anti_affinity, spread
from tests.cluster.lab.audit.story import Story, refused

NODE_POOL = Path(__file__).parents[4] / "deploy/examples/node-pool.yaml"
POOL = yaml.safe_load(NODE_POOL.read_text())["config"]["profiles"][0]
HEADER = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
WEB = {"app": "web"}


def story(profile, *given):
    told = Story(*given)
    told.profiles = read_profiles(HEADER | {"profiles": [profile]}, "berth")
    return told


def plugins(point, **lists):
    return {"plugins": {point: {key: [{"name": name}] for key, name in lists.items()}}}


def args(plugin, **fields):
    return {"pluginConfig": [{"name": plugin, "args": fields}]}


def spreading(when):
    constraint = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": when}
    return args("PodTopologySpread", defaultingType="List", defaultConstraints=[constraint])


# A profile, and whether a small Unschedulable pod beside an empty node is a violation under it.
FITS = {
    "default": ({}, True),
    "a node pool": (POOL, False),
    "a node pool that is not enforced": (POOL | plugins("filter", disabled="NodeAffinity"), True),
    "a filter": (plugins("filter", enabled="Mine"), False),
    "a plugin at every point": (plugins("multiPoint", enabled="Mine"), False),
    "a score": (plugins("score", enabled="Mine"), True),
    "a built-in named again": (plugins("multiPoint", enabled="VolumeZone"), True),
    "hard default spread": (spreading("DoNotSchedule"), False),
    "soft default spread": (spreading("ScheduleAnyway"), True),
    "blanks": ({"plugins": {"filter": None}, "pluginConfig": None}, True),
}


@pytest.mark.parametrize(("profile", "reported"), FITS.values(), ids=FITS)
def test_would_fit(profile, reported):
    found = story(profile, node("n"), refused(pod("p"))).at_end()
    assert found == ([("would-fit", "p")] if reported else [])


def test_a_node_pool_is_enforced_for_its_own_profile_alone():
    told = Story(node("outside"), refused(pod("p")), refused(pod("q", scheduler="any")))
    told.profiles = read_profiles(HEADER | {"profiles": [POOL, {"schedulerName": "any"}]}, "berth")
    assert told.at_end() == [("would-fit", "q")]
    told.add(node("inside", labels={"pool": "berth"}))
    assert told.at_end() == [("would-fit", "p"), ("would-fit", "q")]
    told.place(pod("strayed"), "outside")
    told.place(pod("kept"), "inside")
    assert told.at_bind() == [("node-rules", "strayed")]


@pytest.mark.parametrize(("point", "lost"), [("filter", True), ("permit", False)])
def test_an_unmarked_pod_is_lost_unless_a_plugin_may_hold_it(point, lost):
    stuck = refused(pod("stuck"), "SchedulerError")
    found = story(plugins(point, enabled="Mine"), node("n"), stuck, pod("p")).at_end()
    assert found == [("lost-pod", "stuck")] + [("lost-pod", "p")] * lost


# A filter, and a bind to node a that breaks its rule.
OLD = pod("old", 1, labels=WEB, host_port=80, nodeName="a")
BROKEN = [
    ("NodeResourcesFit", "capacity", pod("p", 4)),
    ("NodePorts", "host-ports", pod("p", host_port=80)),
    ("NodeAffinity", "node-rules", pod("p", nodeSelector={"no": "node"})),
    ("InterPodAffinity", "anti-affinity", pod("p", affinity=pod_anti_affinity(WEB))),
    ("InterPodAffinity", "affinity", pod("p", affinity=pod_affinity({"no": "pod"}))),
    ("PodTopologySpread", "skew", pod("p", labels=WEB, topologySpreadConstraints=[spread(WEB)])),
]


@pytest.mark.parametrize(("plugin", "check", "bound"), BROKEN, ids=[row[1] for row in BROKEN])
def test_a_disabled_filter_takes_its_check_with_it(plugin, check, bound):
    def violations(profile):
        told = story(profile, node("a", 4, zone="a"), node("b", zone="b"), OLD)
        told.place(bound, "a")
        return told.at_bind()

    assert violations(plugins("multiPoint", disabled=plugin)) == []
    assert violations(plugins("filter", disabled="*")) == []
    assert violations(plugins("score", disabled=plugin)) == [(check, "p")]
    assert violations(plugins("filter", disabled="*", enabled=plugin)) == [(check, "p")]


@pytest.mark.parametrize(
    ("fields", "checks"),
    [
        ({"ignoredResources": ["example.com/licence"]}, []),
        ({"ignoredResourceGroups": ["example.com"]}, []),
        ({"ignoredResourceGroups": ["example.org"]}, ["capacity", "overcommit"]),
    ],
)
def test_ignored_resources(fields, checks):
    told, licensed = story(args("NodeResourcesFit", **fields), node("n")), pod("p")
    licensed["spec"]["containers"][0]["resources"]["requests"]["example.com/licence"] = "1"
    told.place(licensed, "n")
    told.commit()
    assert [check for check, _ in told.at_bind() + told.at_end()] == checks


def test_berth_under_the_node_pool_example(sandbox, api, tmp_path):
    def audit(*flags):
        line = ["audit", f"--kubeconfig={sandbox.kubeconfig}", "--settle=0", *flags]
        result = CliRunner().invoke(app, line)
        return result.exit_code, result.stdout

    config = tmp_path / "config.json"
    config.write_text(json.dumps(HEADER | {"profiles": [POOL]}), encoding="utf-16")
    pool = node("in", 1, labels={"pool": "berth"})
    api.create_many([pool, node("out"), pod("p", 2)])
    sandbox.start_berth(args=[f"--config={config}"])
    sandbox.wait_unschedulable("p")

    code, text = audit()
    assert (code, "fits on out" in text, "give it with --config" in text) == (1, True, True)
    for path in (config, NODE_POOL):
        code, text = audit(f"--config={path}")
        assert (code, "Note" in text) == (0, False)
    config.write_text(json.dumps(HEADER | {"profiles": [plugins("filter", enabled="Mine")]}))
    code, text = audit(f"--config={config}")
    assert code == 0
    assert "1 pending pod not tested for a fit: the audit does not know the rules of Mine" in text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "found 0 documents"),
        ("profiles: [", "not valid YAML"),
        ("kind: ConfigMap", "not a KubeSchedulerConfiguration"),
        ("config: {profiles: [{plugins: []}]}", "profiles[0].plugins"),
        (NODE_POOL.read_text().replace("In,", "Is,"), "matchExpressions[0].operator"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, problem):
    (tmp_path / "bad.yaml").write_text(text)
    result = CliRunner().invoke(app, ["audit", f"--config={tmp_path / 'bad.yaml'}"])
    assert result.exit_code == 2
    assert "bad.yaml" in result.stderr
    assert problem in result.stderr
