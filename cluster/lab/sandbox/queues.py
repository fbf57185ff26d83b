"""Builders of Queues, and of the namespaces and PodGroups that go with them."""

from collections.abc import Iterable
from typing import Any

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.gangs import VOLCANO, Amounts
from cluster.lab.sandbox.objects import Labels, Object

QUEUE = f"{VOLCANO}/Queue"
POD_GROUP = f"{VOLCANO}/PodGroup"
QUEUE_NAME = "scheduling.volcano.sh/queue-name"
GROUP_NAME = "scheduling.k8s.io/group-name"
MOVABLE = "berth/movable"
RUN_SECONDS = "berth/run-seconds"


def queue(
    name: str,
    deserved: Amounts | None = None,
    *,
    guarantee: Amounts | None = None,
    capability: Amounts | None = None,
    namespaces: Iterable[str] | None = None,
    **spec: Any,
) -> Object:
    """Other keywords are fields of its spec, such as `parent` and `weight`."""
    if deserved:
        spec["deserved"] = objects.quantities(deserved)
    if guarantee:
        spec["guarantee"] = {"resource": objects.quantities(guarantee)}
    if capability:
        spec["capability"] = objects.quantities(capability)
    made = {"apiVersion": VOLCANO, "kind": "Queue", "metadata": {"name": name}, "spec": spec}
    if namespaces is not None:
        annotated(made, {"berth/namespaces": ",".join(namespaces)})
    return made


def team(name: str, queue: str = "", movable: bool = False) -> Object:
    """A Namespace whose pods go to the queue, by default that of its own name."""
    notes = {QUEUE_NAME: queue or name} | ({MOVABLE: "true"} if movable else {})
    return annotated(objects.namespace(name), notes)


def pod_group(name: str, min_member: int, namespace: str = "default", **spec: Any) -> Object:
    """Volcano's. Other keywords are fields of its spec, such as `queue`."""
    return {
        "apiVersion": VOLCANO,
        "kind": "PodGroup",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"minMember": min_member, **spec},
    }


def annotated(obj: Object, annotations: Labels) -> Object:
    obj["metadata"].setdefault("annotations", {}).update(annotations)
    return obj
