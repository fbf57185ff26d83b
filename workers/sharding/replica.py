"""A worker's copy of its shards. It needs no configuration and no access to the API server."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache

from workers.engine.results import Evaluator
from workers.framework.calls import PluginError
from workers.framework.queries import RuleStep
from workers.framework.registry import registry
from workers.sharding import wire
from workers.sharding.answering import Answering
from workers.state.shards import Layout, shard_of
from workers.state.table import ABSENT, NodeInfo, NodeTable


@dataclass(frozen=True)
class Handled:
    reply: bytes
    nodes: int
    classes: int
    seconds: dict[RuleStep, float]

    def seconds_by_plugin(self, *, filters: bool) -> dict[str, float]:
        spent: dict[str, float] = {}
        for step, seconds in self.seconds.items():
            if step.is_filter == filters:
                spent[step.name] = spent.get(step.name, 0) + seconds
        return spent


class ShardReplica:
    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock = clock or float
        self._steps: LRUCache[tuple[str, bool, bytes], RuleStep] = LRUCache(128)
        self._start_over("")

    def _start_over(self, sender: str) -> None:
        self._sender, self._sequence = sender, 0
        self._shards: frozenset[int] = frozenset()
        self._table = NodeTable()
        self._layout = Layout(self._table)
        self._evaluator = Evaluator(self._table, self._layout)

    def handle(self, request: bytes) -> Handled:
        message = wire.decode(request, wire.Request)
        steps = [self._step(spec) for spec in message.steps]
        _check(message, steps)
        if message.sender != self._sender:
            self._start_over(message.sender)
        # An overtaken request must not turn the state back.
        synced = self._sequence <= message.sequence and (
            not message.kept or (message.kept <= self._shards and message.base <= self._sequence)
        )
        reply = wire.Reply(message.sender, message.sequence, synced, [])
        if not synced:
            return Handled(wire.encode(reply), 0, message.classes, {})
        self._update(message)
        shards = self._shards - message.skipped
        queries = [(steps[index], raw) for index, raw in message.queries]
        rows = self._layout.rows(shards)
        answering = Answering(queries, self._table, self._evaluator, shards, rows, self._clock)
        answering.in_full(message.in_full, message.guards, reply)
        reply.listings = [answering.listing(asked) for asked in message.shortlists]
        return Handled(wire.encode(reply), self._table.count, message.classes, answering.seconds)

    def _step(self, spec: wire.StepSpec) -> RuleStep:
        key = (spec.plugin, spec.is_filter, spec.args)
        if step := self._steps.get(key):
            return step
        if spec.plugin not in registry():
            raise wire.WireError(f"plugin {spec.plugin[:80]!r} is not installed on this worker")
        try:
            args = msgspec.json.decode(spec.args, type=registry()[spec.plugin].args)
            step = RuleStep(spec.plugin, "filter" if spec.is_filter else "score", args)
        except (ValueError, RecursionError, PluginError) as error:
            raise wire.WireError(f"plugin {spec.plugin}: {error}") from None
        self._steps[key] = step
        return step

    def _update(self, message: wire.Request) -> None:
        table, shards = self._table, message.kept | message.fresh
        sent = {node.name for node in message.nodes}
        for name in (*sent, *(usage.node for usage in message.usage)):
            shard = shard_of(name)
            held = name in table.row_of and shard in message.kept
            if shard not in shards or not (held or name in sent):
                self._start_over("")
                raise wire.WireError(f"node {name[:80]!r} is not in the request's shards")

        if dropped := self._shards - message.kept:
            for row in self._layout.rows(dropped).tolist():
                if (name := table.infos[row].node.name) not in sent:
                    table.infos[row].pods = 0
                    table.set_node(name, ABSENT)
        for node in message.nodes:
            table.set_node(node.name, node)
        for usage in message.usage:
            row = table.row_of[usage.node]
            table.infos[row] = NodeInfo(
                table.infos[row].node,
                row,
                usage.pods,
                usage.nonzero_cpu,
                usage.nonzero_memory,
                usage.requested,
                usage.ports,
            )
            table.changes.touch(row)
        self._shards, self._sequence = shards, message.sequence


def _check(message: wire.Request, steps: list[RuleStep]) -> None:
    for index, _ in message.queries:
        if index >= len(steps):
            raise wire.WireError("a query refers to no step")
        if not steps[index].local:
            raise wire.WireError(f"plugin {steps[index].name} runs only on the leader")
    guards = (guard for alternatives in message.guards.values() for guard in alternatives)
    if any(position >= message.in_full for guard in guards for position in guard):
        raise wire.WireError("a guard refers to no query")
    used = [message.in_full - 1]
    for asked in message.shortlists:
        used += asked.filters + [position for position, _ in asked.scores]
    if max(used) >= len(message.queries):
        raise wire.WireError("a question refers to no query")
