"""Why no node fits, in the words of kube-scheduler's FailedScheduling event."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from workers.engine.classes import PodRejection
from workers.engine.filter_runner import Verdict
from workers.framework.messages import unavailable
from workers.state.table import Rows


class NodeRejection(NamedTuple):
    """Nodes that fail the same filter in the same way."""

    plugin: str
    reasons: tuple[str, ...]
    resolvable: bool
    rows: Rows

    @classmethod
    def of(cls, verdict: Verdict, rows: Rows) -> "NodeRejection":
        query, code = verdict
        return cls(query.step.name, verdict.reasons, query.resolvable(code), rows)


class Diagnosis:
    def __init__(self, nodes: int, rejections: list[NodeRejection], message: str = "") -> None:
        self.rejections = rejections
        self.plugins = frozenset(rejection.plugin for rejection in rejections)
        self.message = message or unavailable(nodes, _count_reasons(rejections))
        resolvable = [rejection.rows for rejection in rejections if rejection.resolvable]
        self.resolvable: Rows = np.concatenate([np.zeros(0, np.intp), *resolvable])
        """The rows on which evicting pods might help."""

    @classmethod
    def of_all(cls, rows: Rows, rejection: PodRejection) -> "Diagnosis":
        plugin, reason = rejection.plugin, rejection.message
        message = f"0/{len(rows)} nodes are available: {reason}."
        return cls(len(rows), [NodeRejection(plugin, (reason,), False, rows)], message)


def _count_reasons(rejections: list[NodeRejection]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for rejection in rejections:
        for reason in rejection.reasons:
            counts[reason] += len(rejection.rows)
    return counts
