"""Finds the pods of a workload of any kind, by going up from them through their controllers."""

import re
from collections.abc import Mapping
from http import HTTPStatus

from cluster.explain.target import POD, Target
from cluster.kube import paging
from cluster.kube.client import ApiClient, ApiError, Object

_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+")
_MOST_LEVELS = 8
"""Owner references may form a circle."""


class Owners:
    """For one question. Its methods raise ApiError if the cluster cannot be read."""

    def __init__(self, client: ApiClient, target: Target) -> None:
        self._client, self._target = client, target
        self._resources: dict[str, list[Object]] = {}
        self._controllers: dict[str, Mapping[str, Object]] = {}
        self.kind = ""
        """The workload's, in lower case, once it is found."""
        self.unread: set[str] = set()
        """The kinds on the way up that may not be listed."""

    async def of_its_pods(self) -> set[str]:
        """The UIDs of the pods' controllers that are the target, or that it controls."""
        of_pods = await self._controllers_in(POD.path(self._target.namespace))
        distinct = {owner["uid"]: owner for owner in of_pods.values()}
        return {uid for uid, owner in distinct.items() if await self._leads_to_it(owner)}

    async def _leads_to_it(self, owner: Object) -> bool:
        for _ in range(_MOST_LEVELS):
            resource = await self._resource_of(owner)
            if owner["name"] == self._target.name and self._is_meant(owner, resource):
                self.kind = owner["kind"].lower()
                return True
            if not resource.get("namespaced"):
                return False
            path = f"{_root(owner)}/namespaces/{self._target.namespace}/{resource['name']}"
            if path not in self._controllers:
                self._controllers[path] = {}
                try:
                    self._controllers[path] = await self._controllers_in(path)
                except ApiError as error:
                    if error.status != HTTPStatus.FORBIDDEN:
                        raise
                    self.unread.add(resource["name"])
            if not (above := self._controllers[path].get(owner["uid"])):
                return False
            owner = above
        return False

    def _is_meant(self, owner: Object, resource: Object) -> bool:
        word, _, suffix = self._target.kind.name.partition(".")
        group, _, version = owner["apiVersion"].rpartition("/")
        names = (owner["kind"].lower(), resource.get("name"), *resource.get("shortNames", ()))
        return word in names and suffix in ("", group, f"{version}.{group}")

    async def _resource_of(self, owner: Object) -> Object:
        """Empty if the API server serves no such kind."""
        if (root := _root(owner)) not in self._resources:
            self._resources[root] = []
            try:
                if _API_VERSION.fullmatch(owner["apiVersion"]):  # a pod's author may write anything
                    self._resources[root] = (await self._client.request("GET", root))["resources"]
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        whole = (each for each in self._resources[root] if "/" not in each["name"])
        return next((each for each in whole if each["kind"] == owner["kind"]), {})

    async def _controllers_in(self, path: str) -> dict[str, Object]:
        """By each listed object's UID, the reference to its controller."""
        return {
            obj["metadata"]["uid"]: owner
            async for page in paging.pages(self._client, path, {})
            for obj in page["items"] or ()
            for owner in obj["metadata"].get("ownerReferences", ())
            if owner.get("controller")
        }


def _root(owner: Object) -> str:
    version = owner["apiVersion"]
    return f"/apis/{version}" if "/" in version else f"/api/{version}"
