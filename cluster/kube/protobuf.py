"""The API server's protobuf encoding, but for the objects: envelopes, lists, watches, errors."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from google.protobuf.message import DecodeError

from cluster.kube.decoding import Object
from workers.model.protobuf import define_messages

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
MAGIC = b"k8s\0"

_CLASSES = define_messages(
    {
        "Envelope": "1 type Type, 2 raw bytes",
        "Type": "1 apiVersion string, 2 kind string",
        "Status": "3 message string, 4 reason string, 5 details Details, 6 code int32",
        "Details": "1 name string, 4 causes *Cause",
        "Cause": "3 field string",
        "ListMeta": "2 resourceVersion string, 3 token string",
        "WatchEvent": "1 type string, 2 object Embedded",
        "Embedded": "1 raw bytes",
    }
)
_LENGTH_BYTES = 4


def unwrap(body: bytes, message_class: Any) -> Any:
    """ValueError unless it holds the kind that the class is named after."""
    kind = message_class.DESCRIPTOR.name
    try:
        envelope = _CLASSES["Envelope"].FromString(body.removeprefix(MAGIC))
        if envelope.type.kind == kind:
            return message_class.FromString(envelope.raw)
    except DecodeError:
        pass
    raise ValueError(f"the answer is not a {kind} in protobuf")


def wrap(message: Any, api_version: str) -> bytes:
    named = {"apiVersion": api_version, "kind": message.DESCRIPTOR.name}
    envelope = _CLASSES["Envelope"](type=named, raw=message.SerializeToString())
    return MAGIC + bytes(envelope.SerializeToString())


def decode_status(body: bytes) -> Object:
    status = unwrap(body, _CLASSES["Status"])
    told = {"code": status.code, "message": status.message, "reason": status.reason}
    causes = [{"field": cause.field} for cause in status.details.causes]
    return told | {"details": {"name": status.details.name, "causes": causes}}


class PageReader:
    """Takes a page of a list apart as it arrives, which the library cannot do.

    The envelope's field 2 is the list, whose field 1 is its metadata and field 2 an item.
    """

    def __init__(self) -> None:
        self._unread = bytearray()
        self._skip = len(MAGIC)
        self._in_list = False
        self._list_end = 0  # in `_unread`
        self._metadata: Object = {}

    def feed(self, chunk: bytes) -> Object:
        """A page as in JSON, of the items that the chunk completes. Each is a message's bytes."""
        unread, done, items = self._unread, self._skip, []
        unread += chunk
        while header := _field_at(unread, done):
            number, start, end = header
            if number == 2 and not self._in_list:
                self._in_list, self._list_end, end = True, end, start
            elif end > len(unread):
                break
            elif number == 2:
                items.append(bytes(unread[start:end]))
            elif number == 1 and self._in_list:
                self._metadata = _list_metadata(bytes(unread[start:end]))
            done = end
        self._skip = max(0, done - len(unread))
        self._list_end -= min(done, len(unread))
        del unread[:done]
        return {"metadata": self._metadata, "items": items}

    @property
    def is_whole(self) -> bool:
        """A page that was cut off between two items shows it only by the list's length."""
        return bool(self._metadata) and not self._unread and self._list_end <= 0


def _field_at(data: bytearray, at: int) -> tuple[int, int, int] | None:
    """The number of the field that begins there, and its content's bounds, once they are known."""
    length = 0
    for size, byte in enumerate(data[at + 1 : at + 11]):
        length |= (byte & 0x7F) << 7 * size
        if byte < 0x80:
            return data[at] >> 3, at + 2 + size, at + 2 + size + length
    return None


def _list_metadata(raw: bytes) -> Object:
    try:
        metadata = _CLASSES["ListMeta"].FromString(raw)
    except DecodeError:
        raise ValueError("the answer is not a list in protobuf") from None
    return {"resourceVersion": metadata.resourceVersion, "continue": metadata.token}


def decode_page(body: bytes) -> Object:
    page = (reader := PageReader()).feed(body)
    if not reader.is_whole:
        raise ValueError("the answer is not a list in protobuf")
    return page


def decode_event(frame: bytes) -> Object:
    """As in JSON, but the object is the bytes of its message, unless it is an error's Status."""
    try:
        event = _CLASSES["WatchEvent"].FromString(frame)
        body = event.object.raw
        if (change := event.type) == "ERROR":
            return {"type": change, "object": decode_status(body)}
        return {"type": change, "object": _CLASSES["Envelope"].FromString(body[len(MAGIC) :]).raw}
    except DecodeError:
        raise ValueError("the answer is not a watch event in protobuf") from None


async def frames(chunks: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """For each chunk of a watch, the events that it completes. Each follows its length."""
    unfinished = bytearray()
    async for chunk in chunks:
        unfinished += chunk
        finished, done = [], 0
        while (start := done + _LENGTH_BYTES) <= len(unfinished):
            end = start + int.from_bytes(unfinished[done:start], "big")
            if end > len(unfinished):
                break
            finished.append(bytes(unfinished[start:end]))
            done = end
        del unfinished[:done]
        yield finished
