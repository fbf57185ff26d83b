"""Collects the objects in files, folders and standard input."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from cluster.simulate import plugin_kinds, schema
from cluster.simulate.applying import applied
from cluster.simulate.objects import (
    AUTOSCALER,
    DEVICE_API,
    KINDS,
    Inventory,
    Json,
    Manifest,
    Origin,
    is_stored,
    subject,
)
from cluster.simulate.operators import kinds as operators
from cluster.simulate.podless import is_podless
from workers.config import documents, selectors, validation
from workers.config.documents import Document
from workers.config.errors import FieldError, FieldPath, InputError, nearest, quote, shorten, spell

MAX_FILES = 10_000
MAX_TOTAL_BYTES = 1024 * 2**20
STANDARD_INPUT = "-"

_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl", ".ndjson")


def read(
    arguments: Iterable[str],
    inventory: Inventory,
    namespace: str = "default",
    *,
    allow_empty: bool = True,
) -> None:
    """Add every object to `inventory`. As with kubectl apply, a later definition wins."""
    reader = _Reader(inventory, namespace)
    for argument, found in _files(arguments):
        before = reader.objects
        name = "standard input" if argument == STANDARD_INPUT else argument
        if argument == STANDARD_INPUT:
            reader.add_text(documents.read_stream(sys.stdin.buffer, name), name, was_named=True)
        for path in found:
            reader.add_text(documents.read_file(path), str(path), was_named=path == Path(argument))
        if reader.objects == before:
            if not allow_empty:
                raise InputError(f"{name}: holds no objects, so there is nothing to check")
            inventory.note(f"{name}: is empty")
    if reader.unrelated:
        counts = ", ".join(f"{n} {kind}" for kind, n in sorted(reader.unrelated.items()))
        inventory.note(f"not simulated: {counts}")


def paths(arguments: Iterable[str]) -> list[Path]:
    """The files that `read` takes."""
    return [path for _, found in _files(arguments) for path in found]


def _looks_like_kubernetes(value: Any) -> bool:
    if isinstance(value, list):
        return any(_looks_like_kubernetes(item) for item in value)
    return isinstance(value, dict) and ("kind" in value or {"apiVersion", "metadata"} <= set(value))


def _files(arguments: Iterable[str]) -> list[tuple[str, list[Path]]]:
    """Each argument with its files. The limits are checked before any file is read."""
    found = []
    files = size = 0
    for argument in arguments:
        paths: list[Path] = []
        found.append((argument, paths))
        if argument == STANDARD_INPUT:
            continue
        named = Path(argument)
        try:
            for path in _walk(named) if named.is_dir() else [named]:
                paths.append(path)
                files += 1
                size += min(path.stat().st_size, documents.MAX_BYTES)
                if files > MAX_FILES:
                    raise InputError(f"{argument}: more than the limit of {MAX_FILES:,} files")
                if size > MAX_TOTAL_BYTES:
                    limit = MAX_TOTAL_BYTES // 2**20
                    raise InputError(f"{argument}: more than the limit of {limit} MiB in all")
        except OSError as error:
            raise InputError(f"{error.filename or argument}: {error.strerror}") from None
        if not paths:
            raise InputError(f"{argument}: no YAML or JSON files in this folder")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and path.suffix.lower() in _SUFFIXES and path.is_file():
                yield path


class _Reader:
    def __init__(self, inventory: Inventory, namespace: str) -> None:
        self._inventory = inventory
        self._namespace = namespace
        self._positions = count(1)
        self.unrelated: Counter[str] = Counter()
        self.objects = 0

    def add_text(self, text: str, source: str, *, was_named: bool) -> None:
        for document in documents.parse(text, source):
            # A folder may also hold a Chart.yaml or a values.yaml.
            if not was_named and not _looks_like_kubernetes(document.value):
                self._inventory.note(f"{source}: skipped a document with no apiVersion and no kind")
                continue
            for duplicate in document.duplicates:
                self._inventory.note(f"{duplicate}; the last one is used")
            self.add(document, document.value, ())

    def add(self, document: Document, value: Any, within: FieldPath, implied: str = "") -> None:
        """Add an object, or each object of a list. A PodList implies its items' kind."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                if item is not None:
                    self.add(document, item, (*within, index), implied)
            return
        if not isinstance(value, dict):
            fault = FieldError((), f"expected a Kubernetes object, got {quote(value)}")
            raise document.error(fault, within=within)
        metadata = value.get("metadata")
        metadata = metadata if isinstance(metadata, dict) else {}
        kind = value.get("kind") or implied
        named = shorten(kind) if kind and isinstance(kind, str) else "object"
        name = metadata.get("name") or metadata.get("generateName")
        about = subject(named, metadata.get("namespace"), name)
        origin = Origin(about, document, within, position=next(self._positions))
        with origin.blamed():
            if not (kind := validation.check(kind, str, ("kind",))):
                raise FieldError(("kind",), "is required")
            api_version = validation.check(value.get("apiVersion"), str, ("apiVersion",))
            if kind.endswith("List") and ("items" in value or kind == "List"):
                items = value.get("items") or []
                self.add(document, items, (*within, "items"), kind.removesuffix("List"))
                return
            self.objects += 1
            group = api_version.rpartition("/")[0]
            if brought := plugin_kinds.named(self._inventory, api_version, kind):
                self._put(brought.name, value, origin, is_stored(metadata))
            elif operated := operators.named(api_version, kind):
                self._put(operated.name, value, origin, is_stored(metadata))
            elif api_version.startswith("resource.k8s.io/") and api_version != DEVICE_API:
                self._inventory.cannot_check(shorten(kind), origin, f"only {DEVICE_API} is read")
            elif _is_simulated(kind, api_version) or (group, kind) == ("autoscaling", AUTOSCALER):
                self._put(kind, value, origin, is_stored(metadata))
            elif is_podless(kind, group):
                self.unrelated[shorten(kind)] += 1
            else:
                what = shorten(f"{kind}.{group}" if group else kind)
                self._inventory.cannot_check(what, origin, "any pods that it makes are left out")

    def _put(self, kind: str, value: Json, origin: Origin, stored: bool) -> None:
        operated = operators.OPERATOR_KINDS.get(kind)
        body, unknown = schema.check(
            kind, value, operated.spec if operated else None, stored=stored
        )
        for path in unknown[:5]:
            self._inventory.note(f"{origin}: {spell(path)}: unknown field, ignored")
        self._identify(kind, body.setdefault("metadata", {}))
        manifest = Manifest(kind, body, origin)
        if (earlier := self._inventory[kind].get(manifest.key)) is not None:
            manifest = applied(earlier, manifest, self._inventory)
        self._inventory.put(manifest)

    def _identify(self, kind: str, metadata: Json) -> None:
        if not metadata.get("name"):
            if not metadata.get("generateName"):
                raise FieldError(("metadata", "name"), "is required")
            metadata["name"] = f"{metadata['generateName']}{next(self._positions):05}"
        known = KINDS.get(kind) or operators.OPERATOR_KINDS.get(kind)
        # An external plugin's kind gets a namespace, and its reader ignores that if it has none.
        if kind in ("Queue", "Topology") or (known and not known.namespaced):
            metadata.pop("namespace", None)
        elif not metadata.get("namespace"):
            metadata["namespace"] = self._namespace
        for field in ("name", "namespace"):
            if field in metadata and not selectors.is_subdomain(metadata[field]):
                raise FieldError(
                    ("metadata", field),
                    f"{quote(metadata[field])} is not a valid name: at most 253 lowercase letters, "
                    "digits, '-' or '.', with a letter or digit at each end",
                )


def _is_simulated(kind: str, api_version: str) -> bool:
    """Tell our kinds from unrelated ones, such as Knative's Service, and both from mistakes."""
    group = api_version.rpartition("/")[0]
    is_custom = "." in group and not any(k.api_version.startswith(group) for k in KINDS.values())
    if is_custom:
        return False
    if kind not in KINDS:
        if (match := nearest(kind, KINDS, cutoff=0.8)) and not schema.is_builtin(kind):
            raise FieldError(("kind",), f'{quote(kind)} is not a kind; did you mean "{match}"?')
        if not (kind.isascii() and kind.isalnum()):
            raise FieldError(("kind",), f"{quote(kind)} is not a kind: use ASCII letters only")
        return False
    if api_version not in ("", expected := KINDS[kind].api_version):
        raise FieldError(
            ("apiVersion",), f"Kubernetes serves {kind} as {expected}, not {quote(api_version)}"
        )
    return True
