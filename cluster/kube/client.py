"""Requests to the API server as plain data, over the `kubernetes` package's asyncio transport.

The package's generated models cost more than the scheduling itself and raise on a successful
bind, so they are not used.
"""

import asyncio
import contextlib
import math
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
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
_GET_EITHER = "GET-EITHER"
_JSON = "application/json"
_EITHER = f"{protobuf.MEDIA_TYPE}, {_JSON}"
_METHODS = {  # what each is in HTTP, what it sends, and what it accepts
    "PATCH": ("PATCH", "application/strategic-merge-patch+json", _JSON),
    MERGE_PATCH: ("PATCH", "application/merge-patch+json", _JSON),
    GET_PROTOBUF: ("GET", _JSON, protobuf.MEDIA_TYPE),
    PUT_PROTOBUF: ("PUT", protobuf.MEDIA_TYPE, _JSON),
    POST_PROTOBUF: ("POST", protobuf.MEDIA_TYPE, _EITHER),
    _GET_EITHER: ("GET", _JSON, _EITHER),
}

ANY_VERSION = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}
"""A list's query that lets the server's cache answer. With version 0 it would ignore `limit`."""

_FIRST_PAUSE = 0.05
_PAGE_OBJECTS = 500
_PAGE_BYTES = 4 * 2**20  # a page is decoded in one step of the event loop
_LONG_PAGE_OBJECTS = 20_000
_LONG_PAGE_BYTES = 256 * 2**20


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
            await asyncio.sleep(self._rate_limit.delay(time.monotonic()))
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT)
        try:
            response = await self._open(method, path, body, limits)
            return _decode(await response.read())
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
            await asyncio.sleep(self._rate_limit.delay(time.monotonic()))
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
        return _decode(await self.send("GET", path, timeout=timeout, throttled=throttled))

    async def pages(
        self, path: str, query: dict[str, str], *, as_protobuf: bool = False
    ) -> AsyncGenerator[Object, None]:
        """A list, page by page, and by default consistent. After a 410 the caller starts again.

        The server limits a page by count alone, and 500 objects can come to a gigabyte. So a page
        that proves too large is asked for again in parts, and each page sizes the next.

        With `as_protobuf` the items are bytes, and one may come twice. A server or a proxy may
        answer in JSON all the same.
        """
        method, limit = _GET_EITHER if as_protobuf else "GET", _PAGE_OBJECTS
        while True:
            url = f"{path}?{urlencode(query | {'limit': str(limit)})}"
            at_most = _PAGE_BYTES if limit > 1 else math.inf
            raw = await retried(self._get_unless_larger, method, url, at_most, attempts=3)
            if raw is None:
                limit = max(1, limit // 8)
                continue
            if in_protobuf := as_protobuf and raw.startswith(protobuf.MAGIC):
                page = _decode(raw, protobuf.decode_page)
            elif not _is_list(page := _decode(raw)):
                raise ApiError(0, "the answer is not a list; is this an API server?")
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            # The token names the version, and the server refuses to be told twice.
            query = {name: value for name, value in query.items() if name not in ANY_VERSION}
            query["continue"] = token
            if in_protobuf:
                break
            would_half_fill = limit * (_PAGE_BYTES // 2) // len(raw)
            limit = max(1, min(would_half_fill, _PAGE_OBJECTS))
        async with contextlib.aclosing(self._long_pages(path, query)) as parts:
            async for part in parts:
                yield part

    async def _long_pages(self, path: str, query: dict[str, str]) -> AsyncGenerator[Object, None]:
        """The rest of a list in protobuf, in parts as it arrives.

        For each page the server's cache goes through all the objects that are left, so short pages
        cost it the square of their number. A page that it may not finish in its 60 s is asked for
        again in smaller ones. The token fixes the version, so what comes twice is the same.
        """
        limits = aiohttp.ClientTimeout(total=60, sock_connect=CONNECT_TIMEOUT)
        limit = _LONG_PAGE_OBJECTS
        while query["continue"]:
            url = f"{path}?{urlencode(query | {'limit': str(limit)})}"
            reader, size = protobuf.PageReader(), 0
            try:
                async with await retried(self._open_page, url, limits, attempts=3) as response:
                    async for chunk in response.content.iter_any():
                        if (part := _decode(chunk, reader.feed))["items"]:
                            yield part
                        if (size := size + len(chunk)) > _LONG_PAGE_BYTES and limit > 1:
                            limit = max(1, limit // 8)
                            break
                    else:
                        if not reader.is_whole:
                            raise ApiError(0, "a page of the list is not whole")
                        query = query | {"continue": part["metadata"]["continue"]}
                        would_half_fill = limit * (_LONG_PAGE_BYTES // 2) // size
                        limit = max(1, min(would_half_fill, _LONG_PAGE_OBJECTS))
            except transport.FAILURES as error:
                raise self._unanswered("GET", error) from None

    async def _open_page(self, url: str, limits: aiohttp.ClientTimeout) -> aiohttp.ClientResponse:
        try:
            return await self._open(GET_PROTOBUF, url, None, limits)
        except transport.FAILURES as error:
            raise self._unanswered("GET", error) from None

    async def _get_unless_larger(self, method: str, path: str, at_most: float) -> bytes | None:
        limits = aiohttp.ClientTimeout(total=60, sock_connect=CONNECT_TIMEOUT)
        chunks = []
        try:
            async with await self._open(method, path, None, limits) as response:
                async for chunk in response.content.iter_any():
                    chunks.append(chunk)
                    if (at_most := at_most - len(chunk)) < 0:
                        return None
        except transport.FAILURES as error:
            raise self._unanswered("GET", error) from None
        return b"".join(chunks)

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, query: dict[str, str], seconds: int, *, as_protobuf: bool = False
    ) -> AsyncIterator[AsyncIterator[list[Object]]]:
        """A watch that the server ends after `seconds`. Silence past that is a dead connection."""
        query = query | {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        limits = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=seconds + 2)
        method = _GET_EITHER if as_protobuf else "GET"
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
            yield [_decode(event, decode) for event in events]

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


def _decode(raw: bytes, decode: Callable[[bytes], Object] = decoding.decode) -> Object:
    try:
        return decode(raw)
    except ValueError:
        encoding = "JSON" if decode is decoding.decode else "protobuf"
        raise ApiError(0, f"the answer is not {encoding}; is this an API server?") from None


def _is_list(page: Object) -> bool:
    """An aggregated API is any program at all, and may answer anything."""
    items = page.get("items", False)
    return (
        isinstance(page.get("metadata"), dict)
        and isinstance(items, list | None)
        and all(map(decoding.is_named, items or ()))
    )
