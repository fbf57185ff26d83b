"""Checks a document against the shape it should have, and gives its scalars their types.

A shape is a function from a value and its path to a fresh, typed value. It raises FieldError.
"""

import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any

from workers.config.documents import Unquoted
from workers.config.errors import FieldError, FieldPath, quote, suggest

Shape = Callable[[Any, FieldPath], Any]

# YAML 1.1, as Kubernetes reads it.
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(
    ("false", "no", "off", "n"), False
)
_DECIMAL = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")
_OCTAL = re.compile(r"[-+]?0o?[0-7]{1,30}")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-fA-F]{1,30}")


def anything(value: Any, path: FieldPath) -> Any:
    return value


def text(value: Any, path: FieldPath) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int):
        raise FieldError(path, f"expected text, got {quote(value)}")
    plain = str(value)
    if not plain.isascii():
        plain = plain.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
    return plain


def boolean(value: Any, path: FieldPath) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    raise FieldError(path, f"expected true or false, got {quote(value)}")


def number(value: Any, path: FieldPath) -> float:
    if (exact := _exact(value)) is None:
        raise FieldError(path, f"expected a number, got {quote(value)}")
    return float(exact)


def integer(low: int = -(2**63), high: int = 2**63 - 1) -> Shape:
    def check(value: Any, path: FieldPath) -> int:
        exact = _exact(value)
        if exact is None or exact != int(exact):
            raise FieldError(path, f"expected a whole number, got {quote(value)}")
        if exact < low:
            raise FieldError(path, f"must be at least {low}, not {value}")
        if exact > high:
            raise FieldError(path, f"must be at most {high}, not {value}")
        return int(exact)

    return check


def _exact(value: Any) -> Decimal | None:
    if not isinstance(value, str | int | float):
        return None
    written = str(value).replace("_", "")
    if isinstance(value, Unquoted) and _OCTAL.fullmatch(written):
        return Decimal(int(written, 8))
    if isinstance(value, Unquoted) and _HEXADECIMAL.fullmatch(written):
        return Decimal(int(written, 16))
    return Decimal(written) if _DECIMAL.fullmatch(written) else None


def one_of(*choices: str) -> Shape:
    def check(value: Any, path: FieldPath) -> str:
        if (chosen := text(value, path)) not in choices:
            hint = suggest(chosen, filter(None, choices))
            raise FieldError(path, f"{quote(chosen)} is not valid; {hint}")
        return chosen

    return check


def list_of(item: Shape) -> Shape:
    def check(value: Any, path: FieldPath) -> list[Any]:
        if not isinstance(value, list):
            raise FieldError(path, f"expected a list, got {quote(value)}")
        return [item(element, (*path, index)) for index, element in enumerate(value)]

    return check


def map_of(item: Shape, key: Shape = text) -> Shape:
    """Keys of the user's choosing. An entry without a value is the empty string, as in Go."""

    def check(value: Any, path: FieldPath) -> dict[str, Any]:
        return {
            key(name, (*path, name)): item("" if element is None else element, (*path, name))
            for name, element in mapping(value, path).items()
        }

    return check


def mapping(value: Any, path: FieldPath) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FieldError(path, f"expected a mapping, got {quote(value)}")
    return value


def refuse_unknown(path: FieldPath, known: Collection[str]) -> None:
    raise FieldError(path, f"unknown field; {suggest(str(path[-1]), known)}")


def fields(
    known: Mapping[str, Shape],
    required: Collection[str] = (),
    unknown: Callable[[FieldPath, Collection[str]], None] = refuse_unknown,
) -> Shape:
    """A mapping with fixed field names. A null field counts as absent."""

    def check(value: Any, path: FieldPath) -> dict[str, Any]:
        result = {}
        for name, element in mapping(value, path).items():
            if name not in known:
                unknown((*path, name), known)
            elif element is not None:
                result[name] = known[name](element, (*path, name))
        for name in required:
            if result.get(name) in (None, "", []):
                raise FieldError((*path, name), "is required")
        return result

    return check
