"""A worker's copy of its shards. It needs no configuration and no access to the API server."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from workers.engine.queries import Evaluator, PluginError, Query, Step
from workers.framework.registry import registry
from workers.model.base import Pool
from workers.sharding import wire
from workers.state.shards import Layout, shard_of
from workers.state.table import ABSENT, NodeInfo, NodeTable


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
        self._steps: Pool[tuple[str, bool, bytes], Step] = Pool(64)
        self._start_over("")

    def _start_over(self, feed: str) -> None:
        self._feed, self._sequence = feed, 0
        self._shards: frozenset[int] = frozenset()
        self._table = NodeTable()
        self._layout = Layout(self._table)
        self._evaluator = Evaluator(self._table, self._layout)

    def handle(self, request: bytes) -> Handled:
        message = wire.decode(request, wire.Request)
        steps = [self._step(spec) for spec in message.steps]
        if any(index >= len(steps) for index, _ in message.queries):
            raise wire.WireError("a query refers to no step")
        if message.feed != self._feed:
            self._start_over(message.feed)
        # An overtaken request must not turn the state back.
        synced = self._sequence <= message.sequence and (
            not message.kept or (message.kept <= self._shards and message.base <= self._sequence)
        )
        reply = wire.Reply(message.feed, message.sequence, synced, [])
        seconds: dict[bool, dict[str, float]] = {True: {}, False: {}}
        if synced:
            self._update(message)
            for index, raw in message.queries:
                step, started = steps[index], self._clock()
                reply.results.append(self._evaluate(step, bytes(raw)))
                spent = seconds[step.is_filter]
                spent[step.name] = spent.get(step.name, 0) + self._clock() - started
        nodes = self._table.count if synced else 0
        return Handled(wire.encode(reply), nodes, message.classes, seconds[True], seconds[False])

    def _step(self, spec: wire.StepSpec) -> Step:
        key = (spec.plugin, spec.is_filter, spec.args)
        if step := self._steps.get(key):
            return step
        if spec.plugin not in registry():
            raise wire.WireError(f"plugin {spec.plugin[:80]!r} is not installed on this worker")
        try:
            args = msgspec.json.decode(spec.args, type=registry()[spec.plugin].args)
            step = Step(spec.plugin, spec.is_filter, args)
        except (ValueError, RecursionError, PluginError) as error:
            raise wire.WireError(f"plugin {spec.plugin}: {error}") from None
        if not step.local:
            raise wire.WireError(f"plugin {spec.plugin} runs only on the leader")
        return self._steps.put(key, step)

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

    def _evaluate(self, step: Step, raw: bytes) -> bytes | int | list[str]:
        try:
            input = msgspec.msgpack.decode(raw, type=step.rule.input_type)
        except (ValueError, TypeError, RecursionError) as error:
            return [str(step.blame(error))]
        try:
            query = Query(step, input, (step, raw))
            return wire.pack_values(self._evaluator.in_name_order(query, self._shards))
        except PluginError as error:
            return [str(error)]
