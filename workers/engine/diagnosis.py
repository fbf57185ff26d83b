"""Why no node fits, in the words of kube-scheduler's FailedScheduling event."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from workers.engine.judge import Verdict
from workers.state.table import Rows

NO_NODES = "no nodes available to schedule pods"


class Rejection(NamedTuple):
    """Nodes that fail the same filter in the same way."""

    plugin: str
    reasons: tuple[str, ...]
    resolvable: bool
    rows: Rows

    @classmethod
    def of(cls, verdict: Verdict, rows: Rows) -> "Rejection":
        query, code = verdict
        return cls(query.step.name, query.reasons(code), query.resolvable(code), rows)


class Diagnosis:
    def __init__(self, nodes: int, rejections: list[Rejection], message: str = "") -> None:
        self.rejections = rejections
        self.plugins = frozenset(rejection.plugin for rejection in rejections)
        self.message = message or unavailable(nodes, _count_reasons(rejections))
        resolvable = [rejection.rows for rejection in rejections if rejection.resolvable]
        self.resolvable: Rows = np.concatenate([np.zeros(0, np.intp), *resolvable])
        """The rows on which evicting pods might help."""

    @classmethod
    def of_all(cls, rows: Rows, plugin: str, reason: str) -> "Diagnosis":
        message = f"0/{len(rows)} nodes are available: {reason}."
        return cls(len(rows), [Rejection(plugin, (reason,), False, rows)], message)


def _count_reasons(rejections: list[Rejection]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for rejection in rejections:
        for reason in rejection.reasons:
            counts[reason] += len(rejection.rows)
    return counts


def unavailable(nodes: int, counts: Counter[str]) -> str:
    # Sorted as text, so "10 x" comes before "2 y".
    items = sorted(f"{count} {reason}" for reason, count in counts.items() if count)
    return f"0/{nodes} nodes are available: {', '.join(items)}."


def is_ruled_out(message: str) -> bool:
    """Whether the message gives one reason for the whole pod, rather than counts of nodes."""
    return not message.partition(": ")[2][:1].isdigit()
