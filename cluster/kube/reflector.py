"""Lists one kind, then follows its watch for as long as the process lives."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.resources import PODS, Resource, key_of, record_of
from workers.model import Record
from workers.outage import Outage

_GONE = 410
_TIMEOUT = 504  # how the server refuses a resourceVersion from the future
_TURN = 0.02  # how long a list is parsed before other tasks get a turn
_NOTICEABLE_PAUSE = 0.1  # how long the server waits for a slow reader before it may hang up


class Sink(Protocol):
    """A sink may also have `async def room(self) -> None`. A watch awaits it before each read."""

    def get(self, kind: str, key: str) -> Record | None: ...
    def listed(self, kind: str, records: list[Record], version: int) -> None: ...
    def watched(self, kind: str, key: str, record: Record | None, version: int) -> None: ...
    def bookmarked(self, kind: str, version: int) -> None: ...


class Reflector:
    def __init__(self, client: ApiClient, resource: Resource, sink: Sink, outage: Outage) -> None:
        self.resource = resource
        self.failing_since: float | None = None
        self._heard_at = time.monotonic()
        self._room: Callable[[], Awaitable[None]] | None = getattr(sink, "room", None)
        self._paused = False
        self._fell_behind = False
        self._client = client
        self._sink = sink
        self._outage = outage
        self._version: int | None = None
        self._doubted = False
        self._attempt: asyncio.Task[None] | None = None

    @property
    def heard_at(self) -> float:
        """When the watch last showed life. Waiting for the sink does not count as silence."""
        return time.monotonic() if self._paused else self._heard_at

    async def run(self) -> None:
        pause = 0.05
        while True:
            self._attempt = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([self._attempt])
            finally:
                self._attempt.cancel()
            try:
                if not self._attempt.cancelled():
                    self._attempt.result()
                pause = 0.05
            except ApiError as error:
                if error.status in (_GONE, _TIMEOUT):
                    self._version = None
                if error.status != _GONE:
                    self.failing_since = self.failing_since or time.monotonic()
                    self._outage.failed(error)
                await asyncio.sleep(max(error.retry_after, pause * random.uniform(0.5, 1)))
                pause = min(pause * 2, 1.0)

    def reconnect(self) -> None:
        """Abandon a watch that may be half-open. A list has its own timeout, and is left alone."""
        if self._attempt and self._version is not None:
            self._doubted = True
            self._attempt.cancel()

    def relist(self) -> None:
        """Abandon whatever is on its way, and start again from a consistent list."""
        self._version = None
        if self._attempt:
            self._attempt.cancel()

    async def _follow(self) -> None:
        doubted = self._doubted or self.failing_since
        if self._version is not None and doubted and await self._server_went_back():
            self._version = None
        if self._version is None:
            self._version = await self._list()
        self._fell_behind = False
        try:
            await self._watch()
        except ApiError as error:
            # The server hangs up on a reader that is behind. The next watch tells if it is well.
            if error.status != 0 or not self._fell_behind:
                raise

    async def _watch(self) -> None:
        query = self.resource.query | {"resourceVersion": str(self._version)}
        # A dead connection shows only when the watch should have ended, so the pods' is short.
        seconds = 8 if self.resource is PODS else random.randint(20, 40)
        opened = time.monotonic()
        async with self._client.watch(self.resource.path, query, seconds) as stream:
            self.failing_since, self._doubted = None, False
            await self._wait_for_room()
            async for events in stream:
                self._heard_at = time.monotonic()
                for event in events:
                    self._version = self._deliver(event["type"], event["object"])
                await self._wait_for_room()
        if time.monotonic() - opened < 1:
            await asyncio.sleep(0.1)  # a server that is shutting down ends every watch at once

    async def _wait_for_room(self) -> None:
        if self._room is None:
            return
        began = time.monotonic()
        self._paused = True
        try:
            with self._client.watch_paused():
                await self._room()
        finally:
            self._paused = False
            waited = time.monotonic() - began
            self._heard_at += waited
            self._fell_behind |= waited > _NOTICEABLE_PAUSE

    def _deliver(self, change: str, obj: Object) -> int:
        kind = self.resource.kind
        if change == "ERROR":
            raise ApiError.from_status(obj.get("code", 500), obj)
        version = _version_of(obj)
        if change == "DELETED":
            self._sink.watched(kind, key_of(obj), None, version)
        elif change != "BOOKMARK" and (record := record_of(kind, obj)):
            self._sink.watched(kind, record.key, record, version)
        else:
            self._sink.bookmarked(kind, version)
        return version

    async def _list(self) -> int:
        kind = self.resource.kind
        records: list[Record] = []
        async for page in self._client.pages(self.resource.path, self.resource.query):
            version = _version_of(page)
            turn_ends = time.monotonic() + _TURN
            for obj in page["items"] or ():
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN
                record = self._sink.get(kind, key_of(obj))
                current = (obj["metadata"].get("uid"), _version_of(obj))
                if record is None or (record.uid, record.resource_version) != current:
                    record = record_of(kind, obj)
                if record:
                    records.append(record)
        self._sink.listed(kind, records, version)
        return version

    async def _server_went_back(self) -> bool:
        """After etcd is restored, a watch from our version would wait in silence."""
        page = await self._client.request("GET", f"{self.resource.path}?limit=1", throttled=False)
        return _version_of(page) < (self._version or 0)


def _version_of(obj: Object) -> int:
    try:
        return int(obj["metadata"]["resourceVersion"])
    except (KeyError, TypeError, ValueError):
        raise ApiError(0, "the answer has no resourceVersion; is this an API server?") from None
