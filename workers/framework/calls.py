"""Calling a plugin so that, whatever it does, the trouble stays with the pod in hand."""

import logging
import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from cachetools import LRUCache
from msgspec import json

from workers.framework.api import MAX_SCORE, Floats, Obstacle
from workers.framework.args import Args
from workers.framework.cluster_rules import Checks, FilterState, ScoreState
from workers.framework.extension import Extension, Rejected
from workers.framework.registry import is_external, registry
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.indexes import UnusableIndex
from workers.state.overrun import PLUGIN_FAULTS, Overrun
from workers.state.table import Change, Ints, Rows

E = TypeVar("E", bound=Extension)
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

_POINT_NAMES = {
    "pre_enqueue": "PreEnqueue",
    "queue_sort": "QueueSort",
    "group": "Group",
    "filter": "Filter",
    "score": "Score",
    "other_score": "Score",
    "post_filter": "PostFilter",
    "reserve": "Reserve",
    "pre_bind": "PreBind",
    "keep_room": "RoomKeeper",
    "victims": "VictimRule",
    "status": "StatusWriter",
}
_MEANT = (Overrun, Rejected, UnusableIndex)
_BUILT_IN = "workers.plugins."
_KEEPS_STATE = ("workers.state", "workers.engine")
_log = logging.getLogger("berth")
_logged: LRUCache[object, bool] = LRUCache(256)


class PluginError(Exception):
    """A plugin raised, overran or returned nonsense. It fails the pods that needed that result."""

    def __init__(self, message: str, *, overran: bool = False) -> None:
        super().__init__(message)
        self.overran = overran


def bug_behind(error: BaseException) -> BaseException | None:
    """The exception, if one was raised in Berth's own code and was not meant to be.

    What an outside plugin raises in its own code, and an overrun, leave the state whole.
    """
    if not isinstance(error, PluginError):
        return None if isinstance(error, _MEANT) else error
    while isinstance(error.__cause__, PluginError):
        error = error.__cause__
    if (cause := error.__cause__) is None or isinstance(cause, _MEANT):
        return None
    frames = traceback.walk_tb(cause.__traceback__)
    modules: list[str] = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    # The first frame is the caller's. The second may be the engine's check of a plugin's result.
    is_ours = any(module.startswith(_BUILT_IN) for module in modules)
    return cause if is_ours or any(name.startswith(_KEEPS_STATE) for name in modules[2:]) else None


class Step(Generic[E]):
    """One plugin at one extension point, made with its arguments."""

    def __init__(self, name: str, point: str, args: Args) -> None:
        self.name = name
        self.point = _POINT_NAMES[point]
        self.args = json.encode(args)
        self.external = is_external(name)
        make = getattr(registry()[name], point)
        if make is None:
            raise PluginError(f"plugin {name} is not a {self.point} plugin")
        self.extension: E = self.call(make, args)
        own_token = type(self.extension).wake_token is not Extension.wake_token
        self.may_wake = own_token or self.extension.woken_by != ()

    def call(self, function: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
        try:
            return function(*args, **named)
        except PLUGIN_FAULTS as error:
            raise self.blame(error) from error

    def call_or_reject(self, function: Callable[P, T], *args: P.args, **named: P.kwargs) -> T:
        """As `call`, for the methods that may raise `Rejected`."""
        try:
            return function(*args, **named)
        except Rejected:
            raise
        except PLUGIN_FAULTS as error:
            raise self.blame(error) from error

    def ask(self, method: Callable[[S, Cluster], T], subject: S, cluster: Cluster) -> T | None:
        """For answers that scheduling can do without. A failure is logged, and gives None."""
        try:
            with cluster.limit:
                return self.call(method, subject, cluster)
        except PluginError:
            return None

    def returning(self, kind: Any, result: T) -> T:
        """The result of a call, checked."""
        if not isinstance(result, kind):
            raise self.blame(TypeError(f"it returned {type(result).__name__}"))
        return result

    def wake_token(self, cluster: Cluster) -> Hashable:
        try:
            return self.call(self.extension.wake_token, cluster)
        except PluginError:  # logged, and doubt wakes
            return cluster.version_of(None)

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        try:
            return self.call(self.extension.wake_token_of, pod, cluster)
        except PluginError:
            return cluster.version_of(None)

    def blame(self, error: BaseException, node: str = "") -> PluginError:
        """Each place that raises gets its traceback logged once, however many pods meet it."""
        if isinstance(error, PluginError):  # another plugin's, met in a dry run
            return PluginError(str(error), overran=error.overran)
        overran = isinstance(error, Overrun)
        problem = str(error) if overran else f"{type(error).__name__}: {error}"[:500]
        where = f" (on node {node})" if node else ""
        message = self.says(problem + where)
        lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__))
        if (place := (self.name, type(error), lines)) not in _logged:
            _logged[place] = True
            _log.error("%s", message, exc_info=error)
        return PluginError(message, overran=overran)

    def says(self, problem: str) -> str:
        return f'running {self.point} plugin "{self.name}": {problem}'


def integers(result: object, count: int, *, scores: bool) -> Ints:
    """An external plugin's value for each node, checked. Final `scores` are from 0 to 100."""
    values = np.asarray(result)
    if values.shape != (count,) or (count and values.dtype.kind not in "biu"):
        raise TypeError(f"must give one integer for each node, not {values.dtype}")
    values = values.astype(np.int64, copy=False)
    if scores and count and not 0 <= values.min() <= values.max() <= MAX_SCORE:
        raise ValueError(f"scores from {values.min()} to {values.max()} are not in 0 to 100")
    return values


class CheckedState(FilterState, ScoreState):
    """Stands before the state of an external cluster-wide rule."""

    def __init__(self, step: Step[Any], state: Any, cluster: Cluster) -> None:
        self.state = state
        self._step = step
        self._table = cluster.table

    def add(self, pod: Pod, row: int, change: Change) -> None:
        self._step.call(self.state.add, pod, row, change)

    def outdated_by(self, pod: Pod) -> bool:
        return bool(self._step.call(self.state.outdated_by, pod))

    def checks(self) -> Checks:
        def read() -> Checks:
            rows = len(self._table.infos)
            return [
                (int(code), integers(passes, rows, scores=False) != 0)
                for code, passes in self.state.checks()
            ]

        return self._step.call(read)

    def reject_row(self, row: int) -> int:
        return self._step.call(lambda: int(self.state.reject_row(row)))

    def confirm(self, rows: Rows) -> None:
        self._step.call(self.state.confirm, rows)

    def copies(self, rows: Rows) -> Ints | None:
        def read() -> Ints | None:
            counts = self.state.copies(rows)
            return None if counts is None else integers(counts, len(rows), scores=False)

        return self._step.call(read)

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        return self._step.call(lambda: list(self.state.obstacles(row)))

    def distances(self, rows: Rows) -> Floats | None:
        def read() -> Floats | None:
            found = self.state.distances(rows)
            return None if found is None else np.asarray(found, np.float64).reshape(len(rows))

        return self._step.call(read)

    def scores(self, rows: Rows) -> Ints | None:
        def read() -> Ints | None:
            scores = self.state.scores(rows)
            return None if scores is None else integers(scores, len(rows), scores=True)

        return self._step.call(read)
