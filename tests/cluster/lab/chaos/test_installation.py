"""`berth chaos --helm` on replicas that run as processes, with a Pod standing for each."""

import itertools
import json
import os
import pty
import signal
import subprocess

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.waiting import repeating, wait_until

READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
HELM = "--helm=default/berth"


def release_pod(name, release="berth"):
    labels = {"name": "berth", "instance": release, "component": "scheduler"}
    labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
    return objects.pod(name, labels=labels, scheduler="nobody")


@pytest.fixture(scope="module")
def installed(module_sandbox):
    """Does what a Deployment and a kubelet would: a deleted pod's replica stops, and one starts."""
    sandbox, api, numbers, running = module_sandbox, module_sandbox.api, itertools.count(), {}

    def reconcile():
        for name in set(running) - names(api, "Pod"):
            running.pop(name).terminate()
        while len(running) < 2:
            name = f"berth-{next(numbers)}"
            api.create(release_pod(name))
            running[name] = sandbox.start_replica(name)
            running[name].wait_ready()
            api.patch("Pod", name, READY, subresource="status")

    api.create_many([objects.node("n0", taints=[objects.taint("pool")]), release_pod("b", "other")])
    reconcile()
    wait_until(sandbox.leader, "a leader")
    with repeating(reconcile, 0.1):
        yield sandbox


def names(api, kind):
    return {each["metadata"]["name"] for each in api.list(kind)}


def command(sandbox, tmp_path, *args):
    flags = [f"--kubeconfig={sandbox.kubeconfig}", f"--report={tmp_path}", "--tolerate=pool"]
    return [*BERTH, "chaos", *flags, *args]


def chaos(sandbox, tmp_path, *args, stdin=subprocess.DEVNULL):
    line = command(sandbox, tmp_path, *args)
    return subprocess.run(line, capture_output=True, text=True, stdin=stdin)


def assert_cleaned_up(api):
    assert not [name for name in names(api, "PriorityClass") if "chaos" in name]
    assert not [name for name in names(api, "Pod") if name.startswith("probe-")]
    for namespace in api.list("Namespace"):
        if "chaos" in namespace["metadata"]["name"]:
            assert namespace["status"]["phase"] == "Terminating"


def test_it_times_a_failover_and_touches_only_its_release(installed, tmp_path):
    leader = installed.leader().id
    done = chaos(installed, tmp_path, HELM, "--yes", "delete-leader")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 x delete-leader" in done.stderr
    (fault,) = json.loads((tmp_path / "installation.json").read_text())["faults"]
    assert fault["takeover"] > 0
    assert {leader, "b"} & names(installed.api, "Pod") == {"b"}
    assert_cleaned_up(installed.api)


def test_its_pods_preempt_no_other_and_are_cleaned_up_after_ctrl_c(installed, tmp_path):
    api = installed.api
    api.create(objects.priority_class("lowest", -1_000_000))
    api.create(objects.pod("victim", priorityClassName="lowest", nodeName="n0"))
    room = {"status": {"allocatable": {"pods": "1"}}}
    api.patch("Node", "n0", room, subresource="status")
    api.create(
        objects.pod("sign", tolerations=[{"operator": "Exists"}], priorityClassName="lowest")
    )
    installed.wait_unschedulable("sign")

    def refusals():
        probes = [pod for pod in api.list("Pod") if "generateName" in pod["metadata"]]
        return [each["message"] for pod in probes for each in pod["status"].get("conditions", ())]

    line = command(installed, tmp_path, HELM, "--yes")
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        refusal = wait_until(refusals, "a probe to be refused")[0]
        process.send_signal(signal.SIGINT)
        assert "the run was interrupted" in process.communicate()[0]
    assert "Too many pods" in refusal
    assert "deletionTimestamp" not in api.get("Pod", "victim")["metadata"]
    assert_cleaned_up(api)
    api.patch("Node", "n0", {"status": {"allocatable": {"pods": "110"}}}, subresource="status")


def test_it_shows_its_plan_and_does_nothing_unless_told_yes(installed, tmp_path):
    before = names(installed.api, "Pod"), names(installed.api, "Namespace")
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(b"\n")
        done = chaos(installed, tmp_path, HELM, stdin=stdin)
    assert done.returncode == 1
    for shown in (f"Context sandbox, at {installed.api.server}", "1 x step-down", "Go ahead?"):
        assert shown in done.stderr
    assert before == (names(installed.api, "Pod"), names(installed.api, "Namespace"))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([HELM], "add --yes"),
        (["--helm=default/other", "--yes"], "which is no replica of the Helm release other"),
        ([HELM, "--yes", "delete-redis"], "no fault 'delete-redis'"),
    ],
)
def test_it_refuses_and_breaks_nothing(installed, tmp_path, args, cause):
    before = names(installed.api, "Pod")
    done = chaos(installed, tmp_path, *args)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert before <= names(installed.api, "Pod")
