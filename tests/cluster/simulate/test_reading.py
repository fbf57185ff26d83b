"""Files as people save them, and mistakes as people make them."""

import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.lab.sandbox import objects as o
from cluster.simulate import sources
from tests.support.simulate import (
    cron_job,
    placements,
    refusal,
    run,
    running,
    simulate,
    stored,
    stream,
)

NODE = o.node("n1", cpu=2)
WEB = o.deployment(o.pod("web", cpu=1), 3)
ANSWER = {"web-1": "n1", "web-2": "n1", "web-3": None}


def without_type(obj):
    return {key: value for key, value in obj.items() if key not in ("kind", "apiVersion")}


@pytest.mark.parametrize(
    "objects",
    [
        [NODE, "", "# only a comment", WEB],
        [{"apiVersion": "v1", "kind": "List", "items": [WEB, NODE]}],
        [{"apiVersion": "v1", "kind": "NodeList", "items": [without_type(NODE)]}, WEB],
        [json.dumps([NODE, WEB])],
        [json.dumps(NODE) + "\n" + json.dumps(WEB)],
        [NODE, WEB, "kind: List\nitems:", "{apiVersion: v1, kind: ConfigMap, data: 7}"],
        [NODE, WEB, "{apiVersion: longhorn.io/v1beta2, kind: Node, metadata: {name: n2}}"],
    ],
)
def test_the_same_objects_in_other_wrappings(objects):
    assert placements(*objects) == ANSWER


def test_files_and_folders(tmp_path):
    (tmp_path / "app/.git").mkdir(parents=True)
    (tmp_path / "app/.git/broken.yaml").write_text("{{")
    (tmp_path / "app/README.md").write_text("{{")
    (tmp_path / "app/values.yaml").write_text("replicas: 3")
    (tmp_path / "app/web.YML").write_text(yaml.safe_dump(WEB), "utf-16", newline="\r\n")
    (tmp_path / "nodes").write_text(json.dumps(NODE), "utf-8-sig")
    result = run(tmp_path / "app", tmp_path / "nodes", "--json")
    assert {pod["name"]: pod["node"] for pod in json.loads(result.stdout)["pods"]} == ANSWER
    assert "values.yaml: skipped" in result.stderr
    assert "kind: is required" in run(tmp_path / "app/values.yaml").stderr
    assert "No such file" in run(tmp_path / "absent.yaml").stderr


def test_too_many_files_are_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILES", 2)
    for name in "abc":
        (tmp_path / f"{name}.yaml").write_text("{{")
    assert "more than the limit of 2 files" in run(tmp_path).stderr


def test_unquoted_scalars_keep_their_text():
    def node(name, version):
        return f"""
        kind: Node
        metadata: {{name: {name}, labels: {{version: {version}, spot: no}}}}
        status: {{capacity: {{cpu: 1.5, memory: 1e9}}}}"""

    pod = """
    kind: Pod
    metadata: {name: 123}
    spec:
      nodeSelector: {version: "1.10", spot: "no"}
      containers: [{resources: {limits: {cpu: .5, memory: 1_000_000}}}]"""
    answer = simulate(node("old", "1.1"), node("new", "1.10"), pod)
    assert [(pod["name"], pod["node"]) for pod in answer["pods"]] == [("123", "new")]
    assert answer["nodes"][0]["requested"] == {"cpu": "500m", "memory": "1M", "pods": "1"}


DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      nodeSelector: {}
      containers:
      - name: main
        resources:
          requests: {cpu: 1}
"""
POD = "spec.template.spec"
MAIN = f"{POD}.containers[0]"


@pytest.mark.parametrize(
    ("right", "wrong", "line", "message"),
    [
        ("cpu: 1", "memory: 1GB", 15, f'{MAIN}.resources.requests.memory: "1GB" is not a quantity'),
        ("cpu: 1", "cpu: -1", 15, "not a quantity of zero or more"),
        ("cpu: 1", "cpus: 1", 15, 'did you mean "cpu"'),
        ("cpu: 1", "gpu: 1", 15, "needs a domain"),
        ("cpu: 1}", "cpu: 2}\n          limits: {cpu: 1}", 15, "2 is more than the limit, 1"),
        ("requests", "request", 15, f'{MAIN}.resources.request: unknown field; did you mean "req'),
        ("  requests", "requests", 15, f"{MAIN}.requests: does not belong here"),
        ("nodeSelector", "nodeSelecter", 11, 'did you mean "nodeSelector"'),
        ("nodeSelector: {}", "nodeSelector: [a]", 11, "expected a mapping, got a list"),
        ("nodeSelector: {}", "priorityClassName: top", 11, 'no PriorityClass "top"'),
        ("nodeSelector: {}", "runtimeClassName: kata", 11, 'no RuntimeClass "kata"'),
        ("nodeSelector: {}", "tolerations: [{effect: Noschedule}]", 11, '"NoSchedule"'),
        ("containers", "container", 12, 'did you mean "containers"'),
        ("replicas: 2", "replicas: two", 6, 'spec.replicas: expected a whole number, got "two"'),
        ("replicas: 2", "replicas: -1", 6, "must be at least 0"),
        ("replicas: 2", "replicas: 2000000000", 6, "past the limit of 150,000"),
        ("{labels: {app: web}}", "{labels: {app: db}}", 9, "do not match spec.selector"),
        ("apps/v1", "extensions/v1beta1", 1, "serves Deployment as apps/v1"),
    ],
)
def test_a_mistake_names_its_file_line_object_and_field(right, wrong, line, message):
    error = refusal(DEPLOYMENT.replace(right, wrong))
    assert error.startswith(f"berth: standard input:{line}: Deployment web: ")
    assert message in error


@pytest.mark.parametrize(
    "extra",
    [
        "readinessProbe: {httpGet: {path: /, port: http}}",
        "livenessProbe: {tcpSocket: {port: no}}",
        "env: [{name: UNSET, value: }]",
        "args: [a, null]",
        "ports:",
        "name: again",
    ],
)
def test_what_helm_charts_write_is_read(extra):
    assert placements(NODE, f"{DEPLOYMENT}        {extra}") == {"web-1": "n1", "web-2": "n1"}


def test_the_last_of_two_equal_keys_wins_with_a_note():
    answer = simulate(f"{DEPLOYMENT}  replicas: 1", NODE)
    assert len(answer["pods"]) == 1
    assert answer["notes"] == [
        "standard input:16: spec.replicas: duplicate key; the last one is used"
    ]


@pytest.mark.parametrize("text", ["", "---\n# Source: a.yaml\n", "{kind: List, items: []}"])
def test_empty_input_cannot_pass_a_check(tmp_path, text):
    (tmp_path / "node.json").write_text(json.dumps(NODE))
    result = run(tmp_path / "node.json", "-", "--check", input=text)
    assert result.exit_code == 2
    assert "standard input: holds no objects" in result.stderr
    assert run(tmp_path / "node.json", "-", input=text).exit_code == 0


def test_mistakes_in_an_objects_identity():
    assert 'did you mean "Deployment"' in refusal(WEB | {"kind": "Deploymnet"})
    assert "ASCII letters only" in refusal(NODE | {"kind": "\uff2e\uff4fde"})
    assert "metadata.name: is required" in refusal(WEB | {"metadata": {}})
    assert "expected a Kubernetes object" in refusal("No resources found")
    error = refusal(o.pod("\x1b[2J[bold]p"))
    assert r'"\x1b[2J[bold]p" is not a valid name' in error
    assert error.isprintable()


def test_a_field_from_a_newer_kubernetes_is_only_noted():
    answer = simulate(NODE, o.pod("p", quantumFlux=True))
    assert answer["pods"][0]["node"] == "n1"
    assert answer["notes"] == [
        "standard input: Pod default/p: spec.quantumFlux: unknown field, ignored"
    ]


@pytest.mark.parametrize(
    ("objects", "args", "message"),
    [
        ([o.deployment(o.pod(f"w{n}"), 100_000) for n in (1, 2)], (), "200,000 new pods in all"),
        ([WEB | {"kind": "StatefulSet", "spec": WEB["spec"] | {"replicas": 2**30}}], (), "150,000"),
        ([o.deployment(o.pod("big", hostname="x" * 10_000), 100_000)], (), "limit of 512 MiB"),
        ([NODE], ("--add-nodes", "n1=999999999"), "limit of 20,000"),
        ([NODE], ("--add-nodes", "n1"), "takes NODE=COUNT"),
        ([NODE], ("--add-nodes", "n1=auto", "--add-nodes", "n*=auto"), "only one"),
        ([NODE], ("--remove-nodes", "n11"), 'did you mean "n1"'),
    ],
)
def test_absurd_requests_are_refused(objects, args, message):
    assert message in refusal(*objects, args=args)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[step], (*path, step))


def with_value(value, path, new):
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = with_value(value[path[0]], path[1:], new)
    return changed


CLAIM = {"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Gi"}}}}
RICH = o.deployment(
    o.pod(
        "rich",
        host_port=80,
        hostNetwork=True,
        affinity=o.pod_anti_affinity({"app": "rich"}, weight=1) | o.node_affinity("a", "b"),
        topologySpreadConstraints=[o.spread({"app": "rich"})],
        tolerations=[{"key": "a", "operator": "Exists"}],
        volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": CLAIM}}],
    ),
    2,
)
WORLD = [
    o.node("n1", labels={"a": "b"}, zone="z", taints=[o.taint("a")]),
    RICH | {"kind": "DaemonSet"} | {"spec": {"template": RICH["spec"]["template"]}},
    WEB | {"kind": "StatefulSet", "spec": WEB["spec"] | {"volumeClaimTemplates": [CLAIM]}},
    {"kind": "StorageClass", "metadata": {"name": "s"}, "provisioner": "p"},
    {"kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": {"minAvailable": "50%"}},
    {
        "kind": "ResourceQuota",
        "metadata": {"name": "q"},
        "spec": {
            "hard": {"pods": 9, "limits.memory": "1Gi"},
            "scopeSelector": {
                "matchExpressions": [
                    {"scopeName": "PriorityClass", "operator": "NotIn", "values": ["a"]}
                ]
            },
        },
    },
    cron_job(o.pod("nightly"), concurrencyPolicy="Forbid"),
    stored(o.node("n2")),
    running("web-abc-x", "n2", 1, "ReplicaSet/web-abc", labels={"app": "web"}),
    running("web-0", "n2", 1, "StatefulSet/web", tolerations=[{"operator": "Exists"}]),
    stored(WEB),
    WEB,
]
JUNK = [None, "", "x", -1, 10**30, 1.5, True, [], [None], [{}], {}, {"a": {}}, "\ud800"]


FLAGS = [
    (),
    ("--fail-nodes", "n2", "--explain"),
    ("--remove-nodes", "n2", "--add-nodes", "n1=auto"),
]


def assert_answered_or_refused(text, flags=()):
    result = run("-", *flags, input=text)
    located = r"berth: (standard input:\d+: |no node matches).*\n"
    refused = re.sub(r"berth: trying .*\n", "", result.stderr)
    assert result.exit_code == 0 or (result.exit_code == 2 and re.fullmatch(located, refused))


def test_the_world_that_is_fuzzed_is_valid():
    assert len(placements(*WORLD)) > 5


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(list(places(WORLD))), st.sampled_from(JUNK), st.sampled_from(FLAGS))
def test_no_value_in_any_field_causes_a_crash(path, junk, flags):
    assert_answered_or_refused(json.dumps(with_value(WORLD, path, junk)), flags)


LINES = stream(WORLD).splitlines()
SLIPS = [
    lambda line: "",
    lambda line: f"{line}\n{line}",
    lambda line: f"  {line}",
    lambda line: line[2:],
    lambda line: line.partition(":")[0] + ":",
    lambda line: line.partition(":")[0] + ": http",
    lambda line: line.partition(":")[0] + ": {{ .Values.x }}",
    lambda line: f"{line}\n---",
]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(LINES) - 1), st.sampled_from(SLIPS), max_size=3))
def test_no_slip_in_the_text_causes_a_crash(slips):
    lines = [slips[n](line) if n in slips else line for n, line in enumerate(LINES)]
    assert_answered_or_refused("\n".join(lines))
