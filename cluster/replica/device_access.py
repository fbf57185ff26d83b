"""Says at start-up what a role from before Berth allocated devices lacks."""

import contextlib
import logging

from cluster.kube.client import ApiClient, ApiError

_log = logging.getLogger("berth")
_GROUP = "resource.k8s.io"
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
NEEDED = {
    "deviceclasses": ("list", "watch"),
    "devicetaintrules": ("list", "watch"),
    "resourceslices": ("list", "watch"),
    "resourceclaims": ("list", "watch", "get", "update", "create"),
    "resourceclaims/status": ("get", "update"),
    "resourceclaims/binding": ("update",),
}


async def check(client: ApiClient) -> None:
    await client.answered.wait()
    with contextlib.suppress(ApiError):  # the group is not served, or an outage is reported anyway
        await client.request("GET", f"/apis/{_GROUP}/v1", throttled=False)
        missing = []
        for resource, verbs in NEEDED.items():
            if refused := [verb for verb in verbs if not await _allowed(client, verb, resource)]:
                missing.append(f"{', '.join(refused)} on {resource}")
        if missing:
            _log.warning(
                "Pods that need devices may stay Pending until Berth's ClusterRole allows, in the "
                "group %s: %s. The chart of this version grants that.",
                _GROUP,
                "; ".join(missing),
            )


async def _allowed(client: ApiClient, verb: str, resource: str) -> bool:
    resource, _, subresource = resource.partition("/")
    asked = {"group": _GROUP, "resource": resource, "subresource": subresource, "verb": verb}
    review = {"spec": {"resourceAttributes": asked}}
    answer = await client.request("POST", _REVIEWS, review, throttled=False)
    return bool(answer.get("status", {}).get("allowed"))
