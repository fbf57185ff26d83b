"""One extender's HTTP endpoint, and the reading of its replies."""

import ssl
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from cluster.kube import transport
from workers.config.errors import printable
from workers.framework.extenders import Extender

_REPLY_BYTES = 16 * 2**20  # beyond twice the request's size, since a filter sends its nodes back
_LONGEST_TEXT = 500


class ExtenderError(Exception):
    """A call failed. If it is `in_doubt`, the extender may have acted on it, or may yet."""

    def __init__(self, message: str, *, in_doubt: bool = False) -> None:
        super().__init__(message)
        self.in_doubt = in_doubt


def tls_context(extender: Extender) -> ssl.SSLContext:
    """Raises ExtenderError if a file cannot be read, or is not what it should be."""
    tls = extender.tls
    try:
        route = transport.Route(
            authority=tls.ca_data or _content(tls.ca_file),
            certificate=tls.cert_data or _content(tls.cert_file),
            key=tls.key_data or _content(tls.key_file),
            verify=not tls.insecure,
        )
        context = transport.tls_context(route)
    except (OSError, ValueError) as error:
        raise ExtenderError(f"the tlsConfig of {extender.url_prefix}: {error}") from None
    context.server_name = tls.server_name
    return context


def _content(path: str) -> bytes:
    return Path(path).read_bytes() if path else b""


class ExtenderClient:
    def __init__(self, extender: Extender) -> None:
        self._extender = extender
        self._session: aiohttp.ClientSession | None = None
        self._tls: ssl.SSLContext | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def post(self, verb: str, arguments: object) -> bytes:
        """One attempt. Raises ExtenderError unless the answer is a 200."""
        url, body = f"{self._extender.url_prefix}/{verb}", msgspec.json.encode(arguments)
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # the callers bound their own calls
                timeout=aiohttp.ClientTimeout(total=self._extender.timeout),
                headers={"Content-Type": "application/json"},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        if self._tls is None and url.lower().startswith("https:"):
            self._tls = tls_context(self._extender)
        try:
            async with self._session.post(
                url, data=body, ssl=self._tls or True, allow_redirects=False
            ) as response:
                if (status := response.status) != 200:
                    message = f"failed {verb} with extender at URL {url}, code {status}"
                    raise ExtenderError(message, in_doubt=status >= 500 or status < 300)
                return await _read(response, _REPLY_BYTES + 2 * len(body))
        except transport.FAILURES as error:
            self._tls = None  # its files may have been renewed
            sent = not isinstance(error, aiohttp.ClientConnectorError)
            message = f"calling the extender at {url}: {transport.explain(error)}"
            raise ExtenderError(message, in_doubt=sent) from None


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            message = f"the reply of {response.url} is over the limit of {limit // 2**20} MiB"
            raise ExtenderError(message, in_doubt=True)
    return bytes(body)


class Fields:
    """A JSON object as Go reads it: names match in any case, and null is the same as absent."""

    def __init__(self, raw: bytes | msgspec.Raw) -> None:
        written = decode(raw, dict[str, msgspec.Raw] | None) or {}
        self._by_name = {name.lower(): value for name, value in written.items()}

    def get(self, name: str, kind: Any) -> Any:
        """None if it is absent."""
        return decode(self._by_name.get(name.lower(), b"null"), kind | None)

    def object(self, name: str) -> "Fields":
        return Fields(self._by_name.get(name.lower(), b"null"))

    def objects(self, name: str) -> list["Fields"]:
        return [Fields(item) for item in self.get(name, list[msgspec.Raw]) or ()]


def decode(raw: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ExtenderError(f"the extender's reply is malformed: {error}", in_doubt=True) from None


def quoted(text: str) -> str:
    """An extender's own words, fit for a log line and a pod's status."""
    return printable(text[:_LONGEST_TEXT])
