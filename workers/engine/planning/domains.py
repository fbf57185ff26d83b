"""The topology domains that a set of members could share, best first."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workers.engine.planning.room import Shape, copies, domains_of, rows_for
from workers.engine.trial import Trial
from workers.framework.groups import PodSet
from workers.model import Pod
from workers.state.table import Ints, Mask, NodeTable, Rows


class Domain(NamedTuple):
    """It is named by its labels' values, which outlast a pause."""

    level: int
    """Past a set's last level, its members take as few domains as will do."""
    values: Hashable = None
    room: int = 2**31
    """For at most this many of the members."""


def mask_of(domain: Domain, pod_set: PodSet, table: NodeTable) -> Mask:
    domains = domains_of(table, pod_set.levels[domain.level])
    code = domains.code_of.get(domain.values, 0)
    mask: Mask = domains.codes == (code or -1)  # 0 is for the nodes without the labels
    return mask


def domain_of(row: int, pod_set: PodSet, table: NodeTable, level: int = 0) -> Domain:
    labels = table.infos[row].node.labels
    return Domain(level, tuple(map(labels.get, pod_set.levels[level])))


def choices(
    trial: Trial, pod_set: PodSet, pods: Sequence[Pod], needed: int, below: int | None
) -> list[Domain]:
    """For the set's pods that are still to be placed, of which a plan needs `needed`.

    The domain that takes most goes first, then the tightest. If pods of a priority `below` may
    be evicted, the one that looks least harmful does. A sole choice may be too small, so that the
    attempt shows by how much.
    """
    state, table, pod = trial.state, trial.cluster.table, pods[0]
    classes = dict.fromkeys(trial.class_of[each.uid] for each in pods)
    least = Shape.least(list(dict.fromkeys(map(Shape.of, classes))))
    rows = rows_for(state, least)
    most = copies(state, least, rows, below)
    feasible = trial.feasible(pod)
    usable = feasible if below is None else np.union1d(feasible, trial.resolvable(pod))
    found: list[Domain] = []
    for level in range(1 if pod_set.required else len(pod_set.levels)):
        codes, size, code_of = domains_of(table, pod_set.levels[level])
        free = _room(trial, pod, least, feasible, codes, size)
        order = np.lexsort((free, -np.minimum(free, len(pods))))
        if below is not None:
            order = order.take(
                _likely_harm(trial, least, rows, most, codes, needed, order).argsort(kind="stable")
            )
        if (anchored := np.bincount(codes.take(list(pod_set.anchors)), minlength=1)[1:]).any():
            order = np.array([anchored.argmax() + 1])
        order = order[np.isin(order, codes.take(usable)) & (order > 0)]
        room, values = np.bincount(codes.take(rows), most, size), list(code_of)
        found += (Domain(level, values[code], int(room[code])) for code in order.tolist())
    if not pod_set.required:
        whole = [domain for domain in found if domain.room >= len(pods)]
        # The way out comes second, so that a bounded search always has a plan in hand.
        return [*whole[:1], Domain(len(pod_set.levels)), *whole[1:]]
    return [domain for domain in found if domain.room >= needed] or found[:1]


def _likely_harm(
    trial: Trial, shape: Shape, rows: Rows, most: Ints, codes: Ints, needed: int, order: Ints
) -> Ints:
    """A rank for each domain in `order`, by the priority and number of the pods in the way.

    Only so many domains get a whole plan, and this says which.
    """
    cluster = trial.cluster
    free = copies(trial.state, shape, rows, None)
    lacking = (needed - np.bincount(codes.take(rows), free, len(order))).tolist()
    priorities, pods = cluster.lowest_priorities().take(rows), cluster.table.pod_counts().take(rows)
    gains, harms = most - free, [(-(2**40), 0)] * len(order)
    for i in np.lexsort((pods / np.maximum(most, 1), priorities)).tolist():
        code = codes.item(rows.item(i))
        if lacking[code] > 0 and (gain := gains.item(i)) > 0:
            lacking[code] -= gain
            harms[code] = (priorities.item(i), harms[code][1] + pods.item(i))
    ranks = {harm: rank for rank, harm in enumerate(sorted(set(harms)))}
    return np.array([ranks[harms[code]] for code in order.tolist()])


def few_domains(
    trial: Trial, pod_set: PodSet, pod: Pod, left: int, used: Iterable[int]
) -> Mask | None:
    """For a set that no one domain takes: those of the `used` rows, or else the best other."""
    domains = domains_of(trial.cluster.table, pod_set.levels[0])
    shape = Shape.of(trial.class_of[pod.uid])
    room = _room(trial, pod, shape, trial.feasible(pod), domains.codes, domains.size)
    room[0] = 0
    open_ones = [code for code in set(domains.codes.take(list(used)).tolist()) if room[code]]
    best = open_ones or [np.lexsort((room, -np.minimum(room, left))).item(0)]
    return np.isin(domains.codes, best) if room[best[0]] else None


def _room(trial: Trial, pod: Pod, shape: Shape, rows: Rows, codes: Ints, size: int) -> Ints:
    """By domain, how many such pods these feasible rows could take at most."""
    counts = copies(trial.state, shape, rows, None)
    if runner := trial.runner(pod):
        for query, state in runner.states.items():
            if (most := query.step.call(state.copies, rows)) is not None:
                counts = np.minimum(counts, most)
    return np.bincount(codes.take(rows), np.maximum(counts, 1), size).astype(np.int64)
