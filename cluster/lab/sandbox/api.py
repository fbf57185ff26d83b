"""A small, thread-safe Kubernetes client on raw JSON.

It shares no code with the scheduler, so a bug there cannot hide itself from the tests. A kind is
any that the server knows: "Pod", "Lease", or with its version, "events.k8s.io/v1/Event".
"""

import base64
import builtins
import contextlib
import http.client
import json
import ssl
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec
import urllib3
import yaml

from cluster.lab.audit.decoding import decode
from cluster.lab.sandbox.errors import InputError, LabError

Object = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")

_PARALLEL = 16
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class ApiError(LabError):
    """The server refused a request. One that got no answer raises ConnectionError instead."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class _Resource(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool


class Api:
    def __init__(self, server: str, token: str | None, tls: ssl.SSLContext | None) -> None:
        self.server = server
        self.token = token
        self.tls = tls
        self._headers = {"User-Agent": "berth-lab"}
        secure = {"ssl_context": tls} if urlsplit(server).scheme == "https" else {}
        if token and secure:
            self._headers["Authorization"] = f"Bearer {token}"
        self._pool = urllib3.connection_from_url(
            server, maxsize=4 * _PARALLEL, retries=False, **secure
        )
        self._resources: dict[str, _Resource] = {}
        self._discovering = threading.Lock()

    @classmethod
    def from_kubeconfig(cls, path: Path) -> Self:
        """For a token or a client certificate. Any other user is refused, not taken for these."""
        try:
            config = yaml.safe_load(path.read_text())
            context = _named(config, "context", config["current-context"])
            cluster = _named(config, "cluster", context["cluster"])
            user = _named(config, "user", context["user"])
            if others := user.keys() & {"as", "auth-provider", "exec", "username"}:
                raise ValueError(f"the lab's client cannot sign in with `{min(others)}`")
            token = user.get("token")
            if "tokenFile" in user:
                token = (path.parent / user["tokenFile"]).read_text().strip()
            return cls(cluster["server"], token, _tls_context(cluster | user, path.parent))
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"cannot use the kubeconfig {path}: {error!r}") from error

    def close(self) -> None:
        self._pool.close()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        **query: object,
    ) -> Any:
        """Any call. Bytes are sent as they are. Returns decoded JSON, or else text."""
        response = self._send(method, path, body, headers, query)
        if "json" in response.headers.get("Content-Type", ""):
            return decode(response.data)
        return response.data.decode()

    def path(
        self, kind: str, name: str = "", namespace: str | None = None, subresource: str = ""
    ) -> str:
        resource = self._resource(kind)
        parts = ["/apis" if "/" in resource.api_version else "/api", resource.api_version]
        if resource.namespaced and namespace:
            parts += ["namespaces", quote(namespace, safe="")]
        return "/".join(filter(None, [*parts, resource.plural, quote(name, safe=""), subresource]))

    def get(self, kind: str, name: str, namespace: str = "default") -> Object:
        found: Object = self.request("GET", self.path(kind, name, namespace))
        return found

    def find(self, kind: str, name: str, namespace: str = "default") -> Object | None:
        """Like `get`, but None if there is no such object."""
        try:
            return self.get(kind, name, namespace)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def snapshot(
        self, kind: str, namespace: str | None = None, **query: object
    ) -> tuple[builtins.list[Object], str]:
        """A consistent list, and the resourceVersion to watch from."""
        items: builtins.list[Object] = []
        query = {"limit": 5000} | query
        while True:
            page = self.request("GET", self.path(kind, namespace=namespace), None, None, **query)
            items += page["items"]
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def list(
        self, kind: str, namespace: str | None = None, **query: object
    ) -> builtins.list[Object]:
        """In every namespace unless one is given. Takes `labelSelector` and `fieldSelector`."""
        return self.snapshot(kind, namespace, **query)[0]

    def create(self, obj: Object, **query: object) -> Object:
        kind, _, namespace = _address(obj)
        path = self.path(kind, namespace=namespace)
        created: Object = self.request("POST", path, obj, None, **query)
        return created

    def create_many(self, objects: Iterable[Object]) -> builtins.list[Object]:
        """Create concurrently, so in no fixed order. The results keep the order given."""
        return in_parallel(self.create, objects)

    def create_missing(self, objects: Iterable[Object]) -> None:
        """Like `create_many`, but an object that exists is left as it is."""

        def create(obj: Object) -> None:
            try:
                self.create(obj)
            except ApiError as error:
                if error.status != 409:
                    raise

        in_parallel(create, objects)

    def replace(self, obj: Object, subresource: str = "") -> Object:
        replaced: Object = self.request("PUT", self.path(*_address(obj), subresource), obj)
        return replaced

    def edit(
        self, kind: str, name: str, change: Callable[[Object], object], namespace: str = "default"
    ) -> None:
        """Read, change in place and replace, unless the object is gone.

        For a ResourceClaim, since the server cannot patch one whose parameters `encode` has spaced.
        """
        while found := self.find(kind, name, namespace):
            change(found)
            try:
                self.replace(found)
                return
            except ApiError as error:
                if error.status not in (404, 409):
                    raise

    def patch(
        self,
        kind: str,
        name: str,
        patch: object,
        namespace: str = "default",
        subresource: str = "",
        strategy: str = "merge",
    ) -> Object:
        """`strategy` is merge, strategic or json."""
        path = self.path(kind, name, namespace, subresource)
        patched: Object = self.request(
            "PATCH", path, patch, {"Content-Type": _PATCH_TYPES[strategy]}
        )
        return patched

    def delete(
        self,
        kind: str,
        name: str,
        namespace: str = "default",
        grace: int | None = 0,
        uid: str | None = None,
    ) -> bool:
        """Delete at once, or with `grace=None` as kubectl does. False if it was already gone."""
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": uid}}
        try:
            self.request("DELETE", self.path(kind, name, namespace), options)
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return True

    def delete_all(self, kind: str, namespace: str = "default", **query: object) -> None:
        path = self.path(kind, namespace=namespace)
        self.request("DELETE", path, {"gracePeriodSeconds": 0}, None, **query)

    def bind(self, name: str, node: str, namespace: str = "default") -> None:
        """Bind a pod as another scheduler would."""
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        self.request("POST", self.path("Pod", name, namespace, "binding"), binding)

    def watch(
        self,
        kind: str,
        namespace: str | None = None,
        resource_version: str | None = None,
        timeout: int = 60,
        **query: object,
    ) -> Iterator[tuple[str, Object]]:
        """(type, object) pairs for `timeout` seconds. With no version, starts with what exists.

        The watch is open when this returns, so nothing that happens afterwards is missed.
        """
        query |= {"watch": "true", "resourceVersion": resource_version, "timeoutSeconds": timeout}
        path = self.path(kind, namespace=namespace)
        return _events(self._send("GET", path, None, None, query, stream_for=timeout))

    def _send(
        self,
        method: str,
        path: str,
        body: object,
        headers: dict[str, str] | None,
        query: dict[str, object],
        stream_for: int = 0,
    ) -> urllib3.BaseHTTPResponse:
        if given := {key: value for key, value in query.items() if value is not None}:
            path = f"{path}?{urlencode(given)}"
        try:
            response = self._pool.urlopen(
                method,
                path,
                body=body if isinstance(body, bytes | None) else encode(body),
                headers=self._headers | {"Content-Type": "application/json"} | (headers or {}),
                timeout=urllib3.Timeout(connect=10, read=stream_for + 90),
                preload_content=not stream_for,
            )
            if response.status >= 400:
                raise ApiError(response.status, _message(response.data))
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"no answer from {self.server}: {error}") from error
        return response

    def _resource(self, kind: str) -> _Resource:
        if kind not in self._resources:
            with self._discovering:
                if kind not in self._resources:
                    self._discover()
        if kind not in self._resources:
            raise ApiError(404, f"the server has no kind {kind}")
        return self._resources[kind]

    def _discover(self) -> None:
        for root in ("/api", "/apis"):
            for group in self.request("GET", root, None, {"Accept": _DISCOVERY})["items"]:
                for version in group["versions"]:
                    prefix = f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/")
                    for entry in version.get("resources", ()):
                        kind = entry["responseKind"]["kind"]
                        namespaced = entry["scope"] == "Namespaced"
                        resource = _Resource(prefix, entry["resource"], namespaced)
                        self._resources.setdefault(kind, resource)
                        self._resources[f"{prefix}/{kind}"] = resource


def encode(body: object) -> bytes:
    """About half of all objects are spelt as by the official Python client, and the rest compactly.

    The server keeps some fields byte for byte, so one spelling alone would hide faults. The name
    decides, so that a failure repeats.
    """
    metadata = body.get("metadata") if isinstance(body, dict) else None
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if name and zlib.crc32(str(name).encode()) % 2:
        with contextlib.suppress(TypeError):  # it has a `msgspec.Raw`, which is spelt already
            return json.dumps(body).encode()
    return msgspec.json.encode(body)


def in_parallel(call: Callable[[T], R], items: Iterable[T]) -> list[R]:
    threads = ThreadPoolExecutor(_PARALLEL)
    try:
        return list(threads.map(call, items))
    finally:
        threads.shutdown(cancel_futures=True)


def _events(response: urllib3.BaseHTTPResponse) -> Iterator[tuple[str, Object]]:
    partial = b""
    try:
        for chunk in response.stream(None):
            *lines, partial = (partial + chunk).split(b"\n")
            for event in map(decode, lines):
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["type"], event["object"]
    except (urllib3.exceptions.HTTPError, http.client.HTTPException) as error:
        raise ConnectionError(f"the watch broke: {error}") from error
    finally:
        response.close()
        response.release_conn()


def _address(obj: Object) -> tuple[str, str, str]:
    kind = f"{obj['apiVersion']}/{obj['kind']}" if "apiVersion" in obj else obj["kind"]
    return kind, obj["metadata"].get("name", ""), obj["metadata"].get("namespace") or "default"


def _message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return body.decode(errors="replace").strip()


def _named(config: Object, section: str, name: str) -> Object:
    entries: dict[str, Object] = {entry["name"]: entry[section] for entry in config[f"{section}s"]}
    return entries[name]


def _tls_context(settings: Object, directory: Path) -> ssl.SSLContext:
    def pem(key: str) -> str:
        if f"{key}-data" in settings:
            return base64.b64decode(settings[f"{key}-data"]).decode()
        return (directory / str(settings[key])).read_text() if key in settings else ""

    context = ssl.create_default_context(cadata=pem("certificate-authority") or None)
    if certificate := pem("client-certificate"):
        with tempfile.NamedTemporaryFile("w") as chain:  # ssl loads keys only from files
            chain.write(f"{certificate}\n{pem('client-key')}")
            chain.flush()
            context.load_cert_chain(chain.name)
    return context
