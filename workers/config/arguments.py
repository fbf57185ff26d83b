"""A profile's `pluginConfig`. Each plugin's arguments are checked against its own `Args` type."""

from typing import Any

from msgspec import inspect

from workers.config import selectors, shapes
from workers.config.documents import Unquoted
from workers.config.errors import FieldError, FieldPath, field_error
from workers.config.plugin_sets import NO_DYNAMIC_RESOURCES, Chosen, Warn, check_name
from workers.config.shapes import Shape, fields, integer, list_of, one_of
from workers.engine import parse_args, registry
from workers.framework.args import Args
from workers.model import ModelError

API_VERSION = "kubescheduler.config.k8s.io/v1"


def _capacity_shape(value: Any, path: FieldPath) -> None:
    raise FieldError(path, "scoring by storage capacity is not supported")


# kube-scheduler's own rules, where they are stricter than the plugin's type.
_RULES: dict[str, dict[str, Shape]] = {
    "NodeAffinity": {"addedAffinity": selectors.node_affinity},
    "PodTopologySpread": {"defaultConstraints": list_of(selectors.spread_constraint)},
    "NodeResourcesFit": {
        "ignoredResources": list_of(selectors.qualified_name),
        "ignoredResourceGroups": list_of(selectors.qualified_name),
    },
    "NodeResourcesBalancedAllocation": {
        "resources": list_of(fields({"name": shapes.text, "weight": integer(0, 1)}, ("name",)))
    },
    "VolumeBinding": {"shape": _capacity_shape},
    "DynamicResources": {"filterTimeout": shapes.text},
}


def read(
    entries: list[dict[str, Any]], chosen: Chosen, path: FieldPath, warn: Warn
) -> dict[str, Args]:
    parsed = {}
    seen = set()
    for index, entry in enumerate(entries):
        name, where = entry["name"], (*path, index, "args")
        check_name(name, (*path, index, "name"))
        if name in seen:
            raise FieldError((*path, index, "name"), f"{name} is configured twice")
        seen.add(name)
        args = _shape_for(name)(entry.get("args", {}), where)
        if name in ("NodeResourcesFit", "NodeResourcesBalancedAllocation"):
            _settle_resources(args, where, warn)
        if name == "DynamicResources":
            warn((*path, index), NO_DYNAMIC_RESOURCES)
        elif name in registry():
            try:
                parsed[name] = parse_args(name, args)
            except ModelError as error:
                raise field_error(error, where) from None
            if name not in chosen:
                warn((*path, index), f"{name} is not enabled in this profile")
    return parsed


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


def _shape_for(plugin: str) -> Shape:
    known: dict[str, Shape] = {"apiVersion": one_of(API_VERSION), "kind": one_of(f"{plugin}Args")}
    if plugin in registry():
        described = inspect.type_info(registry()[plugin].args)
        assert isinstance(described, inspect.StructType)
        known |= _members(described)
    return fields(known | _RULES.get(plugin, {}))


def _members(struct: inspect.StructType) -> dict[str, Shape]:
    def lazily(member: inspect.Type) -> Shape:  # a type may contain itself
        return lambda value, path: _shape_of(member)(value, path)

    return {field.encode_name: lazily(field.type) for field in struct.fields}


_SCALARS: dict[type[inspect.Type], Shape] = {
    inspect.StrType: shapes.text,
    inspect.BoolType: shapes.boolean,
    inspect.FloatType: shapes.number,
}


def _shape_of(described: inspect.Type) -> Shape:
    """Gives scalars their types and finds misspellings. msgspec then checks the rest."""
    match described:
        case inspect.Metadata():
            return _shape_of(described.type)
        case inspect.StructType():
            required = [field.encode_name for field in described.fields if field.required]
            return fields(_members(described), required)
        case inspect.IntType(ge=low, le=high):
            return integer(-(2**63) if low is None else low, 2**63 - 1 if high is None else high)
        case inspect.LiteralType(values=values) if all(isinstance(v, str) for v in values):
            return one_of(*map(str, values))
        case inspect.CollectionType():
            return list_of(_shape_of(described.item_type))
        case inspect.DictType():
            return shapes.map_of(_shape_of(described.value_type))
        case inspect.UnionType(types=(only, inspect.NoneType()) | (inspect.NoneType(), only)):
            return _shape_of(only)
    return _SCALARS.get(type(described), _untyped)


def _untyped(value: Any, path: FieldPath) -> Any:
    """Where the type leaves a choice, an unquoted scalar is what it looks like."""
    if isinstance(value, list):
        return list_of(_untyped)(value, path)
    if isinstance(value, dict):
        return shapes.map_of(_untyped)(value, path)
    if not isinstance(value, Unquoted):
        return value
    for shape in (integer(), shapes.number, shapes.boolean):
        try:
            return shape(value, path)
        except FieldError:
            continue
    return str(value)
