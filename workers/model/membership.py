"""The PodGroup that a pod names, in whichever format it does so."""

from workers.model.base import Labels, Metadata, Value

# The `kind` of each format's records. All three APIs call it PodGroup.
SCHEDULER_PLUGINS = "PodGroup"
VOLCANO = "VolcanoPodGroup"
KUBERNETES = "KubernetesPodGroup"

_GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
_GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
_TASK = "volcano.sh/task-spec"
_REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"
_PREFERRED_TOPOLOGY = "kueue.x-k8s.io/podset-preferred-topology"
_TIED_SETS = "kueue.x-k8s.io/podset-group-name"
_SLICES = "kueue.x-k8s.io/podset-slice-required-topology"
_PLACED_BY_KUEUE = "kueue.x-k8s.io/podset"


class Membership(Value, frozen=True):
    kind: str
    key: str
    """The PodGroup's namespace and name."""
    task: str = ""
    topology: str = ""
    """A node label. The members of one pod set that name the same one share a domain of it."""
    topology_required: bool = False
    tied_to: str = ""
    """Pod sets with the same name here share one domain."""


def read_membership(meta: Metadata, named_in_spec: str) -> Membership | None:
    labels, annotations = meta.labels, meta.annotations
    if name := named_in_spec:
        kind = KUBERNETES
    elif name := labels.get(_GROUP_LABEL, ""):
        kind = SCHEDULER_PLUGINS
    elif name := annotations.get(_GROUP_ANNOTATION, "")[:253]:
        kind = VOLCANO
    else:
        return None
    key, task = f"{meta.namespace or 'default'}/{name}", annotations.get(_TASK, "")[:253]
    if _PLACED_BY_KUEUE in labels:
        return Membership(kind, key, task)
    required = annotations.get(_REQUIRED_TOPOLOGY, "")
    topology = required or annotations.get(_PREFERRED_TOPOLOGY, "")
    tied_to = annotations.get(_TIED_SETS, "")[:253]
    return Membership(kind, key, task, topology[:320], bool(required), tied_to)


def unhonoured_wish(labels: Labels, annotations: Labels, *, in_a_group: bool) -> str:
    """Names a topology annotation of a pending pod that will have no effect."""
    if not annotations or _PLACED_BY_KUEUE in labels:
        return ""
    if _SLICES in annotations:
        return f"The annotation {_SLICES} is ignored: Berth does not place slices"
    wish = next(
        (key for key in (_REQUIRED_TOPOLOGY, _PREFERRED_TOPOLOGY) if key in annotations), ""
    )
    return (
        f"The annotation {wish} is ignored: the pod is in no PodGroup"
        if wish and not in_a_group
        else ""
    )
