"""The cluster at one moment, read afresh from the API objects: its pods, gangs and units."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from tests.reference import resources
from tests.reference.objects import annotations, dig, key, labels, name, namespace, terminating
from tests.world import objects
from tests.world.api import merged, seconds
from tests.world.tree import Tree

STUCK_AFTER, WORTH_WAITING = 300, 600


class Pod:
    """The facts of one version of a pod."""

    def __init__(self, obj):
        spec, notes = obj["spec"], annotations(obj)
        self.obj, self.uid = obj, obj["metadata"]["uid"]
        self.key, self.name, self.namespace = key(obj), name(obj), namespace(obj)
        self.labels, self.leaving = labels(obj), terminating(obj)
        self.node = spec.get("nodeName", "")
        self.nominated = dig(obj, "status.nominatedNodeName", "")
        self.priority = spec.get("priority", 0)
        self.asks = {resource: n for resource, n in resources.requests(obj).items() if n}
        if "cards" in self.labels:
            self.asks[objects.CARDS] = int(self.labels["cards"])
        self.owner = next(iter(dig(obj, "metadata.ownerReferences", [])), {})
        self.task = notes.get(objects.TASK, "")
        self.group = None
        if group := self.labels.get(objects.GROUP_LABEL):
            self.group = "PodGroup", group, self.namespace
        elif group := notes.get(objects.GROUP_ANNOTATION):
            self.group = "VolcanoPodGroup", group, self.namespace
        self.topology = notes.get(objects.REQUIRED_TOPOLOGY)
        self.pod_set = (
            self.group,
            notes.get(objects.SET_GROUP) or (self.owner.get("uid"), self.task),
        )
        self.claim = next((c["resourceClaimName"] for c in spec.get("resourceClaims", [])), None)
        self.disk = next((v["persistentVolumeClaim"] for v in spec.get("volumes", [])), None)
        self.created = seconds(obj["metadata"]["creationTimestamp"])
        self.since = seconds(obj["status"]["startTime"]) if self.node else inf
        self.stops_by = seconds(obj["metadata"]["deletionTimestamp"]) if self.leaving else inf
        self.grace = spec["terminationGracePeriodSeconds"]
        self.limit = spec.get("activeDeadlineSeconds") or float(notes.get(objects.RUN_SECONDS, inf))
        self.preemptable = notes.get(objects.PREEMPTABLE) != "false"
        self.ready = {"type": "Ready", "status": "True"} in dig(obj, "status.conditions", [])

    def replacement(self):
        """What its controller would make."""
        metadata = {"name": f"{self.name}'", "uid": f"{self.uid}'", "deletionTimestamp": None}
        return Pod(merged(self.obj, {"metadata": metadata, "spec": {"nodeName": None}}))

    def __repr__(self):
        return self.name


def total(pods):
    found = Counter()
    for pod in pods:
        for resource, amount in pod.asks.items():
            found[resource] += amount
    return found


@dataclass(eq=False)
class Gang:
    group: dict
    priority_class: dict | None
    refused: bool  # its class is missing, or one that pods must have themselves, as none here does
    bound: list = field(default_factory=list)  # none of these is leaving
    pending: list = field(default_factory=list)
    succeeded: list = field(default_factory=list)  # in this run

    @property
    def minimum(self):
        return self.group["spec"]["minMember"]

    @property
    def priority(self):
        if self.priority_class:
            return self.priority_class["value"]
        return min(pod.priority for pod in self.bound + self.pending)

    def need(self, running):
        """How many more members it needs, if these run."""
        started = running + self.succeeded
        tasks = Counter(self.group["spec"].get("minTaskMember", {}))
        lacking = tasks - Counter(pod.task for pod in started)
        return max(self.minimum - len(started), lacking.total())


@dataclass(eq=False)
class Unit:
    pods: list
    need: int
    priority: int
    gang: Gang | None
    bound_since_its_attempt: frozenset = frozenset()

    @property
    def namespace(self):
        return self.pods[0].namespace

    @property
    def is_minimum(self):
        return bool(self.gang and self.gang.need(self.gang.bound))

    @property
    def preempts(self):
        policies = [pod.obj["spec"].get("preemptionPolicy") for pod in self.pods]
        if self.gang and self.gang.priority_class:
            policies.append(self.gang.priority_class.get("preemptionPolicy"))
        return "Never" not in policies

    def __repr__(self):
        return "+".join(pod.name for pod in self.pods)


class View:
    """`holds` gives a node by pod UID. `known` keeps pods' facts from one view to the next."""

    # What only the judge's memory can tell. It fills these in.
    shares = supply = seniority = starts_by = let_in = {}  # noqa: RUF012
    min_run = 0
    replacements = frozenset()  # the pods for which a move holds room

    def __init__(self, api, holds, known):
        self.api, self._known = api, known
        self.nodes = {name(node): node for node in api.all("Node")}
        self.pods = {key(obj): self._read(obj) for obj in api.all("Pod")}
        self.bound = [pod for pod in self.pods.values() if pod.node]
        self.pending = [pod for pod in self.pods.values() if not pod.node]
        self.leaving = {pod for pod in self.bound if pod.leaving}
        self.holds = {pod: holds[pod.uid] for pod in self.pending if pod.uid in holds}
        self._queues = {}
        self.quotas = {
            namespace(quota): {
                bound: dict(resources.whole_units(resources.amounts(quota["spec"].get(bound, {}))))
                for bound in ("min", "max")
            }
            for quota in api.all("ElasticQuota")
        }

    def _read(self, obj):
        version = obj["metadata"]["resourceVersion"]
        if version not in self._known:
            self._known[version] = Pod(obj)
        return self._known[version]

    @cached_property
    def tree(self):
        queues = self.api.all("Queue")
        versions = tuple(queue["metadata"]["resourceVersion"] for queue in queues)
        if versions not in self._known:
            self._known[versions] = Tree(queues)
        return self._known[versions]

    def queue(self, pod):
        if pod not in self._queues:
            counts = self.tree.objects and pod.namespace not in self.quotas
            self._queues[pod] = self.tree.queue_of(pod, self.api) if counts else None
        return self._queues[pod]

    def is_refused(self, pod):
        counts = self.tree.objects and pod.namespace not in self.quotas
        return counts and self.tree.refuses(pod, self.api)

    def account(self, pod):
        """Its quota or its queue, if it has one."""
        if pod.namespace in self.quotas:
            return "quota", pod.namespace
        return self.queue(pod) and ("queue", self.queue(pod))

    def share_a_limit(self, pod, other):
        """Whether what one uses can count against the other, wherever they run."""
        kinds = [account and account[0] for account in map(self.account, (pod, other))]
        return kinds == ["quota"] * 2 or (kinds == ["queue"] * 2 and bool(self.tree.bounded))

    def counts_against(self, pod, other):
        """Also a pod of no queue does, where a guarantee makes the cluster's size a limit."""
        takes_supply = not self.queue(pod) and self.queue(other) and self.tree.guaranteed
        return bool(takes_supply) or self.share_a_limit(pod, other)

    def is_stuck(self, pod):
        return pod.stops_by + STUCK_AFTER < self.api.now

    def is_worth_waiting_for(self, pod):
        return not self.is_stuck(pod) and pod.stops_by <= self.api.now + WORTH_WAITING

    @cached_property
    def kept(self):
        """The holds of units that have waited long, and evict nobody."""
        holds = self.holds.items()
        return {pod: node for pod, node in holds if not (pod.nominated or pod in self.replacements)}

    def ends_in_time(self, pods, holder):
        """Whether the pods, if they start now, leave before the holder was told that it starts."""
        ends = self.api.now + max(pod.limit + pod.grace for pod in pods)
        return ends <= self.starts_by.get(holder.uid, 0)

    @cached_property
    def room(self):
        room = {name: resources.allocatable(node) for name, node in self.nodes.items()}
        for offer in self.api.all("ResourceSlice"):
            room[name(offer)][objects.CARDS] = len(offer["spec"]["devices"])
        return room

    @cached_property
    def deserted(self):
        """The allocated claims whose pods have gone."""
        used = {(pod.namespace, pod.claim) for pod in self.pods.values()}
        claims = (c for c in self.api.all("ResourceClaim") if dig(c, "status.reservedFor"))
        return [claim for claim in claims if (namespace(claim), name(claim)) not in used]

    @cached_property
    def gangs(self):
        gangs = {}
        for pod in self.pods.values():
            if pod.group and not pod.leaving:
                if pod.group not in gangs:
                    group = self.api.get(*pod.group)
                    wanted = dig(group, "spec.priorityClassName")
                    named = self.api.get("PriorityClass", wanted)
                    refused = self._is_guarded(named, pod) if named else bool(wanted)
                    gangs[pod.group] = Gang(group, named, refused)
                (gangs[pod.group].bound if pod.node else gangs[pod.group].pending).append(pod)
        for pod in map(self._read, self.api.all("SucceededPod")):
            if gang := gangs.get(pod.group):
                state = pod.obj["status"]["containerStatuses"][0]["state"]
                beside = any(
                    p.since < seconds(state["terminated"]["finishedAt"]) for p in gang.bound
                )
                owners = [p.owner for p in gang.bound + gang.pending if p.owner]
                if beside or pod.owner in owners:
                    gang.succeeded.append(pod)
        return gangs

    def _is_guarded(self, priority_class, pod):
        quotas = [q for q in self.api.all("ResourceQuota") if namespace(q) == pod.namespace]
        scopes = [s for q in quotas for s in dig(q, "spec.scopeSelector.matchExpressions", [])]
        named = name(priority_class)
        return named.startswith("system-") or any(named in scope["values"] for scope in scopes)

    def priority(self, pod):
        gang = self.gangs.get(pod.group)
        return gang.priority if gang else pod.priority

    @cached_property
    def units(self):
        """By pod. A pod of a gang that is refused, or has too few members, is in none."""
        units = {}
        for pod in self.pending:
            gang = self.gangs.get(pod.group)
            if gang and gang.refused:
                continue
            if not (gang and gang.need(gang.bound)):
                units[pod] = Unit([pod], 1, self.priority(pod), gang)
            elif pod not in units and not gang.need(gang.bound + gang.pending):
                unit = Unit(gang.pending, gang.need(gang.bound), gang.priority, gang)
                units |= dict.fromkeys(gang.pending, unit)
        return units

    def is_alive(self, node):
        return node in self.nodes and not dig(self.nodes[node], "spec.taints")

    def others_holds(self, unit):
        return {pod: node for pod, node in self.holds.items() if pod not in unit.pods}
