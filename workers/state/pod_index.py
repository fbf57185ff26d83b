"""Pods on nodes, indexed so that the cost of a question depends only on the pods it concerns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from cachetools import LRUCache
from msgspec import Struct

from workers.model import Labels, Pod, PodSelector, Requirement
from workers.model.base import Value
from workers.model.selectors import is_among
from workers.state import overrun
from workers.state.containers import SetsByKey, add_count
from workers.state.selector_index import SelectorIndex
from workers.state.table import Change, Ints, NodeTable
from workers.state.term_index import TermIndex

_MAX_KEPT_COUNTS = 256
_ORDINARY_SIZE = 64
"""A selection takes one more place among the kept counts for each this much of its size."""


class Placement(Struct, eq=False, gc=False):
    """A pod that is bound to a node or holds room on it."""

    pod: Pod
    node: str
    row: int
    priority: int
    """As a victim: its own, or its group's."""
    leaving: bool
    """It is terminating, or is about to be evicted."""


class PodSelection(Value, frozen=True):
    """The pods that match all of these selectors."""

    selectors: tuple[PodSelector, ...]
    with_terminating: bool = True

    def requirements(self) -> list[Requirement]:
        """Those on labels of the pod and of its namespace."""
        requirements: list[Requirement] = []
        for selector in self.selectors:
            requirements += selector.labels.requirements
            if selector.namespace_selector:
                requirements += selector.namespace_selector.requirements
        return requirements


@dataclass(eq=False, slots=True)
class _KeptCount:
    """A selection's pods by row, which every placement that might match it must update.

    Once that has cost about as much since the last read as counting again would, it is dropped.
    So no selection burdens later pods with much more work than it took itself.
    """

    selection: PodSelection
    by_row: Ints
    places: int
    cost_per_update: int
    cost_to_count: int
    cost_since_read: int = 0


class _KeptCounts(LRUCache[PodSelection, _KeptCount]):
    def __init__(self, namespace_labels: Callable[[str], Labels]) -> None:
        super().__init__(_MAX_KEPT_COUNTS, attrgetter("places"))
        self.index: SelectorIndex[_KeptCount] = SelectorIndex(namespace_labels)

    def keep(self, kept: _KeptCount) -> None:
        if kept.places <= _MAX_KEPT_COUNTS // 8:
            self[kept.selection] = kept
            self.index.add(kept, kept.selection.selectors[0])

    def drop(self, kept: _KeptCount) -> None:
        del self[kept.selection]
        self.index.remove(kept)

    def popitem(self) -> tuple[PodSelection, _KeptCount]:
        selection, kept = super().popitem()
        self.index.remove(kept)
        return selection, kept


Alternatives = list[set[Placement]]
"""The pods that are in any of these sets."""


class PodIndex:
    def __init__(self, table: NodeTable, namespace_labels: Callable[[str], Labels]) -> None:
        self._table = table
        self._namespace_labels = namespace_labels
        self.by_uid: dict[str, Placement] = {}
        self.clear()

    def clear(self) -> None:
        self.by_uid.clear()
        self.by_row: SetsByKey[int, Placement] = SetsByKey()
        self.priorities: dict[int, int] = {}
        self._by_namespace: SetsByKey[str, Placement] = SetsByKey()
        self._by_label: dict[str, SetsByKey[str, Placement]] = {}
        """By key, then by value."""
        self._terminating: set[Placement] = set()
        self._kept = _KeptCounts(self._namespace_labels)
        self.terms = TermIndex(self.selects, self._namespace_labels)

    def add(self, placement: Placement) -> None:
        pod = placement.pod
        self.by_uid[pod.uid] = placement
        self.by_row.add(placement.row, placement)
        self._by_namespace.add(pod.namespace, placement)
        for key, value in pod.labels.items():
            if (by_value := self._by_label.get(key)) is None:
                by_value = self._by_label[key] = SetsByKey()
            by_value.add(value, placement)
        if pod.terminating:
            self._terminating.add(placement)
        add_count(self.priorities, placement.priority, Change.ADD)
        self._count(pod, placement.row, Change.ADD)

    def remove(self, placement: Placement) -> None:
        pod = placement.pod
        del self.by_uid[pod.uid]
        self.by_row.remove(placement.row, placement)
        self._by_namespace.remove(pod.namespace, placement)
        for key, value in pod.labels.items():
            by_value = self._by_label[key]
            by_value.remove(value, placement)
            if not by_value:
                del self._by_label[key]
        self._terminating.discard(placement)
        add_count(self.priorities, placement.priority, Change.REMOVE)
        self._count(pod, placement.row, Change.REMOVE)

    def _count(self, pod: Pod, row: int, change: Change) -> None:
        for kept in self._kept.index.candidates(pod.namespace, pod.labels):
            kept.cost_since_read += kept.cost_per_update
            if kept.cost_since_read > kept.cost_to_count or row >= len(kept.by_row):
                self._kept.drop(kept)
            elif self.includes(kept.selection, pod):
                kept.by_row[row] += int(change)
        if pod.spec.affinity_terms:
            self.terms.add(pod.spec.affinity_terms, row, int(change))

    def on(self, row: int) -> Collection[Placement]:
        return self.by_row.get(row, ())

    def in_namespace(self, namespace: str) -> Collection[Placement]:
        return self._by_namespace.get(namespace, ())

    def selects(self, selector: PodSelector, namespace: str, labels: Labels) -> bool:
        return selector.labels.matches(labels) and self._covers(selector, namespace)

    def _covers(self, selector: PodSelector, namespace: str) -> bool:
        if selector.namespaces == (namespace,) or is_among(namespace, selector.namespaces):
            return True
        accepted = selector.namespace_selector
        return accepted is not None and accepted.matches(self._namespace_labels(namespace))

    def includes(self, selection: PodSelection, pod: Pod) -> bool:
        for selector in selection.selectors:
            if not self.selects(selector, pod.namespace, pod.labels):
                return False
        return selection.with_terminating or not pod.terminating

    def count(self, selection: PodSelection) -> Ints:
        """Matching pods by row. Do not write to the result, nor keep it past a placement."""
        rows = len(self._table.infos)
        if (kept := self._kept.get(selection)) is not None:
            if len(kept.by_row) < rows:
                kept.by_row = np.pad(kept.by_row, (0, rows - len(kept.by_row)))
            kept.cost_since_read = 0
            return kept.by_row
        found, examined = self._find(selection)
        if not examined:
            return self._table.zeros()  # as quick to find again, so it pushes out no other count
        found_rows = np.fromiter(map(attrgetter("row"), found), np.intp, len(found))
        by_row = np.bincount(found_rows, minlength=rows).astype(np.int64, copy=False)
        requirements = selection.requirements()
        size = sum(1 + len(requirement.values) for requirement in requirements)
        size += sum(len(selector.namespaces) for selector in selection.selectors)
        self._kept.keep(
            _KeptCount(
                selection,
                by_row,
                places=1 + size // _ORDINARY_SIZE,
                # In tests of one requirement. Sets are joined about as fast for two pods.
                cost_per_update=1 + len(requirements),
                cost_to_count=64 + examined // 2,
            )
        )
        return by_row

    def _find(self, selection: PodSelection) -> tuple[set[Placement], int]:
        """The matching pods, and how many it took to look at. Sets do the work, not a loop."""
        overrun.check()
        required: list[Alternatives] = []
        excluded: Alternatives = [] if selection.with_terminating else [self._terminating]
        for selector in selection.selectors:
            for requirement in selector.labels.requirements:
                labelled = self._labelled(requirement)
                if requirement.operator in ("NotIn", "DoesNotExist"):
                    excluded += labelled
                elif labelled:
                    required.append(labelled)
                else:
                    return set(), 0
        required += map(self._in_namespaces, selection.selectors)
        required.sort(key=lambda alternatives: sum(map(len, alternatives)))
        found = set[Placement]().union(*required[0])
        examined = len(found)
        for alternatives in required[1:]:
            if sum(map(len, alternatives)) < len(self.by_uid):
                found = set[Placement]().union(*map(found.intersection, alternatives))
        for pods in excluded:
            found -= pods if len(pods) < len(found) else found & pods
        return found, examined

    def _labelled(self, requirement: Requirement) -> Alternatives:
        """The pods that have the requirement's key, with one of its values if it lists any."""
        by_value = self._by_label.get(requirement.key)
        if by_value is None:
            return []
        if requirement.operator in ("Exists", "DoesNotExist"):
            return list(by_value.values())
        return [by_value[value] for value in requirement.values if value in by_value]

    def _in_namespaces(self, selector: PodSelector) -> Alternatives:
        pods = self._by_namespace
        if selector.namespace_selector is None:
            return [pods[name] for name in selector.namespaces if name in pods]
        return [pods[name] for name in pods if self._covers(selector, name)]

    def namespace_relabelled(self) -> None:
        self.terms.namespace_relabelled()
        for selection in list(self._kept):
            if any(selector.namespace_selector for selector in selection.selectors):
                self._kept.drop(self._kept[selection])
