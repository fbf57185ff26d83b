"""Connections to the API server: the `kubernetes` package's transport, with TLS and proxies."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import aiohttp_socks
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from yarl import URL

from cluster.kube.write_pool import WritePool
from workers.runtime.outage import describe

FAILURES = (
    aiohttp.ClientError,
    OSError,
    EOFError,  # a SOCKS proxy hung up
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)
_SOCKS_PORT = 1080
# What has arrived is read in one step of the event loop, and is copied several times on the way.
# With the package's own 2 MiB, each burst that was larger than the last would grow the heap.
_READ_AHEAD = 2**17


@dataclass(frozen=True)
class Route:
    """All that an open connection depends on. The certificates and the key are PEM."""

    authority: bytes = b""  # empty for the system's authorities
    certificate: bytes = b""
    key: bytes = field(default=b"", repr=False)
    verify: bool = True
    server_name: str = ""
    proxy: URL | None = field(default=None, repr=False)


class Transport(RESTClientObject):  # type: ignore[misc]
    def __init__(self, host: str, route: Route) -> None:
        self.route = route
        self._tls = tls_context(route)
        server = URL(host)
        # Proxies, and passwords within the URL, are left to aiohttp.
        plain = route.proxy is None and server.user is None
        self.writes = WritePool(server, self._tls, route.server_name) if plain else None
        configuration = Configuration()
        configuration.client_session_kwargs = {
            "trust_env": False,  # or aiohttp looks for a .netrc on every request
            "cookie_jar": aiohttp.DummyCookieJar(),
            "skip_auto_headers": ("Accept-Encoding",),
            "read_bufsize": _READ_AHEAD,
        }
        configuration.tls_server_name = route.server_name or None
        # The base class builds a TLS context too. This spares it loading the system's authorities.
        if route.verify:
            configuration.ca_cert_data = route.authority.decode("ascii", "ignore") or None
        super().__init__(configuration)
        self.proxy = None if _is_socks(route.proxy) else route.proxy

    async def close(self) -> None:
        if self.writes:
            self.writes.close()
        await super().close()

    async def socket(
        self, url: str, headers: Mapping[str, str], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        pool: aiohttp.ClientSession = self.pool_manager or self._create_pool_manager()
        self.pool_manager: aiohttp.ClientSession | None = pool
        return await pool.ws_connect(
            url,
            protocols=[protocol],
            headers=headers,
            proxy=self.proxy,
            server_hostname=self.route.server_name or None,
        )

    def _create_connector(self) -> aiohttp.TCPConnector:
        # Callers bound their own concurrency, so a Lease write never waits for a connection.
        unlimited = 0
        tls, proxy = self._tls, self.route.proxy
        if proxy is None or not _is_socks(proxy):
            return aiohttp.TCPConnector(limit=unlimited, ssl=tls)
        tls.server_name = self.route.server_name
        return aiohttp_socks.ProxyConnector(
            host=proxy.host or "",
            port=proxy.port or _SOCKS_PORT,
            username=proxy.user,
            password=proxy.password,
            rdns=True,  # as in Go, the proxy resolves the server's name
            limit=unlimited,
            ssl=tls,
        )


def explain(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):  # its text has the proxy's password
        return f"the proxy answered {error.status} {error.message}"
    if isinstance(error, aiohttp_socks.ProxyError | aiohttp_socks.ProxyTimeoutError | EOFError):
        return f"the SOCKS proxy failed: {describe(error)}"
    return "no answer in time" if isinstance(error, TimeoutError) else describe(error)


class _Context(ssl.SSLContext):
    """aiohttp-socks ignores a request's `server_hostname`, so the context can supply it."""

    server_name = ""

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        if self.server_name:
            kwargs["server_hostname"] = self.server_name
        return super().wrap_bio(*args, **kwargs)


def tls_context(route: Route) -> _Context:
    """ValueError if a certificate or the key cannot be used."""
    # Not `create_default_context`: from Python 3.13 it refuses older clusters' CAs, as Go does not.
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if not route.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif route.authority:
            context.load_verify_locations(cadata=route.authority.decode("ascii", "ignore"))
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be an intermediate
        else:
            context.load_default_certs()
    except (ssl.SSLError, ValueError):
        raise ValueError("the certificate authority is not a PEM certificate") from None
    if route.certificate:
        certificate, key = _pipe_holding(route.certificate), _pipe_holding(route.key)
        try:
            context.load_cert_chain(f"/dev/fd/{certificate}", f"/dev/fd/{key}", password="")
        except OSError:
            message = "the client certificate and key are not a matching, unencrypted PEM pair"
            raise ValueError(message) from None
        finally:
            os.close(certificate)
            os.close(key)
    return context


def _pipe_holding(pem: bytes) -> int:
    """`ssl` loads keys only from files, and a key should not be left on a disk."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    os.write(writing, pem)
    os.close(writing)
    return reading


def _is_socks(proxy: URL | None) -> bool:
    return proxy is not None and proxy.scheme.startswith("socks")
