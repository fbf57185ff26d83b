"""The Helm chart's roles and FlowSchemas, under which a sandbox runs its replicas.

An administrator is never refused or throttled, so it would hide faults that every user meets.
"""

from collections.abc import Iterable
from pathlib import Path

import yaml

from cluster.lab.sandbox.api import Api, Object, in_parallel

NAMESPACE, ACCOUNT = "berth-sandbox", "berth"
ROLE = f"{NAMESPACE}:{ACCOUNT}"
RENDERED = Path(__file__).with_name("roles.yaml")
_RBAC = "rbac.authorization.k8s.io"


def install(api: Api, scheduler_name: str) -> None:
    rendered = yaml.load_all(RENDERED.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    # The account's token is static, so it needs no object and never expires.
    objects = [obj for obj in rendered if obj["kind"] != "ServiceAccount"]
    for obj in objects:
        for rule in obj.get("rules", ()):
            if rule.get("resourceNames") == ["berth"]:  # the Lease
                rule["resourceNames"] = [scheduler_name]
    _apply(api, objects)


def withdraw(api: Api) -> None:
    """Until the next `install`, the replicas are refused as by a server that is starting."""
    api.delete("ClusterRoleBinding", ROLE)
    api.delete("RoleBinding", ROLE, "kube-system")


def bind(api: Api, cluster_role: str) -> None:
    """Give the replicas one more role, as the user of a plugin does."""
    binding = {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": cluster_role},
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": cluster_role},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE}],
    }
    _apply(api, [binding])


def allow_reading(api: Api, collections: Iterable[str]) -> None:
    """For the kinds that plugins bring, by their paths."""
    rules = [
        {
            "apiGroups": [path.split("/")[2] if path.startswith("/apis/") else ""],
            "resources": [path.rpartition("/")[2]],
            "verbs": ["get", "list", "watch"],
        }
        for path in collections
    ]
    if rules:
        name = f"{NAMESPACE}:plugins"
        role = {"apiVersion": f"{_RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": name}}
        _apply(api, [role | {"rules": rules}])
        bind(api, name)


def _apply(api: Api, objects: list[Object]) -> None:
    """A kept directory may hold an earlier version's."""

    def apply(obj: Object) -> None:
        path = api.path(obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace"))
        headers = {"Content-Type": "application/apply-patch+yaml"}
        api.request("PATCH", path, obj, headers, fieldManager="berth-lab", force="true")

    in_parallel(apply, objects)
