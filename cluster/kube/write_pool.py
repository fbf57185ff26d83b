"""Kept-alive HTTP/1.1 connections for the writes that each pod needs, such as its bind.

A general client spends more on such a request than Berth spends on placing the pod. These are all
small, go straight to one server, and have a short answer, so they need none of its machinery.
"""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, cast
from urllib.parse import quote

import aiohappyeyeballs
import httptools
from yarl import URL

CONNECT_TIMEOUT = 5.0
_IDLE_AT_MOST = 15.0  # a load balancer may forget an idle connection without closing it
_NEXT_ADDRESS_AFTER = 0.25
_SAFE_IN_A_TARGET = "/?&=%:@,"


class WholeResponse(NamedTuple):
    status: int
    retry_after: str
    body: bytes


def header_lines(headers: Iterable[tuple[str, str]]) -> str:
    """No value may hold a line break."""
    return "".join([f"{name}: {value}\r\n" for name, value in headers])


class WritePool:
    """Opens a connection whenever all are busy, since callers bound their own concurrency."""

    def __init__(self, server: URL, tls: ssl.SSLContext, server_name: str) -> None:
        self._server = server
        self._prefix = server.raw_path.rstrip("/")
        self._host = server.host_port_subcomponent
        self._tls = tls if server.scheme == "https" else None
        self._server_name = (server_name or server.raw_host or "").rstrip(".")
        self._open: set[_Connection] = set()
        self._idle: deque[tuple[float, _Connection]] = deque()  # since when, oldest first

    async def send(
        self, method: str, path: str, headers: str, body: bytes, timeout: float
    ) -> WholeResponse:
        """Raises OSError, which includes TimeoutError, if there was no answer."""
        head = (
            f"{method} {self._prefix}{quote(path, _SAFE_IN_A_TARGET)} HTTP/1.1\r\n"
            f"Host: {self._host}\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
        )
        connection = self._take_idle() or await self._connect()
        timer = asyncio.get_running_loop().call_later(timeout, connection.time_out)
        try:
            answer = await connection.ask(head.encode() + body)
        except BaseException:
            connection.close()  # or its late answer would be taken for the next request's
            raise
        finally:
            timer.cancel()
        self._idle.append((time.monotonic(), connection))
        return answer

    def close(self) -> None:
        for connection in list(self._open):
            connection.close()

    def _take_idle(self) -> "_Connection | None":
        too_old = time.monotonic() - _IDLE_AT_MOST
        while self._idle and self._idle[0][0] < too_old:
            _, connection = self._idle.popleft()
            connection.close()
        while self._idle:
            _, connection = self._idle.pop()
            if connection.usable:
                return connection
        return None

    async def _connect(self) -> "_Connection":
        loop, server = asyncio.get_running_loop(), self._server
        async with asyncio.timeout(CONNECT_TIMEOUT):
            addresses = await loop.getaddrinfo(
                server.raw_host, server.port, type=socket.SOCK_STREAM
            )
            connected = await aiohappyeyeballs.start_connection(
                addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER
            )
            _, connection = await loop.create_connection(
                lambda: _Connection(self._open),
                sock=connected,
                ssl=self._tls,
                server_hostname=self._server_name if self._tls else None,
            )
        return connection


class _Connection(asyncio.Protocol):
    """One request at a time. The methods named `on_...` are called by the parser."""

    def __init__(self, all_open: set["_Connection"]) -> None:
        self._all_open = all_open
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._answer: asyncio.Future[WholeResponse] | None = None
        self._status = 0
        self._retry_after = ""
        self._body = b""

    @property
    def usable(self) -> bool:
        return self in self._all_open and not self._transport.is_closing()

    def ask(self, request: bytes) -> asyncio.Future[WholeResponse]:
        if not self.usable:
            raise ConnectionResetError("the server closed the connection")
        self._answer = asyncio.get_running_loop().create_future()
        self._status, self._retry_after, self._body = 0, "", b""
        self._transport.write(request)
        return self._answer

    def time_out(self) -> None:
        self._fail(TimeoutError())

    def close(self) -> None:
        if self in self._all_open:
            self._all_open.remove(self)
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._all_open.add(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(ConnectionError("the answer is not HTTP; is this an API server?"))

    def connection_lost(self, error: Exception | None) -> None:
        self._all_open.discard(self)
        if self._status:  # an answer of no stated length ends with its connection
            self._deliver()
        self._fail(error or ConnectionResetError("the server closed the connection"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self._retry_after = value.decode(errors="replace")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # the lower ones are interim
            self._status = status

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._status:
            self._deliver()
            if not self._parser.should_keep_alive():
                self.close()

    def _deliver(self) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(WholeResponse(self._status, self._retry_after, self._body))
            self._answer, self._body = None, b""  # it may be a whole pod, and this may idle

    def _fail(self, error: Exception) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(error)
        self.close()
