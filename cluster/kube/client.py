"""Requests to the API server as plain data, over the `kubernetes` package's asyncio transport.

The package's generated models cost more than the scheduling itself and raise on a successful
bind, so they are not used.
"""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import aiohttp
import msgspec
import tenacity

from cluster.kube import decoding, protobuf, transport
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.kube.session import Body, Session, read_answer
from cluster.kube.write_pool import CONNECT_TIMEOUT, WholeResponse

Object = dict[str, Any]
T = TypeVar("T")
MERGE_PATCH = "MERGE-PATCH"
"""A method: PATCH with a plain JSON merge patch, which custom resources need."""
GET_PROTOBUF, PUT_PROTOBUF = "GET-PROTOBUF", "PUT-PROTOBUF"
POST_PROTOBUF = "POST-PROTOBUF"
GET_EITHER, PATCH_EITHER, DELETE_EITHER = "GET-EITHER", "PATCH-EITHER", "DELETE-EITHER"
"""Answered in protobuf if the server has it, or else in JSON, which costs it more."""
_JSON = "application/json"
_STRATEGIC = "application/strategic-merge-patch+json"
_EITHER = f"{protobuf.MEDIA_TYPE}, {_JSON}"
_METHODS = {  # what each is in HTTP, what it sends, and what it accepts
    "PATCH": ("PATCH", _STRATEGIC, _JSON),
    MERGE_PATCH: ("PATCH", "application/merge-patch+json", _JSON),
    GET_PROTOBUF: ("GET", _JSON, protobuf.MEDIA_TYPE),
    PUT_PROTOBUF: ("PUT", protobuf.MEDIA_TYPE, _JSON),
    POST_PROTOBUF: ("POST", protobuf.MEDIA_TYPE, _EITHER),
    GET_EITHER: ("GET", _JSON, _EITHER),
    PATCH_EITHER: ("PATCH", _STRATEGIC, _EITHER),
    DELETE_EITHER: ("DELETE", _JSON, _EITHER),
}

_FIRST_PAUSE = 0.05


class _Cause(msgspec.Struct):
    field: str = ""


class _Details(msgspec.Struct, frozen=True):
    name: str = ""
    causes: tuple[_Cause, ...] = ()


class _Status(msgspec.Struct):
    code: int = 500
    message: str = ""
    reason: str = ""
    details: _Details = _Details()


class ApiError(Exception):
    """A request that failed. Status 0 means no answer: the write may still take effect.

    `reason` is the Status's, such as "AlreadyExists" or "Invalid", and `fields` are those that
    its causes name, such as "metadata.annotations", and `name` is the object's. All are empty if
    there was no Status.
    """

    def __init__(
        self,
        status: int,
        message: str,
        retry_after: float = 0,
        *,
        reason: str = "",
        fields: tuple[str, ...] = (),
        name: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.reason = reason
        self.fields = fields
        self.name = name

    @classmethod
    def from_body(cls, status: int, body: bytes, retry_after: float = 0) -> Self:
        """A proxy, or the server's own flow control, may answer with plain text."""
        decode = protobuf.decode_status if body.startswith(protobuf.MAGIC) else decoding.decode
        try:
            read = msgspec.convert(decode(body), _Status)
            return cls._from_status(status, read, retry_after)
        except ValueError:
            text = " ".join(body[:200].decode(errors="replace").split())
            return cls(status, text or f"HTTP {status}", retry_after)

    @classmethod
    def from_event(cls, obj: Object) -> Self:
        """From the object of a watch's ERROR event."""
        try:
            read = msgspec.convert(obj, _Status)
        except ValueError:
            read = _Status(message="the watch failed")
        return cls._from_status(read.code, read)

    @classmethod
    def _from_status(cls, status: int, read: _Status, retry_after: float = 0) -> Self:
        fields = tuple(cause.field for cause in read.details.causes if cause.field)
        message = read.message or f"HTTP {status}"
        name = read.details.name
        return cls(status, message, retry_after, reason=read.reason, fields=fields, name=name)

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def in_doubt(self) -> bool:
        """The write was not clearly refused, so it may have been made, or be made yet."""
        return self.status in (0, 408) or self.status >= 500

    @property
    def moved_on(self) -> bool:
        """The object is gone, or is no longer the version that the request named.

        A webhook or a proxy may refuse with the same codes, but it names no object.
        """
        return self.status in (404, 409) and bool(self.name)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.transient


_backoff = tenacity.wait_random_exponential(multiplier=2 * _FIRST_PAUSE, max=2)


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_backoff(state), error.retry_after if isinstance(error, ApiError) else 0)


async def retried(call: Callable[..., Awaitable[T]], *args: Any, attempts: int = 5) -> T:
    """Bounded retries of transient failures, no sooner than the server's Retry-After."""
    # Setting tenacity up costs a third as much as the request, so the first attempt goes alone.
    try:
        return await call(*args)
    except ApiError as error:
        if not error.transient:
            raise
        await asyncio.sleep(max(_FIRST_PAUSE, error.retry_after))
    again = tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(attempts - 1),
        wait=_wait,
        retry=tenacity.retry_if_exception(_is_transient),
        reraise=True,
    )
    return await again(call, *args)


while_throttled = ContextVar[Callable[[], contextlib.AbstractContextManager[None]]](
    "while_throttled", default=contextlib.nullcontext
)
"""Surrounds each wait for the rate limit, for a caller that times the server's answers."""


class RateLimit:
    """A token bucket that hands out turns in order of arrival.

    aiolimiter does not: it lets a new request overtake those that wait.
    """

    def __init__(self, qps: float, burst: int) -> None:
        self._interval = 1 / qps
        self._credit = (max(burst, 1) - 1) / qps
        self._next = float("-inf")

    def delay(self, now: float) -> float:
        turn = max(self._next, now - self._credit)
        self._next = turn + self._interval
        return max(0.0, turn - now)

    async def wait(self) -> None:
        if delay := self.delay(time.monotonic()):
            with while_throttled.get()():
                await asyncio.sleep(delay)


class ApiClient:
    def __init__(
        self,
        credentials: Credentials,
        rate_limit: RateLimit | None = None,
        observe: Callable[[str, int], None] = lambda method, status: None,
    ) -> None:
        self.host = credentials.host
        self._heard_at = time.monotonic()
        self._paused_watches = 0
        self.answered = asyncio.Event()  # the server has served at least one request
        self._credentials = credentials
        self._rate_limit = rate_limit
        self._observe = observe

    @property
    def heard_at(self) -> float:
        """The last sign that the server is serving us. Silence of our own making is no sign."""
        return time.monotonic() if self._paused_watches else self._heard_at

    @contextlib.contextmanager
    def watch_paused(self) -> Iterator[None]:
        """For the time in which a watch has been answered, but its reader chooses not to read."""
        self._paused_watches += 1
        try:
            yield
        finally:
            self._paused_watches -= 1
            self._heard_at = time.monotonic()

    async def __aenter__(self) -> Self:
        self._session = Session(self._credentials)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        timeout: float = 10.0,
        throttled: bool = True,
    ) -> Object:
        """One attempt. A PATCH is a strategic merge patch."""
        if throttled and self._rate_limit:
            await self._rate_limit.wait()
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT)
        try:
            response = await self._open(method, path, body, limits)
            return decode_answer(await response.read())
        except transport.FAILURES as error:
            raise self._unanswered(method, error) from None

    async def send(
        self,
        method: str,
        path: str,
        body: Body = None,
        *,
        timeout: float = 10.0,
        throttled: bool = True,
        traceparent: str = "",
    ) -> bytes:
        """As `request`, but far cheaper, for a write whose answer need not be decoded."""
        if throttled and self._rate_limit:
            await self._rate_limit.wait()
        method, headers = _method_and_headers(method, traceparent)
        try:
            answer = await self._session.write(method, path, headers, body, timeout)
        except CredentialsError as error:
            raise _not_signed_in(error) from None
        except transport.FAILURES as error:
            raise self._unanswered(method, error) from None
        self._note_status(method, answer.status)
        if answer.status >= 300:
            raise _refusal(answer)
        return answer.body

    async def read(self, path: str, timeout: float, *, throttled: bool = True) -> Object:
        """One object, as cheaply as `send` writes one, and over the same connections."""
        return decode_answer(await self.send("GET", path, timeout=timeout, throttled=throttled))

    async def chunks(self, method: str, path: str, timeout: float) -> AsyncGenerator[bytes, None]:
        """One attempt at a long answer, as it arrives. Close it, unless it is read to its end."""
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT)
        try:
            async with await self._open(method, path, None, limits) as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except transport.FAILURES as error:
            raise self._unanswered("GET", error) from None

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, query: dict[str, str], seconds: int, *, as_protobuf: bool = False
    ) -> AsyncIterator[AsyncIterator[list[Object]]]:
        """A watch that the server ends after `seconds`. Silence past that is a dead connection."""
        query = query | {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        limits = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=seconds + 2)
        method = GET_EITHER if as_protobuf else "GET"
        try:
            async with await self._open(method, f"{path}?{urlencode(query)}", None, limits) as body:
                yield self._events(body)
        except transport.FAILURES as error:
            raise self._unanswered("GET", error) from None

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[list[Object]]:
        framed = response.content_type == protobuf.MEDIA_TYPE
        split = protobuf.frames if framed else decoding.lines
        decode = protobuf.decode_event if framed else decoding.decode
        async for events in split(response.content.iter_any()):
            self._heard_at = time.monotonic()
            yield [decode_answer(event, decode) for event in events]

    async def _open(
        self, method: str, path: str, body: Object | None, limits: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        method, headers = _method_and_headers(method)
        try:
            response = await self._session.open(method, path, headers, body, limits)
        except CredentialsError as error:
            raise _not_signed_in(error) from None
        self._note_status(method, response.status)
        if response.status >= 300:
            raise _refusal(await read_answer(response))
        return response

    def _note_status(self, method: str, status: int) -> None:
        self._observe(method, status)
        if status < 300 or status in (404, 409):
            self._heard_at = time.monotonic()
            self.answered.set()
        elif status == 401:
            self._session.refused()

    def _unanswered(self, method: str, error: Exception) -> ApiError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # aiohttp reports one that meets a timeout as the timeout
        self._observe(method, 0)
        if isinstance(error, aiohttp.ClientSSLError | ssl.SSLError):
            self._session.refused()
        return ApiError(0, transport.explain(error))


def _method_and_headers(method: str, traceparent: str = "") -> tuple[str, dict[str, str]]:
    method, sends, accepts = _METHODS.get(method) or (method, _JSON, _JSON)
    headers = {"Content-Type": sends, "Accept": accepts}
    if traceparent:
        headers["traceparent"] = traceparent
    return method, headers


def _not_signed_in(error: CredentialsError) -> ApiError:
    return ApiError(401, f"not signed in: {error}")


def _refusal(answer: WholeResponse) -> ApiError:
    retry_after = min(int(answer.retry_after), 60) if answer.retry_after.isdecimal() else 0
    return ApiError.from_body(answer.status, answer.body, retry_after)


def decode_answer(raw: bytes, decode: Callable[[bytes], Object] = decoding.decode) -> Object:
    try:
        return decode(raw)
    except ValueError:
        encoding = "JSON" if decode is decoding.decode else "protobuf"
        raise ApiError(0, f"the answer is not {encoding}; is this an API server?") from None
