"""The leader's side of one worker: keeps its shards in sync, and asks it for results.

A worker gets nodes and the sums over their pods, never the pods. Counts for spread and affinity
stay on the leader, which must keep them anyway to recheck each winner.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from workers.engine import Engine, WorkerResults
from workers.engine.replies import Values
from workers.engine.shortlist import Listing, Shortlist
from workers.framework.queries import Query
from workers.sharding import wire
from workers.sharding.questions import Questions
from workers.sharding.work import WorkItem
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
    shortlists: Sequence[Shortlist] = ()
    positions: Rows = field(default_factory=lambda: np.zeros(0, np.intp))

    @property
    def questions(self) -> tuple[int, int]:
        return len(self.queries), len(self.shortlists)

    def read(self, listed: wire.Listing) -> Listing:
        count = len(self.rows)
        beyond = any(max(best, default=0) >= count for best, _ in listed.ladders)
        if beyond or listed.feasible > count or len(listed.fits) not in (0, (count + 7) // 8):
            raise wire.WireError(f"a list is not of the {count} nodes")
        return Listing(
            self.asked,
            self.rows,
            self.positions,
            self.clock,
            listed.ladders,
            listed.feasible,
            listed.fits,
        )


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
        items: Sequence[WorkItem],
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

        questions = Questions(items)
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
            questions.in_full,
            questions.mean_input_bytes,
            list(questions.shortlists),
            layout.positions(asked),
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
                len(items),
                questions.steps,
                questions.queries,
                len(questions.in_full),
                list(questions.shortlists.values()),
                questions.guards,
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
        listings: list[tuple[Shortlist, Listing]] = []
        errors, count = [], len(sent.rows)
        if message.synced:
            if (len(message.results), len(message.listings)) != sent.questions:
                raise wire.WireError("the reply does not have one result for each question")
            for i, (query, result) in enumerate(zip(sent.queries, message.results, strict=True)):
                if isinstance(result, list):
                    errors.append(" ".join(result)[:1000])
                    continue
                results[query] = wire.unpack_values(result, count)
                if query.step.on_demand:
                    evaluated[query] = wire.unpack_mask(message.evaluated.get(i, b""), count)
            for shortlist, listed in zip(sent.shortlists, message.listings, strict=True):
                if isinstance(listed, str):
                    errors.append(listed[:1000])
                elif listed:
                    listings.append((shortlist, sent.read(listed)))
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
            listings,
            sent.input_bytes,
        )
