"""Every object that the API server accepts can be read."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.coordination.commit_log import Log
from cluster.kube import decoding, paging
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials
from cluster.kube.lease import LeaseStore
from cluster.lab.sandbox import objects
from tests.cluster.kube.following import Store, following, until
from workers.model import KINDS

PODS, REPLICA_SETS = KINDS["Pod"], KINDS["ReplicaSet"]


def nested(depth):
    return b'{"f:a":' * depth + b"{}" + b"}" * depth


ODD = {
    "deep": nested(9_900),
    "deep-arrays": b'{"a":' + b"[" * 9_900 + b"]" * 9_900 + b"}",
    "half-a-character": rb'{"a":"\ud800"}',
    "not-utf-8": b'{"a":"\xff"}',
}
HUGE_NUMBERS = [b"1e999", b"9" * 5000]  # valid JSON, though the server balks at them in a create
TEXT = st.text('\\"[]{}é\n')
VALUES = st.recursive(
    TEXT | st.integers(-(2**63), 2**63) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, st.sampled_from([*ODD.values(), *HUGE_NUMBERS]))
def test_what_surrounds_an_odd_value_is_read_exactly(value, odd):
    text = json.dumps(value, ensure_ascii=False).encode()
    read = decoding.decode(b'{"before":%b,"odd":%b,"after":%b}' % (text, odd, text))
    assert read["before"] == read["after"] == value


def test_only_what_is_not_unicode_is_replaced():
    raw = rb'{"a":["\ud800","\uDC00x","\ud83d\ude00","\ud800\ud83d\ude00\ude00","\\ud800"]}'
    assert decoding.decode(raw)["a"] == ["\ufffd", "\ufffdx", "😀", "\ufffd😀\ufffd", r"\ud800"]


def test_too_deep_an_object_ends_at_the_kept_depth():
    assert decoding.decode(nested(10**6)) == json.loads(nested(decoding.KEPT_DEPTH - 1))


@pytest.mark.parametrize("raw", [b"", b"[]", b"<html>", b"{" * 10**5, b"]" * 200 + b"[" * 10**5])
def test_anything_else_is_a_value_error(raw):
    with pytest.raises(ValueError):
        decoding.decode(raw)


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_lines_do_not_depend_on_where_chunks_end(size):
    stream = b"one\n\na longer one\nx\nunfinished"

    async def chunks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    async def read():
        return [line async for lines in decoding.lines(chunks()) for line in lines]

    assert asyncio.run(read()) == [b"one", b"a longer one", b"x"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "HTTP 502"),
        (b"Bad\n gateway", "Bad gateway"),
        (b'{"message":"no","extra":%b}' % nested(5000), "no"),
        (b'{"details":7}', '{"details":7}'),
    ],
)
def test_any_error_body_gives_a_message(body, message):
    assert str(ApiError.from_body(502, body)) == message


def test_an_error_carries_the_reason_and_the_fields(sandbox):
    async def create(pod):
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            await client.send("POST", "/api/v1/namespaces/default/pods", pod)

    pod = objects.pod("p")
    pod["metadata"]["annotations"] = {"a": "x" * 2**18}
    with pytest.raises(ApiError) as refused:
        asyncio.run(create(pod))
    assert (refused.value.reason, refused.value.fields) == ("Invalid", ("metadata.annotations",))


def test_only_the_servers_own_404_or_409_means_that_the_object_moved_on(sandbox):
    async def bind(name, **preconditions):
        binding = {"metadata": {"name": name, **preconditions}, "target": {"name": "n"}}
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            await client.send("POST", f"/api/v1/namespaces/default/pods/{name}/binding", binding)

    def refusal(name, **preconditions):
        with pytest.raises(ApiError) as refused:
            asyncio.run(bind(name, **preconditions))
        return refused.value.status, refused.value.moved_on

    sandbox.api.create_many([objects.pod("p"), objects.pod("bound", nodeName="m")])
    assert refusal("gone") == (404, True)
    assert (
        refusal("bound")
        == refusal("p", uid="u")
        == refusal("p", resourceVersion="1")
        == (409, True)
    )
    denial = b'{"kind": "Status", "code": 409, "message": "admission webhook denied the request"}'
    assert not ApiError.from_body(409, denial).moved_on


def managed_fields():
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    return [entry | {"fieldsV1": "ODD"}]


def write_odd(api, method, path, obj, odd):
    """As bytes, and with the answer unread: the lab's client could do neither."""
    body = json.dumps(obj).encode().replace(b'"ODD"', odd)
    headers = api._headers | {"Content-Type": "application/json"}
    answer = api._pool.urlopen(method, path, body=body, headers=headers)
    assert answer.status < 300, answer.data[:300]


def delete_unread(api, path):
    api._pool.urlopen("DELETE", f"{path}?gracePeriodSeconds=0", headers=api._headers)


def test_odd_templates_are_listed_and_watched(sandbox, api):
    path = api.path("ReplicaSet", namespace="default")

    def create_all(prefix):
        for name, odd in ODD.items():
            owner = objects.deployment(objects.pod(f"{prefix}-{name}", labels={"a": "b"}), 0)
            owner["kind"] = "ReplicaSet"
            owner["spec"]["template"]["metadata"]["managedFields"] = managed_fields()
            write_odd(api, "POST", path, owner, odd)

    async def follow():
        store = Store()
        create_all("listed")
        async with following(sandbox.kubeconfig, REPLICA_SETS, store) as (_, reflector):
            await until(lambda: len(store.records) == len(ODD))
            create_all("watched")
            await until(lambda: len(store.records) == 2 * len(ODD))
            assert (store.lists, reflector.failing_since) == (1, None)

    try:
        asyncio.run(follow())
        simulated = sandbox.berth("simulate", f"--kubeconfig={sandbox.kubeconfig}")
        assert simulated.returncode == 0, simulated.stderr
    finally:
        delete_unread(api, path)


def test_a_deep_pod_takes_its_room_for_the_scheduler_explain_and_simulate(sandbox, api):
    pods, nodes = api.path("Pod", namespace="default"), api.path("Node")
    node, deep = objects.node("n", cpu=2), objects.pod("deep", cpu=1)
    deep["spec"]["nodeName"] = "n"
    node["metadata"]["managedFields"] = deep["metadata"]["managedFields"] = managed_fields()
    try:
        write_odd(api, "POST", nodes, node, nested(1200))
        write_odd(api, "POST", pods, deep, nested(1200))
        assert '"f:a":{' * 1000 in sandbox.kubectl("get", "--raw", f"{pods}/deep")
        sandbox.start_berth()
        api.create_many([objects.pod("large", cpu=2), objects.pod("small", cpu=1)])
        assert sandbox.wait_bound("small") == "n"
        sandbox.wait_unschedulable("large")
        kubeconfig = f"--kubeconfig={sandbox.kubeconfig}"
        assert "Insufficient cpu" in sandbox.berth("explain", "large", kubeconfig).stdout
        assert "Insufficient cpu" in sandbox.berth("simulate", kubeconfig).stdout
    finally:
        delete_unread(api, pods)
        delete_unread(api, nodes)


def test_large_objects_come_in_small_pages(sandbox, api, monkeypatch):
    monkeypatch.setattr("cluster.kube.paging._PAGE_BYTES", 100_000)
    pods = [objects.pod(f"p{number:03}") for number in range(100)]
    for pod, size in zip(pods, [200_000, *[30_000] * 10], strict=False):
        pod["metadata"]["annotations"] = {"a": "x" * size}
    api.create_many(pods)

    async def read():
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            return [page["items"] async for page in paging.pages(client, PODS.path, PODS.query)]

    pages = asyncio.run(read())
    names = [pod["metadata"]["name"] for page in pages for pod in page]
    assert names == [pod["metadata"]["name"] for pod in pods]
    assert all(len(page) == 1 or len(json.dumps(page)) < 110_000 for page in pages)
    assert len(pages) < 25, "pages grow again after the large objects"


def test_a_deep_lease_is_read_and_written(sandbox, api):
    path = api.path("Lease", namespace="default")
    lease = {"metadata": {"name": "berth", "managedFields": managed_fields()}}
    lease["metadata"]["managedFields"][0]["apiVersion"] = "coordination.k8s.io/v1"

    async def take():
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            assert b'"f:a":{' * 1000 in await client.send("GET", f"{path}/berth")
            store = LeaseStore(client, "default", "berth", "me", timeout=30)
            await store.swap(await store.read(), Log(epoch=7))
            return (await store.read()).log.epoch

    try:
        write_odd(api, "POST", path, lease, nested(1200))
        assert asyncio.run(take()) == 7
    finally:
        delete_unread(api, path)
