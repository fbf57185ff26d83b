"""Runs the engine until nothing more can be placed, playing the API server's part.

Binds land and victims leave at once. A victim that has a controller comes back as a pending pod.
"""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from cluster.explain.section import some
from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.history import Backoff
from cluster.queue.stages import Stage
from cluster.queue.store import MemoryStore, ticket_for
from cluster.simulate import devices, nodes, plugin_kinds
from cluster.simulate.objects import Inventory, Manifest
from cluster.simulate.outages import UNREACHABLE
from workers.engine import (
    Asking,
    Engine,
    Explanation,
    Placed,
    SchedulerConfig,
    Unfinished,
    Unit,
    Unschedulable,
)
from workers.engine.admission import denial_of
from workers.model import KINDS, Node, Pod, Record
from workers.model.queues import Queue
from workers.model.storage import ClaimRef
from workers.plugins.fair_share.accounts import QUOTA_EXCEEDED
from workers.plugins.volumes.storage import BindVolume, VolumeWrite

_BATCH_SIZE = 128
_DEFAULT_SCHEDULER = "default-scheduler"


@dataclass(slots=True)
class SimulatedPod:
    """What became of a pod that needed a node."""

    pod: Pod
    node: str | None = None
    message: str = ""
    moved_from: str | None = None
    over_limit: bool = False
    """A quota or a queue's capability refused it, whatever the nodes."""


@dataclass(frozen=True, slots=True)
class Eviction:
    victim: Pod
    preemptor: Pod


@dataclass(frozen=True, slots=True)
class NodeLoad:
    node: Node
    requested: Counter[str] = field(default_factory=Counter)

    @property
    def unreachable(self) -> bool:
        return any(taint.key == UNREACHABLE for taint in self.node.taints)


class Simulation:
    def __init__(self, inventory: Inventory, config: SchedulerConfig, scheduler_name: str) -> None:
        self._engine = Engine(config)
        self._engine.apply(inventory.version)
        self.outcomes: dict[str, SimulatedPod] = {}
        self.evictions: list[Eviction] = []
        self.inventory = inventory
        self.claims = devices.SimulatedClaims(inventory, self._engine)
        self._profiles = config.profiles
        usual = (scheduler_name, _DEFAULT_SCHEDULER)
        self.profile = next(name for name in (*usual, *config.profiles) if name in config.profiles)
        """For pods that name none of the configuration's."""
        self._expected = {*usual, *config.profiles}
        self._arrival: dict[str, int] = {}
        # No time passes, so a woken unit must not back off, and one that failed is not tried again.
        self._queue = Driver(self._engine, Backoff(after_rejection=False), clock=lambda: 0.0)
        self._batches, self._store = Batches(self._queue, self._ticket), MemoryStore()

        for kind in KINDS:
            for manifest in inventory.all(kind):
                if kind != "Pod" or manifest.spec.get("nodeName"):
                    self._engine.apply(manifest.record(Record))
        for kind in {*inventory.served, "ResourceClaim"}:
            self._engine.set_served(kind, served=True)
        for record in plugin_kinds.records(inventory, config):
            self._engine.apply(record)
        # Only a borrower that has run for a while may be reclaimed, so that needs the real time.
        may_borrow = self._engine.records("Pod") and self._engine.records(Queue.kind)
        self._now = time.time() if may_borrow else 0.0
        self._engine.set_time(self._now)
        self._engine.state.settle()  # a pod's lane depends on its queue, so the tree must stand
        pending = (pod for pod in inventory.all("Pod") if not pod.spec.get("nodeName"))
        # A gang's members all exist before any is let into the queue.
        pods = [
            self._create(manifest.record(Pod), manifest.moved_from or None)
            for manifest in sorted(pending, key=_creation_order)
        ]
        for pod in pods:
            self._admit(pod)
        plugin_kinds.note_missing_groups(inventory, pods)
        self._note_warnings(pods)
        for manifest, reason in inventory.refused:
            pod = manifest.record(Pod)
            self.outcomes[pod.key] = SimulatedPod(
                pod, message=f"not created: {reason}", over_limit=True
            )

    def run(self) -> None:
        while self._queue.units.pods_in[Stage.ACTIVE]:
            self._cycle()
            for pod in self._engine.regated():
                self._admit(pod)
            self._queue.wake()

    def pending(self) -> list[str]:
        """The pods that needed a node and have none."""
        return [key for key, outcome in self.outcomes.items() if outcome.node is None]

    def beyond_the_cluster(self) -> int:
        """How far the pending units are, in all, over limits that come from the cluster's size."""
        state, units = self._engine.state, defaultdict[object, list[Pod]](list)
        state.settle()
        for pod in (self.outcomes[key].pod for key in self.pending()):
            if state.awaits_a_node(pod.uid):
                gang = pod.membership
                units[(gang.kind, gang.key) if gang else pod.key].append(pod)
        denials = (denial_of(state, pods) for pods in units.values())
        return sum(denial.beyond_the_cluster for denial in denials if denial)

    def hand_over(self) -> Engine:
        """Its engine, without the pending pods, for another queue to go on with."""
        self._engine.reset()
        for key in self.pending():
            self._engine.delete(Pod.kind, key)
        return self._engine

    def explain(self, pod: Pod) -> Explanation | None:
        """None for a pod that was never created, or is gone."""
        self._engine.set_time(time.time())  # or no pod would have run long enough to be moved
        return self._engine.explain(pod) if self._engine.get("Pod", pod.key) else None

    def usage(self) -> list[NodeLoad]:
        """What the pods on each node request, in the end."""
        found = {
            name: NodeLoad(node)
            for name, node in sorted(self._engine.records("Node").items())
            if isinstance(node, Node)
        }
        for pod in self._engine.records("Pod").values():
            if isinstance(pod, Pod) and pod.node_name in found:
                requested = found[pod.node_name].requested
                requested["pods"] += 1
                for resource, amount in pod.held.resources:
                    requested[resource] += amount
        return list(found.values())

    def _note_warnings(self, pods: list[Pod]) -> None:
        """Those that a leader would write as events, such as of an annotation that it ignores."""
        warned: defaultdict[str, list[str]] = defaultdict(list)
        for pod in pods:
            if not plugin_kinds.lacks_format(self.inventory, pod):  # that is reported as unchecked
                for warning in self._engine.warnings(pod):
                    warned[warning].append(pod.key)
        for warning, keys in warned.items():
            self.inventory.note(f"{some(keys)}: {warning}")

    def _create(self, pod: Pod, moved_from: str | None) -> Pod:
        if pod.scheduler_name not in self._profiles:
            if pod.scheduler_name not in self._expected:
                self.inventory.note(
                    f"pods that name {pod.scheduler_name} are placed by profile {self.profile}"
                )
            pod = replace(pod, scheduler_name=self.profile)
        arrival = self._arrival.setdefault(pod.key, len(self._arrival))
        if self._now:  # none has waited so long that room is kept or opened for it
            pod = replace(pod, created=self._now + arrival / 1000, scheduled_condition=None)
        self.outcomes[pod.key] = SimulatedPod(pod, moved_from=moved_from)
        self._engine.apply(pod)
        return pod

    def _admit(self, pod: Pod) -> None:
        if reason := self._engine.gate(pod):
            self.outcomes[pod.key].message = reason
        self._queue.file(pod, gated=bool(reason))

    def _ticket(self, unit: Unit, head: Pod) -> str:
        """New pods have no creation time, so the order of arrival stands for it."""
        return ticket_for(unit._replace(created=1 + self._arrival[head.key]), head)

    def _cycle(self) -> None:
        pods = [entry.head for entry in self._batches.take_from(self._store, _BATCH_SIZE)]
        decisions = []
        for together in self._engine.transactions(self._engine.plan(pods)):
            self._queue.decided(together)
            decisions += [each for each in together if not isinstance(each, Asking | Unfinished)]
            if any(isinstance(each, Unschedulable) and each.victims for each in together):
                break  # the victims must go before the next pod is judged
        self._batches.end()

        self.claims.write(
            write
            for decision in decisions
            if isinstance(decision, Unschedulable)
            for write in decision.claim_writes
        )
        evicted = set()
        for decision in decisions:
            if isinstance(decision, Placed):
                self._bind(decision)
            else:
                outcome = self.outcomes[decision.pod.key]
                outcome.message = decision.message
                outcome.over_limit = (
                    isinstance(decision, Unschedulable) and decision.reason == QUOTA_EXCEEDED
                )
            if isinstance(decision, Unschedulable) and decision.victims:
                for victim in decision.victims:
                    if victim.uid not in evicted:  # each member of a gang names all its victims
                        evicted.add(victim.uid)
                        self._evict(victim, decision)
                self._queue.wake_unit(self._queue.units.by_uid[decision.pod.uid])

    def _bind(self, placed: Placed) -> None:
        for write in placed.writes:
            if not isinstance(write, VolumeWrite):
                continue  # nothing here can play the part of whoever reads it
            claim = write.claim
            if isinstance(write, BindVolume):
                reference = ClaimRef(claim.namespace, claim.name, claim.uid)
                self._engine.apply(replace(write.volume, claim_ref=reference, phase="Bound"))
                claim = replace(claim, volume_name=write.volume.name, bound=True, phase="Bound")
            else:
                claim = replace(claim, selected_node=write.node)
            self._engine.apply(claim)
        self._engine.forget_gate(placed.pod.uid)
        self._engine.apply(bound := replace(placed.pod, node_name=placed.node, nominated_node=""))
        self._queue.remove(bound)
        outcome = self.outcomes[placed.pod.key]
        outcome.node, outcome.message = placed.node, ""

    def _evict(self, victim: Pod, decision: Unschedulable) -> None:
        if not victim.node_name:  # it was placed in this very cycle
            victim = replace(victim, node_name=self.outcomes[victim.key].node or "")
        self._engine.delete("Pod", victim.key)
        self.evictions.append(Eviction(victim, decision.pod))
        if victim.controller and victim.controller.kind != "Node" and not victim.terminating:
            again = replace(victim, uid=victim.uid + "+", node_name="")
            again = replace(again, held=victim.spec.requests, held_by_version=())
            self.claims.pod_ended(victim, successor=again)
            self._admit(self._create(again, victim.node_name))
            return
        self.claims.pod_ended(victim, successor=None)
        if outcome := self.outcomes.get(victim.key):
            outcome.node, outcome.message = None, f"preempted by {decision.pod.key}"


def _creation_order(pod: Manifest) -> tuple[bool, float, int]:
    """A node's daemons reach it first. Then come pods that exist, and new ones as written."""
    created = pod.record(Pod).created if pod.metadata.get("creationTimestamp") else math.inf
    return not nodes.is_tied_to_node(pod), created, pod.origin.position
