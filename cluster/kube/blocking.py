"""The scheduler's way of signing in, for commands that are written with threads."""

import asyncio
import contextlib
import ssl
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from cluster.kube import transport
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.kube.session import Body, Session
from cluster.kube.write_pool import CONNECT_TIMEOUT

T = TypeVar("T")


class UnreachableError(Exception):
    """A request could not be sent, or got no answer. The message is one line, without secrets."""


class BlockingSession:
    """A `Session` on a thread of its own, which any other thread may use."""

    def __init__(self, kubeconfig: Path | None) -> None:
        """UnreachableError if the kubeconfig cannot be used."""
        try:
            credentials = Credentials(kubeconfig)
        except CredentialsError as error:
            raise UnreachableError(str(error)) from None
        self.server = str(URL(credentials.host).with_user(None))
        self.context = credentials.context_name
        self._loop = asyncio.new_event_loop()
        self._closing = threading.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="api", daemon=True)
        self._thread.start()

        async def begin() -> Session:
            return Session(credentials)

        self._session = self.wait_for(begin())

    def close(self) -> None:
        """Requests that are under way fail."""

        async def end() -> None:
            await self._session.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        with self._closing:
            if not self._loop.is_closed():
                asyncio.run_coroutine_threadsafe(end(), self._loop).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()
                self._loop.close()

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, headers: dict[str, str], body: Body, silence: float
    ) -> Iterator["Response"]:
        """It fails once the server has sent nothing for `silence` seconds."""
        limits = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=silence)

        async def send() -> aiohttp.ClientResponse:
            response = await self._session.open(method, path, headers, body, limits)
            if response.status == 401:
                self._session.refused()
            return response

        response = self.wait_for(send())
        try:
            yield Response(self, response)
        finally:
            with self._closing:
                if not self._loop.is_closed():
                    self._loop.call_soon_threadsafe(response.release)

    def messages(self, path: str, protocol: str, timeout: float) -> list[bytes]:
        """All that a WebSocket says until it closes."""

        async def listen() -> list[bytes]:
            async with asyncio.timeout(timeout), await self._session.socket(path, protocol) as ws:
                return [each.data async for each in ws if each.type is aiohttp.WSMsgType.BINARY]

        return self.wait_for(listen())

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        with self._closing:
            if self._loop.is_closed():
                work.close()
                raise UnreachableError("the connection was closed")
            future = asyncio.run_coroutine_threadsafe(self._explained(work), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise UnreachableError("the connection was closed") from None
        finally:
            future.cancel()  # after Ctrl-C

    async def _explained(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await work
        except CredentialsError as error:
            raise UnreachableError(f"not signed in: {error}") from None
        except aiohttp.WSServerHandshakeError as error:
            raise UnreachableError(f"{self.server} answered {error.status}") from None
        except transport.FAILURES as error:
            if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
                self._session.refused()
            cause = transport.explain(error)
            raise UnreachableError(
                f"cannot reach the API server at {self.server}: {cause}"
            ) from None


class Response:
    def __init__(self, session: BlockingSession, response: aiohttp.ClientResponse) -> None:
        self.status, self.reason, self.headers = response.status, response.reason, response.headers
        self._session, self._response = session, response

    def read(self) -> bytes:
        return self._session.wait_for(self._response.read())

    def read_some(self) -> bytes:
        """What has arrived, once there is any. Empty at the end."""
        return self._session.wait_for(self._response.content.readany())
