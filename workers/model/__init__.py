"""API objects, parsed once into immutable records of what scheduling reads."""

from workers.model.base import Labels, ModelError, Owner, Record
from workers.model.constraints import AffinityTerm, PodSelector, SpreadConstraint
from workers.model.groups import (
    Namespace,
    PodDisruptionBudget,
    Selecting,
    Service,
)
from workers.model.kinds import KINDS, Kind, kinds_named
from workers.model.node import Node, Taint, Toleration
from workers.model.parsing import parse, parse_selector
from workers.model.pod import Pod
from workers.model.pod_spec import HostPort, PodSpec
from workers.model.quantity import HUGE, format_quantity, parse_quantity
from workers.model.requests import Requests
from workers.model.selectors import NodeAffinity, NodeSelector, NodeTerm, Requirement, Selector
from workers.model.storage import (
    SELECTED_NODE,
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)
from workers.model.stored import parse_stored
from workers.model.version import ServerVersion, kubernetes_minor

__all__ = [
    "HUGE",
    "KINDS",
    "SELECTED_NODE",
    "AffinityTerm",
    "CSIDriver",
    "CSINode",
    "CSIStorageCapacity",
    "HostPort",
    "Kind",
    "Labels",
    "ModelError",
    "Namespace",
    "Node",
    "NodeAffinity",
    "NodeSelector",
    "NodeTerm",
    "Owner",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "Pod",
    "PodDisruptionBudget",
    "PodSelector",
    "PodSpec",
    "Record",
    "Requests",
    "Requirement",
    "Selecting",
    "Selector",
    "ServerVersion",
    "Service",
    "SpreadConstraint",
    "StorageClass",
    "Taint",
    "Toleration",
    "VolumeAttachment",
    "format_quantity",
    "kinds_named",
    "kubernetes_minor",
    "parse",
    "parse_quantity",
    "parse_selector",
    "parse_stored",
]
