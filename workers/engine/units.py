"""Which unit each pending pod belongs to, and when that changes."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from workers.engine.classes import Pipelines
from workers.framework.calls import Step
from workers.framework.groups import Group, Rank
from workers.framework.units import Unit
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import Unlimited

K = TypeVar("K", bound=Hashable)


class GroupWatch(Generic[K]):
    """Follows groups through one member each, by their plugins' wake tokens."""

    def __init__(self, cluster: Cluster, limit: Unlimited) -> None:
        self._cluster, self._limit = cluster, limit
        self._tokens: dict[Step[Group], Hashable] = {}
        self._watched: dict[Step[Group], dict[K, tuple[Pod, Hashable]]] = {}

    def add(self, step: Step[Group], key: K, pod: Pod) -> None:
        watched = self._watched.setdefault(step, {})
        if key not in watched:
            with self._limit:
                watched[key] = (pod, step.wake_token_of(pod, self._cluster))

    def remove(self, key: K) -> None:
        for watched in self._watched.values():
            watched.pop(key, None)

    def changed(self) -> list[K]:
        """Those that have changed since they were added. They are watched no longer."""
        cluster, keys = self._cluster, []
        for step, watched in self._watched.items():
            with self._limit:
                if watched and (token := step.wake_token(cluster)) != self._tokens.get(step):
                    self._tokens[step] = token
                    of = step.wake_token_of
                    keys += [key for key, (pod, old) in watched.items() if of(pod, cluster) != old]
        for key in keys:
            self.remove(key)
        return keys


class Units:
    def __init__(self, pipelines: Pipelines, cluster: Cluster, limit: Unlimited) -> None:
        self._pipelines, self._cluster, self._limit = pipelines, cluster, limit
        self._watch: GroupWatch[str] = GroupWatch(cluster, limit)
        self._told: dict[str, dict[str, Unit]] = {}
        """By the key that is watched, then by UID: what was last said of members of groups."""

    def of(self, pod: Pod) -> Unit:
        """A plugin that fails is logged, and the pod's attempt will then say so."""
        unit, step = self._find(pod)
        if step:
            self._watch.add(step, unit.key, pod)
            self._told.setdefault(unit.key, {})[pod.uid] = unit
        return unit

    def peek(self, pod: Pod) -> Unit:
        """As `of`, for an onlooker: `doubtful` goes by what the queue was told."""
        return self._find(pod)[0]

    def _find(self, pod: Pod) -> tuple[Unit, Step[Group] | None]:
        for step in self._pipelines[pod.scheduler_name].groups:
            name = step.ask(step.extension.name_of, pod, self._cluster)
            if name is not None:
                rank = self.rank(pod) or Rank(pod.priority, pod.created, pod.name)
                return Unit(str(name) or pod.uid, pod.namespace, *rank), step
        return Unit.alone(pod), None

    def rank(self, pod: Pod) -> Rank | None:
        for step in self._pipelines[pod.scheduler_name].groups:
            if isinstance(rank := step.ask(step.extension.rank, pod, self._cluster), Rank):
                return rank
        return None

    def doubtful(self) -> Iterator[tuple[str, Unit]]:
        """The UIDs of the members of groups that have changed, each with the unit it had."""
        for key in self._watch.changed():
            yield from self._told.pop(key).items()
