"""Patches and deletes are answered in protobuf, and so are their refusals."""

import asyncio

import pytest

from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials
from cluster.kube.writes import Writer
from cluster.lab.sandbox import objects
from workers.model import KINDS, parse


def test_a_refusal_says_whether_the_pod_has_gone_or_been_replaced(sandbox):
    pod = parse(KINDS["Pod"], sandbox.api.create(objects.pod("victim")) | {"kind": "Pod"})

    async def send(write, *more):
        async with ApiClient(Credentials(sandbox.kubeconfig)) as client:
            await write(Writer(client), pod, *more)

    def refusal(write, *more):
        with pytest.raises(ApiError) as refused:
            asyncio.run(send(write, *more))
        return refused.value.status, refused.value.moved_on, set(refused.value.fields)

    asyncio.run(send(Writer.mark_preempted, "berth"))
    assert refusal(Writer.patch_status, {"nominatedNodeName": "n"}) == (409, True, set())
    asyncio.run(send(Writer.delete))
    assert refusal(Writer.mark_preempted, "berth") == refusal(Writer.delete) == (404, True, set())
    sandbox.api.create(objects.pod("victim"))
    assert refusal(Writer.mark_preempted, "berth") == (422, False, {"metadata.uid"})
    assert refusal(Writer.delete) == (409, True, set())
