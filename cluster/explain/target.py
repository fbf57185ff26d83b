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
    is_built_in: bool = True
    """If not, only `name` is known, as it was typed."""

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


def _kind(word: str) -> WorkloadKind:
    word = word.lower()
    return _BY_SPELLING.get(word) or WorkloadKind(word, word, is_built_in=False)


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
            found.append(Target(namespace, _kind(first), name))
        case [first, second, name]:
            found.append(Target(first, _kind(second), name))
    found = [
        one for one in found if all(map(is_subdomain, (one.namespace, one.kind.name, one.name)))
    ]
    if not found:
        raise ValueError(
            f"{quote(text)} in the namespace {quote(namespace)} is not a pod's [NAMESPACE/]NAME, "
            "nor a workload's [NAMESPACE/]KIND/NAME"
        )
    return found
