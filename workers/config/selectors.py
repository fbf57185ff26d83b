"""Shapes for labels, selectors and node affinity, refusing what the API server refuses.

The model reads a bad selector as matching nothing. In a file it is a mistake, and is reported.
"""

import re
from typing import Any

from workers.config.errors import FieldError, FieldPath, quote
from workers.config.shapes import Shape, fields, integer, list_of, map_of, one_of, text

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_LABEL_NAME = re.compile(_NAME)
_LONGEST_SUBDOMAIN = 253
_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


def is_subdomain(name: str) -> bool:
    return len(name) <= _LONGEST_SUBDOMAIN and _SUBDOMAIN.fullmatch(name) is not None


def qualified_name(value: Any, path: FieldPath) -> str:
    key = text(value, path)
    prefix, slash, name = key.rpartition("/")
    if not _LABEL_NAME.fullmatch(name) or (slash and not is_subdomain(prefix)):
        raise FieldError(
            path, f"{quote(key)} is not a valid key: after an optional domain and '/', {_NAME_RULE}"
        )
    return key


def label_value(value: Any, path: FieldPath) -> str:
    label = text(value, path)
    if label and not _LABEL_NAME.fullmatch(label):
        raise FieldError(path, f"{quote(label)} is not a valid label value: {_NAME_RULE}")
    return label


def _requirement(key: Shape, *operators: str) -> Shape:
    written = fields(
        {"key": key, "operator": one_of(*operators), "values": list_of(text)},
        required=("key", "operator"),
    )

    def check(value: Any, path: FieldPath) -> Any:
        requirement = written(value, path)
        operator, values = requirement["operator"], requirement.get("values", [])
        if operator in ("In", "NotIn") and not values:
            raise FieldError((*path, "values"), f"{operator} needs at least one value")
        if operator in ("Exists", "DoesNotExist") and values:
            raise FieldError((*path, "values"), f"{operator} takes no values")
        if operator in ("Gt", "Lt"):
            if len(values) != 1:
                raise FieldError((*path, "values"), f"{operator} needs exactly one value")
            integer()(values[0], (*path, "values", 0))
        if key is _FIELD_KEY and len(values) != 1:
            raise FieldError((*path, "values"), "matchFields needs exactly one value")
        return requirement

    return check


_FIELD_KEY = one_of("metadata.name")
_SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")

labels = map_of(label_value, key=qualified_name)
label_selector = fields(
    {
        "matchLabels": labels,
        "matchExpressions": list_of(_requirement(qualified_name, *_SET_OPERATORS)),
    }
)
node_selector_term = fields(
    {
        "matchExpressions": list_of(_requirement(qualified_name, *_SET_OPERATORS, "Gt", "Lt")),
        "matchFields": list_of(_requirement(_FIELD_KEY, "In", "NotIn")),
    }
)
node_affinity = fields(
    {
        "requiredDuringSchedulingIgnoredDuringExecution": fields(
            {"nodeSelectorTerms": list_of(node_selector_term)}, required=("nodeSelectorTerms",)
        ),
        "preferredDuringSchedulingIgnoredDuringExecution": list_of(
            fields(
                {"weight": integer(1, 100), "preference": node_selector_term},
                required=("weight", "preference"),
            )
        ),
    }
)
spread_constraint = fields(
    {
        "maxSkew": integer(1, 2**31 - 1),
        "topologyKey": qualified_name,
        "whenUnsatisfiable": one_of("DoNotSchedule", "ScheduleAnyway"),
        "labelSelector": label_selector,
        "minDomains": integer(1, 2**31 - 1),
        "nodeAffinityPolicy": one_of("Honor", "Ignore"),
        "nodeTaintsPolicy": one_of("Honor", "Ignore"),
        "matchLabelKeys": list_of(qualified_name),
    },
    required=("maxSkew", "topologyKey", "whenUnsatisfiable"),
)
