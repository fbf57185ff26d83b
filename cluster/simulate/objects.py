"""Kubernetes objects as dictionaries, each knowing where it was written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeVar

from workers import model
from workers.config.documents import Document
from workers.config.errors import FieldError, FieldPath, InputError, field_error, quote, shorten
from workers.model import ModelError, Record, ServerVersion, parse
from workers.model.version import DEFAULT_MINOR

Json = dict[str, Any]
R = TypeVar("R", bound=Record)


@dataclass(frozen=True, slots=True)
class ManifestKind:
    api_version: str
    plural: str
    namespaced: bool


DEVICE_API = "resource.k8s.io/v1"
AUTOSCALER = "HorizontalPodAutoscaler"
KINDS = {
    "Namespace": ManifestKind("v1", "namespaces", False),
    "Node": ManifestKind("v1", "nodes", False),
    "Pod": ManifestKind("v1", "pods", True),
    "Service": ManifestKind("v1", "services", True),
    "LimitRange": ManifestKind("v1", "limitranges", True),
    "ResourceQuota": ManifestKind("v1", "resourcequotas", True),
    "ReplicationController": ManifestKind("v1", "replicationcontrollers", True),
    "PersistentVolume": ManifestKind("v1", "persistentvolumes", False),
    "PersistentVolumeClaim": ManifestKind("v1", "persistentvolumeclaims", True),
    "Deployment": ManifestKind("apps/v1", "deployments", True),
    "ReplicaSet": ManifestKind("apps/v1", "replicasets", True),
    "StatefulSet": ManifestKind("apps/v1", "statefulsets", True),
    "DaemonSet": ManifestKind("apps/v1", "daemonsets", True),
    "Job": ManifestKind("batch/v1", "jobs", True),
    "CronJob": ManifestKind("batch/v1", "cronjobs", True),
    "PodDisruptionBudget": ManifestKind("policy/v1", "poddisruptionbudgets", True),
    "PriorityClass": ManifestKind("scheduling.k8s.io/v1", "priorityclasses", False),
    "RuntimeClass": ManifestKind("node.k8s.io/v1", "runtimeclasses", False),
    "StorageClass": ManifestKind("storage.k8s.io/v1", "storageclasses", False),
    "CSINode": ManifestKind("storage.k8s.io/v1", "csinodes", False),
    "CSIDriver": ManifestKind("storage.k8s.io/v1", "csidrivers", False),
    "CSIStorageCapacity": ManifestKind("storage.k8s.io/v1", "csistoragecapacities", True),
    "VolumeAttachment": ManifestKind("storage.k8s.io/v1", "volumeattachments", False),
    "DeviceClass": ManifestKind(DEVICE_API, "deviceclasses", False),
    "ResourceSlice": ManifestKind(DEVICE_API, "resourceslices", False),
    "ResourceClaim": ManifestKind(DEVICE_API, "resourceclaims", True),
    "ResourceClaimTemplate": ManifestKind(DEVICE_API, "resourceclaimtemplates", True),
}


def dig(value: Any, *path: str) -> Any:
    """The value at `path`, or None if any step is absent."""
    for step in path:
        if value is None:
            break
        value = value.get(step)
    return value


def merged(value: Json, **changes: Json) -> Json:
    """A copy of `value` with entries added to some of its mappings."""
    return value | {name: (value.get(name) or {}) | entries for name, entries in changes.items()}


@dataclass(frozen=True, slots=True)
class Origin:
    """The place to blame for a fault. An object of a live cluster has no document."""

    subject: str
    document: Document | None = None
    within: FieldPath = ()  # the object's place in the document, if that is a List
    prefix: FieldPath = ()  # a generated pod's place in its workload
    position: int = 0  # among all the objects that were read

    def error(self, fault: FieldError) -> InputError:
        fault = FieldError(self.prefix + fault.path, fault.problem)
        if self.document is None:
            return InputError(f"{self.subject}: {fault}")
        return self.document.error(fault, self.subject, self.within)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except FieldError as fault:
            raise self.error(fault) from None

    def __str__(self) -> str:
        return f"{self.document.source}: {self.subject}" if self.document else self.subject


@dataclass(frozen=True, slots=True)
class Manifest:
    """One object. Replicas share parts of `body`, so it is copied, never changed in place."""

    kind: str
    body: Json
    origin: Origin
    moved_from: str = ""  # for a pod whose node was removed, or failed
    applied_over: "Manifest | None" = None  # the cluster's version, which this one changes

    @property
    def metadata(self) -> Json:
        metadata: Json = self.body["metadata"]
        return metadata

    @property
    def spec(self) -> Json:
        return self.body.get("spec") or {}

    @property
    def status(self) -> Json:
        return self.body.get("status") or {}

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def namespace(self) -> str:
        return str(self.metadata.get("namespace", ""))

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.get("annotations") or {}

    @property
    def stored(self) -> bool:
        """Whether an API server has already accepted this object: it comes from a dump."""
        return is_stored(self.metadata)

    @property
    def exists(self) -> bool:
        """Whether the cluster has this object already, in this version or another."""
        return self.stored or self.applied_over is not None or bool(self.moved_from)

    @property
    def terminating(self) -> bool:
        return bool(self.metadata.get("deletionTimestamp"))

    @property
    def controller(self) -> tuple[str, str] | None:
        """The kind and name of the owner that manages this object."""
        for owner in self.metadata.get("ownerReferences", ()):
            if owner.get("controller"):
                return owner.get("kind", ""), owner.get("name", "")
        return None

    def record(self, record_type: type[R], kind: model.Kind | None = None) -> R:
        """The object as the engine reads it."""
        try:
            record = parse(kind or self.kind, self.body)
        except ModelError as error:
            raise self.origin.error(field_error(error)) from None
        assert isinstance(record, record_type)
        return record

    def share(self, total: int, *path: str, default: int | str = 0) -> Fraction:
        """A field of the spec that is a count, or a percentage of `total`."""
        value = default if (written := dig(self.spec, *path)) is None else written
        digits = str(value).removesuffix("%")
        if not (digits.isascii() and digits.isdecimal() and len(digits) < 10):
            problem = f"expected a count or a percentage, got {quote(value)}"
            raise self.origin.error(FieldError(("spec", *path), problem))
        return Fraction(digits) if digits == str(value) else Fraction(int(digits) * total, 100)

    def with_body(self, body: Json) -> "Manifest":
        return replace(self, body=body)

    def updated(self, **changes: Json) -> "Manifest":
        return self.with_body(merged(self.body, **changes))


def is_stored(metadata: Json) -> bool:
    return bool(
        metadata.get("resourceVersion")
        or (metadata.get("uid") and metadata.get("creationTimestamp"))
    )


def subject(kind: str, namespace: object, name: object) -> str:
    key = "/".join(shorten(part) for part in (namespace, name) if part and isinstance(part, str))
    return f"{kind} {key}".rstrip()


@dataclass(frozen=True, slots=True)
class Unchecked:
    """Something that was not simulated, and could make the answer wrong."""

    what: str  # the value of --allow-unchecked that accepts it
    subject: str
    reason: str


class Inventory:
    """The objects of a cluster by kind and key, and remarks for the user."""

    def __init__(self, plugin_kinds: Mapping[str, model.Kind] | None = None) -> None:
        self.plugin_kinds = plugin_kinds or {}
        self.served: set[str] = set()
        """Those of them that a live cluster serves, perhaps with no object yet."""
        self._objects: defaultdict[str, dict[str, Manifest]] = defaultdict(dict)
        self.succeeded: list[Manifest] = []
        """Pods that hold no room any more, and still count for their gangs."""
        self.version = ServerVersion.of(DEFAULT_MINOR)
        self.notes: dict[str, None] = {}
        self.unchecked: dict[Unchecked, None] = {}
        self.down: dict[str, str] = {}
        """The pods that would not run even with a node, and why."""
        self.surges: dict[str, str] = {}
        """The Deployments whose rollout begins with an extra pod, and that pod if it was made."""
        self.refused: list[tuple[Manifest, str]] = []
        """Pods that the API server would not create, and why."""
        self.copied_from: dict[str, str] = {}
        """The name of each added node, and of the node that it is a copy of."""

    def copy(self) -> "Inventory":
        """Of the objects and notes that were read."""
        other = Inventory(self.plugin_kinds)
        other.served = self.served
        other._objects.update((kind, dict(objects)) for kind, objects in self._objects.items())
        other.version, other.notes = self.version, dict(self.notes)
        other.unchecked = dict(self.unchecked)
        return other

    def __getitem__(self, kind: str) -> dict[str, Manifest]:
        return self._objects[kind]

    def all(self, kind: str) -> list[Manifest]:
        """A list, so that the caller may put and remove as it goes."""
        return list(self._objects[kind].values())

    def put(self, manifest: Manifest) -> None:
        self._objects[manifest.kind][manifest.key] = manifest

    def remove(self, manifest: Manifest) -> None:
        del self._objects[manifest.kind][manifest.key]

    def note(self, remark: str) -> None:
        self.notes[remark] = None

    def cannot_check(self, what: str, subject: object, reason: str) -> None:
        self.unchecked[Unchecked(what, str(subject), reason)] = None
