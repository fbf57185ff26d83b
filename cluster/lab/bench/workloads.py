"""The clusters and pods that are measured. Both schedulers get the very same objects."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.lab.bench.settings import Settings
from cluster.lab.sandbox import devices, objects, openb
from cluster.lab.sandbox.objects import Labels, Object

NODES, PODS = 5000, 4000
NODE_CPU = 32
_DEVICE_NODES, _DEVICES_PER_NODE = 500, 8
_DEVICE_PODS = {"devices": 1000, "selectors": 200, "broad-selectors": 200}
URGENT = objects.priority_class("urgent", 1000)
_NEVER_PREEMPTS = objects.priority_class("patient", 1000, preemptionPolicy="Never")
_DEPLOYMENT_SIZE = 100


@dataclass(frozen=True)
class Workload:
    nodes: list[Object]
    backlog: list[Object] = field(default_factory=list)  # pending when the scheduler starts
    setup: list[Object] = field(default_factory=list)  # created before the backlog
    arrivals: list[Object] = field(default_factory=list)  # created once the scheduler is up
    churn: bool = False
    stuck: int = 0  # timing begins once this many pods are marked Unschedulable

    @property
    def pending(self) -> int:
        pods = (obj for obj in (*self.setup, *self.backlog, *self.arrivals) if obj["kind"] == "Pod")
        return sum("nodeName" not in pod["spec"] for pod in pods)


def fleet(count: int) -> list[Object]:
    return objects.fleet(count, NODE_CPU, "128Gi")


def plain(number: int, labels: Labels | None = None, **spec: object) -> Object:
    pod = objects.pod(f"pod-{number:06}", "100m", "256Mi", labels=labels)
    pod["spec"] |= spec
    return pod


def plain_pods(numbers: range) -> list[Object]:
    return [plain(number) for number in numbers]


def distinct(number: int) -> Object:
    """No two of the first 400,000 ask for the same."""
    return objects.pod(f"pod-{number:06}", f"{100 + number % 400}m", f"{256 + number // 400}Mi")


def resident(name: str, node: Object, cpu: str | int = "100m", memory: str | None = None) -> Object:
    """A pod that is on its node from the start, and goes at once when deleted."""
    where = node["metadata"]["name"]
    return objects.pod(
        name, cpu, memory, scheduler="none", nodeName=where, terminationGracePeriodSeconds=0
    )


def _unlike(nodes: int, pods: int) -> Workload:
    """Distinct pods, on nodes of many sizes that are each up to 80% full in their own way."""
    dice, cluster, residents = random.Random(0), fleet(nodes), []
    for number, node in enumerate(cluster):
        cpu, gibibytes = dice.randint(8, 96), dice.randint(32, 768)
        for amounts in node["status"]["allocatable"], node["status"]["capacity"]:
            amounts |= {"cpu": str(cpu), "memory": f"{gibibytes}Gi"}
        used = f"{dice.randint(1, 800 * cpu)}m", f"{dice.randint(1, 819 * gibibytes)}Mi"
        residents.append(resident(f"resident-{number}", node, *used))
    return Workload(cluster, list(map(distinct, range(pods))), residents)


def _grouped(spec: Callable[[Labels], Object]) -> Callable[[int, int], Workload]:
    """Pods with a rule about their own group, which is no larger than the cluster."""

    def build(nodes: int, pods: int) -> Workload:
        groups = [{"app": f"app-{number // nodes}"} for number in range(pods)]
        backlog = [plain(number, labels, **spec(labels)) for number, labels in enumerate(groups)]
        return Workload(fleet(nodes), backlog)

    return build


def _deployments(nodes: int, pods: int) -> Workload:
    """ReplicaSets and their pods, which are spread by the scheduler's default constraints."""
    replica_sets, backlog = [], []
    for first in range(0, pods, _DEPLOYMENT_SIZE):
        name, count = f"app-{first // _DEPLOYMENT_SIZE}", min(_DEPLOYMENT_SIZE, pods - first)
        replica_sets.append(objects.deployment(objects.pod(name), count) | {"kind": "ReplicaSet"})
        for number in range(first, first + count):
            backlog.append(
                objects.owned(plain(number, {"app": name}), "ReplicaSet", name, "apps/v1")
            )
    return Workload(fleet(nodes), backlog, setup=replica_sets)


def _preemption(nodes: int, pods: int) -> Workload:
    """Every node is full, so each of an eighth as many urgent pods evicts one victim."""
    cluster = fleet(nodes)
    victims = [resident(f"victim-{n}", node, NODE_CPU) for n, node in enumerate(cluster)]
    urgent = [
        objects.pod(f"urgent-{number}", NODE_CPU - 1, priorityClassName="urgent")
        for number in range(max(2, min(nodes, pods // 8)))
    ]
    return Workload(cluster, setup=[URGENT, *victims], arrivals=urgent)


def _churn(nodes: int, pods: int) -> Workload:
    """A quarter as many pods fit nowhere, and come first. Each deletion may wake them."""
    stuck = [
        objects.pod(f"stuck-{number}", NODE_CPU + 1, priorityClassName="patient")
        for number in range(pods // 4)
    ]
    return Workload(fleet(nodes), plain_pods(range(pods)), [_NEVER_PREEMPTS, *stuck], churn=True)


def _devices(nodes: int, pods: int) -> Workload:
    """Each pod has a ResourceClaim of its own, for one GPU."""
    cluster, names = fleet(nodes), [f"pod-{number:06}" for number in range(pods)]
    setup = [*devices.equip(cluster, _DEVICES_PER_NODE), *map(devices.claim, names)]
    return Workload(cluster, [devices.pod(name, name, memory="256Mi") for name in names], setup)


def _selectors(nodes: int, pods: int, operator: str = "==") -> Workload:
    """As `_devices`, but each GPU has a UUID, as real ones do, and each claim names one."""
    workload = _devices(nodes, pods)
    slices = [each for each in workload.setup if each["kind"] == "ResourceSlice"]
    for number, card in enumerate(card for each in slices for card in each["spec"]["devices"]):
        card["attributes"]["uuid"] = {"string": f"GPU-{number}"}
    claims = [each for each in workload.setup if each["kind"] == "ResourceClaim"]
    for number, claim in enumerate(claims):
        selector = f'device.attributes["{devices.DRIVER}"].uuid {operator} "GPU-{number}"'
        claim["spec"]["devices"]["requests"] = [devices.request("gpu", selector)]
    return workload


def _broad_selectors(nodes: int, pods: int) -> Workload:
    """As `_selectors`, but each claim takes any GPU except the one that it names."""
    return _selectors(nodes, pods, "!=")


# Each takes the numbers of nodes and pods.
BASIC: dict[str, Callable[[int, int], Workload]] = {
    "identical": lambda nodes, pods: Workload(fleet(nodes), plain_pods(range(pods))),
    "distinct": lambda nodes, pods: Workload(fleet(nodes), list(map(distinct, range(pods)))),
    "unlike": _unlike,
    "zone-spread": _grouped(lambda app: {"topologySpreadConstraints": [objects.spread(app)]}),
    "host-anti-affinity": _grouped(lambda app: {"affinity": objects.pod_anti_affinity(app)}),
    "zone-affinity": _grouped(lambda app: {"affinity": objects.pod_affinity(app)}),
    "preferred-anti-affinity": _grouped(
        lambda app: {"affinity": objects.pod_anti_affinity(app, weight=100)}
    ),
}
SYNTHETIC = BASIC | {
    "deployments": _deployments,
    "preemption": _preemption,
    "churn": _churn,
    "devices": _devices,
    "selectors": _selectors,
    "broad-selectors": _broad_selectors,
}
NAMES = (*SYNTHETIC, "openb")


def chosen(settings: Settings) -> tuple[str, ...]:
    return settings.workloads or (NAMES if settings.openb else tuple(SYNTHETIC))


def build(name: str, settings: Settings) -> Workload:
    if name == "openb" and settings.openb:
        nodes, pods = openb.read_nodes(settings.openb[0]), openb.read_pods(settings.openb[1])
        return Workload(nodes[: settings.nodes], pods[: settings.pods])
    if name in _DEVICE_PODS:
        return SYNTHETIC[name](settings.nodes or _DEVICE_NODES, settings.pods or _DEVICE_PODS[name])
    return SYNTHETIC[name](settings.nodes or NODES, settings.pods or PODS)
