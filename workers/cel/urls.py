"""URLs as Go reads them: more strictly than Python, and with hosts and ports left as written."""

import re
from urllib.parse import parse_qs, quote, unquote_to_bytes, urlsplit

_FORBIDDEN = re.compile(r"^ |[\x00-\x1f\x7f]|^[^?]*%(?![0-9A-Fa-f]{2})")
_HOST = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<name>[^ \\^`{|}]*?))(?::(?P<port>[0-9]*))?")
_ESCAPED_PATH = re.compile(r"[-\w.~!$&'()*+,;=:@/\[\]%]*", re.ASCII)


def url_value(text: str) -> bytes:
    if not is_url(text):
        raise ValueError(f"{text!r} is neither an absolute URL nor an absolute path")
    return text.encode()


def is_url(text: str) -> bool:
    try:
        absolute = urlsplit(text).scheme or text.startswith("/") or text == "*"
    except ValueError:
        return False
    if not absolute or _FORBIDDEN.search(text):
        return False
    authority = host(text.encode())
    ends_well = re.search(r"(?:^[^:]*|\]|:[0-9]*)\Z", authority)
    return bool(ends_well and _HOST.fullmatch(authority))


def scheme(url: bytes) -> str:
    return urlsplit(url.decode()).scheme


def host(url: bytes) -> str:
    return urlsplit(url.decode()).netloc.rpartition("@")[2]


def hostname(url: bytes) -> str:
    return _host_parts(url)["bracketed"] or _host_parts(url)["name"]


def port(url: bytes) -> str:
    return _host_parts(url)["port"]


def _host_parts(url: bytes) -> dict[str, str]:
    if not (match := _HOST.fullmatch(host(url))):
        raise TypeError("no such overload")
    return match.groupdict("")


def escaped_path(url: bytes) -> str:
    parts = urlsplit(url.decode())
    if parts.scheme and not parts.path.startswith("/"):  # such as mailto:
        return ""
    if _ESCAPED_PATH.fullmatch(parts.path):
        return parts.path
    return quote(unquote_to_bytes(parts.path), "/$&+,:;=@")


def query(url: bytes) -> dict[str, list[str]]:
    pairs = [pair for pair in urlsplit(url.decode()).query.split("&") if ";" not in pair]
    return parse_qs("&".join(pairs), keep_blank_values=True)
