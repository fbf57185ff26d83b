"""Resource quantities, read exactly and then bounded so that no later sum can overflow."""

import re
from collections.abc import Mapping
from functools import lru_cache

from workers.model.base import ModelError
from workers.model.sharing import share

Quantity = str | int | float

NANO = 10**9
HUGE = 2**61
"""Requests are capped at this and capacities just below it, so a huge request never fits."""

_NUMBER = re.compile(
    r"([+-]?)(?P<whole>[0-9]*)(?:\.(?P<fraction>[0-9]*))?"
    r"(?:[eE]([+-]?)0*([0-9]{1,19})|([KMGTPE]i|[numkMGTPE]))?"
)
_DECIMAL = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_MAX_DIGITS = 1000
_MAX_CACHED_LENGTH = 40


def parse_quantity(quantity: Quantity) -> int:
    """The quantity in billionths, rounded away from zero as Kubernetes does."""
    if isinstance(quantity, int):
        return quantity * NANO
    text = str(quantity)
    return _cached_nanos(text) if len(text) <= _MAX_CACHED_LENGTH else _nanos(text)


def _nanos(text: str) -> int:
    match = _NUMBER.fullmatch(text.strip())
    if match is None or not (match["whole"] or match["fraction"]):
        raise ModelError(f"{text.strip()[:40]!r} is not a quantity")
    sign, whole, fraction, exponent_sign, exponent, suffix = match.groups("")
    power = 9 - len(fraction) + _DECIMAL.get(suffix, 0)
    if exponent:
        # Kubernetes keeps the exponent's low 32 bits, and prints the text as it was written.
        power += (int(exponent_sign + exponent) + 2**31) % 2**32 - 2**31
    significant = (whole + fraction).lstrip("0") or "0"
    if len(significant) > _MAX_DIGITS:
        # Further digits can only decide whether to round up, so one stands for them all.
        significant, rest = significant[:_MAX_DIGITS], significant[_MAX_DIGITS:]
        significant += "1" if rest.strip("0") else "0"
        power += len(rest) - 1
    digits = int(significant) << _BINARY.get(suffix, 0)
    # Past these bounds the result is already huge, or already rounds to one billionth.
    power = max(-2 * _MAX_DIGITS, min(power, 40))
    nanos: int = digits * 10**power if power >= 0 else -(-digits // 10**-power)
    return -nanos if sign == "-" else nanos


_cached_nanos = lru_cache(maxsize=4096)(_nanos)


def amount(quantity: Quantity, path: str, *, validated: bool = True) -> int:
    """A quantity in billionths, never below 0.

    In a field that the API server does not validate, a negative one counts as 0.
    """
    try:
        nanos = parse_quantity(quantity)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    if nanos < 0 and validated:
        raise ModelError(f"{path}: must not be negative")
    return max(nanos, 0)


def amounts(
    quantities: Mapping[str, Quantity], path: str, *, validated: bool = True
) -> dict[str, int]:
    """The resources that the scheduler counts, in billionths."""
    return {
        share(name): amount(quantity, f"{path}.{name}", validated=validated)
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
