"""Advice for a pod whose nodeSelector or node affinity turns a node away."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from workers.model import Node, NodeSelector, NodeTerm, Pod, Requirement, Selector
from workers.plugins import Mask, NodeTable, Obstacle, Rows
from workers.plugins.advice.typos import is_typo_of_key, value_meant
from workers.plugins.toolkit import PINNED_ELSEWHERE, SLIP, Advice, Floats, match_any, match_term

_HOSTNAME, _NODE_NAME = "kubernetes.io/hostname", "metadata.name"
_DROP = 3.0
"""People mean their selectors: making room on a node that matches is the likelier change."""
_VALUES_NAMED = 5
# How far typos are looked for, so that a huge pod costs little more than a usual one.
_REQUIREMENTS_CHECKED, _VALUES_CHECKED = 4, 4


class SelectorAdvice(Advice):
    def __init__(
        self,
        selector: Selector,
        affinity: NodeSelector | None,
        enforced: NodeSelector | None,
        table: NodeTable,
    ) -> None:
        self._table = table
        self._barred = ~match_any(table, enforced)
        self._live = table.live()
        self._sources: dict[str, tuple[NodeTerm, ...]] = {"the nodeSelector": (NodeTerm(selector),)}
        if affinity is not None:
            self._sources["the node affinity"] = affinity.terms
        self._corrections: dict[Requirement, Requirement | None] = {}
        """What was probably meant, for each requirement that no node meets."""
        self._values_by_key: dict[str, set[str]] = {}
        self._by_term = {
            term: self._term_distances(term) for terms in self._sources.values() for term in terms
        }

    def distances(self, rows: Rows) -> Floats:
        total = np.where(self._barred.take(rows), PINNED_ELSEWHERE, 0.0)
        for terms in self._sources.values():
            if terms:
                total += np.min([self._by_term[term].take(rows) for term in terms], axis=0)
        return total

    def obstacles(self, row: int) -> Iterator[Obstacle]:
        node = self._table.infos[row].node
        if self._barred[row]:
            remedy = "add a node that the profile's addedAffinity allows, or use another profile"
            yield Obstacle("fails the profile's addedAffinity", remedy, PINNED_ELSEWHERE)
        for source, terms in self._sources.items():
            if any(term.matches(node.name, node.labels) for term in terms):
                continue
            term = min(terms, key=lambda term: self._by_term[term][row], default=None)
            if term is None or any(not rule.key for rule in term.labels.requirements):
                yield Obstacle(f"fails {source}, which is empty", f"remove {source}", _DROP)
                continue
            for requirement in _requirements(term):
                if not _meets(node, requirement):
                    yield self._obstacle(node, requirement, source)

    def _obstacle(self, node: Node, rule: Requirement, source: str) -> Obstacle:
        distance, new = _DROP, None
        if (meant := self._corrections.get(rule)) and _meets(node, meant):
            distance, new = SLIP, meant
        elif _is_pin(rule):
            distance = PINNED_ELSEWHERE
        elif rule in self._corrections and rule.operator == "In" and rule.key in node.labels:
            new = Requirement(rule.key, "In", (node.labels[rule.key],))
        if new:
            remedy = f"change {_brief(rule)} to {_brief(new)} in {source}"
        elif _is_pin(rule):
            remedy = f"bring back the node with {_brief(rule)}, or drop that from {source}"
        else:
            remedy = f"drop {_brief(rule)} from {source}"
        detail, edit = f"fails {_brief(rule)} of {source}", partial(_replacing, rule, new)
        return Obstacle(detail, remedy, distance, self._note(rule), edit)

    def _note(self, rule: Requirement) -> str:
        if rule not in self._corrections:
            return ""
        if _is_pin(rule) or not rule.values:
            return f"no node has {_brief(rule)}"
        if not (values := sorted(self._values(rule.key))):
            return f"no node has the label {rule.key}"
        more = len(values) - _VALUES_NAMED
        listed = ", ".join(values[:_VALUES_NAMED]) + (f" and {more} more" if more > 0 else "")
        return f"no node has {_brief(rule)}; the values in use are {listed}"

    def _term_distances(self, term: NodeTerm) -> Floats:
        total = np.zeros(len(self._live))
        for rule in _requirements(term):
            meeting = self._meeting(rule)
            if not meeting.any() and rule not in self._corrections:
                may_check = len(self._corrections) < _REQUIREMENTS_CHECKED
                self._corrections[rule] = self._correct(rule) if may_check else None
            distance = np.where(meeting, 0.0, PINNED_ELSEWHERE if _is_pin(rule) else _DROP)
            if meant := self._corrections.get(rule):
                distance[self._meeting(meant)] = SLIP
            total += distance
        return total

    def _meeting(self, rule: Requirement) -> Mask:
        term = NodeTerm(fields=(rule,)) if rule.key == _NODE_NAME else NodeTerm(Selector((rule,)))
        return match_term(self._table, term) & self._live

    def _correct(self, rule: Requirement) -> Requirement | None:
        if rule.operator == "In":
            known = self._values(rule.key)
            for value in rule.values[:_VALUES_CHECKED]:
                # The names of nodes are often two letters apart.
                if meant := value_meant(value, known, most_letters=1 if _is_pin(rule) else 2):
                    values = (meant if other == value else other for other in rule.values)
                    return Requirement(rule.key, "In", tuple(sorted(values)))
        if rule.key not in self._keys and rule.key != _NODE_NAME:
            for key in self._keys:
                corrected = Requirement(key, rule.operator, rule.values)
                if is_typo_of_key(rule.key, key) and self._meeting(corrected).any():
                    return corrected
        return None

    def _values(self, key: str) -> set[str]:
        if key not in self._values_by_key:
            values = {_value(info.node, key) for info in self._table.infos}
            self._values_by_key[key] = {value for value in values if value}
        return self._values_by_key[key]

    @cached_property
    def _keys(self) -> list[str]:
        return sorted({key for info in self._table.infos for key in info.node.labels})


def _replacing(old: Requirement, new: Requirement | None, pod: Pod) -> Pod:
    def edited(rules: tuple[Requirement, ...]) -> tuple[Requirement, ...]:
        return tuple(filter(None, (new if rule == old else rule for rule in rules)))

    selector, affinity = pod.spec.node_selector, pod.spec.node_affinity
    if affinity.required:
        terms = affinity.required.terms
        terms = tuple(
            NodeTerm(Selector(edited(t.labels.requirements)), edited(t.fields)) for t in terms
        )
        affinity = replace(affinity, required=NodeSelector(terms))
    selector = Selector(edited(selector.requirements))
    return replace(pod, spec=replace(pod.spec, node_selector=selector, node_affinity=affinity))


def _requirements(term: NodeTerm) -> tuple[Requirement, ...]:
    return term.fields + term.labels.requirements


def _value(node: Node, key: str) -> str | None:
    return node.name if key == _NODE_NAME else node.labels.get(key)


def _meets(node: Node, rule: Requirement) -> bool:
    return rule.accepts(_value(node, rule.key))


def _is_pin(rule: Requirement) -> bool:
    return rule.operator == "In" and rule.key in (_HOSTNAME, _NODE_NAME)


def _brief(rule: Requirement) -> str:
    if len(rule.values) <= _VALUES_NAMED:
        return str(rule)
    return str(Requirement(rule.key, rule.operator, (*rule.values[:_VALUES_NAMED], "...")))
