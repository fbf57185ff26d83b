"""Decides which node each pod gets. Pure: no I/O and no clock."""

from workers.engine.profile import (
    DEFAULT_FILTERS,
    DEFAULT_SCORES,
    Profile,
    SchedulerConfig,
    default_config,
    parse_args,
)
from workers.plugins.registry import installed_plugins, registry

__all__ = [
    "DEFAULT_FILTERS",
    "DEFAULT_SCORES",
    "Profile",
    "SchedulerConfig",
    "default_config",
    "installed_plugins",
    "parse_args",
    "registry",
]
