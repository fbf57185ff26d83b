"""One pod's scheduling attempt. It decides, and leaves acting on the decision to its caller."""

from typing import NamedTuple

import numpy as np

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.consultation import Consultation
from workers.engine.contenders import ContenderRating
from workers.engine.decisions import Placed, RankedNode
from workers.engine.diagnosis import Diagnosis
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.scoring import Scoring
from workers.engine.shortlist import RANKED, can_be_shortlisted
from workers.engine.stopwatch import UNSCHEDULABLE
from workers.framework.calls import PluginError
from workers.framework.messages import NO_NODES
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.table import Mask, Rows


class TryOptions(NamedTuple):
    """How a pod is to be tried."""

    within: Mask | None = None
    nominated: str = ""
    """A node to take if it passes, with no others scored."""
    nowhere_else: bool = False
    tentative: bool = False
    """For a member of a group: it holds room even if extenders have yet to be asked."""
    consultation: Consultation | None = None
    holds_nothing: bool = False
    """If it fits, the caller will not go on with it."""


def _narrow(pod: Pod, rows: Rows, options: TryOptions) -> Rows:
    """Of the rows that the plugins allow, those that extenders do."""
    return options.consultation.narrow(pod, rows) if options.consultation and len(rows) else rows


class Attempts:
    """Tries pods in turn against one batch's results."""

    def __init__(self, batch: BatchState) -> None:
        self.batch = batch
        self.rejected_winners: list[str] = []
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

    def decide(self, pod: Pod, cls: PodClass, options: TryOptions) -> Placed | FailedAttempt:
        """The pod's own hold must be lifted."""
        if cls.error:
            raise PluginError(cls.error, overran=cls.overran)
        self._engine.limit.check()
        if not self._engine.table.count:
            return FailedAttempt(self._engine, pod, cls, Diagnosis(0, [], NO_NODES))
        table, consultation = self._engine.table, options.consultation
        stopwatch, nominated_node = self._engine.stopwatch, options.nominated
        try:
            runner = FilterRunner(cls, self.batch)
        except PodRejected as rejected:
            stopwatch.lap("PreFilter", UNSCHEDULABLE)
            return FailedAttempt.rejected(self._engine, pod, cls, rejected.rejection)
        stopwatch.lap("PreFilter")

        row = table.row_of.get(nominated_node)
        if (
            row is not None
            and self.batch.live[row]
            and not runner.verdict(row)
            and len(_narrow(pod, np.array([row]), options))
        ):
            stopwatch.lap("Filter")
            return Placed(pod, nominated_node, (), feasible=1)
        if options.nowhere_else:
            return FailedAttempt(self._engine, pod, cls, Diagnosis(table.count, []), runner)
        if (
            options.within is None
            and not consultation
            and (short := self._from_shortlist(pod, runner))
        ):
            return short
        return self._among_all(pod, runner, options)

    def _from_shortlist(self, pod: Pod, runner: FilterRunner) -> Placed | None:
        """From the workers' best nodes. None leaves it, and any refusal, to a look at all."""
        cls, engine = runner.cls, self._engine
        shortlist = self.batch.take_shortlist(pod)
        if not (shortlist and shortlist.is_for(cls) and can_be_shortlisted(cls, engine.cluster)):
            return None
        holds = engine.holds
        held = holds.rows_ahead_of(cls.priority).nonzero()[0] if holds.node_of else None
        if not (contenders := shortlist.contenders(engine.cluster, self.batch.live, held)):
            return None
        rating = ContenderRating(shortlist, runner, self.batch)
        rows = rating.feasible(contenders.rows)
        if rows is not contenders.rows and len(wrong := np.setdiff1d(contenders.listed, rows)):
            self.rejected_winners.append(engine.table.infos[wrong[0]].node.name)
            return None
        engine.stopwatch.lap("Filter")
        if not len(rows):
            return None
        ranking = rating.rate(rows).ranking(pod, RANKED)
        engine.stopwatch.lap("Score")
        if not runner.passes_locally(engine.table.row_of[ranking[0].node]):
            return None
        return Placed(pod, ranking[0].node, ranking, len(rows) + contenders.feasible_elsewhere)

    def _among_all(
        self, pod: Pod, runner: FilterRunner, options: TryOptions
    ) -> Placed | FailedAttempt:
        cls, consultation = runner.cls, options.consultation
        table, stopwatch = self._engine.table, self._engine.stopwatch
        feasibility = self.feasibility(cls)
        rows = feasibility.rows(runner)
        if options.within is not None:
            rows = rows[options.within.take(rows)]
        stopwatch.lap("Filter")
        for query, state in runner.states.items():
            query.step.call(state.confirm, rows)
        feasible, rows = rows, _narrow(pod, rows, options)
        if len(rows):
            ranking = self._rank(pod, cls, rows, consultation)
            stopwatch.lap("Score")
            winner = ranking[0].node
            if runner.passes_locally(table.row_of[winner]):
                return Placed(pod, winner, ranking, len(rows))
            if not self.batch.rests_on_replies:
                raise PluginError(f"a filter plugin both passed and failed {winner}")
            self.rejected_winners.append(winner)
        if self.batch.rests_on_replies:
            # Replies crossed Redis. Neither a refused winner nor an eviction may rest on them.
            return self.without_replies().decide(pod, cls, options)
        diagnosis = feasibility.diagnose(runner, options.nominated)
        if consultation and len(feasible):
            rejections = diagnosis.rejections + consultation.rejections(feasible)
            diagnosis = Diagnosis(table.count, rejections)
        failed = FailedAttempt(self._engine, pod, cls, diagnosis, runner)
        return failed.tried_with(options.within, consultation)

    def _rank(
        self, pod: Pod, cls: PodClass, rows: Rows, consultation: Consultation | None
    ) -> tuple[RankedNode, ...]:
        if (scoring := self._scoring.get(cls)) is None:
            scoring = self._scoring[cls] = Scoring(cls, self.batch)
        rating = scoring.rate(rows)
        for extender, scores in consultation.scores(rows) if consultation else ():
            rating.add(extender.url_prefix, scores, extender.weight)
        return rating.ranking(pod, RANKED)

    def without_replies(self) -> "Attempts":
        if self._unaided is None:
            self._unaided = Attempts(self.batch.without_replies())
        return self._unaided
