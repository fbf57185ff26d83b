"""A profile with its plugins made."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

from msgspec import json

from workers.framework.api import Rule
from workers.framework.calls import PluginError, Step
from workers.framework.claim_writes import ClaimWriter
from workers.framework.evictions import EvictionPolicy, VictimRule
from workers.framework.groups import Group
from workers.framework.limits import Limit
from workers.framework.points import (
    PostFilter,
    PreBind,
    PreEnqueue,
    Reserve,
    StatusWriter,
)
from workers.framework.profile import Profile
from workers.framework.queries import RuleStep
from workers.framework.queue_sort import QueueSort
from workers.framework.registry import registry
from workers.framework.remedies import MovePolicy, RoomKeeper


class Pipeline:
    def __init__(self, profile: Profile, made: dict[Hashable, Any]) -> None:
        """Profiles that give a plugin the same arguments share its steps, through `made`."""
        self.profile = profile
        self._made = made
        self.pre_enqueue: list[Step[PreEnqueue]] = []
        self.queue_sort: list[Step[QueueSort]] = []
        self.groups: list[Step[Group]] = []
        self.filters: list[RuleStep] = []
        self.weights: dict[RuleStep, int] = {}
        self.limits: list[Step[Limit]] = []
        self.policies: list[Step[Any]] = []
        self.movers: list[Step[MovePolicy]] = []
        self.keepers: list[Step[RoomKeeper]] = []
        self.remedies: list[Step[PostFilter] | None] = []
        """The PostFilters in order. None stands for the planner, where the last policy is."""
        self.reserve: list[Step[Reserve]] = []
        self.pre_bind: list[Step[PreBind]] = []
        self.victim_rules: list[Step[VictimRule]] = []
        self.status_writers: list[Step[StatusWriter]] = []
        self.error = ""
        """Why a plugin could not be made. It fails every pod of the profile."""
        try:
            self.pre_enqueue = [self._step(name, "pre_enqueue") for name in profile.pre_enqueue]
            self.queue_sort = [self._step(name, "queue_sort") for name in profile.queue_sort]
            self.groups = [self._step(name, "group") for name in profile.groups]
            for step in (self._step(name, "filter") for name in profile.filters):
                (self.filters if isinstance(step, RuleStep) else self.limits).append(step)
            for name, weight in profile.scores.items():
                self.weights[self._step(name, "score")] = weight
                if registry()[name].other_score:
                    self.weights[self._step(name, "other_score")] = weight
            for name in profile.post_filters:
                self._add_remedy(self._step(name, "post_filter"))
            self.reserve = [self._step(name, "reserve") for name in profile.reserve]
            self.pre_bind = [self._step(name, "pre_bind") for name in profile.pre_bind]
            self.keepers = self._wherever_enabled("keep_room")
            self.policies += self.keepers if self.policies else ()
            self.victim_rules = self._wherever_enabled("victims")
            self.status_writers = self._wherever_enabled("status")
        except PluginError as error:
            self.error = str(error)
        self.warning = [
            step
            for step in self.pre_enqueue
            if type(step.extension).warning is not PreEnqueue.warning
        ]
        """Those of `pre_enqueue` that ever warn."""
        self._weights_in: dict[Hashable, Mapping[str, int]] = {}
        self.has_external = any(step.external for step in (*self.filters, *self.weights))
        post_filters = list(filter(None, self.remedies))
        self.own_post_filters = [step for step in post_filters if not step.external]
        self.outside_post_filters = [step for step in post_filters if step.external]
        self.remedy_steps: list[Step[Any]] = [
            *post_filters,
            *self.policies,
            *self.movers,
            *self.victim_rules,
        ]
        """All that have a say in what could be done for a unit that does not fit."""
        self.has_outside_remedies = any(s.external for s in (*self.limits, *self.remedy_steps))
        before = (*self.pre_enqueue, *self.groups)
        self.waking = [step for step in self.steps() if step.may_wake and step not in before]
        """Those whose wake tokens a parked class follows."""

    def _add_remedy(self, step: Step[Any]) -> None:
        if isinstance(step.extension, EvictionPolicy):
            self.policies.append(step)
            self.remedies = [*filter(None, self.remedies), None]
        elif isinstance(step.extension, MovePolicy):
            self.movers.append(step)
        else:
            self.remedies.append(step)

    @property
    def allocates_claims(self) -> bool:
        """Safely so: the plugin that writes them is enabled wherever it has a part in that."""
        profile = self.profile
        points = (profile.pre_enqueue, profile.filters, profile.pre_bind)
        return any(
            isinstance(step.extension, ClaimWriter) and all(step.name in point for point in points)
            for step in self.reserve
        )

    def steps(self) -> list[Step[Any]]:
        """Those that can refuse a pod or hold it back."""
        rules: list[Step[Any]] = [*self.filters, *self.limits, *self.weights]
        return [*self.pre_enqueue, *self.groups, *rules, *self.remedy_steps]

    def _wherever_enabled(self, point: str) -> list[Any]:
        names = sorted(self.profile.plugins)
        return [self._step(name, point) for name in names if getattr(registry()[name], point)]

    def weights_in(self, minor: int, scored: Collection[str]) -> Mapping[str, int]:
        """Of this Kubernetes version's scores. One that replaces others counts only if `scored`."""
        if (weights := self._weights_in.get(key := (minor, *scored))) is None:
            steps = [step for step in self.weights if step.rule.first_minor <= minor]
            steps = [step for step in steps if step.name in scored or not step.rule.replaces]
            replaced = {name for step in steps for name in step.rule.replaces}
            names = (step.name for step in steps if step.name not in replaced)
            weights = self._weights_in[key] = {name: self.profile.scores[name] for name in names}
        return weights

    def _step(self, name: str, point: str) -> Any:
        args = self.profile.args_of(name)
        key = (name, point, json.encode(args))
        if key not in self._made:
            part = getattr(registry()[name], point)
            kind = RuleStep if part and issubclass(part, Rule) else Step
            self._made[key] = kind(name, point, args)
        return self._made[key]
