"""A slow path between Berth and a real API server."""

import asyncio
import contextlib
import re
import time

from cluster.lab.chaos.proxy import until_one_ends
from cluster.lab.sandbox.processes import HOST

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_THROTTLED = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"


async def _relay(source, sink, is_held):
    while data := await source.read(1 << 16):
        while is_held(data):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        sink.write(data)
        await sink.drain()


class SlowApi:
    """The delays are in seconds, and may change at any time."""

    def __init__(self, network, sandbox):
        self.heal()
        self._plane, self._tls = sandbox.control_plane, sandbox.api.tls
        port = network.listen(self._serve, self._plane.credentials.server_tls())
        self.url = f"https://{HOST}:{port}"

    def heal(self):
        self.reads = self.writes = 0
        self.binds_unseen = False  # the pod watch stops at the first pod that has a node
        self.holds_binds = self.throttles_leases = False
        self.throttled = []  # when each request got its 429

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(
            HOST, self._plane.port, ssl=self._tls
        )
        request = b""

        async def requests():
            nonlocal request
            while True:
                request = await from_client.readuntil(b"\r\n\r\n")
                if length := _LENGTH.search(request):
                    request += await from_client.readexactly(int(length[1]))
                if self.throttles_leases and b"/leases" in request.partition(b"\r\n")[0]:
                    self.throttled.append(time.monotonic())
                    to_client.write(_THROTTLED)
                    continue
                arrived = time.monotonic()
                while time.monotonic() < arrived + self._delay(request):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                to_server.write(request)

        def is_held(data):
            is_pod_watch = re.match(rb"GET /api/v1/pods\?\S*watch=", request)
            return self.binds_unseen and is_pod_watch and b"berth/epoch" in data

        with contextlib.closing(to_server):
            await until_one_ends(requests(), _relay(from_server, to_client, is_held))

    def _delay(self, request):
        if self.holds_binds and b"/binding" in request:
            return float("inf")
        return self.reads if request.startswith(b"GET") else self.writes
