"""TaintToleration: hard taints reject a node, and PreferNoSchedule taints lower its score."""

from workers.model import Pod, Toleration
from workers.plugins import (
    MAX_SCORE,
    Cluster,
    Filter,
    Ints,
    Mask,
    NodeInfo,
    NodeTable,
    Objects,
    Plugin,
    Rows,
    Score,
    scale_to_max,
)
from workers.plugins.advice.taints import TaintAdvice
from workers.plugins.toolkit import HARD_EFFECTS, Advice, count_untolerated, untolerated

Tolerations = tuple[Toleration, ...]
_SOFT_EFFECTS = ("PreferNoSchedule",)


class TaintFilter(Filter[Tolerations]):
    woken_by = ()
    reason = "node(s) had untolerated taint(s)"
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> Tolerations:
        return pod.spec.tolerations

    def reject_node(self, input: Tolerations, info: NodeInfo) -> int:
        taints = info.node.taints
        return bool(taints and untolerated(taints, input, HARD_EFFECTS))

    def reject(self, input: Tolerations, table: NodeTable, rows: Rows) -> Mask:
        return count_untolerated(table, input, HARD_EFFECTS).take(rows) > 0

    def advise(self, input: Tolerations, cluster: Cluster) -> Advice:
        return TaintAdvice(
            input, lambda taints: untolerated(taints, input, HARD_EFFECTS), cluster.table
        )


class TaintScore(Score[Tolerations]):
    woken_by = ()
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> Tolerations:
        return pod.spec.tolerations

    def score_node(self, input: Tolerations, info: NodeInfo) -> int:
        return len(untolerated(info.node.taints, input, _SOFT_EFFECTS))

    def score(self, input: Tolerations, table: NodeTable, rows: Rows) -> Ints:
        return count_untolerated(table, input, _SOFT_EFFECTS).take(rows)

    def normalize(self, scores: Ints) -> Ints:
        return MAX_SCORE - scale_to_max(scores)


PLUGIN = Plugin("TaintToleration", TaintFilter, TaintScore)
