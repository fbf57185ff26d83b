"""From a KubeSchedulerConfiguration (v1) to the engine's SchedulerConfig."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from workers.config import arguments, documents, extenders, plugin_sets, selectors
from workers.config.errors import FieldError, FieldPath, InputError, printable, quote, spell
from workers.config.extenders import WrittenExtender
from workers.config.validation import NOT_EMPTY, Count, Duration, Fields, Positive, check, convert
from workers.engine import Profile, SchedulerConfig, default_config

MAX_BYTES = 2**20
MAX_PROFILES = 100

_HEADER = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
_EVERY_NODE = "Berth scores every node"
_EVERY_DOMAIN = "Berth considers every topology domain"
_NO_EFFECT: dict[FieldPath, str] = {
    ("parallelism",): "run more workers instead",
    ("percentageOfNodesToScore",): _EVERY_NODE,
    ("percentageOfPlacementsToScore",): _EVERY_DOMAIN,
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
    """The configuration, less any private key."""
    kubeconfig: Path | None = None
    """clientConnection.kubeconfig, for when no flag names one."""


_Percentage = Annotated[int, Meta(ge=0, le=100)]


class _PluginConfig(Fields, frozen=True):
    name: Annotated[str, NOT_EMPTY]
    args: dict[str, Any] | None = None


class _Profile(Fields, frozen=True):
    scheduler_name: selectors.QualifiedName | None = None  # events must carry it as one
    percentage_of_nodes_to_score: _Percentage | None = None
    percentage_of_placements_to_score: _Percentage | None = None
    plugins: dict[str, plugin_sets.PluginSet] | None = None
    plugin_config: tuple[_PluginConfig, ...] = ()


class _ClientConnection(Fields, frozen=True):
    kubeconfig: str = ""
    accept_content_types: str = ""
    content_type: str = ""
    qps: float = 0.0
    burst: Count = 0


class _LeaderElection(Fields, frozen=True):
    leader_elect: bool = True
    lease_duration: Duration | None = None
    renew_deadline: Duration | None = None
    retry_period: Duration | None = None
    resource_lock: str = ""
    resource_name: str = ""
    resource_namespace: str = ""


class _Header(Fields, frozen=True):
    kind: Literal["KubeSchedulerConfiguration"]
    api_version: Literal["kubescheduler.config.k8s.io/v1"]


class _Configuration(_Header, frozen=True):
    profiles: tuple[_Profile, ...] = ()
    pod_initial_backoff_seconds: Positive | None = None
    pod_max_backoff_seconds: Positive | None = None
    client_connection: _ClientConnection = _ClientConnection()
    extenders: tuple[WrittenExtender, ...] = ()
    parallelism: Positive | None = None
    percentage_of_nodes_to_score: _Percentage | None = None
    percentage_of_placements_to_score: _Percentage | None = None
    leader_election: _LeaderElection | None = None
    enable_profiling: bool = True
    enable_contention_profiling: bool = True
    delay_cache_until_active: bool = False


def load(path: Path, scheduler_name: str = "berth", *, or_values: bool = False) -> Loaded:
    try:
        content = documents.read_file(path, MAX_BYTES)
    except InputError as error:
        raise ConfigError(str(error)) from None
    return loads(content, scheduler_name, source=str(path), or_values=or_values)


def loads(
    text: str,
    scheduler_name: str = "berth",
    *,
    source: str = "configuration",
    or_values: bool = False,
) -> Loaded:
    """`scheduler_name` names a lone profile that has no name of its own.

    `or_values` also accepts the chart's values. Not for a replica: it publishes its `text`, and
    values may hold passwords.
    """
    try:
        found = documents.parse(text, source)
    except InputError as error:
        raise ConfigError(str(error)) from None
    if len(found) != 1:
        raise ConfigError(
            f"{source}: expected one KubeSchedulerConfiguration, found {len(found)} documents"
        )
    if found[0].duplicates:
        raise ConfigError(found[0].duplicates[0])
    warnings: list[str] = []

    def warn(path: FieldPath, reason: str) -> None:
        warnings.append(printable(f"{source}: {spell(path)} has no effect: {reason}"))

    written, within = (
        found[0].value,
        ("config",) if or_values and _are_values(found[0].value) else (),
    )
    try:
        if within:
            named = check(written.get("schedulerName"), str, ("schedulerName",))
            written, scheduler_name = _HEADER | written["config"], named or scheduler_name
        checked = _checked(written)
        config = _read(checked, written, scheduler_name, warn)
    except FieldError as fault:
        raise ConfigError(str(found[0].error(fault, within=within))) from None
    kubeconfig = checked.client_connection.kubeconfig
    text = extenders.without_keys(text, written)
    return Loaded(config, warnings, text, Path(kubeconfig) if kubeconfig else None)


def _are_values(written: Any) -> bool:
    return isinstance(written, dict) and isinstance(written.get("config"), dict)


def _checked(written: Any) -> _Configuration:
    # The header comes first: in another kind of file, every field would be unknown.
    check(written, _Header, unknown=lambda path, known: None)
    return convert(written, _Configuration)


def _read(
    checked: _Configuration, written: Any, scheduler_name: str, warn: plugin_sets.Warn
) -> SchedulerConfig:
    for path, reason in _NO_EFFECT.items():
        if _at(written, path) is not None:
            warn(path, reason)

    defaults = default_config(scheduler_name)
    initial = checked.pod_initial_backoff_seconds or defaults.initial_backoff
    longest = checked.pod_max_backoff_seconds or defaults.max_backoff
    if longest < initial:
        raise FieldError(
            ("podMaxBackoffSeconds",),
            f"{longest:g} is less than podInitialBackoffSeconds, {initial:g}",
        )

    connection = checked.client_connection
    qps = max(0.0, connection.qps)  # a negative rate means no limit upstream, too
    if connection.burst and not qps:
        warn(("clientConnection", "burst"), "without a positive qps there is no rate limit")

    profiles = _profiles(checked.profiles or (_Profile(),), written, scheduler_name, warn)
    return SchedulerConfig(
        profiles=extenders.ignore_resources(profiles, checked.extenders, warn),
        extenders=extenders.read(checked.extenders),
        initial_backoff=initial,
        max_backoff=longest,
        qps=qps,
        burst=(connection.burst or 100) if qps else 0,
    )


def _profiles(
    checked: tuple[_Profile, ...], written: Any, scheduler_name: str, warn: plugin_sets.Warn
) -> dict[str, Profile]:
    if len(checked) > MAX_PROFILES:
        raise FieldError(("profiles",), f"more than the limit of {MAX_PROFILES}")
    profiles = {}
    for index, profile in enumerate(checked):
        path = ("profiles", index)
        name = profile.scheduler_name or (scheduler_name if len(checked) == 1 else "")
        if not name:
            raise FieldError((*path, "schedulerName"), "is required")
        if name in profiles:
            raise FieldError((*path, "schedulerName"), f"{quote(name)} names two profiles")
        if profile.percentage_of_nodes_to_score is not None:
            warn((*path, "percentageOfNodesToScore"), _EVERY_NODE)
        if profile.percentage_of_placements_to_score is not None:
            warn((*path, "percentageOfPlacementsToScore"), _EVERY_DOMAIN)
        chosen = plugin_sets.resolve(profile.plugins or {}, (*path, "plugins"), warn)
        # Arguments are taken as written: only the plugin's own type can say what `1.10` is.
        configured = [
            (entry.name, _at(written, (*path, "pluginConfig", position, "args")) or {})
            for position, entry in enumerate(profile.plugin_config)
        ]
        args = arguments.read(configured, chosen, (*path, "pluginConfig"), warn)
        chosen = structs.replace(chosen, args=args)
        profiles[name] = plugin_sets.without_default_packing(chosen, profile.plugins or {})
    return profiles


def _at(value: Any, path: FieldPath) -> Any:
    for step in path:
        if value is not None:
            value = value[step] if isinstance(step, int) else value.get(step)
    return value
