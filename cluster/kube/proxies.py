"""Which proxy leads to the API server, by the rules of kubectl and Go.

Python's own rules differ: they know no CIDR ranges, which is how platforms exempt the service
network, and they prefer the lower-case variables.
"""

import ipaddress
from collections.abc import Mapping

from yarl import URL

_SCHEMES = ("http", "https", "socks5", "socks5h")


def proxy_for(server: URL, proxy_url: str, environ: Mapping[str, str]) -> URL | None:
    """`proxy_url` is the kubeconfig's, which overrides every variable. ValueError if unusable."""
    if proxy_url:
        return _parse(proxy_url, "proxy-url")
    name = f"{server.scheme.upper()}_PROXY"
    value = environ.get(name) or environ.get(name.lower())
    exempt = environ.get("NO_PROXY") or environ.get("no_proxy") or ""
    host = server.raw_host or ""
    if not value or _is_loopback(host):
        return None
    if any(_covers(entry.strip().lower(), host, server.port) for entry in exempt.split(",")):
        return None
    return _parse(value if "://" in value else f"http://{value}", name)


def _parse(text: str, source: str) -> URL:
    """The error does not quote the URL, which may hold a password."""
    try:
        url = URL(text)
    except ValueError:
        raise ValueError(f"{source} is not a valid URL") from None
    if url.scheme not in _SCHEMES or not url.host:
        raise ValueError(f"{source} must be an http://, https:// or socks5:// URL")
    return url


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _covers(entry: str, host: str, port: int | None) -> bool:
    """Whether one entry of NO_PROXY exempts the server. A malformed entry exempts nothing."""
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        try:
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if ":" in entry and not _address(entry):
        entry, _, only_port = entry.rpartition(":")
        if only_port not in ("", str(port)):
            return False
    if address:
        return address == _address(entry.strip("[]"))
    if entry.startswith((".", "*.")):  # the subdomains alone
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))
