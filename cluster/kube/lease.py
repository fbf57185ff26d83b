"""Keeps the commit log in a Lease, and beside it the leader's notice."""

import contextlib
import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from cluster.coordination.commit_log import FORMAT, CannotLead, Log, Outraced, Stored, Unconfirmed
from cluster.coordination.notice import Notice
from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.writes import Writer, micro_timestamp

ANNOTATION = "berth/commit-log"
NOTICE = "berth/leader"
STEP_DOWN = "berth/step-down"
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
        self.notice: Notice | None = None  # goes with each write
        self.on_seen: Callable[[Stored | None], None] = lambda stored: None
        self._client = client
        self._writer = writer or Writer(client)
        self._collection = leases_path(namespace)
        self._name = name
        self._holder = holder
        self._timeout = timeout
        self._title = f"Lease {namespace}/{name}"

    async def read(self) -> Stored | None:
        lease = await self._get()
        stored = self._stored(lease) if lease else None
        self.on_seen(stored)
        return stored

    async def swap(self, current: Stored | None, log: Log) -> Stored:
        return await self._swap(current, log, self.notice)

    async def release(self, token: str) -> None:
        """Tell the replicas without Redis that this term is over. The log stays as it is."""
        while (current := await self.read()) and current.log.token == token:
            with contextlib.suppress(Outraced):
                notice = replace(current.notice or Notice(0), duration=0, released=True)
                await self._swap(current, current.log, notice)
                return

    async def ask_to_step_down(self, token: str) -> None:
        """The leader's next write fails on this one, so it cannot erase the request unread."""
        while (lease := await self._get()) and self._stored(lease).log.token == token:
            lease["metadata"]["annotations"][STEP_DOWN] = token
            with contextlib.suppress(Outraced):
                await self._write("PUT", f"{self._collection}/{self._name}", lease)
                return

    async def _get(self) -> Object | None:
        path = f"{self._collection}/{self._name}"
        try:
            return await self._client.request("GET", path, timeout=self._timeout, throttled=False)
        except ApiError as error:
            if error.status == 404:
                return None
            raise Unconfirmed(f"reading {self._title}: {error}", error.retry_after) from error

    async def _swap(self, current: Stored | None, log: Log, notice: Notice | None) -> Stored:
        annotations = {ANNOTATION: msgspec.json.encode(log).decode()}
        spec: Object = {"holderIdentity": self._holder, "renewTime": micro_timestamp()}
        if notice:
            annotations[NOTICE] = msgspec.json.encode(notice).decode()
            spec["leaseDurationSeconds"] = max(1, math.ceil(notice.duration))
        metadata: Object = {"name": self._name, "labels": _MANAGED_BY, "annotations": annotations}
        method, path = "POST", self._collection
        if current:
            # Without the UID, a PUT would re-create a Lease that had been deleted.
            metadata |= {"uid": current.uid, "resourceVersion": current.resource_version}
            method, path = "PUT", f"{self._collection}/{self._name}"
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata,
            "spec": spec,
        }
        written = (await self._write(method, path, lease))["metadata"]
        stored = Stored(written["uid"], written["resourceVersion"], log, self._holder, notice)
        self.on_seen(stored)
        return stored

    async def _write(self, method: str, path: str, lease: Object) -> Object:
        try:
            return await self._writer.write_lease(method, path, lease, self._timeout)
        except ApiError as error:
            failure = Outraced if error.status == 409 else Unconfirmed
            raise failure(f"writing {self._title}: {error}", error.retry_after) from error

    def _stored(self, lease: Object) -> Stored:
        metadata = lease["metadata"]
        holder = lease.get("spec", {}).get("holderIdentity", "")
        annotations = metadata.get("annotations", {})
        text = annotations.get(ANNOTATION)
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
        notice = None
        with contextlib.suppress(msgspec.DecodeError):  # as with a leader that writes none
            notice = msgspec.json.decode(annotations.get(NOTICE, ""), type=Notice)
        step_down = annotations.get(STEP_DOWN, "")
        return Stored(metadata["uid"], metadata["resourceVersion"], log, holder, notice, step_down)
