"""The plugins that a profile can name: the built-in ones, and those of installed packages."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from workers.framework.api import Filter, Plugin, Score
from workers.framework.args import DefaultPreemptionArgs
from workers.plugins import (
    balanced_allocation,
    image_locality,
    inter_pod_affinity,
    node_affinity,
    node_name,
    node_ports,
    node_prefer_avoid_pods,
    node_resources_fit,
    node_unschedulable,
    node_volume_limits,
    pod_topology_spread,
    taint_toleration,
    volume_binding,
    volume_restrictions,
    volume_zone,
)

ENTRY_POINT_GROUP = "berth.plugins"

BUILT_IN: Mapping[str, Plugin] = {
    plugin.name: plugin
    for plugin in (
        node_unschedulable.PLUGIN,
        node_name.PLUGIN,
        taint_toleration.PLUGIN,
        node_affinity.PLUGIN,
        node_ports.PLUGIN,
        node_resources_fit.PLUGIN,
        volume_restrictions.PLUGIN,
        node_volume_limits.PLUGIN,
        volume_binding.PLUGIN,
        volume_zone.PLUGIN,
        pod_topology_spread.PLUGIN,
        inter_pod_affinity.PLUGIN,
        Plugin("DefaultPreemption", args=DefaultPreemptionArgs),
        balanced_allocation.PLUGIN,
        image_locality.PLUGIN,
        node_prefer_avoid_pods.PLUGIN,
    )
}


class PluginLoadError(ValueError):
    """An installed package's entry point does not give a usable plugin."""


class _Registry(Mapping[str, Plugin]):
    """Imports a package only when its plugin is asked for, so a broken one harms no other."""

    def __init__(self) -> None:
        points = entry_points(group=ENTRY_POINT_GROUP)
        self.points = {point.name: point for point in points if point.name not in BUILT_IN}
        self._loaded = dict(BUILT_IN)

    def __getitem__(self, name: str) -> Plugin:
        if name not in self._loaded:
            self._loaded[name] = _load(self.points[name])
        return self._loaded[name]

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
    except Exception as error:
        raise PluginLoadError(f"{where} cannot be imported: {error!r}") from error
    if not isinstance(plugin, Plugin) or plugin.name != point.name:
        raise PluginLoadError(f"{where} must be a Plugin named {point.name!r}")
    for rule, base in ((plugin.filter, Filter), (plugin.score, Score)):
        if rule is not None and not (isinstance(rule, type) and issubclass(rule, base)):
            raise PluginLoadError(f"{where}: {rule!r} must be a subclass of {base.__name__}")
    return plugin


@cache
def registry() -> _Registry:
    return _Registry()


def installed_plugins() -> Mapping[str, str]:
    """Each external plugin's name, with the version of the package that provides it."""
    return {name: p.dist.version if p.dist else "" for name, p in registry().points.items()}
