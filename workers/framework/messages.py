"""The wording of kube-scheduler's FailedScheduling event."""

import re
from collections.abc import Mapping

NO_NODES = "no nodes available to schedule pods"
_LONGEST_CAUSE = 300
_NODE_COUNTS = re.compile(r"(?:^|(?<=, ))\d+ (?:node\(s\) )?")
_AVAILABLE = " nodes are available: "
_PARTICULARS = re.compile(r"For \S+|\d+")


def unavailable(nodes: int, counts: Mapping[str, int]) -> str:
    # Sorted as text, so "10 x" comes before "2 y".
    items = sorted(f"{count} {reason}" for reason, count in counts.items() if count)
    return f"0/{nodes} nodes are available: {', '.join(items)}."


def without_counts(message: str) -> str:
    """The filters' reasons alone, without the counts of nodes, which differ from try to try."""
    # They end in a full stop. Notes without one follow, and then preemption's.
    head = message.partition(" preemption: ")[0]
    if head.startswith("0/") and not head.endswith("."):
        head = head.rsplit(". ", 1)[0]
    before, available, listed = head.partition(_AVAILABLE)
    if listed[:1].isdigit():  # or else one reason stands for all nodes, and its numbers are its own
        listed = _NODE_COUNTS.sub("", listed)
    is_for_one = available and before.startswith("0/")
    reasons = (listed if is_for_one else before + available + listed).rstrip(".")
    return (reasons[:1].upper() + reasons[1:])[:_LONGEST_CAUSE]


def same_cause(old: str, new: str) -> bool:
    """Whether two refusals of a group differ only in counts, and in the member that they name."""

    def cause(message: str) -> tuple[str, str, str]:
        needs, _, found = message.partition(", and only ")
        return needs, _PARTICULARS.sub("", found), found.partition(" starts by ")[2]

    return cause(old) == cause(new)
