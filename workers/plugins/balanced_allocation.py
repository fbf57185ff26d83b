"""NodeResourcesBalancedAllocation: prefers nodes whose resources would be equally used."""

import math

import numpy as np

from workers.model import Pod
from workers.plugins.api import MAX_SCORE, Objects, Plugin, Score
from workers.plugins.args import NodeResourcesBalancedAllocationArgs
from workers.plugins.resource_usage import Wanted, wanted
from workers.plugins.table import Ints, NodeInfo, NodeTable, Rows


class BalancedAllocation(Score[Wanted]):
    """Both forms do kube-scheduler's float operations in its order, so they round as it does."""

    def __init__(self, args: NodeResourcesBalancedAllocationArgs) -> None:
        super().__init__(args)
        self._resources = args.resources or NodeResourcesBalancedAllocationArgs().resources

    def prepare(self, pod: Pod, cluster: Objects) -> Wanted | None:
        resources = wanted(self._resources, pod.spec.requests, nonzero=False)
        return resources if any(request for _, _, request in resources) else None

    def score_node(self, input: Wanted, info: NodeInfo) -> int:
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

    def score(self, input: Wanted, table: NodeTable, rows: Rows) -> Ints:
        fractions, present = [], []
        for name, _, request in input:
            whole = table.allocatable(name).take(rows)
            used = np.minimum(whole, table.requested(name).take(rows) + request)
            fractions.append(used / np.maximum(whole, 1))
            present.append(whole > 0)
        if len(input) == 2:
            deviation = np.abs(fractions[0] - fractions[1]) * (present[0] & present[1]) / 2
        else:
            stacked, counted = np.array(fractions), np.array(present)
            count = np.maximum(counted.sum(axis=0), 1)
            mean = sum(fractions) / count
            spread = np.sqrt(sum((stacked - mean) ** 2 * counted) / count)
            gap = stacked.max(axis=0) - np.where(counted, stacked, 1).min(axis=0)
            deviation = np.where(count == 2, gap / 2, spread)
        scores: Ints = ((1 - deviation) * MAX_SCORE).astype(np.int64)
        return scores


PLUGIN = Plugin(
    "NodeResourcesBalancedAllocation",
    score=BalancedAllocation,
    args=NodeResourcesBalancedAllocationArgs,
)
