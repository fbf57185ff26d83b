"""Reads the model's shapes from protobuf, by the numbers that their fields are marked with.

Python is slow at walking a message, so no part is walked twice. The parts of a message stay bytes,
and what was read from them is kept under those bytes. Replicas differ in a few fields, marked as
their `own`. The library strips those, with all that the shapes do not name, and the rest is known.
"""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Struct, structs

from cluster.kube.decoding import Object
from workers.model.base import Proto
from workers.model.protobuf import define_messages
from workers.model.quantity import Quantity
from workers.model.sharing import ByContent

_KEPT_PARTS, _KEPT_TEMPLATES = 2**16, 2**19  # bytes, for each shape
_NOT_UNICODE = re.compile("[\udc80-\udcff]")
_EPOCH = datetime.fromtimestamp(0, UTC)
_FOUR_CENTURIES = 146_097 * 86_400  # after which the calendar repeats
_BASIC = define_messages(
    {"Entry": "1 key bytes, 2 value bytes", "Quantity": "1 text bytes", "Time": "1 seconds int64"}
)

Read = Callable[[Any], Any]


class _Known(ByContent[Any]):
    def __init__(self, read: Callable[[bytes], Any]) -> None:
        super().__init__(_KEPT_PARTS)
        self._read = read

    def __missing__(self, raw: bytes) -> Any:
        return self.put(raw, self._read(raw))


def _text(raw: bytes) -> str:
    """As in the server's JSON, each byte that is not UTF-8 becomes U+FFFD."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return _NOT_UNICODE.sub("\N{REPLACEMENT CHARACTER}", raw.decode(errors="surrogateescape"))


def _time(raw: bytes) -> str:
    """As in the server's JSON, even for the years that `datetime` cannot hold."""
    if not raw:
        return ""
    eras, seconds = divmod(_BASIC["Time"].FromString(raw).seconds, _FOUR_CENTURIES)
    moment = _EPOCH + timedelta(seconds=seconds)
    year = moment.year + 400 * eras
    return f"{'-' if year < 0 else ''}{abs(year):04}{moment.isoformat()[4:19]}Z"


def _quantity(raw: bytes) -> str:
    return _text(_BASIC["Quantity"].FromString(raw).text)


def _map_of(read_value: Read) -> Read:
    def read_entry(raw: bytes) -> tuple[str, str]:
        entry = _BASIC["Entry"].FromString(raw)
        return _text(entry.key), read_value(entry.value)

    known = _Known(read_entry).__getitem__
    return lambda entries: dict(map(known, entries[:]))


_known_time = _Known(_time).__getitem__
_MAPS = {str: _map_of(_text), Quantity: _map_of(_quantity)}
_SCALARS: dict[type, str] = {int: "int64", bool: "bool"}


class _Field(NamedTuple):
    name: str
    json_name: str
    proto: Proto
    item: Any  # its type, or that of its items
    container: Any

    @classmethod
    def of(cls, field: structs.FieldInfo) -> "_Field":
        declared, *marks = get_args(field.type)
        if isinstance(declared, UnionType):
            (declared,) = set(get_args(declared)) - {NoneType}
        container, item = get_origin(declared), declared
        if container in (tuple, frozenset, dict):
            item = get_args(declared)[container is dict]
        else:
            container = None
        return cls(field.name, field.encode_name, marks[-1], item, container)

    @property
    def shape(self) -> type[Struct] | None:
        return self.item if isinstance(self.item, type) and issubclass(self.item, Struct) else None

    def declaration(self, message: str = "") -> str:
        kind = message or _SCALARS.get(self.item, "bytes")
        return f"{self.proto.number} {self.name} {'*' if self.container else ''}{kind}"

    def reading(self, read_part: Callable[["Reader"], Read], collect: type = list) -> Read:
        if self.container is dict:
            return _MAPS[self.item]
        read: Read = _known_time if self.proto.time else _text
        if self.shape:
            read = read_part(reader_of(self.shape))
        elif self.item in _SCALARS:
            read = self.item
        # A slice is much quicker to go through than the library's list.
        return (lambda items: collect(map(read, items[:]))) if self.container else read


def _fields_of(shape: type[Struct]) -> list[_Field]:
    return [_Field.of(field) for field in structs.fields(shape)]


def _parser(fields: Iterable[_Field], *, deep: bool = False) -> Callable[[bytes], Any]:
    """In a `deep` one the parts are messages too, but for the items of an `own` list."""
    messages: dict[str, str] = {}

    def declare(fields: Iterable[_Field]) -> str:
        declared = ", ".join(field.declaration(part_of(field)) for field in fields)
        messages[name := f"M{len(messages)}"] = declared
        return name

    def part_of(field: _Field) -> str:
        if deep and field.shape and not (field.proto.own and field.container):
            return declare(_fields_of(field.shape))
        return ""

    outermost = declare(fields)
    parse: Callable[[bytes], Any] = define_messages(messages)[outermost].FromString
    return parse


class _Walk:
    """From a message to its fields by their names in JSON, with its parts read by `read_part`."""

    def __init__(self, fields: list[_Field], read_part: Callable[["Reader"], Read]) -> None:
        direct = [field for field in fields if not field.proto.inline_in]
        self._readings = {f.proto.number: (f.json_name, f.reading(read_part)) for f in direct}
        if inlined := [field for field in fields if field.proto.inline_in]:
            (number,) = {field.proto.inline_in for field in inlined}
            inner = [field._replace(proto=Proto(field.proto.number)) for field in inlined]
            self._readings[number] = ("", _Walk(inner, read_part))
            direct.append(_Field("inline", "", Proto(number), bytes, None))
        self._parse = _parser(direct)

    def __call__(self, raw: bytes) -> Object:
        found: Object = {}
        for field, value in self._parse(raw).ListFields():
            name, read = self._readings[field.number]
            if name:
                found[name] = read(value)
            else:
                found |= read(value)
        return found


class Reader:
    """Raises protobuf's DecodeError for bytes that are no message."""

    def __init__(self, shape: type[Struct]) -> None:
        self._shape = shape
        self._fields = _fields_of(shape)
        self._walk = _Walk(self._fields, lambda part: part._known)
        self._known = _Known(lambda raw: msgspec.convert(self._walk(raw), shape)).__getitem__
        self._templates: ByContent[Struct] = ByContent(_KEPT_TEMPLATES)
        own = [field for field in self._fields if field.proto.own]
        self._json_names = {field.name: field.json_name for field in own}
        self._own = [(field.name, self._own_reading(field)) for field in own]

    def read(self, raw: bytes) -> tuple[Any, bytes]:
        """A whole object's shape, and its likeness: all of it but the `own` fields of its parts.

        ValueError if a field is not as the shape declares it.
        """
        message = self._parse(raw)
        message.DiscardUnknownFields()
        parts = {name: read(getattr(message, name)) for name, read in self._own}
        return self._shape(**parts), message.SerializeToString()

    @cached_property
    def data(self) -> Callable[[bytes], Object]:
        """Gives the JSON form of the shape's fields, whatever their values."""
        return _Walk(self._fields, lambda part: part.data)

    @cached_property
    def _parse(self) -> Callable[[bytes], Any]:
        return _parser(self._fields, deep=True)

    @staticmethod
    def _own_reading(field: _Field) -> Read:
        return field.reading(
            lambda part: part._known if field.container else part._read_part, tuple
        )

    def _read_part(self, message: Any) -> Struct:
        own = {}
        for name, read in self._own:
            own[name] = read(getattr(message, name))
            message.ClearField(name)
        common = message.SerializeToString()
        if (template := self._templates.get(common)) is not None:
            return structs.replace(template, **own)
        data = self._walk(common) | {self._json_names[name]: own[name] for name in own}
        return self._templates.put(common, msgspec.convert(data, self._shape))


@cache
def reader_of(shape: type[Struct]) -> Reader:
    return Reader(shape)
