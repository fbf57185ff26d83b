"""Every write that Berth makes to the API server, one attempt each.

Each names the UID or version of the object it means, so a late one cannot hit a successor.
"""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from cluster.coordination.commit_log import Intent
from cluster.kube.client import (
    DELETE_EITHER,
    GET_PROTOBUF,
    MERGE_PATCH,
    PATCH_EITHER,
    POST_PROTOBUF,
    PUT_PROTOBUF,
    ApiClient,
    ApiError,
    Object,
)
from cluster.kube.event_encoding import encode_event
from cluster.kube.session import Body
from cluster.kube.stored_claim import API_VERSION, StoredClaim
from workers.framework.points import Write
from workers.model import Kind, Pod
from workers.model.pod import FENCE_CONDITION

# The API server gives up on a write after this long. Admission webhooks may use 30 s of it.
SERVER_TIMEOUT = 34
_CLAIM = re.compile(rf"/apis/{re.escape(API_VERSION)}/namespaces/[^/]+/resourceclaims/")
_REREADS = 5


class Preconditions(NamedTuple):
    """What the object must still be for a write to take effect. Empty parts are not checked."""

    uid: str = ""
    resource_version: int = 0

    def metadata(self) -> Object:
        checked = {"uid": self.uid, "resourceVersion": str(self.resource_version or "")}
        return {name: value for name, value in checked.items() if value}


class Patch(NamedTuple):
    """A merge patch of the object, or the subresource, at `path`."""

    path: str
    changes: Object
    preconditions: Preconditions = Preconditions()
    strategic: bool = True  # custom resources take only the plain kind

    def body(self) -> Object:
        if checked := self.preconditions.metadata():
            return self.changes | {"metadata": self.changes.get("metadata", {}) | checked}
        return self.changes


class Writer:
    """Each method raises ApiError unless the server says that the write was made."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def patch(self, patch: Patch) -> None:
        if _CLAIM.match(patch.path):
            await self._patch_claim(patch)
        else:
            method = PATCH_EITHER if patch.strategic else MERGE_PATCH
            await self._send(method, patch.path, patch.body())

    async def bind(self, intent: Intent, annotations: dict[str, str], traceparent: str) -> None:
        metadata = _exactly(intent).metadata() | {"name": intent.name, "annotations": annotations}
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"kind": "Node", "name": intent.node},
        }
        await self._send("POST", f"{_path(intent)}/binding", binding, traceparent)

    async def fence(self, intent: Intent) -> bool:
        """Move the pod past the intent's version, after which that intent's bind can only fail.

        The condition is Berth's own, so nothing else acts on it, and each fence replaces the last.
        Its message names the version, so the patch changes the pod unless a mutating webhook
        undoes it, in which case this returns False.
        """
        condition = {
            "type": FENCE_CONDITION,
            "status": "True",
            "reason": "BindWithdrawn",
            "message": f"No bind made for resourceVersion {intent.resource_version} can succeed.",
            "lastTransitionTime": timestamp(),
        }
        changes = {"status": {"conditions": [condition]}}
        patch = Patch(f"{_path(intent)}/status", changes, _exactly(intent))
        written = await self._request(
            "PATCH", _with_timeout(patch.path), patch.body(), timeout=SERVER_TIMEOUT + 2
        )
        version: str = written.get("metadata", {}).get("resourceVersion", "")
        return version != str(intent.resource_version)

    async def patch_status(self, pod: Pod, status: Object) -> None:
        await self.patch(Patch(f"{_path(pod)}/status", {"status": status}, _exactly(pod)))

    async def mark_preempted(
        self,
        victim: Pod,
        scheduler_name: str,
        why: str = "preempting to accommodate a higher priority pod",
    ) -> None:
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": f"{scheduler_name}: {why}",
            "observedGeneration": victim.generation,
            "lastTransitionTime": timestamp(),
        }
        changes = {"status": {"conditions": [condition]}}
        await self.patch(Patch(f"{_path(victim)}/status", changes, Preconditions(uid=victim.uid)))

    async def delete(self, victim: Pod) -> None:
        checked = Preconditions(uid=victim.uid).metadata()
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": checked}
        await self._send(DELETE_EITHER, _path(victim), options)

    async def evict(self, pod: Pod) -> None:
        """Unlike `delete`, this keeps to disruption budgets. One that has no room answers 429."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": Preconditions(uid=pod.uid).metadata()},
        }
        await self._send("POST", f"{_path(pod)}/eviction", eviction)

    async def create(self, collection: str, obj: Object) -> None:
        await self._send("POST", collection, obj)

    async def create_event(self, namespace: str, event: Object) -> None:
        await self._send(POST_PROTOBUF, _events_path(namespace), encode_event(event))

    async def patch_event(self, namespace: str, name: str, changes: Object) -> None:
        await self.patch(Patch(f"{_events_path(namespace)}/{name}", changes))

    async def write_lease(self, method: str, path: str, lease: Object, timeout: float) -> Object:
        """Returns the Lease as stored. Every batch waits for this, so no rate limit applies."""
        return await self._request(method, path, lease, timeout=timeout, throttled=False)

    async def try_lease(self, method: str, path: str, lease: Object) -> None:
        """A dry run, which meets the same throttling, roles and webhooks as a write."""
        await self._request(method, f"{path}?dryRun=All", lease, timeout=10, throttled=False)

    # The only ways out.

    async def _patch_claim(self, patch: Patch) -> None:
        """Applies the patch here, since the server would spoil the claim: see `stored_claim`.

        The PUT names the UID and version that were read, so it is as conditional as the patch.
        """
        for rereads_left in reversed(range(_REREADS)):
            stored = await self._client.send(GET_PROTOBUF, patch.path, timeout=SERVER_TIMEOUT + 2)
            body = _patched_claim(stored, patch)
            try:
                await self._client.send(
                    PUT_PROTOBUF, _with_timeout(patch.path), body, timeout=SERVER_TIMEOUT + 2
                )
                return
            except ApiError as error:
                # A patch that names no version is meant for whichever is the latest.
                if patch.preconditions.resource_version or not (error.moved_on and rereads_left):
                    raise

    async def _send(self, method: str, path: str, body: Body, traceparent: str = "") -> None:
        await self._client.send(
            method, _with_timeout(path), body, timeout=SERVER_TIMEOUT + 2, traceparent=traceparent
        )

    async def _request(
        self, method: str, path: str, body: Object, *, timeout: float, throttled: bool = True
    ) -> Object:
        return await self._client.request(method, path, body, timeout=timeout, throttled=throttled)


class NullWriter(Writer):
    """Writes nothing, and answers as if every write had been made."""

    def __init__(self) -> None:
        self._version = 0

    async def _patch_claim(self, patch: Patch) -> None:
        pass

    async def _send(self, method: str, path: str, body: Body, traceparent: str = "") -> None:
        pass

    async def _request(
        self, method: str, path: str, body: Object, *, timeout: float, throttled: bool = True
    ) -> Object:
        self._version += 1
        metadata = {"uid": "unwritten"} | body["metadata"]
        return body | {"metadata": metadata | {"resourceVersion": f"unwritten-{self._version}"}}


def plugin_patch(write: Write, kinds: Mapping[str, Kind]) -> Patch:
    target = write.target
    path = "/".join(filter(None, (kinds[target.kind].path_of(target), write.subresource)))
    version = target.resource_version if write.same_version else 0
    return Patch(path, dict(write.patch), Preconditions(target.uid, version), strategic=False)


def _patched_claim(stored: bytes, patch: Patch) -> bytes:
    try:
        claim = StoredClaim(stored)
        body = claim.patched(patch.changes)
    except (TypeError, ValueError) as error:
        raise ApiError(422, f"cannot patch the claim: {error}", reason="Invalid") from None
    if not patch.preconditions.metadata().items() <= claim.identity.items():
        message = f'resourceclaim "{claim.name}" has been modified'
        raise ApiError(409, message, reason="Conflict", name=claim.name)
    return body


@lru_cache(maxsize=1)
def _second(since_epoch: int) -> str:
    return datetime.fromtimestamp(since_epoch, UTC).strftime("%Y-%m-%dT%H:%M:%S")


def timestamp() -> str:
    return f"{_second(int(time.time()))}Z"


def micro_timestamp() -> str:
    seconds, micros = divmod(time.time_ns() // 1000, 1_000_000)
    return f"{_second(seconds)}.{micros:06}Z"


def _path(pod: Pod | Intent) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"


def _events_path(namespace: str) -> str:
    return f"/apis/events.k8s.io/v1/namespaces/{namespace}/events"


def _with_timeout(path: str) -> str:
    return f"{path}?timeout={SERVER_TIMEOUT}s"


def _exactly(pod: Pod | Intent) -> Preconditions:
    return Preconditions(pod.uid, pod.resource_version)
