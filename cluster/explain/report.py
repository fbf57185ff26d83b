"""Puts an answer into words."""

from collections.abc import Iterator
from datetime import UTC, datetime

from cluster.coordination.queues import DECISION_LIFE_SECONDS, DECISIONS_KEPT, RecordedDecision
from cluster.explain.answer import Answer, Queue
from cluster.explain.obstacles import obstacles
from cluster.explain.section import Section, counted
from workers.engine import Explanation
from workers.model import Pod

_GATED = "No scheduler looks at it until its scheduling gates are removed"


def answer(found: Answer) -> Iterator[Section]:
    """For `berth explain`."""
    yield Section(lines=[*_situation(found), *_scheduler(found), *found.notes])
    if found.explanation:
        yield from obstacles(found.explanation)
    if found.decision:
        yield _ranking(found.decision)
    if found.trace_id:
        yield Section("Trace", [found.trace_url or found.trace_id])


def pending(pod: Pod, explanation: Explanation) -> list[Section]:
    """For the status page, which shows the leader and the queues by itself."""
    lines = [f"{_GATED}."] if pod.gated else []
    if (condition := pod.scheduled_condition) and not pod.gated:
        lines.append(f"Last attempt: {condition.message}")
    if pod.nominated_node:
        lines.append(_nominated(pod.nominated_node))
    return [Section(lines=lines), *obstacles(explanation)]


def _nominated(node: str) -> str:
    return f"It has preempted pods on {node}, and that room is kept for it."


def _situation(found: Answer) -> Iterator[str]:
    pod = f"{found.namespace}/{found.name}"
    match found.state:
        case "bound":
            yield f"{pod} is bound to {found.node}."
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
            if found.nominated_node:
                yield _nominated(found.nominated_node)


def _scheduler(found: Answer) -> Iterator[str]:
    if not found.is_ours:
        ours = " or ".join(found.profiles)
        theirs = found.scheduler_name
        yield f"It belongs to another scheduler: its schedulerName is {theirs}, not {ours}."
        if found.explanation:
            yield "What follows is how Berth would judge it."
    if found.redis_error:
        yield f"This answer comes from the API server alone: {found.redis_error}."
        if found.last_leader:
            yield f"By the Lease, {found.last_leader} led last."
    elif found.is_ours and found.state == "bound" and not found.decision:
        yield (
            f"No ranking is on record. Berth keeps those of its last {DECISIONS_KEPT:,} decisions, "
            f"for {DECISION_LIFE_SECONDS // 60} minutes."
        )
    elif found.is_ours and found.state == "pending":
        if found.leader is None:
            yield "There is no leader, so nothing is being scheduled. See berth status."
        if found.queue:
            yield _queue(found.queue)
        elif found.leader:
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
        case "inflight":
            return "The leader is placing or binding it now, or waiting for its volumes."


def _ranking(decision: RecordedDecision) -> Section:
    when = datetime.fromtimestamp(decision.at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    lines = [
        f"Decided at {when}, on attempt {decision.attempts}, in epoch {decision.epoch}. "
        f"{counted(decision.feasible, 'node')} could take it."
    ]
    best = decision.ranking
    if not best:
        lines.append("It took the node that its preemption had cleared, so none was scored.")
    elif len(best) > 1 and best[0].total == best[1].total:
        lines.append("The best totals are equal, so the tie-break chose.")
    plugins = dict.fromkeys(plugin for ranked in best for plugin in ranked.scores)
    rows = [
        [plugin, *(str(ranked.scores.get(plugin, "")) for ranked in best)] for plugin in plugins
    ]
    if best:
        lines.append("A plugin with nothing to say about this pod is not listed, and counts as 0.")
        rows.append(["weighted total", *(f"{ranked.total:g}" for ranked in best)])
    return Section("Why that node", lines, ["score, 0 to 100", *(r.node for r in best)], rows)
