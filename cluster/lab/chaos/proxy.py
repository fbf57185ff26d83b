"""The network between one replica and its servers, with faults to switch on.

Connections run on one event-loop thread. The switches may be set from any other.
"""

import asyncio
import contextlib
import random
import re
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import uvloop

from cluster.lab.sandbox.control_plane import ControlPlane
from cluster.lab.sandbox.processes import HOST, free_port

T = TypeVar("T")
Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter
Handler = Callable[[Reader, Writer], Coroutine[Any, Any, None]]

_CHUNK = 1 << 16
_BEAT = 0.05
_BIND = re.compile(rb"POST /api/v1/namespaces/[^/]+/pods/([^/]+)/binding")
_CLAIM_STATUS = re.compile(rb"(?:PUT|PATCH) /apis/resource\S+/resourceclaims/([^/]+)/status")
_EVICTION = re.compile(
    rb"(?:DELETE|PATCH(?=.*PreemptionByScheduler)|POST(?= \S+/eviction))"
    rb" /api/v1/namespaces/([^/]+)/pods/([^/? ]+)",
    re.S,
)
_POD_WATCH = re.compile(rb"GET /api/v1/pods\?\S*watch=")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_BROKEN = (OSError, EOFError, RuntimeError)  # uvloop raises the last for a closed transport


class Network:
    """The thread, and the loopback listeners on it."""

    def __enter__(self) -> Self:
        self.loop = uvloop.new_event_loop()
        self._servers: list[asyncio.Server] = []
        self._connections: set[asyncio.Task[None]] = set()
        # For how long the thread has been too busy to pass anything on: a fault that nobody meant.
        self.stalled = 0.0
        self.loop.call_soon(self._beat, time.monotonic())
        self._thread = threading.Thread(target=self.loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._run(self._shut_down())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _beat(self, due: float) -> None:
        now = time.monotonic()
        if now - due > _BEAT:
            self.stalled += now - due
        self.loop.call_later(_BEAT, self._beat, now + _BEAT)

    def listen(self, handler: Handler, tls: ssl.SSLContext | None = None) -> int:
        async def serve(reader: Reader, writer: Writer) -> None:
            with contextlib.closing(writer), contextlib.suppress(*_BROKEN):
                await handler(reader, writer)

        def accept(reader: Reader, writer: Writer) -> None:
            # The loop holds tasks weakly, and one whose client has died must still finish.
            task = asyncio.create_task(serve(reader, writer))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

        port = free_port()
        starting = asyncio.start_server(accept, HOST, port, backlog=1024, ssl=tls)
        self._servers.append(self._run(starting))
        return port

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def _shut_down(self) -> None:
        for server in self._servers:
            server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class Gate:
    """What comes to a closed gate waits there, and goes on when it opens, however late."""

    def __init__(self, network: Network) -> None:
        self._loop = network.loop
        self._is_open = True
        self._opened = asyncio.Event()

    def close(self) -> None:
        self._is_open = False

    def open(self) -> None:
        self._is_open = True
        self._loop.call_soon_threadsafe(self._opened.set)

    async def passed(self) -> None:
        while not self._is_open:
            self._opened.clear()
            await self._opened.wait()


async def until_one_ends(*directions: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(direction) for direction in directions]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Service:
    """One port for a server that moves. As in Kubernetes, open connections stay where they are."""

    def __init__(self, network: Network, target: int) -> None:
        self.target = target
        self.port = network.listen(self._serve)

    async def _serve(self, from_client: Reader, to_client: Writer) -> None:
        from_server, to_server = await asyncio.open_connection(HOST, self.target)
        with contextlib.closing(to_server):
            await until_one_ends(_copy(from_client, to_server), _copy(from_server, to_client))


async def _copy(source: Reader, sink: Writer) -> None:
    while data := await source.read(_CHUNK):
        sink.write(data)
        await sink.drain()


class RedisRoute:
    """A listener for each Redis and each Sentinel. `ports` maps theirs to its own."""

    def __init__(self, network: Network, servers: Iterable[int], sentinels: Iterable[int]) -> None:
        self.link = Gate(network)  # closed: a partition, in which not even a close gets through
        self._loop = network.loop
        self._servers = set(servers)
        self._diverted_to: int | None = None
        self._clients: set[Writer] = set()
        self.ports = {
            port: network.listen(partial(self._serve, port))
            for port in (*self._servers, *sentinels)
        }

    def divert(self, port: int | None) -> None:
        """Break every connection, and send new ones to another Redis; None ends that."""

        def switch() -> None:
            self._diverted_to = port
            for client in self._clients:
                client.close()

        self._loop.call_soon_threadsafe(switch)

    async def _serve(self, port: int, from_client: Reader, to_client: Writer) -> None:
        await self.link.passed()
        is_sentinel = port not in self._servers
        self._clients.add(to_client)
        try:
            target = port if is_sentinel else self._diverted_to or port
            edit = self._rewrite_ports if is_sentinel else bytes
            from_server, to_server = await asyncio.open_connection(HOST, target)
            with contextlib.closing(to_server):
                await until_one_ends(
                    self._relay(from_client, to_server, bytes),
                    self._relay(from_server, to_client, edit),
                )
        finally:
            self._clients.discard(to_client)

    async def _relay(self, source: Reader, sink: Writer, edit: Callable[[bytes], bytes]) -> None:
        with contextlib.suppress(*_BROKEN):
            while data := await source.read(_CHUNK):
                await self.link.passed()
                sink.write(edit(data))
                await sink.drain()
        await self.link.passed()

    def _rewrite_ports(self, answer: bytes) -> bytes:
        """Make a Sentinel name this route's ports. All have five digits, so lengths still hold."""
        for port in self._servers:
            answer = answer.replace(b"\r\n%d\r\n" % port, b"\r\n%d\r\n" % self.ports[port])
        return answer


@dataclass
class _Exchange:
    """The request that a connection is answering. The replicas do not pipeline."""

    is_pod_watch: bool = False
    bind_status: asyncio.Future[int] | None = None
    claim_status: asyncio.Future[int] | None = None


class ApiRoute:
    """Plain HTTP in, TLS out. It adds no credentials: a request brings its own token."""

    def __init__(self, network: Network, plane: ControlPlane) -> None:
        self.link = Gate(network)  # closed: a partition
        self.binds = Gate(network)
        self.claim_writes = Gate(network)  # to the status of ResourceClaims
        self.pod_watch = Gate(network)
        self.evictions = Gate(network)
        self.one_victim_in: set[str] = set()  # namespaces whose other victims stop at that gate
        self.first_victim = b""
        self.bind_delay = 0.0
        self.loses_replies = False  # binds take effect, and their connections then break
        self.refusal: int | None = None  # the status that about half of all requests get
        self.in_flight: list[str] = []  # the pods of binds that are not yet answered
        self.held: list[str] = []  # those of them that have yet to pass `binds`
        self.bind_statuses = Counter[int]()
        self.claims_in_flight: list[str] = []
        self.claim_statuses = Counter[int]()
        self.lost_replies = 0
        self.refused = 0
        self._port, self._tls = plane.port, plane.api.tls
        self.forbidden = 0  # by the server itself
        self._random = random.Random(0)
        # No client sends its token over plain HTTP.
        self.url = f"https://{HOST}:{network.listen(self._serve, plane.credentials.server_tls())}"

    async def _serve(self, from_client: Reader, to_client: Writer) -> None:
        await self.link.passed()
        from_server, to_server = await asyncio.open_connection(HOST, self._port, ssl=self._tls)
        exchange = _Exchange()
        with contextlib.closing(to_server):
            await until_one_ends(
                self._requests(from_client, to_client, to_server, exchange),
                self._answers(from_server, to_client, exchange),
            )

    async def _requests(
        self, from_client: Reader, to_client: Writer, to_server: Writer, exchange: _Exchange
    ) -> None:
        while True:
            request = await from_client.readuntil(b"\r\n\r\n")
            if length := _LENGTH.search(request):
                request += await from_client.readexactly(int(length[1]))
            await self.link.passed()
            exchange.is_pod_watch = bool(_POD_WATCH.match(request))
            if self.refusal and self._random.random() < 0.5:
                self.refused += 1
                to_client.write(_refusal(self.refusal))
            elif bind := _BIND.match(request):
                await self._bind(bind[1].decode(), request, to_server, exchange)
            elif write := _CLAIM_STATUS.match(request):
                await self._write_claim(write[1].decode(), request, to_server, exchange)
            elif self._is_later_victim(request):
                await self.evictions.passed()
                return  # the request is lost with its sender
            else:
                to_server.write(request)

    def _is_later_victim(self, request: bytes) -> bool:
        eviction = _EVICTION.match(request)
        if not eviction or eviction[1].decode() not in self.one_victim_in:
            return False
        self.first_victim = self.first_victim or eviction[2]
        return eviction[2] != self.first_victim

    async def _bind(self, pod: str, request: bytes, to_server: Writer, exchange: _Exchange) -> None:
        """Sees the bind through to its answer, even if the sender has died meanwhile."""
        self.in_flight.append(pod)
        try:
            if self.bind_delay:
                await asyncio.sleep(self.bind_delay)
            self.held.append(pod)
            try:
                await self.binds.passed()
            finally:
                self.held.remove(pod)
            await self.link.passed()
            exchange.bind_status = asyncio.get_running_loop().create_future()
            to_server.write(request)
            await exchange.bind_status
        finally:
            self.in_flight.remove(pod)

    async def _write_claim(
        self, claim: str, request: bytes, to_server: Writer, exchange: _Exchange
    ) -> None:
        """Like a bind, it outlives its sender."""
        self.claims_in_flight.append(claim)
        try:
            await self.claim_writes.passed()
            exchange.claim_status = asyncio.get_running_loop().create_future()
            to_server.write(request)
            self.claim_statuses.update([await exchange.claim_status])
        finally:
            self.claims_in_flight.remove(claim)

    async def _answers(self, from_server: Reader, to_client: Writer, exchange: _Exchange) -> None:
        while data := await from_server.read(_CHUNK):
            self.forbidden += data.startswith(b"HTTP/1.1 403 ")
            if exchange.claim_status and not exchange.claim_status.done():
                exchange.claim_status.set_result(int(data.split(maxsplit=2)[1]))
                await asyncio.sleep(0)  # so that it is counted before a dead client ends this
            if exchange.bind_status and not exchange.bind_status.done():
                status = int(data.split(maxsplit=2)[1])
                self.bind_statuses[status] += 1
                exchange.bind_status.set_result(status)
                if self.loses_replies:
                    self.lost_replies += 1
                    return
            if exchange.is_pod_watch:
                await self.pod_watch.passed()
            await self.link.passed()
            to_client.write(data)
            await to_client.drain()


def _refusal(status: int) -> bytes:
    body = b"Refused by the fault proxy.\n"
    retry = b"Retry-After: 1\r\n" if status == 429 else b""
    head = b"HTTP/1.1 %d Refused\r\n%sContent-Type: text/plain\r\n" % (status, retry)
    return head + b"Content-Length: %d\r\n\r\n" % len(body) + body
