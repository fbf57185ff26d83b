"""The configuration file, with the real kube-scheduler as the judge of what is valid."""

import json
import re
import subprocess

import pytest
import yaml

from cluster.lab.sandbox import binaries
from workers.config import ConfigError, load, loads
from workers.engine import DEFAULT_FILTERS, DEFAULT_SCORES, default_config

HEADER = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"


def extenders(*fields):
    entries = (f"{{urlPrefix: 'http://127.0.0.1:1', {each}}}" for each in fields)
    return f"extenders: [{', '.join(entries)}]"


def plugins(text):
    return f"profiles: [{{plugins: {text}}}]"


def args(plugin, text):
    return f"profiles: [{{pluginConfig: [{{name: {plugin}, args: {text}}}]}}]"


def profile(text):
    return loads(HEADER + text).config.profiles["berth"]


@pytest.fixture
def kube_scheduler(tmp_path):
    """Has kube-scheduler check a file and write it back complete. It connects to nothing."""
    kubeconfig, given, written = (tmp_path / name for name in ("kubeconfig", "in", "out"))
    cluster = {"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}
    context = {"name": "c", "context": {"cluster": "c"}}
    kubeconfig.write_text(
        json.dumps({"clusters": [cluster], "contexts": [context], "current-context": "c"})
    )

    def run(text):
        content = yaml.safe_load(HEADER + text)
        content.setdefault("clientConnection", {})["kubeconfig"] = str(kubeconfig)
        given.write_text(yaml.safe_dump(content))
        command = [binaries.find("kube-scheduler"), "--secure-port=0", f"--config={given}"]
        subprocess.run([*command, f"--write-config-to={written}"], capture_output=True, timeout=60)
        if not written.exists():
            return None
        if "DynamicResources" not in text:  # it has a score, and so a weight, only since 1.35
            weightless = r"(name: DynamicResources\s+weight:) 0"
            written.write_text(re.sub(weightless, r"\1 2", written.read_text()))
        return written

    return run


def test_kube_schedulers_own_defaults_load_as_berths(kube_scheduler):
    loaded = load(kube_scheduler(""))
    assert loaded.config.fingerprint == default_config("default-scheduler").fingerprint
    assert (loaded.config.qps, loaded.config.burst, loaded.config.max_backoff) == (50, 100, 10)
    assert loaded.kubeconfig.name == "kubeconfig"
    assert any("leaderElection has no effect" in warning for warning in loaded.warnings)


def test_a_lone_profile_takes_the_schedulers_name():
    for text in ("", "profiles: []", "profiles: [{}]"):
        loaded = loads(HEADER + text, "mine")
        assert (loaded.config, loaded.warnings) == (default_config("mine"), [])
    assert list(loads(HEADER + "profiles: [{schedulerName: a}]", "mine").config.profiles) == ["a"]


def without(names, *dropped):
    return tuple(name for name in names if name not in dropped)


MERGES = {
    "a score is disabled, its filter stays": (
        "{score: {disabled: [{name: NodeAffinity}]}}",
        DEFAULT_FILTERS,
        {name: DEFAULT_SCORES[name] for name in without(DEFAULT_SCORES, "NodeAffinity")},
    ),
    "a star clears one point": (
        "{score: {disabled: [{name: '*'}], enabled: [{name: ImageLocality, weight: 7}]}}",
        DEFAULT_FILTERS,
        {"ImageLocality": 7},
    ),
    "naming a default again resets its weight": (
        "{multiPoint: {enabled: [{name: TaintToleration}]}}",
        DEFAULT_FILTERS,
        {**DEFAULT_SCORES, "TaintToleration": 1},
    ),
    "a point's weight beats multiPoint's": (
        "{multiPoint: {enabled: [{name: ImageLocality, weight: 4}]},"
        " score: {enabled: [{name: ImageLocality, weight: 9}]}}",
        DEFAULT_FILTERS,
        {**DEFAULT_SCORES, "ImageLocality": 9},
    ),
    "an override runs first, a plugin disabled and enabled again runs last": (
        "{filter: {enabled: [{name: NodeName}, {name: VolumeZone}], disabled: [{name: NodeName}]}}",
        ("VolumeZone", *without(DEFAULT_FILTERS, "VolumeZone", "NodeName"), "NodeName"),
        DEFAULT_SCORES,
    ),
    "from nothing": (
        "{multiPoint: {disabled: [{name: '*'}], enabled: [{name: PrioritySort},"
        " {name: DefaultBinder}, {name: NodeResourcesFit, weight: 2}, {name: NodeName}]}}",
        ("NodeResourcesFit", "NodeName"),
        {"NodeResourcesFit": 2},
    ),
}


@pytest.mark.parametrize(("text", "filters", "scores"), MERGES.values(), ids=MERGES)
def test_plugins_merge_with_the_defaults(kube_scheduler, text, filters, scores):
    ours = profile(plugins(text))
    if scores != DEFAULT_SCORES:  # only a profile with the default scores packs
        scores = {name: weight for name, weight in scores.items() if name != "Packing"}
    assert (ours.filters, ours.scores) == (filters, scores)
    theirs = load(kube_scheduler(plugins(text))).config.profiles["default-scheduler"]
    assert (theirs.filters, theirs.scores) == (filters, scores)


def test_preemption_and_optional_plugins():
    assert profile("").post_filters
    assert not profile(plugins("{postFilter: {disabled: [{name: '*'}]}}")).post_filters
    without = profile(plugins("{multiPoint: {disabled: [{name: DefaultPreemption}]}}"))
    assert without.post_filters == ("DynamicResources",)  # so nothing is evicted, even for a quota
    only = "{disabled: [{name: DefaultPreemption}], enabled: [{name: CapacityScheduling}]}"
    for point in ("multiPoint", "postFilter"):
        assert "CapacityScheduling" in profile(plugins(f"{{{point}: {only}}}")).post_filters
    avoid = profile(plugins("{score: {enabled: [{name: NodePreferAvoidPods, weight: 10000}]}}"))
    assert avoid.scores["NodePreferAvoidPods"] == 10000


FULL = """
podInitialBackoffSeconds: 2
podMaxBackoffSeconds: 30
clientConnection: {qps: 12.5}
profiles:
- schedulerName: plain
- schedulerName: packer
  pluginConfig:
  - name: NodeResourcesFit
    args:
      ignoredResourceGroups: [example.com]
      scoringStrategy:
        type: RequestedToCapacityRatio
        resources: [{name: nvidia.com/gpu, weight: 5}]
        requestedToCapacityRatio:
          shape: [{utilization: 0, score: 0}, {utilization: 100, score: 10}]
  - name: NodeResourcesBalancedAllocation
    args: {resources: []}
  - name: InterPodAffinity
    args: {hardPodAffinityWeight: 0, ignorePreferredTermsOfExistingPods: true}
  - name: PodTopologySpread
    args:
      defaultingType: List
      defaultConstraints: [{maxSkew: 2, topologyKey: rack, whenUnsatisfiable: DoNotSchedule}]
  - name: NodeAffinity
    args:
      addedAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [gpu]}]}]
  - name: VolumeBinding
    args: {bindTimeoutSeconds: 30}
"""


def test_arguments_reach_their_plugins(kube_scheduler):
    loaded = loads(HEADER + FULL)
    config, packer = loaded.config, loaded.config.profiles["packer"]
    assert loaded.warnings == []
    assert (config.initial_backoff, config.max_backoff) == (2, 30)
    assert (config.qps, config.burst) == (12.5, 100)
    strategy = packer.args_of("NodeResourcesFit").scoring_strategy
    assert [(r.name, r.weight) for r in strategy.resources] == [("nvidia.com/gpu", 5)]
    assert packer.args_of("InterPodAffinity").hard_pod_affinity_weight == 0
    assert packer.args_of("PodTopologySpread").default_constraints[0].max_skew == 2
    assert packer.args_of("VolumeBinding").bind_timeout_seconds == 30
    assert load(kube_scheduler(FULL)).config.fingerprint == config.fingerprint


FIT = "NodeResourcesFit"
SPREAD = "{maxSkew: 1, topologyKey: a, whenUnsatisfiable: DoNotSchedule}"
INVALID = [
    ("profile: []", r':3: profile: unknown field; did you mean "profiles"'),
    ("podInitialBackoffSeconds: 0", "must be at least 1"),
    ("podInitialBackoffSeconds: 9\npodMaxBackoffSeconds: 8", ":4: podMaxBackoffSeconds: 8 is less"),
    ("percentageOfNodesToScore: 101", "must be at most 100"),
    ("leaderElection: {leaseDuration: 15}", "not a duration"),
    ("clientConnection: {burst: -1}", "clientConnection.burst: must be at least 0"),
    ("profiles: [{schedulerName: a}, {}]", r"profiles\[1\].schedulerName: is required"),
    ("profiles: [{schedulerName: a}, {schedulerName: a}]", "names two profiles"),
    (plugins("{scores: {}}"), 'plugins.scores: unknown field; did you mean "score"'),
    (plugins("{score: {enabled: [{name: ImageLocalty}]}}"), 'did you mean "ImageLocality"'),
    (plugins("{score: {enabled: [{name: SelectorSpread}]}}"), "use PodTopologySpread"),
    (plugins("{filter: {enabled: [{name: ImageLocality}]}}"), "no filter step, only score"),
    (plugins("{filter: {enabled: [{name: NodeName}, {name: NodeName}]}}"), "enabled twice"),
    (plugins("{multiPoint: {disabled: [{name: '*'}]}}"), "PrioritySort must stay enabled"),
    (plugins("{bind: {disabled: [{name: DefaultBinder}]}}"), "DefaultBinder must stay enabled"),
    (args(FIT, "{scoringStrategy: {type: MostAlocated}}"), 'did you mean "MostAllocated"'),
    (args(FIT, "{scoringStrategy: {resources: []}}"), "scoringStrategy.type: is required"),
    (args(FIT, "{scoringStrategie: {}}"), r'pluginConfig\[0\].args.scoringStrategie: .*"scoringS'),
    (args(FIT, "{ignoredResourceGroups: [a/b]}"), "cannot contain '/'"),
    (args(FIT, "{ignoredResources: [a b]}"), "not a valid key"),
    (args(FIT, "{kind: NodeAffinityArgs}"), "args.kind"),
    (
        args(FIT, "{scoringStrategy: {type: MostAllocated, resources: [{name: a, weight: 101}]}}"),
        r"resources\[0\].weight: must be at most 100",
    ),
    (
        args(
            FIT,
            "{scoringStrategy: {type: RequestedToCapacityRatio, requestedToCapacityRatio:"
            " {shape: [{utilization: 9, score: 1}, {utilization: 3, score: 2}]}}}",
        ),
        "increasing order",
    ),
    (args("NodeResourcesBalancedAllocation", "{resources: [{name: a, weight: 2}]}"), "at most 1"),
    (args("InterPodAffinity", "{hardPodAffinityWeight: 101}"), "at most 100"),
    (args("PodTopologySpread", f"{{defaultConstraints: [{SPREAD}]}}"), "defaultingType: List"),
    (
        args("PodTopologySpread", "{defaultingType: List, defaultConstraints: [{maxSkew: 0}]}"),
        "maxSkew: must be at least 1",
    ),
    (
        args(
            "NodeAffinity",
            "{addedAffinity: {requiredDuringSchedulingIgnoredDuringExecution:"
            " {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: In}]}]}}}",
        ),
        "In needs at least one value",
    ),
    (args("VolumeBinding", "{shape: [{utilization: 9}, {utilization: 1}]}"), "increasing order"),
    (
        args("DefaultPreemption", "{minCandidateNodesPercentage: 0, minCandidateNodesAbsolute: 0}"),
        "cannot both be 0",
    ),
    (
        "profiles: [{pluginConfig: [{name: NodeAffinity}, {name: NodeAffinity}]}]",
        "configured twice",
    ),
    (extenders("prioritizeVerb: p"), "weight: must be positive"),
    (extenders("bindVerb: b", "bindVerb: b"), "only one extender may bind"),
    (extenders("managedResources: [{name: cpu}]"), "not an extended resource"),
    (extenders("managedResources: [{name: a.io/b}, {name: a.io/b}]"), "managed twice"),
    (extenders("httpTimeout: 5"), "a duration like"),
    (extenders("enableHttps: true"), 'did you mean "enableHTTPS"'),
    (extenders("tlsConfig: {caData: '-----BEGIN'}"), "caData: is not base64"),
]


@pytest.mark.parametrize(("text", "message"), INVALID)
def test_what_kube_scheduler_refuses_is_refused(kube_scheduler, text, message):
    with pytest.raises(ConfigError, match=message):
        loads(HEADER + text)
    assert kube_scheduler(text) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "extenders: [{urlPrefix: x}]", r"extenders\[0\].urlPrefix: is not a URL"),
        (HEADER + "extenders: [{urlPrefix: 'http://u:p@x'}]", "must hold no user or password"),
        (HEADER + plugins("{score: {disabled: [{name: Imagelocality}]}}"), '"ImageLocality"'),
        (HEADER + plugins("{preBind: {disabled: [{name: '*'}]}}"), "VolumeBinding must be enabled"),
        (HEADER + args("NodeResourceFit", "{}"), 'did you mean "NodeResourcesFit"'),
        (HEADER.replace("/v1", "/v1beta3"), 'did you mean "kubescheduler.config.k8s.io/v1"'),
        ("data: {}\nkind: ConfigMap", ':2: kind: "ConfigMap" is not valid'),
        ("profiles: []", "kind: is required"),
        (HEADER + "profiles: [{schedulerName: my scheduler}]", "schedulerName: .* not a valid"),
        (HEADER + "profiles: []\nprofiles: []", ":4: profiles: duplicate key"),
        (HEADER + "profiles: {}", "profiles: expected a list, got a mapping"),
        (HEADER + "enableProfiling: maybe", 'expected true or false, got "maybe"'),
        ("", "found 0 documents"),
        (f"{HEADER}---\n{HEADER}", "found 2 documents"),
        (HEADER + f"profiles: [{'{},' * 101}]", "limit of 100"),
    ],
)
def test_other_refusals(text, message):
    with pytest.raises(ConfigError, match=message):
        loads(text)


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load(tmp_path / "config.yaml")
    (tmp_path / "config.yaml").write_text(HEADER + "#" * 2**20)
    with pytest.raises(ConfigError, match="limit of 1 MiB"):
        load(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("percentageOfNodesToScore: 50", "percentageOfNodesToScore"),
        ("profiles: [{percentageOfNodesToScore: 5}]", "profiles[0].percentageOfNodesToScore"),
        ("percentageOfPlacementsToScore: 5", "percentageOfPlacementsToScore"),
        ("profiles: [{percentageOfPlacementsToScore: 5}]", "[0].percentageOfPlacementsToScore"),
        ("clientConnection: {burst: 5}", "clientConnection.burst"),
        (plugins("{multiPoint: {disabled: [{name: EBSLimits}]}}"), "multiPoint.disabled[0]"),
        (plugins("{score: {disabled: [{name: NodePorts}]}}"), "score.disabled[0]"),
        (plugins("{preScore: {disabled: [{name: '*'}]}}"), "plugins.preScore"),
        (plugins("{multiPoint: {enabled: [{name: NodeName, weight: 2}]}}"), "enabled[0].weight"),
        (args("NodePreferAvoidPods", "{}"), "pluginConfig[0]"),
    ],
)
def test_a_field_without_effect_is_warned_about_and_changes_nothing(text, path):
    loaded = loads(HEADER + text)
    [warning] = loaded.warnings
    assert f"{path} has no effect: " in warning
    assert loaded.config.fingerprint == default_config().fingerprint


def test_the_points_that_newer_kube_schedulers_write_are_accepted():
    empty = "placementGenerate: {}, placementFeasible: {}, podGroupPostFilter: {}"
    loaded = loads(HEADER + plugins(f"{{{empty}, placementScore: {{enabled: [{{name: A}}]}}}}"))
    [warning] = loaded.warnings
    assert "placementScore has no effect" in warning
    assert loaded.config.fingerprint == default_config().fingerprint


def test_extenders_are_read_as_kube_scheduler_reads_them(kube_scheduler):
    text = extenders(
        "filterVerb: f, ignorable: true, httpTimeout: 1m0.5s, enableHTTPS: true",
        "bindVerb: b, managedResources: [{name: a.io/x, ignoredByScheduler: true}, {name: a.io/y}]",
    )
    assert kube_scheduler(text) is not None
    loaded = loads(HEADER + text + "\n" + args("NodeResourcesFit", "{ignoredResources: [a.io/z]}"))
    binder, ignorable = loaded.config.extenders
    assert (binder.timeout, binder.tls.insecure) == (5, False)
    assert (ignorable.timeout, ignorable.tls.insecure) == (60.5, False)
    fit = loaded.config.profiles["berth"].args["NodeResourcesFit"]
    assert fit.ignored_resources == ("a.io/x",)
    assert "a.io/z has no effect" in loaded.warnings[0]


def test_an_extenders_key_is_not_in_the_text_that_replicas_publish():
    loaded = loads(HEADER + extenders("bindVerb: b, weight: 2, tlsConfig: {keyData: c2VjcmV0}"))
    assert loaded.config.extenders[0].tls.key_data == b"secret"
    assert "c2VjcmV0" not in loaded.text and "secret" not in repr(loaded.config)
    assert loads(loaded.text).config.extenders[0].weight == 2
