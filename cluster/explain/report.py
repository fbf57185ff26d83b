"""Puts an answer into words."""

import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from cluster.coordination.queues import DECISION_LIFE_SECONDS, DECISIONS_KEPT
from cluster.explain import holders, line, past, scattered, waiting
from cluster.explain.answer import Answer, Overview, Queue
from cluster.explain.groups import CauseGroup
from cluster.explain.obstacles import obstacles
from cluster.explain.ranking import ranking
from cluster.explain.section import Section, counted, duration
from cluster.explain.waiting import Waiting
from workers.engine import Explanation
from workers.model import Pod

WORKLOADS_SHOWN = 10
"""Of each cause."""
CAUSES_SHOWN = 25
_HELD_SHOWN = 3
_GATED = "No scheduler looks at it until its scheduling gates are removed"
_NO_LEADER = "There is no leader, so nothing is being scheduled. See berth status."


def answer(found: Answer) -> Iterator[Section]:
    """For `berth explain POD`."""
    yield Section(lines=[*_situation(found), *_scheduler(found), *found.notes])
    if found.explanation:
        yield from _judgement(found.explanation, found.waiting, found.message)
    yield from line.sections(found.place, found.held)
    yield from map(holders.section, found.scarce)
    if found.decision:
        yield ranking(found.decision)
    if found.past:
        yield from past.sections(found.past, with_ranking=not found.decision)
    elif found.trace_id:
        yield Section("Trace", [f"{found.trace_id}. With --jaeger-url, its story is told here."])


def overview(found: Overview) -> Iterator[Section]:
    """For `berth explain` of a workload, or of nothing in particular."""
    scope = f"The namespace {found.namespace}" if found.namespace else "The cluster"
    if found.workload:
        scope = f"{found.workload} in the namespace {found.namespace}"
    lines = [f"{scope} has {counted(found.pending, 'pending pod')}, and {found.bound:,} bound."]
    if found.pending and not found.examples:
        if found.redis_error:
            lines.append(api_alone(found.redis_error))
        elif found.leader is None:
            lines.append(_NO_LEADER)
    said_below = {note for example in found.examples for note in example.notes}
    yield Section(lines=[*lines, *(note for note in found.notes if note not in said_below)])
    yield from map(_cause, found.causes[:CAUSES_SHOWN])
    if rest := found.causes[CAUSES_SHOWN:]:
        pods = counted(sum(cause.count for cause in rest), "pod")
        yield Section(lines=[f"{pods} with {counted(len(rest), 'other cause')}: see --json."])
    for example in found.examples:
        yield from answer(replace(example, trace_id=None))
    if found.past:
        yield from past.sections(found.past)


def _cause(cause: CauseGroup) -> Section:
    lines = []
    for group in cause.workloads[:WORKLOADS_SHOWN]:
        age = duration(time.time() - group.since)
        if group.workload:
            name = f"{group.namespace}/{group.workload}"
            lines.append(f"{name}: {counted(group.count, 'pod')}, for up to {age}")
        elif group.count > 1:
            lines.append(f"{group.pod} and {group.count - 1:,} like it, for up to {age}")
        else:
            lines.append(f"{group.pod}, for {age}")
        if group.advice and not group.advice.lower().startswith(cause.cause.lower()):
            lines.append(f"    {group.advice}")
    if rest := cause.workloads[WORKLOADS_SHOWN:]:
        lines.append(f"and {counted(sum(group.count for group in rest), 'other pod')}")
    return Section(f"{counted(cause.count, 'pod')}: {cause.cause}", lines)


def advice(explanation: Explanation, wait: Waiting | None) -> str:
    """One line that stands for a whole explanation."""
    if wait and (explanation.feasible or not wait.node):
        return f"waits for: {wait.waiting_for}"
    if explanation.preemption and explanation.only_waits:
        return explanation.preemption.detail
    said = explanation.gate or explanation.smallest_change or explanation.message
    if explanation.fragmentation:
        return f"{scattered.headline(explanation.fragmentation)}: {said}"
    return said


def pending(
    pod: Pod, explanation: Explanation, wait: Waiting | None, held: Mapping[str, Waiting]
) -> list[Section]:
    """For the status page, which shows the leader and the queues by itself.

    `held` has, by key, the pods that hold room on this one's best node.
    """
    lines = [f"{_GATED}."] if pod.gated else []
    if (condition := pod.scheduled_condition) and not pod.gated:
        lines.append(f"Last attempt: {condition.message}")
    if pod.nominated_node and not (wait and wait.node):
        lines.append(_nominated(pod.nominated_node))
    if explanation.only_waits:
        held = {}
    if held and not wait and not explanation.feasible:
        lines += held_room(held)
    elif held and not wait:
        # A standby's engine lacks the leader's reservations, so it may see room where none is.
        caveat = "A standby does not count that room. berth explain does, and says what would help."
        return [Section(lines=lines), Section("Room is held", [*held_room(held), caveat])]
    return [Section(lines=lines), *_judgement(explanation, wait, " ".join(lines))]


def unless_waiting(explanation: Explanation, wait: Waiting | None) -> Explanation:
    """To have a node that fits is not the whole truth about a pod that waits for something else."""
    if wait and explanation.feasible:
        return replace(explanation, message=f"waits for: {wait.waiting_for}")
    return explanation


def held_room(held: Mapping[str, Waiting]) -> Sequence[str]:
    lines = [
        f"The leader holds room on {wait.node} for {key}, which waits for: {wait.waiting_for}."
        for key, wait in sorted(held.items())[:_HELD_SHOWN]
    ]
    if more := len(held) - len(lines):
        lines.append(f"It holds room for {counted(more, 'more pod')}.")
    return lines


def _judgement(explanation: Explanation, wait: Waiting | None, said: str) -> Iterator[Section]:
    if wait:
        yield waiting.section(wait, time.time())
    if not (wait and explanation.feasible):
        yield from obstacles(explanation, said)


def api_alone(redis_error: str, *, with_jaeger: bool = False) -> str:
    sources = "the API server and Jaeger" if with_jaeger else "the API server"
    return f"This answer comes from {sources} alone: {redis_error}."


def _nominated(node: str) -> str:
    return f"It is nominated to {node}, and that room is kept for it."


def _situation(found: Answer) -> Iterator[str]:
    pod = f"{found.namespace}/{found.name}"
    match found.state:
        case "bound":
            leaving = ", and is terminating" if found.terminating else ""
            yield f"{pod} is bound to {found.node}{leaving}."
            if found.terminating and found.disruption:
                yield f"It was evicted ({found.disruption.reason}): {found.disruption.message}"
        case "gated":
            yield f"{pod} is gated. {_GATED}: {', '.join(found.gates)}."
        case "terminating":
            yield f"{pod} is being deleted, so it will not be scheduled."
        case "finished":
            yield f"{pod} has finished without ever having a node."
        case "pending":
            yield f"{pod} is pending."
            if found.message:
                yield f"Last attempt ({found.reason}): {found.message}"
            if found.nominated_node and not (found.waiting and found.waiting.node):
                yield _nominated(found.nominated_node)


def _scheduler(found: Answer) -> Iterator[str]:
    if not found.is_ours:
        ours = " or ".join(found.profiles)
        theirs = found.scheduler_name
        yield f"It belongs to another scheduler: its schedulerName is {theirs}, not {ours}."
        if found.explanation:
            yield "What follows is how Berth would judge it."
    if found.redis_error:
        yield api_alone(found.redis_error, with_jaeger=bool(found.past and found.past.stories))
        if found.last_leader:
            yield f"{found.last_leader} holds the Lease. berth status tells whether it leads."
    elif found.is_ours and found.state == "bound" and not (found.decision or _is_traced(found)):
        yield (
            f"No ranking is on record. Redis keeps those of its last {DECISIONS_KEPT:,} decisions, "
            f"for {DECISION_LIFE_SECONDS // 60} minutes."
        )
    elif found.is_ours and found.state == "pending":
        if found.leader is None:
            yield _NO_LEADER
        if found.queue and not (found.waiting and found.waiting.holds_room):
            yield _queue(found.queue)
        elif found.explanation and found.explanation.gate:
            yield "It is in no queue while it is held back."
        elif found.leader and not found.queue:
            yield f"The leader, {found.leader}, has not queued it yet."


def _queue(queue: Queue) -> str:
    left = queue.backoff_seconds_left
    where = f"It is in the {queue.name} queue after {counted(queue.attempts, 'attempt')}"
    match queue.name:
        case "active":
            return f"{where}, behind {counted(queue.ahead or 0, 'pod')}."
        case "backoff":
            return f"{where}. Next retry: in {left:.0f} s at the latest."
        case "unschedulable":
            backoff = f" Its backoff has {left:.0f} s to run." if left >= 1 else ""
            return (
                f"{where}. Next retry: when the cluster changes in a way that could help.{backoff}"
            )
        case "inflight" if queue.stage == "paused":
            return "It holds no room, and waits for an answer from an extender."
        case "inflight":
            return "The leader is placing it now."


def _is_traced(found: Answer) -> bool:
    return bool(found.past and (story := found.past.current) and story.decision)
