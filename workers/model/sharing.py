"""Lets records hold one copy of their equal parts.

These caches outlive the objects that filled them, so each is bounded in bytes. A miss costs memory
or time, never correctness.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from msgspec import msgpack

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_MAX_TEXT = 320
"""Enough for any name or label."""
_MAX_PART_BYTES = 1024
MAX_ENTRIES = 1024

encode = msgpack.Encoder().encode
NO_LABELS: Mapping[str, str] = {}


class _FirstCopies(dict[Any, Any]):
    """It is emptied when full. A value that is still in use then costs one more copy."""

    def __init__(self, max_bytes: int, size_of: Callable[[Any], int]) -> None:
        self._max_bytes, self._size_of, self._used = max_bytes, size_of, 0

    def __missing__(self, value: K) -> K:
        if self._used > self._max_bytes:
            self.clear()
            self._used = 0
        self._used += self._size_of(value)
        self[value] = value
        return value


# With the table's own entry. A part is many small objects, so it far exceeds its encoding.
_texts = _FirstCopies(3 * 2**20, lambda text: sys.getsizeof(text) + 40)
_parts = _FirstCopies(2**19, lambda part: 8 * len(encode(part)) + 100)


def share(value: K) -> K:
    """An equal value that other records already hold, if it is small and there is one."""
    if isinstance(value, str):
        if len(value) <= _MAX_TEXT:
            value = _texts[value]
    elif len(encode(value)) <= _MAX_PART_BYTES:
        value = _parts[value]
    return value


class ByContent(OrderedDict[bytes, V]):
    """What was read from some content, under that content's encoding. The oldest goes first.

    Every pod event looks here, so a hit is a plain `get`. With cachetools it took three calls.
    """

    def __init__(self, max_bytes: int, max_entries: int = MAX_ENTRIES) -> None:
        """Entries are limited too, since a short content's value takes many times its bytes."""
        super().__init__()
        self._room, self._max_entries = max_bytes, max_entries
        self._largest = max_bytes // 32  # so that one object cannot push out all the others

    def put(self, content: bytes, value: V) -> V:
        if len(content) <= self._largest and content not in self:
            self[content] = value
            self._room -= len(content)
            while self._room < 0 or len(self) > self._max_entries:
                self._room += len(self.popitem(last=False)[0])
        return value


_label_sets: ByContent[Mapping[str, str]] = ByContent(2**19)


def share_labels(labels: Mapping[str, str]) -> Mapping[str, str]:
    if not labels:
        return NO_LABELS
    content = encode(labels)
    return _label_sets.get(content) or _label_sets.put(
        content, {share(key): share(value) for key, value in labels.items()}
    )
