"""The API server's ceiling: the requests that Berth must make, with no scheduling in between.

Run as a program, it binds every pending pod to the next node in turn. It writes an intent for each
to the Lease and an event, and holds a pod watch for each replica, whose events it does not parse.
It writes with Berth's own client, so that a slower one does not lower the ceiling.
"""

import asyncio
import ssl
import sys
import time
from itertools import cycle
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from yarl import URL

from cluster.kube.event_encoding import encode_event, micro_time
from cluster.kube.protobuf import MEDIA_TYPE
from cluster.kube.write_pool import WritePool, header_lines
from cluster.lab.sandbox.api import Api, Object
from cluster.lab.sandbox.errors import LabError

_BATCH, _WINDOW = 128, 256
_CONNECTIONS = 40  # as many as a leader uses for binds and events
_LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/berth"
_PODS = "/api/v1/pods?fieldSelector=status.phase!=Succeeded,status.phase!=Failed"

_Intent = tuple[str, str, str, int, str]


class _Writer:
    def __init__(self, api: Api, session: aiohttp.ClientSession, lease: Object) -> None:
        self._session = session
        self._pool = WritePool(URL(api.server), api.tls or ssl.create_default_context(), "")
        self._headers = header_lines(session.headers.items())
        in_protobuf = {**session.headers, "Content-Type": MEDIA_TYPE, "Accept": MEDIA_TYPE}
        self._protobuf_headers = header_lines(in_protobuf.items())
        self._lease = lease
        self._slots = asyncio.Semaphore(_CONNECTIONS)
        self._open: dict[_Intent, asyncio.Task[None]] = {}

    async def run(self, intents: list[_Intent]) -> None:
        for first in range(0, len(intents), _BATCH):
            await self._drain(_WINDOW - _BATCH)
            batch = intents[first : first + _BATCH]
            await self._commit([*self._open, *batch])
            self._open |= {intent: asyncio.create_task(self._bind(intent)) for intent in batch}
        await self._drain(left=0)
        await self._commit([])

    async def watch(self, version: str) -> None:
        url = f"{_PODS}&watch=1&resourceVersion={version}"
        async with self._session.get(url, headers={"Accept": MEDIA_TYPE}) as response:
            while await response.content.readany():
                pass

    async def _drain(self, left: int) -> None:
        while len(self._open) > left:
            await self._open.pop(next(iter(self._open)))

    async def _commit(self, intents: list[_Intent]) -> None:
        log = msgspec.json.encode({"format": 1, "epoch": 1, "intents": intents}).decode()
        self._lease["metadata"]["annotations"] = {"berth/commit-log": log}
        self._lease = msgspec.json.decode(await self._send("PUT", _LEASE, self._lease))

    async def _bind(self, intent: _Intent) -> None:
        namespace, name, uid, version, node = intent
        metadata = {"name": name, "uid": uid, "resourceVersion": str(version)}
        binding = {
            "metadata": metadata | {"annotations": {"berth/epoch": "1"}},
            "target": {"kind": "Node", "name": node},
        }
        event = {
            "metadata": {"name": f"{name}.{version}"},
            "eventTime": micro_time(time.time_ns()),
            "type": "Normal",
            "reason": "Scheduled",
            "action": "Binding",
            "note": f"Successfully assigned {namespace}/{name} to {node}",
            "reportingController": "ceiling",
            "reportingInstance": "ceiling",
            "regarding": {"kind": "Pod", "namespace": namespace, "name": name, "uid": uid},
        }
        async with self._slots:
            await self._send("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/binding", binding)
            events = f"/apis/events.k8s.io/v1/namespaces/{namespace}/events"
            await self._send("POST", events, encode_event(event))

    async def _send(self, method: str, path: str, body: Object | bytes) -> bytes:
        headers = self._protobuf_headers if isinstance(body, bytes) else self._headers
        raw = body if isinstance(body, bytes) else msgspec.json.encode(body)
        answer = await self._pool.send(method, path, headers, raw, timeout=60)
        if answer.status >= 300:
            raise LabError(f"{method} {path} was refused: {answer.body[:200]!r}")
        return answer.body


async def _write(api: Api, intents: list[_Intent], version: str, replicas: int) -> None:
    lease = api.get("Lease", "berth", "kube-system")
    async with aiohttp.ClientSession(
        api.server,
        connector=aiohttp.TCPConnector(ssl=api.tls or True, limit=0),
        headers={"Authorization": f"Bearer {api.token}", "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as session:
        writer = _Writer(api, session, lease)
        watches = [asyncio.create_task(writer.watch(version)) for _ in range(replicas)]
        await writer.run(intents)
        await asyncio.gather(*watches)


def main(kubeconfig: Path, replicas: int) -> None:
    api = Api.from_kubeconfig(kubeconfig)
    nodes = cycle(node["metadata"]["name"] for node in api.list("Node"))
    pods, version = api.snapshot("Pod")
    intents = [
        (meta["namespace"], meta["name"], meta["uid"], int(meta["resourceVersion"]), next(nodes))
        for meta in (pod["metadata"] for pod in pods)
    ]
    uvloop.run(_write(api, intents, version, replicas))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
