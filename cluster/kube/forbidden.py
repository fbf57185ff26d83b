"""Tells a right that is missing from an API server that has yet to read its roles.

Such a server forbids everything for some seconds. So the witness is a list that every reader of a
cluster needs anyway: while that is refused too, a 403 says nothing about one's roles.
"""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

from cluster.kube.client import ApiClient, ApiError

T = TypeVar("T")


class Forbidden(ApiError):
    """A 403 from a server that serves the nodes."""


async def require_serving(client: ApiClient) -> None:
    """Raises ApiError unless the server serves what is required."""
    await client.request("GET", "/api/v1/nodes?limit=1", throttled=False)


async def confirmed(client: ApiClient, ask: Callable[[], Awaitable[T]]) -> T:
    """Raises Forbidden if a 403 comes again, with the nodes served before and after it."""
    for _ in range(2):
        try:
            return await ask()
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            refusal = Forbidden(error.status, str(error))
        await require_serving(client)
    raise refusal
