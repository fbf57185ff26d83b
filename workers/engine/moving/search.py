"""Finds moves after which a unit would fit, and every moved pod would too."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from workers.engine.admission import denial_of
from workers.engine.planning import domains
from workers.engine.planning.candidates import DryRuns
from workers.engine.planning.dive import Dive
from workers.engine.planning.evictable import WORTH_WAITING
from workers.engine.planning.members import Member, Members
from workers.engine.planning.path import Move as Placing
from workers.engine.planning.path import Path
from workers.engine.planning.room import Shape, domains_of, rows_for
from workers.engine.planning.search import Search
from workers.engine.trial import Trial
from workers.framework.evictions import Demand
from workers.framework.extenders import deciding_for
from workers.framework.remedies import Objection
from workers.model import Pod, PodDisruptionBudget
from workers.state.pod_index import Placement
from workers.state.table import Ints, Mask, Rows

MOST_MOVES = 64
"""In one plan, which must fit the Lease."""
_MOVES_FOR_A_MEMBER = 8
_NODES_TO_SPARE = 8
"""How many more nodes are tried than the unit has pods."""
_DOMAINS_TRIED = 4
_GIVE_UP_AFTER = 1 / 2  # of the limit for one pod


class Move(NamedTuple):
    pod: Pod
    source: str
    destination: str
    objection: str = ""
    """Only in a plan for `berth explain`: what would have to change first."""


class MovePlan(NamedTuple):
    nodes: dict[str, str]
    """By the UIDs of the unit's pods."""
    moves: list[Move]


def stand_in_for(pod: Pod) -> Pod:
    """Holds room for a replacement that does not exist yet."""
    return structs.replace(
        pod, uid=f"{pod.uid}/moved", node_name="", started=0.0, held=pod.spec.requests
    )


class MoveSearch:
    """It moves pods in the cluster itself, so that every filter judges the state after the plan."""

    def __init__(
        self,
        trial: Trial,
        members: Members,
        objection: Callable[[Placement], Objection | None],
        *,
        as_if_cured: bool = False,
    ) -> None:
        self._trial, self._members, self._cluster = trial, members, trial.cluster
        self._table = trial.cluster.table
        self._objection, self._as_if_cured = objection, as_if_cured
        self._needed = members.in_order[: members.minimum]
        self._moves: list[Move] = []
        self._allowed = self._tries = 0
        self._has_time = trial.state.limit.timer(_GIVE_UP_AFTER)

    def run(self, most: int) -> MovePlan | None:
        """Leaves everything as it was."""
        self._allowed = min(most, MOST_MOVES, _MOVES_FOR_A_MEMBER * len(self._needed))
        if not self._adds_up():
            return None
        in_domains = any(each.required and not each.anchors for each in self._trial.group.sets)
        for choice in range(_DOMAINS_TRIED if in_domains else 1):
            self._tries = len(self._needed) + _NODES_TO_SPARE
            try:
                if plan := self._plan(choice):
                    return plan
            finally:
                self._trial.roll_back()
                while self._moves:
                    self._put_back(self._moves[-1])
        return None

    def _adds_up(self) -> bool:
        """Whether the nodes that it could use have enough free between them."""
        rows = np.unique(np.concatenate([self._rows_for(m) for m in _one_of_each(self._needed)]))
        total = Demand.of([member.pod for member in self._needed]).total
        return all(sum(self._free(r).take(rows).tolist()) >= n for r, n in total.items())

    def _plan(self, choice: int) -> MovePlan | None:
        trial, within = self._trial, {}
        for member in self._needed:
            if (i := member.pod_set) not in within:
                within[i] = self._domain_for(member, choice)
            if not (trial.place(member.pod, within[i]) or self._open_a_node(member, within[i])):
                return None
        nodes = dict(trial.placed)
        trial.roll_back()
        return MovePlan(nodes, list(self._moves)) if self._moves and self._stands(nodes) else None

    def _stands(self, nodes: dict[str, str]) -> bool:
        """With all the moves made, and on the group's own terms."""
        search = Search(DryRuns(), {})
        search.use(self._trial, self._members, None)
        dive = Dive(search, Path([Placing(uid, node) for uid, node in nodes.items()]))
        return dive.replay() and dive.is_enough and all(map(self._is_admitted, self._moves))

    def _is_admitted(self, move: Move) -> bool:
        """A pod may run beyond a limit, or in a closed queue, where no new one could start."""
        cluster, stand_in = self._cluster, stand_in_for(move.pod)
        cluster.unplace(cluster.pods.by_uid[stand_in.uid])
        try:
            return not denial_of(self._trial.state, [stand_in])
        finally:
            cluster.place(stand_in, move.destination)

    def _domain_for(self, member: Member, choice: int) -> Mask | None:
        """The one with most room, then the next, and so on."""
        if (
            member.pod_set is None
            or not (pod_set := self._trial.group.sets[member.pod_set]).required
        ):
            return None
        if pod_set.anchors:
            domain = domains.domain_of(pod_set.anchors[0], pod_set, self._table)
            return domains.mask_of(domain, pod_set, self._table)
        codes, rows = domains_of(self._table, pod_set.levels[0]).codes, self._rows_for(member)
        room = np.bincount(codes.take(rows), self._free(self._scarce(member)).take(rows))[1:]
        best_first = (-room).argsort(kind="stable") + 1
        mask: Mask = codes == (best_first[choice] if choice < len(best_first) else -1)
        return mask

    # One member

    def _open_a_node(self, member: Member, within: Mask | None) -> bool:
        scarce, rows = self._scarce(member), self._trial.resolvable(member.pod)
        rows = rows if within is None else rows[within.take(rows)]
        for row in self._by_free_room(rows, scarce, most_first=True):
            if self._tries <= 0 or not self._has_time():
                return False
            if movable := self._worth_moving(member, row, scarce):
                self._tries -= 1
                if self._empty(member, row, movable, scarce):
                    return True
        return False

    def _worth_moving(self, member: Member, row: int, scarce: str) -> list[Placement]:
        """The smallest first, then the newest. None unless together they would free enough."""
        info, wanted = self._table.infos[row], member.pod.spec.requests
        lacking = (
            wanted.get(scarce)
            - info.node.allocatable.get(scarce, 0)
            + info.requested.get(scarce, 0)
        )
        movable = [
            each
            for each in self._cluster.pods.on(row)
            if each.pod.node_name and each.pod.held.get(scarce) < wanted.get(scarce)
            if not self._why_it_stays(each)
        ]
        if sum(each.pod.held.get(scarce) for each in movable) < lacking:
            return []
        return sorted(movable, key=lambda p: (p.pod.held.get(scarce), -p.pod.bound_at, p.pod.key))

    def _why_it_stays(self, placement: Placement) -> Objection | None:
        if placement.pod.grace > WORTH_WAITING:
            return Objection(f"has a grace period of over {WORTH_WAITING:g} s")
        if not placement.pod.controller:
            return Objection("has no controller to replace it")
        if placement.leaving or self._cluster.is_lost(placement.node):
            return Objection("is leaving")
        if deciding_for(placement.pod, self._trial.state.extenders):
            return Objection("needs an extender's word on where it may go")
        objection = self._objection(placement)
        return None if objection and objection.curable and self._as_if_cured else objection

    def _empty(self, member: Member, row: int, movable: list[Placement], scarce: str) -> bool:
        """Move pods off the node until the member fits, and leave it placed there."""
        trial, node, before = self._trial, self._table.infos[row].node.name, len(self._moves)
        mark, wanted = trial.mark(), member.pod.spec.requests
        for placement in movable:
            info = self._table.infos[row]
            short = (
                r
                for r, n in wanted.resources
                if n > info.node.allocatable.get(r, 0) - info.requested.get(r, 0)
            )
            if (names := list(short)) and not any(map(placement.pod.held.get, names)):
                continue
            if len(self._moves) >= self._allowed:
                break
            if self._move(placement, scarce) and trial.place_on(member.pod, node):
                for move in self._moves[before:-1][::-1]:  # a later one may have sufficed
                    trial.roll_back(mark)
                    self._put_back(move)
                    if not trial.place_on(member.pod, node):
                        self._make(move)
                trial.roll_back(mark)
                return trial.place_on(member.pod, node)
        while len(self._moves) > before:
            self._put_back(self._moves[-1])
        return False

    # One move

    def _move(self, placement: Placement, scarce: str) -> bool:
        """To the fullest node that takes it, and that is not being emptied."""
        pod, cluster = placement.pod, self._cluster
        free = self._free(scarce)
        others = np.ones(len(free), np.bool_)
        emptied = (placement.node, *(move.source for move in self._moves))
        others[[self._table.row_of[node] for node in emptied]] = False
        if not (others & (free >= pod.held.get(scarce))).any():
            return False
        if (of_budget := self._budgets_objection(pod)) and not self._as_if_cured:
            return False
        of_policy = self._objection(placement)
        objection = ", and ".join(filter(None, (of_policy and of_policy.text, of_budget)))
        cluster.unplace(placement)
        try:
            rows = self._trial.feasible(stand_in_for(pod))
        finally:
            cluster.place(pod, placement.node)
        for row in self._by_free_room(rows[others.take(rows)], scarce, most_first=False):
            destination = self._table.infos[row].node.name
            self._make(Move(pod, placement.node, destination, objection))
            if self._is_admitted(self._moves[-1]):
                return True
            self._put_back(self._moves[-1])
            break
        return False

    def _budgets_objection(self, pod: Pod) -> str:
        """A controller has only one pod down at a time, so all its moves count once."""
        cluster = self._cluster
        if not (budgets := cluster.selecting(PodDisruptionBudget, pod)):
            return ""
        if len(budgets) > 1:
            return "is under several disruption budgets, so Kubernetes will not evict it"
        [budget] = budgets

        def spends(other: Pod) -> bool:
            return not other.terminating and budget in cluster.selecting(PodDisruptionBudget, other)

        moved = (pod, *(move.pod for move in self._moves))
        controllers = {each.controller.uid for each in moved if each.controller and spends(each)}
        victims = sum(map(spends, cluster.doomed()))
        if len(controllers) + victims <= budget.disruptions_allowed:
            return ""
        return f"is kept by the disruption budget {budget.name}, which has no room for it"

    def _make(self, move: Move) -> None:
        self._cluster.unplace(self._cluster.pods.by_uid[move.pod.uid])
        self._cluster.place(stand_in_for(move.pod), move.destination)
        self._moves.append(move)

    def _put_back(self, move: Move) -> None:
        self._moves.remove(move)
        self._cluster.unplace(self._cluster.pods.by_uid[stand_in_for(move.pod).uid])
        self._cluster.place(move.pod, move.source)

    # Sums

    def _rows_for(self, member: Member) -> Rows:
        return rows_for(self._trial.state, Shape.of(self._trial.class_of[member.pod.uid]))

    def _free(self, resource: str) -> Ints:
        return self._cluster.free(resource, self._needed[0].pod.priority)

    def _scarce(self, member: Member) -> str:
        """Of what it asks for, that which the fewest of its nodes have enough of."""
        rows = self._rows_for(member)

        def nodes_with(request: tuple[str, int]) -> tuple[int, bool]:
            enough = np.count_nonzero(self._free(request[0]).take(rows) >= request[1])
            return int(enough), "/" not in request[0]

        return min(member.pod.spec.requests.resources, key=nodes_with, default=("pods", 1))[0]

    def _by_free_room(self, rows: Rows, resource: str, *, most_first: bool) -> Iterator[int]:
        free, infos = self._free(resource).take(rows).tolist(), self._table.infos
        sign, listed = -1 if most_first else 1, rows.tolist()
        keys = (
            (sign * room, infos[row].node.name, row) for room, row in zip(free, listed, strict=True)
        )
        return (row for _, _, row in sorted(keys))


def _one_of_each(members: list[Member]) -> list[Member]:
    return list({member.kind: member for member in members}.values())
