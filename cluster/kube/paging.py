"""Reads a list page by page.

The server limits a page by count alone, and 500 objects can come to a gigabyte. So a page that
proves too large is asked for again in parts, and each page sizes the next.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator
from urllib.parse import urlencode

from cluster.kube import decoding, protobuf
from cluster.kube.client import (
    GET_EITHER,
    GET_PROTOBUF,
    ApiClient,
    ApiError,
    Object,
    decode_answer,
    retried,
)

ANY_VERSION = {"resourceVersion": "1", "resourceVersionMatch": "NotOlderThan"}
"""A list's query that lets the server's cache answer. With version 0 it would ignore `limit`."""

_PAGE_OBJECTS = 500
_PAGE_BYTES = 4 * 2**20  # a page is decoded in one step of the event loop
_LONG_PAGE_OBJECTS = 20_000
_LONG_PAGE_BYTES = 256 * 2**20
_SECONDS = 60  # for a page, as on the server
_ATTEMPTS = 3
_PAUSE = 0.05


async def pages(
    client: ApiClient, path: str, query: dict[str, str], *, as_protobuf: bool = False
) -> AsyncGenerator[Object, None]:
    """A list that is by default consistent. After a 410 the caller starts again.

    With `as_protobuf` the items are bytes, and one may come twice. A server or a proxy may answer
    in JSON all the same.
    """
    method, limit = GET_EITHER if as_protobuf else "GET", _PAGE_OBJECTS
    while True:
        url, at_most = _url(path, query, limit), _PAGE_BYTES if limit > 1 else math.inf
        raw = await retried(_get_unless_larger, client, method, url, at_most, attempts=_ATTEMPTS)
        if raw is None:
            limit = _smaller(limit)
            continue
        if in_protobuf := as_protobuf and raw.startswith(protobuf.MAGIC):
            page = decode_answer(raw, protobuf.decode_page)
        elif not _is_list(page := decode_answer(raw)):
            raise ApiError(0, "the answer is not a list; is this an API server?")
        yield page
        if not (token := page["metadata"].get("continue")):
            return
        # The token names the version, and the server refuses to be told twice.
        query = {name: value for name, value in query.items() if name not in ANY_VERSION}
        query["continue"] = token
        if in_protobuf:
            break
        limit = min(_to_half_fill(_PAGE_BYTES, limit, len(raw)), _PAGE_OBJECTS)
    limit = min(_to_half_fill(_LONG_PAGE_BYTES, limit, len(raw)), _LONG_PAGE_OBJECTS)
    async with contextlib.aclosing(_long_pages(client, path, query, limit)) as parts:
        async for part in parts:
            yield part


async def _long_pages(
    client: ApiClient, path: str, query: dict[str, str], limit: int
) -> AsyncGenerator[Object, None]:
    """The rest of a list in protobuf, in parts as it arrives.

    For each page the server's cache goes through all the objects that are left, so short pages cost
    it the square of their number. But a long one may be more than the server or the link can manage
    in time, so pages stay smaller after a failure. The token fixes the version, so what comes twice
    is the same.
    """
    most, failures = _LONG_PAGE_OBJECTS, 0
    while query["continue"]:
        reader, size = protobuf.PageReader(), 0
        body = client.chunks(GET_PROTOBUF, _url(path, query, limit), _SECONDS)
        try:
            async with contextlib.aclosing(body):
                async for chunk in body:
                    if (part := decode_answer(chunk, reader.feed))["items"]:
                        yield part
                    if (size := size + len(chunk)) > _LONG_PAGE_BYTES and limit > 1:
                        limit = _smaller(limit)
                        break
                else:
                    if not reader.is_whole:
                        raise ApiError(0, "a page of the list is not whole")
                    query, failures = query | {"continue": part["metadata"]["continue"]}, 0
                    limit = min(_to_half_fill(_LONG_PAGE_BYTES, limit, size), most)
        except ApiError as error:
            if not error.transient or (failures := failures + 1) == _ATTEMPTS:
                raise
            limit = _smaller(limit)
            most = max(limit, min(most, _PAGE_OBJECTS))
            await asyncio.sleep(max(_PAUSE, error.retry_after))


async def _get_unless_larger(
    client: ApiClient, method: str, url: str, at_most: float
) -> bytes | None:
    chunks = []
    async with contextlib.aclosing(client.chunks(method, url, _SECONDS)) as body:
        async for chunk in body:
            chunks.append(chunk)
            if (at_most := at_most - len(chunk)) < 0:
                return None
    return b"".join(chunks)


def _url(path: str, query: dict[str, str], limit: int) -> str:
    return f"{path}?{urlencode(query | {'limit': str(limit)})}"


def _smaller(limit: int) -> int:
    return max(1, limit // 8)


def _to_half_fill(room: int, objects: int, size: int) -> int:
    """How many objects that takes, if so many came to that size."""
    return max(1, objects * (room // 2) // size)


def _is_list(page: Object) -> bool:
    """An aggregated API is any program at all, and may answer anything."""
    items = page.get("items", False)
    return (
        isinstance(page.get("metadata"), dict)
        and isinstance(items, list | None)
        and all(map(decoding.is_named, items or ()))
    )
