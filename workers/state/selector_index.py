"""From a pod to the selectors that might match it, without looking at the others."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from workers.model import Labels, PodSelector, Selector
from workers.state.containers import SetsByKey

T = TypeVar("T", bound=Hashable)
Label = tuple[str, str] | str | None
"""A key with its value, a key with any value, or None for whatever the labels are."""
_MAX_ENTRIES_PER_NAME = 4


class _NamespacesWith(NamedTuple):
    label: Label


Scope = str | _NamespacesWith
"""One namespace, or all those that have a label."""
_ALL_NAMESPACES = _NamespacesWith(None)


class _Filing(NamedTuple):
    """An item is filed under each of these labels in each of these scopes."""

    scopes: Sequence[Scope]
    labels: Sequence[Label]


def _needed_labels(selector: Selector) -> list[Sequence[Label]]:
    """For each In or Exists requirement, the labels of which a match must have one."""
    needed: list[Sequence[Label]] = []
    for requirement in selector.requirements:
        if requirement.operator == "In":
            needed.append([(requirement.key, value) for value in requirement.values])
        elif requirement.operator == "Exists":
            needed.append([requirement.key])
    # A value tells pods apart better than a key does, so it wins a tie.
    needed.sort(key=lambda labels: any(isinstance(label, str) for label in labels))
    return needed or [[None]]


def _labels_of(labels: Labels) -> tuple[Label, ...]:
    return (None, *labels, *labels.items())


class SelectorIndex(Generic[T]):
    """Its size is proportional to that of the selectors.

    Selectors with a `namespace_selector` need `namespace_labels`.
    """

    def __init__(self, namespace_labels: Callable[[str], Labels] = lambda name: {}) -> None:
        self._namespace_labels = namespace_labels
        self._items: dict[Scope, SetsByKey[Label, T]] = {}
        self._filings: dict[T, _Filing] = {}
        self._wide_scopes = 0
        """How many of the scopes are more than one namespace."""

    def add(self, item: T, selector: PodSelector) -> None:
        scopes: list[Scope] = list(selector.namespaces)
        if selector.namespace_selector is not None:
            scopes += min(
                (
                    list(map(_NamespacesWith, labels))
                    for labels in _needed_labels(selector.namespace_selector)
                ),
                key=lambda wide: sum(self._crowding(_Filing([scope], [None])) for scope in wide),
            )
        choices = _needed_labels(selector.labels)
        labels_listed = sum(map(len, choices))
        if len(scopes) * labels_listed <= _MAX_ENTRIES_PER_NAME * (len(scopes) + labels_listed):
            filings = [_Filing(scopes, labels) for labels in choices]
        else:
            # Every pair of a namespace and a label would be too many, so one of the two must do.
            filings = [_Filing([_ALL_NAMESPACES], labels) for labels in choices]
            filings.append(_Filing(scopes, [None]))
        filing = filings[0] if len(filings) == 1 else min(filings, key=self._crowding)
        if not filing.labels:
            return  # it selects nothing
        self._filings[item] = filing
        for scope in filing.scopes:
            if (by_label := self._items.get(scope)) is None:
                by_label = self._items[scope] = SetsByKey()
                self._wide_scopes += isinstance(scope, _NamespacesWith)
            for label in filing.labels:
                by_label.add(label, item)

    def _crowding(self, filing: _Filing) -> int:
        present = [self._items[scope] for scope in filing.scopes if scope in self._items]
        return sum(len(by_label.get(label, ())) for by_label in present for label in filing.labels)

    def remove(self, item: T) -> None:
        if (filing := self._filings.pop(item, None)) is None:
            return
        for scope in filing.scopes:
            by_label = self._items[scope]
            for label in filing.labels:
                by_label.remove(label, item)
            if not by_label:
                del self._items[scope]
                self._wide_scopes -= isinstance(scope, _NamespacesWith)

    def candidates(self, namespace: str, labels: Labels) -> set[T]:
        found: set[T] = set()
        if not self._items:
            return found
        scopes: list[Scope] = [namespace]
        if self._wide_scopes:
            scopes += map(_NamespacesWith, _labels_of(self._namespace_labels(namespace)))
        for scope in scopes:
            if by_label := self._items.get(scope):
                for label in _labels_of(labels):
                    if label in by_label:
                        found |= by_label[label]
        return found
