"""The functions that Kubernetes adds to CEL.

The runtime has no values of our own types. Quantities and versions travel as tagged bytes in a
canonical form, so that `==` compares them by value. URLs, addresses and networks travel as the
bytes of their text, so that `string()` gives it back, and formats as the bytes of their name.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import re2

from workers.cel import urls
from workers.cel.formats import FORMATS, format_errors
from workers.model.quantity import NANO, parse_quantity

_QUANTITY, _VERSION = b"quantity ", b"semver "
_NUMBER = r"0|[1-9][0-9]*"
_IDENTIFIER = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-({_IDENTIFIER}(?:\.{_IDENTIFIER})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)
_LOOSE_SEMVER = re.compile(r"v?([0-9]+)(?:\.([0-9]+)(?:\.([0-9]+)([-+].*)?)?)?")
_NO_DIGITS = re.compile(r"[-+]?\.?(?:[KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?")
_QUIET = re2.Options()
_QUIET.log_errors = False
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_Network = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def quantity_value(nanos: int) -> bytes:
    return _QUANTITY + str(nanos).encode()


def _quantity(text: str) -> bytes:
    if text and _NO_DIGITS.fullmatch(text):  # Kubernetes reads "Gi" as zero
        return quantity_value(0)
    if text != text.strip():
        raise ValueError(f"{text!r} is not a quantity")
    return quantity_value(parse_quantity(text))


def _nanos(value: bytes | int) -> int:
    if isinstance(value, int):
        return value * NANO
    if not value.startswith(_QUANTITY):
        raise TypeError("no such overload")
    return int(value.removeprefix(_QUANTITY))


def _is_integer(value: bytes) -> bool:
    whole, rest = divmod(_nanos(value), NANO)
    return not rest and -(2**63) <= whole < 2**63


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("cannot convert value to integer")
    return _nanos(value) // NANO


def semver_value(text: str, normalize: bool = False) -> bytes:
    if normalize and (loose := _LOOSE_SEMVER.fullmatch(text)):
        numbers = (str(int(part or 0)) for part in loose.groups()[:3])
        text = ".".join(numbers) + (loose[4] or "")
    if not _SEMVER.fullmatch(text):
        raise ValueError(f"{text!r} is not a semantic version")
    return _VERSION + text.partition("+")[0].encode()


def _precedence(value: bytes) -> tuple[Any, ...]:
    if not value.startswith(_VERSION):
        raise TypeError("no such overload")
    numbers, _, prerelease = value.removeprefix(_VERSION).decode().partition("-")
    identifiers = [
        (False, int(part)) if part.isdigit() else (True, part) for part in prerelease.split(".")
    ]
    return (*map(int, numbers.split(".")), not prerelease, identifiers)


def _compare(left: bytes, right: bytes) -> int:
    rank: Callable[[bytes], Any] = _nanos if left.startswith(_QUANTITY) else _precedence
    return int(rank(left) > rank(right)) - int(rank(left) < rank(right))


def _address(text: bytes | str) -> _Address:
    address = ipaddress.ip_address(text if isinstance(text, str) else text.decode())
    if isinstance(address, ipaddress.IPv6Address) and (address.ipv4_mapped or address.scope_id):
        raise ValueError("IPv4-mapped addresses and zones are not allowed")
    return address


def _network(text: bytes | str) -> _Network:
    address, _, length = (text if isinstance(text, str) else text.decode()).partition("/")
    if not re.fullmatch(_NUMBER, length):
        raise ValueError(f"{text!r} does not end in a prefix length")
    return ipaddress.ip_interface(f"{_address(address)}/{length}")


def _contains_network(outer: bytes, inner: bytes | str) -> bool:
    large, small = _network(outer).network, _network(inner).network
    return small.network_address in large and small.prefixlen >= large.prefixlen


def _is_link_local_multicast(text: bytes) -> bool:
    packed = _address(text).packed
    if len(packed) == 4:
        return packed[:3] == bytes([224, 0, 0])
    return packed[0] == 0xFF and packed[1] & 0x0F == 2


def _is_global_unicast(text: bytes) -> bool:
    ip = _address(text)
    special = ip.is_unspecified or ip.is_loopback or ip.is_multicast or ip.is_link_local
    return not special and text != b"255.255.255.255"


def _matches(text: str, pattern: str) -> Iterator[str]:
    """Go leaves out an empty match that touches the one before it."""
    end = -1
    for match in re2.finditer(pattern, text, _QUIET):
        if match.end() > end:
            yield match.group()
        end = match.end()


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    return list(islice(_matches(text, pattern), limit if limit >= 0 else None))


def _positions(items: list[Any], wanted: Any) -> list[int]:
    def equal(item: Any) -> bool:
        return item == wanted and isinstance(item, bool) == isinstance(wanted, bool)

    return [position for position, item in enumerate(items) if equal(item)] or [-1]


def _includes(values: Any, wanted: Any) -> bool:
    return _positions(values if isinstance(values, list) else [values], wanted) != [-1]


def _merged(entries: dict[Any, Any], more: dict[Any, Any]) -> dict[Any, Any]:
    if repeated := more.keys() & entries.keys():
        raise ValueError(f"insert failed: key {repeated.pop()} already exists")
    return entries | more


def _succeeds(parse: Callable[..., Any]) -> Callable[..., bool]:
    def check(*arguments: Any) -> bool:
        try:
            parse(*arguments)
        except ValueError:
            return False
        return True

    return check


class Function(NamedTuple):
    name: str
    """A method's begins with a dot, and its first parameter is the receiver."""
    parameters: str
    result: str
    call: Callable[..., Any]


FUNCTIONS = (
    Function("quantity", "string", "bytes", _quantity),
    Function("isQuantity", "string", "bool", _succeeds(_quantity)),
    Function(".add", "bytes dyn", "bytes", lambda a, b: quantity_value(_nanos(a) + _nanos(b))),
    Function(".sub", "bytes dyn", "bytes", lambda a, b: quantity_value(_nanos(a) - _nanos(b))),
    Function("sign", "bytes", "int", lambda q: _compare(q, quantity_value(0))),
    Function(".sign", "bytes", "int", lambda q: _compare(q, quantity_value(0))),
    Function(".isInteger", "bytes", "bool", _is_integer),
    Function(".asInteger", "bytes", "int", _as_integer),
    Function(".asApproximateFloat", "bytes", "double", lambda q: _nanos(q) / NANO),
    Function("semver", "string", "bytes", semver_value),
    Function("semver", "string bool", "bytes", semver_value),
    Function("isSemver", "string", "bool", _succeeds(semver_value)),
    Function("isSemver", "string bool", "bool", _succeeds(semver_value)),
    Function(".major", "bytes", "int", lambda v: _precedence(v)[0]),
    Function(".minor", "bytes", "int", lambda v: _precedence(v)[1]),
    Function(".patch", "bytes", "int", lambda v: _precedence(v)[2]),
    Function(".compareTo", "bytes bytes", "int", _compare),
    Function(".isGreaterThan", "bytes bytes", "bool", lambda a, b: _compare(a, b) > 0),
    Function(".isLessThan", "bytes bytes", "bool", lambda a, b: _compare(a, b) < 0),
    Function(".find", "string string", "string", lambda s, p: "".join(_find_all(s, p, limit=1))),
    Function(".findAll", "string string", "list", _find_all),
    Function(".findAll", "string string int", "list", _find_all),
    Function(".isSorted", "list", "bool", lambda items: all(a <= b for a, b in pairwise(items))),
    Function(".sum", "list", "dyn", sum),
    Function(".min", "list", "dyn", min),
    Function(".max", "list", "dyn", max),
    Function(".indexOf", "list dyn", "int", lambda items, item: _positions(items, item)[0]),
    Function(".lastIndexOf", "list dyn", "int", lambda items, item: _positions(items, item)[-1]),
    Function(".includes", "dyn dyn", "bool", _includes),
    Function("url", "string", "bytes", urls.url_value),
    Function("isURL", "string", "bool", urls.is_url),
    Function(".getScheme", "bytes", "string", urls.scheme),
    Function(".getHost", "bytes", "string", urls.host),
    Function(".getHostname", "bytes", "string", urls.hostname),
    Function(".getPort", "bytes", "string", urls.port),
    Function(".getEscapedPath", "bytes", "string", urls.escaped_path),
    Function(".getQuery", "bytes", "dyn", urls.query),
    Function("ip", "string", "bytes", lambda text: str(_address(text)).encode()),
    Function("isIP", "string", "bool", _succeeds(_address)),
    Function("ip.isCanonical", "string", "bool", lambda text: str(_address(text)) == text),
    Function(".family", "bytes", "int", lambda ip: _address(ip).version),
    Function(".isUnspecified", "bytes", "bool", lambda ip: _address(ip).is_unspecified),
    Function(".isLoopback", "bytes", "bool", lambda ip: _address(ip).is_loopback),
    Function(".isLinkLocalUnicast", "bytes", "bool", lambda ip: _address(ip).is_link_local),
    Function(".isLinkLocalMulticast", "bytes", "bool", _is_link_local_multicast),
    Function(".isGlobalUnicast", "bytes", "bool", _is_global_unicast),
    Function("cidr", "string", "bytes", lambda text: str(_network(text)).encode()),
    Function("isCIDR", "string", "bool", _succeeds(_network)),
    Function(".containsIP", "bytes dyn", "bool", lambda n, ip: _address(ip) in _network(n).network),
    Function(".containsCIDR", "bytes dyn", "bool", _contains_network),
    Function(".ip", "bytes", "bytes", lambda n: str(_network(n).ip).encode()),
    Function(".masked", "bytes", "bytes", lambda n: str(_network(n).network).encode()),
    Function(".prefixLength", "bytes", "int", lambda n: _network(n).network.prefixlen),
    *(Function(f"format.{name}", "", "bytes", partial(str.encode, name)) for name in FORMATS),
    # Selectors reach the rest through `rewriting`.
    Function("formatErrors", "bytes string", "list", format_errors),
    Function("formatOrEmpty", "string", "bytes", lambda n: n.encode() if n in FORMATS else b""),
    Function("mapInsert", "map map", "dyn", _merged),
    Function("mapInsert", "map dyn dyn", "dyn", lambda m, key, value: m | {key: value}),
)
