"""Whether smaller pods can take, bit by bit, the room that a waiting unit needs."""

from collections.abc import Sequence

import numpy as np

from workers.model.quantity import is_extended
from workers.plugins import Cluster, Pod, Rows


def needs_only_its_turn(pods: Sequence[Pod], cluster: Cluster, rows: Rows | None = None) -> bool:
    """A lone pod for which most of these nodes lack one device, and nothing else.

    The next device to come free there serves it, so keeping room or moving pods gains it nothing.
    """
    requests = pods[0].spec.requests.resources
    devices = [name for name, _ in requests if is_extended(name)]
    if len(pods) > 1 or len(devices) != 1 or pods[0].spec.requests.get(devices[0]) != 1:
        return False
    table = cluster.table
    rows = np.arange(len(table.infos)) if rows is None else rows
    rows = rows[table.allocatable(devices[0]).take(rows) > 0]
    only_that = np.ones(len(rows), np.bool_)
    for name, amount in requests:
        fits = (table.allocatable(name) - table.requested(name)).take(rows) >= amount
        only_that &= ~fits if name == devices[0] else fits
    return bool(2 * np.count_nonzero(only_that) > len(rows))
