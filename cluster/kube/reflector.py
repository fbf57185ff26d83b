"""Lists one kind, then follows its watch for as long as the process lives."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from google.protobuf.message import DecodeError

from cluster.kube import decoding, paging, resources
from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.forbidden import require_serving
from cluster.kube.protobuf_shapes import reader_of
from cluster.kube.resources import key_of, record_of
from workers.model import KINDS, Kind, Node, Pod, Record
from workers.model.node import NodeShape
from workers.model.pod import PodShape
from workers.runtime.outage import Outage, describe

_log = logging.getLogger("berth")
LOOK_AGAIN_EVERY = 10.0  # for an optional kind that is absent or broken
ABSENT, UNKNOWN = 0, -1  # in place of a list's version
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_FORBIDDEN, _NOT_FOUND, _GONE, _BUSY = 403, 404, 410, 429
_NO_VERSION = "the answer has no resourceVersion; is this an API server?"
_LOOKS = 10  # at the server, within `OPTIONAL_WAIT`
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
    """An optional kind is never `failing_since` any time, and is no part of an outage.

    While it is absent, it is empty. While it is forbidden or broken, it stays as last seen. With
    nothing seen, it counts as empty only once the server has served others for `OPTIONAL_WAIT`.
    """

    def __init__(self, client: ApiClient, kind: Kind, sink: Sink, outage: Outage) -> None:
        self.kind = kind
        self.failing_since: float | None = None
        self._heard_at = time.monotonic()
        self._room: Callable[[], Awaitable[None]] | None = getattr(sink, "room", None)
        self._paused = False
        self._fell_behind = False
        self._client = client
        self._sink = sink
        self._outage = outage
        self._version: int | None = None
        self._of_pods = kind.name == Pod.kind
        self._as_protobuf = kind.shape in (PodShape, NodeShape)
        # The long lists first come from the server's cache, which is no staler than a watch. For
        # pods that is safe because a takeover waits for the commit log's watermark.
        self._may_list_from_cache = kind.path in (KINDS[Pod.kind].path, KINDS[Node.kind].path)
        self._doubted = False
        self._served = False  # the sink has a real list
        self._empty_for: ApiError | None = None  # why the sink was told that the kind is absent
        self._refusal: ApiError | None = None  # the last list's 403, until it is believed
        self._awaited = asyncio.Event()  # the sink has no list that still holds
        self._awaited.set()
        self._looks = 0  # in a row, that found the server well and this kind no further
        self._trouble_logged = False
        self._wanted = asyncio.Event()
        self._attempt: asyncio.Task[None] | None = None

    @property
    def heard_at(self) -> float:
        """When the watch last showed life. Waiting for the sink does not count as silence."""
        return time.monotonic() if self._paused else self._heard_at

    async def run(self) -> None:
        if self.kind.optional:
            await asyncio.gather(self._keep_following(), self._give_up_in_time())
        else:
            await self._keep_following()

    def reconnect(self) -> None:
        """Abandon a watch that may be half-open. A list has its own timeout, and is left alone."""
        if self._attempt and self._version is not None:
            self._doubted = True
            self._attempt.cancel()

    def look_again(self) -> None:
        """For a kind that was absent: do not sit out the pause."""
        self._wanted.set()

    def relist(self) -> None:
        """Abandon whatever is on its way, and start again from a consistent list."""
        self._version, self._may_list_from_cache = None, False
        if self._attempt:
            self._attempt.cancel()

    async def latest_version(self) -> int:
        """The version that a consistent list would have, if it began now."""
        page = await self._client.request("GET", f"{self.kind.path}?limit=1", throttled=False)
        return _version_of(page)

    async def _keep_following(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            self._attempt = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([self._attempt])
            finally:
                self._attempt.cancel()
            try:
                if not self._attempt.cancelled():
                    self._attempt.result()
                pause = _FIRST_PAUSE
            except ApiError as error:
                self._failed(error)
                urgent = self._refusal or self._awaited.is_set() or error.status in (0, _GONE)
                patient = self.kind.optional and not urgent
                pause = min(pause, LOOK_AGAIN_EVERY if patient else _LONGEST_PAUSE)
                await asyncio.sleep(error.retry_after)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), pause * random.uniform(0.5, 1))
                self._wanted.clear()
                pause *= 2

    def _failed(self, error: ApiError) -> None:
        may_be_absent = self.kind.optional and error.status in (_FORBIDDEN, _NOT_FOUND)
        if error.status in (_GONE, _TIMEOUT) or may_be_absent:
            self._version = None  # only a list decides that a kind is absent
        if error.status == _GONE:
            return
        self._doubted = True
        if not self.kind.optional:
            self.failing_since = self.failing_since or time.monotonic()
            self._outage.failed(error)
        elif not self._empty_for:
            self._log_trouble(describe(error))

    def _log_trouble(self, cause: str) -> None:
        if not self._trouble_logged:
            self._trouble_logged = True
            _log.warning("Cannot follow the optional kind %s, retrying: %s", self.kind.name, cause)

    async def _give_up_in_time(self) -> None:
        """Time in which the server is down or starting does not count: no kind is listed then."""
        while True:
            await self._awaited.wait()
            await asyncio.sleep(resources.OPTIONAL_WAIT / _LOOKS)
            if not self._awaited.is_set():
                continue
            try:
                await require_serving(self._client)
            except ApiError:  # which the required kinds report
                self._looks = 0
            else:
                self._looks += 1
            if self._looks >= _LOOKS and self._awaited.is_set():
                self._give_up()

    def _give_up(self) -> None:
        if self._refusal:
            self._found_absent(self._refusal)
        else:
            _log.warning(
                "No list of %s came in time. Only the pods that need it will wait.", self.kind.name
            )
            self._tell([], UNKNOWN)

    def _list_failed(self, error: ApiError) -> None:
        believed = self._empty_for and self._empty_for.status == error.status
        if error.status == _NOT_FOUND or believed:
            self._found_absent(error)
            return
        forbidden = error.status == _FORBIDDEN
        if error.status == _BUSY or (forbidden and not self._refusal):
            self._looks = 0  # a restarted server is busy while it fills its caches
        self._refusal = error if forbidden else None
        if forbidden and not self._served:
            self._awaited.set()

    def _found_absent(self, error: ApiError) -> None:
        if not self._empty_for or self._empty_for.status != error.status:
            level = logging.WARNING if error.status == _FORBIDDEN else logging.INFO
            _log.log(level, "Going on without any %s: %s", self.kind.name, describe(error))
        self._served, self._empty_for = False, error
        self._tell([], ABSENT)

    def _tell(self, records: list[Record], version: int) -> None:
        self._sink.listed(self.kind.name, records, version)
        self._refusal = None
        self._awaited.clear()

    async def _follow(self) -> None:
        if self._version is not None and self._doubted and await self._server_went_back():
            self._version = None
        if self._version is None:
            try:
                self._version = await self._list()
            except ApiError as error:
                if self.kind.optional:
                    self._list_failed(error)
                raise
        self._fell_behind = False
        try:
            await self._watch()
        except ApiError as error:
            # The server hangs up on a reader that is behind. The next watch tells if it is well.
            if error.status != 0 or not self._fell_behind:
                raise

    async def _watch(self) -> None:
        query = self.kind.query | {"resourceVersion": str(self._version)}
        # A dead connection shows only when the watch should have ended, so the pods' is short.
        seconds = 8 if self._of_pods else random.randint(20, 40)
        opened = time.monotonic()
        watch = self._client.watch(self.kind.path, query, seconds, as_protobuf=self._as_protobuf)
        async with watch as stream:
            self.failing_since, self._doubted = None, False
            if self._trouble_logged:
                self._trouble_logged = False
                _log.info("Following %s again.", self.kind.name)
            await self._wait_for_room()
            async for events in stream:
                self._heard_at = time.monotonic()
                for event in events:
                    self._version = self._deliver(event)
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

    def _deliver(self, event: Object) -> int:
        kind, change, obj = self.kind.name, event.get("type"), event.get("object", {})
        if isinstance(obj, bytes):
            obj = self._read_protobuf(obj)
        if isinstance(obj, Record):
            if change == "BOOKMARK":
                self._sink.bookmarked(kind, obj.resource_version)
            else:
                left = None if change == "DELETED" else obj
                self._sink.watched(kind, obj.key, left, obj.resource_version)
            return obj.resource_version
        if change == "ERROR":
            raise ApiError.from_event(obj)
        version = _version_of(obj)
        if change != "BOOKMARK" and not decoding.is_named(obj):
            raise ApiError(0, "an event names no object; is this an API server?")
        if change == "DELETED":
            self._sink.watched(kind, key_of(obj), None, version)
        elif change != "BOOKMARK" and (record := record_of(self.kind, obj)):
            self._sink.watched(kind, record.key, record, version)
        else:
            self._sink.bookmarked(kind, version)
        return version

    async def _list(self) -> int:
        kind = self.kind.name
        records: dict[str, Record] = {}
        query = self.kind.query | (paging.ANY_VERSION if self._may_list_from_cache else {})
        pages = paging.pages(self._client, self.kind.path, query, as_protobuf=self._as_protobuf)
        async with contextlib.aclosing(pages):  # a page may be on its way when this is cancelled
            async for page in pages:
                self._may_list_from_cache, self._looks = False, 0
                version = _version_of(page)
                turn_ends = time.monotonic() + _TURN
                for item in page["items"] or ():
                    if time.monotonic() > turn_ends:
                        await asyncio.sleep(0)
                        turn_ends = time.monotonic() + _TURN
                    if record := self._read_item(item):
                        records[record.key] = record
        self._tell(list(records.values()), version)
        if self._empty_for:
            _log.info("%s is available now.", kind)
        self._served, self._empty_for = True, None
        return version

    def _read_item(self, item: Object | bytes) -> Record | None:
        """The sink's own record, if the object has not changed."""
        obj = self._read_protobuf(item) if isinstance(item, bytes) else item
        if self._served and (known := self._unchanged(obj)):
            return known
        return obj if isinstance(obj, Record) else record_of(self.kind, obj)

    def _unchanged(self, obj: Record | Object) -> Record | None:
        if isinstance(obj, Record):
            key, current = obj.key, (obj.uid, obj.resource_version)
        else:
            key, current = key_of(obj), (obj["metadata"].get("uid"), _version_of(obj))
        known = self._sink.get(self.kind.name, key)
        return known if known and (known.uid, known.resource_version) == current else None

    def _read_protobuf(self, message: bytes) -> Record | Object:
        """An unusual object is given in its JSON form, for the lenient reader of every kind."""
        try:
            shape, likeness = reader_of(self.kind.shape).read(message)
            record: Record = shape.read(likeness) if self._of_pods else shape.read()
        except Exception as error:
            return self._read_as_json(message, error)
        if not record.resource_version:
            raise ApiError(0, _NO_VERSION)
        return record

    def _read_as_json(self, message: bytes, cause: Exception) -> Object:
        try:
            obj = reader_of(self.kind.shape).data(message)
        except DecodeError:
            raise ApiError(0, "the answer is not protobuf; is this an API server?") from None
        # The lenient reader warns of an odd field itself, but it would not meet a bug again.
        odd = isinstance(cause, ValueError | OverflowError)
        _log.log(
            logging.DEBUG if odd else logging.ERROR,
            "Reading %s %s by way of its JSON form: %s",
            self.kind.name,
            key_of(obj) if decoding.is_named(obj) else "without a name",
            describe(cause),
            exc_info=None if odd else cause,
        )
        return obj

    async def _server_went_back(self) -> bool:
        """After etcd is restored, a watch from our version would wait in silence."""
        return await self.latest_version() < (self._version or 0)


def _version_of(obj: Object) -> int:
    try:
        return int(obj["metadata"]["resourceVersion"])
    except (KeyError, TypeError, ValueError):
        raise ApiError(0, _NO_VERSION) from None
