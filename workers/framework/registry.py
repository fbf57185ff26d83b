"""The plugins that a profile can name: the built-in ones, and those of installed packages."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from workers.framework.extension import Extension
from workers.framework.plugin import Plugin
from workers.state.indexes import Index
from workers.state.overrun import interruptible

ENTRY_POINT_GROUP = "berth.plugins"


class BuiltIn(NamedTuple):
    module: str
    """Under `workers.plugins`. Its `PLUGIN` is the plugin."""
    weight: int = 1
    default: bool = True


# In kube-scheduler's order, which is the order in which the filters run.
BUILT_IN: Mapping[str, BuiltIn] = {
    "SchedulingGates": BuiltIn("scheduling_gates"),
    "PrioritySort": BuiltIn("priority_sort"),
    "NodeUnschedulable": BuiltIn("node_unschedulable"),
    "NodeName": BuiltIn("node_name"),
    "TaintToleration": BuiltIn("taint_toleration", weight=3),
    "NodeAffinity": BuiltIn("node_affinity", weight=2),
    "NodePorts": BuiltIn("node_ports"),
    "NodeResourcesFit": BuiltIn("node_resources_fit"),
    "VolumeRestrictions": BuiltIn("volumes.restrictions"),
    "NodeVolumeLimits": BuiltIn("volumes.limits"),
    "VolumeBinding": BuiltIn("volumes.binding"),
    "VolumeZone": BuiltIn("volumes.zone"),
    "PodTopologySpread": BuiltIn("pod_topology_spread", weight=2),
    "InterPodAffinity": BuiltIn("inter_pod_affinity", weight=2),
    "NodeDeclaredFeatures": BuiltIn("node_declared_features"),
    "DynamicResources": BuiltIn("dynamic_resources", weight=2),
    "Coscheduling": BuiltIn("coscheduling"),
    "Defragmentation": BuiltIn("defragmentation"),
    "FairShare": BuiltIn("fair_share"),
    "CapacityScheduling": BuiltIn("capacity_scheduling"),
    "DefaultPreemption": BuiltIn("default_preemption"),
    "NodeResourcesBalancedAllocation": BuiltIn("balanced_allocation"),
    "ImageLocality": BuiltIn("image_locality"),
    "Packing": BuiltIn("packing", weight=2),
    "NodePreferAvoidPods": BuiltIn("node_prefer_avoid_pods", default=False),
    "GPUFragmentation": BuiltIn("gpu_fragmentation", default=False),
}


class PluginLoadError(ValueError):
    """An installed package's entry point does not give a usable plugin."""


class _Registry(Mapping[str, Plugin]):
    """Imports a plugin only when it is asked for, so a broken package harms no other."""

    def __init__(self) -> None:
        points = entry_points(group=ENTRY_POINT_GROUP)
        self.points = {point.name: point for point in points if point.name not in BUILT_IN}
        self._loaded: dict[str, Plugin] = {}

    def __getitem__(self, name: str) -> Plugin:
        if name not in self._loaded:
            self._loaded[name] = (
                import_module(f"workers.plugins.{BUILT_IN[name].module}").PLUGIN
                if name in BUILT_IN
                else _load(self.points[name])
            )
        return self._loaded[name]

    @contextmanager
    def including(self, plugin: Plugin) -> Iterator[None]:
        """For a test: as if it were installed, in place of any other of its name."""
        before = self.points, self._loaded
        point = EntryPoint(plugin.name, "", ENTRY_POINT_GROUP)
        self.points = self.points | ({} if plugin.name in BUILT_IN else {plugin.name: point})
        self._loaded = self._loaded | {plugin.name: plugin}
        try:
            yield
        finally:
            self.points, self._loaded = before

    def __contains__(self, name: object) -> bool:
        return name in BUILT_IN or name in self.points

    def __iter__(self) -> Iterator[str]:
        return iter((*BUILT_IN, *self.points))

    def __len__(self) -> int:
        return len(BUILT_IN) + len(self.points)


def _load(point: EntryPoint) -> Plugin:
    where = f"plugin {point.name} ({point.value})"
    try:
        plugin = point.load()
    except (Exception, SystemExit) as error:
        raise PluginLoadError(f"{where} cannot be imported: {error!r}") from error
    if not isinstance(plugin, Plugin) or plugin.name != point.name:
        raise PluginLoadError(f"{where} must be a Plugin named {point.name!r}")
    if problem := plugin.problem():
        raise PluginLoadError(f"{where}: {problem}")
    interruptible.update(module.partition(".")[0] for module in (point.module, *_modules(plugin)))
    return plugin


def _modules(plugin: Plugin) -> Iterator[str]:
    """Where its parts are defined, which may be in a package that several plugins share."""
    for part in (*(getattr(plugin, field.name) for field in fields(plugin)), *plugin.indexes):
        for base in getattr(part, "__mro__", ()):
            if issubclass(base, Extension | Index):
                yield base.__module__


@cache
def registry() -> _Registry:
    return _Registry()


def is_external(name: str) -> bool:
    return name not in BUILT_IN


def installed_plugins() -> Mapping[str, str]:
    """Each external plugin's name, with the version of the package that provides it."""
    return {name: p.dist.version if p.dist else "" for name, p in registry().points.items()}


def defaults_at(point: str) -> tuple[str, ...]:
    """The plugins that extend this point unless a profile says otherwise."""
    enabled = (name for name, entry in BUILT_IN.items() if entry.default)
    return tuple(name for name in enabled if getattr(registry()[name], point))
