"""A pod's rules about other pods: affinity terms and topology spread constraints."""

from typing import Annotated, Literal

from msgspec import Meta

from workers.model.base import ModelError, Proto, Shape, Value
from workers.model.selectors import (
    PREFERRED,
    REQUIRED,
    NodeAffinityShape,
    Selector,
    SelectorShape,
    read_selector,
    read_weight,
)
from workers.model.sharing import share

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class PodSelector(Value, frozen=True):
    """Pods with certain labels, in the listed namespaces or in those that a selector accepts."""

    labels: Selector
    namespaces: tuple[str, ...]
    """Sorted."""
    namespace_selector: Selector | None = None


class AffinityTerm(Value, frozen=True):
    pods: PodSelector
    topology_key: str
    anti: bool
    weight: int
    """0 for a required term."""


class SpreadConstraint(Value, frozen=True):
    topology_key: str
    max_skew: int
    hard: bool
    selector: Selector
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    honor_affinity: bool = True
    honor_taints: bool = False


class _TermShape(Shape):
    label_selector: Annotated[SelectorShape | None, Proto(1)] = None
    namespaces: Annotated[tuple[str, ...], Proto(2)] = ()
    namespace_selector: Annotated[SelectorShape | None, Proto(4)] = None
    topology_key: Annotated[str, Proto(3)] = ""

    def read(self, path: str, namespace: str, anti: bool, weight: int) -> AffinityTerm:
        if not self.topology_key:
            raise ModelError(f"{path}.topologyKey: must not be empty")
        labels = read_selector(self.label_selector, f"{path}.labelSelector")
        listed = tuple(sorted(set(self.namespaces)))
        if self.namespace_selector is None:
            pods = PodSelector(labels, listed or (namespace,))
        else:
            selector = read_selector(self.namespace_selector, f"{path}.namespaceSelector")
            pods = PodSelector(labels, listed, selector)
        return share(AffinityTerm(pods, self.topology_key, anti, weight))


class _WeightedTermShape(Shape, kw_only=True):
    weight: Annotated[int, Proto(1)] = 0
    pod_affinity_term: Annotated[_TermShape, Proto(2)]


class _TermsShape(Shape, rename={"required": REQUIRED, "preferred": PREFERRED}):
    required: Annotated[tuple[_TermShape, ...], Proto(1)] = ()
    preferred: Annotated[tuple[_WeightedTermShape, ...], Proto(2)] = ()

    def read(self, path: str, namespace: str, *, anti: bool) -> list[AffinityTerm]:
        terms = [
            term.read(f"{path}.{REQUIRED}[{i}]", namespace, anti, 0)
            for i, term in enumerate(self.required)
        ]
        for i, item in enumerate(self.preferred):
            at = f"{path}.{PREFERRED}[{i}]"
            weight = read_weight(item.weight, at)
            terms.append(
                item.pod_affinity_term.read(f"{at}.podAffinityTerm", namespace, anti, weight)
            )
        return terms


class AffinityShape(Shape):
    node_affinity: Annotated[NodeAffinityShape | None, Proto(1)] = None
    pod_affinity: Annotated[_TermsShape | None, Proto(2)] = None
    pod_anti_affinity: Annotated[_TermsShape | None, Proto(3)] = None

    def pod_terms(self, namespace: str) -> tuple[AffinityTerm, ...]:
        terms = []
        if self.pod_affinity:
            terms += self.pod_affinity.read("spec.affinity.podAffinity", namespace, anti=False)
        if self.pod_anti_affinity:
            path = "spec.affinity.podAntiAffinity"
            terms += self.pod_anti_affinity.read(path, namespace, anti=True)
        return tuple(terms)


class SpreadShape(Shape):
    max_skew: Annotated[Positive, Proto(1)]
    topology_key: Annotated[str, Meta(min_length=1), Proto(2)]
    when_unsatisfiable: Annotated[Literal["DoNotSchedule", "ScheduleAnyway"], Proto(3)]
    label_selector: Annotated[SelectorShape | None, Proto(4)] = None
    match_label_keys: Annotated[tuple[str, ...], Proto(8)] = ()
    min_domains: Annotated[Positive, Proto(5)] = 1
    node_affinity_policy: Annotated[Literal["Honor", "Ignore"], Proto(6)] = "Honor"
    node_taints_policy: Annotated[Literal["Honor", "Ignore"], Proto(7)] = "Ignore"

    def read(self, path: str) -> SpreadConstraint:
        return SpreadConstraint(
            self.topology_key,
            self.max_skew,
            self.when_unsatisfiable == "DoNotSchedule",
            read_selector(self.label_selector, f"{path}.labelSelector"),
            self.match_label_keys,
            self.min_domains,
            self.node_affinity_policy == "Honor",
            self.node_taints_policy == "Honor",
        )
