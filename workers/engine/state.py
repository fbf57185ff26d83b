"""The engine's lasting state."""

import contextlib

from workers.engine.classes import Classifier, Pipelines
from workers.engine.gates import Gates
from workers.engine.leader_evaluator import LeaderEvaluator
from workers.engine.queue_order import QueueOrder
from workers.engine.stopwatch import Stopwatch
from workers.engine.ties import Ties
from workers.engine.what_if import WhatIfTables
from workers.framework.calls import PluginError
from workers.framework.profile import SchedulerConfig
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import Unlimited
from workers.state.pod_tracker import PodTracker


class EngineState:
    def __init__(self, config: SchedulerConfig, limit: Unlimited) -> None:
        self.limit = limit
        self.stopwatch = Stopwatch()
        self.pipelines = Pipelines(config)
        self.cluster = cluster = Cluster(config.indexes, limit, config.profiles)
        self.table, self.layout = cluster.table, cluster.layout
        self.pods = PodTracker(cluster, self.is_ours, self.unreserve)
        self.nominations = self.pods.nominations
        self.gates = Gates(self.pipelines, cluster, limit)
        self.queue_order = QueueOrder(self.pipelines, cluster, limit)
        self.evaluator = LeaderEvaluator(self.table, self.layout)
        self.what_if = WhatIfTables(cluster, self.nominations)
        self.ties = Ties(config, self.table, self.layout)

    def classifier(self) -> Classifier:
        return Classifier(self.pipelines, self.cluster, self.limit)

    def is_ours(self, pod: Pod) -> bool:
        return pod.scheduler_name in self.pipelines

    def awaits_a_node(self, uid: str) -> bool:
        """Whether the pod is ours to place, and nothing holds it back."""
        pod = self.pods.pending.get(uid)
        if pod is None or pod.terminating or uid in self.pods.reserved or not self.is_ours(pod):
            return False
        return not self.gates.reason(pod)

    def unreserve(self, pod: Pod) -> None:
        for step in reversed(self.pipelines[pod.scheduler_name].reserve):
            # The failure is logged. The other plugins must still let go.
            with contextlib.suppress(PluginError), self.limit:
                for record in step.call(step.extension.unreserve, pod, self.cluster) or ():
                    self.cluster.announce(record, None)
