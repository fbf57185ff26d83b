"""Reads YAML and JSON as people save it, within limits. Nothing else in Berth parses a user's file.

Values are built from the parser's events, without recursion and without YAML's constructors, so a
limit stops the work as soon as it is passed and no tag can make an object.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import yaml

from workers.config.errors import FieldError, FieldPath, InputError, quote, spell

MAX_BYTES = 64 * 2**20
MAX_ENTRIES = 5_000_000
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_STANDARD_TAG = re.compile(
    r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|binary|timestamp)"
)
_JSON_GAP = re.compile(r"[ \t\r\n]*")
_MAX_DUPLICATES = 5  # reported for one document
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class Unquoted(str):
    """A scalar written without quotes, kept as written.

    Only the field's type can say whether `1.10` is a number or `no` a boolean, and as a label's
    value neither may turn into 1.1 or False.
    """

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Document:
    source: str
    value: Any
    duplicates: list[str]
    """Keys that were written twice, each with its file and line. The last value was kept."""
    _text: str
    _offset: int = 0  # where `_text` must be parsed from, for a JSON value
    _skip: int = 0  # documents before this one, for YAML

    def error(self, fault: FieldError, subject: str = "", within: FieldPath = ()) -> InputError:
        """Word a fault in the object that lies at `within`, and that `subject` names."""
        parts = [f"{self.source}:{self._line(within + fault.path)}", subject, str(fault)]
        return InputError(": ".join(filter(None, parts)))

    def _line(self, path: FieldPath) -> int:
        """The line of the longest part of `path` that is written out.

        Found by parsing again: one error is cheaper than a position for every value.
        """
        lines_before = self._text.count("\n", 0, self._offset)
        line = 0
        try:
            events = _events(self._text[self._offset :])
            starts = (e for e in events if isinstance(e, yaml.DocumentStartEvent))
            next(islice(starts, self._skip, None))
            value = next(events)
            line = value.start_mark.line
            for step in path:
                found = _descend(events, value, step)
                if found is None:
                    break
                line, value = found
        except yaml.YAMLError:
            pass  # a few things are JSON but not YAML; the nearest line so far will do
        return lines_before + line + 1


def read_file(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_stream(stream: IO[bytes], source: str, limit: int = MAX_BYTES) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{source}: larger than the limit of {limit // 2**20} MiB")
    # Names, labels and quantities are ASCII, so a legacy code page can only garble comments and
    # annotations.
    return data.decode(json.detect_encoding(data), errors="replace")


def parse(text: str, source: str) -> list[Document]:
    """The documents of a YAML stream, or the values of a JSON one. Empty ones are left out."""
    # Files joined by `cat` keep their byte order marks, and DOS editors end one with Ctrl-Z.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")
    # Memory goes by values, not bytes. Real objects reach the size limit before this one.
    if max(text.count("\n"), text.count("\r")) + text.count(",") > MAX_ENTRIES:
        raise InputError(f"{source}: more than the limit of {MAX_ENTRIES:,} lines and commas")
    if not text.lstrip().startswith(("{", "[")):
        return _parse_yaml(text, source)
    try:
        documents = _parse_json(text, source)
    except json.JSONDecodeError as error:
        with suppress(_YamlSyntaxError):  # YAML's flow style opens the same way
            return _parse_yaml(text, source)
        raise InputError(
            f"{source}:{error.lineno}: not valid JSON at column {error.colno}: {error.msg}"
        ) from None
    if any(document.duplicates for document in documents):
        with suppress(_YamlSyntaxError):  # its parser knows their lines
            return _parse_yaml(text, source)
    return documents


class _YamlSyntaxError(InputError):
    pass


def _parse_json(text: str, source: str) -> list[Document]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            repeated.extend(key for key, n in Counter(key for key, _ in pairs).items() if n > 1)
        return result

    decoder = json.JSONDecoder(
        object_pairs_hook=mapping,
        parse_int=Unquoted,
        parse_float=Unquoted,
        parse_constant=Unquoted,
    )
    documents = []
    end = 0
    while gap := _JSON_GAP.match(text, end):
        if (start := gap.end()) == len(text):
            break
        try:
            value, end = decoder.raw_decode(text, start)
            too_deep = _is_too_deep(value)
        except RecursionError:
            too_deep = True
        if too_deep:
            line = text.count("\n", 0, start) + 1
            raise InputError(f"{source}:{line}: {_TOO_DEEP}")
        duplicates = [f"{source}: duplicate key {quote(key)}" for key in repeated[:_MAX_DUPLICATES]]
        repeated.clear()
        if value is not None:
            documents.append(Document(source, value, duplicates, text, _offset=start))
    return documents


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


def _events(text: str) -> Iterator[Any]:
    return iter(_Parser(text).get_event, None)


def _parse_yaml(text: str, source: str) -> list[Document]:
    documents = []
    builder = _Builder(source)
    try:
        events = _events(text)
        starts = (e for e in events if isinstance(e, yaml.DocumentStartEvent))
        for index, _ in enumerate(starts):
            if (value := builder.build(events)) is not None:
                documents.append(Document(source, value, builder.duplicates, text, _skip=index))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except (yaml.YAMLError, UnicodeError):
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f]", text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        raise _YamlSyntaxError(f"{source}:{line}: not text: it holds a control character") from None
    return documents


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> InputError:
    line = error.problem_mark.line if error.problem_mark else 0
    lines = text.split("\n", line + 1)
    written = "".join(lines[line : line + 1])
    problem = " ".join(filter(None, (error.problem, error.context)))
    if "nesting depth" in problem:  # libyaml reads ahead, and has a limit of its own
        return InputError(f"{source}:{line + 1}: {_TOO_DEEP}")
    if written.lstrip(" ").startswith("\t"):
        problem = "YAML is indented with spaces, not tabs"
    elif "\xa0" in "".join(lines[max(0, line - 1) : line + 1]):
        problem = "replace the no-break spaces in this line or the one above with plain ones"
    elif written.startswith("```"):
        problem = "remove the Markdown code fence"
    elif text.lstrip().startswith(("//", "/*")):
        line, problem = 0, "a comment starts with #"
    elif "{{" in written:
        problem += "; if this is a template, render it first"
    return _YamlSyntaxError(f"{source}:{line + 1}: not valid YAML: {problem}")


@dataclass(slots=True)
class _Open:
    """A mapping or list whose end has not been read yet."""

    value: Any
    anchor: str | None
    values_before: int
    height: int = 1
    key: str | None = None


class _Builder:
    """Turns events into values. An alias shares its anchor's value, but counts as a full copy."""

    def __init__(self, source: str) -> None:
        self.duplicates: list[str] = []  # of the latest document
        self._source = source
        self._values = 0
        self._aliased = 0
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size and height

    def build(self, events: Iterator[Any]) -> Any:
        """Read one document's value."""
        self._anchors.clear()
        self.duplicates = []
        while True:
            event = next(events)
            if isinstance(event, yaml.ScalarEvent):
                value, height = self._scalar(event), 0
            elif isinstance(event, yaml.CollectionStartEvent):
                self._begin(event)
                continue
            elif isinstance(event, yaml.AliasEvent):
                value, height = self._alias(event)
            else:
                value, height = self._end(event)
            if not self._open:
                return value
            self._add(value, height, event)

    def _scalar(self, event: Any) -> Any:
        value = event.value
        if event.tag:
            self._check_tag(event)
        if not event.style and event.tag not in ("!", "tag:yaml.org,2002:str"):
            value = None if value in _NULLS else Unquoted(value)
        # A long string is as good as many values to whoever expands an alias of it.
        size = 1 + len(event.value) // 64
        self._values += size
        if event.anchor:
            self._anchors[event.anchor] = (value, size, 0)
        return value

    def _begin(self, event: Any) -> None:
        if event.tag:
            self._check_tag(event)
        if len(self._open) == MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)
        value: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
        self._open.append(_Open(value, event.anchor, self._values))
        self._values += 1

    def _end(self, event: Any) -> tuple[Any, int]:
        done = self._open.pop()
        if isinstance(done.value, dict) and "<<" in done.value:
            for mapping in done.value.pop("<<"):
                if not isinstance(mapping, dict):
                    raise self._error(event, f"<< merges mappings, not {quote(mapping)}")
                for key, value in mapping.items():
                    done.value.setdefault(key, value)
        if done.anchor:
            size = self._values - done.values_before
            self._anchors[done.anchor] = (done.value, size, done.height)
        return done.value, done.height

    def _alias(self, event: Any) -> tuple[Any, int]:
        if event.anchor not in self._anchors:
            raise self._error(event, f"alias {quote(event.anchor)} has no complete anchor above it")
        value, size, height = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise self._error(
                event, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values"
            )
        if len(self._open) + height > MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)
        return value, height

    def _add(self, value: Any, height: int, event: Any) -> None:
        parent = self._open[-1]
        if height >= parent.height:
            parent.height = height + 1
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key == "<<":  # may be written more than once; the first in the list wins
            merged = value if isinstance(value, list) else [value]
            parent.value.setdefault("<<", deque()).extendleft(reversed(merged))
            parent.key = None
        elif parent.key is not None:
            parent.value[parent.key] = value
            parent.key = None
        elif height:
            raise self._error(event, "a key must be text; if this is a template, render it first")
        else:
            parent.key = str(getattr(event, "value", value))
            if parent.key in parent.value and parent.key != "<<":
                self._note_duplicate(event)

    def _note_duplicate(self, event: Any) -> None:
        if len(self.duplicates) < _MAX_DUPLICATES:
            path = tuple(len(o.value) if o.key is None else o.key for o in self._open)
            hint = ' (is a "---" missing?)' if path in (("apiVersion",), ("kind",)) else ""
            self.duplicates.append(str(self._error(event, f"{spell(path)}: duplicate key{hint}")))

    def _check_tag(self, event: Any) -> None:
        if not _STANDARD_TAG.fullmatch(event.tag):
            raise self._error(event, f"the tag {quote(event.tag)} is not supported")

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self._source}:{event.start_mark.line + 1}: {problem}")


def _descend(events: Iterator[Any], start: Any, step: str | int) -> tuple[int, Any] | None:
    """The line and first event of the child `step` of the collection that `start` opened."""
    if not isinstance(start, yaml.CollectionStartEvent):
        return None
    is_mapping = isinstance(start, yaml.MappingStartEvent)
    for index, first in enumerate(events):
        if isinstance(first, yaml.CollectionEndEvent):
            break
        value = next(events) if is_mapping else first
        if step == (getattr(first, "value", None) if is_mapping else index):
            return first.start_mark.line, value
        depth = int(isinstance(value, yaml.CollectionStartEvent))
        while depth:
            inner = next(events)
            depth += isinstance(inner, yaml.CollectionStartEvent)
            depth -= isinstance(inner, yaml.CollectionEndEvent)
    return None
