"""What the command line asks about: a pod or a workload, named as kubectl would name it."""

from typing import NamedTuple

from workers.config.errors import quote
from workers.config.selectors import is_subdomain


class WorkloadKind(NamedTuple):
    name: str
    short_name: str
    group: str = ""
    owns: "WorkloadKind | None" = None
    """The kind through which it controls its pods, if it does not do so itself."""

    def path(self, namespace: str) -> str:
        root = f"/apis/{self.group}/v1" if self.group else "/api/v1"
        return f"{root}/namespaces/{namespace}/{self.name}s"


POD = WorkloadKind("pod", "po")
_REPLICA_SET, _JOB = WorkloadKind("replicaset", "rs", "apps"), WorkloadKind("job", "job", "batch")
_KINDS = (
    POD,
    WorkloadKind("deployment", "deploy", "apps", owns=_REPLICA_SET),
    _REPLICA_SET,
    WorkloadKind("statefulset", "sts", "apps"),
    WorkloadKind("daemonset", "ds", "apps"),
    WorkloadKind("replicationcontroller", "rc"),
    _JOB,
    WorkloadKind("cronjob", "cj", "batch", owns=_JOB),
)
_BY_SPELLING = {
    name + suffix: kind
    for kind in _KINDS
    for name in (kind.name, f"{kind.name}s", kind.short_name)
    for suffix in (("", f".{kind.group}", f".v1.{kind.group}") if kind.group else ("",))
}


class Target(NamedTuple):
    namespace: str
    kind: WorkloadKind
    name: str

    @property
    def path(self) -> str:
        return f"{self.kind.path(self.namespace)}/{self.name}"

    def __str__(self) -> str:
        return f"{self.kind.name} {self.name} in the namespace {self.namespace}"


def spelt_out(text: str) -> str:
    """shop/deploy/cart becomes shop/deployment/cart, and shop/po/db becomes shop/db."""
    *kinds, name = text.split("/")
    words = (_BY_SPELLING[word].name if word in _BY_SPELLING else word for word in kinds)
    return "/".join((*(word for word in words if word != POD.name), name))


def readings(text: str, namespace: str) -> list[Target]:
    """What the text may mean, in the order to try. Raises ValueError if it means nothing.

    "jobs/x" is the pod x if a namespace called jobs has one, and otherwise the Job x.
    """
    found = []
    match text.split("/"):
        case [name]:
            found.append(Target(namespace, POD, name))
        case [first, name]:
            if "." not in first:
                found.append(Target(first, POD, name))
            if kind := _BY_SPELLING.get(first.lower()):
                found.append(Target(namespace, kind, name))
        case [first, second, name] if second.lower() in _BY_SPELLING:
            found.append(Target(first, _BY_SPELLING[second.lower()], name))
    found = [one for one in found if is_subdomain(one.namespace) and is_subdomain(one.name)]
    if not found:
        kinds = ", ".join(kind.name for kind in _KINDS)
        raise ValueError(
            f"{quote(text)} in the namespace {quote(namespace)} is not a pod's [NAMESPACE/]NAME, "
            f"nor KIND/NAME with one of these kinds: {kinds}"
        )
    return found
