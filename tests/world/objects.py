"""What a world is made of: nodes, quotas, queues, and jobs that controllers turn into pods."""

from dataclasses import dataclass, field

from cluster.lab.sandbox import objects
from tests.reference.objects import HOSTNAME, ZONE
from tests.support import devices

GPU = "nvidia.com/gpu"
CARDS = f"deviceclass/{devices.device_class()['metadata']['name']}"
RACK = "example.com/rack"
CRITICAL = 2_000_000_000
NEVER = float("inf")

GROUP_LABEL = "scheduling.x-k8s.io/pod-group"
GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
TASK = "volcano.sh/task-spec"
REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"
PREFERRED_TOPOLOGY = "kueue.x-k8s.io/podset-preferred-topology"
SET_GROUP = "kueue.x-k8s.io/podset-group-name"
QUEUE_NAME = "scheduling.volcano.sh/queue-name"
NAMESPACES = "berth/namespaces"
MOVABLE = "berth/movable"
RUN_SECONDS = "berth/run-seconds"
PREEMPTABLE = "volcano.sh/preemptable"


CARDS = "deviceclass/gpu"


def thing(kind, name, namespace=None, **fields):
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    return {"kind": kind, "metadata": metadata, **fields}


def amounts(cpu=None, gpu=None, cards=None):
    named = (("cpu", cpu), (GPU, gpu), (CARDS, cards))
    return {name: str(value) for name, value in named if value is not None}


def node(name, gpu=4, cpu=16, zone="z0", rack="r0", **fields):
    labels = {RACK: rack} if rack else {}
    return objects.node(name, cpu, zone=zone, labels=labels, resources={GPU: gpu}, **fields)


def nodes(count, prefix="n", **fields):
    return [node(f"{prefix}{i}", **fields) for i in range(count)]


def quota(namespace, least=None, most=None):
    """A number is of GPUs. For other resources, pass `amounts`."""
    spec = {
        bound: value if isinstance(value, dict) else amounts(gpu=value)
        for bound, value in (("min", least), ("max", most))
    }
    return thing("ElasticQuota", "quota", namespace, spec=spec)


def queue(name, deserved=None, guarantee=None, capability=None, *, users="", state="", **spec):
    """Amounts are as in `quota`. `users` are namespaces, and other keywords go in its spec."""
    bounds = {"deserved": deserved, "guarantee": guarantee, "capability": capability}
    for bound, value in bounds.items():
        if value is not None:
            value = value if isinstance(value, dict) else amounts(gpu=value)
            spec[bound] = {"resource": value} if bound == "guarantee" else value
    made = thing("Queue", name, spec=spec, status={"state": state or "Open"})
    made["metadata"]["annotations"] = {NAMESPACES: users} if users else {}
    return made


def team(name, queue=None, movable=False):
    """A namespace whose pods go to a queue, by default that of its own name."""
    notes = {QUEUE_NAME: name if queue is None else queue, MOVABLE: "true" if movable else ""}
    made = thing("Namespace", name)
    made["metadata"]["annotations"] = {key: value for key, value in notes.items() if value}
    return made


def teams(*queues):
    """The queues, each with a namespace of its name."""
    return [*queues, *(team(each["metadata"]["name"]) for each in queues)]


def cards(node_name, count):
    """Devices, for pods with claims."""
    return devices.offer(node_name, *(f"card-{i}" for i in range(count)))


def allocation(node_name, count):
    """The status of a claim that has a node's first devices."""
    results = [
        {"request": "r0", "driver": devices.DRIVER, "pool": node_name, "device": f"card-{i}"}
        for i in range(count)
    ]
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
    selector = {"nodeSelectorTerms": [term]}
    return {"allocation": {"devices": {"results": results}, "nodeSelector": selector}}


_STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": "local"}


def disk(node_name, number=0):
    term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node_name]}]}
    spec = _STORAGE | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/disk"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    name = f"{node_name}-disk-{number}"
    return thing("PersistentVolume", name, spec=spec, status={"phase": "Available"})


def disk_claim(name, namespace):
    spec = _STORAGE | {"resources": {"requests": {"storage": "1Gi"}}}
    return thing("PersistentVolumeClaim", name, namespace, spec=spec)


def classes():
    local = {
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    return [thing("StorageClass", "local", **local), devices.device_class()]


@dataclass
class Role:
    """Pods of a job that are alike."""

    name: str = ""
    count: int = 1
    gpu: int = 1
    cpu: int = 1
    priority: int = 0
    minimum: int = 0  # its entry in Volcano's minTaskMember
    zone: str = ""
    required: str = ""  # a node label, for Kueue's topology annotations
    preferred: str = ""
    near: str = ""  # affinity, by zone, to the role of this name, or with "all" to the whole job
    apart: bool = False  # anti-affinity, by node, to its own role
    cards: int = 0  # devices in each pod's ResourceClaim
    allocated_on: str = ""  # where the first pod's claim was allocated earlier
    disk: bool = False  # a local volume, which a pod's replacement inherits
    on: tuple = ()  # the nodes of those that run from the start


@dataclass
class Job:
    name: str
    roles: list
    namespace: str = "default"
    minimum: int = 0  # above 0, it is a gang
    volcano: bool = False
    group_class: str = ""  # the PodGroup's PriorityClass, which only Volcano's has
    min_resources: dict = field(default_factory=dict)
    tied: bool = False  # its pod sets share one topology domain
    owner: str = "Job"  # the controller's kind; "" for bare pods, which nothing replaces
    owner_per_role: bool = False
    grace: float = 5  # how long its pods take to stop. With NEVER, they claim to take 30 s.
    claims_last: float = 0  # how long after a pod has gone its claim is deallocated
    budget: int | None = None  # how many of its pods may be down
    preempts: bool = True
    queue: str = ""  # in its PodGroup if that is Volcano's, and else on its pods
    notes: dict = field(default_factory=dict)  # more annotations for its pods
    limit: int = 0  # its pods' time limit
    enforced: bool = False  # by the kubelet, as activeDeadlineSeconds
    runs: float = NEVER  # how long its pods run before they succeed
    ready_after: float = 0
    retries_count: bool = False  # as a Job, it has no podFailurePolicy

    def __str__(self):
        return f"{self.namespace}/{self.name}({_unusual(self, 'name', 'namespace', 'roles')})" + (
            "".join(f" [{_unusual(role)}]" for role in self.roles)
        )

    def group(self):
        spec = {"minMember": self.minimum, "minResources": self.min_resources}
        if not self.volcano:
            return thing("PodGroup", self.name, self.namespace, spec=spec)
        spec["minTaskMember"] = {role.name: role.minimum for role in self.roles if role.minimum}
        spec["priorityClassName"] = self.group_class
        spec["queue"] = self.queue
        return thing("VolcanoPodGroup", self.name, self.namespace, spec=spec)

    def controller(self, role, run):
        return f"{self.name}-{role.name if self.owner_per_role else 'all'}-{run}"

    def batch_job(self, role, run):
        rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
        spec = {"podFailurePolicy": {"rules": [rule]}}
        return thing("Job", self.controller(role, run), self.namespace, spec=spec)

    def pod(self, role, name, run):
        labels, notes = {"job": self.name, "role": role.name or "only"}, {}
        if self.minimum and self.volcano:
            notes = {GROUP_ANNOTATION: self.name, TASK: role.name}
        elif self.minimum:
            labels[GROUP_LABEL] = self.name
        notes |= {REQUIRED_TOPOLOGY: role.required, PREFERRED_TOPOLOGY: role.preferred}
        notes[SET_GROUP] = self.name if self.tied and role.required else ""
        notes[QUEUE_NAME] = "" if self.minimum and self.volcano else self.queue
        notes[RUN_SECONDS] = str(self.limit) if self.limit and not self.enforced else ""
        notes |= self.notes
        pod = objects.pod(
            name,
            role.cpu or None,
            namespace=self.namespace,
            labels=labels,
            resources={GPU: role.gpu or None},
            priority=role.priority,
            preemptionPolicy="PreemptLowerPriority" if self.preempts else "Never",
            nodeSelector={ZONE: role.zone} if role.zone else {},
            affinity=self._affinity(role, labels),
            terminationGracePeriodSeconds=30 if self.grace == NEVER else self.grace,
        )
        if self.enforced:
            pod["spec"]["activeDeadlineSeconds"] = self.limit
        pod["metadata"]["annotations"] = {key: value for key, value in notes.items() if value}
        if self.owner:
            owner = self.controller(role, run)
            version = "batch/v1" if self.owner == "Job" else "apps/v1"
            reference = {"apiVersion": version, "kind": self.owner, "name": owner, "uid": owner}
            pod["metadata"]["ownerReferences"] = [reference | {"controller": True}]
        return pod

    def _affinity(self, role, labels):
        affinity = {}
        if role.near:
            whom = {} if role.near == "all" else {"role": role.near}
            affinity |= objects.pod_affinity({"job": self.name, **whom})
        if role.apart:
            affinity |= objects.pod_anti_affinity({"job": self.name, "role": labels["role"]})
        return affinity


def job(name, count=1, **fields):
    """A job of one role. `name` may begin with a namespace, and the fields are of either class."""
    of_role = {key: fields.pop(key) for key in list(fields) if key not in Job.__annotations__}
    return mixed(name, Role(count=count, **of_role), **fields)


def gang(name, count, **fields):
    return job(name, count, **{"minimum": count} | fields)


def mixed(name, *roles, **fields):
    namespace, _, name = name.rpartition("/")
    return Job(name, list(roles), namespace or "default", **fields)


def _unusual(spec, *but):
    usual = {"gpu": None, "min_resources": {}, "notes": {}}
    return ", ".join(
        f"{name}={value}"
        for name, value in vars(spec).items()
        if name not in but and value != usual.get(name, getattr(type(spec), name, None))
    )
