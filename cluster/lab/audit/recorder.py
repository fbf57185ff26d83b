"""Records every kind that the checks read, and turns the recording into a history on demand."""

import threading
import time
from collections import defaultdict

from cluster.lab.audit.decoding import decode
from cluster.lab.audit.history import History
from cluster.lab.audit.source import AuditError, RefusedError, Resource, Source
from cluster.lab.audit.stream import Frame, Stream

_POLL_SECONDS = 0.05


class Recorder:
    def __init__(self, source: Source, resources: list[Resource]) -> None:
        self.history = History()
        self.unreadable: list[str] = []
        self.lock = threading.RLock()  # guards the history
        self._source = source
        self._streams = [Stream(source, resource) for resource in resources]
        self._pages: dict[str, list[bytes]] = defaultdict(list)

    def start(self) -> None:
        self.history.minor = self._source.minor_version() or self.history.minor
        for stream in list(self._streams):
            try:
                stream.start()
            except RefusedError as error:
                if stream.resource.required or error.status not in (403, 404):
                    raise
                if error.status == 404:
                    self.history.unserved.add(stream.resource.kind)
                else:
                    self.unreadable.append(stream.resource.kind)
                self._streams.remove(stream)
                stream.close()

    def close(self) -> None:
        self._source.close()
        for stream in self._streams:
            stream.close()

    def read(self, kind: str | None = None) -> History:
        """Bring the history, or one kind of it, up to what has been recorded."""
        with self.lock:
            for stream in self._streams:
                if kind in (None, stream.resource.kind):
                    for frame in stream.replay():
                        self._apply(stream.resource.kind, *frame)
        return self.history

    def catch_up(self, timeout: float) -> int:
        """Wait until the history holds all that the server has now. Returns the pods' version."""
        deadline = time.monotonic() + timeout
        return min(self._catch_up(stream.resource, deadline) for stream in self._streams)

    def _catch_up(self, resource: Resource, deadline: float) -> int:
        log = self.history.logs[resource.kind]
        listed: tuple[dict[str, int], int] | None = None
        failure = AuditError(f"the watch of {resource.path} did not catch up")
        while True:
            try:
                listed = listed or self._versions(resource)
            except AuditError as error:  # the API server may be restarting
                failure = error
            self.read(resource.kind)
            if listed and log.has_reached(*listed):
                return listed[1]
            if time.monotonic() > deadline:
                raise failure
            time.sleep(_POLL_SECONDS)

    def _versions(self, resource: Resource) -> tuple[dict[str, int], int]:
        identify = self.history.logs[resource.kind].identify
        objects, version = {}, 0
        for page, version in self._source.pages(resource, metadata_only=True):  # noqa: B007
            for item in decode(page)["items"] or ():
                objects[identify(item)] = int(item["metadata"]["resourceVersion"])
        return objects, version

    def _apply(self, kind: str, at: float, frame: Frame, body: bytes) -> None:
        log = self.history.logs[kind]
        match frame:
            case Frame.EVENTS:
                for line in body.split(b"\n"):
                    log.apply(decode(line), at)
            case Frame.LIST_BEGINS:
                self._pages[kind].clear()
            case Frame.PAGE:
                self._pages[kind].append(body)
            case Frame.LIST_ENDS:
                pages = map(decode, self._pages.pop(kind))
                log.replace((item for page in pages for item in page["items"]), int(body), at)
