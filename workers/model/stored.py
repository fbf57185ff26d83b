"""Reading what an API server has stored, which is never refused.

A server keeps objects that an older version validated less strictly, and a newer version may
accept values that this one does not know. Ignoring such a pod would give its room away.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from workers.model.base import ModelError, Record
from workers.model.kinds import Kind
from workers.model.parsing import parse
from workers.model.pod import Pod

_log = logging.getLogger("berth")
_UNREADABLE = object()
_SELECT_NOTHING = {
    "matchExpressions": [{"key": "", "operator": "Exists"}],
    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [""]}],
}
"""Leaving a requirement out would widen its selector. In Kubernetes a faulty one selects none."""


def parse_stored(kind: str | Kind, obj: Mapping[str, Any]) -> Record:
    """Like `parse`, but reads the object without the fields that it cannot understand.

    A pod that lost part of its spec still holds its room, and is not scheduled:
    `spec.problem` names the field. Raises `ModelError` only for an object without a name,
    or one of a plugin's kind that requires more than a name.
    """
    try:
        return parse(kind, obj)
    except ModelError as error:
        metadata = obj.get("metadata")
        if not isinstance(metadata, dict) or not isinstance(metadata.get("name"), str):
            raise
        fault = error
    name = {"name": metadata["name"]}

    def fault_in(part: dict[str, Any]) -> ModelError | None:
        try:
            parse(kind, {**part, "metadata": name | part.get("metadata", {})})
        except ModelError as error:
            return error
        return None

    readable = _readable_part(dict(obj), lambda part: fault_in(part) is None)
    if readable is _UNREADABLE:
        raise fault
    record = parse(kind, readable)
    _log.warning("Reading only part of %s %s: %s", record.kind, record.key, fault)
    if isinstance(record, Pod) and (problem := fault_in({"spec": obj.get("spec")})):
        spec = structs.replace(record.spec, problem=f"the pod's rules cannot be read: {problem}")
        return structs.replace(record, spec=spec)
    return record


def _readable_part(value: Any, is_readable: Callable[[Any], bool]) -> Any:
    """`is_readable` tries a value in this one's place, with nothing else in the object.

    So each part is read once for each level above it, and only below a part that failed.
    """
    if is_readable(value):
        return value
    if isinstance(value, list) and is_readable([]):
        items = (_readable_part(item, lambda part: is_readable([part])) for item in value)
        return [item for item in items if item is not _UNREADABLE]
    if isinstance(value, dict) and is_readable({}):
        fields = {key: _readable_field(key, item, is_readable) for key, item in value.items()}
        return {key: item for key, item in fields.items() if item is not _UNREADABLE}
    return _UNREADABLE


def _readable_field(key: str, value: Any, is_readable: Callable[[Any], bool]) -> Any:
    if key in _SELECT_NOTHING and not is_readable({key: value}):
        return _SELECT_NOTHING[key]
    return _readable_part(value, lambda part: is_readable({key: part}))
