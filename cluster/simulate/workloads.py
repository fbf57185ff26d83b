"""The pods that workload controllers would create, beyond those that already exist.

The result is the state after any rollout, and with one run of each CronJob that is written.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice

import msgspec

from cluster.simulate import cron_jobs, nodes, suspension
from cluster.simulate.admission import Admission, tolerating
from cluster.simulate.objects import AUTOSCALER, KINDS, Inventory, Json, Manifest, dig, merged
from cluster.simulate.operators import expansion
from cluster.simulate.rollouts import Rollouts, begins_with_surge
from workers.config.errors import FieldError, FieldPath, InputError
from workers.model import Node, Pod, parse_selector
from workers.model.membership import gang_size

MAX_NEW_PODS = 150_000
MAX_NEW_BYTES = 512 * 2**20

_HASH = "pod-template-hash"
_DAEMON_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": effect}
    for effect, names in (
        ("NoExecute", ("not-ready", "unreachable")),
        ("NoSchedule", ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")),
    )
    for name in names
]
_HOST_NETWORK_TOLERATION = {
    "key": "node.kubernetes.io/network-unavailable",
    "operator": "Exists",
    "effect": "NoSchedule",
}


class Controllers:
    def __init__(
        self, inventory: Inventory, admission: Admission, surging: Collection[str]
    ) -> None:
        self._surging = surging
        self._inventory = inventory
        self._admission = admission
        self._rollouts = Rollouts(inventory, admission)
        self._rolled_out: set[tuple[str, str]] = set()
        self._new_pods = 0
        self._new_bytes = 0

    def create(self, pod: Manifest) -> None:
        self._spend(pod, 1, pod.spec, ())
        self._inventory.put(pod)

    def run(self) -> None:
        cron_jobs.start(self._inventory)
        _scale_to_minimums(self._inventory)
        # Every count is checked before the first pod is built, so a refusal is quick.
        plans: list[tuple[Manifest, Iterator[Manifest]]] = []
        for operated, role, pods in expansion.expand(self._inventory):
            self._spend(operated, role.count, role.template, ("spec",))
            plans.append((operated, pods))
        owned: dict[tuple[str, str, str], list[Manifest]] = defaultdict(list)
        for pod in self._inventory.all("Pod"):
            if (owner := self._workload_of(pod)) and not pod.terminating:
                owned[pod.namespace, *owner].append(pod)
        controllers = {
            "ReplicaSet": self._replicas,  # before the Deployments, which add ReplicaSets
            "ReplicationController": self._replicas,
            "Deployment": self._deployment,
            "Job": self._job,
            "StatefulSet": self._stateful_set,
            "DaemonSet": self._daemon_set,
        }
        for kind, controller in controllers.items():
            for workload in filter(self._is_active, self._inventory.all(kind)):
                existing = owned[workload.namespace, kind, workload.name]
                if kind == "Deployment" and workload.key in self._surging:
                    plans.append((workload, self._surge(workload, existing)))
                else:
                    plans.append(
                        (workload, controller(workload, self._current(workload, existing)))
                    )
        for workload, pods in plans:
            try:
                for pod in pods:
                    while pod.key in self._inventory["Pod"]:
                        pod = pod.updated(metadata={"name": f"{pod.name}-x"})
                    self._inventory.put(self._admission.admit(pod))
            except InputError as error:
                if not workload.stored or (workload.kind, workload.key) in self._rolled_out:
                    raise
                reason = f"its missing pods are left out: {error}"
                self._inventory.cannot_check(workload.kind, workload.origin, reason)

    def _workload_of(self, pod: Manifest) -> tuple[str, str] | None:
        """The pod's controller, or the Deployment above it if the input has that."""
        owner = pod.controller
        if owner is None or owner[0] != "ReplicaSet":
            return owner
        if replica_set := self._inventory["ReplicaSet"].get(f"{pod.namespace}/{owner[1]}"):
            kind, name = replica_set.controller or ("", "")
        else:
            kind, name = "Deployment", owner[1].rpartition("-")[0]
        known = kind == "Deployment" and f"{pod.namespace}/{name}" in self._inventory[kind]
        return (kind, name) if known else owner

    def _is_active(self, workload: Manifest) -> bool:
        kind, name = workload.controller or ("", "")
        if kind == "Deployment" and f"{workload.namespace}/{name}" in self._inventory[kind]:
            return False
        return not workload.terminating

    def _current(self, workload: Manifest, pods: list[Manifest]) -> list[Manifest]:
        """The workload's pods that stay. Pending and young ones come last, to be dropped first."""
        if not workload.stored:
            _check_selector(workload)
        if outdated := self._rollouts.outdated(workload, pods):
            self._rolled_out.add((workload.kind, workload.key))
            self._inventory.note(
                f"{workload.origin}: a changed template replaces {len(outdated)} of its pods"
            )
            if begins_with_surge(workload) and any(pod.spec.get("nodeName") for pod in outdated):
                self._inventory.surges[workload.key] = ""
            for pod in outdated:
                self._inventory.remove(pod)
            pods = [pod for pod in pods if pod.key in self._inventory["Pod"]]
        return sorted(
            pods,
            key=lambda p: (not p.spec.get("nodeName"), p.metadata.get("creationTimestamp") or ""),
        )

    def _drop(self, workload: Manifest, surplus: list[Manifest]) -> None:
        # A dump may catch a rollout with more pods than replicas, and they hold their room.
        if surplus and not workload.stored:
            self._inventory.note(f"{workload.origin}: no longer wants {len(surplus)} of its pods")
            for pod in surplus:
                self._inventory.remove(pod)

    def _spend(self, owner: Manifest, pods: int, template: Json, path: FieldPath) -> None:
        self._new_pods += pods
        self._new_bytes += pods * len(msgspec.json.encode(template))
        if self._new_pods > MAX_NEW_PODS:
            problem = (
                f"makes {self._new_pods:,} new pods in all, past the limit of {MAX_NEW_PODS:,}"
            )
        elif self._new_bytes > MAX_NEW_BYTES:
            problem = f"its pods take the new ones past the limit of {MAX_NEW_BYTES // 2**20} MiB"
        else:
            return
        raise owner.origin.error(FieldError(path, problem))

    def _free_names(self, workload: Manifest, wanted: int, field: str) -> Iterator[str]:
        wanted = max(0, wanted)
        self._spend(workload, wanted, workload.spec["template"], ("spec", field))
        names = (f"{workload.name}-{number}" for number in count(1))
        taken = self._inventory["Pod"]
        # A StatefulSet of the same name needs its ordinals.
        if workload.key in self._inventory["StatefulSet"]:
            names = (f"{workload.name}-r{number}" for number in count(1))
        return islice((n for n in names if f"{workload.namespace}/{n}" not in taken), wanted)

    def _replicas(
        self, workload: Manifest, pods: list[Manifest], owner: Manifest | None = None
    ) -> Iterator[Manifest]:
        replicas = workload.spec.get("replicas", 1)
        self._drop(workload, pods[replicas:])
        names = self._free_names(workload, replicas - len(pods), "replicas")
        return (_pod(owner or workload, name) for name in names)

    def _deployment(self, workload: Manifest, pods: list[Manifest]) -> Iterator[Manifest]:
        """Default spreading and matchLabelKeys both see a Deployment through its ReplicaSet."""
        spec = workload.spec
        newest = max(pods, key=lambda p: p.metadata.get("creationTimestamp") or "", default=None)
        label = {_HASH: (newest and newest.labels.get(_HASH)) or _digest(spec["template"])}
        template = merged(spec["template"], metadata={"labels": _labels(workload) | label})
        selector = spec.get("selector") or {"matchLabels": _labels(workload)}
        body = {
            "metadata": {
                "name": f"{workload.name}-{label[_HASH]}",
                "namespace": workload.namespace,
                "ownerReferences": [reference(workload)],
            },
            "spec": {"selector": merged(selector, matchLabels=label), "template": template},
        }
        replica_set = Manifest("ReplicaSet", body, workload.origin)
        self._inventory["ReplicaSet"].setdefault(replica_set.key, replica_set)
        return self._replicas(workload, pods, replica_set)

    def _surge(self, workload: Manifest, old: list[Manifest]) -> Iterator[Manifest]:
        running = [pod for pod in old if pod.spec.get("nodeName")]
        waiting = [pod for pod in old if not pod.spec.get("nodeName")]
        self._drop(workload, waiting + running[workload.spec.get("replicas", 1) :])
        [first] = self._deployment(workload.updated(spec={"replicas": 1}), [])
        self._inventory.surges[workload.key] = first.key
        return iter([first])

    def _job(self, workload: Manifest, pods: list[Manifest]) -> Iterator[Manifest]:
        spec, status = workload.spec, workload.status
        if self._rollouts.is_new_run(workload, pods):
            self._inventory.note(f"{workload.origin}: a changed Job is taken to be created anew")
            self._drop(workload, pods)
            pods, status = [], {}
        wanted, succeeded = spec.get("parallelism", 1), status.get("succeeded", 0)
        if "completions" in spec:
            wanted = min(wanted, spec["completions"] - succeeded)
        finished = cron_jobs.is_finished(status) or (succeeded and "completions" not in spec)
        suspended = spec.get("suspend", False)
        if finished or not suspension.runs(workload, self._inventory, suspended=suspended):
            wanted = 0
        elif not pods:
            workload = suspension.as_admitted(workload, wanted, self._inventory)
        self._drop(workload, pods[max(0, wanted) :])
        uid = reference(workload)["uid"].replace("/", ".")
        labels = {
            f"{prefix}{key}": value
            for prefix in ("", "batch.kubernetes.io/")
            for key, value in (("job-name", workload.name), ("controller-uid", uid))
            if not spec.get("manualSelector")
        }
        indexed = spec.get("completionMode") == "Indexed"
        index_label = "batch.kubernetes.io/job-completion-index"
        names = self._free_names(workload, wanted - len(pods), "parallelism")
        return (
            _pod(workload, name, labels | ({index_label: str(index)} if indexed else {}))
            for index, name in enumerate(names, succeeded + len(pods))
        )

    def _stateful_set(self, workload: Manifest, pods: list[Manifest]) -> Iterator[Manifest]:
        start, replicas = (
            dig(workload.spec, "ordinals", "start") or 0,
            workload.spec.get("replicas", 1),
        )
        self._spend(workload, max(0, replicas - len(pods)), workload.spec, ("spec", "replicas"))
        ordinals = {f"{workload.name}-{n}": n for n in range(start, start + replicas)}
        self._drop(workload, [pod for pod in pods if pod.name not in ordinals])
        revision = next(
            (pod.labels.get("controller-revision-hash") for pod in reversed(pods)), None
        ) or _digest(workload.spec["template"])
        missing = (
            self._member(workload, name, ordinal, revision)
            for name, ordinal in ordinals.items()
            if f"{workload.namespace}/{name}" not in self._inventory["Pod"]
        )
        # One that makes a pod only once the last one runs never completes a gang.
        size = gang_size(dig(workload.spec, "template", "metadata", "annotations") or {})
        in_turn = workload.spec.get("podManagementPolicy") != "Parallel"
        return islice(missing, 1 if in_turn and size > len(pods) + 1 else None)

    def _member(self, workload: Manifest, name: str, ordinal: int, revision: str) -> Manifest:
        labels = {
            "statefulset.kubernetes.io/pod-name": name,
            "apps.kubernetes.io/pod-index": str(ordinal),
            "controller-revision-hash": revision,
        }
        pod = _pod(workload, name, labels)
        volumes = {volume["name"]: volume for volume in pod.spec.get("volumes", ())}
        for index, template in enumerate(workload.spec.get("volumeClaimTemplates", ())):
            origin = replace(workload.origin, prefix=("spec", "volumeClaimTemplates", index))
            if not (volume := dig(template, "metadata", "name")):
                raise origin.error(FieldError(("metadata", "name"), "is required"))
            metadata = template["metadata"] | {
                "name": f"{volume}-{name}",
                "namespace": pod.namespace,
            }
            body = {"metadata": metadata, "spec": template["spec"]}
            claim = Manifest("PersistentVolumeClaim", body, origin)
            self._inventory[claim.kind].setdefault(claim.key, claim)
            volumes[volume] = {"name": volume, "persistentVolumeClaim": {"claimName": claim.name}}
        return pod.updated(spec={"volumes": list(volumes.values())})

    def _daemon_set(self, workload: Manifest, pods: list[Manifest]) -> Iterator[Manifest]:
        model = _pod(workload, workload.name)
        host_network = [_HOST_NETWORK_TOLERATION] if model.spec.get("hostNetwork") else []
        spec = tolerating(model.spec, _DAEMON_TOLERATIONS + host_network)
        rules = model.updated(spec=spec).record(Pod).spec
        served = {pod.spec.get("nodeName") or nodes.pinned_node(pod) for pod in pods}
        unserved = [
            node.name
            for node in self._nodes
            if node.name not in served
            and spec.get("nodeName", "") in ("", node.name)
            and rules.selects(node)
            and all(
                t.effect == "PreferNoSchedule" or t.tolerated_by(rules.tolerations)
                for t in node.taints
            )
        ]
        if not unserved and not pods and not workload.stored:
            self._inventory.note(f"{workload.origin}: no node suits it, so it makes no pods")
        self._spend(workload, len(unserved), spec, ("spec", "template"))
        return (
            _pod(workload, f"{workload.name}-{node}").updated(spec=_pinned(spec, node))
            for node in unserved
        )

    @cached_property
    def _nodes(self) -> list[Node]:
        return [node.record(Node) for node in self._inventory.all("Node")]


def _scale_to_minimums(inventory: Inventory) -> None:
    """A chart with an autoscaler leaves `replicas` out, which would mean one pod."""
    for autoscaler in inventory.all(AUTOSCALER):
        kind, name = (dig(autoscaler.spec, "scaleTargetRef", field) for field in ("kind", "name"))
        if kind not in ("Deployment", "StatefulSet", "ReplicaSet", "ReplicationController"):
            continue
        target = inventory[kind].get(f"{autoscaler.namespace}/{name}")
        least = autoscaler.spec.get("minReplicas", 1)
        if target and 0 < target.spec.get("replicas", 1) < least:  # 0 turns the autoscaler off
            inventory.put(target.updated(spec={"replicas": least}))


def reference(owner: Manifest) -> Json:
    return {
        "apiVersion": KINDS[owner.kind].api_version,
        "kind": owner.kind,
        "name": owner.name,
        "uid": owner.metadata.get("uid") or owner.key,
        "controller": True,
    }


def _labels(workload: Manifest) -> dict[str, str]:
    return dig(workload.spec, "template", "metadata", "labels") or {}


def _digest(template: Json) -> str:
    return hashlib.sha256(msgspec.json.encode(template, order="sorted")).hexdigest()[:10]


def _pod(owner: Manifest, name: str, labels: dict[str, str] | None = None) -> Manifest:
    template = owner.spec["template"]
    metadata = {
        "name": name,
        "namespace": owner.namespace,
        "labels": (labels or {}) | _labels(owner),
        "annotations": dig(template, "metadata", "annotations") or {},
        "ownerReferences": [reference(owner)],
    }
    origin = replace(owner.origin, prefix=(*owner.origin.prefix, "spec", "template"))
    return Manifest("Pod", {"metadata": metadata, "spec": template["spec"]}, origin)


def _pinned(spec: Json, node: str) -> Json:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return spec | {"affinity": merged(spec.get("affinity", {}), nodeAffinity=required)}


def _check_selector(workload: Manifest) -> None:
    if not (selector := workload.spec.get("selector")) or workload.kind == "Job":
        return
    if workload.kind == "ReplicationController":
        selector = {"matchLabels": selector}
    if not parse_selector(selector).matches(_labels(workload)):
        fault = FieldError(("spec", "template", "metadata", "labels"), "do not match spec.selector")
        raise workload.origin.error(fault)
