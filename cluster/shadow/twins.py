"""Judging a pod that is spread, while changes all over the cluster are in doubt.

Those changes move every zone's score, so two nodes in different zones cannot be compared. Twins,
which have the same labels but for the host name, are in the same domains and are moved alike.
"""

from collections.abc import Sequence, Set

import numpy as np

from cluster.shadow.timeline import Event
from workers.engine.comparison import Comparison, ScoredNode
from workers.model import Node, Pod
from workers.state.table import NodeTable

_HOSTNAME = "kubernetes.io/hostname"
_MOVED_BY_ZONES = ("PodTopologySpread", "InterPodAffinity")


class Twins:
    def __init__(self, table: NodeTable) -> None:
        self._table = table
        self._likeness = np.zeros(0, np.int64)  # by row, a hash of the labels

    def note(self, event: Event) -> None:
        """Once the table has the event."""
        if len(self._likeness) < len(self._table.infos):
            self._likeness = np.resize(self._likeness, len(self._table.infos))
        if isinstance(event.new, Node):
            labels = frozenset({**event.new.labels, _HOSTNAME: ""}.items())
            self._likeness[self._table.row_of[event.new.name]] = hash(labels)

    def better_than(
        self, node: str, pod: Pod, seen: Comparison, doubts: Sequence[Event], touched: Set[str]
    ) -> ScoredNode | None:
        """A twin that no doubt touches, which beats the node and is worse by no plugin."""
        if seen.rule or not _only_prefers(pod):
            return None
        if not all(_is_bind_of_a_copy(event, pod) for event in doubts if event.node == node):
            return None
        alike = self._likeness == self._likeness[self._table.row_of[node]]
        if not (rival := seen.best(without=[node, *touched], among=alike)):
            return None
        gaps = {name: rival.scores[name] - score for name, score in seen.of(node).scores.items()}
        is_better = any(gap for name, gap in gaps.items() if name not in _MOVED_BY_ZONES)
        return rival if is_better and min(gaps.values()) >= 0 else None


def _only_prefers(pod: Pod) -> bool:
    """Nothing elsewhere in the cluster could have ruled the twin out."""
    return not (
        pod.spec.affinity_terms
        or any(constraint.hard for constraint in pod.spec.spread)
        or pod.resource_claims
        or pod.extended_claim
    )


def _is_bind_of_a_copy(event: Event, pod: Pod) -> bool:
    """Which of two copies came first to a node makes no difference to either's verdict."""
    other = event.new
    return (
        bool(event.pending_since)
        and isinstance(other, Pod)
        and (other.namespace, other.labels, other.spec) == (pod.namespace, pod.labels, pod.spec)
    )
