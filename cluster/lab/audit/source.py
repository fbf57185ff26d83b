"""Read-only access to an API server: the only requests that an audit makes are these GETs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import urllib3
from kubernetes import client, config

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
        Resource("ElasticQuota", "/apis/scheduling.x-k8s.io/v1alpha1/elasticquotas"),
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
        self._settings = credentials(kubeconfig)
        self._pool = client.ApiClient(self._settings).rest_client.pool_manager
        self.server = urllib3.util.parse_url(self._settings.host)._replace(auth=None).url

    def pages(self, resource: Resource, metadata_only: bool = False) -> Iterator[tuple[bytes, int]]:
        """The pages of one consistent list, each with the list's resourceVersion."""
        query = {"limit": str(_PAGE)}
        while True:
            accept = _METADATA_ONLY if metadata_only else "application/json"
            body = self._get(resource, query, accept, stream=False).data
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
            body = self._get(Resource("", "/version"), {}, "application/json", stream=False).data
            version = decode(body, _Version)
            return int((version.emulation_minor or version.minor).removesuffix("+"))
        except (RefusedError, ValueError):
            return None

    def watch(self, resource: Resource, version: int) -> urllib3.HTTPResponse:
        query = {
            "watch": "true",
            "resourceVersion": str(version),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        return self._get(resource, query, "application/json", stream=True)

    def close(self) -> None:
        self._pool.clear()

    def _get(
        self, resource: Resource, query: dict[str, str], accept: str, stream: bool
    ) -> urllib3.HTTPResponse:
        headers = {"Accept": accept, "User-Agent": "berth-audit"}
        # Asked for anew each time, since this is what refreshes a token.
        headers |= {auth["key"]: auth["value"] for auth in self._settings.auth_settings().values()}
        try:
            response: urllib3.HTTPResponse = self._pool.request(
                "GET",
                self._settings.host + resource.path,
                fields={**resource.query, **query},
                headers=headers,
                retries=False,
                preload_content=not stream,
                timeout=urllib3.Timeout(connect=5, read=WATCH_SECONDS + 10 if stream else 60),
            )
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error
            raise AuditError(f"cannot reach the API server at {self.server}: {cause}") from None
        if response.status != 200:
            response.close()
            raise RefusedError(
                f"{self.server} answered {response.status} {response.reason} to {resource.path}",
                response.status,
            )
        return response


def credentials(kubeconfig: Path | None) -> client.Configuration:
    settings = client.Configuration()
    settings.connection_pool_maxsize = 24
    chosen = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    if kubeconfig and not kubeconfig.is_file():
        raise AuditError(f"kubeconfig {kubeconfig} does not exist")
    try:
        if not chosen and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
        else:
            config.load_kube_config(chosen or None, None, settings, persist_config=False)
    except config.ConfigException as error:
        reason = str(error).splitlines()[0]
        raise AuditError(f"cannot load kubeconfig {chosen or '~/.kube/config'}: {reason}") from None
    except Exception as error:  # the loader lets anything through, and YAML errors quote the file
        raise AuditError(f"{chosen} is not a kubeconfig ({type(error).__name__})") from None
    return settings
