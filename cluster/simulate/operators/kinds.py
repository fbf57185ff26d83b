"""The operators' kinds, and what each operator makes of an object of its kind.

Only what can bear on scheduling is made: counts, labels, controllers, gangs, added containers and
volumes. Where an operator would draw a random name, a number stands in.
"""

import hashlib
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from cluster.simulate.objects import Inventory, Json, Manifest, dig, merged
from cluster.simulate.operators import fields
from cluster.simulate.operators.plans import (
    Plan,
    Replica,
    Role,
    alone_in_domain,
    claim_of_its_own,
    extended,
    not_simulated,
    stated,
)
from cluster.simulate.schema import Outline
from workers.config.errors import FieldError, FieldPath, quote

_JOB_SET = "jobset.sigs.k8s.io/"
_KUBEFLOW = "training.kubeflow.org/"
_LWS = "leaderworkerset.sigs.k8s.io/"
_TRAINER = "trainer.kubeflow.org"
_RAY_CLUSTER = "ray.io/cluster"
_QUEUE_NAME = "scheduling.volcano.sh/queue-name"


def _digest(*parts: object) -> str:
    return hashlib.sha1("/".join(map(str, parts)).encode(), usedforsecurity=False).hexdigest()


def _of_job(name: str) -> dict[str, str]:
    return {"job-name": name, "batch.kubernetes.io/job-name": name}


# JobSet, and Kubeflow Trainer, which makes one


def _job_set(obj: Manifest, _: Inventory) -> Plan:
    return _jobs(obj, obj.spec, ("spec",), obj.annotations)


def _jobs(obj: Manifest, spec: Json, path: FieldPath, annotations: Json, gang: str = "") -> Plan:
    def role(number: int, written: Json, jobs_before: int) -> Role:
        job, replicas = written["template"]["spec"], written.get("replicas", 1)
        size = min(parallelism := job.get("parallelism", 1), job.get("completions", parallelism))
        wishes = annotations | (dig(written, "template", "metadata", "annotations") or {})

        def replica(n: int) -> Replica:
            index, name = n // size, f"{obj.name}-{written['name']}-{n // size}"
            labels = {
                "jobset-name": obj.name,
                "replicatedjob-name": written["name"],
                "replicatedjob-replicas": str(replicas),
                "group-name": written.get("groupName", "default"),
                "job-index": str(index),
                "job-global-index": str(jobs_before + index),
                "job-key": _digest(obj.namespace, name),
            }
            labels = {_JOB_SET + key: value for key, value in labels.items()} | _of_job(name)
            if job.get("completionMode", "Indexed") == "Indexed":
                labels["batch.kubernetes.io/job-completion-index"] = str(n % size)
            pod = _exclusive_job(job["template"]["spec"], wishes, obj.namespace, name)
            return Replica(f"{name}-{n % size}", labels, ("Job", name), pod, gang)

        in_order = dig(spec, "startupPolicy", "startupPolicyOrder") == "InOrder"
        later = bool(written.get("dependsOn") or (in_order and number))
        place = (*path, "replicatedJobs", number, "template", "spec", "template")
        return Role(written["name"], place, job["template"], replicas * size, replica, later)

    roles, jobs = [], 0
    for number, written in enumerate(spec["replicatedJobs"]):
        roles.append(role(number, written, jobs))
        jobs += written.get("replicas", 1)
    return Plan(roles, left_out=not_simulated(volumeClaimPolicies=spec.get("volumeClaimPolicies")))


def _exclusive_job(spec: Json, annotations: Json, namespace: str, job: str) -> Json:
    alpha = f"alpha.{_JOB_SET}"
    topology = annotations.get(f"{alpha}exclusive-topology")
    if topology and f"{alpha}node-selector" in annotations:
        spec = merged(spec, nodeSelector={f"{alpha}namespaced-job": f"{namespace}_{job}"})
        toleration = {"key": f"{alpha}no-schedule", "operator": "Exists", "effect": "NoSchedule"}
        return extended(spec, "tolerations", toleration)
    return alone_in_domain(spec, topology, f"{_JOB_SET}job-key", _digest(namespace, job))


def _train_job(obj: Manifest, inventory: Inventory) -> Plan:
    reference = obj.spec["runtimeRef"]
    kind, name = reference.get("kind", "ClusterTrainingRuntime"), reference["name"]
    key = f"{obj.namespace}/{name}" if kind == "TrainingRuntime" else name
    if (runtime := inventory[f"{kind}.{_TRAINER}"].get(key)) is None:
        return Plan((), left_out=[f"its pods are left out: add the {kind} {name} to the input"])
    template, policy = runtime.spec["template"], runtime.spec.get("podGroupPolicy") or {}
    jobs = [_sized_for(obj, runtime, job) for job in template["spec"]["replicatedJobs"]]
    plan = _jobs(
        obj,
        template["spec"] | {"replicatedJobs": jobs},
        ("spec", "template", "spec"),
        (dig(template, "metadata", "annotations") or {}) | obj.spec.get("annotations", {}),
        obj.name if policy else "",
    )
    group = {"minMember": sum(role.count for role in plan.roles), **policy.get("volcano", {})}
    if "volcano" in policy:
        group |= stated(queue=(dig(template, "metadata", "annotations") or {}).get(_QUEUE_NAME))
    patches = ("runtimePatches", "podTemplateOverrides", "podSpecOverrides")
    return Plan(
        [replace(role, written_in=runtime) for role in plan.roles],
        group if policy else None,
        volcano="volcano" in policy,
        group_is_certain=True,
        left_out=[*plan.left_out, *not_simulated(**{name: obj.spec.get(name) for name in patches})],
    )


def _sized_for(train_job: Manifest, runtime: Manifest, job: Json) -> Json:
    """One of a runtime's Jobs, with the TrainJob's count and resources."""
    trainer, policy = train_job.spec.get("trainer", {}), runtime.spec.get("mlPolicy", {})
    labels = dig(job, "template", "metadata", "labels") or {}
    trains = labels.get(f"{_TRAINER}/trainjob-ancestor-step") == "trainer"
    spec, launcher_works = job["template"]["spec"], dig(policy, "mpi", "runLauncherAsNode")
    count = policy.get("numNodes", 1) if trains and policy else spec.get("parallelism", 1)
    if "numNodes" in trainer and (job["name"] == "node" if "mpi" in policy else trains):
        count = max(trainer["numNodes"] - 1, 1) if launcher_works else trainer["numNodes"]

    def resourced(container: Json) -> Json:
        if container.get("name") != "node":
            return container
        asked = trainer.get("resourcesPerNode", {})
        sides = {side: asked[side] for side in ("requests", "limits") if side in asked}
        return container | {"resources": merged(container.get("resources", {}), **sides)}

    template = spec["template"]
    if trains or ("mpi" in policy and job["name"] == "node"):
        containers = [resourced(each) for each in template["spec"]["containers"]]
        template = merged(template, spec={"containers": containers})
    spec = {"parallelism": count, "completions": count, "template": template}
    return job | {"template": merged(job["template"], spec=spec)}


# Kubeflow's Training Operator v1 and MPI Operator


def _kubeflow(field: str, obj: Manifest, _: Inventory) -> Plan:
    kind, written = obj.body["kind"], {name.lower(): name for name in obj.spec[field]}
    chiefs = written.keys() & {"master", "chief"}

    def replica(role: str, n: int) -> Replica:
        labels = {
            "operator-name": f"{kind.lower()}-controller",
            "job-name": obj.name,
            "replica-type": role,
            "replica-index": str(n),
        }
        if role in chiefs or (not chiefs and (role, n) == ("worker", 0)):
            labels["job-role"] = "master"
        labels = {_KUBEFLOW + key: value for key, value in labels.items()}
        return Replica(f"{obj.name}-{role}-{n}", labels, gang=obj.name)

    roles = []
    for role, name in written.items():
        spec, path = obj.spec[field][name], ("spec", field, name, "template")
        count = spec.get("replicas", 1)
        roles.append(Role(role, path, spec["template"], count, partial(replica, role)))
    return Plan(roles, _kubeflow_group(obj, sum(role.count for role in roles)))


def _mpi_job(obj: Manifest, _: Inventory) -> Plan:
    first_worker = int(obj.spec.get("runLauncherAsWorker", False))
    is_v1 = obj.body["apiVersion"].endswith("/v1")

    def replica(role: str, n: int) -> Replica:
        operator = "mpijob-controller" if is_v1 else "mpi-operator"
        labels = {"operator-name": operator, "job-name": obj.name}
        labels["replica-type" if is_v1 else "job-role"] = role
        if role == "worker" or first_worker:
            labels["replica-index"] = str(n + first_worker if role == "worker" else 0)
        labels = {_KUBEFLOW + key: value for key, value in labels.items()}
        name = f"{obj.name}-{role}"
        if role == "worker" or is_v1:
            return Replica(f"{name}-{n}", labels, gang=obj.name)
        return Replica(f"{name}-{n}", labels | _of_job(name), ("Job", name), gang=obj.name)

    roles = []
    waits = obj.spec.get("launcherCreationPolicy") == "WaitForWorkersReady"
    for name, spec in obj.spec["mpiReplicaSpecs"].items():
        role, path = name.lower(), ("spec", "mpiReplicaSpecs", name, "template")
        count = spec.get("replicas", int(is_v1)) if role == "worker" else 1
        later = waits and role == "launcher"
        roles.append(Role(role, path, spec["template"], count, partial(replica, role), later))
    return Plan(roles, _kubeflow_group(obj, sum(role.count for role in roles)))


def _kubeflow_group(obj: Manifest, pods: int) -> Json:
    policy = dig(obj.spec, "runPolicy", "schedulingPolicy") or {}
    return {"minMember": policy.get("minAvailable", pods)} | stated(
        minResources=policy.get("minResources"),
        queue=policy.get("queue") or obj.annotations.get(_QUEUE_NAME),
        priorityClassName=policy.get("priorityClass"),
    )


# KubeRay


def _container(name: str, requests: tuple[str, str], limits: tuple[str, str]) -> Json:
    sides = {"requests": requests, "limits": limits}
    resources = {side: {"cpu": cpu, "memory": memory} for side, (cpu, memory) in sides.items()}
    return {"name": name, "resources": resources}


_AUTOSCALER = _container("autoscaler", ("500m", "512Mi"), ("500m", "512Mi"))
_GCS_WAITER = _container("wait-gcs-ready", ("200m", "256Mi"), ("200m", "256Mi"))
_SUBMITTER = _container("ray-job-submitter", ("500m", "200Mi"), ("1", "1Gi"))


def _ray(within: tuple[str, ...], obj: Manifest, _: Inventory) -> Plan:
    return _ray_cluster(obj, dig(obj.spec, *within), ("spec", *within))


def _ray_cluster(obj: Manifest, spec: Json, path: FieldPath, *sidecars: Json) -> Plan:
    def role(node_type: str, name: str, place: FieldPath, group: Json, count: int) -> Role:
        labels = group.get("labels", {}) | {
            _RAY_CLUSTER: obj.name,
            "ray.io/node-type": node_type,
            "ray.io/group": name,
            "ray.io/is-ray-node": "yes",
            "ray.io/identifier": f"{obj.name}-{node_type}",
        }
        if node_type == "head":
            prefix, pod = obj.name, extended(group["template"]["spec"], "containers", *sidecars)
        else:
            prefix = f"{obj.name}-{name}"
            pod = extended(group["template"]["spec"], "initContainers", _GCS_WAITER)

        def replica(n: int) -> Replica:
            owner = ("RayCluster", obj.name)
            return Replica(f"{prefix}-{node_type}-{n}", labels, owner, pod, f"ray-{obj.name}-pg")

        return Role(name, (*path, *place, "template"), group["template"], count, replica)

    if scales := spec.get("enableInTreeAutoscaling"):
        resources = stated(resources=dig(spec, "autoscalerOptions", "resources"))
        sidecars = (*sidecars, _AUTOSCALER | resources)
    roles, minimum = [role("head", "headgroup", ("headGroupSpec",), spec["headGroupSpec"], 1)], 1
    for number, group in enumerate(spec.get("workerGroupSpecs", ())):
        hosts = 0 if group.get("suspend") else group.get("numOfHosts", 1)
        least, wanted = group.get("minReplicas", 0), group.get("replicas", 0)
        count = hosts * max(least, min(wanted, group.get("maxReplicas", wanted)))
        roles.append(role("worker", group["groupName"], ("workerGroupSpecs", number), group, count))
        minimum += hosts * least if scales else count
    terms = stated(
        queue=obj.labels.get("volcano.sh/queue-name"),
        priorityClassName=obj.labels.get("ray.io/priority-class-name"),
    )
    return Plan(roles, {"minMember": minimum} | terms)


def _ray_job(obj: Manifest, _: Inventory) -> Plan:
    spec, mode = obj.spec, obj.spec.get("submissionMode", "K8sJobMode")
    if spec.get("clusterSelector"):
        plan = Plan(())
    elif "rayClusterSpec" in spec:
        sidecars = [_SUBMITTER] if mode == "SidecarMode" else []
        plan = _ray_cluster(obj, spec["rayClusterSpec"], ("spec", "rayClusterSpec"), *sidecars)
    else:
        raise obj.origin.error(FieldError(("spec", "rayClusterSpec"), "is required"))
    if mode != "K8sJobMode":
        return plan
    template = spec.get("submitterPodTemplate", {"spec": {"containers": [_SUBMITTER]}})
    pod = Replica(f"{obj.name}-submitter", _of_job(obj.name), ("Job", obj.name))
    submitter = Role("submitter", ("spec", "submitterPodTemplate"), template, 1, lambda _: pod)
    return replace(plan, roles=[*plan.roles, submitter])


# LeaderWorkerSet


def _leader_worker_set(obj: Manifest, _: Inventory) -> Plan:
    written, groups = obj.spec["leaderWorkerTemplate"], obj.spec.get("replicas", 1)
    size, parts = written.get("size", 1), written.get("subGroupPolicy", {})
    claims = [
        claim_of_its_own(dig(claim, "metadata", "name") or "claim", claim["spec"])
        for claim in written.get("volumeClaimTemplates", ())
    ]

    def replica(template: str, group: int, worker: int) -> Replica:
        leader = f"{obj.name}-{group}"
        labels = {"name": obj.name, "group-index": str(group), "worker-index": str(worker)}
        labels["group-key"] = _digest(obj.namespace, leader)
        excluded = not worker and parts.get("subGroupPolicyType") == "LeaderExcluded"
        if (part := parts.get("subGroupSize")) and not excluded:
            leader_is_extra = (size - 1) % part == 0 and size % part != 0
            labels["subgroup-index"] = str(max(0, worker - leader_is_extra) // part)
            labels["subgroup-key"] = _digest(leader, labels["subgroup-index"])
        spec = extended(written[template]["spec"], "volumes", *claims)
        for label, wish in (("group-key", ""), ("subgroup-key", "subgroup-")):
            if label in labels:
                topology = obj.annotations.get(f"{_LWS}{wish}exclusive-topology")
                spec = alone_in_domain(spec, topology, _LWS + label, labels[label])
        labels = {_LWS + key: value for key, value in labels.items()}
        name, owner = (f"{leader}-{worker}", leader) if worker else (leader, obj.name)
        return Replica(name, labels, ("StatefulSet", owner), spec, leader)

    def role(name: str, template: str, first: int, each: int) -> Role:
        path = ("spec", "leaderWorkerTemplate", template)
        return Role(
            name,
            path,
            written[template],
            groups * each,
            lambda n: replica(template, n // each, first + n % each),
        )

    leaders = "leaderTemplate" if "leaderTemplate" in written else "workerTemplate"
    roles = [role("leader", leaders, 0, 1), role("worker", "workerTemplate", 1, size - 1)]
    group = {"minMember": size} | stated(queue=obj.annotations.get(_QUEUE_NAME))
    return Plan(roles, group, volcano=True)


# Volcano


def _volcano_job(obj: Manifest, _: Inventory) -> Plan:
    spec, queue = obj.spec, obj.spec.get("queue") or "default"
    defaults = {"schedulerName": spec.get("schedulerName") or "volcano"}
    defaults |= stated(priorityClassName=spec.get("priorityClassName"))
    volumes = [
        {"name": f"{obj.name}-{n}", "persistentVolumeClaim": {"claimName": claim}}
        for n, volume in enumerate(spec.get("volumes", ()))
        if (claim := volume.get("volumeClaimName"))
    ]

    def replica(task: str, pod: Json, n: int) -> Replica:
        labels = {
            "job-name": obj.name,
            "job-namespace": obj.namespace,
            "queue-name": queue,
            "task-spec": task,
            "task-index": str(n),
        }
        labels = {f"volcano.sh/{key}": value for key, value in labels.items()}
        return Replica(f"{obj.name}-{task}-{n}", labels, spec=pod, gang=obj.name)

    roles, minimums = [], {}
    for number, task in enumerate(spec["tasks"]):
        name, count = task.get("name") or f"default{number}", task.get("replicas", 0)
        pod = extended(defaults | task["template"]["spec"], "volumes", *volumes)
        path, later = ("spec", "tasks", number, "template"), bool(task.get("dependsOn"))
        roles.append(Role(name, path, task["template"], count, partial(replica, name, pod), later))
        minimums[name] = task.get("minAvailable", count)
    group = {
        "minMember": spec.get("minAvailable") or sum(minimums.values()),
        "minTaskMember": minimums,
        "queue": queue,
    } | stated(**{name: spec.get(name) for name in ("priorityClassName", "networkTopology")})
    left_out = not_simulated(
        volumeClaim=any("volumeClaim" in volume for volume in spec.get("volumes", ())),
        partitionPolicy=any("partitionPolicy" in task for task in spec["tasks"]),
    )
    return Plan(roles, group, volcano=True, group_is_certain=True, left_out=left_out)


# The table


@dataclass(frozen=True, slots=True)
class OperatorKind:
    group: str
    kind: str
    versions: tuple[str, ...]
    spec: Outline
    label: str = ""
    """Whose value, on a pod that the operator has made, is the object's name."""
    plan: Callable[[Manifest, Inventory], Plan] | None = None
    """None for a kind that others only refer to."""
    drawn_suffix: bool = False
    """The label's value goes on with random letters."""
    namespaced: bool = True

    @property
    def name(self) -> str:
        """As kubectl spells it. A kind alone would not tell Volcano's Job from Kubernetes'."""
        return f"{self.kind}.{self.group}"


def _table() -> Iterator[OperatorKind]:
    row, job_set, kubeflow = OperatorKind, f"{_JOB_SET}jobset-name", f"{_KUBEFLOW}job-name"
    alpha, ray = ("v1alpha1",), ("v1", "v1alpha1")
    yield row("jobset.x-k8s.io", "JobSet", ("v1alpha2",), fields.JOB_SET, job_set, _job_set)
    yield row(_TRAINER, "TrainJob", alpha, fields.TRAIN_JOB, job_set, _train_job)
    yield row(_TRAINER, "TrainingRuntime", alpha, fields.TRAINING_RUNTIME)
    yield row(_TRAINER, "ClusterTrainingRuntime", alpha, fields.TRAINING_RUNTIME, namespaced=False)
    for kind, field, roles, others in (
        ("PyTorchJob", "pytorchReplicaSpecs", "Master Worker", "elasticPolicy nprocPerNode"),
        ("TFJob", "tfReplicaSpecs", "Chief Master PS Worker Evaluator",
         "successPolicy enableDynamicWorker"),
        ("XGBoostJob", "xgbReplicaSpecs", "Master Worker", ""),
        ("PaddleJob", "paddleReplicaSpecs", "Master Worker", "elasticPolicy"),
        ("JAXJob", "jaxReplicaSpecs", "Worker", ""),
    ):  # fmt: skip
        spec = fields.kubeflow(field, roles, others)
        yield row("kubeflow.org", kind, ("v1",), spec, kubeflow, partial(_kubeflow, field))
    yield row("kubeflow.org", "MPIJob", ("v2beta1", "v1"), fields.MPI_JOB, kubeflow, _mpi_job)
    yield row("ray.io", "RayCluster", ray, fields.RAY_CLUSTER, _RAY_CLUSTER, partial(_ray, ()))
    yield row("ray.io", "RayJob", ray, fields.RAY_JOB, _RAY_CLUSTER, _ray_job, drawn_suffix=True)
    serve = partial(_ray, ("rayClusterConfig",))
    yield row(
        "ray.io", "RayService", ray, fields.RAY_SERVICE, _RAY_CLUSTER, serve, drawn_suffix=True
    )
    sets, lws = "leaderworkerset.x-k8s.io", fields.LEADER_WORKER_SET
    yield row(sets, "LeaderWorkerSet", ("v1",), lws, f"{_LWS}name", _leader_worker_set)
    volcano = "volcano.sh/job-name"
    yield row("batch.volcano.sh", "Job", alpha, fields.VOLCANO_JOB, volcano, _volcano_job)


def _letters(kind: str) -> str:
    """A slip of case or punctuation is told apart. A similar name may be another real kind."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind).lower()))


OPERATOR_KINDS = {each.name: each for each in _table()}
_BY_LETTERS = {(each.group, _letters(each.kind)): each for each in OPERATOR_KINDS.values()}


def named(api_version: str, kind: str) -> OperatorKind | None:
    group, _, version = api_version.rpartition("/")
    found = _BY_LETTERS.get((group, _letters(kind)))
    if found and found.kind != kind:
        raise FieldError(("kind",), f'{quote(kind)} is not a kind; did you mean "{found.kind}"?')
    return found if found and version in found.versions else None
