"""The first part of a unit's attempt: within its limits, and on room that is free."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property

from workers.engine.admission import Denial, denial_of
from workers.engine.classes import PodClass, PodRejection
from workers.engine.decider import Decider
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.findings import Findings, Planner
from workers.engine.planning.evictable import Evictable
from workers.engine.planning.members import Members
from workers.engine.planning.search import Found, Search
from workers.engine.state import EngineState
from workers.engine.trial import Trial, time_needed
from workers.framework.calls import Step
from workers.framework.cluster_rules import ClusterFilter
from workers.framework.extension import UNSCHEDULABLE, Rejected
from workers.framework.groups import Group, GroupRefusal, PodGroup
from workers.model import Pod
from workers.state.holds import Reason


class Fitting(Trial):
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
        self.backfilled: list[str] = []
        """The UIDs of the members that it has placed on held room."""
        self._step, self._planner = step, planner
        self._hold = next(filter(None, map(state.holds.of.get, self.class_of)), None)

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
        # Kept room counts against limits too. Quota is not lent, or its holder would lose its turn.
        elif denial.rejected.reason == UNSCHEDULABLE and self._backfills():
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
            denied = self.findings.denial
            if not held or (
                denied and denial_of(self.state, self.members.needed, (), self.group.at_least)
            ):
                return False
            self.forget_refusals()
            if not self._fits("backfill"):
                self.refusals = refusals
                self.forget_refusals()
                return False
        nodes = set(held.values())
        self.backfilled = [uid for uid, node in self.placed.items() if denied or node in nodes]
        return True

    def _outranked(self) -> list[str]:
        """Once its victims are gone, the nominees from whom its room was kept must give way."""
        hold, holds = self._hold, self.state.holds
        if not hold or holds.awaits_victims(hold):
            return []
        rivals = (pod for node in set(hold.nodes.values()) for pod in holds.on(node))
        own = self.class_of[self.group.members[0].uid].priority
        if hold.reason is Reason.BINDING:  # the room was its own while the others planned
            later = (pod for pod in rivals if holds.of[pod.uid].reason is not Reason.BINDING)
            return [pod.uid for pod in later if pod.priority == own]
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
        message = f"{group.name} needs {pods}{where}, and only {len(search.placed)} would fit."
        why_not = search.why_not
        if group.has_its_minimum:
            message = f"{group.name} has its minimum, and this spare member does not fit{where}."
            why_not = why_not.removeprefix(f"For {group.members[0].name}: ")
        if search.cut_short:
            message += " The search for another arrangement reached its bound."
        self._untie_the_refused()
        return GroupRefusal(f"{message} {why_not}".strip(), nominations={})

    def _untie_the_refused(self) -> None:
        """Let the PostFilters free what ties a member down, such as a claim on a lost node."""
        failed = (each for each in self.refusals.values() if isinstance(each, FailedAttempt))
        for attempt in dict.fromkeys(failed):
            for step in self.pipeline.own_post_filters:
                self.findings.claim_writes += attempt.ask(step).claim_writes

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
        with self.cluster.planning_ahead() if evictable and self.frees_devices else nullcontext():
            return self.findings.searches[name].run(self, self.members, evictable, is_hopeless)

    @cached_property
    def frees_devices(self) -> bool:
        """kube-scheduler evicts nobody for a device, so only a unit with a limit does."""
        wants_any = any(cls.device_filters for cls in self.class_of.values())
        return wants_any and self.cluster.has_a_limit(self.group.members[0])
