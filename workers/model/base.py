"""What all records share: identity, and the reading of object metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from msgspec import Struct, field

from workers.model.sharing import NO_LABELS, share

Labels = Mapping[str, str]


class ModelError(ValueError):
    """An object is malformed. The message names the field."""


class Value(Struct, frozen=True, gc=False, cache_hash=True):
    """An immutable part of a record. Parts form no cycles, so the collector can ignore them."""


class Record(Struct, frozen=True, gc=False, kw_only=True):
    """What scheduling needs to know of one API object."""

    kind: ClassVar[str]
    uid: str
    namespace: str
    name: str
    key: str
    resource_version: int


class Shape(Struct, rename="camel", gc=False, kw_only=True):
    """The JSON form of part of an API object. Fields that scheduling does not read are skipped.

    Objects may share a shape that was read from protobuf, so reading one must not change it.
    """


@dataclass(frozen=True)
class Proto:
    """Marks a field of a shape with its number in Kubernetes' `generated.proto`."""

    number: int
    time: bool = False
    """It is a Time there, and RFC 3339 text in the shape."""
    own: bool = False
    """Replicas differ in it, so it is read apart. Only for fields of metadata, spec and status."""
    inline_in: int = 0
    """The number of the message that holds it, if JSON does not show that level."""


class Owner(Value, frozen=True, rename="camel"):
    api_version: Annotated[str, Proto(5)] = ""
    kind: Annotated[str, Proto(1)] = ""
    name: Annotated[str, Proto(3)] = ""
    uid: Annotated[str, Proto(4)] = ""
    controller: Annotated[bool, Proto(6)] = False


class Metadata(Shape):
    name: Annotated[str, Proto(1, own=True)]
    namespace: Annotated[str, Proto(3)] = ""
    uid: Annotated[str, Proto(5, own=True)] = ""
    resource_version: Annotated[str, Proto(6, own=True)] = ""
    generation: Annotated[int, Proto(7)] = 0
    creation_timestamp: Annotated[str, Proto(8, time=True, own=True)] = ""
    deletion_timestamp: Annotated[str, Proto(9, time=True)] = ""
    labels: Annotated[dict[str, str], Proto(11)] = field(default_factory=dict)
    annotations: Annotated[dict[str, str], Proto(12, own=True)] = field(default_factory=dict)
    owner_references: Annotated[tuple[Owner, ...], Proto(13)] = ()

    def identity(self, *, namespaced: bool) -> dict[str, Any]:
        """The fields of `Record`. A manifest has no UID yet, so its key stands in."""
        namespace = share(self.namespace or "default") if namespaced else ""
        key = f"{namespace}/{self.name}" if namespaced else self.name
        try:
            version = int(self.resource_version or 0)
        except ValueError:
            raise ModelError("metadata.resourceVersion: not a number") from None
        return {
            "uid": self.uid or key,
            "namespace": namespace,
            "name": self.name,
            "key": key,
            "resource_version": version,
        }

    def controller(self) -> Owner | None:
        for owner in self.owner_references:
            if owner.controller:
                return share(owner)
        return None

    def short_annotations(self) -> Labels:
        """The annotations, without kubectl's copy of the whole object."""
        if not self.annotations:
            return NO_LABELS
        return {k: v for k, v in self.annotations.items() if k != _LAST_APPLIED}


_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_BEFORE_YEAR_1 = re.compile(r"(0000|-[0-9]{4,})-[0-9]{2}-[0-9]{2}T[0-9:]{8}Z")
_AFTER_YEAR_9999 = re.compile(r"[0-9]{5,}-[0-9]{2}-[0-9]{2}T[0-9:]{8}Z")


@lru_cache(maxsize=1024)
def timestamp(text: str, path: str) -> float:
    """Seconds since the epoch, or 0 for an absent time."""
    if not text:
        return 0.0
    # The API server accepts and prints years that `datetime` cannot hold.
    if _BEFORE_YEAR_1.fullmatch(text):
        return datetime.min.replace(tzinfo=UTC).timestamp()
    if _AFTER_YEAR_9999.fullmatch(text):
        return datetime.max.replace(tzinfo=UTC).timestamp()
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise ModelError(f"{path}: {text[:40]!r} is not an RFC 3339 time") from None
