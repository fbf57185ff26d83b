"""Berth beside the real kube-scheduler, then in its place, by the files in deploy/examples."""

import json

import pytest
import yaml

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import NAMESPACE, example, of_kind, pod_templates, render

ELECTING = {"leaderElection": {"leaderElect": True}}
AS_DEFAULT = "--scheduler-name=default-scheduler"


@pytest.fixture
def kube_scheduler(sandbox, api):
    process = sandbox.start_kube_scheduler(ELECTING)
    process.wait_for(lambda: api.find("Lease", "kube-scheduler", "kube-system"))
    return process


def bound_by(sandbox, pod):
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    sandbox.wait_bound(name, namespace)
    annotations = sandbox.api.get("Pod", name, namespace)["metadata"].get("annotations", {})
    return "berth" if "berth/epoch" in annotations else "kube-scheduler"


def test_each_takes_its_own_pods_and_counts_the_others(sandbox, api, kube_scheduler):
    api.create(objects.node("shared", cpu=2))
    sandbox.start_berth()
    theirs = api.create(objects.pod("theirs", cpu=1, scheduler="default-scheduler"))
    ours = api.create(objects.pod("ours", cpu=1))
    assert (bound_by(sandbox, theirs), bound_by(sandbox, ours)) == ("kube-scheduler", "berth")

    api.create(objects.pod("waiting", cpu=1))
    assert "Insufficient cpu" in sandbox.wait_unschedulable("waiting")["message"]
    api.delete("Pod", "theirs")
    assert sandbox.wait_bound("waiting") == "shared"


def test_default_scheduler_is_refused_unless_forced(sandbox, api, kube_scheduler):
    refused = sandbox.start_replica("refused", AS_DEFAULT)
    assert refused.wait() != 0
    assert "kube-scheduler" in refused.log() and "--force" in refused.log()
    assert "Traceback" not in refused.log()
    assert not api.find("Lease", "default-scheduler", "kube-system")

    sandbox.start_replica("forced", AS_DEFAULT, "--force", kubeconfig=sandbox.kubeconfig)
    wait_until(lambda: api.find("Lease", "default-scheduler", "kube-system"), "Berth's Lease")


def test_berth_replaces_a_kube_scheduler_that_places_only_berth(sandbox, api, kube_scheduler):
    rendered = render(example("default-scheduler.yaml"))
    api.create(objects.namespace(NAMESPACE))
    access = of_kind(rendered, "ServiceAccount", "Role", "RoleBinding")
    access += of_kind(rendered, "ClusterRole", "ClusterRoleBinding")
    sandbox.kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, access)))
    api.create(objects.node("only", labels={"kubernetes.io/os": "linux"}))

    # Under the built-in role, which is all that a real kube-scheduler has.
    bootstrap = example("bootstrap-scheduler.yaml")
    kubeconfig = yaml.safe_load(sandbox.kubeconfig.read_text())
    kubeconfig["users"][0]["user"]["as"] = "system:kube-scheduler"
    path = sandbox.path / "scheduler.conf"
    path.write_text(yaml.safe_dump(kubeconfig))
    kube_scheduler.kill()
    api.delete("Lease", "kube-scheduler", "kube-system")  # rather than wait for it to lapse
    sandbox.start_kube_scheduler(
        bootstrap | {"clientConnection": {"kubeconfig": str(path)}}, name="bootstrap"
    )
    waiting = api.create(objects.pod("waiting", scheduler="default-scheduler"))
    for name, template in pod_templates(rendered).items():
        pod = objects.pod(name, namespace=NAMESPACE) | {"spec": template["spec"]}
        assert bound_by(sandbox, api.create(pod)) == "kube-scheduler"

    token = sandbox.service_account_token("berth", NAMESPACE)
    sandbox.start_replica("own", AS_DEFAULT, kubeconfig=sandbox.write_kubeconfig("berth", token))
    assert bound_by(sandbox, waiting) == "berth"
    sandbox.kubectl("delete", "--filename=-", input="\n".join(map(json.dumps, access)))
