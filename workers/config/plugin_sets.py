"""Which plugins a profile runs: its `plugins` field, merged with the defaults as upstream does.

Berth lacks some of kube-scheduler's extension points, such as preFilter and bind. They are still
resolved, so that a configuration either means the same here, or is warned about, or is refused.
"""

from collections.abc import Callable
from typing import Annotated

from msgspec import structs

from workers.config import scheduler_plugins
from workers.config.errors import FieldError, FieldPath, quote, suggest
from workers.config.scheduler_plugins import CAPACITY
from workers.config.validation import NOT_EMPTY, Count, Fields, refuse_unknown
from workers.engine import DEFAULT_SCORES, Profile, installed_plugins, registry
from workers.framework.registry import BUILT_IN, PluginLoadError

Warn = Callable[[FieldPath, str], None]

_EVERYTHING = "*"
_MULTI_POINT = "multiPoint"
_POINTS = (
    "preEnqueue",
    "queueSort",
    "preFilter",
    "filter",
    "postFilter",
    "preScore",
    "score",
    "reserve",
    "permit",
    "preBind",
    "bind",
    "postBind",
)
# kube-scheduler has these from 1.36 to 1.38, and writes them into a file even if they are empty.
_GROUP_POINTS = ("placementGenerate", "placementFeasible", "placementScore", "podGroupPostFilter")

# The part of a `Plugin` that each point enables. A group takes the place of upstream's permit.
_PARTS = {
    "preEnqueue": "pre_enqueue",
    "queueSort": "queue_sort",
    "permit": "group",
    "filter": "filter",
    "score": "score",
    "postFilter": "post_filter",
    "reserve": "reserve",
    "preBind": "pre_bind",
}
# The points that upstream's plugins extend and Berth's do not.
_OTHER_POINTS = {
    **scheduler_plugins.POINTS,
    "TaintToleration": ("preScore",),
    "NodeAffinity": ("preFilter", "preScore"),
    "NodePorts": ("preFilter",),
    "NodeResourcesFit": ("preFilter", "preScore"),
    "VolumeRestrictions": ("preFilter",),
    "NodeVolumeLimits": ("preFilter",),
    "VolumeBinding": ("preFilter", "preScore"),
    "VolumeZone": ("preFilter",),
    "PodTopologySpread": ("preFilter", "preScore"),
    "InterPodAffinity": ("preFilter", "preScore"),
    "DynamicResources": ("preFilter",),
    "NodeDeclaredFeatures": ("preFilter",),
    "DefaultPreemption": ("preEnqueue",),
    "NodeResourcesBalancedAllocation": ("preScore",),
    "DefaultBinder": ("bind",),
}
_DEFAULTS = tuple(
    dict.fromkeys([*(name for name in BUILT_IN if BUILT_IN[name].default), *_OTHER_POINTS])
)

_SHARING = {CAPACITY, "FairShare"}
_EVICTING = {*_SHARING, "Defragmentation"}
_PACKING = "Packing"
_SCORING_ARGUMENTS = (
    ("NodeResourcesFit", "scoring_strategy"),
    ("NodeResourcesBalancedAllocation", "resources"),
    ("PodTopologySpread", "default_constraints"),
)
_ALWAYS_ON = {"SchedulingGates": "the API server refuses to bind a gated pod"}
_RETIRED = {
    "SelectorSpread": "PodTopologySpread",
    "DefaultPodTopologySpread": "PodTopologySpread",
    "NodeLabel": "NodeAffinity",
    "ServiceAffinity": "InterPodAffinity",
    **dict.fromkeys(
        ("EBSLimits", "GCEPDLimits", "AzureDiskLimits", "CinderLimits"), "NodeVolumeLimits"
    ),
    **dict.fromkeys(
        ("NodeResourcesLeastAllocated", "NodeResourcesMostAllocated", "RequestedToCapacityRatio"),
        "NodeResourcesFit's scoringStrategy",
    ),
}


class Entry(Fields, frozen=True):
    name: Annotated[str, NOT_EMPTY]
    weight: Count = 0


class PluginSet(Fields, frozen=True):
    """What a profile says about one extension point."""

    enabled: tuple[Entry, ...] = ()
    disabled: tuple[Entry, ...] = ()


def check_name(name: str, path: FieldPath) -> None:
    if name in _RETIRED:
        raise FieldError(path, f"Kubernetes has retired {name}; use {_RETIRED[name]}")
    if refusal := scheduler_plugins.refusal(name):
        raise FieldError(path, refusal)
    known = {*registry(), *_OTHER_POINTS}
    if name not in known:
        raise FieldError(path, f"no plugin {quote(name)} is installed; {suggest(name, known)}")
    try:
        registry().get(name)
    except PluginLoadError as error:
        raise FieldError(path, str(error)) from None


def resolve(plugins: dict[str, PluginSet], path: FieldPath, warn: Warn) -> Profile:
    for point, written in plugins.items():
        if point in _GROUP_POINTS:
            if written != PluginSet():
                warn((*path, point), "Berth places groups without these steps")
            continue
        if point not in (*_POINTS, _MULTI_POINT):
            refuse_unknown((*path, point), (*_POINTS, _MULTI_POINT))
        _check_enabled(point, written.enabled, (*path, point, "enabled"), warn)
        _check_disabled(point, written.disabled, (*path, point, "disabled"), warn)

    everywhere = _multi_point(plugins.get(_MULTI_POINT, PluginSet()))
    # scheduler-plugins' two do their checks at preFilter, so to name one there is to want it.
    wanted = _weights(plugins.get("preFilter", PluginSet()))
    everywhere |= {name: 1 for name in scheduler_plugins.POINTS if name in wanted}
    at = {point: _expand(point, plugins.get(point, PluginSet()), everywhere) for point in _POINTS}
    _restore_what_was_displaced(at, plugins, everywhere)
    for name in _SHARING - at["filter"].keys():  # limits that are not enforced order nothing
        at["queueSort"].pop(name, None)
    _check_together(at, path, warn)

    def ours(point: str) -> tuple[str, ...]:
        return tuple(name for name in at[point] if _has_part(name, point))

    # Whoever turns DefaultPreemption off means that nothing be evicted, unless they say otherwise.
    points = (plugins.get(point, PluginSet()) for point in ("postFilter", _MULTI_POINT))
    named = {entry.name for written in points for entry in written.enabled}
    silenced = set() if "DefaultPreemption" in at["postFilter"] else _EVICTING - named

    return Profile(
        pre_enqueue=tuple(dict.fromkeys(("SchedulingGates", *ours("preEnqueue")))),
        queue_sort=ours("queueSort"),
        groups=ours("permit"),
        filters=ours("filter"),
        scores={name: at["score"][name] for name in ours("score")},
        post_filters=tuple(name for name in ours("postFilter") if name not in silenced),
        reserve=ours("reserve"),
        pre_bind=ours("preBind"),
        others=tuple(filter(_has_no_point, everywhere)),
    )


def without_default_packing(profile: Profile, plugins: dict[str, PluginSet]) -> Profile:
    """A profile that sets its own scores keeps exactly those, unless it names Packing too."""
    named = any(entry.name == _PACKING for each in plugins.values() for entry in each.enabled)
    others = {name: weight for name, weight in profile.scores.items() if name != _PACKING}
    usual = {name: weight for name, weight in DEFAULT_SCORES.items() if name != _PACKING}
    tuned = (
        getattr(profile.args_of(name), field) != getattr(registry()[name].args(), field)
        for name, field in _SCORING_ARGUMENTS
    )
    if named or (others == usual and not any(tuned)):
        return profile
    return structs.replace(profile, scores=others)


def _restore_what_was_displaced(
    at: dict[str, dict[str, int]], plugins: dict[str, PluginSet], everywhere: dict[str, int]
) -> None:
    """scheduler-plugins' files disable defaults whose work its own plugins take over.

    Berth's plugins leave that work to the defaults, which must stay for the file to mean the same.
    """

    def fell_to_the_wildcard(name: str, point: str) -> bool:
        disabled = {entry.name for entry in plugins.get(point, PluginSet()).disabled}
        return name in everywhere and _EVERYTHING in disabled and name not in disabled

    sorters = {*at["queueSort"], *filter(scheduler_plugins.passed_over, everywhere)}
    has_its_own = any(_has_part(name, "queueSort") for name in sorters - _SHARING)
    if not has_its_own and sorters.intersection(scheduler_plugins.SORTERS):
        at["queueSort"] = {"PrioritySort": 1} | at["queueSort"]
        sharing = (name for name in _DEFAULTS if name in _SHARING)
        at["queueSort"] |= {name: 1 for name in sharing if fell_to_the_wildcard(name, "queueSort")}
    if CAPACITY in at["postFilter"] and fell_to_the_wildcard("DefaultPreemption", "postFilter"):
        usual = [name for name in _DEFAULTS if _has_part(name, "postFilter")]
        usual = [
            name for name in usual if name == CAPACITY or fell_to_the_wildcard(name, "postFilter")
        ]
        at["postFilter"] = dict.fromkeys(usual, 1) | at["postFilter"]


def _has_part(name: str, point: str) -> bool:
    return point in _PARTS and getattr(registry().get(name), _PARTS[point], None) is not None


def _has_no_point(name: str) -> bool:
    """Only multiPoint can enable a plugin that has just a victim rule or a status writer."""
    return name in installed_plugins() and not any(_has_part(name, point) for point in _PARTS)


def _extends(name: str, point: str) -> bool:
    if point in _OTHER_POINTS.get(name, ()):
        return True
    if name in installed_plugins():
        point = {"preFilter": "filter", "preScore": "score"}.get(point, point)
    return _has_part(name, point)


def _weights(written: PluginSet) -> dict[str, int]:
    """Naming a default plugin without a weight resets its weight to 1."""
    return {entry.name: entry.weight or 1 for entry in written.enabled}


def _without_disabled(plugins: dict[str, int], written: PluginSet) -> dict[str, int]:
    disabled = {entry.name for entry in written.disabled}
    if _EVERYTHING in disabled:
        return {}
    return {name: weight for name, weight in plugins.items() if name not in disabled}


def _multi_point(written: PluginSet) -> dict[str, int]:
    """A default that is named again keeps its place, and new plugins follow the defaults."""
    defaults = {name: DEFAULT_SCORES.get(name, 1) for name in _DEFAULTS}
    return _without_disabled(defaults, written) | _weights(written)


def _expand(point: str, written: PluginSet, everywhere: dict[str, int]) -> dict[str, int]:
    """First the point's own overrides of multiPoint, then multiPoint, then the point's others."""
    own = _weights(written)
    inherited = {
        name: weight
        for name, weight in _without_disabled(everywhere, written).items()
        if _extends(name, point)
    }
    overrides = {name: weight for name, weight in own.items() if name in inherited}
    return overrides | inherited | own


def _check_enabled(point: str, entries: tuple[Entry, ...], path: FieldPath, warn: Warn) -> None:
    seen = set()
    for index, entry in enumerate(entries):
        name, where = entry.name, (*path, index, "name")
        if lacking := scheduler_plugins.passed_over(name):
            warn((*path, index), lacking)
            continue
        check_name(name, where)
        if name in seen:
            raise FieldError(where, f"{name} is enabled twice")
        seen.add(name)
        if point != _MULTI_POINT and not _extends(name, point):
            offered = ", ".join(other for other in _POINTS if _extends(name, other))
            raise FieldError(where, f"{name} has no {point} step, only {offered}")
        if point != "preFilter" and point in scheduler_plugins.POINTS.get(name, ()):
            warn((*path, index), scheduler_plugins.IDLE_STEP[name])
        if entry.weight and not (point in ("score", _MULTI_POINT) and _extends(name, "score")):
            warn((*path, index, "weight"), "only a score has a weight")


def _check_disabled(point: str, entries: tuple[Entry, ...], path: FieldPath, warn: Warn) -> None:
    for index, entry in enumerate(entries):
        name = entry.name
        if name in _RETIRED:
            warn((*path, index), f"Kubernetes has retired {name}")
        elif name in _ALWAYS_ON:
            warn((*path, index), _ALWAYS_ON[name])
        elif name != _EVERYTHING and not scheduler_plugins.is_lacking(name):
            check_name(name, (*path, index, "name"))
            if point != _MULTI_POINT and not _extends(name, point):
                warn((*path, index), f"{name} has no {point} step")


def _check_together(at: dict[str, dict[str, int]], path: FieldPath, warn: Warn) -> None:
    for point, needed in (("queueSort", "PrioritySort"), ("bind", "DefaultBinder")):
        if not at[point]:
            raise FieldError((*path, point), f"{needed} must stay enabled: there is no other")
    for point in ("reserve", "preBind"):
        if "VolumeBinding" in at["filter"] and "VolumeBinding" not in at[point]:
            raise FieldError(
                (*path, point), "VolumeBinding must be enabled here while its filter is enabled"
            )
    for before, point in (("preFilter", "filter"), ("preScore", "score")):
        unprepared = [
            name
            for name in at[point]
            if before in _OTHER_POINTS.get(name, ()) and name not in at[before]
        ]
        if unprepared:
            names = ", ".join(unprepared)
            warn((*path, before), f"a plugin's {before} runs whenever its {point} does ({names})")
