"""Pods that a PreEnqueue plugin holds back."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from workers.engine.classes import Pipelines
from workers.framework.calls import PluginError, Step
from workers.framework.extension import SCHEDULER_ERROR
from workers.framework.points import Held, PreEnqueue
from workers.model import Pod
from workers.state.cluster import Cluster
from workers.state.overrun import Unlimited


class Gate(NamedTuple):
    pod: Pod
    step: Step[PreEnqueue]
    reason: str
    condition: str = ""
    """The reason for the pod's PodScheduled condition, if it is to have one."""
    overran: bool = False


class Gates:
    def __init__(self, pipelines: Pipelines, cluster: Cluster, limit: Unlimited) -> None:
        self.held: dict[str, Gate] = {}
        """By the pod's UID."""
        cluster.held_back = self.held
        self._pipelines, self._cluster, self._limit = pipelines, cluster, limit
        self._tokens: dict[Step[PreEnqueue], Hashable] = {}
        """For each plugin that holds pods, its wake token when they were last looked at."""
        self._due: deque[str] = deque()

    def gate(self, pod: Pod) -> Gate | None:
        """A plugin that fails on a pod holds it back, with the error as the reason."""
        for step in self._pipelines[pod.scheduler_name].pre_enqueue:
            try:
                with self._limit:
                    reason = step.call(step.extension.pre_enqueue, pod, self._cluster)
            except PluginError as error:
                return Gate(pod, step, str(error), SCHEDULER_ERROR, error.overran)
            if isinstance(reason, Held):
                return Gate(pod, step, str(reason.message), str(reason.reason))
            if reason:
                return Gate(pod, step, str(reason))
        return None

    def reason(self, pod: Pod) -> str:
        gate = self.gate(pod)
        return gate.reason if gate else ""

    def check(self, pod: Pod) -> str:
        """As `reason`, and a pod that is held back is watched for `changed`."""
        if (gate := self.gate(pod)) is None:
            self.forget(pod.uid)
            return ""
        self._cluster.tell_indexes("gate_changed", pod, pod.uid)
        self.held[pod.uid] = gate
        if gate.step.may_wake and gate.step not in self._tokens:
            self._tokens[gate.step] = self._token(gate.step)
        return gate.reason

    def forget(self, uid: str) -> None:
        if gate := self.held.pop(uid, None):
            self._cluster.tell_indexes("gate_changed", gate.pod, uid)

    def look_again(self) -> None:
        """At every pod that is held back, in the next calls of `changed`."""
        self._due = deque(uid for uid, gate in self.held.items() if not gate.overran)

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    def changed(self, keep_going: Callable[[], bool]) -> list[Pod]:
        """The pods whose reason has changed or gone since the last call."""
        if not self._due:
            self._find_due()
        pods = []
        while self._due:
            gate = self.held.get(self._due.popleft())
            if gate and self.check(gate.pod) != gate.reason:
                pods.append(gate.pod)
            if not keep_going():
                break
        return pods

    def _find_due(self) -> None:
        tokens = {step: self._token(step) for step in self._tokens}
        if moved := {step for step, token in tokens.items() if token != self._tokens[step]}:
            self._tokens = tokens
            # A pod on which the plugin overran is asked about again only when the pod changes.
            due = (
                uid for uid, gate in self.held.items() if gate.step in moved and not gate.overran
            )
            self._due.extend(due)

    def _token(self, step: Step[PreEnqueue]) -> Hashable:
        with self._limit:
            return step.wake_token(self._cluster)
