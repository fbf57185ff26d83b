"""PodTopologySpread: keeps the pods that a selector matches even across zones, hosts and so on."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from msgspec import structs

from workers.model import (
    NodeSelector,
    Pod,
    PodSelector,
    Selecting,
    Selector,
    Service,
    SpreadConstraint,
    Toleration,
    kinds_named,
)
from workers.model.base import Value
from workers.model.constraints import SpreadShape
from workers.model.selectors import NOTHING
from workers.model.version import EMPTY_SPREAD_SELECTOR_COUNTS, ServerVersion, kubernetes_minor
from workers.plugins import (
    MAX_SCORE,
    Args,
    Change,
    Checks,
    Cluster,
    ClusterFilter,
    ClusterScore,
    Domains,
    FilterState,
    Ints,
    Mask,
    NodeTable,
    Obstacle,
    Plugin,
    Rows,
    ScoreState,
)
from workers.plugins.toolkit import (
    HARD_EFFECTS,
    DomainCounts,
    Floats,
    PodSelection,
    Rule,
    by_table,
    count_untolerated,
    extremes,
    match_any,
    match_labels,
)

_HOSTNAME = "kubernetes.io/hostname"
_SYSTEM_DEFAULTS = (
    SpreadConstraint(_HOSTNAME, 3, False, NOTHING),
    SpreadConstraint("topology.kubernetes.io/zone", 5, False, NOTHING),
)
_CONTROLLERS = {
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "StatefulSet"),
    ("v1", "ReplicationController"),
}
_SELECTING = ("Service", "ReplicationController", "ReplicaSet", "StatefulSet")
_MISSING_LABEL, _SKEWED = 1, 2
_LOOSEN = 3.0
"""People mean their constraints: making room on a node that has the label is likelier."""


class PodTopologySpreadArgs(Args, frozen=True):
    default_constraints: tuple[SpreadShape, ...] = ()
    defaulting_type: Literal["System", "List"] = "System"

    def __post_init__(self) -> None:
        constraints = self.default_constraints
        if constraints and self.defaulting_type == "System":
            raise ValueError("defaultConstraints need defaultingType: List")
        if any(constraint.label_selector for constraint in constraints):
            raise ValueError("defaultConstraints take no labelSelector: it is deduced for each pod")
        if len({(c.topology_key, c.when_unsatisfiable) for c in constraints}) < len(constraints):
            raise ValueError("defaultConstraints repeat a topologyKey and whenUnsatisfiable")


class Constraint(Value, frozen=True):
    rule: SpreadConstraint
    counted: PodSelection
    counts_itself: bool


class Spread(Value, frozen=True):
    constraints: tuple[Constraint, ...]
    node_selector: Selector
    node_affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]
    needs_all_keys: bool


class _SpreadRule(Rule[Spread]):
    woken_by = (ServerVersion.kind,)
    hard: bool

    def __init__(self, args: PodTopologySpreadArgs) -> None:
        super().__init__(args)
        self._system = args.defaulting_type == "System"
        listed = [shape.read("defaultConstraints") for shape in args.default_constraints]
        defaults = _SYSTEM_DEFAULTS if self._system else listed
        self._defaults = [rule for rule in defaults if rule.hard == self.hard]

    def prepare(self, pod: Pod, cluster: Cluster) -> Spread | None:
        spec = pod.spec
        if spec.spread:
            rules = [(r, _own_selector(r, pod)) for r in spec.spread if r.hard == self.hard]
        elif self._defaults and (selector := _default_selector(pod, cluster)):
            rules = [(rule, selector) for rule in self._defaults]
        else:
            return None
        minor = kubernetes_minor(cluster)
        constraints = tuple(_constraint(rule, selector, pod, minor) for rule, selector in rules)
        if not constraints:
            return None
        return Spread(
            constraints,
            spec.node_selector,
            spec.node_affinity.required,
            spec.tolerations,
            needs_all_keys=bool(spec.spread) or not self._system,
        )


def _constraint(rule: SpreadConstraint, selector: Selector, pod: Pod, minor: int) -> Constraint:
    # Before 1.38, an empty selector matches the pod itself, yet counts no others.
    counts = selector.requirements or minor >= EMPTY_SPREAD_SELECTOR_COUNTS
    others = PodSelector(selector if counts else NOTHING, (pod.namespace,))
    counted = PodSelection((others,), with_terminating=False)
    return Constraint(rule, counted, selector.matches(pod.labels))


def _own_selector(rule: SpreadConstraint, pod: Pod) -> Selector:
    own = {key: pod.labels[key] for key in rule.match_label_keys if key in pod.labels}
    return Selector.of(own, rule.selector.requirements) if own else rule.selector


def _default_selector(pod: Pod, cluster: Cluster) -> Selector | None:
    """What the pod's Services and its controller all select."""
    requirements = [r for s in cluster.selecting(Service, pod) for r in s.selector.requirements]
    if (owner := pod.controller) and (owner.api_version, owner.kind) in _CONTROLLERS:
        controller = cluster.get(owner.kind, f"{pod.namespace}/{owner.name}")
        if isinstance(controller, Selecting):
            own = controller.selector.requirements
            if owner.kind == "ReplicationController":  # its selector is a map, merged over theirs
                own_keys = {r.key for r in own}
                requirements = [r for r in requirements if r.key not in own_keys]
            requirements += own
    return Selector.of({}, requirements) if requirements else None


class _Nodes:
    """Which nodes count. The pod's node affinity and tolerations are applied at most once."""

    def __init__(self, spread: Spread, table: NodeTable) -> None:
        self._spread, self._table = spread, table
        self._selected: Mask | None = None
        self._tolerated: Mask | None = None
        self.with_all_keys = table.live()
        if spread.needs_all_keys:
            for constraint in spread.constraints:
                self.with_all_keys &= table.label(constraint.rule.topology_key).codes != 0

    def eligible(self, rule: SpreadConstraint) -> Mask:
        """Those with all the keys that pass the constraint's inclusion policies."""
        spread, table, nodes = self._spread, self._table, self.with_all_keys
        if rule.honor_affinity and (spread.node_affinity or spread.node_selector.requirements):
            if self._selected is None:
                self._selected = match_labels(table, spread.node_selector)
                self._selected &= match_any(table, spread.node_affinity)
            nodes = nodes & self._selected
        if rule.honor_taints:
            if self._tolerated is None:
                self._tolerated = count_untolerated(table, spread.tolerations, HARD_EFFECTS) == 0
            nodes = nodes & self._tolerated
        return nodes


class _Counts(DomainCounts):
    """One constraint's matching pods by domain, over the nodes that are eligible for it."""

    def __init__(
        self, constraint: Constraint, cluster: Cluster, domains: Domains, eligible: Mask
    ) -> None:
        super().__init__(domains)
        self.constraint = constraint
        self.has_key = cluster.table.label(constraint.rule.topology_key).codes != 0
        self._pods = cluster.pods
        self._eligible = eligible
        self.add_rows(cluster.pods.count(constraint.counted) * eligible)

    def follow(self, pod: Pod, row: int, change: Change) -> bool:
        counted = self._eligible[row] and self._pods.includes(self.constraint.counted, pod)
        if counted:
            self.add(row, change)
        return bool(counted)


class _Limit(_Counts):
    def __init__(
        self, constraint: Constraint, cluster: Cluster, domains: Domains, eligible: Mask
    ) -> None:
        super().__init__(constraint, cluster, domains, eligible)
        self._domains = np.bincount(domains.codes[eligible]).nonzero()[0]
        self._most: int | None = None

    def follow(self, pod: Pod, row: int, change: Change) -> bool:
        if counted := super().follow(pod, row, change):
            self._most = None
        return counted

    def most(self) -> int:
        """The highest count that a domain may have and still take the pod."""
        if self._most is None:
            rule = self.constraint.rule
            enough = len(self._domains) >= rule.min_domains
            lowest = extremes(self.counts.take(self._domains))[0] if enough else 0
            self._most = lowest + rule.max_skew - self.constraint.counts_itself
        return self._most


class _SkewState(FilterState):
    def __init__(self, spread: Spread, cluster: Cluster) -> None:
        self._table = table = cluster.table
        nodes = _Nodes(spread, table)
        self._limits = [
            _Limit(c, cluster, table.label(c.rule.topology_key), nodes.eligible(c.rule))
            for c in spread.constraints
        ]

    def add(self, pod: Pod, row: int, change: Change) -> None:
        for limit in self._limits:
            limit.follow(pod, row, change)

    def checks(self) -> Checks:
        checks = []
        for limit in self._limits:
            checks.append((_MISSING_LABEL, limit.has_key))
            checks.append((_SKEWED, limit.rows_with_at_most(limit.most())))
        return checks

    def reject_row(self, row: int) -> int:
        for limit in self._limits:
            if not limit.has_key[row]:
                return _MISSING_LABEL
            if limit.at(row) > limit.most():
                return _SKEWED
        return 0

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        node = self._table.infos[row].node
        for limit in self._limits:
            rule = limit.constraint.rule
            key = rule.topology_key
            if not limit.has_key[row]:
                remedy = f"set whenUnsatisfiable for {key} to ScheduleAnyway"
                edit = partial(_without_spread_over, key)
                yield Obstacle(f"lacks the label {key}", remedy, _LOOSEN, edit=edit)
            elif (excess := limit.at(row) - limit.most()) > 0:
                skew = rule.max_skew + excess
                yield Obstacle(
                    f"would bring {key}={node.labels[key]} to a skew of {skew},"
                    f" over maxSkew {rule.max_skew}",
                    f"raise maxSkew for {key} to {skew}",
                    excess / skew,
                )

    def distances(self, rows: Rows) -> Floats:
        total = np.zeros(len(rows))
        for limit in self._limits:
            excess = np.maximum(limit.counts.take(limit.codes.take(rows)) - limit.most(), 0)
            skew = limit.constraint.rule.max_skew + excess
            total += np.where(limit.has_key.take(rows), excess / skew, _LOOSEN)
        return total


def _without_spread_over(key: str, pod: Pod) -> Pod:
    others = tuple(rule for rule in pod.spec.spread if rule.topology_key != key)
    return structs.replace(pod, spec=structs.replace(pod.spec, spread=others))


class SpreadFilter(_SpreadRule, ClusterFilter[Spread]):
    hard = True

    def start(self, input: Spread, cluster: Cluster) -> FilterState:
        return _SkewState(input, cluster)

    def reasons(self, input: Spread, code: int) -> Sequence[str]:
        suffix = " (missing required label)" if code == _MISSING_LABEL else ""
        return (f"node(s) didn't match pod topology spread constraints{suffix}",)

    def resolvable(self, input: Spread, code: int) -> bool:
        return code == _SKEWED

    def may_be_helped_by_pod(
        self, input: Spread, cluster: Cluster, pod: Pod, change: Change
    ) -> bool:
        return any(cluster.pods.includes(c.counted, pod) for c in input.constraints)

    def wake_token(self, cluster: Cluster) -> Hashable:
        """Default constraints count the pods that the pod's Services and controller select."""
        return cluster.version_of(_SELECTING) if self._defaults else None


class _CrowdingState(ScoreState):
    def __init__(self, spread: Spread, cluster: Cluster) -> None:
        table = cluster.table
        nodes = _Nodes(spread, table)
        self._rated = nodes.with_all_keys
        self._counts = []
        for constraint in spread.constraints:
            key = constraint.rule.topology_key
            if key == _HOSTNAME:
                # Each node is its own domain, whatever its label says and the policies allow.
                domains = Domains(np.arange(1, len(table.infos) + 1), len(table.infos) + 1, {})
                eligible = self._rated
            else:
                domains = _domains_with_blank(table, key)
                eligible = nodes.eligible(constraint.rule)
            self._counts.append(_Counts(constraint, cluster, domains, eligible))
        self._rows: Rows | None = None
        self._kept: Rows | None = None
        self._parts: list[tuple[Ints, float]] = []

    def add(self, pod: Pod, row: int, change: Change) -> None:
        for counts in self._counts:
            counts.follow(pod, row, change)

    def _focus(self, rows: Rows) -> None:
        """Work out what depends only on the feasible set, which often outlasts a placement."""
        self._rows = rows
        rated = self._rated.take(rows)
        self._kept = None if rated.all() else rated.nonzero()[0]
        if self._kept is not None:
            rows = rows.take(self._kept)
        self._parts = []
        for counts in self._counts:
            codes = counts.codes.take(rows)
            size = len(rows)
            if counts.constraint.rule.topology_key != _HOSTNAME:
                size = int(np.count_nonzero(np.bincount(codes)))
            self._parts.append((codes * counts.has_key.take(rows), math.log(size + 2)))

    def scores(self, rows: Rows) -> Ints:
        if rows is not self._rows:
            self._focus(rows)
        if not len(self._parts[0][0]):
            return np.zeros(len(rows), np.int64)
        terms = []
        for counts, (codes, weight) in zip(self._counts, self._parts, strict=True):
            crowding = counts.counts.astype(np.float64)
            crowding *= weight
            crowding += float(counts.constraint.rule.max_skew - 1)
            crowding[0] = 0  # a node without the key gets no term
            terms.append(crowding.take(codes))
        total = terms[0]
        for term in terms[1:]:
            total += term
        total += 0.5
        raw = total.astype(np.int64)
        low, high = extremes(raw)
        scores = by_table(
            raw,
            low,
            high,
            lambda x: MAX_SCORE * (high + low - x) // high if high else x + MAX_SCORE,
        )
        if self._kept is None:
            return scores
        padded = np.zeros(len(rows), np.int64)
        padded[self._kept] = scores
        return padded


def _domains_with_blank(table: NodeTable, key: str) -> Domains:
    """Nodes that lack the key form one more domain, as if its value were empty."""
    if not table.may_have(key):
        return table.label(key)
    return table.domains(("label or blank", key), lambda node: node.labels.get(key, ""))


class SpreadScore(_SpreadRule, ClusterScore[Spread]):
    hard = False

    def start(self, input: Spread, cluster: Cluster) -> ScoreState:
        return _CrowdingState(input, cluster)


PLUGIN = Plugin(
    "PodTopologySpread",
    SpreadFilter,
    SpreadScore,
    PodTopologySpreadArgs,
    kinds=kinds_named(*_SELECTING),
)
