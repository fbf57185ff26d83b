"""A batch's questions as a request carries them, with each step and each query once."""

import msgspec
from msgspec import Raw

from workers.engine import Batch
from workers.engine.shortlist import Shortlist
from workers.framework.queries import Query, RuleStep
from workers.sharding import wire

_encode = msgspec.msgpack.Encoder().encode


class Questions:
    """What needs an outside plugin's input that cannot be encoded is left for the leader."""

    def __init__(self, batch: Batch) -> None:
        self.classes = len(batch.classes) + len(batch.shortlists)
        self.queries: list[tuple[int, Raw]] = []
        self._steps: dict[RuleStep, int] = {}
        self._positions: dict[Query, int] = {}
        self._add(batch.queries)
        self.in_full = list(self._positions)
        self.mean_input_bytes = sum(len(raw) for _, raw in self.queries) // (len(self.queries) or 1)
        self.guards = self._guards(batch)
        self.shortlists: dict[Shortlist, wire.Shortlisting] = {}
        for shortlist in batch.shortlists:
            self._ask_for(shortlist)
        self.steps = [wire.StepSpec(step.name, step.is_filter, step.args) for step in self._steps]

    def _add(self, queries: list[Query]) -> bool:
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

    def _guards(self, batch: Batch) -> dict[int, list[list[int]]]:
        at = self._positions
        return {
            at[query]: [[at[each] for each in guard if each in at] for guard in alternatives]
            for query, alternatives in batch.guards().items()
            if query in at
        }

    def _ask_for(self, shortlist: Shortlist) -> None:
        cls, at = shortlist.cls, self._positions
        filters = [query for query in cls.filters if query.step.local]
        scores = [query for query in cls.scores if query.step.local]
        if self._add(filters + scores):
            self.shortlists[shortlist] = wire.Shortlisting(
                [at[query] for query in filters],
                [(at[query], cls.pipeline.weights[query.step]) for query in scores],
                shortlist.tie_key,
                shortlist.ahead,
            )
