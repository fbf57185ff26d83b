"""What an operator would make of one object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cluster.simulate.objects import Json, Manifest, dig, merged
from workers.config.errors import FieldPath

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True, slots=True)
class Replica:
    """How one pod differs from its template."""

    name: str
    labels: Mapping[str, str]
    controller: tuple[str, str] | None = None
    """The kind and name of the object between the pod and the operator's, if there is one."""
    spec: Json | None = None
    """In place of the template's."""
    gang: str = ""
    """The name of its PodGroup."""


@dataclass(frozen=True, slots=True)
class Role:
    """The pods of one template. They are made on demand, so that a count can be refused first."""

    name: str
    path: FieldPath
    """Of the template."""
    template: Json
    count: int
    replica: Callable[[int], Replica]
    starts_later: bool = False
    """Its pods are made only once others run, or have finished."""
    written_in: Manifest | None = None
    """The object that has the template, if that is another."""


@dataclass(frozen=True, slots=True)
class Plan:
    roles: Sequence[Role]
    group: Json | None = None
    """The spec of each of its PodGroups."""
    volcano: bool = False
    """They have Volcano's format, whatever their spec."""
    group_is_certain: bool = False
    """Otherwise it takes a flag of the operator, which no manifest shows."""
    left_out: Sequence[str] = ()
    """Why the answer may be wrong."""


def alone_in_domain(spec: Json, topology: str | None, label: str, value: str) -> Json:
    """The pods with this value of the label share a domain, and keep out those with another."""
    if not topology:
        return spec

    def term(side: str, *rules: Json) -> Json:
        written = dig(spec, "affinity", side) or {}
        added = {"topologyKey": topology, "labelSelector": {"matchExpressions": list(rules)}}
        return written | {_REQUIRED: [*written.get(_REQUIRED, ()), added]}

    ours = {"key": label, "operator": "In", "values": [value]}
    others = ({"key": label, "operator": "Exists"}, ours | {"operator": "NotIn"})
    affinity = {
        "podAffinity": term("podAffinity", ours),
        "podAntiAffinity": term("podAntiAffinity", *others),
    }
    return merged(spec, affinity=affinity)


def extended(spec: Json, name: str, *more: Json) -> Json:
    """A pod's spec with more items in one of its lists."""
    return spec | {name: [*spec.get(name, ()), *more]} if more else spec


def claim_of_its_own(name: str, claim_spec: Json) -> Json:
    return {"name": name, "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec}}}


def not_simulated(**fields: object) -> list[str]:
    return [f"its {name} is not simulated" for name in stated(**fields)]


def stated(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
