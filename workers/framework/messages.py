"""The wording of kube-scheduler's FailedScheduling event."""

import re
from collections.abc import Mapping

NO_NODES = "no nodes available to schedule pods"
_PARTICULARS = re.compile(r"For \S+|\d+")


def unavailable(nodes: int, counts: Mapping[str, int]) -> str:
    # Sorted as text, so "10 x" comes before "2 y".
    items = sorted(f"{count} {reason}" for reason, count in counts.items() if count)
    return f"0/{nodes} nodes are available: {', '.join(items)}."


def same_cause(old: str, new: str) -> bool:
    """Whether two refusals of a group differ only in counts, and in the member that they name."""

    def cause(message: str) -> tuple[str, str, str]:
        needs, _, found = message.partition(", and only ")
        return needs, _PARTICULARS.sub("", found), found.partition(" starts by ")[2]

    return cause(old) == cause(new)
