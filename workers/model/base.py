"""What all records share: identity, and the reading of object metadata."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, ClassVar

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
    """The JSON form of part of an API object. Fields that scheduling does not read are skipped."""


class Owner(Value, frozen=True, rename="camel"):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Shape):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    deletion_timestamp: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    owner_references: tuple[Owner, ...] = ()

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
