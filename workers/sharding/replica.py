"""A worker's copy of its shards. It needs no configuration and no access to the API server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache

from workers.engine.results import Evaluator
from workers.framework.calls import PluginError
from workers.framework.queries import Query, RuleStep
from workers.framework.registry import registry
from workers.sharding import wire
from workers.state.shards import Layout, shard_of
from workers.state.table import ABSENT, Mask, NodeInfo, NodeTable


@dataclass(frozen=True)
class Handled:
    reply: bytes
    nodes: int
    classes: int
    filter_seconds: dict[str, float]
    score_seconds: dict[str, float]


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
        for index, _ in message.queries:
            if index >= len(steps):
                raise wire.WireError("a query refers to no step")
            if not steps[index].local:
                raise wire.WireError(f"plugin {steps[index].name} runs only on the leader")
        guards = (guard for alternatives in message.guards.values() for guard in alternatives)
        if any(position >= len(message.queries) for guard in guards for position in guard):
            raise wire.WireError("a guard refers to no query")
        if message.sender != self._sender:
            self._start_over(message.sender)
        # An overtaken request must not turn the state back.
        synced = self._sequence <= message.sequence and (
            not message.kept or (message.kept <= self._shards and message.base <= self._sequence)
        )
        reply = wire.Reply(message.sender, message.sequence, synced, [])
        seconds: dict[bool, dict[str, float]] = {True: {}, False: {}}
        if synced:
            self._update(message)
            self._answer(message, [steps[index] for index, _ in message.queries], reply, seconds)
        nodes = self._table.count if synced else 0
        return Handled(wire.encode(reply), nodes, message.classes, seconds[True], seconds[False])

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

    def _answer(
        self,
        message: wire.Request,
        steps: list[RuleStep],
        reply: wire.Reply,
        seconds: dict[bool, dict[str, float]],
    ) -> None:
        shards = self._shards - message.skipped
        rows = self._layout.rows(shards)
        passing: dict[int, Mask] = {}
        reply.results = [0] * len(steps)
        # Guards come before what they guard: built-in rules, other filters, other scores.
        order = sorted(
            range(len(steps)), key=lambda i: (steps[i].on_demand, not steps[i].is_filter)
        )
        for position in order:
            step, started = steps[position], self._clock()
            values: np.ndarray[Any, Any]
            try:
                query = _query(step, bytes(message.queries[position][1]))
                if step.on_demand:
                    wanted = _passing_any(message.guards.get(position, [[]]), passing, len(rows))
                    values = np.zeros(len(rows), np.int64)
                    values[wanted] = self._evaluator.on_demand(query).at(rows[wanted])
                    reply.evaluated[position] = wire.pack_mask(wanted)
                else:
                    values = self._evaluator.in_name_order(query, shards)
                reply.results[position] = wire.pack_values(values)
                if message.guards and step.is_filter:
                    passing[position] = values == 0
            except PluginError as error:
                reply.results[position] = [str(error)]
            spent = seconds[step.is_filter]
            spent[step.name] = spent.get(step.name, 0) + self._clock() - started


def _query(step: RuleStep, raw: bytes) -> Query:
    input = step.call(msgspec.msgpack.decode, raw, type=step.rule.input_type)
    return Query(step, input, (step, raw))


def _passing_any(guards: list[list[int]], passing: dict[int, Mask], count: int) -> Mask:
    """A filter that failed passes no node."""
    found = np.zeros(count, np.bool_)
    for guard in guards:
        if all(position in passing for position in guard):
            found |= np.logical_and.reduce([passing[position] for position in guard])
            if found.all():
                break
    return found
