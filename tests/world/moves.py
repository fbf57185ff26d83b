"""Plans of moves: only whole ones, of pods that may move, each with room for its replacement."""

from collections import Counter
from dataclasses import dataclass
from math import inf

from tests.reference.objects import annotations, dig
from tests.world import objects, rules
from tests.world.fault import Fault
from tests.world.fit import Room
from tests.world.view import WORTH_WAITING, Pod

PATIENCE = 300


@dataclass
class Move:
    pod: Pod
    destination: str
    evicted_at: float = inf
    replacement: str = ""  # its UID

    def has_run_out(self, now):
        return now >= self.evicted_at + PATIENCE + self.pod.grace


class Moves:
    def __init__(self, api, after, min_run):
        self.api, self._after, self._min_run = api, after, min_run
        self.plan = {}  # the moves, by the pods' UIDs
        self.is_excused = False  # something has happened that may keep the plan from its end
        self.seniority = {}  # by a replacement's UID, when the pod before it was bound
        self._unit, self._evicted = set(), set()

    def begin(self, view, unit, placement, destinations):
        if self.plan:
            raise Fault("moves", "two plans are under way")
        if self.api.now < max(pod.created for pod in unit.pods[: unit.need]) + self._after:
            raise Fault("moves", f"{unit} has not waited long enough")
        for pod in destinations:
            if problem := self._why_it_stays(view, unit, pod):
                raise Fault("moves", f"{pod} {problem}")
        owners = {(pod.labels["job"], pod.owner["uid"]) for pod in destinations}
        for job, count in Counter(job for job, _ in sorted(owners)).items():
            budgets = (
                b for b in self.api.all("PodDisruptionBudget") if b["metadata"]["name"] == job
            )
            if any(count > dig(budget, "status.disruptionsAllowed", 0) for budget in budgets):
                raise Fault("moves", f"the budget of {job} does not allow {count}")
        after = {pod.replacement(): node for pod, node in destinations.items()} | placement
        if problem := Room(view, destinations).problem(after) or rules.obstacle(
            view, unit, placement, destinations, surely=False
        ):
            raise Fault("moves", f"the plan is not whole: {problem}")
        self.plan = {pod.uid: Move(pod, node) for pod, node in destinations.items()}
        self._unit, self.is_excused = {pod.uid for pod in placement}, False

    def spared(self, view):
        return [move.pod for move in self._open(view) if move.evicted_at == inf]

    def give_up(self, view, waits):
        """`waits` is false if the unit has lost its room to another."""
        if waits and (spared := self.spared(view)):
            raise Fault("moves", f"the plan was given up for no reason, before {spared} moved")
        self.is_excused = True

    def _why_it_stays(self, view, unit, pod):
        namespace = self.api.get("Namespace", pod.namespace)
        notes = (annotations(namespace) if namespace else {}) | annotations(pod.obj)
        job = self.api.get("Job", pod.owner.get("name"), pod.namespace)
        gang = view.gangs.get(pod.group)
        reasons = {
            "has not opted in": notes.get(objects.MOVABLE) != "true" or not pod.preemptable,
            "would not be replaced": not pod.owner,
            "would cost its Job a retry": pod.owner.get("kind") == "Job" and not job,
            "is leaving, or is slow to": pod.leaving or pod.grace > WORTH_WAITING,
            "has not run long enough": self.api.now < pod.since + self._min_run,
            "is in a gang": gang and max(gang.minimum, len(gang.bound)) > 1,
            "has a higher priority": view.priority(pod) > min(unit.priority, objects.CRITICAL - 1),
            "has a claim or a local volume": pod.claim or pod.disk,
            "is no smaller": not any(
                pod.asks.get(r, 0) < amount for each in unit.pods for r, amount in each.asks.items()
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def evicting(self, view, uid):
        if (move := self.plan.get(uid)) is None:
            raise Fault("moves", f"{uid} is in no plan")
        if uid in self._evicted:
            raise Fault("moves", f"{move.pod} is evicted twice")
        if not all(p.nominated for p in view.pending if p.uid in self._unit) or not (
            self._unit <= {pod.uid for pod in view.pending}
        ):
            raise Fault("moves", f"{move.pod} is evicted for a unit that no longer waits for it")
        ready = {pod.uid for pod in view.bound if pod.ready}
        for other in (each for each in self.plan.values() if each.pod.owner == move.pod.owner):
            if other.evicted_at < inf and other.replacement not in ready and not self.is_excused:
                raise Fault("moves", f"the replacement of {other.pod} is not Ready")
        room = Room(view, [pod for pod in view.bound if pod.uid in self.plan])
        if problem := room.problem({move.pod.replacement(): move.destination}):
            raise Fault("moves", f"no room for the replacement of {problem}")

    def evicted(self, uid):
        self._evicted.add(uid)
        self.plan[uid].evicted_at = self.api.now

    def pod_made(self, pod):
        for move in self.plan.values():
            if move.pod.owner == pod.owner and move.evicted_at < inf and not move.replacement:
                move.replacement = pod.uid
                self.seniority[pod.uid] = self.seniority.get(move.pod.uid, move.pod.since)
                return

    def pod_left(self, pod):
        if any(pod.owner == move.pod.owner for move in self.plan.values()):
            self.is_excused |= pod.uid not in self._evicted

    def _open(self, view):
        """The moves whose replacement is still owed its room."""
        bound = {pod.uid for pod in view.bound}
        self.is_excused |= any(move.has_run_out(self.api.now) for move in self.plan.values())
        return [m for m in self.plan.values() if m.replacement not in bound and not self.is_excused]

    def binding(self, view, unit, placement):
        self.is_excused |= unit.priority >= objects.CRITICAL
        nodes, held = {pod.uid: node for pod, node in placement.items()}, {}
        for move in self._open(view):
            if move.replacement not in nodes:
                held[move.pod.replacement()] = move.destination
            elif nodes[move.replacement] != move.destination:
                raise Fault("moves", f"the replacement of {move.pod} misses {move.destination}")
        room = Room(view, held=held)
        for node in set(nodes.values()) & set(held.values()):
            if room.short(placement, node):
                raise Fault("moves", f"{unit} takes a replacement's room on {node}")
        self.is_excused |= bool(self._unit & nodes.keys())

    def at_rest(self, view):
        there = {pod.uid for pod in view.bound}
        for move in self._open(view):
            if move.replacement and move.pod.uid not in there:
                raise Fault("moves", f"the replacement of {move.pod} waits")
