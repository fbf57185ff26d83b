"""What Berth writes to a Queue's status."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workers.model import format_quantity
from workers.model.gangs import PodGroup
from workers.model.membership import VOLCANO
from workers.model.queues import Queue
from workers.plugins import Cluster, Patch, Write
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.amounts import Amounts
from workers.plugins.fair_share.queue import QueueAccount

_PHASES = ("pending", "inqueue", "running", "completed", "unknown")
_NO_GROUPS: Counter[str] = Counter()


def writes(queues: Sequence[QueueAccount], cluster: Cluster) -> Iterator[Write]:
    """Volcano's controller may write there too, so only a new figure of Berth's is."""
    groups = _groups_by_queue(cluster) if queues else {}
    for queue in queues:
        record: Queue = cluster.objects[Queue.kind][queue.name]
        allocated, counts = _allocated(queue), groups.get(queue.name, _NO_GROUPS)
        figure = (record.uid, frozenset(allocated.items()), frozenset(counts.items()))
        if figure == queue.shown:
            continue
        if not (patch := _changes(record.status, allocated, counts)):
            queue.shown = figure
        else:  # whoever closes a queue meanwhile must not find it opened
            queue.shown = None
            yield Patch(record, {"status": patch}, "status", same_version="state" in patch)


def _allocated(queue: QueueAccount) -> Amounts:
    allocated = Amounts(queue.in_use)
    for other in queue.tree.nominating if queue.parent else (queue,):
        if queue in other.path:
            allocated.add(other.nominated.items(), -1)
    return allocated


def _changes(status: Mapping[str, Any], allocated: Amounts, counts: Counter[str]) -> dict[str, Any]:
    patch: dict[str, Any] = {} if status.get("state") else {"state": "Open"}
    patch |= {phase: counts[phase] for phase in _PHASES if counts[phase] != status.get(phase, 0)}
    figures = {name: format_quantity(name, amount) for name, amount in allocated.items()}
    shown = status.get("allocated")
    if figures != (shown or {}):
        patch["allocated"] = dict.fromkeys(shown if isinstance(shown, dict) else ()) | figures
    return patch


def _groups_by_queue(cluster: Cluster) -> dict[str, Counter[str]]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    group: PodGroup
    for key, group in cluster.objects[VOLCANO].items():
        gang = cluster.index(Gangs).find((VOLCANO, key))
        phase = group.phase.lower() or ("running" if gang and gang.members.bound else "pending")
        counts[group.spec.queue or "default"][phase if phase in _PHASES else "unknown"] += 1
    return counts
