"""Pods and nodes read from the real server's protobuf are those read from its JSON.

The objects are drawn from the shapes' own types and put straight into etcd. There no validation
and no feature gate keeps a field out, as on a server that an older or newer one has written to.
"""

import asyncio
import base64
import json
import random
from contextlib import AsyncExitStack
from types import NoneType, UnionType
from typing import Annotated, Literal, get_args, get_origin

import pytest
import urllib3
from msgspec import Struct, structs

from cluster.kube import client, paging, protobuf
from cluster.kube.protobuf_shapes import reader_of
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.kube.following import Store, following, until
from workers.model import KINDS, ModelError, parse
from workers.model.parsing import convert
from workers.model.quantity import Quantity
from workers.model.version import BIND_MOUNT_OPTIONS

# No server that the tests can get has these, so `test_fields_of_newer_servers` spells them out.
NEWER = {
    "Pod": {
        "spec.schedulingGroup",
        "spec.schedulingGroup.podGroupName",
        "spec.containers.volumeMounts.bindMountOptions",
        "spec.initContainers.volumeMounts.bindMountOptions",
        "status.resources",
        "status.resources.requests",
        "status.allocatedResources",
    },
    "Node": {"status.declaredFeatures"},
}
NOT_IN_1_33 = ("restartPolicyRules", "extendedResourceClaimStatus")
TEXTS = ["a", "b", "c", "x/y:1", "é😀", ""]
WORDS = {
    "type": ["PodScheduled", "Ready", "DisruptionTarget", "PodResizePending", "DiskPressure"],
    "status": ["True", "False", "Unknown"],
    "reason": ["Infeasible", "PreemptionByScheduler", "EvictionByEvictionAPI"],
    "operator": ["In"] * 6 + ["NotIn", "Exists", "Gt"],
    "restartPolicy": ["Always", "Never"],
    "preemptionPolicy": ["Never", "PreemptLowerPriority"],
    "action": ["RestartAllContainers", "Restart"],
    "topologyKey": ["zone", "rack"],
}
KEYS = ["a", "b", "berth/epoch", "berth/run-seconds", "scheduling.x-k8s.io/pod-group"]
RESOURCES = ["cpu", "memory", "example.test/gpu", "hugepages-2Mi"]
QUANTITIES = ["0", "1", "250m", "1.5Gi", "1e3", "9" * 40, "1e400"]
TIMES = ["2025-03-04T05:06:07Z", "1970-01-01T00:00:00Z", "1900-02-28T23:59:59Z"]
TIMES += ["0000-01-01T00:00:00+01:00", "9999-12-31T23:59:59-01:00"]  # years -1 and 10000


def bare(declared):
    if get_origin(declared) is Annotated:
        declared = get_args(declared)[0]
    if isinstance(declared, UnionType) and NoneType in get_args(declared):
        return get_args(declared)[0]
    return declared


def is_shape(declared):
    return isinstance(declared, type) and issubclass(declared, Struct)


def draw(dice, declared, share, name=""):
    """JSON for the type, with that share of the fields that may be left out."""
    declared = bare(declared)
    origin, arguments = get_origin(declared), get_args(declared)
    if is_shape(declared):
        fields = [f for f in structs.fields(declared) if f.required or dice.random() < share]
        drawn = {f.encode_name: draw(dice, f.type, share, f.encode_name) for f in fields}
        return drawn | {"workingDir": str(dice.random())}  # a container's, which is not read
    if origin is dict:
        keys, values = (RESOURCES, QUANTITIES) if arguments[1] == Quantity else (KEYS, TEXTS)
        return {key: dice.choice(values) for key in dice.sample(keys, dice.randint(0, 3))}
    if origin in (tuple, frozenset):
        return [draw(dice, arguments[0], share) for _ in range(dice.randint(1, 2))]
    if declared is bool:
        return dice.random() < 0.5
    if declared is int:
        return dice.choice([0, -7, 2**31 - 1]) if dice.random() < 0.02 else dice.randint(1, 100)
    if origin is Literal:
        return "Novel" if dice.random() < 0.03 else dice.choice(arguments)
    return dice.choice(TIMES if name.endswith(("Time", "Timestamp")) else WORDS.get(name, TEXTS))


def draw_objects(dice, kind, prefix):
    """In pairs like replicas, which differ only in the fields that are read apart."""
    for number in range(40):
        pair = [draw(dice, kind.shape, 0.6 if number % 8 else 1) for _ in range(2)]
        if number % 2:  # or few would be without a fault
            pair[0].get("spec", {}).pop("affinity", None)
        for part in structs.fields(kind.shape):
            own = {
                f.encode_name
                for f in structs.fields(bare(part.type))
                if f.type.__metadata__[-1].own
            }
            first, second = (obj.get(part.name, {}) for obj in pair)
            pair[1][part.name] = first | {name: second[name] for name in own & second.keys()}
        for twin, obj in enumerate(pair):
            metadata = obj["metadata"] | {
                "name": f"{prefix}-{number}-{twin}",
                "resourceVersion": "",
            }
            metadata["namespace"] = "default" if kind.name == "Pod" else ""
            yield obj | {"apiVersion": "v1", "kind": kind.name, "metadata": metadata}


def all_paths(declared, path=()):
    declared = bare(declared)
    if get_origin(declared) is tuple:
        declared = get_args(declared)[0]
    for field in structs.fields(declared) if is_shape(declared) else ():
        yield ".".join(inner := (*path, field.encode_name))
        yield from all_paths(field.type, inner)


def set_paths(value, path=()):
    if isinstance(value, tuple):
        for item in value:
            yield from set_paths(item, path)
    for field in structs.fields(value) if isinstance(value, Struct) else ():
        if (part := getattr(value, field.name)) not in (field.default, {}):
            yield ".".join(inner := (*path, field.encode_name))
            yield from set_paths(part, inner)


class Etcd:
    def __init__(self, sandbox, kind):
        self._url = sandbox.control_plane.etcd_url
        self._prefix = "/registry/pods/default/" if kind.name == "Pod" else "/registry/minions/"

    def _call(self, verb, **fields):
        body = {name: base64.b64encode(value).decode() for name, value in fields.items()}
        assert urllib3.request("POST", f"{self._url}/v3/kv/{verb}", json=body).status == 200

    def put(self, name, stored):
        self._call("put", key=f"{self._prefix}{name}".encode(), value=stored)

    def put_all(self, drawn):
        for obj in drawn:
            self.put(obj["metadata"]["name"], json.dumps(obj).encode())

    def clear(self):
        prefix = self._prefix.encode()
        self._call("deleterange", key=prefix, range_end=prefix + b"\xff")


@pytest.fixture(params=["Pod", "Node"])
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def etcd(sandbox, kind):
    yield (etcd := Etcd(sandbox, kind))
    etcd.clear()
    wait_until(lambda: not sandbox.api.list(kind.name), "the objects to go")


def as_protobuf(api, path):
    return api._pool.urlopen(
        "GET", path, headers=api._headers | {"Accept": protobuf.MEDIA_TYPE}
    ).data


def comparable(record):
    """Of several faults, each encoding may name another first."""
    if record.kind == "Pod":
        problem = record.spec.problem.partition(":")[0]
        record = structs.replace(record, spec=structs.replace(record.spec, problem=problem))
    return structs.asdict(record)


def test_both_encodings_give_the_same_records(sandbox, api, kind, etcd, pytestconfig):
    dice = random.Random(0)
    in_json = kind._replace(shape=type("InJson", (kind.shape,), {}))
    stores = Store(), Store()

    async def agree_on(count):
        await until(lambda: all(len(store.records) == count for store in stores))
        for key, record in stores[0].records.items():
            assert comparable(record) == comparable(stores[1].records[key])

    async def follow():
        async with AsyncExitStack() as stack:
            for each, store in zip((kind, in_json), stores, strict=True):
                await stack.enter_async_context(following(sandbox.kubeconfig, each, store))
            await agree_on(80)
            etcd.put_all(draw_objects(dice, kind, "watched"))
            await agree_on(160)
            both = protobuf.decode_page(as_protobuf(api, kind.path))["items"], api.list(kind.name)
            etcd.clear()
            await agree_on(0)
            assert [store.lists for store in stores] == [1, 1]
            return both

    etcd.put_all(draw_objects(dice, kind, "listed"))
    exercised, sound, faulty = set(), 0, 0
    for message, obj in zip(*asyncio.run(follow()), strict=True):
        try:
            shape = convert(obj, kind.shape)
            assert reader_of(kind.shape).read(message)[0] == shape
            exercised.update(set_paths(shape))
            parse(kind, obj)
            sound += 1
        except ModelError:
            faulty += 1
    assert sound > 40 and faulty > 0
    missed = set(all_paths(kind.shape)) - exercised
    if pytestconfig.option.kubernetes_version.startswith("1.33"):
        missed = {path for path in missed if set(path.split(".")).isdisjoint(NOT_IN_1_33)}
    unnamespaced = {"metadata.namespace"} if kind.name == "Node" else set()
    assert sorted(missed) == sorted(NEWER[kind.name] | unnamespaced)


def test_broken_unicode_is_replaced_as_in_json(sandbox, api, kind, etcd):
    obj = objects.pod("odd") if kind.name == "Pod" else objects.node("odd")
    obj["metadata"]["annotations"] = {"a": "XXXXXX"}
    api.create(obj)
    path = api.path(kind.name, "odd", "default" if kind.name == "Pod" else None)
    stored = as_protobuf(api, path)
    etcd.put("odd", stored.replace(b"XXXXXX", b"\xff\xe2\x82.\xc3\xa9"))
    (message,) = protobuf.decode_page(as_protobuf(api, kind.path))["items"]
    record = reader_of(kind.shape).read(message)[0].read()
    assert record.annotations == {"a": "\ufffd\ufffd\ufffd.é"}
    assert record == parse(kind, api.request("GET", path))


def test_a_server_may_answer_in_json_all_the_same(sandbox, api, monkeypatch):
    monkeypatch.setitem(client._METHODS, client.GET_EITHER, ("GET", client._JSON, client._JSON))

    async def follow():
        async with following(sandbox.kubeconfig, KINDS["Pod"], store := Store()):
            await until(lambda: store.records)
            api.create(objects.pod("watched"))
            await until(lambda: len(store.records) == 2)
            return list(store.records.values())

    api.create(objects.pod("listed"))
    assert asyncio.run(follow()) == [parse("Pod", pod) for pod in api.list("Pod")]


def test_a_bug_in_reading_protobuf_is_logged_and_loses_no_object(sandbox, api, monkeypatch, caplog):
    monkeypatch.setattr(reader_of(KINDS["Node"].shape), "read", lambda raw: {}["bug"])
    api.create(objects.node("n"))
    store = Store()

    async def follow():
        async with following(sandbox.kubeconfig, KINDS["Node"], store):
            await until(lambda: "n" in store.records)

    asyncio.run(follow())
    assert "Reading Node n by way of its JSON form" in caplog.text
    assert "KeyError: 'bug'" in caplog.text


def test_a_long_list_comes_whole_though_its_pages_prove_too_large(sandbox, api, monkeypatch):
    for name, value in {
        "_PAGE_OBJECTS": 2,
        "_LONG_PAGE_OBJECTS": 16,
        "_LONG_PAGE_BYTES": 50_000,
    }.items():
        monkeypatch.setattr(paging, name, value)
    pods = [objects.pod(f"p{number:02}") for number in range(40)]
    for pod in pods[20:24]:
        pod["metadata"]["annotations"] = {"a": "x" * 70_000}
    api.create_many(pods)

    async def follow():
        async with following(sandbox.kubeconfig, KINDS["Pod"], store := Store(), answers):
            await until(lambda: store.lists)
            return list(store.records.values())

    answers = []
    assert asyncio.run(follow()) == [parse("Pod", pod) for pod in api.list("Pod")]
    assert 8 <= len(answers) < 20, "pages shrink for the large pods, and grow again"


def field(number, *parts):
    """A field that is text or a message, of under 128 bytes."""
    tag, body = number << 3 | 2, b"".join(parts)
    return bytes([tag, len(body)] if tag < 128 else [tag & 127 | 128, tag >> 7, len(body)]) + body


def test_fields_of_newer_servers():
    """The numbers are those of k8s.io/api/core/v1/generated.proto for 1.37."""
    metadata = field(1, field(1, b"n"))
    cpu = field(1, b"cpu") + field(2, field(1, b"2"))
    container = field(9, field(8, b"noexec"))
    spec = field(2, field(43, field(1, b"gang")), field(2, container), field(20, container))
    status = field(3, field(19, cpu), field(20, field(2, cpu)))
    pod, _ = reader_of(KINDS["Pod"].shape).read(metadata + spec + status)
    assert set(set_paths(pod)) >= NEWER["Pod"]
    assert pod.status.allocated_resources == pod.status.resources.requests == {"cpu": "2"}
    assert pod.read().membership.key == "default/gang"
    assert pod.read().spec.node_features == (BIND_MOUNT_OPTIONS,)
    node, _ = reader_of(KINDS["Node"].shape).read(metadata + field(3, field(14, b"F")))
    assert node.read().declared_features == {"F"}


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_items_do_not_depend_on_where_chunks_end(size):
    metadata = field(1, field(2, b"7"), field(3, b"next"))
    content = field(2, metadata, field(2, b"one"), field(2), field(2, b"three"))
    body = protobuf.MAGIC + field(1, field(2, b"PodList")) + content + field(3) + field(4)
    reader = protobuf.PageReader()
    parts = [reader.feed(body[start : start + size]) for start in range(0, len(body), size)]
    assert [item for part in parts for item in part["items"]] == [b"one", b"", b"three"]
    assert reader.is_whole
    assert parts[-1]["metadata"] == {"resourceVersion": "7", "continue": "next"}
    for length in range(len(body) - len(field(3) + field(4))):
        with pytest.raises(ValueError):
            protobuf.decode_page(body[:length])


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_frames_do_not_depend_on_where_chunks_end(size):
    events = [b"one", b"", b"\n" * 300]
    stream = b"".join(len(event).to_bytes(4, "big") + event for event in events) + b"\0\0\0\5un"

    async def chunks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    async def read():
        return [frame async for frames in protobuf.frames(chunks()) for frame in frames]

    assert asyncio.run(read()) == events


def test_replicas_are_alike_whatever_their_annotations():
    """Berth's own binds give each pod a trace ID, and network plugins add its address."""

    def read(name, key, value):
        metadata = field(1, field(1, name), field(12, field(1, key), field(2, value)))
        shape, likeness = reader_of(KINDS["Pod"].shape).read(metadata + field(2, field(10, b"n")))
        return shape.read(likeness), likeness

    bound, likeness = read(b"a", b"berth/epoch", b"1")
    movable, other_likeness = read(b"b", b"berth/movable", b"true")
    assert likeness == other_likeness and bound.spec is movable.spec
    assert (bound.bound_by_berth, bound.tenancy.movable) == (True, None)
    assert (movable.bound_by_berth, movable.tenancy.movable) == (False, True)
