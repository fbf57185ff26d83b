"""The leader's side of one worker: keeps its shards in sync, and asks it for results.

A worker gets nodes and the sums over their pods, never the pods. Counts for spread and affinity
stay on the leader, which must keep them anyway to recheck each winner.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from msgspec import Raw

from workers.engine import Answer, Batch, Engine
from workers.engine.batch_state import Values
from workers.framework.queries import Query, RuleStep
from workers.sharding import wire
from workers.state.shards import SHARDS
from workers.state.table import Journal, Mask, NodeInfo

NODES_PER_REQUEST = 1000
"""Bounds the work of one request, though a request always has room for one shard."""
_USAGE_PER_REQUEST = 8 * NODES_PER_REQUEST


@dataclass(frozen=True)
class _Sent:
    sequence: int = 0
    shards: frozenset[int] = frozenset()
    clock: int = 0
    node_clock: int = 0
    membership: int = 0
    batch: Batch | None = None
    queries: Sequence[Query] = ()


class ShardSender:
    def __init__(self, engine: Engine) -> None:
        self._state = engine.state
        self._id = secrets.token_hex(8)
        self._sent = self._confirmed = _Sent()
        self.synced: frozenset[int] = frozenset()
        """The shards that the worker is known to hold, up to the last confirmed request."""

    def request(self, batch: Batch | None, shards: frozenset[int]) -> bytes:
        """Changes since the last confirmed request, some unsynced shards, and the queries."""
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
        self._sent = _Sent(
            self._sent.sequence + 1,
            kept | fresh,
            table.changes.clock,
            table.node_changes.clock,
            table.membership,
            batch,
            list(inputs),
        )
        return wire.encode(
            wire.Request(
                self._id,
                self._sent.sequence,
                since.sequence,
                kept,
                fresh,
                [info.node for info in nodes],
                [wire.Usage.of(info) for info in usage],
                len(batch.classes) if batch else 0,
                [wire.StepSpec(step.name, step.is_filter, step.args) for step in steps],
                queries,
                _guards(batch, list(inputs)) if batch else {},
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

    def accept(self, reply: bytes) -> Answer:
        """Read the reply to the latest request."""
        message, sent = wire.decode(reply, wire.Reply), self._sent
        if (message.sender, message.sequence) != (self._id, sent.sequence):
            raise wire.WireError("the reply is to another request")
        shards = sent.shards if message.synced else frozenset()
        rows = self._state.layout.rows(shards)
        results: dict[Query, Values] = {}
        evaluated: dict[Query, Mask] = {}
        errors = []
        usable = message.synced and sent.batch and sent.membership == self._state.table.membership
        if usable:
            if len(message.results) != len(sent.queries):
                raise wire.WireError("the reply does not have one result for each query")
            for i, (query, result) in enumerate(zip(sent.queries, message.results, strict=True)):
                if isinstance(result, list):
                    errors.append(" ".join(result)[:1000])
                    continue
                results[query] = (
                    result if isinstance(result, int) else wire.unpack_values(result, len(rows))
                )
                if query.step.on_demand:
                    evaluated[query] = wire.unpack_mask(message.evaluated.get(i, b""), len(rows))
        self.synced = shards
        self._sent = self._confirmed = replace(sent, batch=None, queries=())
        return Answer(
            shards if usable else frozenset(),
            sent.batch,
            rows,
            results,
            sent.clock,
            sent.node_clock,
            evaluated,
            tuple(errors),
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
