"""Decodes what the API server sends, whatever clients have stored in it."""

import re
from typing import Any

import msgspec

_FIELDS_V1 = re.compile(rb'"fieldsV1":\s*(?=[{\[])')
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(?P<opens>[{\[])|(?P<closes>[}\]])')


def decode(body: bytes, shape: Any = Any) -> Any:
    try:
        return msgspec.json.decode(body, type=shape)
    except (RecursionError, ValueError):
        return msgspec.json.decode(_without_managed_fields(body), type=shape)


def _without_managed_fields(body: bytes) -> bytes:
    """`fieldsV1` is a client's raw JSON, which may nest deeper than Python can follow."""
    kept, position = [], 0
    while found := _FIELDS_V1.search(body, position):
        kept += [body[position : found.end()], b"null"]
        position = _end_of_value(body, found.end())
    kept.append(body[position:])
    return b"".join(kept)


def _end_of_value(body: bytes, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(body, start):
        if token["opens"]:
            depth += 1
        elif token["closes"]:
            depth -= 1
            if depth == 0:
                return token.end()
    return len(body)
