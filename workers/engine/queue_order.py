"""Puts waiting units in the order that the QueueSort plugins give them."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from workers.engine.classes import Pipelines
from workers.framework.calls import PluginError, Step
from workers.framework.queue_sort import Lane, QueuedUnit, QueueSort
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import Unlimited

COMMON_LANE = ""


class QueueOrder:
    """A plugin that fails is logged, and its units go in priority order. None is ever lost."""

    def __init__(self, pipelines: Pipelines, cluster: Cluster, limit: Unlimited) -> None:
        self._pipelines, self._cluster, self._limit = pipelines, cluster, limit
        steps = dict.fromkeys(step for each in pipelines.values() for step in each.queue_sort)
        # Two profiles may give one plugin different arguments, so its name would not do.
        self._prefixes = {step: str(number) for number, step in enumerate(steps)}
        self._steps = {prefix: step for step, prefix in self._prefixes.items()}

    def lane_of(self, unit: Unit, pods: Collection[Pod]) -> str:
        for step in reversed(self._pipelines[next(iter(pods)).scheduler_name].queue_sort):
            try:
                with self._limit:
                    if name := step.call(step.extension.lane, unit, pods, self._cluster):
                        return f"{self._prefixes[step]}/{step.returning(str, name)}"
            except PluginError:
                continue
        return COMMON_LANE

    def merge(self, lanes: Mapping[str, Iterable[QueuedUnit]]) -> Iterator[QueuedUnit]:
        """The keys are from `lane_of`, and each lane's units are sorted."""
        by_plugin: defaultdict[str, list[Lane]] = defaultdict(list)
        for key, units in lanes.items():
            prefix, _, name = key.partition("/")
            if prefix and (lane := Lane(name, units)).head:
                by_plugin[prefix].append(lane)
        streams = [self._drain(self._steps[prefix], own) for prefix, own in by_plugin.items()]
        return iter(heapq.merge(lanes.get(COMMON_LANE, ()), *streams))

    def sort(self, units: Iterable[tuple[Unit, Collection[Pod]]]) -> Iterator[Unit]:
        lanes: defaultdict[str, list[QueuedUnit]] = defaultdict(list)
        for unit, pods in units:
            lanes[self.lane_of(unit, pods)].append(queued(unit, pods))
        return (each.unit for each in self.merge({k: sorted(v) for k, v in lanes.items()}))

    def _drain(self, step: Step[QueueSort], lanes: list[Lane]) -> Iterator[QueuedUnit]:
        with suppress(PluginError):
            with self._limit:
                turns = step.call(step.extension.turns, tuple(lanes), self._cluster)
            own = set(map(id, lanes))
            while True:
                with self._limit:
                    lane = step.call(next, turns, None)
                if lane is None:
                    break
                if id(lane) not in own or lane.head is None:
                    raise step.blame(ValueError("it must yield one of its lanes that has a head"))
                yield lane.head
                lane.advance()
        yield from heapq.merge(*map(_rest_of, lanes))


def queued(unit: Unit, pods: Collection[Pod]) -> QueuedUnit:
    place = (-unit.priority, not unit.urgent, unit.created, unit.name, unit.key)
    return QueuedUnit(place, unit, pods)


def _rest_of(lane: Lane) -> Iterator[QueuedUnit]:
    while lane.head:
        yield lane.head
        lane.advance()
