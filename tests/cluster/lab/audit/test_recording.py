"""The audit against a real API server and Redis, with the test as the scheduler."""

import itertools
import json
import signal
import subprocess

import pytest
import urllib3

from cluster.lab.audit import Audit, AuditError, Check, Progress
from cluster.lab.audit.report import write_html
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.objects import node, pod
from cluster.lab.sandbox.processes import clean_environment
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.lab.audit.story import lease


def found(result):
    return [(violation.check, violation.subject) for violation in result.violations]


def bind(api, name, epoch):
    metadata = {"name": name, "annotations": {"berth/epoch": str(epoch)}}
    path = api.path("Pod", name, "default", "binding")
    api.request("POST", path, {"metadata": metadata, "target": {"name": "n"}})


def intent(created):
    meta = created["metadata"]
    return ["default", meta["name"], meta["uid"], int(meta["resourceVersion"]), "n"]


def test_a_takeover_is_on_the_timeline_and_a_late_bind_is_caught(sandbox, api, tmp_path):
    api.create(node("n", 4))
    with Audit(sandbox.kubeconfig, redis_url=sandbox.redis_url) as audit:
        old, new = api.create_many([pod("old", 3), pod("new", 3)])
        written = api.create(lease([intent(old)]))
        wait_until(lambda: audit.progress() == Progress(0, 0, 2))
        audit.mark("freeze", "<script>alert(1)</script>")
        for intents in ([intent(new)], []):
            update = lease(intents, holder="<b>\x1b[2J", epoch=2)
            update["metadata"]["resourceVersion"] = written["metadata"]["resourceVersion"]
            written = api.replace(update)
        bind(api, "new", epoch=2)
        bind(api, "old", epoch=1)
        api.delete("Pod", "old")
        sandbox.redis_servers.client().zadd(sandbox.key("active"), {intent(new)[2]: 0})
        result = audit.finish(settle=0)

    assert found(result) == [("capacity", "default/old"), ("queue-left", "default/new")]
    assert [(each.pod, each.epoch) for each in result.binds] == [
        ("default/new", 2),
        ("default/old", 1),
    ]
    assert [term.epoch for term in result.leaders] == [1, 2]
    assert result.faults[0].takeover == result.binds[0].at - result.faults[0].at
    assert "cpu 6000m of 4000m" in result.summary()

    write_html(result, tmp_path / "report.html", {"Rows": [{"<i>": 1.5}]})
    page = (tmp_path / "report.html").read_text()
    assert "2 violations" in page
    assert "&lt;script&gt;alert(1)" in page
    assert not any(markup in page for markup in ("<script", "<i>", "<b>\x1b"))


@pytest.fixture
def create_nested(sandbox, api):
    """Creates an object whose managedFields nest deeper than the sandbox's client can read."""
    token = sandbox.control_plane.credentials.token
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    urls = []

    def create(obj, depth):
        entry = {"manager": "m", "operation": "Update", "apiVersion": "v1"}
        obj["metadata"]["managedFields"] = [entry | {"fieldsType": "FieldsV1", "fieldsV1": "HERE"}]
        body = json.dumps(obj).replace('"HERE"', '{"f:}\\"{":' * depth + "{}" + "}" * depth)
        url = api.server + api.path(obj["kind"], namespace="default")
        urls.append(f"{url}/{obj['metadata']['name']}")
        assert pool.request("POST", url, body=body).data.count(b'{"f:}') >= depth

    with urllib3.PoolManager(ssl_context=api.tls, headers=headers) as pool:
        yield create
        for url in urls:
            pool.request("DELETE", f"{url}?gracePeriodSeconds=0")


def test_objects_nested_thousands_deep_are_read_and_their_room_counted(sandbox, api, create_nested):
    create_nested(node("n", 4), 1200)
    create_nested(pod("listed", 3, nodeName="n"), 2000)
    with Audit(sandbox.kubeconfig) as audit:
        create_nested(pod("watched", 3), 2000)
        api.bind("watched", "n")
        result = audit.finish(settle=0)
    assert found(result) == [("capacity", "default/watched"), ("overcommit", "n")]


def test_work_that_finishes_while_the_audit_waits_is_no_violation(sandbox, api, monkeypatch):
    api.create_many([node("n"), pod("slow")])

    looks = itertools.count()

    def meanwhile(audit, deadline):
        if next(looks) == 1:
            api.bind("slow", "n")
            api.create(pod("newer"))

    monkeypatch.setattr(Audit, "_read_queues", meanwhile)
    with Audit(sandbox.kubeconfig) as audit:
        result = audit.finish(settle=60)
    assert (found(result), result.pods) == ([], Progress(1, 0, 1))


def test_lost_history_is_reported_and_its_outcome_still_judged():
    with Sandbox(redis=False) as sandbox, Audit(sandbox.kubeconfig) as audit:
        api = sandbox.api
        api.create_many([node("n", 4), pod("before", 3), pod("after", 3)])
        api.bind("before", "n")
        wait_until(lambda: audit.progress().bound == 1)
        api.create(node("later"))  # the restarted server's history begins after this
        sandbox.restart_apiserver()
        api.bind("after", "n")
        result = audit.finish()
    assert found(result) == [("capacity", "default/after"), ("overcommit", "n")]
    assert result.gaps
    assert "History was lost" in result.summary()


def test_a_check_that_may_not_read_its_kinds_must_be_skipped(sandbox, api):
    api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "auditor"}})
    kubeconfig = sandbox.write_kubeconfig("auditor", sandbox.service_account_token("auditor"))
    with pytest.raises(AuditError, match="403 Forbidden to /api/v1/pods"):
        Audit(kubeconfig).start()

    rules = [{"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list", "watch"]}]
    meta = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "auditor"}}
    subjects = [{"kind": "ServiceAccount", "name": "auditor", "namespace": "default"}]
    role = {"kind": "ClusterRole", "name": "auditor"}
    api.create(meta | {"kind": "ClusterRole", "rules": rules})
    api.create(meta | {"kind": "ClusterRoleBinding", "subjects": subjects, "roleRef": role})

    def audited(skip):
        with Audit(kubeconfig, skip=skip) as audit:
            return audit.finish()

    wait_until(lambda: audited(list(Check)), ignore=(AuditError,))
    with pytest.raises(AuditError, match="not allowed to list Lease, Namespace") as refusal:
        audited(())
    result = audited([Check(name.strip()) for name in str(refusal.value).split("--skip")[1:]])
    assert result.ok
    assert "Not allowed to read Lease, Namespace" in result.summary()


def test_the_command_records_until_ctrl_c(sandbox, api, tmp_path):
    api.create(node("n", 4))
    files = [f"--json-file={tmp_path / 'a.json'}", f"--html-file={tmp_path / 'a.html'}"]
    with subprocess.Popen(
        [*BERTH, "audit", f"--kubeconfig={sandbox.kubeconfig}", "--watch", *files],
        env=clean_environment(),
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as command:
        try:
            assert "Recording" in command.stderr.readline()
            print("deleted the leader", file=command.stdin, flush=True)
            api.create(pod("big", 5))
            api.bind("big", "n")
            command.send_signal(signal.SIGINT)
            assert command.wait(60) == 1
        finally:
            command.kill()
        assert command.stdout.read().endswith("2 violations.\n")
    document = json.loads((tmp_path / "a.json").read_text())
    assert [each["check"] for each in document["violations"]] == ["capacity", "overcommit"]
    assert [each["kind"] for each in document["faults"]] == ["deleted the leader"]
    assert "<svg" in (tmp_path / "a.html").read_text()


def test_the_command_exits_0_on_a_clean_snapshot_and_2_on_bad_input(sandbox, api, tmp_path):
    api.create_many([node("n"), pod("p", nodeName="n")])
    clean = sandbox.berth("audit")
    assert (clean.returncode, clean.stdout.splitlines()[-1]) == (0, "No violations.")
    idle = sandbox.berth("audit", "--scheduler-name=brth")
    assert (idle.returncode, "nothing was audited" in idle.stderr) == (2, True)
    missing = sandbox.berth("audit", f"--kubeconfig={tmp_path / 'none'}")
    assert missing.returncode == 2
    assert missing.stderr == f"berth: kubeconfig {tmp_path / 'none'} does not exist\n"


@pytest.mark.parametrize("text", ["token: [secret", "secret", "clusters: secret"])
def test_a_broken_kubeconfig_is_named_but_not_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(AuditError, match="config") as caught:
        Audit(tmp_path / "config")
    assert "secret" not in str(caught.value)
