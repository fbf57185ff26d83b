"""What the pods of one batch share: results for each query, and the cluster-wide rules' states."""

from collections.abc import Iterable

from workers.engine.results import Results
from workers.engine.shortlist import Shortlist
from workers.engine.state import EngineState
from workers.framework.calls import CheckedState
from workers.framework.cluster_rules import ClusterFilter, ClusterScore, State
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.pod_index import Placement
from workers.state.shards import ALL_SHARDS
from workers.state.table import Change, Ints, Rows


class BatchState:
    """Valid while the cluster changes only by placements that are appended to `placed`."""

    def __init__(self, state: EngineState, *, use_replies: bool = False) -> None:
        self.engine = state
        self.live = state.evaluator.scope(ALL_SHARDS)
        self.placed: list[Placement] = []
        self.rests_on_replies = False
        """Whether any value that it has given out was a worker's."""
        self._use_replies = use_replies
        self._results: dict[Query, Results] = {}
        self._states: dict[Query, tuple[State, int]] = {}

    def without_replies(self) -> "BatchState":
        """A twin that evaluates every shard itself. It shares placements and states."""
        twin = BatchState(self.engine)
        twin.placed, twin._states = self.placed, self._states
        return twin

    def take_shortlist(self, pod: Pod) -> Shortlist | None:
        """It serves one attempt."""
        return self.engine.evaluator.shortlists.pop(pod.uid, None) if self._use_replies else None

    def values(self, query: Query, rows: Rows) -> Ints:
        """Of any node-local query."""
        if not query.step.on_demand:
            return self.results(query).at(rows)
        if not self._use_replies:
            return self.engine.evaluator.on_demand(query).at(rows)
        results = self.engine.evaluator.on_demand_with_replies(query)
        self.rests_on_replies |= results.replied
        return results.at(rows)

    def results(self, query: Query) -> Results:
        """Of a built-in node-local query, on every node."""
        results = self._results.get(query)
        if results is not None:
            results.refresh()
            return results
        if self._use_replies:
            results = self.engine.evaluator.with_replies(query)
            self.rests_on_replies |= results.replied
        else:
            results = self.engine.evaluator.evaluate(query, ALL_SHARDS)
        self._results[query] = results
        return results

    def state(self, query: Query) -> State:
        """Of a cluster-wide query. May raise `Rejected`."""
        state, seen = self._states.get(query) or (None, 0)
        if state is not None and seen == len(self.placed):
            return state
        if state is None or not _follow(state, self.placed[seen:]):
            self._states.pop(query, None)
            state = self._start(query)
        self._states[query] = (state, len(self.placed))
        return state

    def _start(self, query: Query) -> State:
        self.engine.limit.check()
        step, cluster = query.step, self.engine.cluster
        assert isinstance(step.rule, ClusterFilter | ClusterScore)
        state = step.call_or_reject(step.rule.start, query.input, cluster)
        return CheckedState(step, state, cluster) if step.external else state

    def forget(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self.engine.evaluator.done_with(query)
            self._results.pop(query, None)
            self._states.pop(query, None)


def _follow(state: State, placements: list[Placement]) -> bool:
    """False if the state cannot."""
    for placement in placements:
        if state.outdated_by(placement.pod):
            return False
        state.add(placement.pod, placement.row, Change.ADD)
    return True
