"""The second part of a unit's attempt: whom it may evict, and whether it still waits for any."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from workers.engine.admission import denial_of, reach_of
from workers.engine.decisions import Failed
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.fitting import Fitting
from workers.engine.planning.candidates import NO_VICTIMS, NOT_HELPFUL
from workers.engine.planning.dive import Dive
from workers.engine.planning.evictable import Evictable, flatten
from workers.engine.planning.path import Path
from workers.engine.planning.search import Found, Search
from workers.engine.stopwatch import SUCCESS
from workers.engine.stopwatch import UNSCHEDULABLE as NO_SUCCESS
from workers.engine.trial import MustAsk, Pause
from workers.framework.evictions import Demand
from workers.framework.extension import UNSCHEDULABLE
from workers.framework.groups import GroupRefusal
from workers.framework.messages import unavailable
from workers.framework.points import PostFilterResult
from workers.model import Pod, kubernetes_minor
from workers.model.version import PREEMPTION_MESSAGE
from workers.state.holds import Hold
from workers.state.pod_index import Placement
from workers.state.table import Mask

RETRY_AFTER_WRITES = 5.0  # in case they fail. Their success wakes the unit sooner.


class Evicting(Fitting):
    first_refusal: FailedAttempt | None = None
    """For a lone pod, what the nodes said."""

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
        holds = self.state.holds  # in an engine that does not lead, each member has its own
        own = {holds.of[uid] for uid in self.class_of if uid in holds.of}
        with self.state.limit:
            reach = reach_of(self.state, self.group.members)
        if not (
            any(holds.awaits_victims(each, only_its_own=only_its_own, reach=reach) for each in own)
            or (hold.announced and self._is_denied_only_for_now(hold))
            or (hold.announced and self.awaits_devices(self.nominated))
        ):
            return False
        with self.state.limit:
            pods = (pod for pod in self.group.members if pod.uid in self.nominated)
            return all(self._could_take(self.nominated[pod.uid], pod) for pod in pods)

    def awaits_devices(self, nodes: Mapping[str, str]) -> bool:
        """Whether these members' nodes, by UID, have devices that outlast their pods."""
        if not self.frees_devices:
            return False
        with self.state.limit:
            pods = {
                nodes[pod.uid]: pod
                for pod in self.group.members
                if pod.uid in nodes and self.class_of[pod.uid].device_filters
            }
            runners = ((node, self.runner(pod)) for node, pod in pods.items())
            return any(runner and runner.is_clearing(node) for node, runner in runners)

    def _is_worth_a_nomination(self, found: Found) -> bool:
        return bool(found.victims) or self.awaits_devices(nodes_of(found))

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
                found = self._evict_for("evict for the leanest", leanest)
        if found is None and self.findings.denial and not self.findings.claim_writes:
            self._untie_the_refused()  # over its limit, the unit has met the nodes only now
        return found

    def _evict_for(self, name: str, evictable: Evictable) -> Found | None:
        if not (evictable.has_any() or (self.pipeline.outside_post_filters and not self.lone)):
            return None
        denial = self.findings.denial and denial_of(
            self.state, evictable.demand.pods, (), self.group.at_least
        )
        if denial and not denial.may_be_relieved(evictable.below):
            return None
        if not any(permit.first for permit in evictable.permits):
            return self._search(name, evictable)
        permits = [each._replace(only=each.first or each.only) for each in evictable.permits]
        narrower = Evictable(evictable.demand, permits, evictable.rules, self.cluster)
        narrower.as_kube_scheduler = evictable.as_kube_scheduler
        return self._search(name, narrower) or self._as_a_last_resort(name, evictable)

    def _as_a_last_resort(self, name: str, evictable: Evictable) -> Found | None:
        """The guards see the whole plan again, since its victims change when it is finished."""
        if (found := self._search(f"{name} as a last resort", evictable)) is None:
            return None
        short = set(evictable.demand.total).union(*(move.short or () for move in found.path.moves))
        with self.state.limit:
            return found if evictable.allows(found.victims, short) else None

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
            retry_after=RETRY_AFTER_WRITES if findings.claim_writes else 0,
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
        if found and self._is_worth_a_nomination(found):
            node, victims = nodes_of(found)[attempt.pod.uid], tuple(self._victims_of(found))
            message = f"found a potential placement for pod on node {node}"
            message = f"preemption: {message}, preempting {len(victims)} victims"
            says_so = kubernetes_minor(self.cluster) >= PREEMPTION_MESSAGE
            return PostFilterResult(node, victims, message if says_so else "")
        nodes, rows = self.state.table.count, len(attempt.resolvable)
        reasons: Mapping[str, int] = {NOT_HELPFUL: nodes - rows, NO_VICTIMS: rows}
        search = self.findings.searches.get("evict")
        if search and search.first_candidates and not self.findings.denial:
            reasons = search.first_candidates.why_none()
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


def nodes_of(found: Found) -> dict[str, str]:
    return {move.uid: move.node for move in found.path.moves if move.uid}
