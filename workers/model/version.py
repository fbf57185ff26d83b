"""The cluster's Kubernetes version, which decides whose scheduling rules apply.

It is kept like any other object, so a rule that reads it names `ServerVersion.kind` in `woken_by`.
Workers never see it: `prepare` puts what they need into the rule's input.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from workers.model.base import ModelError, Record

DEFAULT_MINOR = 34
"""Whose rules apply when there is no server to ask."""
_OLDEST_MINOR, _NEWEST_MINOR = 33, 38

# The first version of each rule. One that a field of the API sets off starts where the field does,
# even as an alpha, since a server on which the feature is off drops the field.
DEVICES_IN_RESOURCE_SCORES = 35
INIT_CONTAINERS_REUSE_DEVICES = 35
NOMINATION_BEFORE_BIND = 35
NUMERIC_TOLERATIONS = 35
POD_LEVEL_RESIZE = 35
UNSOUND_POOLS_ARE_SKIPPED = 35
BALANCE_IMPROVEMENT = 36
DEVICE_TIMEOUT_IS_AN_ERROR = 36
IMAGE_VOLUME_LOCALITY = 36
PREEMPTION_ENDS_A_WAIT = 36
REQUIRED_CSI_DRIVERS = 36
GATED_NOMINEES = 37
IMAGE_VOLUMES_RAISE_THRESHOLD = 37
POD_WIDE_RESIZE_SUMS = 37
PREEMPTION_MESSAGE = 37
SELECTOR_ERROR_DETAILS = 37
STORAGE_CAPACITY_SCORING = 37
EMPTY_SPREAD_SELECTOR_COUNTS = 38
EXTENDERS_SEE_NODES_WITHOUT_VICTIMS = 38

RESTART_ALL_CONTAINERS = "RestartAllContainersOnContainerExits"
USER_NAMESPACES_ON_HOST_NETWORK = "UserNamespacesHostNetworkSupport"
BIND_MOUNT_OPTIONS = "VolumeBindMountOptions"
DECLARED_FEATURES = {
    RESTART_ALL_CONTAINERS: 36,
    USER_NAMESPACES_ON_HOST_NETWORK: 36,
    BIND_MOUNT_OPTIONS: 37,
}
"""The version from which a pod that uses each of them needs a node that declares it."""

_KEY = "version"
_VERSION = re.compile(r"v?1\.([0-9]{1,3})(?:[.+-].*)?")


class ServerVersion(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "ServerVersion"
    minor: int

    @classmethod
    def of(cls, minor: int) -> "ServerVersion":
        return cls(uid=_KEY, namespace="", name=_KEY, key=_KEY, resource_version=0, minor=minor)

    @classmethod
    def parse(cls, text: str) -> "ServerVersion":
        """From "1.36", or a full version such as "v1.36.2-eks-4f2d"."""
        if not (found := _VERSION.fullmatch(text)):
            raise ModelError(f"{text[:40]!r} is not a Kubernetes version such as 1.36")
        return cls.of(int(found[1]))

    @classmethod
    def read(cls, info: Mapping[str, Any]) -> "ServerVersion":
        """From the answer to /version. A server that emulates an older version counts as that."""
        if emulated := info.get("emulationMinor"):
            return cls.parse(f"{info.get('emulationMajor')}.{emulated}")
        return cls.parse(str(info.get("gitVersion")))

    def warning(self) -> str | None:
        nearest = min(max(self.minor, _OLDEST_MINOR), _NEWEST_MINOR)
        if nearest == self.minor:
            return None
        return (
            f"Berth knows Kubernetes 1.{_OLDEST_MINOR} to 1.{_NEWEST_MINOR},"
            f" and treats 1.{self.minor} as 1.{nearest}"
        )


class _Objects(Protocol):
    def get(self, kind: str, key: str) -> Record | None: ...


def kubernetes_minor(cluster: _Objects) -> int:
    """36 for Kubernetes 1.36. It changes when the control plane is upgraded."""
    version = cluster.get(ServerVersion.kind, _KEY)
    return version.minor if isinstance(version, ServerVersion) else DEFAULT_MINOR
