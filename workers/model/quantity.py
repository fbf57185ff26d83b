"""Resource quantities, read exactly and then bounded so that no later sum can overflow."""

import re
from collections.abc import Mapping
from functools import lru_cache

from workers.model.base import ModelError, share

Quantity = str | int | float

NANO = 10**9
HUGE = 2**61
"""Requests are capped at this and capacities just below it, so a huge request never fits."""

_NUMBER = re.compile(
    r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE]))?"
)
_DECIMAL = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_MAX_LENGTH = 1000


@lru_cache(maxsize=4096, typed=True)
def parse_quantity(quantity: Quantity) -> int:
    """The quantity in billionths, rounded away from zero as Kubernetes does."""
    if isinstance(quantity, int):
        return quantity * NANO
    text = str(quantity).strip()
    if len(text) > _MAX_LENGTH:
        # The API server prints a large exponent as digits. No node is that large.
        if text.isascii() and text.rstrip("kMGTPEi").isdigit() and text[0] != "0":
            return HUGE * NANO
        raise ModelError(f"a quantity may have at most {_MAX_LENGTH} characters")
    match = _NUMBER.fullmatch(text)
    if match is None or not (match[2] or match[3]):
        raise ModelError(f"{text[:40]!r} is not a quantity")
    sign, whole, fraction, exponent, suffix = match.groups("")
    digits = int(whole + fraction) << _BINARY.get(suffix, 0)
    power = 9 - len(fraction) + (int(exponent) if exponent else _DECIMAL.get(suffix, 0))
    # Past these bounds the result is already huge, or already rounds to one billionth.
    power = max(-2 * _MAX_LENGTH, min(power, 40))
    nanos: int = digits * 10**power if power >= 0 else -(-digits // 10**-power)
    return -nanos if sign == "-" else nanos


def amount(quantity: Quantity, path: str) -> int:
    """A quantity that may not be negative, in billionths."""
    try:
        nanos = parse_quantity(quantity)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    if nanos < 0:
        raise ModelError(f"{path}: must not be negative")
    return nanos


def amounts(quantities: Mapping[str, Quantity], path: str) -> dict[str, int]:
    """The resources that the scheduler counts, in billionths."""
    return {
        share(name): amount(quantity, f"{path}.{name}")
        for name, quantity in quantities.items()
        if name in ("cpu", "memory", "ephemeral-storage", "pods") or is_scalar(name)
    }


def units(resource: str, nanos: int) -> int:
    """Millicores for cpu and whole units for the rest, rounded up and capped."""
    return min(HUGE, -(-nanos // (10**6 if resource == "cpu" else NANO)))


def is_scalar(resource: str) -> bool:
    return (
        is_extended(resource)
        or "kubernetes.io/" in resource
        or resource.startswith(("hugepages-", "attachable-volumes-"))
    )


def is_extended(resource: str) -> bool:
    return (
        "/" in resource
        and "kubernetes.io/" not in resource
        and not resource.startswith("requests.")
    )


def format_quantity(resource: str, value: int) -> str:
    """The inverse of `units`, exact and as short as the usual suffixes allow."""
    if resource == "cpu":
        return f"{value}m" if value % 1000 else str(value // 1000)
    if value and (resource.startswith("hugepages-") or resource.endswith(("memory", "storage"))):
        for suffix, bits in reversed(_BINARY.items()):
            if value % (1 << bits) == 0:
                return f"{value >> bits}{suffix}"
        for suffix in "EPTGMk":
            if value % 10 ** _DECIMAL[suffix] == 0:
                return f"{value // 10 ** _DECIMAL[suffix]}{suffix}"
    return str(value)
