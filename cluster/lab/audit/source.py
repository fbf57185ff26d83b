"""Read-only access to an API server: the only requests that an audit makes are these GETs."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

import msgspec

from cluster.kube.blocking import BlockingSession, Response, UnreachableError
from cluster.lab.audit.decoding import decode

WATCH_SECONDS = 120
_PAGE = 2000
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class AuditError(Exception):
    """The audit cannot read what it needs. The message is one line, without credentials."""


class RefusedError(AuditError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Resource:
    kind: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    required: bool = False


def resources(lease_namespace: str, lease_name: str) -> list[Resource]:
    """Pods come first: what is read after them covers every bind that they show."""
    return [
        Resource("Pod", "/api/v1/pods", required=True),
        Resource("Node", "/api/v1/nodes", required=True),
        Resource(
            "Lease",
            f"/apis/coordination.k8s.io/v1/namespaces/{lease_namespace}/leases",
            {"fieldSelector": f"metadata.name={lease_name}"},
        ),
        Resource("Namespace", "/api/v1/namespaces"),
        Resource("PersistentVolume", "/api/v1/persistentvolumes"),
        Resource("PersistentVolumeClaim", "/api/v1/persistentvolumeclaims"),
        Resource("CSINode", "/apis/storage.k8s.io/v1/csinodes"),
        Resource("VolumeAttachment", "/apis/storage.k8s.io/v1/volumeattachments"),
        Resource("PodGroup", "/apis/scheduling.x-k8s.io/v1alpha1/podgroups"),
        Resource("Volcano PodGroup", "/apis/scheduling.volcano.sh/v1beta1/podgroups"),
        Resource("Kubernetes PodGroup", "/apis/scheduling.k8s.io/v1beta1/podgroups"),
        Resource("KAI PodGroup", "/apis/scheduling.run.ai/v2alpha2/podgroups"),
        Resource("ElasticQuota", "/apis/scheduling.x-k8s.io/v1alpha1/elasticquotas"),
        Resource("Queue", "/apis/scheduling.volcano.sh/v1beta1/queues"),
        Resource("PodDisruptionBudget", "/apis/policy/v1/poddisruptionbudgets"),
        Resource("ResourceClaim", "/apis/resource.k8s.io/v1/resourceclaims"),
        Resource("ResourceSlice", "/apis/resource.k8s.io/v1/resourceslices"),
        Resource("DeviceClass", "/apis/resource.k8s.io/v1/deviceclasses"),
        Resource("DeviceTaintRule", "/apis/resource.k8s.io/v1/devicetaintrules"),
    ]


class _ListMeta(msgspec.Struct, rename={"version": "resourceVersion", "more": "continue"}):
    version: str
    more: str = ""


class _Page(msgspec.Struct):
    metadata: _ListMeta


class _Version(msgspec.Struct, rename="camel"):
    minor: str
    emulation_minor: str = ""


class Source:
    def __init__(self, kubeconfig: Path | None) -> None:
        try:
            self._session = BlockingSession(kubeconfig)
        except UnreachableError as error:
            raise AuditError(str(error)) from None
        self.server = self._session.server

    def pages(self, resource: Resource, metadata_only: bool = False) -> Iterator[tuple[bytes, int]]:
        """The pages of one consistent list, each with the list's resourceVersion."""
        query = {"limit": str(_PAGE)}
        while True:
            accept = _METADATA_ONLY if metadata_only else "application/json"
            with self._get(resource, query, accept) as response:
                body = response.read()
            try:
                meta = decode(body, _Page).metadata
                version = int(meta.version)
            except ValueError:
                raise AuditError(f"{self.server} does not answer like an API server") from None
            yield body, version
            if not meta.more:
                return
            query["continue"] = meta.more

    def minor_version(self) -> int | None:
        """Of the version that the server is, or emulates. None if it does not say."""
        try:
            with self._get(Resource("", "/version"), {}) as response:
                version = decode(response.read(), _Version)
            return int((version.emulation_minor or version.minor).removesuffix("+"))
        except (RefusedError, ValueError):
            return None

    def watch(self, resource: Resource, version: int) -> Generator[bytes, None, None]:
        query = {
            "watch": "true",
            "resourceVersion": str(version),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        with self._get(resource, query, silence=WATCH_SECONDS + 10) as response:
            yield from iter(response.read_some, b"")

    def close(self) -> None:
        """Which ends every watch."""
        self._session.close()

    @contextmanager
    def _get(
        self,
        resource: Resource,
        query: dict[str, str],
        accept: str = "application/json",
        silence: float = 60,
    ) -> Iterator[Response]:
        path = f"{resource.path}?{urlencode({**resource.query, **query})}"
        headers = {"Accept": accept, "User-Agent": "berth-audit"}
        try:
            with self._session.open("GET", path, headers, None, silence) as response:
                if (status := response.status) != 200:
                    answer = f"answered {status} {response.reason} to {resource.path}"
                    raise RefusedError(f"{self.server} {answer}", status)
                yield response
        except UnreachableError as error:
            raise AuditError(str(error)) from None
