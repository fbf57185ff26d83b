"""From an API object's JSON form to its record."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import msgspec

from workers.model import groups, storage
from workers.model.base import ModelError, Record
from workers.model.node import NodeShape
from workers.model.pod import PodShape
from workers.model.selectors import Selector, SelectorShape, read_selector

T = TypeVar("T")
_MAX_DEPTH = 16


class _Readable(Protocol):
    def read(self) -> Record: ...


_SHAPES: dict[str, type[_Readable]] = {
    "Pod": PodShape,
    "Node": NodeShape,
    "Namespace": groups.NamespaceShape,
    "Service": groups.ServiceShape,
    "ReplicaSet": groups.ReplicaSetShape,
    "StatefulSet": groups.StatefulSetShape,
    "ReplicationController": groups.ReplicationControllerShape,
    "PodDisruptionBudget": groups.PodDisruptionBudgetShape,
    "PersistentVolume": storage.PersistentVolumeShape,
    "PersistentVolumeClaim": storage.PersistentVolumeClaimShape,
    "StorageClass": storage.StorageClassShape,
    "CSINode": storage.CSINodeShape,
    "CSIDriver": storage.CSIDriverShape,
    "CSIStorageCapacity": storage.CSIStorageCapacityShape,
    "VolumeAttachment": storage.VolumeAttachmentShape,
}
KINDS = tuple(_SHAPES)


def parse(kind: str, obj: Mapping[str, Any]) -> Record:
    """Read one object. `obj` need not state its kind, as the items of a list do not."""
    shape = _SHAPES.get(kind)
    if shape is None:
        raise ModelError(f"kind: {kind[:40]!r} plays no part in scheduling")
    try:
        return convert(obj, shape).read()
    except (OverflowError, UnicodeError) as error:
        raise ModelError(f"spec: {error}") from None


def parse_selector(obj: object, path: str = "selector") -> Selector:
    """Read a label selector. None selects nothing."""
    return read_selector(None if obj is None else convert(obj, SelectorShape), path)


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
