"""Selectors and tolerations, applied to every row of the node table at once."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np

from workers.model import NodeSelector, NodeTerm, Requirement, Selector, Taint, Toleration
from workers.model.selectors import as_int64
from workers.state import overrun
from workers.state.table import Ints, Mask, NodeTable

HARD_EFFECTS = ("NoSchedule", "NoExecute")


def _meeting(table: NodeTable, requirement: Requirement) -> Mask:
    overrun.check()
    operator = requirement.operator
    if not table.may_have(requirement.key):
        return np.full(len(table.infos), requirement.accepts(None))
    domains = table.label(requirement.key)
    if operator in ("Gt", "Lt"):
        return _comparing(table, requirement).take(domains.codes)
    # Only an absent label and the listed values differ from the rest.
    accepted = np.full(domains.size, operator in ("NotIn", "Exists"))
    accepted[0] = requirement.accepts(None)
    for value in requirement.values:
        if (code := domains.code_of.get(value)) is not None:
            accepted[code] = operator == "In"
    return accepted.take(domains.codes)


def _comparing(table: NodeTable, requirement: Requirement) -> Mask:
    """For each of the label's values, whether it is a number on the right side of the bound."""
    bound = as_int64(requirement.values[0])
    is_number, numbers = table.label_numbers(requirement.key)
    if bound is None:
        return np.zeros_like(is_number)
    return is_number & (numbers > bound if requirement.operator == "Gt" else numbers < bound)


def match_labels(table: NodeTable, selector: Selector) -> Mask:
    mask = np.ones(len(table.infos), np.bool_)
    for requirement in selector.requirements:
        mask &= _meeting(table, requirement)
    return mask


def rows_matching(table: NodeTable, selector: Selector) -> list[int]:
    """`match_labels` as a list, quick for a selector that picks few nodes by a label's value."""
    overrun.check()
    anchor = next((r for r in selector.requirements if r.operator == "In"), None)
    if anchor is None:
        return list(match_labels(table, selector).nonzero()[0].tolist())
    if not table.may_have(anchor.key):
        return []
    by_value = table.rows_by_label(anchor.key)
    rows = [row for value in anchor.values for row in by_value.get(value, ())]
    if len(selector.requirements) == 1:
        return rows
    return [row for row in rows if selector.matches(table.infos[row].node.labels)]


def match_term(table: NodeTable, term: NodeTerm) -> Mask:
    mask = match_labels(table, term.labels)
    for field in term.fields:
        named = np.zeros_like(mask)
        if (row := table.row_of.get(field.values[0])) is not None:
            named[row] = True
        mask &= named if field.operator == "In" else ~named
    return mask


def match_any(table: NodeTable, selector: NodeSelector | None) -> Mask:
    """None stands for no restriction."""
    mask = np.full(len(table.infos), selector is None)
    for term in selector.terms if selector else ():
        mask |= match_term(table, term)
    return mask


class _Tolerated:
    """Tolerations as a set, so that a taint costs the same however many there are."""

    def __init__(self, tolerations: tuple[Toleration, ...]) -> None:
        self._by_key: dict[str, set[tuple[str, str | None]]] = {}
        """The effect and the value, which is None for any."""
        self._comparing = [t for t in tolerations if t.operator in ("Gt", "Lt")]
        for toleration in tolerations:
            if toleration.operator in ("", "Equal", "Exists"):
                value = None if toleration.operator == "Exists" else toleration.value
                self._by_key.setdefault(toleration.key, set()).add((toleration.effect, value))

    def __contains__(self, taint: Taint) -> bool:
        for key in (taint.key, ""):
            if tolerated := self._by_key.get(key):
                for effect in (taint.effect, ""):
                    if (effect, None) in tolerated or (effect, taint.value) in tolerated:
                        return True
        return bool(self._comparing) and taint.tolerated_by(self._comparing)


# One pod's tolerations are asked about for node after node.
_tolerated = lru_cache(maxsize=8)(_Tolerated)


def untolerated(
    taints: Collection[Taint], tolerations: tuple[Toleration, ...], effects: Collection[str]
) -> list[Taint]:
    if not taints:
        return []
    tolerated = _tolerated(tolerations)
    return [taint for taint in taints if taint.effect in effects and taint not in tolerated]


def count_untolerated(
    table: NodeTable, tolerations: tuple[Toleration, ...], effects: Collection[str]
) -> Ints:
    groups = table.domains("taints", lambda node: node.taints or None)
    tolerated = _tolerated(tolerations)
    counts = [
        len([taint for taint in taints or () if taint.effect in effects and taint not in tolerated])
        for taints in groups.code_of
    ]
    return np.array(counts, np.int64).take(groups.codes)
