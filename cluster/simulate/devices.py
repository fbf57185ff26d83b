"""What the ResourceClaim controller and the drivers would do, before and after a pod is placed."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import chain, count

from cluster.simulate.objects import Inventory, Json, Manifest, Origin, dig
from cluster.simulate.workloads import reference
from workers.engine import Engine
from workers.framework.claim_writes import ClaimWrite
from workers.model import Pod, Record


def pod_uids(inventory: Inventory) -> set[str]:
    return {reference(pod)["uid"] for pod in inventory.all("Pod")}


def copy_slices(inventory: Inventory) -> None:
    """An added node gets the devices of its model, in pools of its own."""
    local: dict[str, list[Manifest]] = {}
    for each in inventory.all("ResourceSlice"):
        local.setdefault(each.spec.get("nodeName", ""), []).append(each)
    for node, model in inventory.copied_from.items():
        for each in local.get(model, ()):
            pool = each.spec["pool"] | {"name": f"{each.spec['pool']['name']}/{node}"}
            spec = each.spec | {"nodeName": node, "pool": pool}
            inventory.put(
                each.with_body({"metadata": {"name": f"{each.name}.{node}"}, "spec": spec})
            )


def release_claims(inventory: Inventory, known: Collection[str]) -> None:
    """Take the claims from those of the `known` pods that have since ended, or must move."""
    staying = {reference(pod)["uid"] for pod in inventory.all("Pod") if not pod.moved_from}
    for claim in inventory.all("ResourceClaim"):
        consumers = []
        for consumer in claim.status.get("reservedFor", ()):
            # A pod that was evicted from a failed node is never seen to end.
            if evicted := inventory["Pod"].get(f"{claim.namespace}/{consumer['name']}.evicted"):
                consumers.append(consumer | {"uid": evicted.metadata["uid"]})
            elif consumer["uid"] in staying or consumer["uid"] not in known:
                consumers.append(consumer)
        if claim.status.get("reservedFor"):
            inventory.put(_reserved_for(claim, consumers))


def _reserved_for(claim: Manifest, consumers: list[Json]) -> Manifest:
    """A claim loses its devices with its last pod."""
    status = claim.status | {"reservedFor": consumers} if consumers else {}
    return claim.with_body(claim.body | {"status": status})


def create_claims(inventory: Inventory) -> None:
    for pod in inventory.all("Pod"):
        if pod.spec.get("nodeName") or not pod.spec.get("resourceClaims"):
            continue
        statuses = list(pod.status.get("resourceClaimStatuses", ()))
        made = {status["name"] for status in statuses}
        for entry in pod.spec["resourceClaims"]:
            if entry["name"] in made or not (name := entry.get("resourceClaimTemplateName")):
                continue
            if template := inventory["ResourceClaimTemplate"].get(f"{pod.namespace}/{name}"):
                claim = _claim_from(template, pod, entry["name"], inventory)
                inventory.put(claim)
                statuses.append({"name": entry["name"], "resourceClaimName": claim.name})
            else:
                inventory.note(f"the input has no ResourceClaimTemplate {pod.namespace}/{name}")
        inventory.put(pod.updated(status={"resourceClaimStatuses": statuses}))
        if not inventory["ResourceSlice"]:
            inventory.note("pods claim devices: add `kubectl get resourceslices -o yaml` or --live")


def _claim_from(template: Manifest, pod: Manifest, entry: str, inventory: Inventory) -> Manifest:
    base = f"{pod.name}-{entry}"
    names = chain([base], (f"{base}-{number}" for number in count(2)))
    name = next(n for n in names if f"{pod.namespace}/{n}" not in inventory["ResourceClaim"])
    metadata = {"name": name, "namespace": pod.namespace, "ownerReferences": [reference(pod)]}
    body = {"metadata": metadata, "spec": template.spec["spec"]}
    return Manifest("ResourceClaim", body, replace(template.origin, prefix=("spec",)))


class SimulatedClaims:
    """The claims while the engine runs. Every write lands, and every device becomes ready."""

    def __init__(self, inventory: Inventory, engine: Engine) -> None:
        self._inventory = inventory
        self._claims = inventory["ResourceClaim"]
        self._engine = engine
        self._extended: dict[str, str] = {}  # by pod UID, the key of the claim that was made for it

    def write(self, asked: Iterable[ClaimWrite]) -> None:
        """Make these writes, and all that the pods which were placed need."""
        writes = [*asked, *self._engine.claim_writes(())]
        while writes:
            for write in writes:
                if write.creates:
                    self._extended |= dict.fromkeys(write.for_pods, write.claim.key)
                    body = dict(write.patch)
                    self._put(Manifest("ResourceClaim", body, Origin(write.claim.key)))
                else:
                    self._put(self._claims[write.claim.key].updated(**write.patch))
            writes = self._engine.claim_writes([write.claim.key for write in writes])

    def pod_ended(self, pod: Pod, successor: Pod | None) -> None:
        """The pod's successor would get equal claims from the same templates, so it inherits."""
        for claim in self._claims_of(pod):
            consumers = [c for c in claim.status.get("reservedFor", ()) if c["uid"] != pod.uid]
            claim = _reserved_for(claim, consumers)
            if successor and claim.controller == ("Pod", pod.name):
                owner = {"kind": "Pod", "name": pod.name, "uid": successor.uid, "controller": True}
                claim = claim.updated(metadata={"ownerReferences": [owner]})
            self._put(claim)

    def devices_of(self, pod: Pod) -> list[str]:
        """Each as driver/pool/name."""
        return [
            f"{result['driver']}/{result['pool']}/{result['device']}"
            for claim in self._claims_of(pod)
            for result in dig(claim.status, "allocation", "devices", "results") or ()
        ]

    def _claims_of(self, pod: Pod) -> list[Manifest]:
        keys = [f"{pod.namespace}/{entry.claim_name}" for entry in pod.resource_claims]
        keys.append(self._extended.get(pod.uid, f"{pod.namespace}/{pod.extended_claim}"))
        return [self._claims[key] for key in dict.fromkeys(keys) if key in self._claims]

    def _put(self, claim: Manifest) -> None:
        status = {part: value for part, value in claim.status.items() if value is not None}
        claim = claim.with_body(claim.body | {"status": status})
        self._inventory.put(claim)
        self._engine.apply(claim.record(Record))
