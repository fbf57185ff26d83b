"""What a KubeSchedulerConfiguration changes about the checks, read without the scheduler's code."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from cluster.lab.audit.labels import NodeSelector, node_selector
from cluster.lab.audit.objects import Pod
from cluster.lab.audit.result import Check
from cluster.lab.audit.rules import Node
from cluster.lab.audit.source import AuditError

_CHECKS_OF_FILTER = {
    "NodeResourcesFit": (Check.CAPACITY, Check.OVERCOMMIT),
    "NodePorts": (Check.HOST_PORTS,),
    "NodeVolumeLimits": (Check.VOLUME_LIMITS,),
    "InterPodAffinity": (Check.AFFINITY, Check.ANTI_AFFINITY),
    "PodTopologySpread": (Check.SKEW,),
    "CapacityScheduling": (Check.QUOTA,),
    "FairShare": (Check.QUEUE_LIMIT, Check.RECLAIM),
    "Coscheduling": (Check.PARTIAL_GANG, Check.GANG_TOPOLOGY),
    "DynamicResources": (Check.CLAIMS,),
}
_FILTERS = _CHECKS_OF_FILTER.keys() | {"NodeAffinity", "NodeUnschedulable", "TaintToleration"}
_KNOWN_PLUGINS = _FILTERS | {
    "DefaultBinder",
    "DefaultPreemption",
    "Defragmentation",
    "GPUFragmentation",
    "ImageLocality",
    "NodeName",
    "NodePreferAvoidPods",
    "NodeResourcesBalancedAllocation",
    "Packing",
    "PrioritySort",
    "SchedulingGates",
    "VolumeBinding",
    "VolumeRestrictions",
    "VolumeZone",
}
# The extension points at which a plugin can keep a pod pending, unmarked or Unschedulable.
_CAN_HOLD = ("multiPoint", "preEnqueue", "permit", "preBind")
_CAN_REJECT = (*_CAN_HOLD, "preFilter", "filter", "reserve")


class Profile(NamedTuple):
    """The defaults are the default profile."""

    disabled: frozenset[str] = frozenset()  # filters
    unchecked: frozenset[Check] = frozenset()  # what only those filters enforce
    added_affinity: NodeSelector | None = None
    ignored_resources: frozenset[str] = frozenset()
    ignored_groups: frozenset[str] = frozenset()
    spreads_by_default: bool = False  # with DoNotSchedule, by selectors that the audit cannot see
    may_reject: tuple[str, ...] = ()  # plugins whose rules the audit does not know
    may_hold: tuple[str, ...] = ()
    gang_timeout: float = 60
    rolls_back: bool = True
    keeps_room_after: float = 300

    def admits(self, node: Node) -> bool:
        return self.added_affinity is None or self.added_affinity.admits(node.name, node.labels)

    def ignores(self, resource: str) -> bool:
        """Only extended resources can be ignored, and their names have a slash."""
        group, slash, _ = resource.partition("/")
        return bool(slash) and (resource in self.ignored_resources or group in self.ignored_groups)

    def unknown_rule(self, pod: Pod) -> str | None:
        """Why the audit cannot tell whether this pod fits, if the profile is the reason."""
        if self.may_reject:
            return f"the audit does not know the rules of {', '.join(self.may_reject)}"
        if self.spreads_by_default and not pod.rules.spread:
            return "the profile's defaultConstraints may apply"
        return None


Profiles = Mapping[str, Profile]  # by schedulerName
DEFAULT = Profile()


class _Shape(msgspec.Struct, rename="camel"):
    pass


class _Plugin(_Shape):
    name: str
    args: dict[str, Any] = {}


class _Point(_Shape):
    enabled: list[_Plugin] = []
    disabled: list[_Plugin] = []

    def runs(self, name: str, inherited: bool) -> bool:
        if any(plugin.name == name for plugin in self.enabled):
            return True
        return inherited and not any(plugin.name in (name, "*") for plugin in self.disabled)


class _Profile(_Shape):
    scheduler_name: str = ""
    plugins: dict[str, _Point] = {}
    plugin_config: list[_Plugin] = []


class _Configuration(_Shape):
    kind: Literal["KubeSchedulerConfiguration"]
    profiles: list[_Profile] = []
    extenders: list[Any] = []


class _Requirement(_Shape):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []


class _Term(_Shape):
    match_expressions: list[_Requirement] = []
    match_fields: list[_Requirement] = []


class _NodeSelector(_Shape):
    node_selector_terms: list[_Term]


class _NodeAffinity(_Shape):
    required_during_scheduling_ignored_during_execution: _NodeSelector | None = None


class _Constraint(_Shape):
    when_unsatisfiable: str


class _Args(_Shape):
    """Of any plugin: each of these fields belongs to only one."""

    added_affinity: _NodeAffinity = msgspec.field(default_factory=_NodeAffinity)
    ignored_resources: frozenset[str] = frozenset()
    ignored_resource_groups: frozenset[str] = frozenset()
    default_constraints: list[_Constraint] = []
    permit_waiting_time_seconds: float = DEFAULT.gang_timeout
    roll_back_partial_gangs: bool = DEFAULT.rolls_back
    keep_room_after_seconds: float = DEFAULT.keeps_room_after


def read_profiles(document: Any, scheduler_name: str) -> Profiles:
    """`document` is a configuration, or chart values that have one under `config`."""
    document = _without_nulls(document)
    if isinstance(document, dict) and isinstance(document.get("config"), dict):
        document = {"kind": "KubeSchedulerConfiguration"} | document["config"]
    try:
        configuration = msgspec.convert(document, _Configuration)
        extenders = ("the extenders",) if configuration.extenders else ()
        return {
            written.scheduler_name or scheduler_name: _profile(written, extenders)
            for written in configuration.profiles or [_Profile()]
        }
    except msgspec.ValidationError as error:
        raise AuditError(f"not a KubeSchedulerConfiguration: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A blank field is an absent one, and a blank item of a list is empty text."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return ["" if item is None else _without_nulls(item) for item in value]
    return str(value) if isinstance(value, str) else value


def _profile(written: _Profile, extenders: tuple[str, ...]) -> Profile:
    def point(name: str) -> _Point:
        return written.plugins.get(name, _Point())

    def filters(name: str) -> bool:
        everywhere = point("multiPoint").runs(name, inherited=True)
        return point("permit" if name == "Coscheduling" else "filter").runs(name, everywhere)

    def args(name: str) -> _Args:
        given = {plugin.name: plugin.args for plugin in written.plugin_config if filters(name)}
        return msgspec.convert(given.get(name, {}), _Args, strict=False)

    def unknown(points: tuple[str, ...]) -> tuple[str, ...]:
        enabled = {plugin.name for name in points for plugin in point(name).enabled}
        return tuple(sorted(enabled - _KNOWN_PLUGINS))

    disabled = frozenset(name for name in _FILTERS if not filters(name))
    added = args("NodeAffinity").added_affinity.required_during_scheduling_ignored_during_execution
    fit, constraints = args("NodeResourcesFit"), args("PodTopologySpread").default_constraints
    gangs = args("Coscheduling")
    return Profile(
        disabled=disabled,
        unchecked=frozenset(c for name in disabled for c in _CHECKS_OF_FILTER.get(name, ())),
        added_affinity=node_selector(msgspec.to_builtins(added)),
        ignored_resources=fit.ignored_resources,
        ignored_groups=fit.ignored_resource_groups,
        spreads_by_default=any(each.when_unsatisfiable == "DoNotSchedule" for each in constraints),
        may_reject=unknown(_CAN_REJECT) + extenders,
        may_hold=unknown(_CAN_HOLD),
        gang_timeout=gangs.permit_waiting_time_seconds,
        rolls_back=gangs.roll_back_partial_gangs,
        keeps_room_after=gangs.keep_room_after_seconds,
    )
