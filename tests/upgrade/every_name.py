"""Two plugins that use all of release 0.1's plugin API. They must go on working as they are."""

from workers.plugins import (
    MAX_SCORE,
    Args,
    Domains,
    Filter,
    Ints,
    Mask,
    Node,
    NodeInfo,
    NodeTable,
    Objects,
    Obstacle,
    Plugin,
    Pod,
    Rejected,
    Rows,
    Score,
    scale_to_max,
)

ZONE = "topology.kubernetes.io/zone"


class QuietArgs(Args, frozen=True):
    most_pods: int = 6


class FewPods(Filter[int]):
    """In both forms."""

    reason = "node(s) were too busy"

    def prepare(self, pod: Pod, cluster: Objects) -> int | None:
        if "example.com/banned" in pod.annotations:
            raise Rejected("the pod is banned")
        namespace = cluster.get("Namespace", pod.namespace)
        assert namespace is cluster.records("Namespace").get(pod.namespace)
        return None if "tier" in pod.labels else self.args.most_pods

    def reject_node(self, input: int, info: NodeInfo) -> bool:
        return info.pods >= input

    def reject(self, input: int, table: NodeTable, rows: Rows) -> Mask:
        return table.column("Quiet: pods", lambda info: info.pods, table.changes)[rows] >= input

    def obstacles(self, input: int, info: NodeInfo, code: int) -> list[Obstacle]:
        return [Obstacle(f"runs {info.pods} of {input} pods", "move a pod away")]


class Plain(Score[int]):
    """In the per-node form only."""

    def prepare(self, pod: Pod, cluster: Objects) -> int:
        return sum(not node.unschedulable for node in cluster.nodes())

    def score_node(self, input: int, info: NodeInfo) -> int:
        node: Node = info.node
        features = [node.labels, node.annotations, node.taints, node.images, info.ports]
        free_cpus = (node.allocatable.get("cpu", 0) - info.requested.get("cpu", 0)) // 1000
        return (input + free_cpus + len(node.name) + sum(map(len, features))) % MAX_SCORE


class HasZone(Filter[str]):
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> str | None:
        return ZONE if pod.labels.get("tier") == "back" else None

    def reject(self, input: str, table: NodeTable, rows: Rows) -> Mask:
        zones: Domains = table.label(input)
        return zones.codes[rows] == 0

    def reasons(self, input: str, code: int) -> list[str]:
        return [f"node(s) had no label {input}"]


class MostFree(Score[str]):
    """In the vector form only."""

    def prepare(self, pod: Pod, cluster: Objects) -> str:
        return "cpu"

    def score(self, input: str, table: NodeTable, rows: Rows) -> Ints:
        return (table.allocatable(input)[rows] - table.requested(input)[rows]).clip(min=0)

    def normalize(self, scores: Ints) -> Ints:
        return scale_to_max(scores)


QUIET = Plugin("Quiet", filter=FewPods, score=Plain, args=QuietArgs)
ROOMY = Plugin("Roomy", filter=HasZone, score=MostFree)
