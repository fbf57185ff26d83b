"""The wording of kube-scheduler's FailedScheduling event."""

from collections.abc import Mapping

NO_NODES = "no nodes available to schedule pods"


def unavailable(nodes: int, counts: Mapping[str, int]) -> str:
    # Sorted as text, so "10 x" comes before "2 y".
    items = sorted(f"{count} {reason}" for reason, count in counts.items() if count)
    return f"0/{nodes} nodes are available: {', '.join(items)}."
