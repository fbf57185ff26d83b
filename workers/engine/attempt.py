"""One pod's scheduling attempt. It decides, and leaves acting on the decision to the engine."""

from msgspec import structs

from workers.engine.classes import PodClass
from workers.engine.decisions import Placed, Unschedulable
from workers.engine.diagnosis import NO_NODES, Diagnosis
from workers.engine.judge import Judge, RuledOut
from workers.engine.preemption import Preemption
from workers.engine.queries import PluginError, Query
from workers.engine.round import Round
from workers.engine.view import View
from workers.model import Pod
from workers.plugins.volume_binding import Bindings

RANKED = 3


class Attempts:
    """Tries pods in turn against one round of results."""

    def __init__(self, round: Round, preemption: Preemption) -> None:
        self.round = round
        self.rejected_winners = 0
        self._world = round.world
        self._preemption = preemption
        self._views: dict[PodClass, View] = {}
        self._unaided: Attempts | None = None

    def view(self, cls: PodClass) -> View:
        view = self._views.get(cls)
        if view is None:
            view = self._views[cls] = View(cls, self.round)
        return view

    def forget(self, cls: PodClass, queries: list[Query]) -> None:
        """No later pod needs these. Their memory is then reused while the CPU still caches it."""
        self._views.pop(cls, None)
        self.round.forget(queries)
        if self._unaided:
            self._unaided.forget(cls, queries)

    def decide(self, pod: Pod, cls: PodClass) -> Placed | Unschedulable:
        """`Placed.volume_writes` lists all the volume choices, written already or not."""
        if cls.error:
            raise PluginError(cls.error)
        nominations = self._world.nominations
        if not self._world.table.count:
            return Unschedulable(pod, NO_NODES, frozenset(), nominated_node="")
        if pod.uid not in nominations.node_of:
            return self._decide(pod, cls, "")
        with nominations.lifted(pod) as node:
            return self._decide(pod, cls, node)

    def _decide(self, pod: Pod, cls: PodClass, nominated_node: str) -> Placed | Unschedulable:
        table = self._world.table
        try:
            judge = Judge(cls, self.round)
        except RuledOut as out:
            diagnosis = Diagnosis.of_all(self._world.layout.rows(), out.plugin, str(out))
            return self._unschedulable(pod, cls, nominated_node, None, diagnosis)

        row = table.row_of.get(nominated_node)
        if row is not None and self.round.live[row] and not judge.verdict(row):
            return _with_volumes(Placed(pod, nominated_node, (), 1), judge, row)

        view = self.view(cls)
        rows = view.feasible(judge)
        if len(rows):
            ranking = view.rate(rows).ranking(pod, RANKED)
            row = table.row_of[ranking[0].node]
            if judge.passes_locally(row):
                return _with_volumes(Placed(pod, ranking[0].node, ranking, len(rows)), judge, row)
            if not self.round.answers:
                raise PluginError(f"a filter plugin both passed and failed {ranking[0].node}")
            self.rejected_winners += 1
        if self.round.answers:
            # Replies crossed Redis. Neither a refused winner nor an eviction may rest on them.
            return self._without_answers()._decide(pod, cls, nominated_node)
        diagnosis = view.diagnose(judge, nominated_node)
        return self._unschedulable(pod, cls, nominated_node, judge, diagnosis)

    def _without_answers(self) -> "Attempts":
        if self._unaided is None:
            self._unaided = Attempts(self.round.without_answers(), self._preemption)
        return self._unaided

    def _unschedulable(
        self,
        pod: Pod,
        cls: PodClass,
        nominated_node: str,
        judge: Judge | None,
        diagnosis: Diagnosis,
    ) -> Unschedulable:
        if not cls.pipeline.profile.preemption:
            return Unschedulable(pod, diagnosis.message, diagnosis.plugins, nominated_node="")
        node, victims, why_not = self._preemption.attempt(pod, nominated_node, judge, diagnosis)
        rivals = self._world.nominations.on(node) if node else ()
        return Unschedulable(
            pod,
            f"{diagnosis.message} preemption: {why_not}" if why_not else diagnosis.message,
            diagnosis.plugins,
            node,
            victims,
            displaced=tuple(rival for rival in rivals if rival.priority < pod.priority),
            preemption_tried=True,
        )


def _with_volumes(placed: Placed, judge: Judge, row: int) -> Placed:
    if placed.pod.spec.volumes:
        for state in judge.states.values():
            if isinstance(state, Bindings) and (choices := state.choices(row)):
                return structs.replace(placed, waits_for_volumes=True, volume_writes=choices)
    return placed
