"""The nodes that a flag's value names: by name, by glob, or by kubectl's label selector."""

import re
from fnmatch import fnmatchcase

from cluster.simulate.objects import Inventory
from workers.config.errors import InputError, nearest, quote
from workers.model.selectors import Requirement, Selector

_REQUIREMENT = re.compile(
    r"""\s*(?:
        !\s*(?P<absent>[\w./-]+)
      | (?P<key>[\w./-]+)(?:
            \s*(?P<sign>==|=|!=)\s*(?P<value>[\w.-]*)
          | \s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\)
        )?
    )\s*(?:,|\Z)""",
    re.VERBOSE,
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}


def select(inventory: Inventory, written: str) -> list[str]:
    """Names in order. Raises InputError if there are none."""
    known = inventory["Node"]
    names = [name for name in known if fnmatchcase(name, written)]
    if not names and (selector := _parse(written)):
        names = [name for name, node in known.items() if selector.matches(node.labels)]
    if names:
        return sorted(names)
    labels = {f"{key}={value}" for node in known.values() for key, value in node.labels.items()}
    match = nearest(written, labels if "=" in written else known)
    hint = f'; did you mean "{match}"?' if match else "; give a name, a glob or a label selector"
    raise InputError(f"no node matches {quote(written)}{hint}")


def _parse(written: str) -> Selector | None:
    requirements = []
    position = 0
    while found := _REQUIREMENT.match(written, position):
        if found["absent"]:
            requirements.append(Requirement(found["absent"], "DoesNotExist"))
        elif operator := found["sign"] or found["word"]:
            listed = found["value"] if found["sign"] else found["values"]
            values = tuple(value.strip() for value in listed.split(","))
            requirements.append(Requirement(found["key"], _OPERATORS[operator], values))
        else:
            requirements.append(Requirement(found["key"], "Exists"))
        position = found.end()
    return Selector.of({}, requirements) if requirements and position == len(written) else None
