"""Brings the objects that were read to the state in which a scheduler would meet them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cluster.simulate import devices, nodes, outages, unapplied, volumes
from cluster.simulate.admission import Admission, containers
from cluster.simulate.objects import Inventory, Manifest, Origin, dig
from cluster.simulate.quotas import Quotas
from cluster.simulate.selection import select
from cluster.simulate.workloads import Controllers
from workers.model import parse_selector

_EPHEMERAL = "ephemeral-storage"


@dataclass(frozen=True)
class Changes:
    """What happens to the nodes, in this order. Each string is a flag's value."""

    add: Mapping[str, int] = field(default_factory=dict)
    remove: Sequence[str] = ()
    fail: Sequence[str] = ()

    def adding(self, copies: Mapping[str, int]) -> "Changes":
        more = {like: self.add.get(like, 0) + number for like, number in copies.items()}
        return replace(self, add={**self.add, **more})


def prepare(inventory: Inventory, changes: Changes, surging: Collection[str] = ()) -> None:
    """The rollouts of the `surging` Deployments get no further than their first new pod."""
    known_pods = devices.pod_uids(inventory)
    admission = Admission(inventory)
    controllers = Controllers(inventory, admission, surging)
    _admit_pods(inventory, admission)
    quotas = Quotas(inventory)

    nodes.register(inventory)
    for pod in nodes.add(inventory, changes.add):
        controllers.create(pod)
    gone = {name for written in changes.remove for name in select(inventory, written)}
    failed = {name for written in changes.fail for name in select(inventory, written)}
    outages.remove(inventory, gone)
    outages.fail(inventory, failed - gone)

    controllers.run()
    inventory.refused = quotas.admit("Pod")
    volumes.create_claims(inventory)
    for claim, reason in quotas.admit("PersistentVolumeClaim"):
        inventory.note(f"{claim.origin}: the claim {claim.name} is not created: {reason}")
    volumes.bind_claims(inventory)
    devices.copy_slices(inventory)
    devices.release_claims(inventory, known_pods)
    devices.create_claims(inventory)
    unapplied.report(inventory)
    _create_namespaces(inventory)
    for budget in inventory.all("PodDisruptionBudget"):
        if "disruptionsAllowed" not in budget.status:
            allowed = _disruptions_allowed(budget, inventory)
            inventory.put(budget.updated(status={"disruptionsAllowed": allowed}))
    _note_strays(inventory)


def _admit_pods(inventory: Inventory, admission: Admission) -> None:
    uids = set()
    for pod in inventory.all("Pod"):
        is_pending = not pod.spec.get("nodeName")
        finished = pod.status.get("phase") in ("Succeeded", "Failed")
        if pod.status.get("phase") == "Succeeded":
            inventory.succeeded.append(pod)
        if finished or (is_pending and pod.terminating):
            inventory.remove(pod)
            continue
        if (uid := pod.metadata.get("uid")) and uid in uids:  # copied from a dump and renamed
            pod = pod.updated(metadata={"uid": pod.key})
        uids.add(uid)
        inventory.put(admission.admit(pod))


def _create_namespaces(inventory: Inventory) -> None:
    known = inventory["Namespace"]
    for name in sorted({pod.namespace for pod in inventory.all("Pod")} - known.keys()):
        inventory.put(Manifest("Namespace", {"metadata": {"name": name}}, Origin(name)))
    for namespace in inventory.all("Namespace"):
        labels = namespace.labels | {"kubernetes.io/metadata.name": namespace.name}
        inventory.put(namespace.updated(metadata={"labels": labels}))


def _disruptions_allowed(budget: Manifest, inventory: Inventory) -> int:
    """As the disruption controller would count, taking every pod on a node to be healthy."""
    selector = parse_selector(budget.spec.get("selector"))
    pods = [
        pod
        for pod in inventory["Pod"].values()
        if pod.namespace == budget.namespace
        and selector.matches(pod.labels)
        and not pod.terminating
    ]
    healthy = sum(bool(pod.spec.get("nodeName")) for pod in pods)

    def amount(name: str) -> int:
        return math.ceil(budget.share(len(pods), name))

    if "maxUnavailable" in budget.spec:
        return max(0, healthy - max(0, len(pods) - amount("maxUnavailable")))
    return max(0, healthy - amount("minAvailable"))


def _note_strays(inventory: Inventory) -> None:
    if not inventory["Node"]:
        inventory.note(
            "there are no nodes: add `kubectl get nodes -o yaml` to the input, or --live"
        )
        return
    if not any(_EPHEMERAL in node.status["allocatable"] for node in inventory["Node"].values()):
        waiting = (pod for pod in inventory["Pod"].values() if not pod.spec.get("nodeName"))
        requests = (
            dig(c, "resources", "requests") or {}
            for pod in waiting
            for _, c in containers(pod.spec)
        )
        if any(_EPHEMERAL in named for named in requests):
            inventory.note(f"pods request {_EPHEMERAL}: add it to the nodes' status.capacity")
    named = {pod.spec.get("nodeName") for pod in inventory["Pod"].values()}
    if missing := sorted(filter(None, named - inventory["Node"].keys())):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        inventory.note(f"pods are on nodes that the input lacks: {', '.join(missing[:3])}{more}")
