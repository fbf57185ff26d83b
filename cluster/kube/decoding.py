"""Reads whatever JSON the API server sends, in time proportional to its size.

The server keeps `managedFields[].fieldsV1` as its author wrote it, in an object's own metadata
and in a template's. So a valid object can nest 10,000 deep, and can hold numbers and strings
that a strict decoder refuses.
"""

import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import msgspec
import numpy as np

Object = dict[str, Any]

KEPT_DEPTH = 100  # the fields of the built-in kinds end within 20 levels
_LONGEST_INTEGER = len(str(-(2**63)))
_HALF_A_CHARACTER = re.compile(
    r"""\\u(?: d[89ab][0-9a-f]{2} (?!\\ud[c-f])        # a high surrogate with no low one after it
          | (?<!\\ud[89ab]..\\u) d[c-f][0-9a-f]{2} )  # a low one with no high one before it""",
    re.VERBOSE | re.IGNORECASE,
)

_strict = msgspec.json.Decoder(Object)


def decode(raw: bytes) -> Object:
    """One JSON object, or ValueError.

    If the strict decoder cannot read it, what lies deeper than `KEPT_DEPTH` is left out, and
    what is not Unicode becomes U+FFFD, as in Go.
    """
    try:
        return _strict.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        value = json.loads(_well_formed(_shallow(raw)), parse_int=_integer)
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def is_named(obj: object) -> bool:
    """Whether it has `metadata.name`, as every Kubernetes object has."""
    metadata = obj.get("metadata") if isinstance(obj, dict) else None
    return isinstance(metadata, dict) and "name" in metadata


async def lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """For each chunk of a stream, the lines that it completes."""
    unfinished: list[bytes] = []
    async for chunk in chunks:
        *finished, rest = chunk.split(b"\n")
        if finished:
            finished[0] = b"".join([*unfinished, finished[0]])
            unfinished.clear()
        unfinished.append(rest)
        yield [line for line in finished if line]


def _shallow(raw: bytes) -> bytes:
    """The same JSON, with the objects and arrays at `KEPT_DEPTH` emptied."""
    # With these two escapes blanked, every quote that is left begins or ends a string.
    text = np.frombuffer(raw.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    outside_strings = ~np.logical_xor.accumulate(text == ord('"'))
    opens = ((text == ord("{")) | (text == ord("["))) & outside_strings
    closes = ((text == ord("}")) | (text == ord("]"))) & outside_strings
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    depth -= opens  # both brackets belong to the level around them
    return np.frombuffer(raw, np.uint8)[depth < KEPT_DEPTH].tobytes()


def _well_formed(raw: bytes) -> str:
    # With escaped backslashes spelt another way, every backslash begins an escape.
    text = raw.decode(errors="replace").replace("\\\\", "\\u005c")
    return _HALF_A_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def _integer(digits: str) -> int | float:
    """Like Go, takes what is too long for 64 bits as a float. `int` refuses 4,301 digits."""
    return int(digits) if len(digits) <= _LONGEST_INTEGER else float(digits)
