"""Keeps the commit log in a Lease."""

import msgspec

from cluster.coordination.commit_log import FORMAT, CannotLead, Log, Outraced, Stored, Unconfirmed
from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.writes import Writer, micro_timestamp

ANNOTATION = "berth/commit-log"
_MANAGED_BY = {"app.kubernetes.io/managed-by": "berth"}


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class _Versioned(msgspec.Struct):
    format: int


class LeaseStore:
    def __init__(
        self,
        client: ApiClient,
        namespace: str,
        name: str,
        holder: str,
        timeout: float,
        writer: Writer | None = None,
    ) -> None:
        self._client = client
        self._writer = writer or Writer(client)
        self._collection = leases_path(namespace)
        self._name = name
        self._holder = holder
        self._timeout = timeout
        self._title = f"Lease {namespace}/{name}"

    async def read(self) -> Stored | None:
        path = f"{self._collection}/{self._name}"
        try:
            lease = await self._client.request("GET", path, timeout=self._timeout, throttled=False)
        except ApiError as error:
            if error.status == 404:
                return None
            raise Unconfirmed(f"reading {self._title}: {error}", error.retry_after) from error
        return self._stored(lease)

    async def swap(self, current: Stored | None, log: Log) -> Stored:
        metadata: Object = {
            "name": self._name,
            "labels": _MANAGED_BY,
            "annotations": {ANNOTATION: msgspec.json.encode(log).decode()},
        }
        method, path = "POST", self._collection
        if current:
            # Without the UID, a PUT would re-create a Lease that had been deleted.
            metadata |= {"uid": current.uid, "resourceVersion": current.resource_version}
            method, path = "PUT", f"{self._collection}/{self._name}"
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata,
            "spec": {"holderIdentity": self._holder, "renewTime": micro_timestamp()},
        }
        try:
            written = (await self._writer.write_lease(method, path, lease, self._timeout))[
                "metadata"
            ]
        except ApiError as error:
            failure = Outraced if error.status == 409 else Unconfirmed
            raise failure(f"writing {self._title}: {error}", error.retry_after) from error
        return Stored(written["uid"], written["resourceVersion"], log, self._holder)

    def _stored(self, lease: Object) -> Stored:
        metadata = lease["metadata"]
        holder = lease.get("spec", {}).get("holderIdentity", "")
        text = metadata.get("annotations", {}).get(ANNOTATION)
        if (
            holder
            and text is None
            and not _MANAGED_BY.items() <= metadata.get("labels", {}).items()
        ):
            raise CannotLead(f"{self._title} belongs to another program")
        try:
            version = msgspec.json.decode(text or "", type=_Versioned).format
            if version > FORMAT:
                raise CannotLead(f"{self._title} has format {version}, from a newer Berth")
            log = msgspec.json.decode(text, type=Log)
        except msgspec.DecodeError:
            log = Log(recovering=True)  # whatever it promised is lost, as with a deleted Lease
        return Stored(metadata["uid"], metadata["resourceVersion"], log, holder)
