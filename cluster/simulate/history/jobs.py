"""Reads a history: a CSV file with one row a job, as programs and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from workers.config import documents
from workers.config.errors import InputError, nearest, quote
from workers.model import ModelError, parse_quantity
from workers.model.quantity import units

MAX_JOBS = 1_000_000
_REQUIRED = ("submit_s", "duration_s", "gpus", "team")
_COLUMNS = (*_REQUIRED, "cpu", "memory", "priority", "limit_s")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows
_MOST_SECONDS = 10**10  # room for Unix times, but not for milliseconds
_LONGEST_RUN = 10**9 - 1
_MOST_PRIORITY = 10**9  # as for a PriorityClass of one's own
_NO_QUANTITY = "is not a quantity, such as 4, 500m or 64Gi"
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?([0-9]+|[1-9][0-9]{{0,2}}([{group}' \u00a0\u202f\u2019][0-9]{{3}})+|(?=[{mark}]\d))"
        rf"([{mark}][0-9]+)?([eE][-+]?[0-9]{{1,2}})?"
    )
    for mark, group in (".,", ",.")
}
"""By decimal mark."""


class Job(NamedTuple):
    """Its amounts are those of all its pods together."""

    line: int
    submit: float
    duration: float
    gpus: int
    team: str
    cpu: int = 0
    """In millicores."""
    memory: int = 0
    priority: int | None = None
    limit: int = 0


class _BadValue(ValueError):
    """The rest of a sentence that begins with the value."""


def read(path: Path, note: Callable[[str], None]) -> list[Job]:
    """In the file's order."""
    text = documents.read_file(path)
    delimiter, header_line, header = _find_header(text, path)
    names = [_column_name(cell) for cell in header]
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise InputError(f"{path}:{header_line}: there are two columns {repeated[0]}")
    for cell, name in zip(header, names, strict=True):
        if name and name not in _COLUMNS:
            meant = nearest(name, set(_COLUMNS) - set(names))
            hint = f'; did you mean "{meant}"?' if meant else ""
            note(f"{path}: the column {quote(cell)} is ignored{hint}")

    rows: list[tuple[int, dict[str, str]]] = []
    for line, cells in _rows(text, delimiter, path, certain=True):
        if line <= header_line or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{path}:{line}: {len(cells)} values for {len(header)} columns")
        if len(rows) == MAX_JOBS:
            raise InputError(f"{path}: more than the limit of {MAX_JOBS:,} jobs")
        rows.append((line, {n: c for n, c in zip(names, cells, strict=False) if n in _COLUMNS}))
    if not rows:
        raise InputError(f"{path}: there are no jobs below the header")
    marks = _decimal_marks([row for _, row in rows], delimiter)
    return [_Row(path, line, row, marks).job() for line, row in rows]


def _rows(
    text: str, delimiter: str, path: Path, *, certain: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins. Empty rows and comments are left out.

    Unless the delimiter is `certain`, a quotation mark may only seem to be left open.
    """
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from io.StringIO(text, newline=None)
        ended = True

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if ended and certain:  # its last cell has swallowed all later rows
                raise InputError(f"{path}:{line}: a quotation mark is never closed")
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}") from None


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The first row that names most columns, by any delimiter. A title may stand above it."""

    def missing(cells: list[str]) -> list[str]:
        names = set(map(_column_name, cells))
        return [name for name in _REQUIRED if name not in names]

    candidates = (
        (delimiter, line, cells)
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(text, delimiter, path), _HEADER_WITHIN)
    )
    best = min(candidates, key=lambda each: (len(missing(each[2])), each[1]), default=None)
    if best is None or len(lacking := missing(best[2])) == len(_REQUIRED):
        raise InputError(f"{path}: no header names the columns {', '.join(_REQUIRED)}")
    if lacking:
        raise InputError(f"{path}:{best[1]}: the header lacks {', '.join(lacking)}")
    return best


def _decimal_marks(rows: list[dict[str, str]], delimiter: str) -> str:
    """Both, if no number in the file tells whether 1,234 is about one or about a thousand."""
    for row in rows:
        for name, cell in row.items():
            if name != "team" and not cell.isdecimal():
                marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
                if len(marks) == 1:
                    return marks[0]
    return "." if delimiter == "," else ".,"


class _Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, str]
    marks: str

    def job(self) -> Job:
        values: dict[str, object] = {}
        for name in _COLUMNS:
            if not (cell := self.cells.get(name)):
                if name in _REQUIRED:
                    raise InputError(f"{self.path}:{self.line}: {name} is empty")
                continue
            try:
                values[name.removesuffix("_s")] = self._value(name, cell)
            except _BadValue as problem:
                where = f"{self.path}:{self.line}"
                raise InputError(f"{where}: {name}: {quote(cell)} {problem}") from None
        return Job(self.line, **values)  # type: ignore[arg-type]

    def _value(self, column: str, cell: str) -> object:
        match column:
            case "team":
                if not _NAMESPACE.fullmatch(cell.lower()):
                    raise _BadValue("is no namespace: use up to 63 of a-z, 0-9 and inner hyphens")
                return cell.lower()  # spreadsheets capitalise, and no namespace does
            case "submit_s":
                return float(self._number(cell, 0, _MOST_SECONDS))
            case "duration_s":
                return float(self._number(cell, 0, _LONGEST_RUN))
            case "limit_s":
                return math.ceil(self._number(cell, 0, _LONGEST_RUN))
            case "gpus":
                return self._whole(cell, 0, 10**6)
            case "priority":
                return self._whole(cell, -(2**31), _MOST_PRIORITY)
        amount = self._quantity(column, cell)
        if column == "memory" and 0 < amount < 2**20:
            raise _BadValue("is under a mebibyte: give a unit, as in 64Gi")
        return amount

    def _number(self, cell: str, least: int, most: int) -> Decimal:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        readings = {
            Decimal(re.sub(rf"[^-+0-9eE{mark}]", "", cell).replace(",", "."))
            for mark in self.marks
            if _NUMBERS[mark].fullmatch(cell)
        }
        if len(readings) > 1:
            one, other = sorted(readings)
            raise _BadValue(f"could be {one} or {other}: save it with no thousands separator")
        if not readings:
            if any(pattern.fullmatch(cell) for pattern in _NUMBERS.values()):
                raise _BadValue(f'does not have the decimal mark of other rows, "{self.marks}"')
            raise _BadValue("is not a number")
        if not least <= (number := readings.pop()) <= most:
            raise _BadValue(f"must be from {least:,} to {most:,}")
        return number

    def _whole(self, cell: str, least: int, most: int) -> int:
        if (number := self._number(cell, least, most)) % 1:
            raise _BadValue("is not a whole number")
        return int(number)

    def _quantity(self, resource: str, cell: str) -> int:
        digits = cell.rstrip("mkKMGTPi")
        if not re.search(r"[0-9] ?$", digits):
            raise _BadValue(_NO_QUANTITY)
        try:
            number = self._number(digits.strip(), 0, 2**62)
            return units(resource, parse_quantity(f"{number:f}{cell.removeprefix(digits)}"))
        except ModelError:
            raise _BadValue(_NO_QUANTITY) from None
