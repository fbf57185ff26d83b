"""Reads kubeconfig files as kubectl does, down to one context's cluster and user."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from workers.model import ModelError
from workers.model.parsing import convert

T = TypeVar("T")


class KubeconfigError(Exception):
    pass


class Extension(Struct):
    name: str
    extension: Any = None


class Cluster(Struct, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[Extension, ...] = ()


class Variable(Struct):
    name: str
    value: str = ""


class Exec(Struct, rename="camel"):
    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class User(Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: dict[str, Any] | None = None
    exec: Exec | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


class Context(NamedTuple):
    """Its paths are absolute."""

    name: str
    cluster: Cluster
    user: User


class _References(Struct):
    cluster: str
    user: str = ""


class _Entry(Struct):
    """Only the entries in use are checked, so another cluster's mistake does no harm."""

    name: str = ""
    context: Any = None
    cluster: Any = None
    user: Any = None


class _File(Struct, rename="kebab"):
    current_context: str = ""
    contexts: tuple[_Entry, ...] = ()
    clusters: tuple[_Entry, ...] = ()
    users: tuple[_Entry, ...] = ()


def load(paths: Sequence[Path], context: str = "") -> Context:
    """The named context, or the current one. Of several files, the first to set a thing wins."""
    files = {path.absolute(): _read(path) for path in paths}

    def find(section: str, name: str, shape: type[T]) -> tuple[T, Path]:
        for path, file in files.items():
            for entry in getattr(file, f"{section}s"):
                if entry.name == name:
                    title = f"the {section} {name!r}"
                    return _checked(getattr(entry, section), shape, title), path.parent
        raise KubeconfigError(f"it has no {section} named {name!r}")

    for file in files.values():
        context = context or file.current_context
    if not context:
        raise KubeconfigError("it has no current-context")
    names, _ = find("context", context, _References)

    cluster, folder = find("cluster", names.cluster, Cluster)
    cluster.certificate_authority = _within(folder, cluster.certificate_authority)

    defined = any(entry.name == names.user for file in files.values() for entry in file.users)
    # `kubectl proxy` needs no user. Elsewhere a misspelt one must not mean an anonymous one.
    if not defined and (not names.user or cluster.server.startswith("http://")):
        return Context(context, cluster, User())
    user, folder = find("user", names.user, User)
    user.client_certificate = _within(folder, user.client_certificate)
    user.client_key = _within(folder, user.client_key)
    user.token_file = _within(folder, user.token_file)
    if user.exec and "/" in user.exec.command:  # a bare name is looked up in PATH
        user.exec.command = _within(folder, user.exec.command)
    if not user.as_user and (user.as_uid or user.as_groups or user.as_user_extra):
        raise KubeconfigError("as-uid, as-groups and as-user-extra need a user in `as`")
    return Context(context, cluster, user)


def _read(path: Path) -> _File:
    try:
        document = msgspec.yaml.decode(path.read_bytes())
    except (msgspec.DecodeError, ValueError) as error:
        # The parser's message may quote the line, and the line may hold a token.
        cause = error.__cause__ or error.__context__
        mark = cause.problem_mark if isinstance(cause, yaml.MarkedYAMLError) else None
        where = f" (line {mark.line + 1})" if mark else ""
        raise KubeconfigError(f"{path.name} is not valid YAML{where}") from None
    return _checked(document, _File, path.name)


def _checked(value: object, shape: type[T], title: str) -> T:
    try:
        return convert({} if value is None else value, shape)
    except ModelError as error:
        raise KubeconfigError(f"{title} is not valid: {error}") from None


def _within(folder: Path, path: str) -> str:
    return str(folder / path) if path else ""
