"""GPUFragmentation: prefers the node on which the pod leaves the fewest GPUs stranded.

A node's stranded GPUs are its free ones, times the share of the workload that would not fit there.
This is the fragmentation gradient descent of Weng et al. (USENIX ATC 2023), for whole GPUs.
"""

from functools import lru_cache
from typing import Annotated

import numpy as np
from msgspec import Meta

from workers.model import Pod
from workers.model.base import Value
from workers.plugins import MAX_SCORE, Args, Cluster, Ints, NodeInfo, NodeTable, Plugin, Rows, Score
from workers.plugins.pod_shapes import Mix, PodShapes
from workers.plugins.resource_usage import free, free_in
from workers.plugins.toolkit import Floats

_NO_CHANGE = MAX_SCORE // 2
_MAX_EXPONENT = 30  # the score is flat long before


class GPUFragmentationArgs(Args, frozen=True):
    resource: Annotated[str, Meta(pattern="./.")] = "nvidia.com/gpu"
    """An extended resource, whose name has a slash."""


class Demand(Value, frozen=True):
    request: tuple[int, ...]
    """The pod's cpu, memory and GPUs."""
    mix: Mix


class GPUFragmentation(Score[Demand]):
    """It scores pods without GPUs too, since they take the cpu and memory that GPUs need."""

    woken_by = ()

    def __init__(self, args: GPUFragmentationArgs) -> None:
        super().__init__(args)
        self._gpu = args.resource
        self._resources = ("cpu", "memory", args.resource)

    def prepare(self, pod: Pod, cluster: Cluster) -> Demand | None:
        mix = cluster.index(PodShapes).mix(self._gpu)
        return Demand(tuple(map(pod.spec.requests.get, self._resources)), mix) if mix else None

    def score_node(self, input: Demand, info: NodeInfo) -> int:
        if not free(info, self._gpu):
            return _NO_CHANGE
        room = np.array([[free(info, name)] for name in self._resources])
        return int(_scores(input, room)[0])

    def score(self, input: Demand, table: NodeTable, rows: Rows) -> Ints:
        room = np.array([free_in(table, rows, name) for name in self._resources])
        has_gpus = room[-1] > 0
        scores = np.full(len(rows), _NO_CHANGE, np.int64)
        scores[has_gpus] = _scores(input, room[:, has_gpus])
        return scores


def _scores(demand: Demand, room: Ints) -> Ints:
    """`room` has a row each for cpu, memory and GPUs, and a column for each node."""
    sizes, weights = _as_arrays(demand.mix)

    def stranded(room: Ints) -> Floats:
        too_large = (sizes[0] > room[0]) | (sizes[1] > room[1]) | (sizes[2] > room[2])
        gpus: Floats = room[2] * (weights @ too_large) / weights.sum()
        return gpus

    left = np.maximum(room - np.array(demand.request)[:, np.newaxis], 0)
    growth = np.clip(stranded(left) - stranded(room), -_MAX_EXPONENT, _MAX_EXPONENT)
    scores: Ints = (MAX_SCORE / (1 + np.exp(growth))).astype(np.int64)
    return scores


@lru_cache(maxsize=4)
def _as_arrays(mix: Mix) -> tuple[Ints, Floats]:
    """For each resource a column of the shapes' sizes, and the shapes' weights."""
    sizes = np.array([(shape.cpu, shape.memory, shape.devices) for shape in mix], np.int64)
    return sizes.T[:, :, np.newaxis], np.array([shape.weight for shape in mix], np.float64)


PLUGIN = Plugin(
    "GPUFragmentation", score=GPUFragmentation, args=GPUFragmentationArgs, indexes=(PodShapes,)
)
