"""NodeDeclaredFeatures: a pod that uses a newer kubelet's feature needs a node that declares it."""

from collections.abc import Iterable

import numpy as np

from workers.model import Pod, ServerVersion, kubernetes_minor
from workers.model.version import DECLARED_FEATURES
from workers.plugins import Filter, Mask, NodeInfo, NodeTable, Objects, Obstacle, Plugin, Rows

Features = tuple[str, ...]
_UPGRADE = 3.0
"""A new kubelet or runtime is a bigger change than most."""


class NodeDeclaredFeatures(Filter[Features]):
    woken_by = (ServerVersion.kind,)
    reason = "node(s) didn't match Pod's required features"
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> Features | None:
        if not pod.spec.node_features:
            return None
        minor = kubernetes_minor(cluster)
        return tuple(f for f in pod.spec.node_features if minor >= DECLARED_FEATURES[f]) or None

    def reject_node(self, input: Features, info: NodeInfo) -> int:
        return not info.node.declared_features.issuperset(input)

    def reject(self, input: Features, table: NodeTable, rows: Rows) -> Mask:
        groups = table.domains("declared features", lambda node: node.declared_features or None)
        lacking = [not (declared and declared.issuperset(input)) for declared in groups.code_of]
        return np.array(lacking, np.bool_).take(groups.codes.take(rows))

    def obstacles(self, input: Features, info: NodeInfo, code: int) -> Iterable[Obstacle]:
        for feature in input:
            if feature not in info.node.declared_features:
                yield Obstacle(
                    f"does not declare the feature {feature}",
                    f"run a kubelet that has {feature} on it",
                    _UPGRADE,
                )


PLUGIN = Plugin("NodeDeclaredFeatures", NodeDeclaredFeatures)
