"""The `extenders` of a KubeSchedulerConfiguration."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta, field, structs

from workers.config import selectors
from workers.config.errors import FieldError, FieldPath, quote
from workers.config.plugin_sets import Warn
from workers.config.validation import INT32_MAX, NOT_EMPTY, Duration, Fields, seconds
from workers.engine import Profile
from workers.framework.extenders import Extender, ExtenderTLS
from workers.model.quantity import is_extended
from workers.plugins.node_resources_fit import NodeResourcesFitArgs

_FIT = "NodeResourcesFit"
_DEFAULT_TIMEOUT = 5.0


class _ManagedResource(Fields, frozen=True):
    name: selectors.QualifiedName
    ignored_by_scheduler: bool = False


class _TLSConfig(Fields, frozen=True):
    insecure: bool = False
    server_name: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    ca_data: str = ""
    cert_data: str = ""
    key_data: str = ""


class WrittenExtender(Fields, frozen=True):
    url_prefix: Annotated[str, NOT_EMPTY]
    filter_verb: str = ""
    prioritize_verb: str = ""
    preempt_verb: str = ""
    bind_verb: str = ""
    weight: Annotated[int, Meta(le=INT32_MAX)] = 0
    enable_https: bool = field(default=False, name="enableHTTPS")
    tls_config: _TLSConfig = _TLSConfig()
    http_timeout: Duration = "0"
    node_cache_capable: bool = False
    managed_resources: tuple[_ManagedResource, ...] = ()
    ignorable: bool = False


def read(entries: Sequence[WrittenExtender]) -> tuple[Extender, ...]:
    """In the order in which they are asked, which has the ignorable ones last."""
    extenders: list[Extender] = []
    managed: set[str] = set()
    for index, entry in enumerate(entries):
        path = ("extenders", index)
        if entry.bind_verb and any(extender.bind_verb for extender in extenders):
            raise FieldError((*path, "bindVerb"), "only one extender may bind")
        for position, resource in enumerate(entry.managed_resources):
            where = (*path, "managedResources", position, "name")
            if not is_extended(resource.name):
                raise FieldError(where, f"{quote(resource.name)} is not an extended resource")
            if resource.name in managed:
                raise FieldError(where, f"{quote(resource.name)} is managed twice")
            managed.add(resource.name)
        extenders.append(_extender(entry, path))
    return tuple(sorted(extenders, key=lambda extender: extender.ignorable))


def _extender(entry: WrittenExtender, path: FieldPath) -> Extender:
    if entry.prioritize_verb and entry.weight <= 0:
        raise FieldError((*path, "weight"), "must be positive for an extender with prioritizeVerb")
    _check_url(entry.url_prefix, (*path, "urlPrefix"))
    return Extender(
        url_prefix=entry.url_prefix.rstrip("/"),
        filter_verb=entry.filter_verb,
        prioritize_verb=entry.prioritize_verb,
        preempt_verb=entry.preempt_verb,
        bind_verb=entry.bind_verb,
        weight=entry.weight,
        timeout=seconds(entry.http_timeout) or _DEFAULT_TIMEOUT,
        node_cache_capable=entry.node_cache_capable,
        ignorable=entry.ignorable,
        managed_resources=frozenset(resource.name for resource in entry.managed_resources),
        tls=_tls(entry, (*path, "tlsConfig")),
    )


def _check_url(text: str, path: FieldPath) -> None:
    try:
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise FieldError(path, "is not a URL like https://extender.example:8443/scheduler")
    if url.username is not None:
        raise FieldError(path, "must hold no user or password, since pods' events show it")


def _tls(entry: WrittenExtender, path: FieldPath) -> ExtenderTLS:
    tls = entry.tls_config
    if tls.insecure and (tls.ca_file or tls.ca_data):
        raise FieldError((*path, "insecure"), "cannot be combined with caFile or caData")
    return ExtenderTLS(
        insecure=tls.insecure,  # upstream also takes enableHTTPS without a CA to mean this
        server_name=tls.server_name,
        ca_file=tls.ca_file,
        cert_file=tls.cert_file,
        key_file=tls.key_file,
        ca_data=_decoded(tls.ca_data, (*path, "caData")),
        cert_data=_decoded(tls.cert_data, (*path, "certData")),
        key_data=_decoded(tls.key_data, (*path, "keyData")),
    )


def _decoded(text: str, path: FieldPath) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise FieldError(path, "is not base64") from None


def ignore_resources(
    profiles: Mapping[str, Profile], entries: Sequence[WrittenExtender], warn: Warn
) -> Mapping[str, Profile]:
    """As upstream, the resources that are `ignoredByScheduler` replace those that Fit lists."""
    ignored = tuple(
        resource.name
        for entry in entries
        for resource in entry.managed_resources
        if resource.ignored_by_scheduler
    )
    if not ignored:
        return profiles
    changed = {}
    for index, (name, profile) in enumerate(profiles.items()):
        args = profile.args_of(_FIT)
        assert isinstance(args, NodeResourcesFitArgs)
        for lost in sorted(set(args.ignored_resources).difference(ignored)):
            where = ("profiles", index, "pluginConfig", _FIT, "ignoredResources", lost)
            warn(where, "the extenders' ignoredByScheduler resources replace this list")
        args = structs.replace(args, ignored_resources=ignored)
        changed[name] = structs.replace(profile, args={**profile.args, _FIT: args})
    return changed


def without_keys(text: str, written: Mapping[str, Any]) -> str:
    """Replicas publish their configuration in Redis, where a private key has no place."""
    entries = written.get("extenders") or ()
    if not any((entry.get("tlsConfig") or {}).get("keyData") for entry in entries):
        return text
    return json.dumps({**written, "extenders": [{**e, "tlsConfig": None} for e in entries]})
