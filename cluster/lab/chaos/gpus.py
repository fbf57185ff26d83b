"""One GPU on each node, and the part of the controller that makes and deletes pods' claims."""

import contextlib
from collections.abc import Iterator
from functools import partial

from cluster.lab.chaos.pod_states import PodStates
from cluster.lab.sandbox import devices
from cluster.lab.sandbox.api import Api, ApiError, Object, in_parallel
from cluster.lab.sandbox.follower import Follower
from cluster.lab.sandbox.waiting import repeating

WORKLOAD = "gpu"  # each of its pods has a claim of the same name
_CONTESTED = "contested.example.com"
_OTHER, _OTHER_COUNT = "nic.example.com", 128
_TICK = 0.1
_CONFIG = [{"opaque": {"driver": devices.DRIVER, "parameters": {"sharing": "None"}}}]


def installation(nodes: list[Object], reserved_node: str) -> list[Object]:
    """The reserved node has the one device that a `contested_claim` can get."""
    only = [devices.device("only")]
    others = [devices.device(f"nic-{number}") for number in range(_OTHER_COUNT)]
    return [
        *devices.equip(nodes, count=1),
        devices.device_class(_CONTESTED, f'device.driver == "{_CONTESTED}"'),
        devices.resource_slice(reserved_node, only, driver=_CONTESTED, nodeName=reserved_node),
        devices.resource_slice("nics", others, driver=_OTHER, nodeName=reserved_node),
    ]


def _gpu_claim(name: str) -> Object:
    """Its selector is its own, so that the leader has matching to do whenever a fault comes."""
    selector = f'device.attributes["{devices.DRIVER}"].model != "{name}"'
    return devices.claim(name, devices.request("gpu", selector), config=_CONFIG)


def contested_claim(name: str) -> Object:
    return devices.claim(name, devices.request(of=_CONTESTED), config=_CONFIG)


def delete_claim(api: Api, name: str) -> None:
    """Deleted first, since the scheduler may yet add its finalizer."""
    api.delete("ResourceClaim", name)
    api.edit("ResourceClaim", name, lambda claim: claim["metadata"].pop("finalizers", None))


@contextlib.contextmanager
def controlling_claims(api: Api, pods: PodStates) -> Iterator[None]:
    """A claim is made once the watch shows its pod, so a claim without a pod has lost it."""
    names: dict[str, str] = {}  # by UID

    def changed(claim: Object) -> None:
        names[claim["metadata"]["uid"]] = claim["metadata"]["name"]

    def gone(uid: str) -> None:
        del names[uid]

    def tick() -> None:
        claims = _of_the_workload(list(names.values()))
        bound, pending = map(_of_the_workload, pods.snapshot())
        # The API server is one of the victims. What fails is tried again at the next tick.
        with contextlib.suppress(ApiError, ConnectionError):
            in_parallel(partial(delete_claim, api), claims - bound - pending)
            api.create_missing(map(_gpu_claim, pending - claims))

    with Follower(api, "ResourceClaim", changed, gone), repeating(tick, _TICK):
        yield


def _of_the_workload(names: list[str]) -> set[str]:
    return {name for name in names if name.startswith(f"{WORKLOAD}-")}
