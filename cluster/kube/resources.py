"""Reading the objects of watched kinds."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from http import HTTPStatus

from cluster.kube import paging
from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.forbidden import Forbidden, confirmed, require_serving
from workers.model import Kind, ModelError, Record, parse_stored
from workers.runtime.outage import describe
from workers.state.overrun import PLUGIN_FAULTS

_log = logging.getLogger("berth")
OPTIONAL_WAIT = 5.0  # how long an optional kind that cannot be listed holds up the others


def key_of(obj: Object) -> str:
    metadata = obj["metadata"]
    namespace = metadata.get("namespace")
    return f"{namespace}/{metadata['name']}" if namespace else str(metadata["name"])


def record_of(kind: Kind, obj: Object) -> Record | None:
    """None for an object that cannot be read, so that it does not stop the others."""
    try:
        return parse_stored(kind, obj)
    except PLUGIN_FAULTS as error:  # the shape may be a plugin's
        unforeseen = not isinstance(error, ModelError)
        _log.error("Ignoring %s %s: %s", kind.name, key_of(obj), error, exc_info=unforeseen)
        return None


async def list_all(
    client: ApiClient, kinds: Iterable[Kind], on_served: Callable[[Kind], None] = lambda kind: None
) -> AsyncIterator[tuple[Kind, Object]]:
    for kind in kinds:
        if not kind.optional:
            async for page in paging.pages(client, kind.path, kind.query):
                for obj in page["items"] or ():
                    yield kind, obj
        elif (objects := await _list_optional(client, kind)) is not None:
            on_served(kind)
            for obj in objects:
                yield kind, obj


async def _list_optional(client: ApiClient, kind: Kind) -> list[Object] | None:
    """All of the kind's objects, or None. Raises ApiError if the trouble is not this kind's."""
    try:
        return await confirmed(client, partial(_list_promptly, client, kind))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            _log.info("Going on without any %s: %s", kind.name, describe(error))
            return None
        if error.status == HTTPStatus.FORBIDDEN and not isinstance(error, Forbidden):
            raise
        await require_serving(client)
        _log.warning("Going on without any %s: %s", kind.name, describe(error))
        return None


async def _list_promptly(client: ApiClient, kind: Kind) -> list[Object]:
    """Each page has `OPTIONAL_WAIT` to arrive."""
    objects: list[Object] = []
    try:
        async with asyncio.timeout(OPTIONAL_WAIT) as deadline:
            async for page in paging.pages(client, kind.path, kind.query):
                objects += page["items"] or ()
                deadline.reschedule(asyncio.get_running_loop().time() + OPTIONAL_WAIT)
    except TimeoutError:
        raise ApiError(0, "no answer in time") from None
    return objects
