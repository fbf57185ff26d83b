"""The chart and the plain manifests against the real API server."""

import pytest
import yaml

from cluster.lab.sandbox import objects, queues
from cluster.lab.sandbox.api import ApiError
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import (
    CHART,
    DEPLOY,
    NAMESPACE,
    RESTRICTED,
    example,
    helm,
    of_kind,
    pod_templates,
    render,
)

CRD = "CustomResourceDefinition"
EXTRAS = {"tracing": {"jaeger": {"enabled": True}}, "monitoring": {"dashboard": True}}


@pytest.fixture
def namespace(api):
    api.create(objects.namespace(NAMESPACE, RESTRICTED))


@pytest.mark.parametrize(
    "values",
    [
        EXTRAS | example("node-pool.yaml"),
        example("default-scheduler.yaml")
        | {"redis": {"external": {"urlSecret": "mine", "caSecret": "my-ca"}}}
        | {"image": {"pullSecrets": ["registry"]}, "networkPolicy": {"metricsFrom": []}},
    ],
    ids=["extras", "replacing"],
)
def test_objects_and_their_pods_are_accepted_at_the_restricted_level(api, namespace, values):
    rendered = render(values)
    for obj in rendered:
        api.create(obj, dryRun="All", fieldValidation="Strict")
    for name, template in pod_templates(rendered).items():
        pod = objects.pod(name, namespace=NAMESPACE)
        with pytest.raises(ApiError, match="violates PodSecurity"):
            api.create(pod, dryRun="All")
        api.create(pod | {"spec": template["spec"]}, dryRun="All")


def test_kubectl_accepts_the_plain_manifests(sandbox, namespace):
    flags = ["--server-side", "--dry-run=server", "--warnings-as-errors"]
    applied = sandbox.kubectl("apply", *flags, "--kustomize", DEPLOY / "manifests")
    assert "statefulset.apps/berth-redis" in applied


def test_a_release_keeps_its_password_and_leaves_the_lease_alone(sandbox, api, namespace):
    def release(*args, values=None):
        return helm(*args, values=values, kubeconfig=sandbox.kubeconfig)

    def password():
        return api.get("Secret", "berth-redis", NAMESPACE)["data"]["password"]

    release("install", "berth", CHART, values={})
    try:
        assert not api.find("Lease", "berth", "kube-system")
        first = password()
        metadata = {"name": "berth", "namespace": "kube-system"}
        lease = api.create({"kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": "a"}})

        release("upgrade", "berth", CHART, values={"image": {"tag": "next"}})
        template = api.get("Deployment", "berth", NAMESPACE)["spec"]["template"]
        assert template["spec"]["containers"][0]["image"].endswith(":next")
        assert password() == first

        release("rollback", "berth")
        assert password() == first
        owned = yaml.safe_load_all(release("get", "manifest", "berth"))
        assert "Lease" not in {obj["kind"] for obj in owned if obj}
    finally:
        release("uninstall", "berth")
    assert api.get("Lease", "berth", "kube-system") == lease


def test_a_release_leaves_others_definitions_alone_and_its_own_behind(sandbox, api, namespace):
    def release(*args, values=None):
        return helm(*args, values=values, kubeconfig=sandbox.kubeconfig)

    def defined():
        owned = filter(None, yaml.safe_load_all(release("get", "manifest", "berth")))
        return [crd["metadata"]["name"] for crd in of_kind(owned, CRD)]

    ours, theirs = "queues.scheduling.volcano.sh", "podgroups.scheduling.volcano.sh"
    before = api.get(CRD, theirs)
    api.delete(CRD, ours)
    wait_until(lambda: not api.find(CRD, ours), "the definition to go")
    release("install", "berth", CHART, values={"installQueueCRDs": True})
    try:
        wait_until(lambda: api.create(queues.queue("a")), "Queues to be served", ignore=(ApiError,))
        release("upgrade", "berth", CHART, values={"installQueueCRDs": True})
        assert defined() == [ours]
    finally:
        release("uninstall", "berth")
    assert "deletionTimestamp" not in api.get(CRD, ours)["metadata"]
    assert api.find(queues.QUEUE, "a")
    assert api.get(CRD, theirs) == before
