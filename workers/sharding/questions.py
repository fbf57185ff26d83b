"""Work items as a request carries them, with each step and each query once."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Raw

from workers.engine.classes import PodClass
from workers.engine.shortlist import Shortlist
from workers.framework.queries import Query, RuleStep
from workers.sharding import wire
from workers.sharding.work import WorkItem

_encode = msgspec.msgpack.Encoder().encode


class Questions:
    """What needs an outside plugin's input that cannot be encoded is left for the leader."""

    def __init__(self, items: Sequence[WorkItem]) -> None:
        self.queries: list[tuple[int, Raw]] = []
        self._steps: dict[RuleStep, int] = {}
        self._positions: dict[Query, int] = {}
        self._add(query for item in items for query in item.queries)
        self.in_full = list(self._positions)
        self.mean_input_bytes = sum(len(raw) for _, raw in self.queries) // (len(self.queries) or 1)
        self.guards = self._guards(item.cls for item in items if item.kind)
        self.shortlists: dict[Shortlist, wire.Shortlisting] = {}
        for item in items:
            if item.shortlist:
                self._ask_for(item.shortlist)
        self.steps = [wire.StepSpec(step.name, step.is_filter, step.args) for step in self._steps]

    def _add(self, queries: Iterable[Query]) -> bool:
        """False if one of them could not be."""
        steps, positions, whole = self._steps, self._positions, True
        for query in queries:
            if query not in positions:
                try:
                    raw = Raw(_encode(query.input))
                except (TypeError, ValueError, OverflowError):
                    whole = False
                    continue
                positions[query] = len(self.queries)
                self.queries.append((steps.setdefault(query.step, len(steps)), raw))
        return whole

    def _guards(self, classes: Iterable[PodClass]) -> dict[int, list[list[int]]]:
        """An on-demand query is needed only on nodes that pass one of its sets of filters."""
        at, guards = self._positions, dict[int, set[tuple[int, ...]]]()
        for cls in classes:
            asked = [query for query in cls.local if query in at]
            filters = [query for query in asked if query.step.is_filter]
            built_in = [query for query in filters if not query.step.on_demand]
            for query in asked:
                if query.step.on_demand:
                    guard = built_in if query.step.is_filter else filters
                    guards.setdefault(at[query], set()).add(tuple([at[each] for each in guard]))
        return {position: list(map(list, each)) for position, each in guards.items()}

    def _ask_for(self, shortlist: Shortlist) -> None:
        cls, at = shortlist.cls, self._positions
        if self._add(cls.local):
            weights = cls.pipeline.weights
            self.shortlists[shortlist] = wire.Shortlisting(
                [at[query] for query in cls.local if query.step.is_filter],
                [(at[q], weights[q.step]) for q in cls.local if not q.step.is_filter],
                shortlist.tie_key,
                shortlist.ahead,
            )
