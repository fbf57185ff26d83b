"""From a KubeSchedulerConfiguration (v1) to the engine's SchedulerConfig."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.config import arguments, documents, plugin_sets, selectors
from workers.config.errors import FieldError, FieldPath, InputError, printable, quote, spell
from workers.config.shapes import (
    anything,
    boolean,
    fields,
    integer,
    list_of,
    mapping,
    number,
    one_of,
    text,
)
from workers.engine import Profile, SchedulerConfig, default_config

MAX_BYTES = 2**20
MAX_PROFILES = 100

_DURATION = re.compile(r"0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h))+")
_EVERY_NODE = "Berth scores every node"
_NO_EFFECT: dict[FieldPath, str] = {
    ("parallelism",): "run more workers instead",
    ("percentageOfNodesToScore",): _EVERY_NODE,
    ("leaderElection",): "replicas elect a leader through Redis; see --lock-ttl",
    ("enableProfiling",): "Berth serves no Go profiles",
    ("enableContentionProfiling",): "Berth serves no Go profiles",
    ("delayCacheUntilActive",): "standbys always keep their cache warm",
    ("clientConnection", "contentType"): "Berth speaks JSON",
    ("clientConnection", "acceptContentTypes"): "Berth speaks JSON",
}


class ConfigError(InputError):
    """The configuration cannot be used. The message names the file, line and field."""


@dataclass(frozen=True)
class Loaded:
    config: SchedulerConfig
    warnings: list[str]
    text: str
    kubeconfig: Path | None = None
    """clientConnection.kubeconfig, for when no flag names one."""


def _duration(value: Any, path: FieldPath) -> str:
    if not _DURATION.fullmatch(written := text(value, path)):
        raise FieldError(path, f"{quote(value)} is not a duration like 15s")
    return written


_percentage = integer(0, 100)
_seconds = integer(1, 2**31 - 1)
_PROFILE = fields(
    {
        "schedulerName": selectors.qualified_name,  # events must carry it as one
        "percentageOfNodesToScore": _percentage,
        "plugins": plugin_sets.SHAPE,
        "pluginConfig": list_of(fields({"name": text, "args": mapping}, required=("name",))),
    }
)
_HEADER = {
    "kind": one_of("KubeSchedulerConfiguration"),
    "apiVersion": one_of(arguments.API_VERSION),
}
_CONFIGURATION = fields(
    _HEADER
    | {
        "profiles": list_of(_PROFILE),
        "podInitialBackoffSeconds": _seconds,
        "podMaxBackoffSeconds": _seconds,
        "clientConnection": fields(
            {
                "kubeconfig": text,
                "acceptContentTypes": text,
                "contentType": text,
                "qps": number,
                "burst": integer(0, 2**31 - 1),
            }
        ),
        "extenders": list_of(anything),
        "parallelism": integer(1, 2**31 - 1),
        "percentageOfNodesToScore": _percentage,
        "leaderElection": fields(
            {"leaderElect": boolean}
            | dict.fromkeys(("leaseDuration", "renewDeadline", "retryPeriod"), _duration)
            | dict.fromkeys(("resourceLock", "resourceName", "resourceNamespace"), text)
        ),
        "enableProfiling": boolean,
        "enableContentionProfiling": boolean,
        "delayCacheUntilActive": boolean,
    },
    required=_HEADER,
)


def load(path: Path, scheduler_name: str = "berth") -> Loaded:
    try:
        content = documents.read_file(path, MAX_BYTES)
    except InputError as error:
        raise ConfigError(str(error)) from None
    return loads(content, scheduler_name, source=str(path))


def loads(text: str, scheduler_name: str = "berth", *, source: str = "configuration") -> Loaded:
    """`scheduler_name` names a lone profile that has no name of its own."""
    try:
        found = documents.parse(text, source)
    except InputError as error:
        raise ConfigError(str(error)) from None
    if len(found) != 1:
        raise ConfigError(
            f"{source}: expected one KubeSchedulerConfiguration, found {len(found)} documents"
        )
    warnings: list[str] = []

    def warn(path: FieldPath, reason: str) -> None:
        warnings.append(printable(f"{source}: {spell(path)} has no effect: {reason}"))

    try:
        raw = _checked(found[0].value)
        config = _read(raw, scheduler_name, warn)
    except FieldError as fault:
        raise ConfigError(str(found[0].error(fault))) from None
    kubeconfig = raw.get("clientConnection", {}).get("kubeconfig")
    return Loaded(config, warnings, text, Path(kubeconfig) if kubeconfig else None)


def _checked(value: Any) -> dict[str, Any]:
    # The header comes first: in another kind of file, every field would be unknown.
    for name, shape in _HEADER.items():
        if mapping(value, ()).get(name):
            shape(value[name], (name,))
    raw: dict[str, Any] = _CONFIGURATION(value, ())
    if raw.get("extenders"):
        raise FieldError(
            ("extenders",),
            "not supported, and ignoring them would change placement; write a plugin instead",
        )
    return raw


def _read(raw: dict[str, Any], scheduler_name: str, warn: plugin_sets.Warn) -> SchedulerConfig:
    for path, reason in _NO_EFFECT.items():
        if path[-1] in (raw.get(str(path[0]), {}) if len(path) > 1 else raw):
            warn(path, reason)

    defaults = default_config(scheduler_name)
    initial = raw.get("podInitialBackoffSeconds", defaults.initial_backoff)
    longest = raw.get("podMaxBackoffSeconds", defaults.max_backoff)
    if longest < initial:
        raise FieldError(
            ("podMaxBackoffSeconds",),
            f"{longest:g} is less than podInitialBackoffSeconds, {initial:g}",
        )

    connection = raw.get("clientConnection", {})
    qps = max(0.0, connection.get("qps", 0.0))  # a negative rate means no limit upstream, too
    if connection.get("burst") and not qps:
        warn(("clientConnection", "burst"), "without a positive qps there is no rate limit")

    return SchedulerConfig(
        profiles=_profiles(raw.get("profiles") or [{}], scheduler_name, warn),
        initial_backoff=initial,
        max_backoff=longest,
        qps=qps,
        burst=(connection.get("burst") or 100) if qps else 0,
    )


def _profiles(
    written: list[dict[str, Any]], scheduler_name: str, warn: plugin_sets.Warn
) -> dict[str, Profile]:
    if len(written) > MAX_PROFILES:
        raise FieldError(("profiles",), f"more than the limit of {MAX_PROFILES}")
    profiles = {}
    for index, raw in enumerate(written):
        path = ("profiles", index)
        name = raw.get("schedulerName", scheduler_name if len(written) == 1 else "")
        if not name:
            raise FieldError((*path, "schedulerName"), "is required")
        if name in profiles:
            raise FieldError((*path, "schedulerName"), f"{quote(name)} names two profiles")
        if "percentageOfNodesToScore" in raw:
            warn((*path, "percentageOfNodesToScore"), _EVERY_NODE)
        chosen = plugin_sets.resolve(raw.get("plugins", {}), (*path, "plugins"), warn)
        profiles[name] = Profile(
            filters=chosen.filters,
            scores=chosen.scores,
            preemption=chosen.preemption,
            args=arguments.read(raw.get("pluginConfig", []), chosen, (*path, "pluginConfig"), warn),
        )
    return profiles
