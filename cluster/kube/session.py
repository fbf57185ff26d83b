"""Keeps a client signed in. No request leaves before there is an identity to send it with."""

import asyncio
import contextlib
import logging
import time

import aiohttp
import msgspec
from multidict import CIMultiDict

from cluster.kube.credentials import Credentials, CredentialsError, Identity
from cluster.kube.decoding import Object
from cluster.kube.transport import Transport
from cluster.kube.write_pool import CONNECT_TIMEOUT, WholeResponse, header_lines
from workers import __version__

_log = logging.getLogger("berth")
_RENEW_EVERY = 30.0
_RENEW_AT_MOST_EVERY = 2.0
_HEADERS = [("User-Agent", f"berth/{__version__}")]

Body = Object | bytes | None
"""An object is sent as JSON."""


async def read_answer(response: aiohttp.ClientResponse) -> WholeResponse:
    return WholeResponse(
        response.status, response.headers.get("Retry-After", ""), await response.read()
    )


class Session:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._headers: CIMultiDict[str] = CIMultiDict()
        self._header_lines = ""
        self._transport: Transport | None = None
        self._retired: Transport | None = None
        self._problem = ""  # why the last attempt to sign in failed
        self._attempted = asyncio.Event()
        self._refused = asyncio.Event()
        self._renewal = asyncio.create_task(self._keep_signed_in())

    async def close(self) -> None:
        self._renewal.cancel()
        await asyncio.wait([self._renewal])  # which ends a plugin that is still running
        for transport in (self._transport, self._retired):
            if transport:
                await transport.close()

    def refused(self) -> None:
        """The server did not accept our credentials, or we did not accept its certificate."""
        self._refused.set()

    async def open(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        body: Body,
        limits: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """CredentialsError if no attempt to sign in has succeeded yet."""
        transport = self._transport or await self._first_transport()
        all_headers = self._headers.copy()
        all_headers.update(headers)
        url = self._credentials.host + path
        answer = await transport.request(
            method, url, headers=all_headers, body=body, _request_timeout=limits
        )
        response: aiohttp.ClientResponse = answer.response
        return response

    async def write(
        self, method: str, path: str, headers: dict[str, str], body: Body, timeout: float
    ) -> WholeResponse:
        """As `open` and a read of its answer, for a fraction of the CPU."""
        transport = self._transport or await self._first_transport()
        if transport.writes:
            lines = self._header_lines + header_lines(headers.items())
            raw = msgspec.json.encode(body) if isinstance(body, dict) else body or b""
            return await transport.writes.send(method, path, lines, raw, timeout)
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT)
        return await read_answer(await self.open(method, path, headers, body, limits))

    async def socket(self, path: str, protocol: str) -> aiohttp.ClientWebSocketResponse:
        transport = self._transport or await self._first_transport()
        return await transport.socket(self._credentials.host + path, self._headers, protocol)

    async def _first_transport(self) -> Transport:
        await self._attempted.wait()
        if self._transport is None:
            raise CredentialsError(self._problem)
        return self._transport

    async def _keep_signed_in(self) -> None:
        pause = _RENEW_AT_MOST_EVERY
        while True:
            try:
                identity = await self._credentials.identity(refused=self._refused.is_set())
                await self._adopt(identity)
            except Exception as error:  # whatever it was, renewal must go on
                self._failed(str(error) or type(error).__name__)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _RENEW_EVERY)
                continue
            pause = _RENEW_AT_MOST_EVERY
            await asyncio.sleep(pause)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_RENEW_EVERY, identity.renew_at - time.time())):
                    await self._refused.wait()

    async def _adopt(self, identity: Identity) -> None:
        self._headers = CIMultiDict([*_HEADERS, *identity.headers])
        self._header_lines = header_lines(self._headers.items())
        self._refused.clear()
        if self._problem:
            _log.info("Signed in to the API server.")
            self._problem = ""
        if self._transport is None or self._transport.route != identity.route:
            # Requests on the old connections get until the next change to finish.
            oldest, self._retired = self._retired, self._transport
            self._transport = Transport(self._credentials.host, identity.route)
            if oldest:
                await oldest.close()
        self._attempted.set()

    def _failed(self, problem: str) -> None:
        # Before the first success, each request fails with the problem, and its caller reports it.
        if self._transport and not self._problem:
            _log.warning("Keeping the current credentials, and retrying: %s", problem)
        self._problem = problem
        self._attempted.set()
