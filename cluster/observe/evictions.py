"""One eviction: as a span holds it, and in words."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from cluster.observe.pod_spans import Attributes
from workers.framework.evictions import MOVE, OVERTIME, PREEMPTION, RECLAIM

ROLL_BACK = "roll-back"
CAUSES = (PREEMPTION, RECLAIM, MOVE, OVERTIME, ROLL_BACK)

_PURPOSES = {
    PREEMPTION: "preempting to accommodate a higher priority pod",
    RECLAIM: "taking back room that its queue had borrowed",
    MOVE: "moving it to make room for another pod",
    OVERTIME: "preempting a pod that has run past its time",
}
_EXCHANGE = "taking its room in exchange for borrowers of its queue, which stay and are protected"
_TAGS = {
    "namespace": "k8s.namespace.name",
    "name": "k8s.pod.name",
    "uid": "k8s.pod.uid",
    "node": "k8s.node.name",
    "workload": "berth.workload",
    "cause": "berth.cause",
    "queue": "berth.queue",
    "preemptor": "berth.preemptor",
    "preemptor_workload": "berth.preemptor.workload",
    "preemptor_trace_id": "berth.preemptor.trace_id",
}
_FACT, _HELD = "berth.fact.", "berth.held."


def purpose(cause: str, facts: Mapping[str, str]) -> str:
    """For the victim's DisruptionTarget condition. A plugin may have causes of its own."""
    if cause == RECLAIM and "exchange" in facts:
        return _EXCHANGE
    return facts.get("shortfall") or _PURPOSES.get(cause, f"evicting it for the cause {cause}")


class Eviction(Struct, frozen=True, kw_only=True):
    at: float
    namespace: str
    name: str
    uid: str
    node: str
    cause: str
    workload: str = ""
    queue: str = ""
    held: Mapping[str, str] = {}
    """The room that it had, as Kubernetes' quantities."""
    ran_seconds: int | None = None
    """None if no kubelet had started it."""
    preemptor: str = ""
    """NAMESPACE/NAME. A roll-back has none."""
    preemptor_workload: str = ""
    preemptor_trace_id: str = ""
    facts: Mapping[str, str] = {}

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def why(self, *, for_tenant: bool = False) -> str:
        """Whole sentences. A tenant is not told of other namespaces' pods, nor of other queues."""
        facts = self.facts
        said = [f"Cause: {self.cause} ({purpose(self.cause, facts)})."]
        if self.preemptor and (not for_tenant or self.preemptor.startswith(f"{self.namespace}/")):
            workload = f" of {self.preemptor_workload}" if self.preemptor_workload else ""
            said.append(f"The room was for {self.preemptor}{workload}.")
        if self.cause == PREEMPTION and {"victim.priority", "preemptor.priority"} <= facts.keys():
            ours, theirs = facts["victim.priority"], facts["preemptor.priority"]
            said.append(f"Its priority was {ours}, and the preemptor's {theirs}.")
        if self.queue:
            said.append(f"Its queue was {self.queue}{self._standing('victim')}.")
        if (other := facts.get("preemptor.queue", self.queue)) != self.queue and not for_tenant:
            said.append(f"The preemptor's queue was {other}{self._standing('preemptor')}.")
        if budget := facts.get("budget"):
            said.append(f"This broke its disruption budget {budget}, as Berth found no other plan.")
        if destination := facts.get("destination"):
            said.append(f"There was room for its replacement on {destination}.")
        return " ".join(said)

    def _standing(self, whose: str) -> str:
        used, share = self.facts.get(f"{whose}.used"), self.facts.get(f"{whose}.share")
        return (f", which used {used}" if used else "") + (
            f"; its share was {share}" if share else ""
        )

    def attributes(self) -> Attributes:
        found: Attributes = {tag: getattr(self, field) for field, tag in _TAGS.items()}
        found |= {_FACT + name: fact for name, fact in self.facts.items()}
        found |= {_HELD + resource: amount for resource, amount in self.held.items()}
        if self.ran_seconds is not None:
            found["berth.ran_seconds"] = self.ran_seconds
        return {tag: value for tag, value in found.items() if value != ""}

    @classmethod
    def from_span(cls, at: float, tags: Mapping[str, str]) -> Self:
        def under(prefix: str) -> dict[str, str]:
            return {t.removeprefix(prefix): v for t, v in tags.items() if t.startswith(prefix)}

        ran = tags.get("berth.ran_seconds", "")
        return cls(
            at=at,
            held=under(_HELD),
            ran_seconds=int(ran) if ran.isdecimal() else None,
            facts=under(_FACT),
            **{field: tags.get(tag, "") for field, tag in _TAGS.items()},
        )
