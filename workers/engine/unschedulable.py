"""The pods that no node fits. They listen to the state, and are woken when a change could help.

Looking at one class of them is one step, and a caller may stop between any two steps. Namespaces
take turns, so that one with thousands of parked pods does not delay another's wake-up.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from msgspec import structs

from workers.engine.classes import PodClass
from workers.engine.decisions import Unschedulable
from workers.engine.hints import Changes, Hints, ParkedClass, QueueingHint, nomination_settled
from workers.engine.state import EngineState
from workers.framework.calls import PluginError, Step
from workers.framework.groups import Group
from workers.framework.queries import RuleStep
from workers.model import Pod, Record
from workers.state.changes import Listener
from workers.state.overrun import PLUGIN_FAULTS
from workers.state.pod_index import Placement
from workers.state.table import Change

_log = logging.getLogger("berth")
_MAX_UNSEEN = 64
Steps = Iterator[None]


@dataclass(eq=False)
class _Namespace:
    classes: dict[Hashable, ParkedClass] = field(default_factory=dict)
    unseen: list[Hints] = field(default_factory=list)
    """The changes that its classes have yet to be held against."""
    sweeping: bool = False


class UnschedulablePods(Listener):
    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._namespaces: dict[str, _Namespace] = {}
        self._class_of: dict[str, ParkedClass] = {}
        self._grouped: dict[str, tuple[Step[Group], Hashable]] = {}
        """For members of groups: their plugin, and its token for their group."""
        self._left_to_group: set[str] = set()
        self._due: dict[str, None] = {}
        """UIDs to wake."""
        self._nominees_due: dict[str, None] = {}
        """UIDs of pods whose nominated node may have changed."""
        self.events = 0
        """How many changes to the cluster it has been told of."""
        self._woken_by_any: dict[str, int] = {}
        """By UID, for pods that no hint can speak for, the `events` that they have seen."""
        self._changes = Changes()
        self._as_of = 0
        self._sweeps: deque[Steps] = deque()
        self._classifier = state.classifier()

    def park(
        self, decision: Unschedulable, cls: PodClass, group: Step[Group] | None = None
    ) -> None:
        pod, parked = decision.pod, self._join(decision.pod, cls)
        static = {query.step.name for query in parked.local if not query.step.dynamic}
        parked.rejection = decision.rejection
        parked.had_no_nodes = not decision.plugins
        parked.needs_another_node = bool(decision.plugins) and decision.plugins <= static
        parked.cluster_wide |= decision.cluster_wide
        if group:
            self._grouped[pod.uid] = (group, self._group_token(group, pod))
        if decision.unfinished:
            self.wake(pod.uid)

    def _join(self, pod: Pod, cls: PodClass) -> ParkedClass:
        self.unpark(pod.uid)
        # An external PostFilter may read more of a pod than the filters do.
        alone = any(step.external for step in cls.pipeline.post_filters)
        key = (cls.filter_key(), pod.uid if alone else "")
        classes = self._namespaces.setdefault(pod.namespace, _Namespace()).classes
        parked = classes.get(key) or classes.setdefault(key, ParkedClass(cls, key, cls.tokens))
        parked.pods[pod.uid] = pod
        self._class_of[pod.uid] = parked
        return parked

    def unpark(self, uid: str) -> None:
        if parked := self._class_of.pop(uid, None):
            self._due.pop(uid, None)
            self._grouped.pop(uid, None)
            self._left_to_group.discard(uid)
            self._woken_by_any.pop(uid, None)
            namespace = parked.pods.pop(uid).namespace
            if not parked.pods:
                del self._namespaces[namespace].classes[parked.key]
                if not self._namespaces[namespace].classes:
                    del self._namespaces[namespace]

    def wake(self, uid: str) -> None:
        if uid in self._class_of:
            self._due[uid] = None

    def leave_to_its_group(self, uid: str) -> None:
        """No hint wakes the pod. The member that its group waits for will bring it along."""
        self._left_to_group.add(uid)

    def wake_on_any_event(self, uid: str, *, since: int) -> None:
        if uid in self._class_of:
            self._woken_by_any[uid] = since

    # Listening

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        self.events += 1
        if self._class_of:
            self._changes.note_object(old, new)

    def pod_moved(self, placement: Placement, change: Change) -> None:
        self.events += 1
        if self._class_of:
            self._changes.note_move(placement.pod, placement.node, change)

    def room_freed(self, node: str) -> None:
        self.events += 1
        if self._class_of:
            self._changes.nodes.add(node)

    def pending_pod_changed(self, old: Pod, new: Pod | None) -> None:
        if new is None:
            self.unpark(old.uid)
        elif parked := self._class_of.get(new.uid):
            parked.pods[new.uid] = new
            read = (new.spec, new.labels, new.annotations, new.controller)
            if read != (old.spec, old.labels, old.annotations, old.controller):
                self.wake(new.uid)

    # Waking

    @property
    def has_work(self) -> bool:
        return bool(self._sweeps or self._due or self._nominees_due)

    def woken(self, keep_going: Callable[[], bool]) -> list[Pod]:
        if not self._class_of:
            self._changes, self._nominees_due = Changes(), {}
            self._sweeps.clear()
            return []
        self._classifier = self._state.classifier()
        self._due.update({u: None for u, seen in self._woken_by_any.items() if seen != self.events})
        self._deal_out_changes()
        while self._sweeps or self._nominees_due:
            if self._nominees_due:
                self._check_nominee(self._nominees_due.popitem()[0])
            if self._sweeps:
                sweep = self._sweeps.popleft()
                for _ in sweep:
                    self._sweeps.append(sweep)
                    break
            if not keep_going():
                break
        pods = [self._class_of[uid].pods[uid] for uid in self._due]
        for pod in pods:
            self.unpark(pod.uid)
        return pods

    def _deal_out_changes(self) -> None:
        version = self._state.cluster.version_of(None)
        if not self._changes and version == self._as_of:
            return
        hints, self._changes, self._as_of = Hints(self._state, self._changes), Changes(), version
        for node in hints.changes.nodes:
            self._nominees_due.update({pod.uid: None for pod in self._state.nominations.on(node)})
        for namespace in self._namespaces.values():
            namespace.unseen.append(hints)
            if len(namespace.unseen) > _MAX_UNSEEN:
                namespace.unseen = [self._merged(namespace.unseen)]
            if not namespace.sweeping:
                namespace.sweeping = True
                self._sweeps.append(self._sweep(namespace))

    def _merged(self, unseen: list[Hints]) -> Hints:
        if len(unseen) == 1:
            return unseen[0]  # shared with the other namespaces, and so is what it works out
        return Hints(self._state, reduce(or_, (hints.changes for hints in unseen)))

    def _sweep(self, namespace: _Namespace) -> Steps:
        while namespace.unseen:
            hints, namespace.unseen = self._merged(namespace.unseen), []
            for parked in list(namespace.classes.values()):
                if parked.pods:
                    yield from self._visit(parked, hints)
        namespace.sweeping = False

    def _visit(self, parked: ParkedClass, hints: Hints) -> Steps:
        old, tokens = parked.tokens, self._classifier.tokens(parked.cls.pipeline)
        parked.tokens, everywhere = tokens, False
        moved = [step for step in tokens if tokens[step] != old[step]] if tokens != old else []
        for step in moved:
            if step in parked.cls.pipeline.post_filters:
                self._wake_all(parked)
            elif step in parked.cls.pipeline.groups:
                self._wake_changed_groups(parked)
        # Only a step that has had a part in the refusal can undo it.
        rejecting = parked.cls.rejection.plugin if parked.cls.rejection else ""
        involved = {query.step for query in parked.cls.filters}
        if rules := [
            s for s in moved if isinstance(s, RuleStep) and (s in involved or s.name == rejecting)
        ]:
            everywhere = parked.cluster_wide and not all(step.local for step in rules)
            yield from self._prepare_again(parked, hints)
        if parked.pods and (hints.changes or everywhere):
            self._ask_filters(parked, hints, everywhere=everywhere)
        yield

    def _prepare_again(self, parked: ParkedClass, hints: Hints) -> Steps:
        """Some inputs are drawn from the cluster as well as from the pod, and may have changed."""
        joined: dict[ParkedClass, None] = {}
        for uid in list(parked.pods):
            if uid not in parked.pods or uid in self._due:
                continue
            pod, grouped = parked.pods[uid], uid in self._grouped
            cls = self._classifier.class_of(structs.replace(pod, priority=parked.cls.priority))
            if (
                cls.error
                or uid in self._woken_by_any
                or cls.rejection != parked.cls.rejection
                or (grouped and cls.filter_key() != parked.cls.filter_key())
            ):
                self.wake(uid)
            elif cls.filter_key() != parked.cls.filter_key():
                other = self._join(pod, cls)
                other.rejection, other.had_no_nodes = parked.rejection, parked.had_no_nodes
                other.cluster_wide |= parked.cluster_wide
                other.needs_another_node = False
                joined[other] = None
            yield
        for other in joined:
            if other.pods:
                self._ask_filters(other, hints, everywhere=True)
                yield

    def _ask_filters(self, parked: ParkedClass, hints: Hints, *, everywhere: bool) -> None:
        nominations = self._state.nominations
        try:
            with self._state.limit:
                everywhere = everywhere or hints.looks_everywhere(parked)
                hint = hints.hint(parked, everywhere=everywhere)
        except PLUGIN_FAULTS:  # the attempt will meet it again, and report it
            _log.debug("A queueing hint failed.", exc_info=True)
            hint = QueueingHint.QUEUE
        if hint is QueueingHint.QUEUE:
            self._wake_all(parked)
        elif hint is QueueingHint.QUEUE_TO_EVICT:
            for uid, pod in parked.pods.items():
                if uid in self._left_to_group:
                    continue
                if not nominations.awaits_victims(pod, nominations.node_of.get(uid, "")):
                    self.wake(uid)
        elif everywhere:
            # The filters counted every nominee, so none of these pods has seen its own room.
            self._nominees_due.update(dict.fromkeys(nominations.node_of.keys() & parked.pods))

    def _wake_changed_groups(self, parked: ParkedClass) -> None:
        for uid, pod in parked.pods.items():
            if uid in self._grouped:
                step, token = self._grouped[uid]
                if token != self._group_token(step, pod):
                    self.wake(uid)

    def _group_token(self, step: Step[Group], pod: Pod) -> Hashable:
        try:
            with self._state.limit:
                return step.call(step.extension.wake_token_of, pod, self._state.cluster)
        except PluginError:  # logged, and doubt wakes
            return self._state.cluster.version_of(None)

    def _wake_all(self, parked: ParkedClass) -> None:
        self._due.update({uid: None for uid in parked.pods if uid not in self._left_to_group})

    def _check_nominee(self, uid: str) -> None:
        if (parked := self._class_of.get(uid)) and uid in self._state.nominations.node_of:
            try:
                with self._state.limit:
                    settled = nomination_settled(self._state, parked.pods[uid], parked.cls)
            except PLUGIN_FAULTS:
                _log.debug("A queueing hint failed.", exc_info=True)
                settled = True
            if settled:
                self.wake(uid)
