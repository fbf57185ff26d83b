"""Label selectors and node selectors."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import Annotated

from msgspec import field

from workers.model.base import Labels, ModelError, Proto, Shape, Value
from workers.model.sharing import share

_INTEGER = re.compile(r"[+-]?0*[0-9]{1,19}")
_SET_OPERATORS = ("In", "NotIn")
_PRESENCE_OPERATORS = ("Exists", "DoesNotExist")


def as_int64(text: str) -> int | None:
    if len(text) > 63 or not _INTEGER.fullmatch(text):
        return None
    number = int(text)
    return number if -(2**63) <= number < 2**63 else None


def is_among(value: str | None, ordered: tuple[str, ...]) -> bool:
    """`in` for a sorted tuple, which stays quick when a selector lists thousands of values."""
    if len(ordered) <= 8 or value is None:
        return value is not None and value in ordered
    position = bisect_left(ordered, value)
    return position < len(ordered) and ordered[position] == value


class Requirement(Value, frozen=True, order=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()
    """Sorted."""

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value, or None for an absent label, meets the requirement."""
        operator = self.operator
        if operator == "In":
            values = self.values
            return value == values[0] if len(values) == 1 else is_among(value, values)
        if operator == "NotIn":
            return not is_among(value, self.values)
        if operator in _PRESENCE_OPERATORS:
            return (value is None) == (operator == "DoesNotExist")
        left, right = as_int64(value or ""), as_int64(self.values[0])
        if left is None or right is None:
            return False
        return left > right if operator == "Gt" else left < right

    def __str__(self) -> str:
        if self.operator == "In" and len(self.values) == 1:
            return f"{self.key}={self.values[0]}"
        values = f" ({', '.join(self.values)})" if self.values else ""
        return f"{self.key} {self.operator}{values}"


class Selector(Value, frozen=True):
    """All of the requirements. With none it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    @classmethod
    def of(cls, labels: Labels, others: Iterable[Requirement] = ()) -> "Selector":
        """In canonical order, so that selectors written differently compare equal."""
        equal = (Requirement(key, "In", (value,)) for key, value in labels.items())
        return share(cls(tuple(sorted({*equal, *others}))))

    def matches(self, labels: Labels) -> bool:
        for requirement in self.requirements:
            if not requirement.accepts(labels.get(requirement.key)):
                return False
        return True

    def __str__(self) -> str:
        return ", ".join(map(str, self.requirements))


EVERYTHING = Selector()
NOTHING = Selector((Requirement("", "In"),))
"""What an absent selector means."""


class NodeTerm(Value, frozen=True):
    labels: Selector = EVERYTHING
    fields: tuple[Requirement, ...] = ()
    """Requirements on metadata.name, the only field that a term may read."""

    def matches(self, name: str, labels: Labels) -> bool:
        return self.labels.matches(labels) and all(rule.accepts(name) for rule in self.fields)


class NodeSelector(Value, frozen=True):
    """Any of the terms. With none it matches nothing."""

    terms: tuple[NodeTerm, ...] = ()

    def matches(self, name: str, labels: Labels) -> bool:
        return any(term.matches(name, labels) for term in self.terms)


class PreferredNodeTerm(Value, frozen=True):
    weight: int
    term: NodeTerm


class NodeAffinity(Value, frozen=True):
    required: NodeSelector | None = None
    preferred: tuple[PreferredNodeTerm, ...] = ()


class RequirementShape(Shape):
    key: Annotated[str, Proto(1)] = ""
    operator: Annotated[str, Proto(2)] = ""
    values: Annotated[tuple[str, ...], Proto(3)] = ()

    def read(self, path: str, *, numeric: bool = False) -> Requirement:
        operator, count = self.operator, len(self.values)
        if operator in _SET_OPERATORS:
            problem = "" if count else "must not be empty"
        elif operator in _PRESENCE_OPERATORS:
            problem = "must be empty" if count else ""
        elif numeric and operator in ("Gt", "Lt"):
            problem = "" if count == 1 else "must have one element"
        else:
            raise ModelError(f"{path}.operator: {operator[:40]!r} is not an operator")
        if problem:
            raise ModelError(f"{path}.values: {problem} for {operator}")
        return Requirement(self.key, operator, tuple(sorted(set(self.values))))


class SelectorShape(Shape):
    match_labels: Annotated[dict[str, str], Proto(1)] = field(default_factory=dict)
    match_expressions: Annotated[tuple[RequirementShape, ...], Proto(2)] = ()


def read_selector(shape: SelectorShape | None, path: str) -> Selector:
    if shape is None:
        return NOTHING
    expressions = enumerate(shape.match_expressions)
    return Selector.of(
        shape.match_labels, [e.read(f"{path}.matchExpressions[{i}]") for i, e in expressions]
    )


class NodeTermShape(Shape):
    match_expressions: Annotated[tuple[RequirementShape, ...], Proto(1)] = ()
    match_fields: Annotated[tuple[RequirementShape, ...], Proto(2)] = ()

    def read(self, path: str) -> NodeTerm:
        if not self.match_expressions and not self.match_fields:
            return NodeTerm(NOTHING)
        labels = [
            expression.read(f"{path}.matchExpressions[{i}]", numeric=True)
            for i, expression in enumerate(self.match_expressions)
        ]
        for i, rule in enumerate(self.match_fields):
            valid = rule.operator in _SET_OPERATORS and len(rule.values) == 1
            if rule.key != "metadata.name" or not valid:
                raise ModelError(
                    f"{path}.matchFields[{i}]: must be metadata.name, In or NotIn, and one value"
                )
        fields = tuple(rule.read(path) for rule in self.match_fields)
        return NodeTerm(Selector.of({}, labels), fields)


class NodeSelectorShape(Shape):
    node_selector_terms: Annotated[tuple[NodeTermShape, ...], Proto(1)] = ()

    def read(self, path: str) -> NodeSelector:
        terms = enumerate(self.node_selector_terms)
        return share(
            NodeSelector(tuple(t.read(f"{path}.nodeSelectorTerms[{i}]") for i, t in terms))
        )


def read_weight(weight: int, path: str) -> int:
    if not 1 <= weight <= 100:
        raise ModelError(f"{path}.weight: must be from 1 to 100")
    return weight


class _PreferredShape(Shape):
    weight: Annotated[int, Proto(1)] = 0
    preference: Annotated[NodeTermShape | None, Proto(2)] = None

    def read(self, path: str) -> PreferredNodeTerm:
        term = (self.preference or NodeTermShape()).read(f"{path}.preference")
        return PreferredNodeTerm(read_weight(self.weight, path), term)


REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinityShape(Shape, rename={"required": REQUIRED, "preferred": PREFERRED}):
    required: Annotated[NodeSelectorShape | None, Proto(1)] = None
    preferred: Annotated[tuple[_PreferredShape, ...], Proto(2)] = ()

    def read(self, path: str) -> NodeAffinity:
        return NodeAffinity(
            self.required.read(f"{path}.{REQUIRED}") if self.required else None,
            tuple(p.read(f"{path}.{PREFERRED}[{i}]") for i, p in enumerate(self.preferred)),
        )
