"""NodeResourcesBalancedAllocation: prefers nodes whose resources would be equally used."""

import math

import numpy as np

from workers.model import Pod, kubernetes_minor
from workers.model.base import Value
from workers.model.version import BALANCE_IMPROVEMENT
from workers.plugins import MAX_SCORE, Args, Ints, Mask, NodeInfo, NodeTable, Objects, Plugin, Rows
from workers.plugins.resource_scores import ResourceScore, WithDevices
from workers.plugins.resource_usage import (
    CPU_AND_MEMORY,
    Floats,
    ResourceWeight,
    Wanted,
    left_after,
    supply,
    wanted,
)

_HALF = MAX_SCORE // 2


class NodeResourcesBalancedAllocationArgs(Args, frozen=True):
    resources: tuple[ResourceWeight, ...] = CPU_AND_MEMORY

    def __post_init__(self) -> None:
        if len({resource.name for resource in self.resources}) < len(self.resources):
            raise ValueError("resources: a resource is listed twice")


class Improvement(Value, frozen=True):
    """From 1.36 the score is how much the pod adds to the balance: 75 for nothing, 100 at most."""

    with_pod: Wanted

    @property
    def without_pod(self) -> Wanted:
        return tuple((name, weight, 0) for name, weight, _ in self.with_pod)


class BalancedAllocation(ResourceScore[Wanted | Improvement]):
    """Both forms do kube-scheduler's float operations in its order, so they round as it does."""

    def __init__(self, args: NodeResourcesBalancedAllocationArgs) -> None:
        super().__init__(args)
        self.resources = args.resources or NodeResourcesBalancedAllocationArgs().resources

    def input_for(self, pod: Pod, cluster: Objects) -> Wanted | Improvement | None:
        resources = wanted(self.resources, pod.spec.requests, nonzero=False)
        if not any(request for _, _, request in resources):
            return None
        by_improvement = kubernetes_minor(cluster) >= BALANCE_IMPROVEMENT
        return Improvement(resources) if by_improvement else resources

    def score_node(self, input: Wanted | Improvement, info: NodeInfo) -> int:
        if isinstance(input, Improvement):
            gain = self.score_node(input.with_pod, info) - self.score_node(input.without_pod, info)
            return _HALF + (_HALF + gain) // 2
        fractions = []
        for name, _, request in input:
            if whole := info.node.allocatable.get(name, 0):
                used = float(info.requested.get(name, 0) + request)
                fractions.append(min(1.0, used / float(whole)))
        deviation = 0.0
        if len(fractions) == 2:
            deviation = abs(fractions[0] - fractions[1]) / 2
        elif len(fractions) > 2:
            total = squares = 0.0  # sum() would compensate for rounding, which Go does not
            for fraction in fractions:
                total += fraction
            for fraction in fractions:
                offset = fraction - total / len(fractions)
                squares += offset * offset
            deviation = math.sqrt(squares / len(fractions))
        return int((1 - deviation) * MAX_SCORE)

    def score(self, input: Wanted | Improvement, table: NodeTable, rows: Rows) -> Ints:
        if isinstance(input, Improvement):
            after = self.score(input.with_pod, table, rows)
            return _HALF + (_HALF + after - self.score(input.without_pod, table, rows)) // 2
        supplies = [supply(table, rows, name, nonzero=False) for name, _, _ in input]
        fractions = []
        for resource, (_, _, request) in zip(supplies, input, strict=True):
            used = resource.whole - left_after(resource, request)
            used /= resource.whole
            fractions.append(used)
        if len(input) == 2 and supplies[0].present is None and supplies[1].present is None:
            deviation = np.abs(fractions[0] - fractions[1])
            deviation *= 0.5
        else:
            everywhere = np.ones(len(rows), np.bool_)
            present = np.array([everywhere if s.present is None else s.present for s in supplies])
            deviation = _deviation(np.array(fractions) * present, present)
        scores: Ints = ((1.0 - deviation) * float(MAX_SCORE)).astype(np.int64)
        for resource in supplies:
            for i in resource.giants:
                scores[i] = self.score_node(input, table.infos[rows[i]])
        return scores


def _deviation(fractions: Floats, present: Mask) -> Floats:
    """For each column, over the resources that its node has."""
    count = np.maximum(present.sum(axis=0), 1)
    mean = sum(fractions) / count
    spread = np.sqrt(sum((fractions - mean) ** 2 * present) / count)
    gap = fractions.max(axis=0) - np.where(present, fractions, 1).min(axis=0)
    deviation: Floats = np.where(count == 2, gap / 2, spread)
    return deviation


class BalancedWithDevices(WithDevices):
    formula = BalancedAllocation


PLUGIN = Plugin(
    "NodeResourcesBalancedAllocation",
    score=BalancedAllocation,
    args=NodeResourcesBalancedAllocationArgs,
    other_score=BalancedWithDevices,
)
