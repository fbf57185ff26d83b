"""The installation's API server, and its refusals in words."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client
from kubernetes.client.rest import RESTResponse

from cluster.kube.blocking import BlockingSession, UnreachableError
from cluster.lab.sandbox.errors import InputError, LabError

SECONDS = 30


class Client(client.ApiClient):  # type: ignore[misc]
    """The `kubernetes` package's typed calls, signed in as `berth run` is."""

    def __init__(self, kubeconfig: Path | None) -> None:
        try:
            self.session = BlockingSession(kubeconfig)
        except UnreachableError as error:
            raise InputError(str(error)) from None
        super().__init__(client.Configuration(host=self.session.server))

    def close(self) -> None:
        self.session.close()
        super().close()

    def call_api(
        self, method: str, url: str, headers: dict[str, str], body: Any, *_: Any, **__: Any
    ) -> RESTResponse:
        path = url.removeprefix(self.session.server)
        with self.session.open(method, path, headers, body, SECONDS) as got:
            answer = urllib3.HTTPResponse(got.read(), got.headers, got.status, reason=got.reason)
        return RESTResponse(answer)


@contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        try:
            cause = json.loads(error.body or "")["message"]
        except (ValueError, LookupError, TypeError):
            cause = error.reason
        raise LabError(f"the API server refused: {cause}") from None
    except UnreachableError as error:
        raise LabError(str(error)) from None
