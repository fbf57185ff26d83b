"""/api/story: what Jaeger knows of a pod or a workload, which need not exist any more."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from aiohttp import web
from cachetools import TTLCache

from cluster.explain import past
from cluster.explain.target import readings
from cluster.page.budget import Busy
from cluster.traces.jaeger import JaegerError
from workers.model import Pod

_PATIENCE = 5.0
_MOST_BYTES = 16 * 2**20  # decoding a reply stops the event loop, and takes several times its size
_FRESH_FOR = 2.0
_MAX_WAITING = 16
_REST_PER_SECOND = 19  # of decoding, which holds the interpreter: so it gets 5% at most


class Stories:
    """Asks Jaeger one question at a time, in a thread."""

    def __init__(
        self, links: str, query_url: str, service: str, pod: Callable[[str], Pod | None]
    ) -> None:
        self._links, self._query_url, self._service, self._pod = links, query_url, service, pod
        self._told: TTLCache[str, bytes] = TTLCache(maxsize=64, ttl=_FRESH_FOR)
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._rested_at = 0.0

    async def tell(self, request: web.Request) -> web.Response:
        name = request.query.get("of", "").strip()
        if not (self._links or self._query_url):
            raise web.HTTPNotFound(text="This replica has no --jaeger-url.")
        if self._waiting >= _MAX_WAITING:
            raise Busy
        self._waiting += 1
        try:
            async with self._turn:
                if (body := self._told.get(name)) is None:
                    await asyncio.sleep(self._rested_at - time.monotonic())
                    pod = self._pod(name if "/" in name else f"default/{name}")
                    body = await asyncio.to_thread(self._ask, name, pod.uid if pod else "")
                    self._told[name] = body
        finally:
            self._waiting -= 1
        return web.Response(body=body, content_type="application/json")

    def _ask(self, name: str, uid: str) -> bytes:
        started = time.thread_time()
        try:
            targets = readings(name, "default")
            archive = past.Archive(
                self._links, self._query_url, self._service, _PATIENCE, _MOST_BYTES
            )
        except (ValueError, JaegerError) as error:
            raise web.HTTPBadRequest(text=f"{error}.") from None
        found = archive.look_up(targets, time.time() - past.LOOK_BACK, uid)
        urls = [story.trace_url for story in found.stories] + [found.unchecked_url]
        body = msgspec.json.encode({"sections": list(past.sections(found)), "trace_urls": urls})
        self._rested_at = time.monotonic() + (time.thread_time() - started) * _REST_PER_SECOND
        return body
