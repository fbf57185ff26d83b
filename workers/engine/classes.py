"""Grouping pods into classes: pods of one class give every plugin the same input."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import json

from workers.engine.queries import PluginError, Query, Step
from workers.framework.api import Rejected
from workers.framework.profile import Profile, SchedulerConfig
from workers.model import Pod
from workers.state.cluster import Cluster


class Pipeline:
    """A profile with its plugins made."""

    def __init__(self, profile: Profile, steps: dict[Hashable, Step]) -> None:
        def step(name: str, is_filter: bool) -> Step:
            args = profile.args_of(name)
            key = (name, is_filter, json.encode(args))
            return steps.get(key) or steps.setdefault(key, Step(name, is_filter, args))

        self.profile = profile
        self.filters: list[Step] = []
        self.weights: dict[Step, int] = {}
        self.error = ""
        try:
            self.filters = [step(name, True) for name in profile.filters]
            self.weights = {step(name, False): weight for name, weight in profile.scores.items()}
        except PluginError as error:
            self.error = str(error)
        self.total_weight = sum(self.weights.values()) or 1
        self.has_external = any(step.external for step in (*self.filters, *self.weights))


@dataclass(eq=False, slots=True)
class PodClass:
    pipeline: Pipeline
    priority: int
    may_preempt: bool
    filters: tuple[Query, ...] = ()
    scores: tuple[Query, ...] = ()
    rejection: tuple[str, str] | None = None
    """The plugin that ruled out every node while preparing, and its message."""
    error: str = ""

    def filter_key(self) -> Hashable:
        """Equal, across batches, for classes that fit the same nodes and have the same victims."""
        keys = tuple([query.key for query in self.filters])
        return self.pipeline, self.priority, self.may_preempt, self.rejection, keys


@dataclass(eq=False)
class Batch:
    pods: Sequence[Pod]
    classes: list[PodClass] = field(default_factory=list)
    class_of: list[PodClass] = field(default_factory=list)
    """For each pod, in order."""
    queries: list[Query] = field(default_factory=list)
    """The distinct node-local queries, which workers can answer."""
    rejected_winners: int = 0
    """How often a worker's answer led to a node that the leader's own table refused."""


class Planner:
    def __init__(self, config: SchedulerConfig, cluster: Cluster) -> None:
        self._cluster = cluster
        steps: dict[Hashable, Step] = {}
        self.pipelines = {name: Pipeline(p, steps) for name, p in config.profiles.items()}
        self._default = next(iter(self.pipelines.values()))

    def plan(self, pods: Iterable[Pod]) -> Batch:
        batch = Batch(list(pods))
        queries: dict[Hashable, Query] = {}
        by_looks: dict[Hashable, PodClass] = {}
        by_inputs: dict[Hashable, PodClass] = {}
        for pod in batch.pods:
            pipeline = self.pipelines.get(pod.scheduler_name, self._default)
            # The built-in plugins read no more than this, but for the names of ephemeral volumes.
            looks: Hashable = (
                pipeline,
                pod.spec,
                pod.namespace,
                id(pod.labels),
                pod.controller,
                pod.priority,
                pod.node_name,
                pod.uid if pipeline.has_external or pod.spec.volumes else "",
            )
            cls = by_looks.get(looks)
            if cls is None:
                cls = self._classify(pod, pipeline, queries)
                inputs = (cls.priority, cls.may_preempt, cls.rejection, cls.error)
                cls = by_inputs.setdefault((pipeline, cls.filters, cls.scores, inputs), cls)
                by_looks[looks] = cls
            batch.class_of.append(cls)
        batch.classes = list(by_inputs.values())
        batch.queries = [query for query in queries.values() if query.step.local]
        return batch

    def classify(self, pod: Pod) -> PodClass:
        """A pod of another scheduler is judged by the first profile."""
        return self._classify(pod, self.pipelines.get(pod.scheduler_name, self._default), {})

    def _classify(self, pod: Pod, pipeline: Pipeline, queries: dict[Hashable, Query]) -> PodClass:
        cls = PodClass(pipeline, pod.priority, pod.spec.may_preempt, error=pipeline.error)
        if pod.spec.has_resource_claims:
            cls.error = "the pod has resourceClaims, and Berth does not support dynamic resources"
        if cls.error:
            return cls
        filters: list[Query] = []
        scores: list[Query] = []
        for steps, found in ((pipeline.filters, filters), (pipeline.weights, scores)):
            for step in steps:
                try:
                    input = step.rule.prepare(pod, self._cluster)
                    if input is not None:
                        key = (step, input)
                        if (query := queries.get(key)) is None:
                            query = queries[key] = Query(step, input, key)
                        found.append(query)
                except Rejected as rejected:
                    cls.rejection = (step.name, str(rejected))
                    return cls
                except Exception as error:
                    cls.error = str(step.blame(error))
                    return cls
        cls.filters, cls.scores = tuple(filters), tuple(scores)
        return cls
