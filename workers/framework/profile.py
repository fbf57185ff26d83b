"""A scheduler's configuration: its profiles, and which plugins each one runs."""

import hashlib
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field, json

from workers.framework.args import Args
from workers.framework.registry import installed_plugins, registry
from workers.model import ModelError
from workers.model.parsing import convert

DEFAULT_FILTERS = (
    "NodeUnschedulable",
    "NodeName",
    "TaintToleration",
    "NodeAffinity",
    "NodePorts",
    "NodeResourcesFit",
    "VolumeRestrictions",
    "NodeVolumeLimits",
    "VolumeBinding",
    "VolumeZone",
    "PodTopologySpread",
    "InterPodAffinity",
)
DEFAULT_SCORES: Mapping[str, int] = {
    "TaintToleration": 3,
    "NodeAffinity": 2,
    "NodeResourcesFit": 1,
    "PodTopologySpread": 2,
    "InterPodAffinity": 2,
    "NodeResourcesBalancedAllocation": 1,
    "ImageLocality": 1,
}


class Profile(Struct, frozen=True, kw_only=True):
    filters: tuple[str, ...] = DEFAULT_FILTERS
    """In order: a node is reported under the first filter that rejects it."""
    scores: Mapping[str, int] = field(default_factory=lambda: dict(DEFAULT_SCORES))
    """Each score plugin's weight."""
    preemption: bool = True
    args: Mapping[str, Args] = field(default_factory=dict)
    """By plugin name. A plugin without an entry gets its defaults."""

    def args_of(self, plugin: str) -> Args:
        return self.args.get(plugin) or registry()[plugin].args()


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    profiles: Mapping[str, Profile]
    """By scheduler name."""
    tie_break: Literal["random", "round-robin"] = "random"
    seed: int = 0
    initial_backoff: float = 1
    max_backoff: float = 120
    qps: float = 0
    burst: int = 0

    @property
    def fingerprint(self) -> str:
        """Equal for two configurations whose profiles decide alike."""
        summary = {
            name: (
                profile.filters,
                profile.scores,
                profile.preemption,
                {plugin: profile.args_of(plugin) for plugin in _enabled(profile)},
            )
            for name, profile in self.profiles.items()
        }
        return hashlib.sha256(json.encode(summary, order="sorted")).hexdigest()[:16]

    @property
    def external_plugins(self) -> Mapping[str, str]:
        """The version of each enabled plugin that another package provides."""
        enabled = {plugin for profile in self.profiles.values() for plugin in _enabled(profile)}
        return {name: version for name, version in installed_plugins().items() if name in enabled}


def _enabled(profile: Profile) -> set[str]:
    preemption = ["DefaultPreemption"] if profile.preemption else []
    return {*profile.filters, *profile.scores, *preemption}


def default_config(scheduler_name: str = "berth") -> SchedulerConfig:
    return SchedulerConfig(profiles={scheduler_name: Profile()})


def parse_args(plugin: str, args: Mapping[str, object]) -> Args:
    """Check a `pluginConfig` entry's arguments. Raises `ModelError`, which names the field."""
    if plugin not in registry():
        raise ModelError(f"no plugin is named {plugin!r}")
    fields = {key: value for key, value in args.items() if key not in ("apiVersion", "kind")}
    return convert(fields, registry()[plugin].args)
