"""Writes to claims whose drivers' parameters are not spelt as the API server would spell them."""

import asyncio
import json

import pytest

from cluster.kube.client import GET_PROTOBUF, PUT_PROTOBUF, ApiClient, ApiError
from cluster.kube.credentials import Credentials
from cluster.kube.writes import Patch, Preconditions, Writer
from cluster.lab.sandbox import Sandbox, devices
from workers.model.claims import FINALIZER

CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
SPELLINGS = {
    "compact": '{"b":1,"a":[2]}',
    "spaced": '{"b": 1, "a": [2]}',
    "indented": '{\n  "a": {\n    "b": null\n  }\n}',
    "unescaped": '{"a":"<é & ü>"}',
    "numbers": '{"a":1e3,"b":0.10000000000000000001,"c":123456789012345678901234567890}',
}
RESULT = {"request": "gpu", "driver": devices.DRIVER, "pool": "n1", "device": "a"}
FIRST, SECOND = ({"resource": "pods", "name": name, "uid": name} for name in ("first", "second"))


@pytest.fixture(scope="module")
def gated():
    with Sandbox(redis=False, device_gates=True) as sandbox:
        yield sandbox


def spelt(obj, parameters):
    return json.dumps(obj).replace('"PARAMETERS"', parameters).encode()


def opaque(parameters="PARAMETERS"):
    return {"opaque": {"driver": devices.DRIVER, "parameters": parameters}}


def create(sandbox, name, parameters=SPELLINGS["spaced"]):
    claim = devices.claim(name, config=[opaque()])
    claim["metadata"] |= {"labels": {"team": "a"}, "annotations": {"kept": "1", "gone": "2"}}
    return sandbox.api.request("POST", CLAIMS, spelt(claim, parameters))


def using(sandbox, use):
    async def run():
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            return await use(client)

    return asyncio.run(run())


def patch_of(claim, changes):
    meta = claim["metadata"]
    path = f"{CLAIMS}/{meta['name']}{'/status' if 'status' in changes else ''}"
    exactly = Preconditions(meta["uid"], int(meta["resourceVersion"]))
    return Patch(path, changes, exactly, strategic=False)


def write(sandbox, claim, **changes):
    using(sandbox, lambda client: Writer(client).patch(patch_of(claim, changes)))
    return sandbox.api.get("ResourceClaim", claim["metadata"]["name"])


def stored_bytes(sandbox, name):
    return using(sandbox, lambda client: client.send(GET_PROTOBUF, f"{CLAIMS}/{name}"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_write_of_a_claims_life_leaves_its_parameters_alone(gated, name):
    claim = write(gated, create(gated, name, SPELLINGS[name]), metadata={"finalizers": [FINALIZER]})
    assert claim["metadata"]["finalizers"] == [FINALIZER]

    config = [entry | {"source": "FromClaim"} for entry in claim["spec"]["devices"]["config"]]
    allocation = {"devices": {"results": [RESULT], "config": config}}
    claim = write(gated, claim, status={"allocation": allocation, "reservedFor": [FIRST]})
    claim = write(gated, claim, status={"reservedFor": [FIRST, SECOND]})
    claim = write(gated, claim, metadata={"annotations": {"berth/fenced": "1", "gone": None}})
    assert claim["status"] == {"allocation": allocation, "reservedFor": [FIRST, SECOND]}
    assert claim["metadata"]["annotations"] == {"kept": "1", "berth/fenced": "1"}
    assert claim["metadata"]["labels"] == {"team": "a"}
    assert stored_bytes(gated, name).count(SPELLINGS[name].encode()) == 2

    cleared = {"allocation": None, "reservedFor": None, "devices": None}
    assert write(gated, claim, status=cleared)["status"] == {}


def test_a_claim_that_another_program_allocated_can_be_reserved_and_released(gated):
    config = [opaque() | {"source": "FromClass"}]
    status = {
        "allocation": {"devices": {"results": [RESULT], "config": config}},
        "devices": [{"driver": devices.DRIVER, "pool": "n1", "device": "a", "data": "PARAMETERS"}],
    }
    theirs = spelt(create(gated, "theirs") | {"status": status}, SPELLINGS["indented"])
    claim = gated.api.request("PUT", f"{CLAIMS}/theirs/status", theirs)
    claim = write(gated, claim, status={"reservedFor": [FIRST]})
    assert "reservedFor" not in write(gated, claim, status={"reservedFor": []})["status"]
    assert stored_bytes(gated, "theirs").count(SPELLINGS["indented"].encode()) == 2


def test_every_field_is_stored_as_the_server_would_patch_it(gated):
    share, moment = "0b3c6f0e-1c1d-4f6e-9a57-3f1f6f5d2a10", "2026-01-02T03:04:05Z"
    toleration = {"key": "k", "operator": "Equal", "value": "v", "effect": "NoExecute"}
    result = RESULT | {
        "tolerations": [toleration, toleration | {"tolerationSeconds": 0}],
        "bindingConditions": ["Up"],
        "bindingFailureConditions": ["Down"],
        "shareID": share,
        "consumedCapacity": {"memory": "2Gi", "lanes": "0"},
        "adminAccess": False,
    }
    term = {
        "matchExpressions": [{"key": "zone", "operator": "In", "values": ["a", "b"]}],
        "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}],
    }
    config = opaque({"a": 1}) | {"source": "FromClass", "requests": ["gpu"]}
    condition = {"type": "Up", "status": "True", "reason": "Seen", "message": "m"}
    report = {name: result[name] for name in ("driver", "pool", "device", "shareID")} | {
        "conditions": [condition | {"observedGeneration": 1, "lastTransitionTime": moment}],
        "data": {"b": 2},
        "networkData": {"interfaceName": "e0", "ips": ["10.0.0.1/8"], "hardwareAddress": "a"},
    }
    status = {
        "allocation": {
            "devices": {"results": [result], "config": [config]},
            "nodeSelector": {"nodeSelectorTerms": [term]},
            "allocationTimestamp": moment,
        },
        "reservedFor": [FIRST | {"apiGroup": "example.com"}],
        "devices": [report],
    }
    claim = write(gated, create(gated, "whole"), status=status)
    assert claim["status"] == status
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u"}
    owners = [owner | {"controller": True, "blockOwnerDeletion": True}]
    changed = write(gated, claim, metadata={"ownerReferences": owners, "labels": {"b": "c"}})
    assert changed["metadata"]["ownerReferences"] == owners
    assert changed["metadata"]["labels"] == {"team": "a", "b": "c"}
    with pytest.raises(ApiError, match="cannot write the field later"):
        write(gated, changed, status={"later": 1})


@pytest.mark.parametrize("fate", ["changed", "deleted", "replaced"])
@pytest.mark.parametrize("when", ["before-the-read", "after-the-read"])
def test_a_write_is_for_one_version_only(gated, fate, when):
    name = f"{fate}-{when}"
    claim = create(gated, name, SPELLINGS["compact"])

    def interfere():
        if fate == "changed":
            gated.api.patch("ResourceClaim", name, {"metadata": {"labels": {"b": "c"}}})
        else:
            gated.api.delete("ResourceClaim", name)
        if fate == "replaced":
            create(gated, name)

    async def late(client):
        send, first = client.send, GET_PROTOBUF if when == "before-the-read" else PUT_PROTOBUF

        def overtaken(method, *arguments, **options):
            if method == first:
                interfere()
            return send(method, *arguments, **options)

        client.send = overtaken
        allocation = {"devices": {"results": [RESULT]}}
        await Writer(client).patch(patch_of(claim, {"status": {"allocation": allocation}}))

    with pytest.raises(ApiError) as refused:
        using(gated, late)
    assert refused.value.moved_on
    assert not devices.allocated(gated.api.find("ResourceClaim", name) or {})


def test_patches_that_name_no_version_all_take_effect(gated):
    create(gated, "busy")
    labels = dict.fromkeys("xyz", "1")
    patches = [Patch(f"{CLAIMS}/busy", {"metadata": {"labels": {key: "1"}}}) for key in labels]
    using(gated, lambda client: asyncio.gather(*map(Writer(client).patch, patches)))
    assert gated.api.get("ResourceClaim", "busy")["metadata"]["labels"] == labels | {"team": "a"}
