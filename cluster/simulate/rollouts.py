"""Which of a workload's running pods a changed template replaces.

Where the input holds the template that a pod was made from, the two templates are compared, as
the controllers do. Otherwise only the pod is there to judge by, with all that was added to it.
"""

from dataclasses import replace
from typing import Any

from cluster.simulate.admission import Admission
from cluster.simulate.objects import Inventory, Json, Manifest, dig
from workers.model import Pod, parse_quantity

_REVISION = "deployment.kubernetes.io/revision"
# What the API server fills in, wherever in a template the field is.
_DEFAULTS = {
    "dnsPolicy": "ClusterFirst",
    "schedulerName": "default-scheduler",
    "terminationGracePeriodSeconds": 30,
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
    "protocol": "TCP",
    "scheme": "HTTP",
    "path": "/",
    "timeoutSeconds": 1,
    "periodSeconds": 10,
    "successThreshold": 1,
    "failureThreshold": 3,
    "apiVersion": "v1",
    "divisor": "0",
    "defaultMode": 0o644,
    "expirationSeconds": 3600,
    "volumeMode": "Filesystem",
}
# Set by the cluster or by kubectl, and kept when a manifest leaves them out.
_NOT_COMPARED = {
    "imagePullPolicy",
    "creationTimestamp",
    "managedFields",
    "kubectl.kubernetes.io/restartedAt",
    "pod-template-hash",
    "job-name",
    "controller-uid",
    "batch.kubernetes.io/job-name",
    "batch.kubernetes.io/controller-uid",
}
_TEXT_MAPS = (
    "labels", "annotations", "nodeSelector", "matchLabels",
    "volumeAttributes", "options", "userAnnotations",
)  # fmt: skip
_QUANTITY_MAPS = ("requests", "limits", "overhead")
# Any other empty mapping is stored as written, so even adding `affinity: {}` starts a rollout.
_EMPTY_IS_ABSENT = (
    *_TEXT_MAPS,
    *_QUANTITY_MAPS,
    "metadata",
    "resources",
    "securityContext",
    "emptyDir",
    "preference",
)


class Rollouts:
    def __init__(self, inventory: Inventory, admission: Admission) -> None:
        self._admission = admission
        self._replica_sets: dict[tuple[str, str], dict[str, Manifest]] = {}
        for replica_set in inventory.all("ReplicaSet"):
            kind, name = replica_set.controller or ("", "")
            if kind == "Deployment":
                siblings = self._replica_sets.setdefault((replica_set.namespace, name), {})
                siblings[replica_set.name] = replica_set

    def outdated(self, workload: Manifest, pods: list[Manifest]) -> list[Manifest]:
        """The pods that the workload's controller would delete and make anew."""
        pods = [pod for pod in pods if _rolls(workload, pod)]
        if not pods or workload.origin.document is None:  # nobody has edited a live object
            return []
        wanted = normalized(workload.spec["template"])
        siblings = self._replica_sets.get((workload.namespace, workload.name), {})
        is_current = {
            name: normalized(replica_set.spec["template"]) == wanted
            for name, replica_set in siblings.items()
            if workload.kind == "Deployment"
        }
        revision = workload.annotations.get(_REVISION)
        if workload.stored and any(
            current and siblings[name].annotations.get(_REVISION) == revision
            for name, current in is_current.items()
        ):
            return []  # not edited; if a rollout is under way, its old pods still hold their room
        before = workload.applied_over
        is_unchanged = before is not None and normalized(before.spec["template"]) == wanted

        def is_up_to_date(pod: Manifest) -> bool:
            _, owner = pod.controller or ("", "")
            if owner in is_current:
                return is_current[owner]
            if before is not None:
                return is_unchanged
            return self._could_be_made_from(workload, pod)

        return [pod for pod in pods if not is_up_to_date(pod)]

    def is_new_run(self, job: Manifest, pods: list[Manifest]) -> bool:
        """A Job's template cannot be changed, so another template means another Job."""
        if before := job.applied_over:
            return normalized(before.spec["template"]) != normalized(job.spec["template"])
        return not job.stored and not all(self._could_be_made_from(job, pod) for pod in pods)

    def _could_be_made_from(self, workload: Manifest, pod: Manifest) -> bool:
        template = workload.spec["template"]
        wanted, actual = template["spec"], pod.spec
        if workload.kind == "DaemonSet":  # its controller rewrites the node affinity
            wanted, actual = _without_node_affinity(wanted), _without_node_affinity(actual)
        labels = dig(template, "metadata", "labels") or {}
        if not labels.items() <= pod.labels.items() or not _covers(_bare(actual), _bare(wanted)):
            return False
        if workload.stored:
            return True  # from a dump: what more the pod has is likely a webhook's
        metadata = {"name": pod.name, "namespace": pod.namespace, "labels": pod.labels}
        origin = replace(workload.origin, prefix=("spec", "template"))
        fresh = self._admission.admit(
            Manifest("Pod", {"metadata": metadata, "spec": wanted}, origin)
        )
        return _placement(fresh) == _placement(pod.with_body(pod.body | {"spec": actual}))


def begins_with_surge(workload: Manifest) -> bool:
    """Whether no old pod goes until a new one runs, as by default with under four replicas."""
    strategy, replicas = workload.spec.get("strategy") or {}, workload.spec.get("replicas", 1)
    if workload.kind != "Deployment" or strategy.get("type") == "Recreate" or not replicas:
        return False
    unavailable, surge = (
        workload.share(replicas, "strategy", "rollingUpdate", field, default="25%")
        for field in ("maxUnavailable", "maxSurge")
    )
    # The first is rounded down, and the second up. If both are 0, one pod may be unavailable.
    return unavailable < 1 and surge > 0


def normalized(template: Json) -> object:
    """A template in the one form that it has both as written and as the API server stores it."""
    spec = dict(template["spec"])
    if spec.get("restartPolicy") == "Always":  # not a default for an init container
        del spec["restartPolicy"]
    if alias := spec.pop("serviceAccount", None):
        spec.setdefault("serviceAccountName", alias)
    return _bare(template | {"spec": spec})


def _bare(value: Any) -> Any:
    """Without defaults and empty values, and with quantities as numbers."""
    if isinstance(value, list):
        return [_bare(item) for item in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for field, item in value.items():
        if field in _NOT_COMPARED or item == _DEFAULTS.get(field):
            continue
        if field in _TEXT_MAPS and isinstance(item, dict):  # DNS options are a list
            bare: Any = {key: text for key, text in item.items() if key not in _NOT_COMPARED}
        elif field in _QUANTITY_MAPS:
            bare = {name: parse_quantity(amount) for name, amount in item.items()}
        elif field in ("sizeLimit", "divisor"):
            bare = parse_quantity(item)
        else:
            bare = _bare(item)
        if bare or (bare == {} and field not in _EMPTY_IS_ABSENT):
            result[field] = bare
    return result


def _rolls(workload: Manifest, pod: Manifest) -> bool:
    """Whether a change of template reaches this pod at all."""
    if workload.kind not in ("Deployment", "StatefulSet", "DaemonSet"):
        return False
    strategy = workload.spec.get("updateStrategy") or {}
    if workload.spec.get("paused") or strategy.get("type") == "OnDelete":
        return False
    partition = dig(strategy, "rollingUpdate", "partition") or 0
    first = dig(workload.spec, "ordinals", "start") or 0
    ordinal = pod.name.rpartition("-")[2]
    return not (partition and ordinal.isdecimal() and int(ordinal) < first + partition)


def _without_node_affinity(spec: Json) -> Json:
    return spec | {"affinity": spec.get("affinity", {}) | {"nodeAffinity": {}}}


def _placement(pod: Manifest) -> tuple[object, ...]:
    """What a pod is placed by, less the tolerations that Kubernetes gives it."""
    spec = pod.record(Pod).spec
    return (
        spec.requests,
        spec.node_selector,
        spec.node_affinity,
        spec.affinity_terms,
        spec.spread,
        spec.host_ports,
        sorted(spec.images),
        {t for t in spec.tolerations if not t.key.startswith("node.kubernetes.io/")},
        pod.spec.get("runtimeClassName", ""),
        pod.spec.get("priority", 0),
    )


def _covers(actual: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        actual = actual if isinstance(actual, dict) else {}
        return all(_covers(actual.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        actual = actual if isinstance(actual, list) else []
        return all(any(_covers(have, want) for have in actual) for want in wanted)
    return bool(actual == wanted)
