"""NodeAffinity: the pod's nodeSelector and node affinity, and the profile's addedAffinity."""

from collections.abc import Sequence

import numpy as np

from workers.model import NodeAffinity, NodeSelector, Pod, Selector
from workers.model.base import Value
from workers.model.selectors import NodeAffinityShape, PreferredNodeTerm
from workers.plugins import (
    Args,
    Cluster,
    Filter,
    Ints,
    NodeInfo,
    NodeTable,
    Objects,
    Plugin,
    Rejected,
    Rows,
    Score,
    scale_to_max,
)
from workers.plugins.advice.selectors import SelectorAdvice
from workers.plugins.toolkit import Advice, match_any, match_labels, match_term

_ENFORCED, _OWN = 1, 2
Preferences = tuple[PreferredNodeTerm, ...]


class NodeAffinityArgs(Args, frozen=True):
    added_affinity: NodeAffinityShape | None = None

    def __post_init__(self) -> None:
        if self.added_affinity:
            self.added_affinity.read("addedAffinity")


class Required(Value, frozen=True):
    selector: Selector
    affinity: NodeSelector | None


def _added(args: NodeAffinityArgs) -> NodeAffinity:
    return args.added_affinity.read("addedAffinity") if args.added_affinity else NodeAffinity()


class AffinityFilter(Filter[Required]):
    woken_by = ()
    reads_usage = False

    def __init__(self, args: NodeAffinityArgs) -> None:
        super().__init__(args)
        self._enforced = _added(args).required

    def prepare(self, pod: Pod, cluster: Objects) -> Required | None:
        selector, affinity = pod.spec.node_selector, pod.spec.node_affinity.required
        if not (selector.requirements or affinity or self._enforced):
            return None
        required = Required(selector, affinity)
        if self.only_nodes(required) == frozenset():
            raise Rejected("pod affinity terms conflict")
        return required

    def only_nodes(self, input: Required) -> frozenset[str] | None:
        if input.affinity is None or not input.affinity.terms:
            return None
        names: set[str] = set()
        for term in input.affinity.terms:
            named = {field.values[0] for field in term.fields if field.operator == "In"}
            if not named:
                return None
            if len(named) == 1:
                names |= named
        return frozenset(names)

    def reject_node(self, input: Required, info: NodeInfo) -> int:
        name, labels = info.node.name, info.node.labels
        if self._enforced and not self._enforced.matches(name, labels):
            return _ENFORCED
        if input.affinity and not input.affinity.matches(name, labels):
            return _OWN
        return 0 if input.selector.matches(labels) else _OWN

    def reject(self, input: Required, table: NodeTable, rows: Rows) -> Ints:
        own = match_labels(table, input.selector) & match_any(table, input.affinity)
        codes = ~own.take(rows) * _OWN
        if self._enforced:
            codes[~match_any(table, self._enforced).take(rows)] = _ENFORCED
        return codes

    def reasons(self, input: Required, code: int) -> Sequence[str]:
        if code == _ENFORCED:
            return ("node(s) didn't match scheduler-enforced node affinity",)
        return ("node(s) didn't match Pod's node affinity/selector",)

    def advise(self, input: Required, cluster: Cluster) -> Advice:
        return SelectorAdvice(input.selector, input.affinity, self._enforced, cluster.table)


class AffinityScore(Score[Preferences]):
    woken_by = ()
    reads_usage = False

    def __init__(self, args: NodeAffinityArgs) -> None:
        super().__init__(args)
        self._added = _added(args).preferred

    def prepare(self, pod: Pod, cluster: Objects) -> Preferences | None:
        return self._added + pod.spec.node_affinity.preferred or None

    def score_node(self, input: Preferences, info: NodeInfo) -> int:
        return sum(p.weight for p in input if p.term.matches(info.node.name, info.node.labels))

    def score(self, input: Preferences, table: NodeTable, rows: Rows) -> Ints:
        scores = np.zeros(len(rows), np.int64)
        for preference in input:
            scores += match_term(table, preference.term).take(rows) * preference.weight
        return scores

    def normalize(self, scores: Ints) -> Ints:
        return scale_to_max(scores)


PLUGIN = Plugin("NodeAffinity", AffinityFilter, AffinityScore, NodeAffinityArgs)
