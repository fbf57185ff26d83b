"""Brings the objects that were read to the state in which a scheduler would meet them."""

from collections.abc import Mapping, Sequence

from cluster.simulate import nodes, volumes
from cluster.simulate.admission import Admission
from cluster.simulate.objects import Inventory, Manifest, Origin
from cluster.simulate.workloads import Controllers
from workers.config.errors import FieldError, quote
from workers.model import parse_selector


def prepare(
    inventory: Inventory,
    add_nodes: Mapping[str, int] | None = None,
    remove_nodes: Sequence[str] = (),
) -> None:
    """`add_nodes` says how many copies to make of which nodes. Those may then be removed."""
    admission = Admission(inventory)
    controllers = Controllers(inventory, admission)
    _admit_pods(inventory, admission)
    nodes.register(inventory)
    for like, copies in (add_nodes or {}).items():
        for pod in nodes.add(inventory, like, copies):
            controllers.create(pod)
    nodes.remove(inventory, remove_nodes)
    controllers.run()
    volumes.settle(inventory)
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
        if finished or (is_pending and pod.metadata.get("deletionTimestamp")):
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
        if pod.namespace == budget.namespace and selector.matches(pod.labels)
    ]
    healthy = sum(bool(pod.spec.get("nodeName")) for pod in pods)

    def amount(field: str) -> int:
        value = budget.spec.get(field, 0)
        digits = str(value).removesuffix("%")
        if not (digits.isascii() and digits.isdecimal() and len(digits) < 10):
            problem = f"expected a count or a percentage, got {quote(value)}"
            raise budget.origin.error(FieldError(("spec", field), problem))
        return int(digits) if digits == str(value) else -(-int(digits) * len(pods) // 100)

    if "maxUnavailable" in budget.spec:
        return max(0, healthy - max(0, len(pods) - amount("maxUnavailable")))
    return max(0, healthy - amount("minAvailable"))


def _note_strays(inventory: Inventory) -> None:
    if not inventory["Node"]:
        inventory.note(
            "there are no nodes: add `kubectl get nodes -o yaml` to the input, or --live"
        )
        return
    named = {pod.spec.get("nodeName") for pod in inventory["Pod"].values()}
    if missing := sorted(filter(None, named - inventory["Node"].keys())):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        inventory.note(f"pods are on nodes that the input lacks: {', '.join(missing[:3])}{more}")
