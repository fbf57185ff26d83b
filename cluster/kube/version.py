"""Asks the API server which version of Kubernetes it is."""

from functools import partial

from cluster.kube.client import ApiClient, ApiError
from cluster.kube.forbidden import Forbidden, confirmed
from workers.model import ModelError, ServerVersion
from workers.model.version import DEFAULT_MINOR

_NOT_FOUND = 404
_TIMEOUT = 10.0


class UnknownVersion(Exception):
    """The server answers, but does not say. The message tells which rules apply in that case."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"cannot read the server's version, so the rules of 1.{DEFAULT_MINOR} apply: {cause}"
        )


async def read_version(client: ApiClient) -> ServerVersion:
    """A standby asks every few seconds, which keeps a connection open for its first bind.

    That bind would otherwise wait for its handshake among the dozens that a new term begins.
    """
    ask = partial(client.read, "/version", _TIMEOUT, throttled=False)
    try:
        return ServerVersion.read(await confirmed(client, ask))
    except ModelError as error:
        raise UnknownVersion(error) from error
    except ApiError as error:
        if isinstance(error, Forbidden) or error.status == _NOT_FOUND:
            raise UnknownVersion(error) from error
        raise
