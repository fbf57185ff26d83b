"""Reads the model's shapes from protobuf, by the numbers that their fields are marked with.

Python is slow at walking a message, so no part is walked twice. The parts of a message stay bytes,
and what was read from them is kept under those bytes. Replicas differ in a few fields, marked as
their `own`. The library strips those, with all that the shapes do not name, and the rest is known.
"""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Struct, structs

from cluster.kube.decoding import Object
from workers.model.base import Proto
from workers.model.protobuf import define_messages
from workers.model.quantity import Quantity
from workers.model.sharing import MAX_ENTRIES, ByContent, encode

_KEPT_PARTS, _KEPT_TEMPLATES = 2**16, 2**19  # bytes, for each shape
_FEW = 128  # parts of each shape. There are dozens of shapes, and most parts are met only once.
_NOT_UNICODE = re.compile("[\udc80-\udcff]")
_EPOCH = datetime.fromtimestamp(0, UTC)
_FOUR_CENTURIES = 146_097 * 86_400  # after which the calendar repeats
_BASIC = define_messages(
    {"Entry": "1 key bytes, 2 value bytes", "Quantity": "1 text bytes", "Time": "1 seconds int64"}
)

Read = Callable[[Any], Any]


class _Known(ByContent[Any]):
    def __init__(
        self,
        read: Callable[[bytes], Any],
        max_bytes: int = _KEPT_PARTS,
        max_entries: int = MAX_ENTRIES,
    ) -> None:
        super().__init__(max_bytes, max_entries)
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

    def reading(self, read_part: Callable[[type[Struct]], Read], collect: type = list) -> Read:
        if self.container is dict:
            return _MAPS[self.item]
        read: Read = _known_time if self.proto.time else _text
        if self.shape:
            read = read_part(self.shape)
        elif self.item in _SCALARS:
            read = self.item
        # A slice is much quicker to go through than the library's list.
        return (lambda items: collect(map(read, items[:]))) if self.container else read


def _fields_of(shape: type[Struct]) -> list[_Field]:
    return [_Field.of(field) for field in structs.fields(shape)]


def _parser(fields: Iterable[_Field], *, deep: bool = False) -> Callable[[bytes], Any]:
    """In a `deep` one the parts are messages too, but for `own` ones."""
    messages: dict[str, str] = {}

    def declare(fields: Iterable[_Field]) -> str:
        declared = ", ".join(field.declaration(part_of(field)) for field in fields)
        messages[name := f"M{len(messages)}"] = declared
        return name

    def part_of(field: _Field) -> str:
        if deep and field.shape and not field.proto.own:
            return declare(_fields_of(field.shape))
        return ""

    outermost = declare(fields)
    parse: Callable[[bytes], Any] = define_messages(messages)[outermost].FromString
    return parse


class _Walk:
    """From a message to its fields by their names in JSON, with its parts read by `read_part`."""

    def __init__(self, fields: list[_Field], read_part: Callable[[type[Struct]], Read]) -> None:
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


@cache
def _as_shape(shape: type[Struct]) -> Read:
    walk = _Walk(_fields_of(shape), _as_shape)
    return _Known(lambda raw: msgspec.convert(walk(raw), shape), max_entries=_FEW).__getitem__


@cache
def _as_json(shape: type[Struct]) -> Callable[[bytes], Object]:
    return _Walk(_fields_of(shape), _as_json)


class _Section(NamedTuple):
    """An object's metadata, spec or status."""

    name: str
    own: list[tuple[str, Read]]
    template: Read  # from the other fields to a shape without the own ones

    @classmethod
    def of(cls, section: _Field) -> "_Section":
        fields = _fields_of(section.item)
        walk = _Walk(fields, _as_shape)
        blank = {f.encode_name: "" for f in structs.fields(section.item) if f.required}
        known = _Known(
            lambda raw: msgspec.convert(blank | walk(raw), section.item), _KEPT_TEMPLATES
        )
        own = [(f.name, f.reading(_as_shape, tuple)) for f in fields if f.proto.own]
        return cls(section.name, own, known.__getitem__)


class Reader:
    """Reads whole objects. Raises protobuf's DecodeError for bytes that are no message."""

    def __init__(self, shape: type[Struct]) -> None:
        fields = _fields_of(shape)
        self._shape = shape
        self._parse = _parser(fields, deep=True)
        self._sections = [_Section.of(field) for field in fields]

    def read(self, raw: bytes) -> tuple[Any, bytes]:
        """The object's shape, and its likeness, which is all of it but the `own` fields.

        ValueError if a field is not as the shape declares it.
        """
        message = self._parse(raw)
        message.DiscardUnknownFields()
        shapes, likeness = {}, []
        for section, own_fields, template in self._sections:
            part, own = getattr(message, section), {}
            for name, read in own_fields:
                own[name] = read(getattr(part, name))
                part.ClearField(name)
            likeness.append(common := part.SerializeToString())
            shapes[section] = structs.replace(template(common), **own)
        return self._shape(**shapes), encode(likeness)

    def data(self, raw: bytes) -> Object:
        """The JSON form of the shape's fields, whatever their values."""
        return _as_json(self._shape)(raw)


@cache
def reader_of(shape: type[Struct]) -> Reader:
    return Reader(shape)
