"""A filter or a score together with its input: the unit that is evaluated, cached and sent."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from workers.framework.api import BaseFilter, Filter, Rule, Score
from workers.framework.args import Args
from workers.framework.calls import Step, integers
from workers.framework.cluster_rules import DeviceFilter
from workers.state import overrun
from workers.state.overrun import PLUGIN_FAULTS
from workers.state.table import Ints, NodeInfo, NodeTable, Rows


class RuleStep(Step[Rule[Any]]):
    """One plugin's filter or score."""

    def __init__(self, name: str, point: str, args: Args) -> None:
        super().__init__(name, point, args)
        self.is_filter = point == "filter"
        self.rule = rule = self.extension
        self.local = isinstance(rule, Filter | Score)
        """It judges each node alone."""
        self.on_demand = self.local and self.external
        """Of unknown cost, and perhaps undefined on some nodes: it runs only on those that have
        passed the built-in filters. A built-in rule is quicker to run on all nodes at once."""
        self.matches_devices = isinstance(rule, DeviceFilter)
        self.dynamic = rule.reads_usage
        self.normalizes = isinstance(rule, Score) and type(rule).normalize is not Score.normalize
        if isinstance(rule, Filter):
            self.on_node, self.on_rows = rule.reject_node, rule.reject
            self.vectorised = type(rule).reject is not Filter.reject
        elif isinstance(rule, Score):
            self.on_node, self.on_rows = rule.score_node, rule.score
            self.vectorised = type(rule).score is not Score.score

    @cached_property
    def _decoder(self) -> msgspec.msgpack.Decoder[Any]:
        return msgspec.msgpack.Decoder(self.rule.input_type)

    def decode_input(self, raw: msgspec.Raw) -> Any:
        return self._decoder.decode(raw)

    @cached_property
    def score_of_zeros(self) -> int:
        """What each node gets if the raw score is 0 on all of them. For a built-in score."""
        assert isinstance(self.rule, Score)
        return int(self.rule.normalize(np.zeros(1, np.int64)).item())


class Query:
    """Within a batch there is one for each distinct step and input, so identity is equality."""

    __slots__ = ("input", "key", "step")

    def __init__(self, step: RuleStep, input: Any, key: Hashable) -> None:
        self.step = step
        self.input = input
        self.key = key
        """The same in every batch."""

    def on_node(self, info: NodeInfo) -> int:
        step = self.step
        try:
            overrun.check()
            result = step.on_node(self.input, info)
            return self._checked([result], 1).item() if step.external else result
        except PLUGIN_FAULTS as error:
            raise step.blame(error, info.node.name) from error

    def on_rows(self, table: NodeTable, rows: Rows) -> np.ndarray[Any, Any]:
        step = self.step
        if not len(rows):
            return np.zeros(0, np.int64)
        if not step.vectorised:
            return self._node_by_node([table.infos[row] for row in rows.tolist()])
        try:
            overrun.check()
            result = step.on_rows(self.input, table, rows)
            return self._checked(result, len(rows)) if step.external else result
        except PLUGIN_FAULTS as error:
            raise step.blame(error) from error

    def _node_by_node(self, infos: list[NodeInfo]) -> Ints:
        on_node, input = self.step.on_node, self.input
        results: list[int] = []
        try:
            for info in infos:
                overrun.check()
                results.append(on_node(input, info))
            return self._checked(results, len(infos))
        except PLUGIN_FAULTS as error:
            node = infos[len(results)].node.name if len(results) < len(infos) else ""
            raise self.step.blame(error, node) from error

    def _checked(self, result: object, count: int) -> Ints:
        return integers(result, count, scores=not (self.step.is_filter or self.step.normalizes))

    def normalize(self, raw: Ints) -> Ints:
        step = self.step
        assert isinstance(step.rule, Score)
        scores = step.call(step.rule.normalize, raw)
        return step.call(integers, scores, len(raw), scores=True) if step.external else scores

    def reasons(self, code: int) -> tuple[str, ...]:
        rule = self.step.rule
        assert isinstance(rule, BaseFilter)
        return self.step.call(lambda: tuple(map(str, rule.reasons(self.input, code))))

    def resolvable(self, code: int) -> bool:
        assert isinstance(self.step.rule, BaseFilter)
        return self.step.call(self.step.rule.resolvable, self.input, code)
