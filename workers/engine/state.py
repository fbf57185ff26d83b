"""The engine's lasting state."""

import contextlib
import logging
from collections.abc import Iterator

from workers.engine.classes import Classifier, Pipelines
from workers.engine.gates import Gates
from workers.engine.leader_evaluator import LeaderEvaluator
from workers.engine.queue_order import QueueOrder
from workers.engine.stopwatch import Stopwatch
from workers.engine.ties import Ties
from workers.engine.units import Units
from workers.engine.what_if import WhatIfTables
from workers.framework.calls import PluginError, bug_behind
from workers.framework.profile import SchedulerConfig
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import Unlimited
from workers.state.pod_tracker import PodTracker

_log = logging.getLogger("berth")


class EngineState:
    def __init__(self, config: SchedulerConfig, limit: Unlimited) -> None:
        self.limit, self.extenders = limit, config.extenders
        self.stopwatch = Stopwatch()
        self.pipelines = Pipelines(config)
        self.cluster = cluster = Cluster(config.indexes, limit, config.profiles)
        self.table, self.layout = cluster.table, cluster.layout
        self.pods = PodTracker(cluster, self.is_ours, self.unreserve)
        self.holds = self.pods.holds
        cluster.has_a_limit = self._has_a_limit
        self.gates = Gates(self.pipelines, cluster, limit)
        self.units = Units(self.pipelines, cluster, limit)
        self.queue_order = QueueOrder(self.pipelines, cluster, limit)
        self.evaluator = LeaderEvaluator(self.table, self.layout)
        self.what_if = WhatIfTables(cluster, self.holds)
        self.ties = Ties(config, self.table, self.layout)
        self.damage = ""
        """Why the state cannot be trusted until it has been rebuilt."""
        self.reserving: dict[str, Pod] = {}
        """By UID, the pods for which the transaction in hand has begun to hold room."""

    def classifier(self) -> Classifier:
        return Classifier(self.pipelines, self.cluster, self.limit)

    def is_ours(self, pod: Pod) -> bool:
        return pod.scheduler_name in self.pipelines

    def _has_a_limit(self, pod: Pod) -> bool:
        steps = self.pipelines[pod.scheduler_name].limits
        return any(s.call(s.extension.scope_of, pod, self.cluster) is not None for s in steps)

    def gate(self, pod: Pod) -> str:
        """Why a pending pod is held back. Its unit then keeps no room."""
        if (reason := self.gates.check(pod)) and pod.uid not in self.holds.inherited:
            self.holds.end(pod.uid)
        return reason

    def awaits_a_node(self, uid: str) -> bool:
        """Whether the pod is ours to place, and nothing holds it back."""
        pod = self.pods.pending.get(uid)
        if pod is None or pod.terminating or uid in self.pods.reserved or not self.is_ours(pod):
            return False
        return not self.gates.reason(pod)

    def unreserve(self, pod: Pod) -> None:
        for step in reversed(self.pipelines[pod.scheduler_name].reserve):
            try:
                with self.limit.afresh:
                    for record in step.call(step.extension.unreserve, pod, self.cluster) or ():
                        self.cluster.announce(record, None)
            except PluginError as error:  # it is logged, and the other plugins must still let go
                self.suspect(error)

    # Recovering from bugs

    def suspect(self, error: BaseException) -> None:
        """For whoever catches an exception in a decision or a trial."""
        if bug := bug_behind(error):
            self.damage = self.damage or f"internal error: {bug!r}"[:500]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[list[str]]:
        """Around the trial of a unit. The list then has the damage that it did, if any.

        In that case the room that it took has been released, and the state rebuilt.
        """
        self.mend()
        damage: list[str] = []
        listener, broken = self.cluster.listener, self.cluster.indexes.broken
        broken_before = len(broken)
        try:
            yield damage
        except BaseException as error:
            self.damage = self.damage or f"internal error: {error!r}"[:500]
            raise
        finally:
            if len(broken) > broken_before:
                self.damage = next(reversed(broken.values()))
            if self.damage:
                damage.append(self.damage)
                self.cluster.listener = listener
                self.rebuild()
            self.reserving.clear()

    def settle(self) -> None:
        """After a run of changes, and before anything is decided or woken."""
        self.mend()
        self.cluster.settle()

    def mend(self) -> None:
        """Rebuild if that is due. Not during a transaction."""
        if self.damage or self.cluster.indexes.due:
            self.rebuild()

    def rebuild(self) -> None:
        """Remake the table's sums and every index from the objects and the reservations."""
        cluster, pods = self.cluster, self.pods
        why = self.damage or "an index has failed"
        _log.error("Counting all %d pods again: %s", len(cluster.records(Pod.kind)), why)
        for uid in self.reserving:
            pods.reserved.pop(uid, None)
        with cluster.rebuilding(pods.reserved):
            pods.place_again()
        while self.reserving:
            uid, pod = self.reserving.popitem()
            self.unreserve(pod)
            self.holds.end(uid)
        self.evaluator = LeaderEvaluator(self.table, self.layout)
        self.what_if = WhatIfTables(cluster, self.holds)
        cluster.settle()
        self.gates.look_again()
        self.damage = ""
