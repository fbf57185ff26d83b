"""What the chart renders, and what it refuses to."""

import itertools
import os
import re
import shutil

import pytest
import yaml

from cluster.lab.sandbox import binaries, gangs, objects
from tests.deploy.chart import (
    CHART,
    DEPLOY,
    example,
    helm,
    named,
    of_kind,
    pod_templates,
    render,
    run,
)
from tests.upgrade.release import COMMIT
from workers import __version__
from workers.engine import default_config

STATIC = example("static-pod.yaml")
EXTERNAL = {"redis": {"external": {"urlSecret": "mine", "caSecret": "my-ca"}}}


@pytest.fixture(scope="module")
def rendered():
    return render({"tracing": {"jaeger": {"enabled": True}}})


def test_helm_lint_passes():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values={})


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_the_manifests_and_the_sandboxs_roles_are_the_output_of_the_chart(tmp_path):
    path = f"{binaries.find('helm').parent}{os.pathsep}{os.environ['PATH']}"
    run(DEPLOY / "render.sh", tmp_path, env={"PATH": path})
    sandbox = ("cluster/lab/sandbox/roles.yaml", "cluster/lab/sandbox/crds.yaml")
    for name in ("deploy/manifests/berth.yaml", *sandbox):
        committed = (DEPLOY.parent / name).read_text()
        assert committed == (tmp_path / name).read_text(), "run deploy/render.sh"
        assert not of_kind(filter(None, yaml.safe_load_all(committed)), "Secret")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"schedulerName": "default-scheduler"}, "place its own pods"),
        ({"config": {"profiles": [{"schedulerName": "default-scheduler"}]}}, "place its own pods"),
        ({"placement": {"schedulerName": "berth"}}, "place its own pods"),
        (STATIC | {"redis": {"external": {"urlSecret": "a", "passwordSecret": "b"}}}, "in the URL"),
        (STATIC | {"tracing": {"jaeger": {"enabled": True}}}, "tracing.endpoint"),
        ({"worker": {"extraArgs": ["--redis=redis://:secret@redis"]}}, "urlSecret"),
        ({"scheduler": {"replica": 3}}, "replica"),
        ({"scheduler": {"port": 80}}, "scheduler/port"),
        ({"schedulerName": "Two Words"}, "schedulerName"),
        ({"redis": {"maxMemory": "1gb\nrequirepass x"}}, "maxMemory"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        render(values)


def test_an_image_must_be_named():
    with pytest.raises(AssertionError, match=r"Set image\.repository"):
        helm("template", CHART)


def test_only_the_replicas_get_a_token(rendered):
    specs = {name: template["spec"] for name, template in pod_templates(rendered).items()}
    assert [name for name in specs if specs[name]["automountServiceAccountToken"]] == ["berth"]
    assert [name for name in specs if "serviceAccountName" in specs[name]] == ["berth"]


def test_berth_and_redis_are_critical_spread_and_guarded_against_drains(rendered):
    for name in ("berth", "berth-worker", "berth-redis"):
        template = pod_templates(rendered)[name]
        own = {"matchLabels": template["metadata"]["labels"]}
        by_node = template["spec"]["topologySpreadConstraints"][0]
        assert template["spec"]["priorityClassName"] == "system-cluster-critical"
        assert (by_node["topologyKey"], by_node["labelSelector"]) == ("kubernetes.io/hostname", own)
        assert named(rendered, "PodDisruptionBudget", name)["spec"]["selector"] == own


def test_network_policies_admit_only_the_needed_connections(rendered):
    labels = {name: t["metadata"]["labels"] for name, t in pod_templates(rendered).items()}
    labels["other release"] = labels["berth"] | {"app.kubernetes.io/instance": "other"}
    policies = [policy["spec"] for policy in of_kind(rendered, "NetworkPolicy")]

    def selects(selector, pod):
        return selector.get("matchLabels", {}).items() <= labels[pod].items() and all(
            labels[pod][term["key"]] in term["values"]
            for term in selector.get("matchExpressions", ())
        )

    def allows(pod, direction, peers, peer, port):
        own = [p for p in policies if selects(p["podSelector"], pod)]
        own = [p for p in own if direction in p["policyTypes"]]
        return not own or any(
            {"port": port} in rule["ports"]
            and any(selects(entry.get("podSelector", {}), peer) for entry in rule[peers])
            for policy in own
            for rule in policy.get(direction.lower(), ())
        )

    def clients(server, port):
        return {
            pod
            for pod in labels
            if allows(pod, "Egress", "to", server, port)
            and allows(server, "Ingress", "from", pod, port)
        }

    assert clients("berth-redis", 6379) == {"berth", "berth-worker", "berth-redis"}
    assert clients("berth-redis", 26379) == {"berth", "berth-worker", "berth-redis"}
    assert clients("berth-jaeger", 4318) == {"berth", "berth-worker"}
    assert clients("berth-jaeger", 16686) == {"berth"}
    assert clients("berth", "http") == {"berth", "other release"}


def test_your_own_redis_takes_the_place_of_the_bundled_set():
    rendered = render(EXTERNAL)
    assert not [obj for obj in rendered if "redis" in obj["metadata"]["name"]]
    for template in pod_templates(rendered).values():
        (container,) = template["spec"]["containers"]
        url = {"secretKeyRef": {"name": "mine", "key": "url"}}
        assert {"name": "BERTH_REDIS", "valueFrom": url} in container["env"]
        assert "/etc/berth/redis" in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_your_own_redis_can_have_a_password_and_a_client_certificate():
    external = {"urlSecret": "mine", "passwordSecret": "word", "clientCertificateSecret": "me"}
    for template in pod_templates(render({"redis": {"external": external}})).values():
        (container,) = template["spec"]["containers"]
        password = {"secretKeyRef": {"name": "word", "key": "password"}}
        assert {"name": "BERTH_REDIS_PASSWORD", "valueFrom": password} in container["env"]
        assert {"name": "redis-client", "secret": {"secretName": "me"}} in (
            template["spec"]["volumes"]
        )
        assert "redis-client" in [mount["name"] for mount in container["volumeMounts"]]


def test_a_static_pod_takes_the_deployments_place_and_refers_to_no_secret():
    external = {"urlSecret": "mine", "caSecret": "ca", "clientCertificateSecret": "me"}
    rendered = render(STATIC | {"redis": {"external": external}})
    assert list(pod_templates(rendered)) == ["berth-worker"]
    data = named(rendered, "ConfigMap", "berth-static-pod")["data"]
    spec = yaml.safe_load(data["manifest"])["spec"]
    assert all("hostPath" in volume for volume in spec["volumes"])
    assert "secretKeyRef" not in data["manifest"]
    assert not data["sentinels"]
    assert data["secrets"].splitlines() == [
        "redis-url mine url",
        "redis/ca.crt ca ca.crt",
        "redis-client/tls.crt me tls.crt",
        "redis-client/tls.key me tls.key",
    ]


def test_only_static_pods_open_redis_and_the_roles_to_more_than_the_release(rendered):
    def outsiders(objects):
        bindings = of_kind(objects, "RoleBinding", "ClusterRoleBinding")
        users = [s["name"] for each in bindings for s in each["subjects"] if s["kind"] == "User"]
        rules = named(objects, "NetworkPolicy", "berth-redis")["spec"]["ingress"][1:]
        return users, [rule.get("from") for rule in rules]

    nodes = [{"ipBlock": {"cidr": "192.0.2.0/28"}}]
    narrowed = render(STATIC | {"staticPod": {"enabled": True, "redisFrom": nodes}})
    assert outsiders(rendered) == ([], [])
    assert outsiders(narrowed) == (["system:kube-scheduler"] * 3, [nodes])
    assert outsiders(render(STATIC))[1] == [None]


def test_a_platform_teams_settings_reach_the_pods_but_not_the_selectors():
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    volume, mount = (
        {"name": "tls", "secret": {"secretName": "x"}},
        {"name": "tls", "mountPath": "/x"},
    )
    values = {
        "podLabels": {"team": "true", "app.kubernetes.io/component": "theirs"},
        "podAnnotations": {"note": "a: b"},
        "placement": {"affinity": {"nodeAffinity": required}},
        "serviceAccount": {"annotations": {"role": "r"}},
        "scheduler": {"extraVolumes": [volume], "extraVolumeMounts": [mount]},
    }
    rendered = render(values)
    for workload in of_kind(rendered, "Deployment", "StatefulSet"):
        selector, template = workload["spec"]["selector"], workload["spec"]["template"]
        assert template["metadata"]["labels"] == selector["matchLabels"] | {"team": "true"}
        assert template["metadata"]["annotations"]["note"] == "a: b"
        assert template["spec"]["affinity"]["nodeAffinity"] == required
        is_scheduler = workload["metadata"]["name"] == "berth"
        assert (volume in (template["spec"]["volumes"] or ())) == is_scheduler
        mounts = template["spec"]["containers"][0]["volumeMounts"] or ()
        assert (mount in mounts) == is_scheduler
    assert named(rendered, "ServiceAccount", "berth")["metadata"]["annotations"] == {"role": "r"}


def test_no_empty_dir_blocks_a_drain_or_cluster_autoscaler(rendered):
    for template in pod_templates(rendered).values():
        assert not [each for each in template["spec"].get("volumes") or () if "emptyDir" in each]


def test_redis_members_keep_apart_beside_your_own_rules_unless_spreading_is_only_preferred():
    theirs = objects.pod_anti_affinity({"app": "noisy"})

    def rules(**placement):
        rendered = render({"placement": {"affinity": theirs, **placement}})
        return {name: each["spec"]["affinity"] for name, each in pod_templates(rendered).items()}

    labels = pod_templates(render())["berth-redis"]["metadata"]["labels"]
    ((required, own),) = objects.pod_anti_affinity(labels)["podAntiAffinity"].items()
    both = {"podAntiAffinity": {required: theirs["podAntiAffinity"][required] + own}}
    assert rules() == {"berth": theirs, "berth-worker": theirs, "berth-redis": both}
    assert rules(whenUnsatisfiable="ScheduleAnyway")["berth-redis"] == theirs


def test_values_kept_from_the_release_still_render(tmp_path):
    """`helm upgrade --reuse-values` leaves out the defaults of every value added since."""
    chart = shutil.copytree(CHART, tmp_path / "berth")
    released = run("git", "show", f"{COMMIT}:deploy/helm/berth/values.yaml", cwd=DEPLOY)
    (chart / "values.yaml").write_text(released)
    assert "kind: StatefulSet" in helm("template", chart, values={})


def test_a_change_of_configuration_restarts_only_the_replicas():
    before = pod_templates(render(example("node-pool.yaml")))
    after = pod_templates(render({"config": {"profiles": [{"schedulerName": "berth"}]}}))
    assert before["berth"]["spec"] == after["berth"]["spec"]
    assert before["berth"]["metadata"] != after["berth"]["metadata"]
    assert before["berth-worker"] == after["berth-worker"]


def test_a_digest_takes_the_place_of_the_tag():
    digest = "sha256:" + "0" * 64
    spec = pod_templates(render({"image": {"digest": digest}}))["berth"]["spec"]
    assert spec["containers"][0]["image"] == f"registry.example.com/berth@{digest}"


def test_the_longest_release_name_gives_valid_names():
    rendered = render({"monitoring": {"dashboard": True}}, release="x" * 53)
    for obj in of_kind(rendered, "Service", "Deployment", "StatefulSet"):
        # A StatefulSet's pods are labelled with its name and a hash of eleven characters.
        limit = 52 if obj["kind"] == "StatefulSet" else 63
        assert re.fullmatch(f"[-a-z0-9]{{1,{limit}}}", obj["metadata"]["name"])


def test_the_sandboxs_custom_resources_are_installed_only_on_request(rendered):
    assert not of_kind(rendered, "CustomResourceDefinition")
    for value, group in (("installCRDs", "x-k8s.io"), ("installQueueCRDs", "volcano.sh")):
        installed = of_kind(render({value: True}), "CustomResourceDefinition")
        assert [crd["spec"]["group"] for crd in installed] == [f"scheduling.{group}"] * 2
        for crd in installed:
            assert crd["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
            assert crd in yaml.safe_load_all(gangs.CRDS.read_text())


def test_volcanos_groups_may_be_patched_only_in_volcanos_place(rendered):
    def may_patch(objects):
        (role,) = of_kind(objects, "ClusterRole")
        rules = [rule for rule in role["rules"] if "scheduling.volcano.sh" in rule["apiGroups"]]
        return any("patch" in r["verbs"] and "podgroups" in r["resources"] for r in rules)

    profiles = [{"schedulerName": "berth"}, {"schedulerName": "volcano"}]
    assert not may_patch(rendered)
    assert may_patch(render({"config": {"profiles": profiles}}))


def test_replicas_and_shadows_may_watch_every_built_in_kind(rendered):
    reader = yaml.safe_load_all((DEPLOY / "examples" / "shadow-reader.yaml").read_text())
    for role in of_kind([*rendered, *reader], "ClusterRole"):
        granted = {
            (group, resource)
            for rule in role["rules"]
            if {"list", "watch"} <= set(rule["verbs"])
            for group, resource in itertools.product(rule["apiGroups"], rule["resources"])
        }
        for kind in default_config("berth").kinds.values():
            group = kind.path.split("/")[2] if kind.path.startswith("/apis/") else ""
            assert (group, kind.plural) in granted, role["metadata"]["name"]
