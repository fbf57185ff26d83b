"""The units that cannot start. They listen to the state, and are woken when a change could help.

One that lacks a sum waits until the sum is large enough. The others are held against each change,
by class. Looking at one class is one step, and a caller may stop between any two steps. Namespaces
take turns, so that one with thousands of parked pods does not delay another's wake-up.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

from msgspec import structs

from workers.engine.admission import standing_of
from workers.engine.classes import PodClass, Tokens
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning.dive import FEW
from workers.engine.state import EngineState
from workers.engine.units import GroupWatch
from workers.engine.waking.hints import Changes, Hints, ParkedClass, QueueingHint, is_settled
from workers.engine.waking.relays import Nodes, Relays
from workers.engine.waking.shortfalls import Shortfalls
from workers.framework.calls import PluginError, Step
from workers.framework.evictions import Demand, EvictionPolicy, Permit, Remedy
from workers.framework.groups import Group
from workers.framework.limits import Limit, Shortfall
from workers.framework.queries import RuleStep
from workers.model import Pod, Record
from workers.state.changes import Listener
from workers.state.holds import Hold, Reason
from workers.state.overrun import PLUGIN_FAULTS
from workers.state.pod_index import Placement
from workers.state.table import Change, NodeInfo

_log = logging.getLogger("berth")
_MAX_UNSEEN = 64
Steps = Iterator[None]


@dataclass
class Reasons:
    """Why a unit is parked, as far as that tells what could help it."""

    demand: Demand
    group: Step[Group] | None
    limit: Step[Limit] | None = None
    """The one that has refused it."""
    shortfalls: Sequence[Shortfall] = ()
    by_nodes: bool = True
    """Whether a change to a node could help it, though no shortfall were met."""
    first: FailedAttempt | None = None
    """For a lone pod, what the nodes said."""
    waits_for: Collection[str] = ()
    """If any, the members that must be helped before any other matters."""
    scopes: Hashable = ()
    """What its limits count it against."""
    time_needed: float = math.inf


@dataclass(eq=False, slots=True)
class _Parked:
    uids: list[str]
    is_group: bool
    scopes: Hashable
    class_of: dict[str, ParkedClass] = field(default_factory=dict)
    """For one pod of each of its classes, by UID."""


@dataclass(eq=False)
class _Namespace:
    classes: dict[Hashable, ParkedClass] = field(default_factory=dict)
    by_nodes: int = 0
    """How many of them a change to a node could help."""
    unseen: list[Hints] = field(default_factory=list)
    """The changes that its classes have yet to be held against."""
    sweeping: bool = False


class ParkedUnits(Listener):
    def __init__(self, state: EngineState) -> None:
        self.events = 0
        """How many changes to the cluster it has been told of."""
        self._state = state
        self._unit_of: dict[str, _Parked] = {}
        self._namespaces: dict[str, _Namespace] = {}
        self._groups: GroupWatch[_Parked] = GroupWatch(state.cluster, state.limit)
        self._shortfalls = Shortfalls(state)
        self._relays = Relays(state)
        self._woken_by_any: dict[_Parked, int] = {}
        """For units that no hint can speak for, the `events` that they have seen."""
        self._passers: dict[_Parked, Reasons] = {}
        """The units that a time limit or a guarantee may let into room that is kept for another."""
        self._remedies: list[Step[Remedy]] = list(
            dict.fromkeys(
                step
                for pipeline in state.pipelines.values()
                for step in (*pipeline.policies, *pipeline.movers, *pipeline.keepers)
            )
        )
        self._due: dict[_Parked, None] = {}
        self._holds_due: dict[Hold, bool] = {}
        """Those whose nodes have seen a change, and whether to the node itself."""
        self._changes = Changes()
        self._as_of = 0
        self._tokens: list[Tokens] = []
        self._sweeps: deque[Steps] = deque()
        self._classifier = state.classifier()

    def park(self, pods: Sequence[Pod], class_of: Mapping[str, PodClass], why: Reasons) -> None:
        unit = _Parked([pod.uid for pod in pods], why.group is not None, why.scopes)
        self._unit_of.update(dict.fromkeys(unit.uids, unit))
        watched = [pod for pod in pods if pod.uid in why.waits_for] or pods
        for cls, pod in {class_of[pod.uid]: pod for pod in reversed(watched)}.items():
            parked = self._join(unit, pod, cls, why.demand, why.limit, by_nodes=why.by_nodes)
            parked.cluster_wide |= why.first.cluster_wide if why.first else True
            if first := why.first:
                static = {query.step.name for query in parked.local if not query.step.dynamic}
                parked.rejection, parked.had_no_nodes = first.rejection, not first.plugins
                parked.needs_another_node = bool(first.plugins) and first.plugins <= static
                hold = self._state.holds.of.get(pod.uid)
                if not (hold and hold.announced):
                    self._relays.refused(parked)
        if why.time_needed < math.inf or (why.scopes and not why.limit):
            self._passers[unit] = why
        if why.group:
            self._groups.add(why.group, unit, pods[0])
        if why.shortfalls:
            self._shortfalls.add(unit.uids[0], pods, why.limit, why.shortfalls)

    def _join(
        self,
        unit: _Parked,
        pod: Pod,
        cls: PodClass,
        demand: Demand,
        limit: Step[Limit] | None,
        *,
        by_nodes: bool,
    ) -> ParkedClass:
        # An outside plugin may read more of a pod than the filters do.
        kept = self._kept_for(pod.uid)
        alone = pod.uid if kept or cls.pipeline.has_outside_remedies else ""
        asked = (tuple(demand.total.items()), demand.may_preempt)
        key = (cls.filter_key(), asked, limit, by_nodes, alone, unit.scopes, unit.is_group)
        namespace = self._namespaces.setdefault(pod.namespace, _Namespace())
        if (parked := namespace.classes.get(key)) is None:
            parked = namespace.classes[key] = ParkedClass(cls, key, demand, limit, by_nodes)
            parked.tokens, namespace.by_nodes = cls.tokens, namespace.by_nodes + by_nodes
            with self._state.limit:
                for step in filter(None, (limit, *cls.pipeline.remedy_steps)):
                    parked.own_tokens[step] = step.wake_token_of(pod, self._state.cluster)
            parked.kept = kept
            for policy in cls.pipeline.policies if demand.may_preempt and not limit else ():
                self._permits_more(policy, parked)  # its attempt has had this one
        parked.pods[pod.uid], unit.class_of[pod.uid] = pod, parked
        return parked

    def _kept_for(self, uid: str) -> Collection[str]:
        hold = self._state.holds.of.get(uid)
        return tuple(hold.nodes) if hold and hold.reason is Reason.STARVATION else ()

    def _leave(self, unit: _Parked, uid: str) -> None:
        parked = unit.class_of.pop(uid)
        name = parked.pods.pop(uid).namespace
        if not parked.pods:
            namespace = self._namespaces[name]
            del namespace.classes[parked.key]
            namespace.by_nodes -= parked.by_nodes
            if not namespace.classes:
                del self._namespaces[name]

    def unpark(self, uid: str) -> None:
        """The pod's whole unit."""
        if unit := self._unit_of.get(uid):
            for member in unit.uids:
                del self._unit_of[member]
            for member in list(unit.class_of):
                self._leave(unit, member)
            self._due.pop(unit, None)
            self._woken_by_any.pop(unit, None)
            self._passers.pop(unit, None)
            self._groups.remove(unit)
            self._shortfalls.remove(unit.uids[0])

    def forget(self, uid: str) -> None:
        """The pod is being tried, or waits no longer."""
        self.unpark(uid)
        self._shortfalls.attempted(uid)
        self._relays.attempted(uid)

    def wake(self, uid: str) -> None:
        if unit := self._unit_of.get(uid):
            self._due[unit] = None

    def reopen(self, node: str) -> None:
        table = self._state.table
        table.changes.touch(table.row_of[node])
        self.room_freed(node)

    def in_queue_order(self, units: Iterable[Sequence[Pod]]) -> Iterator[Sequence[Pod]]:
        by_uid = {pods[0].uid: pods for pods in units}
        named = (
            (self._state.units.of(pods[0])._replace(key=uid), pods) for uid, pods in by_uid.items()
        )
        return (by_uid[unit.key] for unit in self._state.queue_order.sort(named))

    def wake_on_any_event(self, uid: str, *, since: int) -> None:
        if unit := self._unit_of.get(uid):
            self._woken_by_any[unit] = since

    # Listening

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        self.events += 1
        if self._unit_of:
            self._changes.note_object(old, new)

    def pod_moved(self, placement: Placement, change: Change) -> None:
        self.events += 1
        if self._unit_of:
            self._changes.note_move(placement.pod, placement.node, change)
            holds = self._state.holds
            for waiter in holds.on(placement.node) if change is Change.ADD else ():
                if placement.priority > waiter.priority and not holds.of[waiter.uid].announced:
                    self.wake(waiter.uid)  # the room that is kept for it may never be enough now

    def room_freed(self, node: str) -> None:
        self.events += 1
        if self._unit_of:
            self._changes.nodes.add(node)

    def hold_ended(self, uid: str) -> None:
        self.wake(uid)

    def pending_pod_changed(self, old: Pod, new: Pod | None) -> None:
        unit = self._unit_of.get(old.uid)
        if new is None or new.terminating:
            self._shortfalls.attempted(old.uid)
            self._relays.attempted(old.uid)
            if unit and len(unit.uids) > 1:  # the others must hear of it
                self._due[unit] = None
            else:
                self.unpark(old.uid)
        elif unit:
            if parked := unit.class_of.get(new.uid):
                parked.pods[new.uid] = new
            read = (new.spec, new.labels, new.annotations, new.controller)
            if read != (old.spec, old.labels, old.annotations, old.controller):
                self._due[unit] = None

    # Waking

    @property
    def has_work(self) -> bool:
        due = self._sweeps or self._due or self._holds_due or self._relays.due
        return bool(due or self._shortfalls.has_work)

    def woken(self, keep_going: Callable[[], bool]) -> list[Pod]:
        for step in self._remedies if self._unit_of else ():
            with suppress(PluginError), self._state.limit:  # it is logged
                step.call(step.extension.between_batches, self, self._state.cluster)
        for uid in self._shortfalls.met():
            self.wake(uid)
        if not self._unit_of:
            self._changes, self._holds_due = Changes(), {}
            self._sweeps.clear()
            self._relays.due.clear()
            return []
        self._classifier = self._state.classifier()
        self._due.update({u: None for u, seen in self._woken_by_any.items() if seen != self.events})
        self._due.update(dict.fromkeys(self._groups.changed()))
        self._deal_out_changes()
        while self._sweeps or self._holds_due or self._relays.due:
            if self._relays.due:
                self._pass_on(*self._relays.next())
            if self._holds_due:
                self._check_hold(*self._holds_due.popitem())
            if self._sweeps:
                sweep = self._sweeps.popleft()
                for _ in sweep:
                    self._sweeps.append(sweep)
                    break
            if not keep_going():
                break
        units, pending = list(self._due), self._state.pods.pending
        for unit in units:
            self.unpark(unit.uids[0])
        pods = (pending.get(uid) for unit in units for uid in unit.uids)
        return [pod for pod in pods if pod and not pod.terminating]

    def _pass_on(self, parked: ParkedClass, nodes: Nodes) -> None:
        if parked.pods:
            hints = Hints(self._state, Changes(set(nodes or ())))
            due = len(self._due)
            self._ask_filters(parked, hints, everywhere=nodes is None)
            if len(self._due) == due:
                self._relays.refused(parked)

    def _deal_out_changes(self) -> None:
        state, changes = self._state, self._changes
        version = state.cluster.version_of(None)
        if not changes and version == self._as_of:
            return
        hints, self._changes, self._as_of = Hints(state, changes), Changes(), version
        for node in changes.nodes if state.holds.of else ():
            for hold in state.holds.concerning(node):
                self._holds_due[hold] = self._holds_due.get(hold, False) or node in changes.edited
        for hold in state.holds.passable if self._passers else ():
            if nodes := changes.nodes.intersection(hold.nodes.values()):
                self._offer(hold, nodes, self._passers.items())
            elif changes.nodes and hold.starts_by:  # a gang may need room elsewhere as well
                timed = (
                    (unit, why)
                    for unit, why in self._passers.items()
                    if unit.is_group and why.time_needed < math.inf
                )
                self._offer(hold, set(hold.nodes.values()), timed)
        tokens = [self._classifier.tokens(pipeline) for pipeline in state.pipelines.values()]
        tokens_moved, self._tokens = tokens != self._tokens, tokens
        for namespace in self._namespaces.values():
            if not (namespace.by_nodes or tokens_moved):
                continue
            namespace.unseen.append(hints)
            if len(namespace.unseen) > _MAX_UNSEEN:
                namespace.unseen = [self._merged(namespace.unseen)]
            if not namespace.sweeping:
                namespace.sweeping = True
                self._sweeps.append(self._sweep(namespace))

    def _offer(
        self, hold: Hold, nodes: Collection[str], to: Iterable[tuple[_Parked, Reasons]]
    ) -> None:
        """The filters count held room as taken, so no hint tells of it to those that may use it."""
        state, table = self._state, self._state.table
        infos = [table.infos[table.row_of[node]] for node in nodes if node in table.row_of]
        may_pass: dict[Hashable, bool] = {}
        for unit, why in to:
            pods, in_time = why.demand.pods, state.cluster.now + why.time_needed <= hold.starts_by
            if pods[0].uid in hold.nodes:
                continue
            if (alike := (unit.class_of.get(pods[0].uid, unit), in_time)) not in may_pass:
                may_pass[alike] = False
                if any(_has_room(info, pods[0]) for info in infos):
                    with suppress(PluginError):  # it is logged
                        may_pass[alike] = in_time or hold.gives_way_to(standing_of(state, pods))
            if may_pass[alike]:
                self._due[unit] = None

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
            if step in parked.own_tokens and self._has_moved(step, parked):
                if parked.by_nodes and not parked.limit and step in parked.cls.pipeline.policies:
                    everywhere = True
                else:
                    self._wake_all(parked)
        # Only a step that has had a part in the refusal can undo it.
        rejecting = parked.cls.rejection.plugin if parked.cls.rejection else ""
        if rules := [
            s
            for s in moved
            if isinstance(s, RuleStep) and (s in parked.steps or s.name == rejecting)
        ]:
            everywhere |= parked.cluster_wide and not all(step.local for step in rules)
            yield from self._prepare_again(parked, hints)
        concerned = everywhere or hints.changes.nodes or (parked.cluster_wide and hints.changes)
        if parked.pods and parked.by_nodes and concerned:
            self._ask_filters(parked, hints, everywhere=everywhere)
        yield

    def _has_moved(self, step: Step[Any], parked: ParkedClass) -> bool:
        """Whether a limit, or a remedy, may now say something else about the class."""
        cluster, pod = self._state.cluster, parked.demand.pods[0]
        if parked.limit and not parked.by_nodes and step is not parked.limit:
            return False  # no eviction would get it within its limit
        with self._state.limit:
            token, old = step.wake_token_of(pod, cluster), parked.own_tokens[step]
            parked.own_tokens[step] = token
            if token == old or not isinstance(step.extension, EvictionPolicy):
                return token != old
        if not (parked.kept or self._state.holds.of.keys().isdisjoint(parked.pods)):
            return True  # the policy would count the unit's own room against it
        return self._permits_more(step, parked)

    def _permits_more(self, step: Step[EvictionPolicy], parked: ParkedClass) -> bool:
        """Than when it was last asked."""
        state = self._state
        try:
            with state.holds.lifted(parked.kept), state.limit:
                permit = step.call(step.extension.permit, parked.demand, state.cluster)
        except PluginError:  # logged, and doubt wakes
            return True
        key = parked.permit_keys.pop(step, None)
        if isinstance(permit, Permit):
            parked.permit_keys[step] = permit.key
            return key is None or key != permit.key
        return False

    def _prepare_again(self, parked: ParkedClass, hints: Hints) -> Steps:
        """Some inputs are drawn from the cluster as well as from the pod, and may have changed."""
        joined: dict[ParkedClass, None] = {}
        for uid in list(parked.pods):
            if uid not in parked.pods or (unit := self._unit_of[uid]) in self._due:
                continue
            pod = parked.pods[uid]
            cls = self._classifier.class_of(structs.replace(pod, priority=parked.cls.priority))
            differs = cls.filter_key() != parked.cls.filter_key()
            if (
                cls.error
                or unit in self._woken_by_any
                or cls.rejection != parked.cls.rejection
                or (differs and (unit.is_group or not parked.by_nodes))
            ):
                self._due[unit] = None
            elif differs:
                self._leave(unit, uid)
                other = self._join(unit, pod, cls, parked.demand, parked.limit, by_nodes=True)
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
        holds = self._state.holds
        try:
            with holds.lifted(parked.kept), self._state.limit:
                everywhere = everywhere or hints.looks_everywhere(parked)
                hint = hints.hint(parked, everywhere=everywhere)
        except PLUGIN_FAULTS:  # the attempt will meet it again, and report it
            _log.debug("A queueing hint failed.", exc_info=True)
            hint = QueueingHint.QUEUE
        if hint is QueueingHint.SKIP and not everywhere:
            return
        holders = parked.pods.keys() & holds.of.keys()
        for uid in holders:
            if hint is QueueingHint.QUEUE or (
                hint is QueueingHint.QUEUE_TO_EVICT and not holds.awaits_victims(holds.of[uid])
            ):
                self.wake(uid)
            elif everywhere and not parked.kept:  # the filters counted its own room as taken
                self._holds_due.setdefault(holds.of[uid], False)
        if hint is QueueingHint.SKIP:
            return
        pods: Collection[Pod] = parked.pods.values()
        if holders:
            pods = [pod for pod in pods if pod.uid not in holders]
        if not self._unit_of[next(iter(parked.pods))].is_group:
            nodes = None if everywhere else hints.changes.nodes
            with self._state.limit:
                pods = self._relays.first_of(parked, pods, nodes)
        for pod in pods:
            self.wake(pod.uid)

    def _wake_all(self, parked: ParkedClass) -> None:
        self._due.update({self._unit_of[uid]: None for uid in parked.pods})

    def _check_hold(self, hold: Hold, node_edited: bool) -> None:
        uid = next(iter(hold.nodes))
        if (
            uid in self._unit_of
            and self._state.holds.of.get(uid) is hold
            and (
                node_edited
                # The part of its room that is free may do now, with free room elsewhere.
                or 1 < len(hold.nodes) <= FEW
                or is_settled(self._state, hold)
            )
        ):
            self.wake(uid)


def _has_room(info: NodeInfo, pod: Pod) -> bool:
    """A resource that the node does not have may be served by devices."""
    whole, used = info.node.allocatable, info.requested
    asked = (each for each in pod.spec.requests.resources if each[0] in whole)
    return all(amount <= whole[name] - used.get(name, 0) for name, amount in asked)
