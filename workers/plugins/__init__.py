"""Scheduling policies, one a module, and the API for writing more. See docs/plugins.md.

The names below are the only public Python API of Berth.
"""

from workers.framework.api import (
    MAX_SCORE,
    Filter,
    Objects,
    Obstacle,
    Plugin,
    Rejected,
    Score,
    scale_to_max,
)
from workers.framework.args import Args
from workers.model import Node, Pod
from workers.state.table import Domains, Ints, Mask, NodeInfo, NodeTable, Rows

__all__ = [
    "MAX_SCORE",
    "Args",
    "Domains",
    "Filter",
    "Ints",
    "Mask",
    "Node",
    "NodeInfo",
    "NodeTable",
    "Objects",
    "Obstacle",
    "Plugin",
    "Pod",
    "Rejected",
    "Rows",
    "Score",
    "scale_to_max",
]
