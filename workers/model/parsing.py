"""From an API object's JSON form to its record."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from workers.model.base import ModelError, Record
from workers.model.kinds import DEVICE_KINDS, KINDS, Kind
from workers.model.selectors import Selector, SelectorShape, read_selector

T = TypeVar("T")
_MAX_DEPTH = 16


def parse(kind: str | Kind, obj: Mapping[str, Any]) -> Record:
    """Read one object. `obj` need not state its kind, as the items of a list do not."""
    if isinstance(kind, str):
        if not (known := KINDS.get(kind) or DEVICE_KINDS.get(kind)):
            raise ModelError(f"kind: {kind[:40]!r} plays no part in scheduling")
        kind = known
    try:
        return convert(obj, kind.shape).read()
    except (OverflowError, UnicodeError) as error:
        raise ModelError(f"spec: {error}") from None


def parse_selector(obj: object) -> Selector:
    """Read a label selector. None selects nothing."""
    return read_selector(None if obj is None else convert(obj, SelectorShape), "selector")


def convert(obj: object, shape: type[T]) -> T:
    """Check JSON data against a type. As in Kubernetes, null means that a field is absent."""
    try:
        return msgspec.convert(obj, shape)
    except msgspec.ValidationError:
        pass  # Nulls are rare, so only a failure pays for the search.
    try:
        return msgspec.convert(_without_nulls(obj, _MAX_DEPTH), shape)
    except msgspec.ValidationError as error:
        problem, found, path = str(error).rpartition(" - at `")
        if not found:
            raise ModelError(str(error)) from None
        path = path.rpartition("$")[2].strip(".`")
        raise ModelError(f"{path}: {problem}" if path else problem) from None


_STRING_MAPS = ("labels", "annotations", "nodeSelector", "matchLabels")


def _without_nulls(value: object, depth: int, empty: str | None = None) -> object:
    if depth and isinstance(value, dict):
        return {
            key: _without_nulls(item, depth - 1, "" if key in _STRING_MAPS else None)
            if item is not None
            else empty
            for key, item in value.items()
            if item is not None or empty is not None
        }
    if depth and isinstance(value, list):
        return [_without_nulls(item, depth - 1) for item in value]
    return value
