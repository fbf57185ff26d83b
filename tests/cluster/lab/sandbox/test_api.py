"""The lab's client and the shared fixtures, against the real API server."""

import pytest

from cluster.lab.sandbox import devices, objects
from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.errors import InputError
from tests.support.wipe import wipe


def names(items):
    return [item["metadata"]["name"] for item in items]


def test_lists_follow_pages(api):
    wanted = [f"p{i:02}" for i in range(25)]
    assert names(api.create_many(map(objects.pod, wanted))) == wanted
    assert names(api.list("Pod", limit=10)) == wanted


def test_a_watch_sees_what_happens_after_the_call(api):
    events = api.watch("Pod")
    api.create(objects.pod("p"))
    api.bind("p", "n")
    assert api.delete("Pod", "p")
    assert not api.delete("Pod", "p")
    seen = []
    for change, pod in events:
        seen.append((change, pod["spec"].get("nodeName")))
        if change == "DELETED":
            break
    assert seen[:2] == [("ADDED", None), ("MODIFIED", "n")]
    assert seen[-1] == ("DELETED", "n")


def test_an_object_nested_deeper_than_python_recurses_is_read(api):
    events = api.watch("Pod", resource_version="0")
    pod = objects.pod("deep", cpu=3)
    pod["metadata"]["managedFields"] = objects.deep_managed_fields(1200)
    pod["metadata"]["annotations"] = {"brackets": '\\"' + "{[" * 200}
    for read in api.create(pod), api.list("Pod")[0], next(events)[1]:
        assert "deep" in [entry["manager"] for entry in read["metadata"]["managedFields"]]
        assert read["metadata"]["annotations"] == pod["metadata"]["annotations"]
        assert read["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "3"}


def test_a_service_account_has_no_rights_until_given_some(sandbox):
    sandbox.api.create({"kind": "ServiceAccount", "metadata": {"name": "nobody"}})
    path = sandbox.write_kubeconfig("nobody", sandbox.service_account_token("nobody"))
    with pytest.raises(ApiError, match="403: pods is forbidden"):
        Api.from_kubeconfig(path).list("Pod")


def test_a_bad_kubeconfig_is_named(tmp_path):
    (tmp_path / "config").write_text("clusters: []")
    with pytest.raises(InputError, match="current-context"):
        Api.from_kubeconfig(tmp_path / "config")


def test_wiping_removes_namespaces_and_objects_with_finalizers(sandbox):
    api = sandbox.api
    api.create(objects.namespace("team"))
    held = objects.pod("held", namespace="team", nodeName="n")
    held["metadata"]["finalizers"] = ["example.com/hold"]
    api.create_many([held, objects.node("n"), objects.priority_class("high", 5)])
    wipe(sandbox)
    assert api.list("Pod") == api.list("Node") == []
    assert api.find("Namespace", "team") is None
    assert api.find("PriorityClass", "high") is None


def test_objects_are_spelt_in_two_ways_and_claims_can_be_edited_in_both(api):
    config = [{"opaque": {"driver": devices.DRIVER, "parameters": {"a": 1}}}]
    names = [f"claim-{number}" for number in range(8)]
    api.create_many(devices.claim(name, config=config) for name in names)
    patchable = set()
    for name in names:
        api.edit("ResourceClaim", name, lambda claim: claim["metadata"].update(labels={"a": "b"}))
        assert api.get("ResourceClaim", name)["metadata"]["labels"] == {"a": "b"}
        try:
            patchable.add(bool(api.patch("ResourceClaim", name, {"metadata": {"labels": None}})))
        except ApiError as error:
            assert "field is immutable" in error.message
            patchable.add(False)
    assert patchable == {True, False}
