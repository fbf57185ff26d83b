"""A write to a ResourceClaim that arrives after its sender's term."""

from cluster.lab.chaos import gpus
from cluster.lab.chaos.churn import contested_pod
from cluster.lab.chaos.proxy import ApiRoute
from cluster.lab.chaos.rig import Rig


def hold_claims(rig: Rig) -> None:
    """Hold a dead leader's allocations until its successor has given a device to another claim."""
    routes = [each.api for each in rig.routes.values()]
    for route in routes:  # all of them, since the leader may change while we wait
        route.claim_writes.close()
    late = _create_claimant(rig, "late")

    def sender() -> ApiRoute | None:
        return next((route for route in routes if late in route.claims_in_flight), None)

    held = rig.wait(sender, "an allocation to be in flight")
    for route in routes:
        if route is not held:
            route.claim_writes.open()
    with rig.inject() as leader:
        leader.kill()
    # The claim outlives its pod, so nothing but a fence will change it.
    rig.api.delete("Pod", late)
    rival = _create_claimant(rig, "rival")
    rig.wait_takeover()
    rig.wait(lambda: rival in rig.pods.bound, "the device to be given")
    before = held.claim_statuses.copy()
    held.claim_writes.open()
    rig.wait(lambda: not held.claims_in_flight, "the late allocations to be answered")
    for status, count in (held.claim_statuses - before).items():
        rig.last.evidence[f"late allocations answered {status}"] = count
    leader.restart()
    rig.api.delete("Pod", rival)
    for name in (late, rival):
        gpus.delete_claim(rig.api, name)


def _create_claimant(rig: Rig, role: str) -> str:
    """A pod, and a claim of the same name for the one contested device."""
    pod = contested_pod(rig.unique(role))
    name: str = pod["metadata"]["name"]
    pod["spec"]["resourceClaims"] = [{"name": "device", "resourceClaimName": name}]
    rig.api.create_many([gpus.contested_claim(name), pod])
    return name
