"""The checks of a cluster at rest: nothing is overcommitted, forgotten or left over."""

from collections.abc import Collection, Iterator, Mapping

from cluster.lab.audit import resources
from cluster.lab.audit.fit import Cluster
from cluster.lab.audit.history import NEVER, History
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.result import Check, Violation


def awaits_a_node(pod: Pod) -> bool:
    return not (pod.node or pod.gated or pod.terminating or pod.finished)


class EndState:
    """`queued` maps the UIDs found in Redis to their keys; None if Redis was not read."""

    def __init__(
        self, history: History, schedulers: Collection[str], queued: Mapping[str, str] | None
    ) -> None:
        self._history = history
        self._cluster = Cluster(history)
        self._queued = queued
        self._unbound = {
            uid: pod
            for uid, pod in history.pods.current.items()
            if pod.scheduler in schedulers and not pod.node and not pod.finished
        }
        self.unjudged = sum(
            awaits_a_node(pod) and not self._cluster.can_judge(pod)
            for pod in self._unbound.values()
        )

    def overcommitted(self) -> Iterator[Violation]:
        for node, used in zip(self._cluster.nodes, self._cluster.used, strict=True):
            # A node that shrank under its pods is not the scheduler's doing.
            sizes = self._history.nodes.during(node.name, 0, NEVER)
            limits = {name: max(size.allocatable.get(name, 0) for size in sizes) for name in used}
            over = [
                resources.excess(name, amount, limits[name])
                for name, amount in used.items()
                if amount > limits[name]
            ]
            if over:
                message = f"its pods ask for {', '.join(over)}"
                yield Violation(Check.OVERCOMMIT, node.name, message)

    def unfinished(self) -> Iterator[tuple[object, Violation]]:
        """Work that a healthy scheduler would do in a moment, each item with an identity."""
        for uid, pod in self._unbound.items():
            if awaits_a_node(pod) and (found := self._pending(uid, pod)):
                yield uid, found
        for log in self._history.lease.current.values():
            for intent in log.intents:
                message = f"the Lease still holds its intent for {intent.node}"
                pod_key = f"{intent.namespace}/{intent.name}"
                yield intent, Violation(Check.INTENT_LEFT, pod_key, message)
        for uid, key in (self._queued or {}).items():
            if uid not in self._unbound:
                known = self._history.pods.versions.get(uid)
                subject = known[-1].value.key if known else uid
                message = f"it is not pending, but is still in {key}"
                yield (uid, key), Violation(Check.QUEUE_LEFT, subject, message)

    def _pending(self, uid: str, pod: Pod) -> Violation | None:
        if self._queued is not None and uid not in self._queued:
            return Violation(Check.LOST_POD, pod.key, "it is pending, but in no queue")
        if pod.needs_devices and pod.reason:
            return None
        if pod.reason != "Unschedulable" and not self._waits_for_volumes(pod):
            state = (
                f"it stays at {pod.reason}" if pod.reason else "it has no PodScheduled condition"
            )
            return Violation(Check.LOST_POD, pod.key, f"neither bound nor Unschedulable: {state}")
        if self._cluster.can_judge(pod) and (node := self._cluster.node_for(pod)):
            return Violation(Check.WOULD_FIT, pod.key, f"it is Unschedulable, but fits on {node}")
        return None

    def _waits_for_volumes(self, pod: Pod) -> bool:
        claims = self._history.claims.current
        return any(name in claims and not claims[name].volume for name in pod.claims)
