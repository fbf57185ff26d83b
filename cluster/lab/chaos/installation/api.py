"""The installation's API server, and its refusals in words."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import urllib3
from kubernetes import client

from cluster.lab.audit.source import credentials
from cluster.lab.sandbox.errors import LabError

SECONDS = 30


def connect(kubeconfig: Path | None) -> client.ApiClient:
    return client.ApiClient(credentials(kubeconfig))


@contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        # For a WebSocket, the client wraps whatever went wrong, Ctrl-C included.
        wrapped = error.__context__
        if isinstance(wrapped, KeyboardInterrupt):
            raise wrapped from None
        body = error.body or getattr(wrapped, "resp_body", None)
        try:
            cause = json.loads(body or "")["message"]
        except (ValueError, LookupError, TypeError):
            cause = error.reason
        raise LabError(f"the API server refused: {cause}") from None
    except urllib3.exceptions.HTTPError as error:
        raise LabError(f"cannot reach the API server: {error}") from None
