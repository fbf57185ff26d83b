"""Filters and scores that judge each node alone, and so can run on the workers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from workers.framework.extension import Extension
from workers.model import Pod
from workers.model.requests import Resources
from workers.state.cluster import Cluster
from workers.state.table import Ints, NodeInfo, NodeTable, Rows

Input = TypeVar("Input")
Floats = NDArray[np.float64]
MAX_SCORE = 100

# Distances of obstacles. An ordinary one is 1, and a node's are added up.
SLIP = 0.1
"""A likely typo."""
IMPOSSIBLE = 1e4
"""No likely change makes this node pass. The remedy is shown only if that holds of all nodes."""
PINNED_ELSEWHERE = 1e8
"""The pod is tied to other nodes, so this one is not worth a mention."""


class Obstacle(NamedTuple):
    """Why one node fails one rule, for `berth explain`."""

    detail: str
    """Follows the node's name: "lacks 200m cpu"."""
    remedy: str = ""
    distance: float = 1.0
    """How far the node is from passing: less for a near miss, more for an unlikely remedy."""
    note: str = ""
    """A sentence of background, such as who holds what the node lacks."""
    edit: Callable[[Pod], Pod] | None = None
    """The pod after a remedy that changes it, so that the other rules can judge that too."""


def distance_of(obstacles: Iterable[Obstacle]) -> float:
    return sum(obstacle.distance for obstacle in obstacles)


class Advice(Protocol):
    """One filter's obstacles for one pod, worked out with the whole cluster in view."""

    def distances(self, rows: Rows) -> Floats:
        """A quick estimate of the sum of the obstacles' distances, for rows that fail."""

    def obstacles(self, row: int) -> Iterable[Obstacle]: ...


class Rule(Extension, Generic[Input]):
    """Judges nodes by an input that `prepare` draws from the pod.

    Pods with equal inputs share one evaluation, results are cached by input, and the input is
    all of the pod that reaches a worker. So it must be hashable and encodable by msgspec, and a
    result may depend on nothing but the arguments, the input and the node.
    """

    input_type: ClassVar[Any] = Any
    reads_usage: ClassVar[bool] = True
    """False promises that only `info.node` is read, so that results outlast placements."""
    first_minor: int = 0
    """On an older Kubernetes it sits every pod out, so its weight is no part of a mean score."""

    replaces: ClassVar[tuple[str, ...]] = ()
    """For a score: the plugins whose scores sit out the pods that this one has an input for."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__dict__.get("__orig_bases__", ()):
            if (given := get_args(base)) and not isinstance(given[0], TypeVar):
                cls.input_type = given[0]

    def prepare(self, pod: Pod, cluster: Any) -> Input | None:
        """The input for this pod, or None to sit it out. `cluster` offers `Objects`."""
        raise NotImplementedError(f"{type(self).__name__} must define prepare")


class BaseFilter(Rule[Input]):
    """A rule that rejects nodes. A code of 0 passes; any other says which way the node failed."""

    reason: ClassVar[str] = ""

    def reasons(self, input: Input, code: int) -> Sequence[str]:
        """The words for the FailedScheduling message, as in "node(s) had no ..."."""
        return (self.reason or f"node(s) didn't satisfy {type(self).__name__}",)

    def resolvable(self, input: Input, code: int) -> bool:
        """Whether evicting the node's pods might help."""
        return self.reads_usage


class Filter(BaseFilter[Input]):
    """Judges each node alone. Define `reject_node`, `reject`, or both if they agree."""

    reads_only_free_room: ClassVar[bool] = False
    """True promises that more of each resource free never turns a pass into a failure, and that
    nothing else counts. Wake-ups then rule out many nodes with one call."""

    def reject_node(self, input: Input, info: NodeInfo) -> int:
        """True, or a positive code, if the pod cannot go to this node."""
        _require_override(self, Filter, "reject")
        return int(self.reject(input, NodeTable.of([info]), _FIRST_ROW)[0])

    def reject(self, input: Input, table: NodeTable, rows: Rows) -> np.ndarray[Any, Any]:
        """`reject_node` for each of these rows."""
        infos = table.infos
        return np.array([self.reject_node(input, infos[row]) for row in rows.tolist()])

    def takes(self, input: Input) -> Resources:
        """What each such pod uses up of a node's allocatable, if this filter enforces that."""
        return ()

    def only_nodes(self, input: Input) -> frozenset[str] | None:
        """The only nodes that can pass, if the input names them."""
        return None

    def obstacles(self, input: Input, info: NodeInfo, code: int) -> Iterable[Obstacle]:
        return ()

    def advise(self, input: Input, cluster: Cluster) -> Advice | None:
        """Used in place of `obstacles`, by a filter whose advice depends on the other nodes."""
        return None


class Score(Rule[Input]):
    """Rates each node alone. Define `score_node`, `score`, or both if they agree."""

    def score_node(self, input: Input, info: NodeInfo) -> int:
        """From 0 to 100, or any integer if `normalize` is defined."""
        _require_override(self, Score, "score")
        return int(self.score(input, NodeTable.of([info]), _FIRST_ROW)[0])

    def score(self, input: Input, table: NodeTable, rows: Rows) -> np.ndarray[Any, Any]:
        """`score_node` for each of these rows."""
        infos = table.infos
        return np.array([self.score_node(input, infos[row]) for row in rows.tolist()])

    def normalize(self, scores: Ints) -> Ints:
        """Bring the raw scores of all feasible nodes, in no particular order, into 0 to 100."""
        return scores


def scale_to_max(scores: Ints) -> Ints:
    """The usual normalisation: the best node gets 100, and 0 stays 0."""
    highest: int = scores.item(scores.argmax())
    return scores * MAX_SCORE // highest if highest else scores


_FIRST_ROW = np.zeros(1, np.intp)


def _require_override(rule: object, base: type, method: str) -> None:
    if getattr(type(rule), method) is getattr(base, method):
        raise NotImplementedError(f"{type(rule).__name__} must define {method} or {method}_node")
