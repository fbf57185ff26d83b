"""A profile's `pluginConfig`. Each plugin's arguments are checked against its own `Args` type."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from workers.config import scheduler_plugins, selectors
from workers.config.errors import FieldError, FieldPath, field_error
from workers.config.plugin_sets import Warn, check_name
from workers.config.validation import NOT_EMPTY, Fields, check
from workers.engine import Profile, parse_args, registry
from workers.framework.args import Args
from workers.model import ModelError

API_VERSION = "kubescheduler.config.k8s.io/v1"


class _BalancedResource(Fields, frozen=True):
    name: Annotated[str, NOT_EMPTY]
    weight: Annotated[int, Meta(ge=0, le=1)] = 1


# kube-scheduler's own rules, where they are stricter than the plugin's type.
_RULES: dict[str, dict[str, Any]] = {
    "NodeAffinity": {"addedAffinity": selectors.NodeAffinity},
    "PodTopologySpread": {"defaultConstraints": list[selectors.SpreadConstraint]},
    "NodeResourcesFit": {
        "ignoredResources": list[selectors.QualifiedName],
        "ignoredResourceGroups": list[selectors.QualifiedName],
    },
    "NodeResourcesBalancedAllocation": {"resources": list[_BalancedResource]},
}


def read(
    entries: list[tuple[str, Any]], chosen: Profile, path: FieldPath, warn: Warn
) -> dict[str, Args]:
    """`entries` are plugins' names, each with its arguments as they were written."""
    parsed = {}
    seen = set()
    for index, (name, written) in enumerate(entries):
        where = (*path, index, "args")
        if lacking := scheduler_plugins.passed_over(name):
            warn((*path, index), lacking)
            continue
        check_name(name, (*path, index, "name"))
        if name in seen:
            raise FieldError((*path, index, "name"), f"{name} is configured twice")
        seen.add(name)
        idle = scheduler_plugins.IDLE_ARGUMENTS.get(name, {})
        for field in sorted(idle.keys() & written.keys()):
            warn((*where, field), idle[field])
        args = _checked(name, {k: v for k, v in written.items() if k not in idle}, where)
        if name in ("NodeResourcesFit", "NodeResourcesBalancedAllocation"):
            _settle_resources(args, where, warn)
        if name in registry():
            try:
                parsed[name] = parse_args(name, args)
            except ModelError as error:
                raise field_error(error, where) from None
            if name not in chosen.plugins:
                warn((*path, index), f"{name} is not enabled in this profile")
    return parsed


def _checked(plugin: str, written: dict[str, Any], path: FieldPath) -> dict[str, Any]:
    args = {field: value for field, value in written.items() if value is not None}
    for field, expected in (("apiVersion", API_VERSION), ("kind", f"{plugin}Args")):
        check(args.pop(field, expected), Literal[expected], (*path, field))
    for field, rule in _RULES.get(plugin, {}).items():
        if field in args:
            check(args[field], rule, (*path, field))
    target = registry()[plugin].args if plugin in registry() else Args
    checked: dict[str, Any] = check(args, target, path)
    return checked


def _settle_resources(args: dict[str, Any], path: FieldPath, warn: Warn) -> None:
    """An empty list of resources means the default one, and a strategy must state its type."""
    strategy = args.get("scoringStrategy")
    for holder in (args, strategy or {}):
        if holder.get("resources") == []:
            del holder["resources"]
    if strategy is None:
        return
    if "type" not in strategy:
        raise FieldError((*path, "scoringStrategy", "type"), "is required")
    if "requestedToCapacityRatio" in strategy and strategy["type"] != "RequestedToCapacityRatio":
        where = (*path, "scoringStrategy", "requestedToCapacityRatio")
        warn(where, f"the type is {strategy['type']}")
