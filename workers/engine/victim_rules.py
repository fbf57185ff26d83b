"""All of a profile's victim rules at once, for one preemptor."""

from collections.abc import Hashable, Iterable, Sequence

from workers.engine.pipeline import Pipeline
from workers.framework.evictions import Demand, Guard
from workers.model import Pod
from workers.state.cluster import Cluster


def group_key(pod: Pod) -> Hashable:
    return pod.membership and (pod.membership.kind, pod.membership.key)


class VictimRules:
    """The engine's side of `points.VictimRules`."""

    def __init__(self, preemptor: Pod, pipeline: Pipeline | None, cluster: Cluster) -> None:
        """Without a pipeline there are no rules."""
        self._preemptor, self._cluster = preemptor, cluster
        steps = pipeline.victim_rules if pipeline else ()
        self._steps = [step for step in steps if step.call(step.extension.is_active, cluster)]
        self.active = bool(self._steps)
        self._wholes: dict[Hashable, tuple[int, Sequence[Pod]]] = {}
        self._are_built_in = not any(step.external for step in self._steps)

    def token(self) -> Hashable:
        """Equal for preemptors about whom the rules say the same."""
        pod, cluster = self._preemptor, self._cluster
        return tuple(
            (step.wake_token_of(pod, cluster), pod.uid if step.external else "")
            for step in self._steps
        )

    def concern(self, victims: Iterable[Pod]) -> bool:
        return self.active and any(
            step.call(step.extension.concerns, pod, self._cluster)
            for pod in victims
            for step in self._steps
        )

    def priority_of(self, victim: Pod) -> int:
        priority = self._cluster.priority_of(victim)
        for step in self._steps:
            said = step.call(step.extension.priority_of, victim, self._cluster)
            priority = priority if said is None else max(priority, said)
        return priority

    def protect(self, victim: Pod) -> bool:
        return any(
            step.call(step.extension.protects, victim, self._preemptor, self._cluster)
            for step in self._steps
        )

    def guards(self, demand: Demand) -> list[Guard]:
        said = (step.call(step.extension.guard, demand, self._cluster) for step in self._steps)
        return list(filter(None, said))

    def facts(self, victim: Pod, demand: Demand) -> dict[str, str]:
        facts: dict[str, str] = {}
        for step in self._steps:
            step.call(facts.update, step.call(step.extension.facts, victim, demand, self._cluster))
        return {str(name): str(value) for name, value in facts.items()}

    def size_of(self, victim: Pod) -> int:
        return sum(s.call(s.extension.size_of, victim, self._cluster) for s in self._steps)

    def is_spare(self, victim: Pod) -> bool:
        return any(s.call(s.extension.is_spare, victim, self._cluster) for s in self._steps)

    def together(self, victims: Sequence[Pod]) -> list[Sequence[Pod]]:
        """These and all that they entail, in sets that go together."""
        wholes: dict[Hashable, Sequence[Pod]] = {}
        rest = []
        for pod in victims:
            if whole := self._whole_of(pod):
                wholes[group_key(pod)] = whole
            else:
                rest.append(pod)
        if any(group_key(pod) in wholes for pod in rest):
            return self._together(victims)
        return [*wholes.values(), *self._together(rest)]

    def takes_others(self, victim: Pod) -> bool:
        return bool(self._whole_of(victim) if self._are_built_in else self.entailed([victim]))

    def _whole_of(self, victim: Pod) -> Sequence[Pod]:
        """Its group, if that goes with it. A large one is listed once, and not for each member."""
        if not (victim.membership and self._are_built_in):
            return ()
        placement = self._cluster.pods.by_uid.get(victim.uid)
        if placement is None or placement.leaving:
            return ()
        version, whole = self._wholes.get(victim.membership, (-1, ()))
        if version != self._cluster.version:
            whole = next((each for each in self._together([victim]) if len(each) > 1), ())
            self._wholes[victim.membership] = (self._cluster.version, whole)
        return whole

    def _together(self, victims: Sequence[Pod]) -> list[Sequence[Pod]]:
        sets: list[Sequence[Pod]] = []
        seen: set[str] = set()
        for step in self._steps:
            found: list[Sequence[Pod]] = []
            step.call(found.extend, step.call(step.extension.together, victims, self._cluster))
            for pods in found:
                if new := {pod.uid: pod for pod in pods if pod.uid not in seen}:
                    seen.update(new)
                    sets.append(pods if len(new) == len(pods) else tuple(new.values()))
        return sets + [(pod,) for pod in victims if pod.uid not in seen]

    def entailed(self, victims: Sequence[Pod]) -> list[Pod]:
        named = {pod.uid for pod in victims}
        return [pod for pods in self.together(victims) for pod in pods if pod.uid not in named]
