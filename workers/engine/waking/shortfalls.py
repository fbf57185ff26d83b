"""Units that wait for a sum to grow. Only as many are woken as the sum could serve."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workers.engine.state import EngineState
from workers.framework.calls import Step
from workers.framework.limits import Gauge, Shortfall
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.overrun import PLUGIN_FAULTS

_log = logging.getLogger("berth")
Source = Step[Any] | None
"""The limit whose gauges they are, or None for room on nodes."""


@dataclass(eq=False, slots=True)
class _Line:
    source: Source
    gauge: Gauge
    needs: dict[str, int] = field(default_factory=dict)
    """By the UID of each waiting unit's first pod."""
    promised: dict[str, int] = field(default_factory=dict)
    """The same for those that were woken, until their attempt."""
    least: int = 0
    """No unit in the line needs less."""


class _Waiter(NamedTuple):
    unit: Unit
    """Its key is the UID."""
    pods: Collection[Pod]
    lines: list[_Line]

    def rank(self) -> tuple[int, float, str]:
        return -self.unit.priority, self.unit.created, self.unit.name


class Shortfalls:
    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._lines: dict[Source, dict[Gauge, _Line]] = defaultdict(dict)
        self._tokens: dict[Source, Hashable] = {}
        self._waiting: dict[str, _Waiter] = {}
        self._promised: dict[str, _Line] = {}
        self._due: set[_Line] = set()

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    def add(self, uid: str, pods: Collection[Pod], source: Source, of: Iterable[Shortfall]) -> None:
        lines = []
        for gauge, needed in of:
            by_gauge = self._lines[source]
            line = by_gauge.get(gauge) or by_gauge.setdefault(gauge, _Line(source, gauge))
            line.least = min(line.least, needed) if line.needs else needed
            line.needs[uid] = needed
            lines.append(line)
        unit = self._state.units.peek(next(iter(pods)))._replace(key=uid)
        self._waiting[uid] = _Waiter(unit, pods, lines)

    def remove(self, uid: str) -> None:
        waiter = self._waiting.pop(uid, None)
        for line in waiter.lines if waiter else ():
            line.needs.pop(uid, None)
            self._drop_if_empty(line)

    def attempted(self, uid: str) -> None:
        """What the unit was woken for is now taken, or else the next one's to try."""
        if line := self._promised.pop(uid, None):
            del line.promised[uid]
            self._due.add(line)
            self._drop_if_empty(line)

    def _drop_if_empty(self, line: _Line) -> None:
        if not (line.needs or line.promised):
            self._lines[line.source].pop(line.gauge, None)
            self._due.discard(line)

    def met(self) -> list[str]:
        """The first UIDs of the units to wake."""
        cluster, due = self._state.cluster, self._due
        for source, lines in self._lines.items():
            with self._state.limit:
                token = source.wake_token(cluster) if source else cluster.table.changes.clock
            if token != self._tokens.get(source):
                self._tokens[source] = token
                due.update(lines.values())
        self._due = set()
        return [uid for line in due if line.needs for uid in self._serve(line)]

    def _serve(self, line: _Line) -> list[str]:
        try:
            with self._state.limit:
                left = line.gauge.read(self._state.cluster) - sum(line.promised.values())
        except PLUGIN_FAULTS:  # their attempts will meet it again, and report it
            _log.debug("A gauge failed.", exc_info=True)
            return list(line.needs)
        served: list[str] = []
        for uid in self._in_queue_order(line, left) if left >= line.least else ():
            if uid not in self._promised and (needed := line.needs[uid]) <= left:
                left -= needed
                line.promised[uid], self._promised[uid] = needed, line
                served.append(uid)
            if left < line.least:
                break
        return served

    def _in_queue_order(self, line: _Line, left: int) -> Iterable[str]:
        """Those that need no more than is left, and are among their namespace's first."""
        by_namespace: defaultdict[str, list[_Waiter]] = defaultdict(list)
        for uid, needed in line.needs.items():
            if needed <= left:
                waiter = self._waiting[uid]
                by_namespace[waiter.unit.namespace].append(waiter)
        most = left // line.least if line.least > 0 else len(line.needs)
        firsts = (heapq.nsmallest(most, some, _Waiter.rank) for some in by_namespace.values())
        ordered = self._state.queue_order.sort((w.unit, w.pods) for some in firsts for w in some)
        return (unit.key for unit in ordered)
