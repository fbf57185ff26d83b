"""One attempt for one unit: on free room, else by evictions, else by keeping room as it frees."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cachetools import LRUCache

from workers.engine import holding
from workers.engine.admission import Denial, denial_of, limits_on
from workers.engine.classes import PodClass, PodRejection
from workers.engine.consultation import Question
from workers.engine.decider import Decider
from workers.engine.decisions import Failed
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.moving.search import MovePlan, MoveSearch
from workers.engine.planning.candidates import NO_VICTIMS, NOT_HELPFUL, DryRuns
from workers.engine.planning.dive import Dive
from workers.engine.planning.evictable import Evictable, Leavers, flatten
from workers.engine.planning.members import Members, Rooms
from workers.engine.planning.path import Path
from workers.engine.planning.search import Found, Search
from workers.engine.state import EngineState
from workers.engine.stopwatch import SUCCESS
from workers.engine.stopwatch import UNSCHEDULABLE as NO_SUCCESS
from workers.engine.trial import MustAsk, Pause, Trial, time_needed
from workers.framework.calls import PluginError, Step
from workers.framework.claim_writes import ClaimWrite
from workers.framework.cluster_rules import ClusterFilter
from workers.framework.evictions import Demand
from workers.framework.extension import UNSCHEDULABLE, Rejected
from workers.framework.groups import MAX_GROUP_SIZE, Group, GroupRefusal, Plan, PodGroup
from workers.framework.limits import Shortfall
from workers.framework.messages import unavailable
from workers.framework.points import PostFilterResult
from workers.framework.remedies import MovePolicy, Objection
from workers.model import Pod, kubernetes_minor
from workers.model.version import PREEMPTION_MESSAGE
from workers.state.holds import Hold, Reason
from workers.state.pod_index import Placement
from workers.state.table import Mask

_RETRY_AFTER_WRITES = 5.0  # in case they fail. Their success wakes the unit sooner.


@dataclass
class Findings:
    """What an attempt has learned so far. It is kept while the attempt is paused."""

    uids: frozenset[str]
    terms: tuple[object, ...]
    began_at: int
    """How many changes the cluster had seen."""
    searches: dict[str, Search] = field(default_factory=dict)
    no_fit: GroupRefusal | None = None
    """Set once the search on free room has failed."""
    denial: Denial | None = None
    rejection: PodRejection | None = None
    fit_nowhere: set[str] = field(default_factory=set)
    claim_writes: list[ClaimWrite] = field(default_factory=list)
    preemption_tried: bool = False
    moves_tried: bool = False
    was_paused: bool = False


class Planner:
    """What attempts keep for each other."""

    def __init__(self) -> None:
        self.dry_runs = DryRuns()
        self.rooms = Rooms()
        self._paused: LRUCache[frozenset[str], Findings] = LRUCache(64)

    def findings_for(self, group: PodGroup, events: int) -> Findings:
        """Those of its paused attempt, if the group still has the same members and terms."""
        uids, terms = frozenset(pod.uid for pod in group.members), _terms_of(group)
        paused = self._paused.pop(uids, None)
        return paused if paused and paused.terms == terms else Findings(uids, terms, events)

    def pause(self, findings: Findings) -> None:
        findings.was_paused = True
        self._paused[findings.uids] = findings


def _terms_of(group: PodGroup) -> tuple[object, ...]:
    sets = [(each.levels, each.required) for each in group.sets]
    parts = [minimum for _, minimum in group.parts]
    return group.minimum, group.priority, group.at_least, group.may_preempt, sets, parts


class UnitAttempt(Trial):
    """The engine's side of `groups.GroupTrial`, which documents the methods."""

    def __init__(
        self,
        state: EngineState,
        decider: Decider,
        planner: Planner,
        findings: Findings,
        step: Step[Group] | None,
        group: PodGroup,
        classes: Sequence[PodClass],
    ) -> None:
        """A lone pod is a group of one, with no `step`."""
        super().__init__(state, decider, group, classes, lone=step is None)
        self.findings = findings
        self.only_asking = False
        self.backfilled: list[str] = []
        """The UIDs of the members that it has placed on held room."""
        self.passed: list[Hold] = []
        """The holds that give way to it."""
        self.moves: MovePlan | None = None
        self.first_refusal: FailedAttempt | None = None
        """For a lone pod."""
        self._step, self._planner = step, planner
        self._hold = next(filter(None, map(state.holds.of.get, self.class_of)), None)

    def run(self) -> GroupRefusal | Question | None:
        """With None the placements stand. Otherwise nothing has changed. Raises `Pause`."""
        with self._as_it_sees_the_cluster():
            stands = False
            try:
                outcome = self._decide_for_all() or self.open_question()
                stands = outcome is None and not self.only_asking
                return outcome
            except MustAsk as asking:
                return asking.question
            finally:
                if not stands:
                    self.roll_back()

    @contextmanager
    def _as_it_sees_the_cluster(self) -> Iterator[None]:
        holds = self.state.holds
        with holds.lifted(self.class_of) as self.nominated:
            self.passed = holding.giving_way(self.state, self.members.needed)
            if self.passed:
                self.forget_refusals()
            passed = [uid for hold in self.passed for uid in hold.nodes]
            with holds.lifted(passed), self.cluster.quietly():
                yield

    def _decide_for_all(self) -> GroupRefusal | None:
        step, group = self._step, self.group
        if step is None:
            return (
                self._keep_room(self._move_others() or self._remedy_for_one())
                if self.fit()
                else None
            )
        refusal = self._call(step, step.extension.place, group, self)
        if refusal is None:
            if self.removed:
                raise PluginError(step.says("it kept placements that need evictions first"))
            return None
        self.roll_back()
        if self.findings.no_fit:
            refusal = self._remedy_for_group(refusal)
            if refusal is None:
                return None
        return self._keep_room(refusal)

    def _call(
        self, step: Step[Any], method: Callable[..., GroupRefusal | None], *arguments: object
    ) -> GroupRefusal | None:
        if not step.external:  # each of the trial's steps has a limit of its own
            return step.call(method, *arguments)
        with self.state.limit:
            return step.returning(GroupRefusal | None, step.call(method, *arguments))

    # On free room

    @cached_property
    def members(self) -> Members:
        return Members(self)

    def fit(self) -> GroupRefusal | None:
        findings, members, name = self.findings, self.members, self.group.name
        if findings.no_fit and not self.lone:
            return findings.no_fit
        if members.spare < 0:
            pending = len(members.all)
            message = f"{name} needs {members.minimum} pods placed together, and only {pending}"
            return GroupRefusal(f"{message} are pending.", nominations={})
        try:
            self._ask_cluster_filters(members.needed, self.group.at_least)
        except Rejected as rejected:
            return GroupRefusal(f"{name}: {rejected}.", rejected.reason, {})
        findings.denial = denial = denial_of(self.state, members.needed, (), self.group.at_least)
        # Other members than the most wanted may still be within the limit.
        others_may = members.has_a_choice and not (
            denial and denial_of(self.state, members.leanest[:1], (), self.group.at_least)
        )
        if not denial or (others_may and not self.lone):
            with self.state.holds.lifted(self._outranked()):
                if self._fits("fit") or self._backfills():
                    return None
        findings.no_fit = self._say_why_not(denial)
        findings.fit_nowhere = self.fit_nowhere
        return findings.no_fit

    def _fits(self, name: str) -> bool:
        return self.place(self.members.all[0].pod) if self.lone else bool(self._search(name, None))

    def _backfills(self) -> bool:
        """On room that is kept for another unit, if it will have ended before that can start."""
        holds, ends = self.state.holds, self.cluster.now + time_needed(self.group.members)
        kept = [uid for hold in holds.passable if ends <= hold.starts_by for uid in hold.nodes]
        refusals = dict(self.refusals)
        with holds.lifted(kept) as held:
            if not held:
                return False
            self.forget_refusals()
            if not self._fits("backfill"):
                self.refusals = refusals
                self.forget_refusals()
                return False
        nodes = set(held.values())
        self.backfilled = [uid for uid, node in self.placed.items() if node in nodes]
        return True

    def _outranked(self) -> list[str]:
        """Once its victims are gone, the nominees from whom its room was kept must give way."""
        hold, holds = self._hold, self.state.holds
        if not hold or holds.awaits_victims(hold):
            return []
        rivals = (pod for node in set(hold.nodes.values()) for pod in holds.on(node))
        own = self.class_of[self.group.members[0].uid].priority
        return [pod.uid for pod in rivals if own <= pod.priority < hold.priority]

    def _say_why_not(self, denial: Denial | None) -> GroupRefusal:
        group, minimum = self.group, self.members.minimum
        if denial:
            self.findings.rejection = denial.rejection
            return GroupRefusal(f"{group.name}: {denial.rejected}.", denial.rejected.reason, {})
        if self.lone:
            return GroupRefusal("")
        search = self.findings.searches["fit"]
        pods = "1 more pod placed" if minimum == 1 else f"{minimum} pods placed together"
        labels = sorted({each.levels[0][-1] for each in group.sets if each.required})
        where = "".join(f" in one {label}" for label in labels)
        message = f"{group.name} needs {pods}{where}, and only {search.most_placed} would fit."
        if search.cut_short:
            message += " The search for another arrangement reached its bound."
        # Such as freeing a claim that ties a member to a lost node.
        failed = (each for each in self.refusals.values() if isinstance(each, FailedAttempt))
        for attempt in dict.fromkeys(failed):
            for step in self.pipeline.own_post_filters:
                self.findings.claim_writes += attempt.ask(step).claim_writes
        return GroupRefusal(f"{message} {search.why_not}".strip(), nominations={})

    def admit(self, pods: Sequence[Pod], at_least: Mapping[str, int]) -> None:
        if pods:
            self._ask_cluster_filters(pods, at_least)
            if denial := denial_of(self.state, pods, (), at_least):
                self.findings.denial, self.findings.rejection = denial, denial.rejection
                raise denial.rejected

    def _ask_cluster_filters(self, pods: Sequence[Pod], at_least: Mapping[str, int]) -> None:
        for step in () if self.lone else self.pipeline.filters:
            if isinstance(step.rule, ClusterFilter):
                try:
                    with self.state.limit:
                        step.call_or_reject(step.rule.admit, pods, at_least, self.cluster)
                except Rejected as rejected:
                    self.findings.rejection = PodRejection.of(step.name, rejected)
                    raise

    def _search(self, name: str, evictable: Evictable | None) -> Found | None:
        def is_hopeless() -> bool:
            self.roll_back()
            return self.members.shortfall(self._planner.rooms, evictable) is not None

        if name not in self.findings.searches:
            if (
                evictable
                and not (self.lone or self.pipeline.outside_post_filters)
                and is_hopeless()
            ):
                return None
            held = {} if evictable else self.nominated
            self.findings.searches[name] = Search(self._planner.dry_runs, held)
        return self.findings.searches[name].run(self, self.members, evictable, is_hopeless)

    # By moves

    def _move_others(self) -> GroupRefusal | None:
        """Tried once in an attempt, however often that pauses."""
        findings, pods = self.findings, self.members.needed
        if findings.denial or findings.moves_tried or self.only_asking or self.awaits_victims:
            return None
        findings.moves_tried = True
        for step in self.pipeline.movers if self.demand.may_preempt else ():
            with self.state.limit:
                most = step.call(step.extension.moves_allowed, pods, self.demand, self.cluster)
            if self.cluster.moves.under_way:  # one plan at a time
                break
            if most and (plan := self._move_search(step).run(step.returning(int, most))):
                self.moves, said = plan, self._refusal_so_far()
                count = f"{len(plan.moves)} pod{'s' * (len(plan.moves) > 1)}"
                return GroupRefusal(
                    f"{said} Moving {count} will open room.", nominations=plan.nodes
                )
        return None

    def moves_that_would_help(self) -> MovePlan | None:
        """For `berth explain`, after `run`: with the pods that could move if they opted in."""
        with self._as_it_sees_the_cluster():
            searches = (
                self._move_search(step, as_if_cured=cured)
                for cured in (False, True)
                for step in self.pipeline.movers
            )
            return next(filter(None, (each.run(MAX_GROUP_SIZE) for each in searches)), None)

    def _move_search(self, step: Step[MovePolicy], *, as_if_cured: bool = False) -> MoveSearch:
        def objection(placement: Placement) -> Objection | None:
            return step.call(step.extension.objection, placement, self.demand, self.cluster)

        if self.lone:
            self.first_refusal = self.first_refusal or self._failed_attempt()
        return MoveSearch(self, self.members, objection, as_if_cured=as_if_cured)

    def _refusal_so_far(self) -> str:
        said = self.first_refusal or self.findings.no_fit
        return said.message if said else ""

    # By evictions

    @cached_property
    def evictable(self) -> Evictable:
        return self._evictable_for(self.members.needed)

    @property
    def demand(self) -> Demand:
        return self.evictable.demand

    def _evictable_for(self, pods: Sequence[Pod], at_least: Mapping[str, int] = {}) -> Evictable:
        """A unit evicts by what its pods ask for, since it is charged for nothing else."""
        demand = Demand.of(pods, at_least, may_preempt=self.group.may_preempt)
        with self.state.limit:
            evictable = Evictable.by_policy(demand, self.pipeline, self.cluster)
            evictable.as_kube_scheduler = self.lone and not evictable.rules.concern(pods)
        return evictable

    def may_evict(self, placement: Placement) -> bool:
        return self.evictable.may_go(placement) or self._evictable_later.may_go(placement)

    @cached_property
    def _evictable_later(self) -> Evictable:
        """By the pods that the group says are still to come."""
        return self._evictable_for(self.members.needed, self.group.at_least)

    @cached_property
    def awaits_victims(self) -> bool:
        """The unit's victims are still leaving, and its nodes will be of use when they have."""
        only_its_own = self.evictable.as_kube_scheduler
        if not (hold := self._hold):
            return False
        if not (
            self.state.holds.awaits_victims(hold, only_its_own=only_its_own)
            or (hold.announced and self._is_denied_only_for_now(hold))
        ):
            return False
        with self.state.limit:
            pods = (pod for pod in self.group.members if pod.uid in self.nominated)
            return all(self._could_take(self.nominated[pod.uid], pod) for pod in pods)

    def _is_denied_only_for_now(self, hold: Hold) -> bool:
        """A limit counts both other units' victims and their holds, until one of the two goes."""
        pods = [pod for pod in self.group.members if pod.uid in self.nominated]
        if not (self.findings.denial and pods):
            return False
        holds, placements = self.state.holds, self.cluster.pods.by_uid
        leaving = [(placements[uid].pod,) for uid in self.cluster.evicted if uid in placements]
        stranded = holds.stranded()
        doomed = [] if hold in stranded else [uid for each in stranded for uid in each.nodes]
        if not (leaving or doomed):
            return False
        with holds.lifted(doomed):
            return not denial_of(self.state, pods, leaving, self.group.at_least)

    def _could_take(self, node: str, pod: Pod) -> bool:
        runner = self.runner(pod)
        return bool(runner and runner.could_pass(node, alone=self.lone))

    def _evict(self) -> Found | None:
        found = self._evict_for("evict", self.evictable)
        if found is None and self.members.has_a_choice:
            leanest = self._evictable_for(self.members.leanest)
            if leanest.demand.total != self.demand.total:
                return self._evict_for("evict for the leanest", leanest)
        return found

    def _evict_for(self, name: str, evictable: Evictable) -> Found | None:
        if not (evictable.has_any() or (self.pipeline.outside_post_filters and not self.lone)):
            return None
        denial = self.findings.denial and denial_of(
            self.state, evictable.demand.pods, (), self.group.at_least
        )
        if denial and not denial.may_be_relieved(evictable.below):
            return None
        return self._search(name, evictable)

    def _remedy_for_group(self, refusal: GroupRefusal) -> GroupRefusal | None:
        if self.awaits_victims:
            message = f"{refusal.message} preemption: its victims are still terminating."
            return GroupRefusal(message, refusal.reason)
        if self.findings.claim_writes:
            return refusal._replace(retry_after=_RETRY_AFTER_WRITES)
        if moving := self._move_others():
            return moving
        if not (self.demand.may_preempt and (found := self._evict())):
            return refusal
        if not found.victims:
            if self.findings.was_paused:  # room has come free since
                self.findings.searches.clear()
                self.findings.no_fit = None
                raise Pause
            return refusal
        self.findings.preemption_tried = True
        return refusal._replace(nominations=_nodes_of(found), victims=self._victims_of(found))

    def _victims_of(self, found: Found) -> list[Pod]:
        return sorted(flatten(found.victims), key=self.evictable.importance)

    def _remedy_for_one(self) -> GroupRefusal:
        """The PostFilters in turn, with the planner in the place of the policies."""
        findings, pod = self.findings, self.group.members[0]
        if self.first_refusal:  # a search for moves has outdated it
            self.attempt(pod)
        attempt = self._failed_attempt()
        self.first_refusal, findings.rejection = attempt, attempt.rejection
        attempt.awaits_victims, findings.claim_writes = self.awaits_victims, []
        self.state.stopwatch.start(pod)
        result, messages, notes = PostFilterResult(node=""), [], []
        for step in self.pipeline.remedies if self.state.table.count else ():
            said = attempt.ask(step) if step else self._preempt(attempt)
            notes.append(said.note)
            findings.claim_writes += said.claim_writes
            if said.node:
                result, messages = said, [said.message]
                break
            if said.unfinished:
                raise Pause
            if said.node is None:  # one plugin's wish to keep the nomination suffices
                result = PostFilterResult()
            messages.append(said.message)
        if attempt.consultation and attempt.consultation.question:
            raise MustAsk(attempt.consultation.question)
        self.state.stopwatch.lap("PostFilter", SUCCESS if result.victims else NO_SUCCESS)
        findings.preemption_tried = bool(result.node) or any(messages)
        preemption = " ".join(str(message) for message in messages if message)
        remarks = ", ".join(str(each) for each in (*notes, preemption) if each)
        return GroupRefusal(
            f"{attempt.message} {remarks}".strip(),
            attempt.rejection.reason if attempt.rejection else UNSCHEDULABLE,
            None if result.node is None else {pod.uid: result.node} if result.node else {},
            result.victims,
            retry_after=_RETRY_AFTER_WRITES if findings.claim_writes else 0,
        )

    def _failed_attempt(self) -> FailedAttempt:
        pod, denial = self.group.members[0], self.findings.denial
        if denial:
            return FailedAttempt.rejected(self.state, pod, self.class_of[pod.uid], denial.rejection)
        attempt = self.refusals[pod.uid]
        assert isinstance(attempt, FailedAttempt)
        return attempt

    def _preempt(self, attempt: FailedAttempt) -> PostFilterResult:
        """In kube-scheduler's words."""
        if not self.demand.may_preempt:
            return PostFilterResult(
                message="preemption: not eligible due to preemptionPolicy=Never."
            )
        if self.awaits_victims:
            why = "not eligible due to a terminating pod on the nominated node."
            return PostFilterResult(message=f"preemption: {why}")
        found = self._evict()
        if found and found.victims:
            node, victims = _nodes_of(found)[attempt.pod.uid], tuple(self._victims_of(found))
            message = f"found a potential placement for pod on node {node}"
            message = f"preemption: {message}, preempting {len(victims)} victims"
            says_so = kubernetes_minor(self.cluster) >= PREEMPTION_MESSAGE
            return PostFilterResult(node, victims, message if says_so else "")
        nodes, rows = self.state.table.count, len(attempt.resolvable)
        reasons: Mapping[str, int] = {NOT_HELPFUL: nodes - rows, NO_VICTIMS: rows}
        search = self.findings.searches.get("evict")
        if search and search.first_candidates and not self.findings.denial:
            reasons = search.first_candidates.reasons
        return PostFilterResult("", message=f"preemption: {unavailable(nodes, reasons)}")

    def make_room(self, pod: Pod, rest: Sequence[Pod], within: Mask | None = None) -> bool:
        if isinstance(attempt := self.attempt(pod, within), FailedAttempt):
            search = Search(self._planner.dry_runs, {})
            search.use(self, self.members, self.evictable)
            return bool(Dive(search, Path()).make_room(self.members.by_uid[pod.uid], attempt))
        return not isinstance(attempt, Failed)

    @property
    def running_out_of_time(self) -> bool:
        return self.state.limit.running_out

    # By waiting

    def _keep_room(self, refusal: GroupRefusal) -> GroupRefusal:
        if refusal.nominations or self.findings.claim_writes or self.awaits_victims:
            return refusal
        if self._hold and self._hold.reason is Reason.STARVATION:
            refusal = refusal._replace(nominations={})  # unless it is kept anew
        for step in self.pipeline.keepers:
            kept = self._call(step, step.extension.keep_room, self.group, self, refusal)
            if kept and kept.nominations:
                return kept
        return refusal

    @property
    def has_a_limit(self) -> bool:
        return bool(limits_on(self.state, self.group.members))

    def plan_without(
        self, leaves: Callable[[Placement], bool], ends: Callable[[Placement], float]
    ) -> Plan | None:
        found = self._search("keep", Leavers(self.demand, leaves, ends, self.cluster))
        return Plan(_nodes_of(found), flatten(found.victims)) if found else None

    def shortfall(self) -> Shortfall | None:
        """For a refused group that keeps no room, a sum that must grow before it could start."""
        if self.lone or self.pipeline.outside_post_filters or self.findings.claim_writes:
            return None
        if self.members.has_a_choice:
            return self.members.shortfall(
                self._planner.rooms, self._evictable_for(self.members.leanest)
            )
        return self.members.shortfall(self._planner.rooms, self.evictable)


def _nodes_of(found: Found) -> dict[str, str]:
    return {move.uid: move.node for move in found.path.moves if move.uid}
