"""Pods on nodes, indexed so that the cost of a question depends only on the pods it concerns."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np
from msgspec import Struct

from workers.model import AffinityTerm, Labels, Pod, PodSelector
from workers.model.base import Value
from workers.state.table import Ints, NodeTable

K = TypeVar("K", bound=Hashable)
T = TypeVar("T", bound=Hashable)
Label = tuple[str, str]
_MAX_TALLIES = 256


class Groups(dict[K, set[T]]):
    """Sets by key. A key goes with its last member, so that ever-new keys leave nothing behind."""

    def add(self, key: K, member: T) -> None:
        if (members := self.get(key)) is None:
            self[key] = {member}
        else:
            members.add(member)

    def remove(self, key: K, member: T) -> None:
        if (members := self.get(key)) is not None:
            members.discard(member)
            if not members:
                del self[key]


def bump(counts: dict[K, int], key: K, amount: int) -> None:
    """Add to a count, and drop it at zero."""
    if total := counts.get(key, 0) + amount:
        counts[key] = total
    else:
        counts.pop(key, None)


def _anchors(selector: PodSelector) -> list[list[Label]]:
    """For each In requirement, the labels of which a matching pod must have one."""
    requirements = selector.labels.requirements
    return [[(r.key, value) for value in r.values] for r in requirements if r.operator == "In"]


class SelectorIndex(Generic[T]):
    """Finds the items whose selector might match a pod, without looking at the others."""

    def __init__(self) -> None:
        self._buckets: Groups[tuple[str | None, Label | None], T] = Groups()
        self._filed: dict[T, list[tuple[str | None, Label | None]]] = {}

    def add(self, item: T, selector: PodSelector) -> None:
        scopes = selector.namespaces if selector.namespace_selector is None else (None,)
        choices: list[list[tuple[str | None, Label | None]]] = [
            [(scope, label) for scope in scopes for label in labels]
            for labels in _anchors(selector)
        ]
        choices = choices or [[(scope, None) for scope in scopes]]
        keys = min(choices, key=lambda keys: sum(len(self._buckets.get(k, ())) for k in keys))
        self._filed[item] = keys
        for key in keys:
            self._buckets.add(key, item)

    def remove(self, item: T) -> None:
        for key in self._filed.pop(item, ()):
            self._buckets.remove(key, item)

    def candidates(self, namespace: str, labels: Labels) -> list[T]:
        found: list[T] = []
        if buckets := self._buckets:
            for label in (None, *labels.items()):
                if items := buckets.get((namespace, label)):
                    found += items
                if items := buckets.get((None, label)):
                    found += items
        return found


class Placement(Struct, eq=False, gc=False):
    """A pod that is bound to a node or holds room on it."""

    pod: Pod
    node: str
    row: int


class Census(Value, frozen=True):
    """The pods that match all of these selectors."""

    selectors: tuple[PodSelector, ...]
    with_terminating: bool = True


class PodIndex:
    def __init__(self, table: NodeTable, namespace_labels: Callable[[str], Labels]) -> None:
        self._table = table
        self._namespace_labels = namespace_labels
        self.by_uid: dict[str, Placement] = {}
        self.by_row: Groups[int, Placement] = Groups()
        self.priorities: dict[int, int] = {}
        self._by_label: dict[str, Groups[Label | None, Placement]] = {}
        """By namespace, then by label. None holds all the pods of the namespace."""
        self._tallies: OrderedDict[Census, Ints] = OrderedDict()
        self._tally_index: SelectorIndex[Census] = SelectorIndex()
        self._carriers: dict[AffinityTerm, dict[int, int]] = {}
        self._dense_carriers: dict[AffinityTerm, Ints] = {}
        """For some terms, the same as an array."""
        self._term_index: SelectorIndex[AffinityTerm] = SelectorIndex()

    def add(self, placement: Placement) -> None:
        pod = placement.pod
        self.by_uid[pod.uid] = placement
        self.by_row.add(placement.row, placement)
        if (groups := self._by_label.get(pod.namespace)) is None:
            groups = self._by_label[pod.namespace] = Groups()
        for label in (None, *pod.labels.items()):
            groups.add(label, placement)
        self._count(pod, placement.row, 1)

    def remove(self, placement: Placement) -> None:
        pod = placement.pod
        del self.by_uid[pod.uid]
        self.by_row.remove(placement.row, placement)
        groups = self._by_label[pod.namespace]
        for label in (None, *pod.labels.items()):
            groups.remove(label, placement)
        if not groups:
            del self._by_label[pod.namespace]
        self._count(pod, placement.row, -1)

    def _count(self, pod: Pod, row: int, sign: int) -> None:
        bump(self.priorities, pod.priority, sign)
        for census in self._tally_index.candidates(pod.namespace, pod.labels):
            if self.includes(census, pod):
                self._tally(census)[row] += sign
        for term in pod.spec.affinity_terms:
            if (rows := self._carriers.get(term)) is None:
                rows = self._carriers[term] = {}
                self._term_index.add(term, term.pods)
            bump(rows, row, sign)
            if (dense := self._dense_carriers.get(term)) is not None and row < len(dense):
                dense[row] += sign
            if not rows:
                del self._carriers[term]
                self._dense_carriers.pop(term, None)
                self._term_index.remove(term)

    def on(self, row: int) -> Collection[Placement]:
        return self.by_row.get(row, ())

    def selects(self, selector: PodSelector, namespace: str, labels: Labels) -> bool:
        return selector.labels.matches(labels) and self._covers(selector, namespace)

    def _covers(self, selector: PodSelector, namespace: str) -> bool:
        if namespace in selector.namespaces:
            return True
        accepted = selector.namespace_selector
        return accepted is not None and accepted.matches(self._namespace_labels(namespace))

    def includes(self, census: Census, pod: Pod) -> bool:
        for selector in census.selectors:
            if not self.selects(selector, pod.namespace, pod.labels):
                return False
        return census.with_terminating or not pod.terminating

    def find(self, census: Census) -> Iterator[Placement]:
        first = census.selectors[0]
        anchors = _anchors(first)
        for namespace in self._by_label if first.namespace_selector else first.namespaces:
            groups = self._by_label.get(namespace)
            if groups is None or not self._covers(first, namespace):
                continue
            choices = [[groups[label] for label in labels if label in groups] for labels in anchors]
            choices = choices or [[groups[None]]]
            for group in min(choices, key=lambda sets: sum(map(len, sets))):
                yield from (p for p in group if self.includes(census, p.pod))

    def count(self, census: Census) -> Ints:
        """Matching pods by row. Counted once, then kept up to date while it stays in use."""
        if census in self._tallies:
            self._tallies.move_to_end(census)
        else:
            rows = np.fromiter((placement.row for placement in self.find(census)), np.intp)
            self._tallies[census] = np.bincount(rows).astype(np.int64, copy=False)
            self._tally_index.add(census, census.selectors[0])
            if len(self._tallies) > _MAX_TALLIES:
                self._tally_index.remove(self._tallies.popitem(last=False)[0])
        return self._tally(census)

    def _tally(self, census: Census) -> Ints:
        tally = self._tallies[census]
        if missing := len(self._table.infos) - len(tally):
            tally = self._tallies[census] = np.concatenate((tally, np.zeros(missing, np.int64)))
        return tally

    def namespace_relabelled(self) -> None:
        for census in list(self._tallies):
            if any(selector.namespace_selector for selector in census.selectors):
                del self._tallies[census]
                self._tally_index.remove(census)

    def terms_selecting(self, namespace: str, labels: Labels) -> Iterable[AffinityTerm]:
        """The placed pods' terms that select a pod with this namespace and these labels."""
        candidates = self._term_index.candidates(namespace, labels)
        return [term for term in candidates if self.selects(term.pods, namespace, labels)]

    def count_carriers(self, term: AffinityTerm) -> Ints:
        """By row, how often placed pods have this term."""
        counts = self._dense_carriers.get(term)
        if counts is None or len(counts) < len(self._table.infos):
            if len(self._dense_carriers) >= _MAX_TALLIES:
                self._dense_carriers.clear()
            rows = self._carriers[term]
            counts = self._dense_carriers[term] = np.zeros(len(self._table.infos), np.int64)
            counts[np.fromiter(rows, np.intp, len(rows))] = np.fromiter(rows.values(), np.int64)
        return counts
