"""What the built-in plugins share, beyond the extension points. Any plugin may import it.

Unlike the names in `workers.plugins`, these may change from one release to the next.
"""

from workers.framework.api import (
    IMPOSSIBLE,
    PINNED_ELSEWHERE,
    SLIP,
    Advice,
    Floats,
    Input,
    Rule,
    distance_of,
)
from workers.framework.args import Percent
from workers.framework.calls import PluginError
from workers.framework.claim_writes import ClaimWrite, ClaimWriter
from workers.framework.cluster_rules import DeviceFilter, DomainCounts, by_table
from workers.framework.evictions import WholeGroup
from workers.framework.extension import Extension
from workers.framework.points import READY
from workers.state import overrun
from workers.state.cluster import STUCK_AFTER
from workers.state.containers import SetsByKey, add_count
from workers.state.matching import (
    HARD_EFFECTS,
    count_untolerated,
    match_any,
    match_labels,
    match_term,
    rows_matching,
    untolerated,
)
from workers.state.pod_index import PodSelection
from workers.state.table import ABSENT, Journal, extremes
from workers.state.term_index import Effect, PlacedTerms

__all__ = [
    "ABSENT",
    "HARD_EFFECTS",
    "IMPOSSIBLE",
    "PINNED_ELSEWHERE",
    "READY",
    "SLIP",
    "STUCK_AFTER",
    "Advice",
    "ClaimWrite",
    "ClaimWriter",
    "DeviceFilter",
    "DomainCounts",
    "Effect",
    "Extension",
    "Floats",
    "Input",
    "Journal",
    "Percent",
    "PlacedTerms",
    "PluginError",
    "PodSelection",
    "Rule",
    "SetsByKey",
    "WholeGroup",
    "add_count",
    "by_table",
    "count_untolerated",
    "distance_of",
    "extremes",
    "match_any",
    "match_labels",
    "match_term",
    "overrun",
    "rows_matching",
    "untolerated",
]
