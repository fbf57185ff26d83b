"""Reads pods straight from their JSON, skipping all that scheduling has no use for.

That takes half as long as decoding them first. Whatever is unusual is returned as plain JSON data,
for the lenient readers that every other kind goes through.
"""

from typing import Literal

import msgspec

from cluster.kube import decoding
from cluster.kube.decoding import Object
from workers.model import Pod
from workers.model.pod import PodShape

_UNUSUAL = (ValueError, OverflowError, RecursionError)


class _Event(msgspec.Struct, gc=False):
    type: Literal["ADDED", "MODIFIED"]
    object: PodShape


class _Page(msgspec.Struct):
    metadata: Object
    items: list[msgspec.Raw]


_events = msgspec.json.Decoder(_Event)
_pages = msgspec.json.Decoder(_Page)
_pods = msgspec.json.Decoder(PodShape)


def decode_event(raw: bytes) -> Object:
    """A watch event, whose object is as a rule a `Pod` already."""
    try:
        event = _events.decode(raw)
        if (pod := event.object.read()).resource_version:
            return {"type": event.type, "object": pod}
    except _UNUSUAL:
        pass
    return decoding.decode(raw)


def decode_page(raw: bytes) -> Object:
    """A page of a list, whose items are as a rule left for `decode_item`."""
    try:
        return msgspec.structs.asdict(_pages.decode(raw))
    except _UNUSUAL:
        return decoding.decode(raw)


def decode_item(raw: msgspec.Raw) -> Pod | Object:
    try:
        return _pods.decode(raw).read()
    except _UNUSUAL:
        return decoding.decode(bytes(raw))
