"""InterPodAffinity: the pod's terms about placed pods, and placed pods' terms about it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from workers.model import AffinityTerm, Namespace, Pod, Record, kinds_named
from workers.model.base import Value
from workers.plugins import (
    MAX_SCORE,
    Args,
    Change,
    Checks,
    Cluster,
    ClusterFilter,
    ClusterScore,
    FilterState,
    Ints,
    NodeTable,
    Obstacle,
    Placement,
    Plugin,
    Rows,
    ScoreState,
)
from workers.plugins.toolkit import (
    DomainCounts,
    Effect,
    Floats,
    Percent,
    PlacedTerms,
    PodSelection,
    by_table,
    extremes,
)

_AFFINITY, _ANTI_AFFINITY, _EXISTING = 1, 2, 3
_REASONS = {
    _AFFINITY: "node(s) didn't match pod affinity rules",
    _ANTI_AFFINITY: "node(s) didn't match pod anti-affinity rules",
    _EXISTING: "node(s) didn't satisfy existing pods anti-affinity rules",
}
_PODS_NAMED = 3


class InterPodAffinityArgs(Args, frozen=True):
    hard_pod_affinity_weight: Percent = 1
    ignore_preferred_terms_of_existing_pods: bool = False


class Subject(Value, frozen=True):
    """The incoming pod, with only the labels that some term reads."""

    namespace: str
    labels: frozenset[tuple[str, str]]
    terms: tuple[AffinityTerm, ...]

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster, *, required: bool) -> "Subject":
        terms = tuple([t for t in pod.spec.affinity_terms if required == (not t.weight)])
        own_keys = {r.key for term in terms for r in term.pods.labels.requirements}
        keys = cluster.term_keys
        labels = [item for item in pod.labels.items() if item[0] in keys or item[0] in own_keys]
        return cls(pod.namespace, frozenset(labels), terms)

    def is_unconcerned(self, cluster: Cluster) -> bool:
        """It has no terms, and no placed pod's term selects it."""
        return not (self.terms or cluster.pods.terms.selecting(self.namespace, dict(self.labels)))


class _ByTopology(dict[str, DomainCounts]):
    def __init__(self, table: NodeTable) -> None:
        self._table = table

    def __missing__(self, key: str) -> DomainCounts:
        counts = self[key] = DomainCounts(self._table.label(key))
        return counts

    def add(self, key: str, row: int, amount: int) -> None:
        """Placed pods choose these keys, so one that their own node lacks must cost nothing."""
        if key in self._table.infos[row].node.labels:
            self[key].add(row, amount)

    def add_terms(self, placed: PlacedTerms, factor: int) -> None:
        key = placed.effect.topology_key
        if (by_row := placed.as_array(len(self._table.infos))) is None:
            for row, count in placed.by_row.items():
                self.add(key, row, count * factor)
        elif self._table.may_have(key):
            self[key].add_rows(by_row * factor)


def _named(keys: Iterable[str]) -> str:
    """One that is left out would still be in the way."""
    found = sorted(set(keys))
    more = len(found) - _PODS_NAMED
    return ", ".join(found[:_PODS_NAMED]) + (f" and {more:,} more like it" if more > 0 else "")


def _repels(term: AffinityTerm | Effect) -> bool:
    return term.anti and not term.weight


class _RequiredState(FilterState):
    def __init__(self, subject: Subject, cluster: Cluster) -> None:
        table, pods = cluster.table, cluster.pods
        self._pods = pods
        self._namespace, self._labels = subject.namespace, dict(subject.labels)
        self._affinity = [term for term in subject.terms if not term.anti]
        self._anti = [term for term in subject.terms if term.anti]
        # A pod counts toward affinity only if it matches all the terms at once.
        self._wanted = PodSelection(tuple(term.pods for term in self._affinity))
        self._may_be_first = all(map(self._selects_subject, self._affinity))
        self._near = _ByTopology(table)
        """Pods that meet the pod's affinity."""
        self._avoided = _ByTopology(table)
        """Pods that its anti-affinity selects."""
        self._avoiding = _ByTopology(table)
        """Pods whose anti-affinity selects it."""
        for key in {term.topology_key for term in self._affinity}:
            self._near[key].add_rows(pods.count(self._wanted))
        for term in self._anti:
            self._avoided[term.topology_key].add_rows(pods.count(PodSelection((term.pods,))))
        for placed in pods.terms.selecting(self._namespace, self._labels):
            if _repels(placed.effect):
                self._avoiding.add_terms(placed, factor=1)

    def _selects_subject(self, term: AffinityTerm) -> bool:
        return self._pods.selects(term.pods, self._namespace, self._labels)

    def add(self, pod: Pod, row: int, change: Change) -> None:
        if self._near and self._pods.includes(self._wanted, pod):
            for counts in self._near.values():
                counts.add(row, change)
        for term in self._anti:
            if self._pods.selects(term.pods, pod.namespace, pod.labels):
                self._avoided[term.topology_key].add(row, change)
        for term in pod.spec.affinity_terms:
            if _repels(term) and self._selects_subject(term):
                self._avoiding.add(term.topology_key, row, change)

    def _is_first(self) -> bool:
        """The first pod of a group that is drawn to itself may go to any node with the keys."""
        return self._may_be_first and not any(
            np.count_nonzero(near.counts) for near in self._near.values()
        )

    def checks(self) -> Checks:
        checks = []
        if self._near:
            first = self._is_first()
            for near in self._near.values():
                passes = near.codes != 0 if first else ~near.rows_with_at_most(0)
                checks.append((_AFFINITY, passes))
        for code, topologies in ((_ANTI_AFFINITY, self._avoided), (_EXISTING, self._avoiding)):
            for counts in topologies.values():
                checks.append((code, counts.rows_with_at_most(0)))
        return checks

    def _lacks_wanted_pod(self, row: int) -> bool:
        for near in self._near.values():
            if near.at(row) <= 0 and not (near.codes[row] and self._is_first()):
                return True
        return False

    def reject_row(self, row: int) -> int:
        if self._near and self._lacks_wanted_pod(row):
            return _AFFINITY
        for counts in self._avoided.values():
            if counts.at(row) > 0:
                return _ANTI_AFFINITY
        for counts in self._avoiding.values():
            if counts.at(row) > 0:
                return _EXISTING
        return 0

    def distances(self, rows: Rows) -> Floats:
        missed = np.zeros(len(rows))
        for _, passes in self.checks():
            missed += ~passes.take(rows)
        return missed

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        if self._lacks_wanted_pod(row):
            wanted = " and ".join(str(term.pods.labels) or "any labels" for term in self._affinity)
            keys = " and ".join(sorted(self._near))
            yield Obstacle(
                f"shares no {keys} with a pod that has {wanted}",
                f"run a pod with {wanted} there, or make the affinity preferred",
            )
        for term in self._anti:
            keys_found = (
                p.pod.key
                for p in self._neighbours(self._avoided[term.topology_key], row)
                if self._pods.selects(term.pods, p.pod.namespace, p.pod.labels)
            )
            if other := _named(keys_found):
                yield Obstacle(
                    f"shares {term.topology_key} with {other}, which the pod must avoid",
                    f"move {other}, or make the anti-affinity preferred",
                )
        for key, counts in sorted(self._avoiding.items()):
            keys_found = (
                p.pod.key
                for p in self._neighbours(counts, row)
                for term in p.pod.spec.affinity_terms
                if term.topology_key == key and _repels(term) and self._selects_subject(term)
            )
            if other := _named(keys_found):
                yield Obstacle(f"is blocked by {other}'s anti-affinity", f"move {other}")

    def _neighbours(self, counts: DomainCounts, row: int) -> Iterator[Placement]:
        """The pods in the row's domain, if any of them counts."""
        if counts.at(row) > 0:
            for other in np.flatnonzero(counts.codes == counts.codes[row]).tolist():
                yield from self._pods.on(other)


class AffinityFilter(ClusterFilter[Subject]):
    def wake_token(self, cluster: Cluster) -> Hashable:
        """A term that reads a new key makes more of a pod's labels part of its input."""
        return cluster.term_keys_added

    def reacts_to(self, pod: Pod) -> bool:
        return bool(pod.spec.affinity_terms)

    def prepare(self, pod: Pod, cluster: Cluster) -> Subject:
        return Subject.of(pod, cluster, required=True)

    def is_idle(self, input: Subject, cluster: Cluster) -> bool:
        return input.is_unconcerned(cluster)

    def start(self, input: Subject, cluster: Cluster) -> FilterState:
        return _RequiredState(input, cluster)

    def reasons(self, input: Subject, code: int) -> Sequence[str]:
        return (_REASONS[code],)

    def resolvable(self, input: Subject, code: int) -> bool:
        return code != _AFFINITY

    def may_be_helped_by_pod(
        self, input: Subject, cluster: Cluster, pod: Pod, change: Change
    ) -> bool:
        # A wanted pod's departure helps too: it may leave this pod the first of its group.
        selects = cluster.pods.selects
        for term in input.terms:
            if (change is Change.REMOVE or not term.anti) and selects(
                term.pods, pod.namespace, pod.labels
            ):
                return True
        if change is Change.ADD or not pod.spec.affinity_terms:
            return False
        labels = dict(input.labels)
        return any(
            _repels(term) and selects(term.pods, input.namespace, labels)
            for term in pod.spec.affinity_terms
        )

    def may_be_helped_by(self, input: Subject, cluster: Cluster, record: Record) -> bool:
        return isinstance(record, Namespace)


class _PreferredState(ScoreState):
    def __init__(self, subject: Subject, cluster: Cluster, hard_weight: int) -> None:
        self._pods = pods = cluster.pods
        self._subject, self._labels = subject, dict(subject.labels)
        self._hard_weight = hard_weight
        self._sums = _ByTopology(cluster.table)
        self._rows: Rows | None = None
        self._codes: list[Ints] = []
        for term in subject.terms:
            matching = pods.count(PodSelection((term.pods,)))
            self._sums[term.topology_key].add_rows(matching * self._weight(term))
        for placed in pods.terms.selecting(subject.namespace, self._labels):
            if weight := self._weight(placed.effect):
                self._sums.add_terms(placed, factor=weight)

    def _weight(self, term: AffinityTerm | Effect) -> int:
        return -term.weight if term.anti else term.weight or self._hard_weight

    def add(self, pod: Pod, row: int, change: Change) -> None:
        selects = self._pods.selects
        for term in self._subject.terms:
            if selects(term.pods, pod.namespace, pod.labels):
                self._sums[term.topology_key].add(row, change * self._weight(term))
        for term in pod.spec.affinity_terms:
            weight = self._weight(term)
            if weight and selects(term.pods, self._subject.namespace, self._labels):
                self._sums.add(term.topology_key, row, change * weight)

    def scores(self, rows: Rows) -> Ints | None:
        if not self._sums:
            return None
        if rows is not self._rows or len(self._codes) != len(self._sums):
            self._rows, self._codes = rows, [s.codes.take(rows) for s in self._sums.values()]
        raw, *more = [
            sums.counts.take(codes)
            for sums, codes in zip(self._sums.values(), self._codes, strict=True)
        ]
        for part in more:
            raw += part
        low, high = extremes(raw)
        if low == high:
            return np.zeros(len(rows), np.int64)
        # Dividing first makes 29 of 100 score 28, as it does in kube-scheduler.
        return by_table(
            raw, low, high, lambda x: (MAX_SCORE * ((x - low) / (high - low))).astype(np.int64)
        )


class AffinityScore(ClusterScore[Subject]):
    woken_by = ()
    args: InterPodAffinityArgs

    def prepare(self, pod: Pod, cluster: Cluster) -> Subject | None:
        subject = Subject.of(pod, cluster, required=False)
        if self.args.ignore_preferred_terms_of_existing_pods and not subject.terms:
            return None
        return subject

    def is_idle(self, input: Subject, cluster: Cluster) -> bool:
        return input.is_unconcerned(cluster)

    def start(self, input: Subject, cluster: Cluster) -> ScoreState:
        return _PreferredState(input, cluster, self.args.hard_pod_affinity_weight)


PLUGIN = Plugin(
    "InterPodAffinity",
    AffinityFilter,
    AffinityScore,
    InterPodAffinityArgs,
    kinds=kinds_named(Namespace.kind),
)
