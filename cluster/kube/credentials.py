"""Where the API server is and how to sign in, from a kubeconfig or the pod's service account."""

import asyncio
import base64
import binascii
import copy
import dataclasses
import logging
import math
import os
import time
from pathlib import Path
from urllib.parse import quote

from kubernetes import config
from kubernetes.client import Configuration
from yarl import URL

from cluster.kube import exec_plugin, kubeconfig
from cluster.kube.kubeconfig import Cluster, Context, KubeconfigError, User
from cluster.kube.proxies import proxy_for
from cluster.kube.transport import Route, tls_context
from workers.runtime.outage import describe

_log = logging.getLogger("berth")
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_RENEW_AT = 0.8  # of the life of what a plugin issued

Headers = list[tuple[str, str]]


class CredentialsError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Identity:
    route: Route
    headers: Headers = dataclasses.field(repr=False)
    renew_at: float = math.inf  # by the wall clock


class Credentials:
    """Checks the files at once. A plugin runs only in `identity`, where it can be tried again."""

    def __init__(self, kubeconfig: Path | None) -> None:
        paths = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
        self._in_cluster = not paths and "KUBERNETES_SERVICE_HOST" in os.environ
        self._paths = paths or str(Path.home() / ".kube" / "config")
        self._source = (
            "the pod's service account" if self._in_cluster else f"kubeconfig {self._paths}"
        )
        self.context_name = ""
        self._issued: Identity | None = None
        self._provider = Configuration()
        self._provider_settings: object = None
        self.host = ""
        self._read()

    async def identity(self, refused: bool = False) -> Identity:
        """Reads the files again, which picks up rotated tokens and certificates.

        What a plugin issued is kept until it nears its end, or the server has `refused` it.
        """
        context, identity = await asyncio.to_thread(self._read)
        user = context.user
        # As in kubectl, a credential that the kubeconfig itself holds comes first.
        if identity.route.certificate or "Authorization" in dict(identity.headers):
            return identity
        if user.auth_provider:
            authorization = await asyncio.to_thread(self._ask_provider, user)
            return Identity(identity.route, [*identity.headers, ("Authorization", authorization)])
        if not user.exec:
            return identity
        if refused or not self._issued or time.time() >= self._issued.renew_at:
            try:
                issued = await exec_plugin.run(user.exec, context.cluster, identity.route.authority)
                self._issued = _with_issued(identity, issued)
            except (exec_plugin.ExecError, ValueError) as error:
                message = f"the credential plugin {user.exec.command}: {error}"
                raise CredentialsError(message) from None
        return self._issued

    def _read(self) -> tuple[Context, Identity]:
        try:
            context = _service_account() if self._in_cluster else self._kubeconfig()
            server = _server(context.cluster)
            if server.scheme == "http":
                context = self._without_secrets(context)
            identity = Identity(_route(context, server), _headers(context.user))
        except (KubeconfigError, OSError, ValueError) as error:
            raise CredentialsError(f"cannot use {self._source}: {describe(error)}") from None
        # One cluster's credentials must never reach another, whatever happens to the file.
        host = str(server).rstrip("/")
        if self.host not in ("", host):
            raise CredentialsError(f"{self._source} now names another server; restart to use it")
        self.host, self.context_name = host, context.name
        return context, identity

    def _without_secrets(self, context: Context) -> Context:
        """As in kubectl, plain HTTP carries impersonation and nothing else of the user."""
        user = context.user
        public = User(
            as_user=user.as_user,
            as_uid=user.as_uid,
            as_groups=user.as_groups,
            as_user_extra=user.as_user_extra,
        )
        if public != user and not self.host:
            _log.warning("The credentials of %s are not sent to its http:// server.", self._source)
        return context._replace(user=public)

    def _kubeconfig(self) -> Context:
        paths = [Path(part).expanduser() for part in self._paths.split(os.pathsep) if part]
        if not (present := [path for path in paths if path.exists()]):
            raise CredentialsError(f"{self._source} does not exist")
        return kubeconfig.load(present, self.context_name)

    def _ask_provider(self, user: User) -> str:
        """The `kubernetes` package runs an `auth-provider`, and keeps its refreshed tokens."""
        document = {
            "current-context": "only",
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
            "clusters": [{"name": "only", "cluster": {"server": self.host}}],
            "users": [
                {"name": "only", "user": copy.deepcopy({"auth-provider": user.auth_provider})}
            ],
        }
        failure = f"the auth-provider of {self._source} gave no token"
        try:
            if user.auth_provider != self._provider_settings:
                config.load_kube_config_from_dict(document, client_configuration=self._provider)
                self._provider_settings = user.auth_provider
            authorization = self._provider.get_api_key_with_prefix("BearerToken")
        except Exception as error:  # from any of the libraries behind it, perhaps with a secret
            raise CredentialsError(f"{failure} ({type(error).__name__})") from None
        if not authorization:
            raise CredentialsError(failure)
        return str(authorization)


def _service_account() -> Context:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT")
    if not (host and port):
        raise ValueError("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT must both be set")
    server = URL.build(scheme="https", host=host, port=int(port))
    cluster = Cluster(str(server), certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    return Context("", cluster, User(token_file=str(SERVICE_ACCOUNT / "token")))


def _server(cluster: Cluster) -> URL:
    server = URL(cluster.server)
    if server.scheme not in ("http", "https") or not server.host:
        raise ValueError("the server must be an https:// or http:// URL")
    return server


def _route(context: Context, server: URL) -> Route:
    cluster, user = context.cluster, context.user
    proxy = proxy_for(server, cluster.proxy_url, os.environ)
    if server.scheme == "http":
        return Route(proxy=proxy)
    route = Route(
        authority=_pem(cluster.certificate_authority_data, cluster.certificate_authority),
        certificate=_pem(user.client_certificate_data, user.client_certificate),
        key=_pem(user.client_key_data, user.client_key),
        verify=not cluster.insecure_skip_tls_verify,
        server_name=cluster.tls_server_name,
        proxy=proxy,
    )
    if route.authority and not route.verify:
        raise ValueError("insecure-skip-tls-verify cannot be combined with a certificate authority")
    if route.certificate and not route.key:
        route = dataclasses.replace(route, key=route.certificate)  # one file may hold both
    tls_context(route)  # so that a bad certificate is reported now, and by name
    return route


def _pem(data: str, path: str) -> bytes:
    if not data:
        return _content(path) if path else b""
    try:
        return base64.b64decode(data)
    except binascii.Error:
        raise ValueError("the data of a certificate or key is not base64") from None


def _content(path: str) -> bytes:
    if not (content := Path(path).read_bytes()).strip():
        raise ValueError(f"{path} is empty")
    return content


def _headers(user: User) -> Headers:
    headers = []
    if token := _content(user.token_file).decode() if user.token_file else user.token:
        headers.append(("Authorization", f"Bearer {token.strip()}"))
    elif user.username:
        pair = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        headers.append(("Authorization", f"Basic {pair}"))
    if user.as_user:
        headers.append(("Impersonate-User", user.as_user))
    if user.as_uid:
        headers.append(("Impersonate-Uid", user.as_uid))
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return _sendable(headers)


def _sendable(headers: Headers) -> Headers:
    for name, value in headers:
        if not value.isprintable():
            raise ValueError(f"the value for the {name} header has a control character")
    return headers


def _with_issued(identity: Identity, issued: exec_plugin.Issued) -> Identity:
    route, headers, renew_at = identity.route, identity.headers, math.inf
    if issued.token:
        headers = _sendable([*headers, ("Authorization", f"Bearer {issued.token.strip()}")])
    if issued.client_certificate_data and issued.client_key_data:
        certificate, key = issued.client_certificate_data.encode(), issued.client_key_data.encode()
        route = dataclasses.replace(route, certificate=certificate, key=key)
        tls_context(route)
    if issued.expiration_timestamp:
        now = time.time()
        renew_at = now + _RENEW_AT * (issued.expiration_timestamp.timestamp() - now)
    return Identity(route, headers, renew_at)
