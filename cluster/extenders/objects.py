"""The whole API objects that extenders are sent. The model keeps only what plugins read."""

import asyncio
from collections.abc import Iterable, Sequence

import msgspec

from cluster.kube import paging
from cluster.kube.client import ApiClient, ApiError, Object, retried
from workers.engine import Engine
from workers.model import KINDS, Node, Pod, Record

_READS_AT_ONCE = 16
_LIST_FROM = 100  # outdated nodes, from which one list is cheaper than a read of each


class WholeObjects:
    """Each method raises ApiError if the API server does not answer."""

    def __init__(self, client: ApiClient, engine: Engine) -> None:
        self._client = client
        self._engine = engine
        self._nodes: dict[str, tuple[int, msgspec.Raw]] = {}  # the version, and the JSON
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def pod(self, pod: Pod) -> Object | None:
        """None if it is gone."""
        found = await self._read(pod)
        if found is None or found["metadata"]["uid"] != pod.uid:
            return None
        found["metadata"].pop("managedFields", None)  # kube-scheduler drops them, of pods only
        return found

    async def pods(self, pods: Iterable[Pod]) -> list[Object]:
        found = await asyncio.gather(*(self.pod(pod) for pod in pods))
        return [obj for obj in found if obj]

    async def nodes(self, names: Sequence[str]) -> list[msgspec.Raw]:
        """A node is read again only once the watch has shown a later version of it."""
        watched = self._engine.records(Node.kind)
        for name in self._nodes.keys() - watched.keys():
            del self._nodes[name]
        outdated = [watched[n] for n in names if n in watched and self._is_outdated(watched[n])]
        if len(outdated) >= _LIST_FROM:
            async for page in paging.pages(self._client, KINDS[Node.kind].path, {}):
                self._keep(page["items"] or ())
        else:
            self._keep(await asyncio.gather(*(self._read(node) for node in outdated)))
        return [self._nodes[name][1] for name in names if name in self._nodes]

    def _is_outdated(self, node: Record) -> bool:
        version, _ = self._nodes.get(node.name, (0, None))
        return version < node.resource_version

    def _keep(self, nodes: Iterable[Object | None]) -> None:
        for node in filter(None, nodes):
            metadata, encoded = node["metadata"], msgspec.Raw(msgspec.json.encode(_trimmed(node)))
            self._nodes[metadata["name"]] = (int(metadata["resourceVersion"]), encoded)

    async def _read(self, record: Record) -> Object | None:
        async with self._reads:
            try:
                path = KINDS[record.kind].path_of(record)
                return _trimmed(await retried(self._client.request, "GET", path, attempts=3))
            except ApiError as error:
                if error.status == 404:
                    return None
                raise


def _trimmed(obj: Object) -> Object:
    """As in kube-scheduler's cache."""
    obj.pop("kind", None)
    obj.pop("apiVersion", None)
    return obj
