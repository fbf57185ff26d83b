"""A scheduler's configuration: its profiles, and which plugins each one runs."""

import hashlib
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field, json, structs

from workers.framework.args import Args
from workers.framework.extenders import Extender
from workers.framework.registry import BUILT_IN, defaults_at, installed_plugins, registry
from workers.model import KINDS, Kind, ModelError, Node, Pod
from workers.model.parsing import convert
from workers.state.indexes import Index

DEFAULT_FILTERS = defaults_at("filter")
DEFAULT_SCORES: Mapping[str, int] = {name: BUILT_IN[name].weight for name in defaults_at("score")}


class Profile(Struct, frozen=True, kw_only=True):
    """The plugins at each extension point, in the order in which they run."""

    pre_enqueue: tuple[str, ...] = defaults_at("pre_enqueue")
    queue_sort: tuple[str, ...] = defaults_at("queue_sort")
    groups: tuple[str, ...] = defaults_at("group")
    filters: tuple[str, ...] = DEFAULT_FILTERS
    """A node is reported under the first filter that rejects it."""
    scores: Mapping[str, int] = field(default_factory=lambda: dict(DEFAULT_SCORES))
    """Each score plugin's weight."""
    post_filters: tuple[str, ...] = defaults_at("post_filter")
    reserve: tuple[str, ...] = defaults_at("reserve")
    pre_bind: tuple[str, ...] = defaults_at("pre_bind")
    others: tuple[str, ...] = ()
    """Enabled plugins that stand at none of these points, such as a lone `VictimRule`."""
    args: Mapping[str, Args] = field(default_factory=dict)
    """By plugin name. A plugin without an entry gets its defaults."""

    @property
    def plugins(self) -> set[str]:
        """Those that are enabled at any point."""
        placing = {*self.groups, *self.filters, *self.scores, *self.post_filters, *self.others}
        return placing.union(self.pre_enqueue, self.queue_sort, self.reserve, self.pre_bind)

    def args_of(self, plugin: str) -> Args:
        return self.args.get(plugin) or registry()[plugin].args()


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    profiles: Mapping[str, Profile]
    """By scheduler name."""
    extenders: tuple[Extender, ...] = ()
    """For all profiles, in the order in which they are asked. Only the leader asks them."""
    tie_break: Literal["random", "round-robin"] = "random"
    seed: int = 0
    initial_backoff: float = 1
    max_backoff: float = 120
    qps: float = 0
    burst: int = 0

    @property
    def fingerprint(self) -> str:
        """Equal for two configurations whose profiles decide alike."""
        spelled_out = {
            name: structs.replace(profile, args={p: profile.args_of(p) for p in profile.plugins})
            for name, profile in self.profiles.items()
        }
        return hashlib.sha256(json.encode(spelled_out, order="sorted")).hexdigest()[:16]

    @property
    def plugins(self) -> list[str]:
        return sorted({name for profile in self.profiles.values() for name in profile.plugins})

    @property
    def external_plugins(self) -> Mapping[str, str]:
        """The version of each enabled plugin that another package provides."""
        enabled = self.plugins
        return {name: version for name, version in installed_plugins().items() if name in enabled}

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """What to watch, by name. An external plugin may read any built-in kind unannounced."""
        wanted = {kind.name: kind for name in self.plugins for kind in registry()[name].kinds}
        needed = {Pod.kind, Node.kind, *wanted, *(KINDS if self.external_plugins else ())}
        return {name: kind for name, kind in (wanted | dict(KINDS)).items() if name in needed}

    @property
    def indexes(self) -> list[type[Index]]:
        declared = (index for name in self.plugins for index in registry()[name].indexes)
        return list(dict.fromkeys(declared))


def default_config(scheduler_name: str = "berth") -> SchedulerConfig:
    return SchedulerConfig(profiles={scheduler_name: Profile()})


def parse_args(plugin: str, args: Mapping[str, object]) -> Args:
    """Check a `pluginConfig` entry's arguments. Raises `ModelError`, which names the field."""
    if plugin not in registry():
        raise ModelError(f"no plugin is named {plugin!r}")
    fields = {key: value for key, value in args.items() if key not in ("apiVersion", "kind")}
    return convert(fields, registry()[plugin].args)
