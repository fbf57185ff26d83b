"""The checks of a cluster at rest: nothing is overcommitted, forgotten or left over."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from cluster.lab.audit import resources
from cluster.lab.audit.fit import Cluster
from cluster.lab.audit.gangs import Gangs
from cluster.lab.audit.history import NEVER, History
from cluster.lab.audit.objects import REFUSALS, Pod
from cluster.lab.audit.profiles import Profiles
from cluster.lab.audit.queue_limits import QueueRoom
from cluster.lab.audit.quotas import QuotaRoom
from cluster.lab.audit.result import Check, Violation


def awaits_a_node(pod: Pod) -> bool:
    return not (pod.node or pod.gated or pod.terminating or pod.finished)


class EndState:
    """`queued` maps the UIDs found in Redis to their keys; None if Redis was not read."""

    def __init__(
        self,
        history: History,
        profiles: Profiles,
        queued: Mapping[str, str] | None,
        now: float | None = None,
    ) -> None:
        self._history = history
        self._profiles = profiles
        self._cluster = Cluster(history)
        self._queued = queued
        self._quotas, self._queues = QuotaRoom(history), QueueRoom(history)
        self._now = time.time() if now is None else now
        self.gangs = Gangs(history, profiles, self._now)
        self._unbound = {
            uid: pod
            for uid, pod in history.pods.current.items()
            if pod.scheduler in profiles and not pod.node and not pod.finished
        }
        pending = [pod for pod in self._unbound.values() if awaits_a_node(pod)]
        # No member of these is bound until one of them has its volumes or devices.
        self._preparing = {
            pod.group for pod in pending if self.gangs.is_member(pod) and self._is_prepared_for(pod)
        }
        self._kept_room = self._why_room_may_be_kept(pending)
        # How many pods were not tested for a fit, by cause.
        self.unjudged = Counter(filter(None, map(self._why_unjudged, pending)))
        self.tested = sum(
            pod.reason == "Unschedulable" and not self._why_unjudged(pod) for pod in pending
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
                and not any(profile.ignores(name) for profile in self._profiles.values())
            ]
            if over:
                message = f"its pods ask for {', '.join(over)}"
                yield Violation(Check.OVERCOMMIT, node.name, message)

    def unfinished(self) -> Iterator[tuple[object, Violation]]:
        """Work that a healthy scheduler would do in a moment, each item with an identity."""
        for uid, pod in self._unbound.items():
            if awaits_a_node(pod) and (found := self._pending(uid, pod)):
                yield uid, found
        for found in self.gangs.violations:
            yield found.subject, found
        for log in self._history.lease.current.values():
            for intent in log.intents:
                message = f"the Lease still holds its intent for {intent.node}"
                pod_key = f"{intent.namespace}/{intent.name}"
                yield intent, Violation(Check.INTENT_LEFT, pod_key, message)
            for write in log.claims:
                message = "the Lease still holds an intent for this ResourceClaim"
                claim_key = f"{write.namespace}/{write.name}"
                yield write, Violation(Check.INTENT_LEFT, claim_key, message)
        for uid, key in (self._queued or {}).items():
            if uid not in self._unbound:
                known = self._history.pods.versions.get(uid)
                subject = known[-1].value.key if known else uid
                message = f"it is not pending, but is still in {key}"
                yield (uid, key), Violation(Check.QUEUE_LEFT, subject, message)

    def _pending(self, uid: str, pod: Pod) -> Violation | None:
        profile = self._profiles[pod.scheduler]
        if profile.may_hold and pod.reason != "SchedulerError":
            return None
        prepares = pod.group in self._preparing  # then its condition is an old one, if it has any
        if pod.reason == "WaitingForGang" and not prepares:  # such a pod is in no queue
            if self.gangs.may_lack_members(pod):
                return None
            return Violation(Check.LOST_POD, pod.key, "it waits for a gang that has its members")
        if self._cluster.devices.lacks_a_claim(pod) or self.gangs.is_refused_as_written(pod):
            return None  # nor are these
        if self._queued is not None and uid not in self._queued:
            return Violation(Check.LOST_POD, pod.key, "it is pending, but in no queue")
        if prepares or self._cluster.devices.may_await_devices(pod):
            return None
        if pod.reason == "SchedulerError" and self._cluster.devices.wanted(pod) is None:
            return None  # one of its selectors may be at fault
        if pod.reason not in REFUSALS and not self._waits_for_volumes(pod):
            state = (
                f"it stays at {pod.reason}" if pod.reason else "it has no PodScheduled condition"
            )
            return Violation(Check.LOST_POD, pod.key, f"neither bound nor Unschedulable: {state}")
        if self._quota_may_refuse(pod):
            return None
        if pod.reason == "QuotaExceeded" and not self._kept_room:
            return Violation(Check.LOST_POD, pod.key, "it waits for a quota or queue that has room")
        if not self._why_unjudged(pod) and (node := self._cluster.node_for(pod, profile)):
            return Violation(Check.WOULD_FIT, pod.key, f"it is Unschedulable, but fits on {node}")
        return None

    def _quota_may_refuse(self, pod: Pod) -> bool:
        unchecked, together = self._profiles[pod.scheduler].unchecked, self.gangs.decided_with(pod)
        return any(
            check not in unchecked and (together is None or limits.may_refuse(together))
            for check, limits in ((Check.QUOTA, self._quotas), (Check.QUEUE_LIMIT, self._queues))
        )

    def _why_room_may_be_kept(self, pending: list[Pod]) -> str:
        """Such room counts against a limit too, and no pod's status shows all of it."""
        if self.gangs.may_keep_room:
            return "room may be kept for a gang that has waited long"
        if any(pod.group in self._preparing and not pod.nominated for pod in pending):
            return "room is kept for a gang whose volumes or devices are being prepared"
        if any(log.moves for log in self._history.lease.current.values()):
            return "room is kept for pods that are being moved"
        for pod in pending:
            waited = self._now >= pod.created + self._profiles[pod.scheduler].keeps_room_after
            keeps = pod.nominated or (waited and pod.reason == "Unschedulable")
            limited = keeps and (self._quotas.has_a_quota(pod) or self._queues.has_a_queue(pod))
            if limited and (pod.nominated or self._may_fit_nowhere(pod)):
                return "room may be kept for a pod of a queue or a quota"
        return ""

    def _may_fit_nowhere(self, pod: Pod) -> bool:
        cluster, profile = self._cluster, self._profiles[pod.scheduler]
        unknown = cluster.devices.wanted(pod) is None or not cluster.can_judge(pod)
        return bool(unknown or profile.unknown_rule(pod)) or not cluster.node_for(pod, profile)

    def _why_unjudged(self, pod: Pod) -> str | None:
        if self.gangs.is_member(pod):
            return "they are members of gangs"
        if self._kept_room:
            return self._kept_room
        if self._cluster.devices.wanted(pod) is None:
            return "their ResourceClaims ask for more than a number of one driver's free devices"
        if not self._cluster.can_judge(pod):
            return "their volumes are unbound, or not CSI volumes"
        return self._profiles[pod.scheduler].unknown_rule(pod)

    def _waits_for_volumes(self, pod: Pod) -> bool:
        claims = self._history.claims.current
        return any(name in claims and not claims[name].volume for name in pod.claims)

    def _is_prepared_for(self, pod: Pod) -> bool:
        """It has been given a node, and waits there for a volume or a device."""
        claims = self._history.claims.current
        return (
            any(name in claims and claims[name].selected_node for name in pod.claims)
            or (not pod.reason and self._waits_for_volumes(pod))
            or self._cluster.devices.may_await_devices(pod)
        )
