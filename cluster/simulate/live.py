"""Reads a running cluster's objects. It only ever lists."""

from functools import partial

from cluster.kube import paging
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.forbidden import Forbidden, confirmed
from cluster.kube.version import UnknownVersion, read_version
from cluster.simulate.objects import DEVICE_API, KINDS, Inventory, Manifest, Origin, dig, subject
from workers import model
from workers.model.membership import GANG_SIZE, POD_GROUPS

_NOT_FOUND = 404
_SUCCEEDED = {"fieldSelector": "status.phase=Succeeded"}


async def read(client: ApiClient, inventory: Inventory) -> None:
    """What a scheduler watches must be readable. The rest may go unchecked."""
    try:
        inventory.version = await read_version(client)
    except UnknownVersion as error:
        inventory.note(str(error))
    watched = {name: kind.query for name, kind in model.KINDS.items()}
    for name, kind in KINDS.items():
        path = f"/{'apis' if '/' in kind.api_version else 'api'}/{kind.api_version}/{kind.plural}"
        try:
            query = watched.get(name, {})
            await confirmed(client, partial(_list, client, name, path, query, inventory))
        except ApiError as error:
            if error.status == _NOT_FOUND and kind.api_version == DEVICE_API:
                continue  # before Kubernetes 1.34
            if not isinstance(error, Forbidden) or name in watched:
                raise
            _forbidden(name, kind.plural, inventory)
    await _read_plugin_kinds(client, inventory)


async def _read_plugin_kinds(client: ApiClient, inventory: Inventory) -> None:
    for name, kind in inventory.plugin_kinds.items():
        try:
            await confirmed(client, partial(_list, client, name, kind.path, kind.query, inventory))
            inventory.served.add(name)
        except ApiError as error:
            if kind.optional and isinstance(error, Forbidden):
                _forbidden(name, kind.plural, inventory)
            elif not (kind.optional and error.status == _NOT_FOUND):
                raise
    templates = (dig(job.spec, "template", "metadata") or {} for job in inventory.all("Job"))
    written = (*templates, *(pod.metadata for pod in inventory.all("Pod")))
    sized = any(GANG_SIZE in metadata.get("annotations", ()) for metadata in written)
    if sized or inventory.served.intersection(POD_GROUPS):
        await _list(client, "Pod", model.KINDS["Pod"].path, _SUCCEEDED, inventory)


def _forbidden(kind: str, plural: str, inventory: Inventory) -> None:
    inventory.cannot_check(kind, f"the cluster's {plural}", "you may not list them")


async def _list(
    client: ApiClient, kind: str, path: str, query: dict[str, str], inventory: Inventory
) -> None:
    async for page in paging.pages(client, path, query):
        for body in page["items"] or ():
            metadata = body["metadata"]
            metadata.pop("managedFields", None)
            about = subject(kind, metadata.get("namespace"), metadata["name"])
            inventory.put(Manifest(kind, body, Origin(about)))
