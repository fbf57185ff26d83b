"""The affinity terms of placed pods, found from the pod that they select."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from workers.model import AffinityTerm, Labels, PodSelector
from workers.state import overrun
from workers.state.containers import add_count
from workers.state.selector_index import SelectorIndex
from workers.state.table import Ints

_DENSE_FROM = 64
"""A term on one in this many nodes is worth an array."""
_MANY = 64
"""With more terms than this to test for one pod, their sums are kept for the next like it."""
_MAX_KEPT = 64
_MAX_TERMS_TO_FOLLOW = 16
"""A pod with more terms drops the kept sums, which are then made again only where needed."""


class Effect(NamedTuple):
    """What a term does to the pods that it selects."""

    topology_key: str
    anti: bool
    weight: int
    """0 for a required term."""

    @classmethod
    def of(cls, term: AffinityTerm) -> "Effect":
        return cls(term.topology_key, term.anti, term.weight)


@dataclass(eq=False, slots=True)
class PlacedTerms:
    """How many terms with one effect the pods on each row have."""

    effect: Effect
    by_row: dict[int, int] = field(default_factory=dict)
    _array: Ints | None = None

    def add(self, row: int, amount: int) -> None:
        add_count(self.by_row, row, amount)
        if self._array is not None:
            if row < len(self._array) <= 2 * _DENSE_FROM * len(self.by_row):
                self._array[row] += amount
            else:
                self._array = None

    def as_array(self, rows: int) -> Ints | None:
        """`by_row` for a table of that many rows, or None if it holds too few of them."""
        if len(self.by_row) * _DENSE_FROM < max(rows, 8 * _DENSE_FROM):
            return None
        if self._array is None or len(self._array) < rows:
            self._array = np.zeros(rows, np.int64)
            self._array[list(self.by_row)] = list(self.by_row.values())
        return self._array


@dataclass(eq=False, slots=True)
class _KeptSums:
    """The terms that select one kind of pod, summed by effect.

    A term such as `tenant NotIn (a)` selects nearly every pod, and no index can pass over it.
    """

    namespace: str
    labels: Labels
    tests_to_sum: int
    tests_since_read: int = 0
    by_effect: dict[Effect, PlacedTerms] = field(default_factory=dict)

    def add(self, effect: Effect, row: int, amount: int) -> None:
        if (placed := self.by_effect.get(effect)) is None:
            placed = self.by_effect[effect] = PlacedTerms(effect)
        placed.add(row, amount)
        if not placed.by_row:
            del self.by_effect[effect]


class TermIndex:
    def __init__(
        self,
        selects: Callable[[PodSelector, str, Labels], bool],
        namespace_labels: Callable[[str], Labels],
    ) -> None:
        self._selects = selects
        self._placed: dict[AffinityTerm, PlacedTerms] = {}
        self._index: SelectorIndex[AffinityTerm] = SelectorIndex(namespace_labels)
        self._kept: FIFOCache[Hashable, _KeptSums] = FIFOCache(_MAX_KEPT)

    def add(self, terms: tuple[AffinityTerm, ...], row: int, amount: int) -> None:
        for term in terms:
            if (placed := self._placed.get(term)) is None:
                placed = self._placed[term] = PlacedTerms(Effect.of(term))
                self._index.add(term, term.pods)
            placed.add(row, amount)
            if not placed.by_row:
                del self._placed[term]
                self._index.remove(term)
        if len(terms) > _MAX_TERMS_TO_FOLLOW:
            self._kept.clear()
        for key, kept in list(self._kept.items()) if self._kept else ():
            kept.tests_since_read += len(terms)
            if kept.tests_since_read > kept.tests_to_sum:
                del self._kept[key]
                continue
            for term in terms:
                if self._selects(term.pods, kept.namespace, kept.labels):
                    kept.add(Effect.of(term), row, amount)

    def selecting(self, namespace: str, labels: Labels) -> list[PlacedTerms]:
        """The terms that select a pod with this namespace and these labels."""
        if not self._placed:
            return []
        key = (namespace, frozenset(labels.items()))
        if self._kept and (kept := self._kept.get(key)):
            kept.tests_since_read = 0
            return list(kept.by_effect.values())
        candidates = self._index.candidates(namespace, labels)
        found = []
        for term in candidates:
            overrun.check()
            if self._selects(term.pods, namespace, labels):
                found.append(self._placed[term])
        if len(candidates) <= _MANY or len(labels) > _MANY:
            return found
        kept = self._kept[key] = _KeptSums(namespace, labels, tests_to_sum=len(candidates))
        for placed in found:
            for row, count in placed.by_row.items():
                kept.add(placed.effect, row, count)
        return list(kept.by_effect.values())

    def namespace_relabelled(self) -> None:
        self._kept.clear()
