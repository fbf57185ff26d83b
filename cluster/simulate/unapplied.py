"""Rules of LimitRanges and ResourceQuotas that are not simulated, and could refuse a new object."""

from collections.abc import Iterator

from cluster.simulate.objects import KINDS, Inventory, Manifest

_WORKLOADS = (
    "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet",
    "Job", "CronJob",
)  # fmt: skip


def report(inventory: Inventory) -> None:
    new = {
        (kind, each.namespace)
        for kind in ("Pod", "PersistentVolumeClaim", "ResourceClaim", *_WORKLOADS)
        for each in inventory.all(kind)
        if not each.exists and (kind != "ReplicaSet" or _is_new_revision(each, inventory))
    }
    for kind, rules in (("LimitRange", _of_limit_range), ("ResourceQuota", _of_quota)):
        for manifest in inventory.all(kind):
            for governed, rule in rules(manifest):
                if (governed, manifest.namespace) in new:
                    inventory.cannot_check(kind, manifest.origin, f"{rule} is not applied")


def _is_new_revision(replica_set: Manifest, inventory: Inventory) -> bool:
    """One is made up for each of the cluster's Deployments whose own the input lacks."""
    _, name = replica_set.controller or ("", "")
    deployment = inventory["Deployment"].get(f"{replica_set.namespace}/{name}")
    return not (deployment and deployment.stored)


def _of_limit_range(limit_range: Manifest) -> Iterator[tuple[str, str]]:
    for item in limit_range.spec.get("limits") or ():
        if (governed := item.get("type")) in ("Pod", "PersistentVolumeClaim"):
            yield governed, f"its limit of type {governed}"
        elif item.get("maxLimitRequestRatio"):
            yield "Pod", "its maxLimitRequestRatio"


def _of_quota(quota: Manifest) -> Iterator[tuple[str, str]]:
    for name in quota.spec.get("hard", ()):
        if name.endswith(".deviceclass.resource.k8s.io/devices"):
            yield "ResourceClaim", name
        plural = name.removeprefix("count/").partition(".")[0]
        for kind in ("ResourceClaim", *_WORKLOADS):
            if plural == KINDS[kind].plural:
                yield kind, name
