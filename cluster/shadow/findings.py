"""What a shadow run found. These are the keys of its JSON."""

from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct, field


class Difference(Struct, kw_only=True):
    pod: str
    theirs: str
    ours: str | None
    """None if Berth would have left the pod Pending."""
    rule: str = ""
    """The filter that their node fails, if one does."""
    their_scores: Mapping[str, int] = field(default_factory=dict)
    our_scores: Mapping[str, int] = field(default_factory=dict)
    points: float = 0
    """By how much their node's weighted mean score, from 0 to 100, is lower."""
    sampling: bool = False
    """Scoring only a sample of the nodes, as kube-scheduler does by default, would explain it."""


class WouldPlace(Struct):
    pod: str
    node: str
    their_message: str


class Unsupported(Struct):
    pod: str
    reason: str


class SamplingCost(Struct):
    binds: int = 0
    mean_points: float = 0
    worst_points: float = 0


class Findings(Struct, kw_only=True):
    server: str = ""
    configuration: str = ""
    """The file that Berth judged by. Empty for the default profile."""
    started: datetime | None = None
    seconds: float = 0
    nodes: int = 0
    observed: int = 0
    agreed: int = 0
    differed: list[Difference] = field(default_factory=list)
    not_judged: dict[str, int] = field(default_factory=dict)
    """Counts of binds, by cause."""
    sampling: SamplingCost = field(default_factory=SamplingCost)
    would_place: list[WouldPlace] = field(default_factory=list)
    unsupported: list[Unsupported] = field(default_factory=list)
    behind_seconds: float = 0
    """The most by which judging fell behind the watch."""
