"""Follows one path to its end, always taking the best next move, and notes the roads not taken."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from workers.engine.admission import denial_of, limits_on
from workers.engine.classes import PodClass
from workers.engine.decisions import Placed
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.planning import domains
from workers.engine.planning.candidates import Candidates, DryRuns, SharedCandidates
from workers.engine.planning.evictable import NO_HARM, Evictable, flatten
from workers.engine.planning.members import Member, Members, Tally
from workers.engine.planning.path import Cost, Move, Path
from workers.engine.planning.room import domains_of
from workers.engine.planning.victims import Candidate, select
from workers.engine.trial import MustAsk, Trial
from workers.framework.cluster_rules import DeviceFilter
from workers.framework.evictions import Victims
from workers.model import Pod
from workers.state.overrun import Overrun
from workers.state.table import Mask, Rows

FEW = 8
"""Up to this many nodes are all tried for a member, and this many members in every order."""
_BRANCHES_DOWN_TO = 16
"""No bounded search would get to the alternatives of later moves."""
_REPLAY_WITHIN = 4  # times the limit for one pod


class Branch(NamedTuple):
    path: Path
    most_members: int
    """That it could place. 0 if it is only worth trying where no plan is in hand."""
    domain: Hashable = None
    """The set and the domain, if that is what it chooses differently."""


class Searcher(Protocol):
    trial: Trial
    members: Members
    evictable: Evictable | None
    dry_runs: DryRuns
    thorough: bool
    """Whether other nodes and members are worth noting, as other domains always are."""
    met_a_limit: bool

    def worked(self) -> None:
        """Between two steps. It may pause the search."""

    def is_promising(self, path: Path) -> bool: ...
    def note(self, branch: Branch) -> None: ...


class Dive:
    """It leaves its placements and removals in the trial."""

    def __init__(self, searcher: Searcher, path: Path) -> None:
        self.path = path
        self._searcher, self._trial, self._members = searcher, searcher.trial, searcher.members
        self._evictable = searcher.evictable
        self._sets, self._table = self._trial.group.sets, self._trial.cluster.table
        self._tally = Tally(self._members)
        self._placed: set[str] = set()
        self._masks: dict[Hashable, Mask] = {}
        self._nowhere: Mask = np.zeros(len(self._table.infos), np.bool_)
        # What entitles the minimum to a nominee's room says nothing of the spare members.
        self._only_the_minimum = bool(self._evictable) or any(
            hold.announced for hold in self._trial.passed
        )
        # Which members start is open, so no one check of their sum can speak for all choices.
        self._admits_each = bool(
            self._members.spare
            and not self._evictable
            and limits_on(self._trial.state, self._trial.group.members)
        )

    @property
    def is_enough(self) -> bool:
        return self._tally.lacking <= 0

    def cost(self) -> Cost:
        top = max(self._members.by_uid[uid].own_priority for uid in self._placed)
        looseness = sum(domain.level for domain in self.path.domains.values())
        return Cost(-top, self.path.harm, -len(self._placed), looseness)

    def replay(self) -> bool:
        """Make those of the path's moves that still work. False if some member's did not."""
        path, trial = self.path, self._trial
        moves, path.moves, path.harm = path.moves, [], NO_HARM
        # They have heard of these moves. Were they told again, they would start afresh each slice.
        candidates, path.candidates = path.candidates, {}
        if self._evictable:
            self._evictable.begin_plan()
        has_time = trial.state.limit.timer(_REPLAY_WITHIN)
        # All victims first, so that the filters' states need not start anew for each member.
        moves = [move._replace(victims=self._evict(self._still_allowed(move))) for move in moves]
        whole = True
        for move in moves:
            if not has_time():
                raise Overrun("its members are too slow to place together")
            member = self._members.by_uid.get(move.uid)
            allowed = member and self._may_go_to(member, move.node)
            if member and allowed and trial.place_on(member.pod, move.node, move.scored):
                self._count(member, move)
                continue
            whole = whole and not move.uid
            if move.victims:
                path.moves.append(move._replace(uid=""))
        path.candidates = candidates
        return whole

    def go_on(self) -> None:
        """A member that finds no node is tried again after the others, whom it may need."""
        if (forced := self.path.next) and not self._force(*forced):
            return
        todo = [m for m in self._members.in_order if m.pod.uid not in self._placed]
        while todo:
            before, later = len(self._placed), []
            for member in todo:
                if member.kind in self.path.skipped:
                    continue
                if self._only_the_minimum and not self._tally.is_helped_by(member):
                    continue
                if not self._searcher.is_promising(self.path):
                    return
                # What a slice only repeats is no work, or it could pause there for ever.
                if member.pod.uid not in self.path.refused:
                    self._searcher.worked()
                if self._step(member):
                    self.path.refused.clear()
                else:
                    self.path.refused.add(member.pod.uid)
                    later.append(member)
            todo = later if len(self._placed) > before else []

    # One move

    def _step(self, member: Member) -> bool:
        within = self._within(member)
        if not self._is_admitted(member):
            return False
        others = list(self._other_moves(member, within)) if self._branches() else []
        here = self.path.branch() if self._branches() else None
        result = self._trial.attempt(member.pod, within)
        if isinstance(result, Placed):
            self._count(member, move := Move(member.pod.uid, result.node, scored=result))
        elif isinstance(result, FailedAttempt) and (found := self.make_room(member, result)):
            move = found
            if here:
                others += self._other_victims(member)
        else:
            return False
        if here:
            self._note_branches(here, member, [o for o in others if o != move[:2]])
        return True

    def _force(self, uid: str, node: str) -> bool:
        member, row = self._members.by_uid[uid], self._table.row_of.get(node)
        self.path.next = None
        if row is None or not self._may_go_to(member, node):
            return False
        result = self._trial.attempt(member.pod, self._table.only(node))
        if isinstance(result, Placed):
            self._count(member, Move(uid, node, scored=result))
            return True
        if not (self._evictable and isinstance(result, FailedAttempt) and len(result.resolvable)):
            return False
        with self._trial.state.limit:
            found = select(result, row, self._evictable)
        return isinstance(found, Candidate) and bool(self._take(member, row, found))

    def make_room(self, member: Member, attempt: FailedAttempt) -> Move | None:
        if (evictable := self._evictable) is None:
            return None
        best = self._candidates(member).best(attempt, evictable, self._searcher.worked)
        if self._trial.lone and attempt.consultation and attempt.consultation.question:
            raise MustAsk(attempt.consultation.question)
        if best:
            self._searcher.thorough &= not attempt.needs_review
            return self._take(member, *best)
        if self._trial.lone or not evictable.evicts:
            return None
        return self._ask_post_filters(member, attempt)

    def _ask_post_filters(self, member: Member, attempt: FailedAttempt) -> Move | None:
        """Outside plugins may know victims that no policy permits."""
        for step in self._trial.pipeline.outside_post_filters:
            rest = (pod for pod in self._members.needed if pod.uid not in self._placed)
            attempt.pod, attempt.rest = member.pod, [pod for pod in rest if pod is not member.pod]
            said = attempt.ask(step)
            if said.node and self._may_go_to(member, said.node):
                sets = attempt.victim_rules.together(said.victims)
                return self._apply(member, Move(member.pod.uid, said.node, sets))
        return None

    def _take(self, member: Member, row: int, candidate: Candidate) -> Move | None:
        node = self._table.infos[row].node.name
        return self._apply(member, Move(member.pod.uid, node, candidate.victims, candidate.short))

    def _apply(self, member: Member, move: Move) -> Move | None:
        trial = self._trial
        if trial.lone:  # no other member needs to see it there
            self._charge(move.victims)
        else:
            mark, harm = trial.mark(), self.path.harm
            self._evict(move.victims)
            if not trial.place_on(member.pod, move.node):
                trial.roll_back(mark)
                self.path.harm = harm
                return None
        self._count(member, move)
        return move

    def _count(self, member: Member, move: Move) -> None:
        self.path.moves.append(move)
        self._placed.add(move.uid)
        self._tally.add(member)
        for candidates in self.path.candidates.values():
            candidates.taken(self._table.row_of[move.node])

    def _charge(self, victims: Victims) -> None:
        if self._evictable and (pods := flatten(victims)):
            self.path.harm = self.path.harm.plus(self._evictable.harm(pods))
            self._evictable.spend(pods)

    def _evict(self, victims: Victims) -> Victims:
        self._charge(victims)
        for pod in flatten(victims):
            self._trial.remove(pod)
        return victims

    def _still_allowed(self, move: Move) -> Victims:
        """Its victims as they are now, or none if they may no longer go."""
        if not (move.victims and (evictable := self._evictable)):
            return ()
        placements = self._trial.cluster.pods.by_uid
        there = [placements[pod.uid] for pod in flatten(move.victims) if pod.uid in placements]
        sets = evictable.rules.together([placement.pod for placement in there])
        if move.short is None:
            return sets
        allowed = all(map(evictable.may_go, there)) and evictable.allows(sets, move.short)
        return sets if allowed else ()

    def _is_admitted(self, member: Member) -> bool:
        if self._admits_each and denial_of(self._trial.state, [member.pod]):
            self._searcher.met_a_limit = True
            return False
        return True

    def _candidates(self, member: Member) -> Candidates:
        """Of many kinds, those that need the same of a node share one look at all the nodes."""
        cls = self._trial.class_of[member.pod.uid]
        shares = self._members.kinds > FEW and not cls.device_filters
        key = (_needs(cls) if shares else self._likeness(cls), member.pod_set)
        if key not in self.path.candidates:
            rows = self._table.row_of
            held = () if self._trial.lone else self._trial.nominated.values()
            first = [rows[node] for node in set(held) if node in rows]
            alike = self._tally.lacking
            if shares:
                alike = min(alike, self._with_needs[key[0]])
            make = SharedCandidates if shares else Candidates
            self.path.candidates[key] = make(self._searcher.dry_runs, alike, first)
        return self.path.candidates[key]

    @cached_property
    def _with_needs(self) -> Counter[Hashable]:
        return Counter(map(_needs, self._trial.class_of.values()))

    def _likeness(self, cls: PodClass) -> Hashable:
        """Each pod with claims is a class of its own, but like ones can share their candidates."""
        if not cls.device_filters:
            return cls.filter_key()
        return cls.priority, tuple(
            query.step.call(query.step.rule.likeness, query.input, self._trial.cluster)
            if isinstance(query.step.rule, DeviceFilter)
            else query.key
            for query in cls.filters
        )

    # Domains

    def _within(self, member: Member) -> Mask | None:
        """The nodes that the member's set leaves it. The set's first member chooses its domain."""
        if (i := member.pod_set) is None or (self._evictable and not self._sets[i].required):
            return None  # a preference is not worth an eviction
        pod_set = self._sets[i]
        if i not in self.path.domains and not self._choose_domain(i, member):
            return self._nowhere
        if self.path.domains[i].level < len(pod_set.levels):
            return self._mask(i)
        fellows = [move for move in self.path.moves if move.uid in pod_set.uids]
        used = [*pod_set.anchors, *(self._table.row_of[move.node] for move in fellows)]
        left = len(pod_set.uids) - len(fellows)
        return domains.few_domains(self._trial, pod_set, member.pod, left, used)

    def _mask(self, i: int) -> Mask:
        if i not in self._masks:
            self._masks[i] = domains.mask_of(self.path.domains[i], self._sets[i], self._table)
        return self._masks[i]

    def _choose_domain(self, i: int, first: Member) -> bool:
        fellows = [member for member in self._members.all if member.pod_set == i]
        left = [m.pod for m in fellows if m is not first and m.pod.uid not in self._placed]
        below = self._evictable.below if self._evictable else None
        needed = self._members.needed_of(fellows)
        found = domains.choices(self._trial, self._sets[i], [first.pod, *left], needed, below)
        outside = len(self._members.all) - len(fellows)
        for domain in found[1:]:
            other = self.path.branch()
            other.domains[i] = domain
            most = outside + min(domain.room, len(fellows))
            self._searcher.note(Branch(other, most, (i, domain[:2])))
        if found:
            self.path.domains[i] = found[0]
        return bool(found)

    def _may_go_to(self, member: Member, node: str) -> bool:
        """For a node that was not found within the member's domain. It may fix that domain."""
        row, i = self._table.row_of.get(node), member.pod_set
        if row is None or not self._is_admitted(member):
            return False
        if i is None:
            return True
        pod_set = self._sets[i]
        if i not in self.path.domains:
            if not pod_set.required:
                return True
            anchor = next(iter(pod_set.anchors), row)
            self.path.domains[i] = domains.domain_of(anchor, pod_set, self._table)
        return self.path.domains[i].level >= len(pod_set.levels) or self._mask(i).item(row)

    # The roads not taken

    def _branches(self) -> bool:
        shallow = len(self.path.moves) < _BRANCHES_DOWN_TO
        return self._searcher.thorough and shallow and not self.is_enough

    def _other_moves(self, member: Member, within: Mask | None) -> Iterator[tuple[str, str]]:
        """The member's other nodes. In a small unit, the other members' too: order can matter."""
        movers: dict[int, tuple[Member, Mask | None]] = {member.kind: (member, within)}
        if len(self._members.all) <= FEW:
            for other in self._members.all:
                if other.pod.uid not in self._placed and other.kind not in self.path.skipped:
                    movers.setdefault(other.kind, (other, None))
        runners = (self._trial.runner(mover.pod) for mover, _ in movers.values())
        if not (self._evictable or any(runner and runner.states for runner in runners)):
            movers = {member.kind: (member, within)}
        for mover, mask in movers.values():
            rows = self._trial.feasible(mover.pod)
            if self._evictable and self._table.count <= FEW:
                rows = np.union1d(rows, self._trial.resolvable(mover.pod))
            rows = rows if mask is None else rows[mask.take(rows)]
            for row in self._unlike(rows):
                yield mover.pod.uid, self._table.infos[row].node.name

    def _unlike(self, rows: Rows) -> list[int]:
        """A few of the rows, and one from each domain that the members' affinity tells apart."""
        pods = [member.pod for member in self._members.all[: 8 * FEW]]
        chosen = dict.fromkeys(rows[:FEW].tolist())
        for key in _affinity_keys(pods) if len(rows) > FEW else ():
            _, firsts = np.unique(
                domains_of(self._table, (key,)).codes.take(rows), return_index=True
            )
            chosen = dict.fromkeys(rows.take(firsts).tolist()) | chosen
        return list(chosen)

    def _other_victims(self, member: Member) -> list[tuple[str, str]]:
        candidates = self._candidates(member)
        rows = dict.fromkeys(candidates.far_reaching[:FEW] + candidates.runners_up(FEW))
        return [(member.pod.uid, self._table.infos[row].node.name) for row in rows]

    def _note_branches(self, here: Path, member: Member, moves: list[tuple[str, str]]) -> None:
        note = self._searcher.note
        for move in dict.fromkeys(moves):
            other = here.branch()
            other.next = move
            note(Branch(other, 0))
        if self._members.spare and self._members.kinds > 1:
            here.skipped |= {member.kind}
            note(Branch(here, 0))


def _needs(cls: PodClass) -> Hashable:
    return cls.priority, tuple([query.key for query in cls.filters if query.step.local])


def _affinity_keys(pods: list[Pod]) -> set[str]:
    terms = (term for pod in pods for term in pod.spec.affinity_terms)
    return {term.topology_key for term in terms if not (term.anti or term.weight)}
