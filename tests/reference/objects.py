"""A cluster as plain API objects, and the selectors and quantities inside them."""

import re
from collections import defaultdict
from fractions import Fraction
from functools import cache

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"

SUFFIXES = {
    **{s: Fraction(1000) ** n for n, s in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{s + "i": 1024**n for n, s in enumerate("KMGTPE", start=1)},
}


class Cluster:
    """The latest version of each object, by kind and key."""

    def __init__(self, objects=()):
        self.objects = defaultdict(dict)
        for obj in objects:
            self.put(obj)

    def __iter__(self):
        return (obj for kind in list(self.objects) for obj in self.all(kind))

    def put(self, obj):
        self.objects[obj["kind"]][key(obj)] = obj

    def remove(self, obj):
        del self.objects[obj["kind"]][key(obj)]

    def get(self, kind, name, namespace=None):
        return self.objects[kind].get(f"{namespace}/{name}" if namespace else name)

    def all(self, kind):
        return list(self.objects[kind].values())


def dig(obj, path, default=None):
    """The value at a dotted path, or `default` where the path ends early."""
    for step in path.split("."):
        obj = obj.get(step)
        if obj is None:
            return default
    return obj


def name(obj):
    return obj["metadata"]["name"]


def namespace(obj):
    return obj["metadata"].get("namespace")


def key(obj):
    return f"{namespace(obj)}/{name(obj)}" if namespace(obj) else name(obj)


def labels(obj):
    return obj["metadata"].get("labels") or {}


def annotations(obj):
    return obj["metadata"].get("annotations") or {}


def terminating(obj):
    return "deletionTimestamp" in obj["metadata"]


def priority(pod):
    return pod["spec"].get("priority", 0)


def condition(obj, kind):
    return next((c for c in dig(obj, "status.conditions", []) if c["type"] == kind), {})


@cache
def quantity(text):
    number, suffix = re.fullmatch(r"([\d.]+(?:[eE]\d+)?)(\w*)", text).groups()
    value = Fraction(number) * SUFFIXES[suffix]
    return int(value) if value.denominator == 1 else value


def satisfies(requirement, found):
    value, values = found.get(requirement["key"]), requirement.get("values", [])
    match requirement.get("operator", "In"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case operator:
            if not re.fullmatch(r"[+-]?\d+", value or ""):
                return False
            return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])


def selects(selector, found):
    """A label selector: a missing one matches nothing, an empty one everything."""
    return (
        selector is not None
        and selector.get("matchLabels", {}).items() <= found.items()
        and all(satisfies(r, found) for r in selector.get("matchExpressions", []))
    )


def is_empty(selector):
    return selector is not None and not any(selector.values())


def term_selects_node(term, node):
    return (
        any(term.values())
        and all(satisfies(r, labels(node)) for r in term.get("matchExpressions", []))
        and all(satisfies(r, {"metadata.name": name(node)}) for r in term.get("matchFields", []))
    )


def selects_node(selector, node):
    """A node selector, whose terms are alternatives. A missing one admits every node."""
    return selector is None or any(
        term_selects_node(term, node) for term in selector["nodeSelectorTerms"]
    )
