"""The leader's side of one worker: keeps its shards in sync, and asks it for results.

A worker gets nodes and the sums over their pods, never the pods. Counts for spread and affinity
stay on the leader, which must keep them anyway to recheck each winner.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec import Raw

from workers.engine import Batch, Engine, WorkerResults
from workers.engine.replies import Values
from workers.framework.queries import Query, RuleStep
from workers.sharding import wire
from workers.state.shards import SHARDS
from workers.state.table import Journal, Mask, NodeInfo, Rows

NODES_PER_REQUEST = 1000
"""Bounds the work of one request, though a request always has room for one shard."""
_USAGE_PER_REQUEST = 8 * NODES_PER_REQUEST
_REQUESTS_REMEMBERED = 8


@dataclass(frozen=True)
class _Sent:
    sequence: int = 0
    shards: frozenset[int] = frozenset()
    clock: int = 0
    node_clock: int = 0
    asked: frozenset[int] = frozenset()
    rows: Rows = field(default_factory=lambda: np.zeros(0, np.intp))
    """Of the shards that were asked about, as they were then."""
    queries: Sequence[Query] = ()
    input_bytes: int = 0


class ShardSender:
    """Several requests may be under way: each builds on the last one that was confirmed."""

    def __init__(self, engine: Engine) -> None:
        self._state = engine.state
        self._id = secrets.token_hex(8)
        self._sequence = 0
        self._unconfirmed: dict[int, _Sent] = {}  # by sequence
        self._confirmed = _Sent()
        self.synced: frozenset[int] = frozenset()
        """The shards that the worker is known to hold, up to the last confirmed request."""

    def request(
        self,
        batch: Batch | None,
        shards: frozenset[int],
        skipped: frozenset[int] = frozenset(),
    ) -> bytes:
        """Changes since the last confirmed request, some unsynced shards, and the work."""
        table, layout, since = self._state.table, self._state.layout, self._confirmed
        # A shard that lost a node is sent anew, which saves keeping a log of removals.
        kept = frozenset(s for s in self.synced & shards if layout.last_removal[s] <= since.clock)
        nodes = self._changed(table.node_changes, since.node_clock, kept)
        usage = self._changed(table.changes, since.clock, kept)
        if len(nodes) > NODES_PER_REQUEST or len(usage) > _USAGE_PER_REQUEST:
            kept, nodes, usage = frozenset(), [], []
        fresh = self._affordable(shards - kept, NODES_PER_REQUEST - len(nodes))
        if fresh:
            snapshot = [table.infos[row] for row in layout.rows(fresh).tolist()]
            nodes += snapshot
            usage += snapshot

        steps: dict[RuleStep, int] = {}
        inputs = _encode_inputs(batch.queries) if batch else {}
        queries = [(steps.setdefault(q.step, len(steps)), raw) for q, raw in inputs.items()]
        self.synced = kept
        self._sequence += 1
        asked = (kept | fresh) - skipped
        self._unconfirmed.pop(self._sequence - _REQUESTS_REMEMBERED, None)
        self._unconfirmed[self._sequence] = _Sent(
            self._sequence,
            kept | fresh,
            table.changes.clock,
            table.node_changes.clock,
            asked,
            layout.rows(asked),
            list(inputs),
            sum(map(len, inputs.values())) // max(1, len(inputs)),
        )
        return wire.encode(
            wire.Request(
                self._id,
                self._sequence,
                since.sequence,
                kept,
                fresh,
                [info.node for info in nodes],
                [wire.NodeSums.of(info) for info in usage],
                len(batch.classes) if batch else 0,
                [wire.StepSpec(step.name, step.is_filter, step.args) for step in steps],
                queries,
                _guards(batch, list(inputs)) if batch else {},
                skipped,
            )
        )

    def _changed(self, journal: Journal, clock: int, shards: frozenset[int]) -> list[NodeInfo]:
        if not shards:
            return []
        infos, scope = self._state.table.infos, self._state.evaluator.scope(shards)
        return [infos[row] for row in journal.since(clock) if scope[row]]

    def _affordable(self, shards: frozenset[int], budget: int) -> frozenset[int]:
        if not shards:
            return shards
        layout = self._state.layout
        sizes = np.bincount(layout.shards().take(layout.rows()), minlength=SHARDS)
        chosen: list[int] = []
        for shard in sorted(shards):
            budget -= sizes[shard]
            if chosen and budget < 0:
                break
            chosen.append(shard)
        return frozenset(chosen)

    def accept(self, reply: bytes) -> WorkerResults:
        """Read the reply to a request that is later than the last one confirmed."""
        message = wire.decode(reply, wire.Reply)
        sent = self._unconfirmed.pop(message.sequence, None)
        if message.sender != self._id or not sent or sent.sequence < self._confirmed.sequence:
            raise wire.WireError("the reply is to another request")
        results: dict[Query, Values] = {}
        evaluated: dict[Query, Mask] = {}
        errors, count = [], len(sent.rows)
        if message.synced:
            if len(message.results) != len(sent.queries):
                raise wire.WireError("the reply does not have one result for each query")
            for i, (query, result) in enumerate(zip(sent.queries, message.results, strict=True)):
                if isinstance(result, list):
                    errors.append(" ".join(result)[:1000])
                    continue
                results[query] = wire.unpack_values(result, count)
                if query.step.on_demand:
                    evaluated[query] = wire.unpack_mask(message.evaluated.get(i, b""), count)
        self.synced = sent.shards if message.synced else frozenset()
        self._confirmed = sent
        return WorkerResults(
            sent.asked if message.synced else frozenset(),
            sent.rows,
            results,
            sent.clock,
            sent.node_clock,
            evaluated,
            tuple(errors),
            sent.input_bytes,
        )


def _guards(batch: Batch, queries: Sequence[Query]) -> dict[int, list[list[int]]]:
    guards = batch.guards()
    position = {query: i for i, query in enumerate(queries)} if guards else {}
    return {
        position[query]: [[position[q] for q in guard if q in position] for guard in alternatives]
        for query, alternatives in guards.items()
        if query in position
    }


def _encode_inputs(queries: Sequence[Query]) -> dict[Query, Raw]:
    """An external plugin's input that cannot be encoded is left for the leader to evaluate."""
    encoded = {}
    for query in queries:
        try:
            encoded[query] = Raw(msgspec.msgpack.encode(query.input))
        except (TypeError, ValueError, OverflowError):
            continue
    return encoded
