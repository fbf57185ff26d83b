"""Unschedulable pods, in groups that the filters cannot tell apart, and the changes since."""

from collections.abc import Hashable

from workers.engine.classes import PodClass
from workers.engine.decisions import Unschedulable
from workers.engine.preemption import Preemption
from workers.engine.round import World
from workers.engine.wakeups import Changes, Group, Probe, Prospect
from workers.model import Pod, Record, Selecting

_MAX_CHANGES = 4096


class Parking:
    def __init__(self, world: World, preemption: Preemption) -> None:
        self._world, self._preemption = world, preemption
        self._groups: dict[Hashable, Group] = {}
        self._group_of: dict[str, Group] = {}
        self._due: dict[str, None] = {}
        """UIDs to wake whatever the probes say."""
        self._changes = Changes()

    def park(self, decision: Unschedulable, cls: PodClass) -> None:
        group = self._join(decision.pod, cls)
        group.message = decision.message
        static = {query.step.name for query in group.local if not query.step.dynamic}
        group.misfit = bool(decision.plugins) and decision.plugins <= static
        group.far_sighted |= self._preemption.is_possible(cls) or any(
            query.step.name in decision.plugins for query in group.cluster_wide
        )

    def _join(self, pod: Pod, cls: PodClass) -> Group:
        self.unpark(pod.uid)
        key = cls.filter_key()
        group = self._groups.get(key) or self._groups.setdefault(key, Group(cls, key))
        group.pods[pod.uid] = pod
        self._group_of[pod.uid] = group
        return group

    def unpark(self, uid: str) -> None:
        if group := self._group_of.pop(uid, None):
            self._due.pop(uid, None)
            del group.pods[uid]
            if not group.pods:
                del self._groups[group.key]

    def wake(self, uid: str) -> None:
        if uid in self._group_of:
            self._due[uid] = None

    def pod_updated(self, old: Pod, new: Pod) -> None:
        if group := self._group_of.get(new.uid):
            group.pods[new.uid] = new
            read = (new.spec, new.labels, new.annotations, new.controller)
            if read != (old.spec, old.labels, old.annotations, old.controller):
                self.wake(new.uid)

    def room_freed(self, node: str) -> None:
        if self._groups and node:
            self._changes.nodes.add(node)

    def pod_moved(self, pod: Pod, sign: int) -> None:
        """It came onto a node, or with a sign of -1 left one."""
        if self._groups:
            looks = (pod.namespace, id(pod.labels), pod.spec, pod.terminating, sign)
            self._changes.pods[(looks, pod.claim_names())] = (pod, sign)
            self._bound_changes()

    def record_changed(self, old: Record | None, new: Record | None) -> None:
        if self._groups:
            self._changes.note(old, new)
            self._bound_changes()

    def term_key_added(self) -> None:
        self._changes.new_term_key = bool(self._groups)

    def _bound_changes(self) -> None:
        changes = self._changes
        if len(changes.pods) + len(changes.records) > _MAX_CHANGES:
            self._due = dict.fromkeys(self._group_of)
            self._changes = Changes()

    def woken(self) -> list[Pod]:
        if self._changes:
            changes, self._changes = self._changes, Changes()
            if changes.records or changes.new_term_key:
                self._reclassify(changes)
            self._probe(Probe(self._world, self._preemption, changes), changes)
        pods = [self._group_of[uid].pods[uid] for uid in self._due]
        for pod in pods:
            self.unpark(pod.uid)
        return pods

    def _reclassify(self, changes: Changes) -> None:
        """Some inputs are drawn from the cluster as well as from the pod, and may have changed."""
        defaults_moved = any(isinstance(record, Selecting) for record in changes.records)
        for group in list(self._groups.values()):
            cls = group.cls
            may_open = (bool(changes.records) and cls.pipeline.has_external) or (
                defaults_moved and any(q.step.name == "PodTopologySpread" for q in cls.filters)
            )
            for pod in list(group.pods.values()) if may_open or changes.new_term_key else ():
                now = self._world.planner.classify(pod)
                if pod.uid in self._due or now.filter_key() == group.key:
                    continue
                if may_open:
                    self.wake(pod.uid)
                else:
                    joined = self._join(pod, now)
                    joined.message = group.message
                    joined.far_sighted |= group.far_sighted

    def _probe(self, probe: Probe, changes: Changes) -> None:
        nominations = self._world.nominations
        for group in self._groups.values():
            prospect = probe.prospect(group)
            if prospect is not Prospect.NONE:
                for uid, pod in group.pods.items():
                    node = nominations.node_of.get(uid, "")
                    if prospect is Prospect.ROOM or not nominations.awaits_victims(pod, node):
                        self.wake(uid)
            elif group.looked_everywhere:
                changes.nodes.update(filter(None, map(nominations.node_of.get, group.pods)))
        # The probes above counted every nominee, so none of them saw its own room.
        for node in changes.nodes:
            for pod in list(nominations.on(node)):
                own = self._group_of.get(pod.uid)
                if own and probe.nomination_settled(pod, own.cls):
                    self.wake(pod.uid)
