"""Records one kind of object on a thread: a list, then its watch, unparsed, into a file.

The recording competes for CPU with the scheduler under test, so events are only stamped with the
time and stored. Whoever wants their content reads them back with `replay`.
"""

import os
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from enum import IntEnum

from cluster.lab.audit.decoding import decode
from cluster.lab.audit.source import AuditError, RefusedError, Resource, Source

_HEADER = struct.Struct("<dBI")  # time, frame, length
_RETRY_SECONDS = 0.1
_GONE = 410


class Frame(IntEnum):
    LIST_BEGINS = 0
    PAGE = 1
    LIST_ENDS = 2  # holds the list's resourceVersion
    EVENTS = 3  # whole lines of a watch


class Stream:
    def __init__(self, source: Source, resource: Resource) -> None:
        self.resource = resource
        self._source = source
        self._file = tempfile.TemporaryFile(prefix="berth-audit-")  # noqa: SIM115
        self._written = self._replayed = 0
        self._version: int | None = None  # where the watch resumes; None asks for a list
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"audit-{resource.kind}")
        self._thread.daemon = True

    def start(self) -> None:
        self._list()
        self._thread.start()

    def close(self) -> None:
        """Close the source first, which ends the watch."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(1)  # one that is stuck in a request ends at its next write
        self._file.close()

    def replay(self) -> Iterator[tuple[float, Frame, bytes]]:
        """What has been recorded since the last call."""
        end = self._written
        while self._replayed < end:
            header = os.pread(self._file.fileno(), _HEADER.size, self._replayed)
            at, frame, length = _HEADER.unpack(header)
            body = os.pread(self._file.fileno(), length, self._replayed + _HEADER.size)
            self._replayed += _HEADER.size + length
            yield at, Frame(frame), body

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                if self._version is None:
                    self._list()
                else:
                    self._watch(self._version)
            except (AuditError, OSError) as error:
                if isinstance(error, RefusedError) and error.status == _GONE:
                    self._version = None
                self._stopped.wait(_RETRY_SECONDS)

    def _list(self) -> None:
        self._write(Frame.LIST_BEGINS, b"")
        version = 0
        for page, version in self._source.pages(self.resource):  # noqa: B007
            self._write(Frame.PAGE, page)
        self._write(Frame.LIST_ENDS, b"%d" % version)
        self._version = version

    def _watch(self, version: int) -> None:
        chunks = self._source.watch(self.resource, version)
        partial = latest = b""
        try:
            for chunk in chunks:
                lines, _, partial = (partial + chunk).rpartition(b"\n")
                earlier, _, last = lines.rpartition(b"\n")
                failed = last.startswith(b'{"type":"ERROR"')
                if events := earlier if failed else lines:
                    self._write(Frame.EVENTS, events)
                    latest = events
                if failed:
                    status = decode(last)["object"]
                    raise RefusedError(status.get("message", ""), status.get("code", 500))
        finally:
            chunks.close()
            if latest:
                event = decode(latest.rpartition(b"\n")[2])
                self._version = int(event["object"]["metadata"]["resourceVersion"])

    def _write(self, frame: Frame, body: bytes) -> None:
        if self._stopped.is_set():
            raise AuditError("the recording has ended")
        self._file.write(_HEADER.pack(time.time(), frame, len(body)) + body)
        self._file.flush()
        self._written += _HEADER.size + len(body)
