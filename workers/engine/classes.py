"""Sorting pods into classes: pods of one class give every plugin the same input."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from workers.engine.pipeline import Pipeline
from workers.framework.calls import PluginError, Step
from workers.framework.claim_writes import NO_CLAIM_WRITER, needs_claims
from workers.framework.extension import UNSCHEDULABLE, Rejected
from workers.framework.profile import SchedulerConfig
from workers.framework.queries import Query, RuleStep
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import PLUGIN_FAULTS, Unlimited

Tokens = Mapping[Step[Any], Hashable]
"""Plugins' wake tokens at some moment."""


class PodRejection(Struct, frozen=True):
    """A plugin's reason to reject a pod before any node is looked at."""

    plugin: str
    message: str
    reason: str = UNSCHEDULABLE

    @classmethod
    def of(cls, plugin: str, rejected: Rejected) -> "PodRejection":
        return cls(plugin, str(rejected), rejected.reason)


@dataclass(eq=False, slots=True)
class PodClass:
    pipeline: Pipeline
    priority: int
    may_preempt: bool
    tokens: Tokens
    """From when the inputs were prepared."""
    filters: tuple[Query, ...] = ()
    scores: tuple[Query, ...] = ()
    local: tuple[Query, ...] = ()
    """Those of both that judge each node alone, which workers can answer."""
    device_filters: tuple[Query, ...] = ()
    """Those of the filters that choose among devices."""
    rejection: PodRejection | None = None
    error: str = ""
    overran: bool = False

    def filter_key(self) -> Hashable:
        """Equal, across batches, for classes that fit the same nodes and have the same victims."""
        keys = tuple([query.key for query in self.filters])
        return self.pipeline, self.priority, self.may_preempt, self.rejection, keys

    def total_weight(self, minor: int) -> int:
        scored = [query.step.name for query in self.scores]
        return sum(self.pipeline.weights_in(minor, scored).values()) or 1

    def fail(self, error: PluginError) -> None:
        self.error, self.overran = str(error), error.overran


class Pipelines(dict[str, Pipeline]):
    """By scheduler name."""

    def __init__(self, config: SchedulerConfig) -> None:
        made: dict[Hashable, Any] = {}
        super().__init__({name: Pipeline(p, made) for name, p in config.profiles.items()})

    def __missing__(self, scheduler_name: str) -> Pipeline:
        """A question about another scheduler's pod is answered by the first profile."""
        return next(iter(self.values()))


class Classifier:
    """Valid while the cluster does not change. Equal pods get the very same class."""

    def __init__(self, pipelines: Pipelines, cluster: Cluster, limit: Unlimited) -> None:
        self.classes: dict[Hashable, PodClass] = {}
        self._queries: dict[Hashable, Query] = {}
        self._pipelines, self._cluster, self._limit = pipelines, cluster, limit
        self._by_template: dict[Hashable, PodClass] = {}
        self._tokens: dict[Pipeline, Tokens] = {}

    def class_of(self, pod: Pod) -> PodClass:
        pipeline = self._pipelines[pod.scheduler_name]
        # The built-in plugins read no more than this, but for the names of claims.
        template = (
            pipeline,
            pod.spec,
            pod.namespace,
            id(pod.labels),
            pod.controller,
            pod.priority,
            pod.node_name,
            pod.uid
            if pipeline.has_external or pod.spec.volumes or needs_claims(pod, self._cluster)
            else "",
        )
        cls = self._by_template.get(template)
        if cls is None:
            cls = self._prepare(pod, pipeline)
            rest = (cls.priority, cls.may_preempt, cls.rejection, cls.error)
            cls = self.classes.setdefault((pipeline, cls.filters, cls.scores, rest), cls)
            self._by_template[template] = cls
        return cls

    def tokens(self, pipeline: Pipeline) -> Tokens:
        if pipeline not in self._tokens:
            with self._limit:
                self._tokens[pipeline] = {s: s.wake_token(self._cluster) for s in pipeline.waking}
        return self._tokens[pipeline]

    def _prepare(self, pod: Pod, pipeline: Pipeline) -> PodClass:
        cls = PodClass(pipeline, pod.priority, pod.spec.may_preempt, self.tokens(pipeline))
        cls.error = pipeline.error or pod.spec.problem
        if needs_claims(pod, self._cluster) and not (cls.error or pipeline.allocates_claims):
            cls.error = NO_CLAIM_WRITER
        if cls.error:
            return cls
        filters: list[Query] = []
        scores: list[Query] = []
        with self._limit:
            for steps, found in ((pipeline.filters, filters), (pipeline.weights, scores)):
                for step in steps:
                    try:
                        if (input := step.rule.prepare(pod, self._cluster)) is not None:
                            found.append(self._query(step, input))
                    except Rejected as rejected:
                        cls.rejection = PodRejection.of(step.name, rejected)
                        return cls
                    except PLUGIN_FAULTS as error:
                        cls.fail(step.blame(error))
                        return cls
        if replaced := [name for query in scores for name in query.step.rule.replaces]:
            scores = [query for query in scores if query.step.name not in replaced]
        cls.filters, cls.scores = tuple(filters), tuple(scores)
        cls.local = tuple([query for query in filters + scores if query.step.local])
        cls.device_filters = tuple([query for query in filters if query.step.matches_devices])
        return cls

    def _query(self, step: RuleStep, input: Hashable) -> Query:
        key = (step, input)
        return self._queries.get(key) or self._queries.setdefault(key, Query(step, input, key))
