"""Selectors and tolerations, applied to every row of the node table at once."""

from collections.abc import Collection

import numpy as np

from workers.model import NodeSelector, NodeTerm, Requirement, Selector, Taint, Toleration
from workers.state.table import Ints, Mask, NodeTable

HARD_EFFECTS = ("NoSchedule", "NoExecute")


def _meeting(table: NodeTable, requirement: Requirement) -> Mask:
    domains = table.label(requirement.key)
    if requirement.operator in ("Gt", "Lt"):
        accepted = np.array([requirement.accepts(value) for value in domains.code_of])
    else:
        # Only an absent label and the listed values differ from the rest.
        accepted = np.full(domains.size, requirement.operator in ("NotIn", "Exists"))
        for value in (None, *requirement.values):
            if (code := domains.code_of.get(value)) is not None:
                accepted[code] = requirement.accepts(value)
    return accepted.take(domains.codes)


def match_labels(table: NodeTable, selector: Selector) -> Mask:
    mask = np.ones(len(table.infos), np.bool_)
    for requirement in selector.requirements:
        mask &= _meeting(table, requirement)
    return mask


def rows_matching(table: NodeTable, selector: Selector) -> list[int]:
    """`match_labels` as a list, quick for a selector that picks few nodes by a label's value."""
    anchor = next((r for r in selector.requirements if r.operator == "In"), None)
    if anchor is None:
        return list(match_labels(table, selector).nonzero()[0].tolist())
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


def untolerated(
    taints: Collection[Taint], tolerations: Collection[Toleration], effects: Collection[str]
) -> list[Taint]:
    return [t for t in taints if t.effect in effects and not t.tolerated_by(tolerations)]


def count_untolerated(
    table: NodeTable, tolerations: Collection[Toleration], effects: Collection[str]
) -> Ints:
    groups = table.domains("taints", lambda node: node.taints or None)
    counts = [len(untolerated(taints or (), tolerations, effects)) for taints in groups.code_of]
    return np.array(counts, np.int64).take(groups.codes)
