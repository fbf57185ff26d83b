"""Asks the API server which version of Kubernetes it is."""

from cluster.kube.client import ApiClient, ApiError
from workers.model import ModelError, ServerVersion
from workers.model.version import DEFAULT_MINOR

_HIDDEN = (403, 404)


class UnknownVersion(Exception):
    """The server answers, but does not say. The message tells which rules apply in that case."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"cannot read the server's version, so the rules of 1.{DEFAULT_MINOR} apply: {cause}"
        )


async def read_version(client: ApiClient) -> ServerVersion:
    try:
        return ServerVersion.read(await client.request("GET", "/version", throttled=False))
    except ModelError as error:
        raise UnknownVersion(error) from error
    except ApiError as error:
        if error.status in _HIDDEN:
            raise UnknownVersion(error) from error
        raise
