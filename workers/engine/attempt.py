"""One pod's scheduling attempt. It decides, and leaves acting on the decision to its caller."""

from msgspec import structs

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.decisions import Placed, Unschedulable
from workers.engine.diagnosis import Diagnosis
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.post_filter import FailedAttempt, run_post_filters
from workers.engine.scoring import Scoring
from workers.framework.calls import PluginError
from workers.framework.messages import NO_NODES
from workers.framework.queries import Query
from workers.model import Pod

RANKED = 3


class Attempts:
    """Tries pods in turn against one batch's results."""

    def __init__(self, batch: BatchState) -> None:
        self.batch = batch
        self.rejected_winners = 0
        self._engine = batch.engine
        self._feasibility: dict[PodClass, Feasibility] = {}
        self._scoring: dict[PodClass, Scoring] = {}
        self._unaided: Attempts | None = None

    def feasibility(self, cls: PodClass) -> Feasibility:
        if (feasibility := self._feasibility.get(cls)) is None:
            feasibility = self._feasibility[cls] = Feasibility(cls, self.batch)
        return feasibility

    def forget(self, cls: PodClass, queries: list[Query]) -> None:
        """No later pod needs these. Their memory is then reused while the CPU still caches it."""
        self._feasibility.pop(cls, None)
        self._scoring.pop(cls, None)
        self.batch.forget(queries)
        if self._unaided:
            self._unaided.forget(cls, queries)

    def decide(
        self, pod: Pod, cls: PodClass, *, post_filter: bool = True
    ) -> Placed | Unschedulable:
        if cls.error:
            raise PluginError(cls.error, overran=cls.overran)
        nominations = self._engine.nominations
        if not self._engine.table.count:
            return Unschedulable(pod, NO_NODES, frozenset(), nominated_node="")
        if pod.uid not in nominations.node_of:
            return self._decide(pod, cls, "", post_filter)
        with nominations.lifted(pod) as node:
            return self._decide(pod, cls, node, post_filter)

    def _decide(
        self, pod: Pod, cls: PodClass, nominated_node: str, post_filter: bool
    ) -> Placed | Unschedulable:
        table = self._engine.table
        try:
            runner = FilterRunner(cls, self.batch)
        except PodRejected as rejected:
            diagnosis = Diagnosis.of_all(self._engine.layout.rows(), rejected.rejection)
            attempt = FailedAttempt(self._engine, pod, nominated_node, None, diagnosis)
            decision = run_post_filters(attempt, cls) if post_filter else attempt.refusal()
            return structs.replace(decision, rejection=rejected.rejection, cluster_wide=True)

        row = table.row_of.get(nominated_node)
        if row is not None and self.batch.live[row] and not runner.verdict(row):
            return Placed(pod, nominated_node, (), feasible=1)

        feasibility = self.feasibility(cls)
        rows = feasibility.rows(runner)
        if len(rows):
            if (scoring := self._scoring.get(cls)) is None:
                scoring = self._scoring[cls] = Scoring(cls, self.batch)
            ranking = scoring.rate(rows).ranking(pod, RANKED)
            winner = ranking[0].node
            if runner.passes_locally(table.row_of[winner]):
                return Placed(pod, winner, ranking, len(rows))
            if not self.batch.answers:
                raise PluginError(f"a filter plugin both passed and failed {winner}")
            self.rejected_winners += 1
        if self.batch.answers:
            # Replies crossed Redis. Neither a refused winner nor an eviction may rest on them.
            return self._without_answers()._decide(pod, cls, nominated_node, post_filter)
        diagnosis = feasibility.diagnose(runner, nominated_node)
        attempt = FailedAttempt(self._engine, pod, nominated_node, runner, diagnosis)
        return run_post_filters(attempt, cls) if post_filter else attempt.refusal()

    def _without_answers(self) -> "Attempts":
        if self._unaided is None:
            self._unaided = Attempts(self.batch.without_answers())
        return self._unaided
