"""The gang that a pod belongs to: the PodGroup that it names, or else its controller's pods."""

import re

from workers.model.base import Labels, Metadata, Owner, Value
from workers.model.sharing import share

# The `kind` of each format's records. All four APIs call it PodGroup.
SCHEDULER_PLUGINS = "PodGroup"
VOLCANO = "VolcanoPodGroup"
KUBERNETES = "KubernetesPodGroup"
KAI = "KaiPodGroup"
POD_GROUPS = (SCHEDULER_PLUGINS, VOLCANO, KUBERNETES, KAI)
GANG_SIZE = "berth/gang-size"
"""An annotation, and the format of the gangs that it makes. They have no object."""

GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
TASK = "volcano.sh/task-spec"
REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"
PREFERRED_TOPOLOGY = "kueue.x-k8s.io/podset-preferred-topology"
_KAI_GROUP = "pod-group-name"
_KAI_TASK = "kai.scheduler/subgroup-name"
_TIED_SETS = "kueue.x-k8s.io/podset-group-name"
_SLICES = "kueue.x-k8s.io/podset-slice-required-topology"
_PLACED_BY_KUEUE = "kueue.x-k8s.io/podset"
_SIZE = re.compile(r"0{0,9}[1-9][0-9]{0,8}")


class Membership(Value, frozen=True):
    kind: str
    """The PodGroup's, or one such as "Job gang" for the pods of a controller."""
    key: str
    """The namespace and name of the PodGroup or the controller."""
    task: str = ""
    topology: str = ""
    """A node label. The members of one pod set that name the same one share a domain of it."""
    topology_required: bool = False
    tied_to: str = ""
    """Pod sets with the same name here share one domain."""
    size: int = 0
    """The pod's `berth/gang-size`, unless it names a PodGroup."""

    @property
    def format(self) -> str:
        return GANG_SIZE if self.size else self.kind


def read_membership(meta: Metadata, named_in_spec: str) -> Membership | None:
    labels, annotations, size = meta.labels, meta.annotations, 0
    if name := named_in_spec:
        kind = KUBERNETES
    elif name := labels.get(GROUP_LABEL, ""):
        kind = SCHEDULER_PLUGINS
    elif name := annotations.get(GROUP_ANNOTATION, "")[:253]:
        kind = VOLCANO
    elif name := annotations.get(_KAI_GROUP, "")[:253]:
        kind = KAI
    elif (size := gang_size(annotations)) and (owner := meta.controller()):
        # The API server puts no bounds on either part of a reference.
        kind, name = f"{owner.kind[:63]} gang", owner.name[:253].replace(" ", "_")
    else:
        return None
    key = f"{meta.namespace or 'default'}/{name}"
    task = labels.get(_KAI_TASK, "") if kind == KAI else annotations.get(TASK, "")[:253]
    if _PLACED_BY_KUEUE in labels:
        return share(Membership(kind, key, task, size=size))
    required = annotations.get(REQUIRED_TOPOLOGY, "")
    topology = required or annotations.get(PREFERRED_TOPOLOGY, "")
    tied_to = annotations.get(_TIED_SETS, "")[:253]
    return share(Membership(kind, key, task, topology[:320], bool(required), tied_to, size))


def gang_size(annotations: Labels) -> int:
    """0 if the annotation is absent or faulty."""
    written = annotations.get(GANG_SIZE)
    return int(written) if written and _SIZE.fullmatch(written.strip()) else 0


def gang_size_fault(annotations: Labels, controller: Owner | None) -> str:
    """For a pending pod in no gang. Placing it alone could start a job in part."""
    if (written := annotations.get(GANG_SIZE)) is None:
        return ""
    if not gang_size(annotations):
        return f"the annotation {GANG_SIZE} must be a number of pods, 1 or more: {written[:40]!r}"
    if controller is None:
        return f"the annotation {GANG_SIZE} groups the pods of a controller, and this pod has none"
    return ""


def unhonoured_wish(labels: Labels, annotations: Labels, membership: Membership | None) -> str:
    """Names an annotation of a pending pod that will have no effect."""
    if not annotations:
        return ""
    if membership and not membership.size and GANG_SIZE in annotations:
        return f"The annotation {GANG_SIZE} is ignored: the pod names a PodGroup"
    if _PLACED_BY_KUEUE in labels:
        return ""
    if _SLICES in annotations:
        return f"The annotation {_SLICES} is ignored: Berth does not place slices"
    wish = next((key for key in (REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY) if key in annotations), "")
    if wish and membership is None:
        return f"The annotation {wish} is ignored: the pod is in no PodGroup and has no {GANG_SIZE}"
    return ""
