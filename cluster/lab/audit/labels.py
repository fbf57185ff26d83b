"""Label selectors and node selectors, in a hashable form."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]
Labels = Mapping[str, str]


class Requirement(NamedTuple):
    key: str
    operator: str
    values: frozenset[str]

    def holds(self, labels: Labels) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        try:
            have, (bound,) = int(value or ""), map(int, self.values)
        except ValueError:
            return False
        return have > bound if self.operator == "Gt" else have < bound


Selector = frozenset[Requirement]


def matches(selector: Selector | None, labels: Labels) -> bool:
    """An empty selector matches everything, and a missing one nothing."""
    return selector is not None and all(part.holds(labels) for part in selector)


def equal_to(labels: Labels) -> Selector:
    return frozenset(Requirement(key, "In", frozenset([value])) for key, value in labels.items())


def requirements(expressions: Iterable[Json] | None) -> Selector:
    return frozenset(
        Requirement(item["key"], item["operator"], frozenset(item.get("values") or ()))
        for item in expressions or ()
    )


def label_selector(spec: Json | None) -> Selector | None:
    if spec is None:
        return None
    return equal_to(spec.get("matchLabels") or {}) | requirements(spec.get("matchExpressions"))


class NodeSelector(NamedTuple):
    terms: tuple[tuple[Selector, Selector], ...]  # on labels, and on the name

    def admits(self, name: str, labels: Labels) -> bool:
        return any(
            matches(on_labels, labels) and matches(on_name, {"metadata.name": name})
            for on_labels, on_name in self.terms
            if on_labels or on_name
        )


def node_selector(spec: Json | None) -> NodeSelector | None:
    if spec is None:
        return None
    return NodeSelector(
        tuple(
            (requirements(term.get("matchExpressions")), requirements(term.get("matchFields")))
            for term in spec.get("nodeSelectorTerms") or ()
        )
    )
