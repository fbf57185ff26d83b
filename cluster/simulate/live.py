"""Reads a running cluster's objects. It only ever lists."""

from cluster.kube.client import ApiClient, ApiError
from cluster.kube.version import UnknownVersion, read_version
from cluster.simulate.objects import KINDS, Inventory, Manifest, Origin, subject
from workers import model

_FORBIDDEN = 403


async def read(client: ApiClient, inventory: Inventory) -> None:
    """What a scheduler watches must be readable. Without the rest, the answer is only coarser."""
    try:
        inventory.version = await read_version(client)
    except UnknownVersion as error:
        inventory.note(str(error))
    watched = {name: kind.query for name, kind in model.KINDS.items()}
    for name, kind in KINDS.items():
        path = f"/{'apis' if '/' in kind.api_version else 'api'}/{kind.api_version}/{kind.plural}"
        try:
            async for page in client.pages(path, watched.get(name, {})):
                for body in page["items"] or ():
                    metadata = body["metadata"]
                    metadata.pop("managedFields", None)
                    about = subject(name, metadata.get("namespace"), metadata["name"])
                    inventory.put(Manifest(name, body, Origin(about)))
        except ApiError as error:
            if error.status != _FORBIDDEN or name in watched:
                raise
            inventory.note(f"you may not list {kind.plural}, so the cluster's are left out")
