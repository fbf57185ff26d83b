"""Judging a pod that is spread, while changes all over the cluster are in doubt.

Those changes move every zone's score, so two nodes in different zones cannot be compared. Twins,
which have the same labels but for the host name, are in the same domains and are moved alike.
"""

from collections import defaultdict
from collections.abc import Sequence, Set

from cluster.shadow.timeline import Event
from workers.engine.comparison import Comparison, ScoredNode
from workers.model import Node, Pod

_HOSTNAME = "kubernetes.io/hostname"
_MOVED_BY_ZONES = ("PodTopologySpread", "InterPodAffinity")
_Likeness = frozenset[tuple[str, str]]


class Twins:
    def __init__(self) -> None:
        self._likeness: dict[str, _Likeness] = {}
        self._alike: defaultdict[_Likeness, set[str]] = defaultdict(set)

    def note(self, event: Event) -> None:
        if isinstance(event.old, Node):
            likeness = self._likeness.pop(event.old.name)
            self._alike[likeness].remove(event.old.name)
            if not self._alike[likeness]:
                del self._alike[likeness]
        if isinstance(event.new, Node):
            likeness = frozenset({**event.new.labels, _HOSTNAME: ""}.items())
            self._likeness[event.new.name] = likeness
            self._alike[likeness].add(event.new.name)

    def better_than(
        self, node: str, pod: Pod, seen: Comparison, doubts: Sequence[Event], touched: Set[str]
    ) -> ScoredNode | None:
        """A twin that no doubt touches, which beats the node and is worse by no plugin."""
        if seen.rule or not _only_prefers(pod):
            return None
        if not all(_is_bind_of_a_copy(event, pod) for event in doubts if event.node == node):
            return None
        rivals = self._alike[self._likeness[node]] - touched - {node}
        if not (rivals and (rival := seen.best(without=self._likeness.keys() - rivals))):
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
