"""Jobs, for the one thing that scheduling asks of them: whether an eviction would cost a retry."""

from typing import ClassVar

from msgspec import field

from workers.model.base import Metadata, Record, Shape
from workers.model.kinds import Kind


class Job(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Job"
    ignores_disruptions: bool


class _Pattern(Shape):
    type: str = ""
    status: str = "True"


class _Rule(Shape):
    action: str = ""
    on_pod_conditions: tuple[_Pattern, ...] = ()


class _Policy(Shape):
    rules: tuple[_Rule, ...] = ()


class _Spec(Shape):
    pod_failure_policy: _Policy = field(default_factory=_Policy)


class JobShape(Shape):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)

    def read(self) -> Job:
        """The first rule that matches a failed pod decides."""
        disrupted = _Pattern(type="DisruptionTarget")
        rules = self.spec.pod_failure_policy.rules
        action = next((rule.action for rule in rules if disrupted in rule.on_pod_conditions), "")
        identity = self.metadata.identity(namespaced=True)
        return Job(**identity, ignores_disruptions=action == "Ignore")


JOB_KIND = Kind(Job.kind, "/apis/batch/v1/jobs", JobShape, optional=True)
