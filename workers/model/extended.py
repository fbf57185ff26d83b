"""Extended resources that a DeviceClass serves on the nodes which do not advertise them."""

from collections.abc import Mapping
from typing import Protocol, cast

from workers.model.base import Record
from workers.model.devices import DeviceClass
from workers.model.pod import Pod
from workers.model.requests import CLASS_RESOURCE_PREFIX
from workers.model.version import kubernetes_minor

COUNTED_AS = "deviceclass/"
_IMPLICIT_NAMES_FROM = 36


class _Objects(Protocol):
    def get(self, kind: str, key: str) -> Record | None: ...
    def records(self, kind: str) -> Mapping[str, Record]: ...


def served_by_classes(pod: Pod, cluster: _Objects) -> dict[str, str]:
    """The class for each of the pod's resources that has one. Of two, the newer wins."""
    if not pod.spec.extended_requests or not (records := cluster.records(DeviceClass.kind)):
        return {}
    classes = cast("Mapping[str, DeviceClass]", records)
    implicit = kubernetes_minor(cluster) >= _IMPLICIT_NAMES_FROM
    served = {}
    for resource in sorted({request.resource for request in pod.spec.extended_requests}):
        named = sorted(name for name, c in classes.items() if c.extended_resource_name == resource)
        if named:
            served[resource] = max(named, key=lambda name: classes[name].created)
        elif implicit and (name := resource.removeprefix(CLASS_RESOURCE_PREFIX)) in classes:
            served[resource] = name
    return served


def resource_names(class_name: str, cluster: _Objects) -> list[str]:
    """Those under which queues and quotas count the class's devices."""
    device_class = cluster.get(DeviceClass.kind, class_name)
    extended = device_class.extended_resource_name if isinstance(device_class, DeviceClass) else ""
    return [COUNTED_AS + class_name, *filter(None, [extended])]
