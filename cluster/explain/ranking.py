"""Why a pod got its node: the best nodes, with each plugin's score and weight."""

from cluster.coordination.queues import RecordedDecision
from cluster.explain.section import Section, counted
from cluster.traces.times import when

_UNSCORED = {
    "nominated": "It had been nominated to that node, as a pod is when it preempts",
    "gang": "The plan for its gang had put it on that node",
}
_HELD = "Room on that node was being held for it"


def why_unscored(decision: RecordedDecision) -> str:
    if decision.unscored == "lost":
        return "Its trace has no scores: an earlier release wrote it, or a collector cut it short."
    why = _UNSCORED.get(decision.unscored, _HELD)
    return f"{why}. It fitted there, so no node was scored."


def ranking(decision: RecordedDecision, title: str = "") -> Section:
    title = title or "Why that node"
    best, weights = decision.ranking, decision.weights
    decided = f"Decided at {when(decision.at)}, on attempt {decision.attempts}"
    decided += f", in epoch {decision.epoch}."
    if not best:
        return Section(title, [decided, why_unscored(decision)])
    lines = [f"{decided} {counted(decision.feasible, 'node')} could take it."]
    if len(best) > 1 and best[0].total == best[1].total:
        lines.append("The best totals are equal, so the tie-break chose.")
    plugins = dict.fromkeys(plugin for ranked in best for plugin in ranked.scores)
    rows = [
        [plugin, str(weights.get(plugin, "")), *(str(r.scores.get(plugin, 0)) for r in best)]
        for plugin in plugins
    ]
    if silent := [weight for plugin, weight in weights.items() if plugin not in plugins]:
        others = f"{counted(len(silent), 'plugin')} with nothing to say"
        rows.append([others, str(sum(silent)), *("0" for _ in best)])
    whole = str(sum(weights.values()) or "")
    rows.append(["weighted mean", whole, *(f"{ranked.total:g}" for ranked in best)])
    if not weights:
        lines.append("An earlier release decided this, and did not record the weights.")
    columns = ["score, 0 to 100", "weight", *(ranked.node for ranked in best)]
    return Section(title, lines, columns, rows)
