"""Types for labels, selectors and node affinity, which refuse what the API server refuses.

The model reads a bad selector as matching nothing. In a file it is a mistake, and is reported.
"""

import re
from typing import Annotated, Literal

from msgspec import Meta

from workers.config.validation import NOT_EMPTY, Fields, Positive

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_LONGEST_SUBDOMAIN = 253
_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"

QualifiedName = Annotated[
    str,
    Meta(
        pattern=rf"\A((?=[^/]{{1,{_LONGEST_SUBDOMAIN}}}/){_SUBDOMAIN}/)?{_NAME}\Z",
        description=f"a valid key: after an optional domain and '/', {_NAME_RULE}",
    ),
]
LabelValue = Annotated[
    str, Meta(pattern=rf"\A({_NAME})?\Z", description=f"a valid label value: {_NAME_RULE}")
]
Labels = dict[QualifiedName, LabelValue]
Weight = Annotated[int, Meta(ge=1, le=100)]


def is_subdomain(name: str) -> bool:
    return len(name) <= _LONGEST_SUBDOMAIN and re.fullmatch(_SUBDOMAIN, name) is not None


def _check_values(operator: str, values: tuple[str, ...]) -> None:
    if operator in ("In", "NotIn") and not values:
        raise ValueError(f"{operator} needs at least one value")
    if operator in ("Exists", "DoesNotExist") and values:
        raise ValueError(f"{operator} takes no values")
    if operator in ("Gt", "Lt") and not re.fullmatch(r"[-+]?[0-9]{1,19}", " ".join(values)):
        raise ValueError(f"{operator} needs exactly one value, a whole number")


class LabelRequirement(Fields, frozen=True):
    key: QualifiedName
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_values(self.operator, self.values)


class NodeRequirement(Fields, frozen=True):
    key: QualifiedName
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_values(self.operator, self.values)


class FieldRequirement(Fields, frozen=True):
    key: Literal["metadata.name"]
    operator: Literal["In", "NotIn"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.values) != 1:
            raise ValueError("matchFields needs exactly one value")


class LabelSelector(Fields, frozen=True):
    match_labels: Labels | None = None
    match_expressions: tuple[LabelRequirement, ...] = ()


class NodeSelectorTerm(Fields, frozen=True):
    match_expressions: tuple[NodeRequirement, ...] = ()
    match_fields: tuple[FieldRequirement, ...] = ()


class NodeSelector(Fields, frozen=True):
    node_selector_terms: Annotated[list[NodeSelectorTerm], NOT_EMPTY]


class PreferredTerm(Fields, frozen=True):
    weight: Weight
    preference: NodeSelectorTerm = NodeSelectorTerm()


class NodeAffinity(Fields, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None
    preferred_during_scheduling_ignored_during_execution: tuple[PreferredTerm, ...] = ()


class SpreadConstraint(Fields, frozen=True):
    max_skew: Positive
    topology_key: QualifiedName
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"]
    label_selector: LabelSelector | None = None
    min_domains: Positive | None = None
    node_affinity_policy: Literal["Honor", "Ignore"] | None = None
    node_taints_policy: Literal["Honor", "Ignore"] | None = None
    match_label_keys: tuple[QualifiedName, ...] = ()
