"""What people may ask about the cluster as a whole: its accounts, its line and its held room."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workers.engine.holding import keep
from workers.engine.planning.room import Shape, rows_for
from workers.engine.queue_order import queued
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.framework.evictions import Demand
from workers.framework.queue_sort import QueuedUnit
from workers.framework.statements import Debit, Statement
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.holds import Reason
from workers.state.overrun import Overrun

_PER_STEP = 100


class InLine(Struct, frozen=True, kw_only=True):
    """A waiting unit. Places count from 1."""

    name: str
    """Its group's, or a lone pod's key."""
    pods: Sequence[str]
    """Their keys."""
    priority: int
    created: float
    asks: Mapping[str, int]
    kind: str
    queue: str
    """With `kind`, the account that it would be charged to. Empty if it has none."""
    place: int
    place_in_queue: int


class HeldRoom(Struct, frozen=True, kw_only=True):
    """A hold, in a form that a leader can tell others of."""

    name: str
    """As `InLine.name`."""
    reason: str
    """A `Reason`'s name, in lower case."""
    priority: int
    nodes: Mapping[str, str]
    """By the UIDs of its pods."""
    left_out: int = 0
    """How many more pods it has than `nodes` lists."""
    starts_by: float = 0

    def cut_to(self, most: int) -> "HeldRoom":
        nodes = dict(islice(self.nodes.items(), most))
        left_out = self.left_out + len(self.nodes) - len(nodes)
        return replace(self, nodes=nodes, left_out=left_out)


class Census:
    """It decides nothing. A plugin that fails is logged, and left out of the answer."""

    def __init__(self, state: EngineState) -> None:
        self._state, self._cluster = state, state.cluster

    # Accounts

    def statements(self) -> list[Statement]:
        steps = {step.name: step for each in self._state.pipelines.values() for step in each.limits}
        found: list[Statement] = []
        for step in steps.values():
            with suppress(PluginError), self._state.limit:
                said = step.call(list, step.call(step.extension.statements, self._cluster))
                found += step.call(_checked, said) if step.external else said
        return found

    def _debit(self, pods: Sequence[Pod]) -> Debit:
        for step in self._state.pipelines[pods[0].scheduler_name].limits:
            if isinstance(debit := step.ask(step.extension.debit, pods, self._cluster), Debit):
                return debit
        return Debit("", "", Demand.of(pods).total)

    def _is_ruled_out(self, pods: Sequence[Pod]) -> bool:
        steps = self._state.pipelines[pods[0].scheduler_name].limits
        return any(s.ask(s.extension.rules_out, pods, self._cluster) is True for s in steps)

    # The line

    def whole_line(self) -> list[InLine]:
        steps = self.line()
        try:
            while True:
                next(steps)
        except StopIteration as end:
            line: list[InLine] = end.value
            return line

    def line(self) -> Generator[None, None, list[InLine]]:
        """The waiting units, in the order in which they would be tried if all were woken now.

        It yields now and then, and the cluster may change meanwhile.
        """
        state, order = self._state, self._state.queue_order
        members: defaultdict[str, list[Pod]] = defaultdict(list)
        units: dict[str, Unit] = {}
        for count, pod in enumerate(list(state.pods.pending.values()), 1):
            if state.is_ours(pod) and self._cluster.waits(pod):
                unit = state.units.peek(pod)
                units[unit.key] = unit
                members[unit.key].append(pod)
            if count % _PER_STEP == 0:
                yield
        lanes: defaultdict[str, list[QueuedUnit]] = defaultdict(list)
        for count, (key, unit) in enumerate(units.items(), 1):
            if not self._is_ruled_out(members[key]):
                lanes[order.lane_of(unit, members[key])].append(queued(unit, members[key]))
            if count % _PER_STEP == 0:
                yield
        line: list[InLine] = []
        before = Counter[tuple[str, str]]()
        for each in order.merge({name: sorted(lane) for name, lane in lanes.items()}):
            pods = members[each.unit.key]
            kind, queue, asks = self._debit(pods)
            before[kind, queue] += 1
            line.append(
                InLine(
                    name=_name_of(each.unit, pods[0]),
                    pods=sorted(pod.key for pod in pods),
                    priority=each.unit.priority,
                    created=max(pod.created for pod in pods),
                    asks=dict(asks),
                    kind=kind,
                    queue=queue,
                    place=len(line) + 1,
                    place_in_queue=before[kind, queue],
                )
            )
            if len(line) % _PER_STEP == 0:
                yield
        return line

    # Held room

    def nominations(self) -> list[HeldRoom]:
        """The holds that pods' status tells of, one for each unit."""
        by_unit: dict[str, dict[str, str]] = {}
        priorities: dict[str, int] = {}
        for uid, pod in self._cluster.nominees.items():
            if (hold := self._state.holds.of[uid]).announced:
                by_unit.setdefault(name := self._unit_name(pod), {})[uid] = hold.nodes[uid]
                priorities[name] = hold.priority
        reason = Reason.NOMINATION.name.lower()
        return [
            HeldRoom(name=name, reason=reason, priority=priorities[name], nodes=nodes)
            for name, nodes in by_unit.items()
        ]

    def unannounced(self) -> Iterator[HeldRoom]:
        """The holds that only a leader knows."""
        for hold in dict.fromkeys(self._state.holds.of.values()):
            if not hold.announced and (pod := self._cluster.nominees.get(next(iter(hold.nodes)))):
                yield HeldRoom(
                    name=pod.key if hold.reason is Reason.MOVE else self._unit_name(pod),
                    reason=hold.reason.name.lower(),
                    priority=hold.priority,
                    nodes=hold.nodes,
                    starts_by=hold.starts_by,
                )

    @contextmanager
    def assuming(self, told: Iterable[HeldRoom]) -> Iterator[None]:
        """For whoever does not lead: meanwhile, the leader's holds count here too."""
        state, begun = self._state, []
        try:
            for room in told:
                nodes = {
                    uid: node
                    for uid, node in room.nodes.items()
                    if uid not in state.holds.of and state.awaits_a_node(uid)
                }
                if pods := [replace(state.pods.pending[u], priority=room.priority) for u in nodes]:
                    with suppress(PluginError):
                        keep(state, pods, nodes, room.starts_by)
                        begun.append(pods[0].uid)
            yield
        finally:
            for uid in begun:
                state.holds.end(uid)

    def nodes_that_suit(self, pod: Pod) -> set[str]:
        """Those that could take the pod if they were empty."""
        state = self._state
        try:
            shape = Shape.of(state.classifier().class_of(pod))
            with state.limit:
                rows = rows_for(state, shape)
        except (PluginError, Overrun):  # the pod's explanation reports it
            return set()
        nodes = (state.table.infos[row].node for row in rows.tolist())
        return {n.name for n in nodes if all(n.allocatable.get(r, 0) >= a for r, a in shape.takes)}

    def _unit_name(self, pod: Pod) -> str:
        return _name_of(self._state.units.peek(pod), pod) if self._state.is_ours(pod) else pod.key


def _name_of(unit: Unit, pod: Pod) -> str:
    return pod.key if unit.key == pod.uid else unit.key


def _checked(said: list[Statement]) -> list[Statement]:
    return msgspec.convert(msgspec.to_builtins(said), list[Statement])
