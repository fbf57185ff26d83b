"""Reads the node and pod lists of Alibaba's `cluster-trace-gpu-v2023` as Kubernetes objects."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.errors import InputError
from cluster.lab.sandbox.objects import Object

GPU = "nvidia.com/gpu"
GPU_MODEL = "nvidia.com/gpu.product"
MAX_BYTES = 32 << 20
MAX_AMOUNT = 10**12

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_spec")
_HEADER_WITHIN = 20  # lines: a spreadsheet may have a title above it
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
# Three digits after a separator could be thousands, so "32.000" and "32,000" are both refused.
_AMOUNT = re.compile(r"\+?[0-9]{1,15}([.,]00?)?|[0-9](\.[0-9]{1,15})?[eE]\+?[0-9]{1,2}")


@dataclass(frozen=True)
class _Row:
    where: str
    cells: dict[str, str]

    def refuse(self, column: str, wanted: str) -> InputError:
        return InputError(f"{self.where}: {column} is {self.cells[column][:80]!r}, not {wanted}")

    def amount(self, column: str) -> int:
        text = self.cells[column]
        if _AMOUNT.fullmatch(text):
            amount = Decimal(text.replace(",", "."))
            if amount == int(amount) <= MAX_AMOUNT:
                return int(amount)
        raise self.refuse(column, f"a whole number from 0 to {MAX_AMOUNT} without separators")

    def name(self, column: str) -> str:
        if len(self.cells[column]) > 63 or not _NAME.fullmatch(self.cells[column]):
            raise self.refuse(column, "a name of up to 63 lower-case letters, digits, '-' and '.'")
        return self.cells[column]

    def models(self, column: str) -> list[str]:
        models = [model.strip() for model in self.cells[column].split("|") if model.strip()]
        if not all(map(_LABEL_VALUE.fullmatch, models)):
            raise self.refuse(column, "a GPU model that can be a label's value")
        return list(dict.fromkeys(models))


def read_nodes(path: Path) -> list[Object]:
    return _read(path, _NODE_COLUMNS, _node)


def read_pods(path: Path) -> list[Object]:
    return _read(path, _POD_COLUMNS, _pod)


def _node(row: _Row) -> Object:
    gpus, models = row.amount("gpu"), row.models("model")
    if len(models) > 1:
        raise row.refuse("model", "one GPU model")
    return objects.node(
        row.name("sn"),
        f"{row.amount('cpu_milli')}m",
        f"{row.amount('memory_mib')}Mi",
        labels={GPU_MODEL: models[0]} if models else None,
        resources={GPU: gpus} if gpus else None,
    )


def _pod(row: _Row) -> Object:
    gpus, models = row.amount("num_gpu"), row.models("gpu_spec")
    pod = objects.pod(
        row.name("name"),
        f"{row.amount('cpu_milli')}m",
        f"{row.amount('memory_mib')}Mi",
        resources={GPU: gpus} if gpus else None,
    )
    if models:
        pod["spec"]["affinity"] = objects.node_affinity(GPU_MODEL, *models)
    return pod


def _read(path: Path, columns: tuple[str, ...], build: Callable[[_Row], Object]) -> list[Object]:
    found: dict[str, Object] = {}
    try:
        for row in _rows(path, columns):
            obj = build(row)
            if found.setdefault(obj["metadata"]["name"], obj) is not obj:
                raise row.refuse(columns[0], "unique")
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}") from error
    if not found:
        raise InputError(f"{path} has no rows under its header")
    return list(found.values())


def _rows(path: Path, columns: tuple[str, ...]) -> Iterator[_Row]:
    lines = io.StringIO(_text(path), newline=None).readlines()
    header_line, delimiter, header = _find_header(path, lines, columns)
    # The publisher's lists without GPU models have no gpu_spec column.
    positions = {column: header.index(column) for column in columns if column in header}
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells[0].startswith("#") or _as_header(cells) == header:
            continue
        where = f"{path}, line {header_line + reader.line_num}"
        if any(cells[len(header) :]):
            raise InputError(f"{where}: {len(cells)} fields under a header of {len(header)}")
        cells += [""] * (len(header) - len(cells))
        given = {column: cells[position] for column, position in positions.items()}
        yield _Row(where, dict.fromkeys(columns, "") | given)


def _find_header(
    path: Path, lines: list[str], columns: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the column names."""
    required = [column for column in columns if column != "gpu_spec"]
    missing = required
    for number, line in enumerate(lines[:_HEADER_WITHIN], start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = _as_header(cells)
            missing = min(missing, [c for c in required if c not in header], key=len)
            if missing:
                continue
            if twice := [column for column in columns if header.count(column) > 1]:
                raise InputError(f"{path}, line {number}: two columns are named {twice[0]}")
            return number, delimiter, header
    raise InputError(
        f"{path} has no column {', '.join(missing)} (the node list comes first, then the pod list)"
    )


def _as_header(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    # Every cell that is used must be ASCII, so other bytes matter only where they are refused.
    return data.decode(json.detect_encoding(data), errors="replace")
