"""Has msgspec check a document against a type, and words what it finds.

YAML leaves a scalar's type open, so `_typed` first reads each one as its field's type. It judges
nothing: a value that it cannot read is left for msgspec to refuse. A type's `Meta` may give a
`description` for messages, and in `extra` its `zero` value and a function to `tidy` its spelling.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, inspect

from workers.config.documents import Unquoted
from workers.config.errors import FieldError, FieldPath, quote, suggest

T = TypeVar("T")
OnUnknown = Callable[[FieldPath, Collection[str]], None]

INT32_MAX = 2**31 - 1
Count = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Meta(ge=1, le=INT32_MAX)]
NOT_EMPTY = Meta(min_length=1)
Duration = Annotated[
    str,
    Meta(
        pattern=r"\A(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h))+)\Z",
        description="a duration like 15s",
    ),
]
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}

# YAML 1.1, as Kubernetes reads it.
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "y"), True) | dict.fromkeys(
    ("false", "no", "off", "n"), False
)
_OCTAL = re.compile(r"[-+]?0o?[0-7]{1,20}")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-fA-F]{1,15}")
_WHOLE = re.compile(r"[-+]?[0-9]{1,19}")
_DECIMAL = re.compile(r"[-+]?([0-9]{1,19}(\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?")

_EXPECTED: dict[type[inspect.Type], str] = {
    inspect.StrType: "text",
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.DateTimeType: "a time like 2025-01-31T12:00:00Z",
    inspect.ListType: "a list",
    inspect.VarTupleType: "a list",
    inspect.DictType: "a mapping",
    inspect.StructType: "a mapping",
}


class Fields(Struct, frozen=True, kw_only=True, rename="camel"):
    """A mapping with fixed field names, spelt as Kubernetes spells them."""


def seconds(duration: str) -> float:
    """Of a valid `Duration`."""
    parts = re.findall(r"([0-9.]+)([^0-9.]+)", duration)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def refuse_unknown(path: FieldPath, known: Collection[str]) -> None:
    raise FieldError(path, f"unknown field; {suggest(str(path[-1]), known)}")


def convert(value: Any, target: type[T]) -> T:
    """`value` as an instance of `target`. Raises FieldError."""
    return msgspec.convert(check(value, target, ()), target)


def check(
    value: Any, target: Any, path: FieldPath = (), unknown: OnUnknown = refuse_unknown
) -> Any:
    """`value` as JSON data that `target` accepts, less its unknown fields. Raises FieldError."""
    typed = _typed(value, _describe(target), path, unknown)
    if fault := _first_fault(typed, target, path):
        raise fault
    return typed


def _typed(value: Any, kind: inspect.Type, path: FieldPath, unknown: OnUnknown) -> Any:
    """As in Go, a null field is absent, and a null in a list or a map is its type's zero."""
    if value is None:
        value = _zero(kind)
    extra = kind.extra if isinstance(kind, inspect.Metadata) else None
    if extra and "tidy" in extra and isinstance(value, str):
        value = extra["tidy"](value)
    kind = _bare(kind)
    if isinstance(kind, inspect.StrType):
        return _text(value) if isinstance(value, str | int) else value
    if isinstance(value, dict):
        if isinstance(kind, inspect.StructType):
            members, result = _members(kind.cls), {}
            for name, item in value.items():
                if name not in members:
                    unknown((*path, name), members)
                elif item is not None:
                    result[name] = _typed(item, members[name], (*path, name), unknown)
            return result
        inner = kind.value_type if isinstance(kind, inspect.DictType) else inspect.AnyType()
        return {_text(k): _typed(v, inner, (*path, k), unknown) for k, v in value.items()}
    if isinstance(value, list):
        inner = kind.item_type if isinstance(kind, inspect.CollectionType) else inspect.AnyType()
        return [_typed(item, inner, (*path, index), unknown) for index, item in enumerate(value)]
    return _scalar(value, kind) if isinstance(value, str) else value


def _scalar(written: str, kind: inspect.Type) -> Any:
    if isinstance(kind, inspect.BoolType):
        return _BOOLEANS.get(written.lower(), _text(written))
    if isinstance(kind, inspect.LiteralType) and written in kind.values:
        return _text(written)
    # Where the type leaves a choice, an unquoted scalar is what it looks like.
    if isinstance(written, Unquoted) or isinstance(kind, inspect.IntType | inspect.FloatType):
        if (number := _number(written)) is not None:
            return number
        if _may_be_boolean(kind) and written.lower() in _BOOLEANS:
            return _BOOLEANS[written.lower()]
    return _text(written)


def _may_be_boolean(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.UnionType):
        return inspect.BoolType() in kind.types
    return isinstance(kind, inspect.AnyType)


def _text(value: str | int) -> str:
    plain = str(value).lower() if isinstance(value, bool) else str(value)
    # JSON can spell half a surrogate pair.
    return plain if plain.isascii() else plain.encode(errors="replace").decode()


def _number(written: str) -> int | float | None:
    digits = written.replace("_", "")
    if isinstance(written, Unquoted) and _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if isinstance(written, Unquoted) and _HEXADECIMAL.fullmatch(digits):
        return int(digits, 16)
    if _WHOLE.fullmatch(digits):
        return int(digits)
    if not _DECIMAL.fullmatch(digits):
        return None
    number = float(digits)
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def _zero(kind: inspect.Type) -> Any:
    match kind:
        case inspect.Metadata(extra={"zero": zero}):
            return zero
        case inspect.Metadata():
            return _zero(kind.type)
        case inspect.StructType() | inspect.DictType():
            return {}
        case inspect.IntType():
            return 0
        case inspect.StrType():
            return ""
    return None


def _bare(kind: inspect.Type) -> inspect.Type:
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    if isinstance(kind, inspect.UnionType) and len(kind.types) == 2 and kind.includes_none:
        return _bare(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
    return kind


@cache
def _describe(target: Any) -> inspect.Type:
    return inspect.type_info(target)


@cache
def _members(struct: Any) -> dict[str, inspect.Type]:
    described = _describe(struct)
    assert isinstance(described, inspect.StructType)
    return {field.encode_name: field.type for field in described.fields}


def _first_fault(value: Any, target: Any, path: FieldPath) -> FieldError | None:
    """msgspec's message leaves out a map's keys, so narrow down to the part that it refuses."""
    try:
        msgspec.convert(value, target)
    except msgspec.ValidationError as error:
        problem = str(error)
    else:
        return None
    target = _without_none(target)
    for step, part, part_type in _parts(value, target):
        if fault := _first_fault(part, part_type, (*path, step)):
            return fault
    kind = _describe(target)
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        for field in kind.fields:
            if field.required and field.encode_name not in value:
                return FieldError((*path, field.encode_name), "is required")
        return FieldError(path, problem)  # from the struct's own __post_init__
    return FieldError(path, _reworded(value, kind) or problem)


def _without_none(target: Any) -> Any:
    if get_origin(target) in (Union, UnionType):
        choices = [choice for choice in get_args(target) if choice is not NoneType]
        if len(choices) == 1:
            return choices[0]
    return target


def _parts(value: Any, target: Any) -> Iterator[tuple[str | int, Any, Any]]:
    """The step to each part of `value`, that part, and the type that it should have."""
    if get_origin(target) is Annotated:
        target = get_args(target)[0]
    kind, arguments = _describe(target), get_args(target)
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        for field in msgspec.structs.fields(target):
            if field.encode_name in value:
                yield field.encode_name, value[field.encode_name], field.type
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict) and arguments:
        for key, item in value.items():
            yield key, key, arguments[0]
            yield key, item, arguments[1]
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list) and arguments:
        for index, item in enumerate(value):
            yield index, item, arguments[0]


def _reworded(value: Any, kind: inspect.Type) -> str | None:
    """The usual faults in a user's terms. A type with a pattern says in words what it allows."""
    match kind, value:
        case inspect.Metadata(extra_json_schema={"description": wanted}), str():
            return f"{quote(value)} is not {wanted}"
        case inspect.Metadata(type=inner), _:
            return _reworded(value, inner)
        case inspect.LiteralType(values=choices), _:
            hint = suggest(str(value), (str(choice) for choice in choices if choice != ""))
            return f"{quote(value)} is not valid; {hint}"
        case inspect.IntType(ge=int(least)), int() if value < least:
            return f"must be at least {least}, not {value}"
        case inspect.IntType(le=int(most)), int() if value > most:
            return f"must be at most {most}, not {value}"
        case (inspect.StrType(min_length=1), "") | (inspect.ListType(min_length=1), []):
            return "is required"
        case (inspect.StrType(), str()) | (inspect.CollectionType(), list()):
            return None
        case inspect.IntType() | inspect.FloatType(), int() if not isinstance(value, bool):
            return None
    expected = _EXPECTED.get(type(kind))
    return f"expected {expected}, got {quote(value)}" if expected else None
