"""Wakes only as many of a class's lone pods as could start. They pass the turn on to the rest.

One freed GPU would otherwise cost an attempt for each of a thousand pods that want it. The pods of
a class fit the same nodes and have the same victims, so a refusal of one speaks for them all.
"""

import heapq
from collections.abc import Collection
from operator import attrgetter

import numpy as np

from workers.engine.planning.room import Shape, copies, rows_for
from workers.engine.state import EngineState
from workers.engine.waking.hints import ParkedClass
from workers.model import Pod

Nodes = set[str] | None
"""The names of those that could take a pod of a class. None is any."""


class Relays:
    def __init__(self, state: EngineState) -> None:
        self.due: dict[ParkedClass, Nodes] = {}
        """The classes to look at again, since a pod that went ahead has not been refused."""
        self._state = state
        self._ahead: dict[str, tuple[ParkedClass, Nodes]] = {}
        """By UID, until its attempt."""

    def first_of(self, parked: ParkedClass, pods: Collection[Pod], nodes: Nodes) -> Collection[Pod]:
        """Those to wake, now that the nodes could take one."""
        if len(pods) <= 1 or not self._are_alike(parked):
            return pods
        count = max(parked.stride, self._free_places(parked, nodes))
        if count >= len(pods):
            return pods
        first = heapq.nsmallest(count, pods, key=attrgetter("created", "resource_version"))
        self._ahead.update({pod.uid: (parked, nodes) for pod in first})
        return first

    def _are_alike(self, parked: ParkedClass) -> bool:
        """Outsiders may tell them apart, and a reason that has gone is in every pod's status."""
        pipeline = parked.cls.pipeline
        sorts_them = any(step.external for step in pipeline.queue_sort)
        if self._state.extenders or pipeline.has_external or sorts_them:
            return False
        return not (parked.limit or parked.rejection or parked.had_no_nodes)

    def _free_places(self, parked: ParkedClass, nodes: Nodes) -> int:
        """At most. With fewer woken, pods from further back in the queue could take the rest."""
        state, shape = self._state, Shape.of(parked.cls)
        if nodes is None:
            rows = rows_for(state, shape)
        else:
            row_of = state.table.row_of
            rows = np.array([row_of[node] for node in nodes if node in row_of], np.intp)
        return int(copies(state, shape, rows, None).sum())

    def attempted(self, uid: str) -> None:
        """The pod is being tried, or waits no longer."""
        parked, nodes = self._ahead.pop(uid, (None, None))
        if parked and parked.pods:
            others = self.due.get(parked, nodes)
            if others is not nodes:
                nodes = None if nodes is None or others is None else nodes | others
            self.due[parked] = nodes

    def refused(self, parked: ParkedClass) -> None:
        self.due.pop(parked, None)
        parked.stride = 1

    def next(self) -> tuple[ParkedClass, Nodes]:
        """No sum tells how many could evict, so twice as many go each time."""
        parked, nodes = self.due.popitem()
        parked.stride *= 2
        return parked, nodes
