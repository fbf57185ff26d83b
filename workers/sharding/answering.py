"""A worker's answers to one request: values for every node, and lists of the best nodes."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from workers.engine.replies import Array
from workers.engine.results import Evaluator
from workers.engine.ties import random_ranks
from workers.framework.calls import PluginError
from workers.framework.queries import Query, RuleStep
from workers.sharding import wire
from workers.state.shards import SHARDS
from workers.state.table import Ints, Mask, NodeTable, Rows

_MOST_LADDERS = 64
_FROM_A_TIE = 24
"""Each pod breaks ties its own way, so those ahead seldom take many of another's first choices."""


class Answering:
    """For the nodes of some shards, in the order of their names."""

    def __init__(
        self,
        queries: Sequence[tuple[RuleStep, msgspec.Raw]],
        table: NodeTable,
        evaluator: Evaluator,
        shards: frozenset[int],
        rows: Rows,
        clock: Callable[[], float],
    ) -> None:
        self.seconds: dict[RuleStep, float] = {}
        self._queries, self._table, self._evaluator = queries, table, evaluator
        self._shards, self._rows, self._clock = shards, rows, clock
        self._static: dict[int, Array | None] = {}  # None if it is 0 on every node

    def _values(self, position: int, wanted: Mask | None = None) -> Array:
        """An on-demand query is evaluated only where it is `wanted`, and is 0 elsewhere."""
        step, raw = self._queries[position]
        started, rows = self._clock(), self._rows
        try:
            input = step.call(step.decode_input, raw)
            query = Query(step, input, (step, bytes(raw)))
            if wanted is not None:
                values = np.zeros(len(rows), np.int64)
                values[wanted] = self._evaluator.on_demand(query).at(rows[wanted])
                return values
            if step.dynamic:  # the leader keeps those that come up again
                return query.on_rows(self._table, rows)
            return self._evaluator.evaluate(query, self._shards).values.take(rows)
        finally:
            self.seconds[step] = self.seconds.get(step, 0) + self._clock() - started

    def in_full(self, count: int, guards: dict[int, list[list[int]]], reply: wire.Reply) -> None:
        """Of the first `count` queries."""
        steps = [step for step, _ in self._queries[:count]]
        passing: dict[int, Mask] = {}
        reply.results = [0] * count
        # Guards come before what they guard: built-in rules, other filters, other scores.
        for i in sorted(range(count), key=lambda i: (steps[i].on_demand, not steps[i].is_filter)):
            wanted = None
            if steps[i].on_demand:
                wanted = _passing_any(guards.get(i, [[]]), passing, len(self._rows))
                reply.evaluated[i] = wire.pack_mask(wanted)
            try:
                values = self._values(i, wanted)
            except PluginError as error:
                reply.results[i] = [str(error)]
                continue
            reply.results[i] = wire.pack_values(values)
            if guards and steps[i].is_filter:
                passing[i] = values == 0

    def listing(self, asked: wire.Shortlisting) -> wire.Listing | str | None:
        """Or what went wrong in a plugin. None if there are too many ladders to be of use."""
        try:
            fits = self._fits(asked.filters)
            feasible = len(self._rows) if fits is None else int(np.count_nonzero(fits))
            totals, normalised = self._scores(asked.scores)
        except PluginError as error:
            return str(error)
        # The pods ahead take the best nodes first, and the shards have even shares of those.
        length = 2 * asked.ahead * len(self._shards) // SHARDS + _FROM_A_TIE
        ladders = _ladders(fits, normalised) if feasible else []
        if len(ladders) > _MOST_LADDERS:
            return None
        listed = [self._best(each, totals, asked.tie_key, length) for each in ladders]
        return wire.Listing(listed, feasible, b"" if fits is None else wire.pack_mask(fits))

    def _unless_zero(self, position: int) -> Array | None:
        if position in self._static:
            return self._static[position]
        values, step = self._values(position), self._queries[position][0]
        found = values if np.count_nonzero(values) else None
        if not step.dynamic:
            self._static[position] = found
        return found

    def _fits(self, filters: list[int]) -> Mask | None:
        """None if every node fits."""
        fits = None
        for position in filters:
            if (codes := self._unless_zero(position)) is not None:
                fits = codes == 0 if fits is None else fits & (codes == 0)
        return fits

    def _scores(self, scores: list[tuple[int, int]]) -> tuple[Ints, list[Array]]:
        """The weighted sum of those that need no normalising, and the others' raw values."""
        totals, normalised = np.zeros(len(self._rows), np.int64), []
        for position, weight in scores:
            if (values := self._unless_zero(position)) is None:
                continue
            if self._queries[position][0].normalizes:
                normalised.append(values)
            else:
                totals += values if weight == 1 else values * weight
        return totals, normalised

    def _best(
        self, among: Rows | None, totals: Ints, tie_key: int, length: int
    ) -> tuple[list[int], bool]:
        """All that beat the total at place `length`, and the first few of those that have it."""
        if among is not None:
            totals = totals.take(among)
        count = len(totals)
        cut = _total_at(totals, min(length, count))
        better, tied = (totals > cut).nonzero()[0], (totals == cut).nonzero()[0]
        rows = self._rows if among is None else self._rows.take(among)
        if len(tied) > _FROM_A_TIE:
            ranks = random_ranks(self._table, rows.take(tied), tie_key)
            tied = tied.take(ranks.argpartition(-_FROM_A_TIE)[-_FROM_A_TIE:])
        best = np.concatenate((better, tied))
        ranks = random_ranks(self._table, rows.take(best), tie_key)
        best = best.take(np.lexsort((ranks, totals.take(best)))[::-1])
        return (best if among is None else among.take(best)).tolist(), len(best) == count


def _total_at(totals: Ints, place: int) -> int:
    """Counted from 1, the highest."""
    highest: int = totals.item(totals.argmax())
    if np.count_nonzero(totals == highest) >= place:  # as on nodes that are alike
        return highest
    return int(np.partition(totals, -place)[-place])


def _ladders(fits: Mask | None, normalised: list[Array]) -> list[Rows | None]:
    """The feasible positions, grouped by their raw values. None stands for all positions."""
    if not normalised:
        return [None if fits is None else fits.nonzero()[0]]
    left = np.arange(len(normalised[0])) if fits is None else fits.nonzero()[0]
    ladders: list[Rows | None] = []
    while len(left) and len(ladders) <= _MOST_LADDERS:
        alike = np.logical_and.reduce([raw.take(left) == raw[left[0]] for raw in normalised])
        ladders.append(left[alike])
        left = left[~alike]
    return ladders


def _passing_any(guards: list[list[int]], passing: dict[int, Mask], count: int) -> Mask:
    """A filter that failed passes no node."""
    found = np.zeros(count, np.bool_)
    for guard in guards:
        if all(position in passing for position in guard):
            found |= np.logical_and.reduce([passing[position] for position in guard])
            if found.all():
                break
    return found
