"""NodeResourcesFit: the pod must fit what is free, and nodes are scored by how full they get."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import field

from workers.model import Pod
from workers.model.devices import DeviceClass
from workers.model.extended import served_by_classes
from workers.model.quantity import is_extended
from workers.model.requests import Resources
from workers.plugins import (
    MAX_SCORE,
    Args,
    Cluster,
    Filter,
    Ints,
    NodeInfo,
    NodeTable,
    Objects,
    Plugin,
    Rows,
)
from workers.plugins.advice.resources import ResourceAdvice
from workers.plugins.resource_scores import ResourceScore, WithDevices
from workers.plugins.resource_usage import (
    CPU_AND_MEMORY,
    Floats,
    ResourceWeight,
    Wanted,
    free,
    free_in,
    left_after,
    supply,
    wanted,
)
from workers.plugins.toolkit import Advice
from workers.plugins.utilization import UtilizationPoint, check_shape, on_curve

# A code has these two bits, then one for each requested resource. The last bit is shared.
_NEVER_FITS, _TOO_MANY_PODS = 1, 2
_LAST_BIT = 2**62


class RequestedToCapacityRatio(Args, frozen=True):
    shape: tuple[UtilizationPoint, ...] = ()

    def __post_init__(self) -> None:
        check_shape(self.shape)


class ScoringStrategy(Args, frozen=True):
    type: Literal["LeastAllocated", "MostAllocated", "RequestedToCapacityRatio"] = "LeastAllocated"
    resources: tuple[ResourceWeight, ...] = CPU_AND_MEMORY
    requested_to_capacity_ratio: RequestedToCapacityRatio | None = None

    def __post_init__(self) -> None:
        if self.type == "RequestedToCapacityRatio" and not self.requested_to_capacity_ratio:
            raise ValueError("type RequestedToCapacityRatio needs requestedToCapacityRatio.shape")


class NodeResourcesFitArgs(Args, frozen=True):
    ignored_resources: tuple[str, ...] = ()
    ignored_resource_groups: tuple[str, ...] = ()
    scoring_strategy: ScoringStrategy = field(default_factory=ScoringStrategy)

    def __post_init__(self) -> None:
        if any("/" in group for group in self.ignored_resource_groups):
            raise ValueError("ignoredResourceGroups: a group's name cannot contain '/'")


class Fit(Filter[Resources]):
    woken_by = (DeviceClass.kind,)
    reads_only_free_room = True
    args: NodeResourcesFitArgs

    def prepare(self, pod: Pod, cluster: Objects) -> Resources:
        resources = pod.spec.requests.resources
        if pod.spec.extended_requests and (served := served_by_classes(pod, cluster)):
            # DynamicResources checks these, since a node may offer them as devices instead.
            resources = tuple(item for item in resources if item[0] not in served)
        if self.args.ignored_resources or self.args.ignored_resource_groups:
            return tuple(item for item in resources if not self._ignores(item[0]))
        return resources

    def _ignores(self, name: str) -> bool:
        return is_extended(name) and (
            name in self.args.ignored_resources
            or name.partition("/")[0] in self.args.ignored_resource_groups
        )

    def takes(self, input: Resources) -> Resources:
        return ("pods", 1), *input

    def reject_node(self, input: Resources, info: NodeInfo) -> int:
        allocatable, requested = info.node.allocatable, info.requested
        code = 0 if info.pods < allocatable.get("pods", 0) else _TOO_MANY_PODS
        for i, (name, request) in enumerate(input):
            whole = allocatable.get(name, 0)
            if request > whole - requested.get(name, 0):
                code |= _bit(i) | (request > whole)
        return code

    def reject(self, input: Resources, table: NodeTable, rows: Rows) -> Ints:
        codes = np.zeros(len(rows), np.int64)
        if np.count_nonzero(full := free_in(table, rows, "pods") == 0):
            codes += full * _TOO_MANY_PODS
        for i, (name, request) in enumerate(input):
            if np.count_nonzero(short := free_in(table, rows, name) < request):
                codes |= short * _bit(i) | (table.allocatable(name).take(rows) < request)
        return codes

    def reasons(self, input: Resources, code: int) -> Sequence[str]:
        short = [f"Insufficient {name}" for i, (name, _) in enumerate(input) if code & _bit(i)]
        return ["Too many pods", *short] if code & _TOO_MANY_PODS else short

    def resolvable(self, input: Resources, code: int) -> bool:
        return not code & _NEVER_FITS

    def advise(self, input: Resources, cluster: Cluster) -> Advice:
        return ResourceAdvice(input, cluster)


def _bit(index: int) -> int:
    return 4 << index if index < 60 else _LAST_BIT


class Allocated(ResourceScore[Wanted]):
    """LeastAllocated, MostAllocated or RequestedToCapacityRatio."""

    def __init__(self, args: NodeResourcesFitArgs) -> None:
        super().__init__(args)
        strategy = args.scoring_strategy
        self.resources = strategy.resources or ScoringStrategy().resources
        self._least = strategy.type == "LeastAllocated"
        self._curve: list[int] = []
        if strategy.type == "RequestedToCapacityRatio" and strategy.requested_to_capacity_ratio:
            shape = strategy.requested_to_capacity_ratio.shape
            self._curve = [on_curve(shape, used) for used in range(101)]

    def input_for(self, pod: Pod, cluster: Objects) -> Wanted:
        return wanted(self.resources, pod.spec.container_requests, nonzero=True)

    def score_node(self, input: Wanted, info: NodeInfo) -> int:
        total = weights = 0
        for name, weight, request in input:
            if not (whole := info.node.allocatable.get(name, 0)):
                continue
            left = max(0, free(info, name, True) - request)
            score = (left if self._least else whole - left) * MAX_SCORE // whole
            if self._curve and not (score := self._curve[score]):
                continue
            total += score * weight
            weights += weight
        if not weights:
            return 0
        return (2 * total + weights) // (2 * weights) if self._curve else total // weights

    def score(self, input: Wanted, table: NodeTable, rows: Rows) -> Ints:
        total = np.zeros(len(rows))
        weights: Floats | float = 0.0
        giants = []
        for name, weight, request in input:
            resource = supply(table, rows, name, nonzero=True)
            giants += resource.giants
            scores = left_after(resource, request)
            if not self._least:
                np.subtract(resource.whole, scores, out=scores)
            scores *= float(MAX_SCORE)
            scores /= resource.whole
            np.floor(scores, out=scores)
            counted = resource.present
            if self._curve:
                scores = np.take(self._curve, scores.astype(np.intp)).astype(np.float64)
                counted = scores > 0 if counted is None else counted & (scores > 0)
            share = float(weight) if counted is None else counted * float(weight)
            total += scores if counted is None and weight == 1 else scores * share
            weights = weights + share
        total /= max(weights, 1.0) if isinstance(weights, float) else np.maximum(weights, 1.0)
        result = (total + 0.5 if self._curve else total).astype(np.int64)
        for i in giants:
            result[i] = self.score_node(input, table.infos[rows[i]])
        return result


class AllocatedWithDevices(WithDevices):
    formula = Allocated


PLUGIN = Plugin(
    "NodeResourcesFit", Fit, Allocated, NodeResourcesFitArgs, other_score=AllocatedWithDevices
)
