"""Reads any JSON that the API server sends.

The server stores values nested 10,000 deep, as in `managedFields`, and Python's decoders recurse.
"""

import re
from typing import Any

import msgspec

MAX_DEPTH = 100  # far below Python's limit, and far beyond any field that the lab reads
_STRING_OR_BRACKET = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}]')


def decode(data: bytes) -> Any:
    """In a document too deep to read whole, the values below `MAX_DEPTH` become null."""
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        return msgspec.json.decode(_without_deep_values(data))


def _without_deep_values(data: bytes) -> bytes:
    kept = []
    depth = kept_from = 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"{", b"["):
            depth += 1
            if depth == MAX_DEPTH + 1:
                kept.append(data[kept_from : token.start()])
        elif token[0] in (b"}", b"]"):
            depth -= 1
            if depth == MAX_DEPTH:
                kept_from = token.end()
    return b"null".join([*kept, data[kept_from:]])
