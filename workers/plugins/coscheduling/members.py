"""The pods of one gang, by what they count for."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from workers.model.gangs import GangSpec, ImpliedPodGroup, PodGroup, SucceededPod
from workers.plugins import Pod


class Pods(dict[str, Pod]):
    """By UID, with a count for each task."""

    def __init__(self) -> None:
        self.by_task: Counter[str] = Counter()

    def add(self, pod: Pod) -> None:
        self[pod.uid] = pod
        self.by_task[task_of(pod)] += 1

    def remove(self, pod: Pod) -> None:
        if old := self.pop(pod.uid, None):
            self.by_task[task_of(old)] -= 1


def task_of(pod: Pod | SucceededPod) -> str:
    return pod.membership.task if pod.membership else ""


def _tally(counter: Counter[Any], value: Hashable, change: int) -> None:
    counter[value] += change
    if not counter[value]:
        del counter[value]


@dataclass(slots=True)
class Members:
    """Terminating and gated pods, and other schedulers' pending ones, are in none of these."""

    pending: Pods = field(default_factory=Pods)
    """Those that hold room included."""
    bound: Pods = field(default_factory=Pods)
    placed: Pods = field(default_factory=Pods)
    """Bound or holding room, as the trial in hand has it, and not about to be evicted."""
    succeeded: dict[str, SucceededPod] = field(default_factory=dict)
    priorities: Counter[int] = field(default_factory=Counter)
    """Of the pending and the bound."""
    sizes: Counter[tuple[float, int]] = field(default_factory=Counter)
    """Of the same, each `berth/gang-size` with its pod's creation time."""
    changes: int = 0
    """How often a pod has come, gone or changed in a way that matters to a decision."""
    token: Hashable = None
    """What a decision for its pending pods rested on, when the index last settled."""
    settled_at: int = 0
    rank: int | None = None
    """The priority that its pods were last given."""
    unranked: list[Pod] = field(default_factory=list)
    _finished: tuple[int, Counter[str]] | None = None
    _implied: PodGroup | None = None

    def __bool__(self) -> bool:
        return bool(self.pending or self.bound or self.succeeded or self.placed)

    def tally(self, pod: Pod, change: int) -> None:
        """A pod has joined the pending or the bound, or left them."""
        _tally(self.priorities, pod.priority, change)
        if pod.membership and pod.membership.size:
            # In a simulation, a new pod has no creation time.
            _tally(self.sizes, (pod.created or math.inf, pod.membership.size), change)
            self._implied = None

    def implied_group(self, key: str) -> PodGroup | None:
        """What `berth/gang-size` stands for. The newest pod's holds, so that a gang can shrink."""
        if self._implied is None and self.sizes:
            (first, _), (_, size) = min(self.sizes), max(self.sizes)
            namespace, _, name = key.partition("/")
            self._implied = ImpliedPodGroup(
                uid=key,
                namespace=namespace,
                name=name,
                key=key,
                resource_version=0,
                created=first if first < math.inf else 0,
                spec=GangSpec(min_member=size),
            )
        return self._implied

    @property
    def finished(self) -> Counter[str]:
        """By task, the pods that have succeeded in the run that is now going on."""
        if self._finished is None or self._finished[0] != self.changes:
            self._finished = (self.changes, self._count_finished() if self.succeeded else Counter())
        return self._finished[1]

    def _count_finished(self) -> Counter[str]:
        """A pod of an earlier run has another controller, and ended before this run's began."""
        live = [*self.pending.values(), *self.bound.values()]
        controllers = {pod.controller.uid for pod in live if pod.controller}
        first = min((pod.bound_at for pod in self.bound.values()), default=None)
        return Counter(
            task_of(pod)
            for uid, pod in self.succeeded.items()
            # Two watches tell of a pod that succeeds, so for a moment it may seem to run as well.
            if uid not in self.bound
            if pod.controller_uid in controllers or (first is not None and first < pod.ran_until)
        )

    @property
    def started(self) -> int:
        return len(self.bound) + self.finished.total()
