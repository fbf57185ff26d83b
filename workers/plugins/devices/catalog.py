"""What selectors make of the devices on offer.

Devices that a selector cannot tell apart are of one *kind* to it, and share one evaluation. Kinds
are worked out over columns, so a new selector usually costs a few evaluations in any cluster.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from msgspec import structs
from numpy.typing import NDArray

from workers.model.devices import Properties, Reads, TextTest
from workers.plugins.toolkit import overrun

Selectors = tuple[str, ...]
"""Those of a class, then those of a request."""
Codes = NDArray[Any]
"""Small integers, one for each device."""

_UNKNOWN, _PICKED, _MISSED, _FAILED = range(4)
_REMEMBERED_SELECTORS = 128
_FEW_KINDS = 256
_FEW_TESTS = 32
"""Each takes a pass over all devices, and passes that the time limit ends are lost."""


class Miss(NamedTuple):
    """The first selector that does not pick a device."""

    selector: int
    error: str = ""


class Catalog:
    """Devices by position. It only grows, so what is known of a position stays true."""

    def __init__(self) -> None:
        self.devices: list[Properties] = []
        self.nodes: list[str] = []
        """The name of each device's node, which is empty if it may serve several."""
        self._verdicts: LRUCache[str, _Verdicts] = LRUCache(_REMEMBERED_SELECTORS)
        self._columns = _Columns(self.devices)

    def add(self, devices: Iterable[Properties], node: str) -> range:
        start = len(self.devices)
        self.devices += devices
        self.nodes += [node] * (len(self.devices) - start)
        return range(start, len(self.devices))

    def select(self, selectors: Selectors, positions: range) -> list[Miss | None]:
        """For each device, None if every selector picks it."""
        misses: list[Miss | None] = [None] * len(positions)
        for number, selector in enumerate(selectors):
            verdict_on = self._of(selector).on
            for i, position in enumerate(positions):
                if not misses[i] and (verdict := verdict_on(position)) is not True:
                    misses[i] = Miss(number, verdict or "")
        return misses

    def evaluate_all(self, selectors: Selectors) -> bool:
        """False, and unfinished, if that might take long."""
        return all(self._of(selector).evaluate_all() for selector in selectors)

    def known(self, selectors: Selectors) -> Codes:
        """Tells the devices that are picked, missed, failed on, and not evaluated yet."""
        codes = np.full(len(self.devices), _PICKED, np.uint8)
        for selector in selectors:
            own = np.full_like(codes, _UNKNOWN)
            if verdicts := self._verdicts.get(selector):
                own[: len(verdicts)] = verdicts.so_far()
            codes = np.where(codes == _PICKED, own, codes)
        return codes

    def _of(self, selector: str) -> "_Verdicts":
        if (verdicts := self._verdicts.get(selector)) is None:
            verdicts = self._verdicts[selector] = _Verdicts(selector, self.devices)
        if len(verdicts) < len(self.devices):
            verdicts.extend(self._columns.kinds(verdicts.reads, len(verdicts)))
        return verdicts


class _Verdicts:
    """One selector's. It is run on a kind when one of its devices is first asked about."""

    def __init__(self, selector: str, devices: list[Properties]) -> None:
        from workers.cel import evaluation, program  # 60 MB that most clusters never need

        compiled = program.compile_selector(selector)
        self.reads: Reads | None = {} if isinstance(compiled, str) else compiled.reads
        self._is_cheap = isinstance(compiled, str) or compiled.is_cheap
        self._evaluate, self._devices = partial(evaluation.evaluate, selector), devices
        self._kinds: Codes = np.zeros(0, np.uint8)
        self._by_kind = bytearray()
        self._errors: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._kinds)

    def extend(self, kinds: Codes) -> None:
        """By devices that are new to the catalog, whose kinds are numbered from 0."""
        known = len(self._by_kind)
        self._by_kind += bytes(int(kinds.max()) + 1)
        narrowest = np.min_scalar_type(len(self._by_kind))
        self._kinds = np.concatenate((self._kinds, (kinds + known).astype(narrowest)))

    def on(self, position: int) -> bool | str:
        kind = self._kinds.item(position)
        if self._by_kind[kind] == _UNKNOWN:
            overrun.check()
            if isinstance(verdict := self._evaluate(self._devices[position]), str):
                self._by_kind[kind], self._errors[kind] = _FAILED, verdict
            else:
                self._by_kind[kind] = _PICKED if verdict else _MISSED
        return self._by_kind[kind] == _PICKED or self._errors.get(kind, False)

    def evaluate_all(self) -> bool:
        """A selector that might take long is never run on a device that no search has reached."""
        if unknown := self._by_kind.count(_UNKNOWN):
            if unknown > _FEW_KINDS or not self._is_cheap:
                return False
            for position in np.unique(self._kinds, return_index=True)[1].tolist():
                self.on(position)
        return True

    def so_far(self) -> Codes:
        return np.array(self._by_kind, np.uint8).take(self._kinds)


class _Column:
    """What the devices have under some names. A lone string is kept apart from the rest."""

    def __init__(self, names: tuple[str, ...] | None) -> None:
        self.codes, self.texts = array("i"), list[str]()
        self._names = names
        self._code_of: dict[Hashable, int] = {}

    def catch_up(self, devices: list[Properties]) -> None:
        for device in devices[len(self.codes) :]:
            overrun.check()
            part, text = device if self._names is None else device.with_only(self._names), ""
            if len(part.attributes) == 1 and (only := part.attributes[0]).type == "string":
                text = str(only.value)
                part = structs.replace(part, attributes=(structs.replace(only, value=""),))
            self.codes.append(self._code_of.setdefault(part, len(self._code_of)))
            self.texts.append(text)


class _Columns:
    """Pods choose which names are read, so a name that no device has gets no column."""

    def __init__(self, devices: list[Properties]) -> None:
        self._devices = devices
        self._by_names: dict[tuple[str, ...] | None, _Column] = {}
        self._names: set[str] = set()
        self._named = 0
        """How many devices' names are in `_names`."""

    def kinds(self, reads: Reads | None, start: int) -> Codes:
        """Of the devices from that position on."""
        kinds: Codes = np.zeros(len(self._devices) - start, np.int64)
        for codes in self._distinctions(reads, start):
            overrun.check()
            if codes.min() < (most := codes.max()):
                kinds = np.unique(kinds * (int(most) + 1) + codes, return_inverse=True)[1]
        return kinds

    def _distinctions(self, reads: Reads | None, start: int) -> Iterator[Codes]:
        """Devices that agree in all of these are alike to the selector."""
        if reads is None:
            yield from self._told_by(None, None, start)
            return
        yield from self._told_by((), (), start)  # the driver, which any selector may read
        for device in self._devices[self._named :]:
            overrun.check()
            self._names.update(device.names())
            self._named += 1
        has_few_tests = sum(len(tests or ()) for tests in reads.values()) <= _FEW_TESTS
        for name in reads.keys() & self._names:
            yield from self._told_by((name,), reads[name] if has_few_tests else None, start)

    def _told_by(
        self, names: tuple[str, ...] | None, tests: Iterable[TextTest] | None, start: int
    ) -> Iterator[Codes]:
        column = self._by_names.setdefault(names, _Column(names))
        column.catch_up(self._devices)
        yield np.array(column.codes[start:])
        texts = column.texts[start:]
        if tests is None:
            code_of = {text: code for code, text in enumerate(texts)}
            yield np.fromiter(map(code_of.get, texts), np.int64, len(texts))
        for test in tests or ():
            yield np.fromiter(map(test, texts), np.bool_, len(texts))
