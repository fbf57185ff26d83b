"""What must always hold, checked at each write of the scheduler and whenever it comes to rest.

1. Every sum equals a recount, and the queue's stages add up to the unbound pods.
2. A small unit starts if and only if an exhaustive search can place it.
3. No victim is needless, or protected.
4. Evictions stop, and a unit that evicted starts unless it loses its nodes.
5. No hold outlives its unit.
"""

from collections import Counter
from dataclasses import dataclass

from tests.reference import resources
from tests.reference.objects import dig, name, namespace
from tests.world import rules, victims
from tests.world.fit import Room, unusable
from tests.world.objects import CRITICAL
from tests.world.view import View, total

SMALL_UNIT, SMALL_CLUSTER = 5, 6
NOT_LENT_FOR = 10  # seconds after nodes arrive
KEEPS_ROOM_AFTER = 300
_EVICTIONS_AT_MOST = 6  # plans that hit one job while nothing else happens


class Fault(AssertionError):
    def __init__(self, kind, what):
        super().__init__(f"{kind}: {what}")
        self.kind = kind


@dataclass
class Plan:
    """A unit has evicted, and nothing has happened since that would excuse it from starting."""

    nodes: dict  # by member's UID
    pods: list
    priority: int
    guaranteed: bool
    victims_nodes: set
    reclaims: bool


class Judge:
    def __init__(self, api):
        self.api = api
        self.must_evict = True  # false under a configuration that turns preemption off
        self._known, self._holds, self._born = {}, {}, {}
        self._refused_at, self._bound_at = {}, {}  # versions, by the pod's key
        self._plans = []
        self._hits = Counter()
        self._nodes_came_at = 0
        self._last_judged = None
        api.watchers.append(self._changed)

    def disturbed(self):
        self._hits.clear()

    def new_leader(self):
        self._nodes_came_at = self.api.now  # it cannot tell how long they have been there

    def holds_are(self, holds):
        """Before a cycle. Both these holds and those made during it may stand in the way."""
        self._holds, self._holds_now = holds(), holds

    def _view(self):
        nominated = {
            pod["metadata"]["uid"]: node
            for pod in self.api.all("Pod")
            if (node := dig(pod, "status.nominatedNodeName"))
        }
        return View(self.api, self._holds | self._holds_now() | nominated, self._known)

    def _changed(self, old, new):
        obj = new or old
        if obj["kind"] == "Node" and new and not dig(new, "spec.taints"):
            self._nodes_came_at = self.api.now
        elif obj["kind"] == "Node":
            self._excuse(lambda plan: name(obj) in {*plan.nodes.values(), *plan.victims_nodes})
        elif obj["kind"] == "ElasticQuota":
            self._excuse(lambda plan: True)
        elif obj["kind"] == "Pod" and not old:
            self._born[obj["metadata"]["uid"]] = self.api.now
        elif obj["kind"] == "Pod" and (not new or dig(new, "metadata.deletionTimestamp")):
            self._excuse(lambda plan: plan.pods[0].labels["job"] == dig(obj, "metadata.labels.job"))

    def _excuse(self, test):
        self._plans = [plan for plan in self._plans if not test(plan)]

    # At each write

    def binding(self, nodes):
        view = self._view()
        placement = {view.pods[key]: node for key, node in nodes.items()}
        unit = self._unit_of(view, placement)
        if problem := rules.obstacle(view, unit, placement, (), surely=False):
            raise Fault("does not fit", problem)
        self._check_holds_are_kept(view, unit, placement, ())
        if unit.is_minimum and self._is_small(view, unit):
            chosen = _priorities(placement)[: unit.need]
            for better in rules.free_placements(view, unit):
                if _priorities(better) > chosen and not self._may_wait(view, unit, better):
                    raise Fault("wrong members", f"{better} have higher priorities")
        self._excuse(lambda plan: any(pod.uid in plan.nodes for pod in unit.pods))
        self._takes_room(view, unit, placement)
        self._bound_at |= dict.fromkeys(nodes, self.api.version)

    def refusing(self, key):
        self._refused_at[key] = self.api.version

    def evicting(self, nodes, victim_keys):
        view = self._view()
        placement = {view.pods[key]: node for key, node in nodes.items()}
        named = [view.pods[key] for key in victim_keys]
        unit = self._unit_of(view, placement)
        mine = [plan for plan in self._plans if any(pod.uid in plan.nodes for pod in unit.pods)]
        if running := [pod for pod in named if not pod.leaving]:
            if mine:
                raise Fault("evicts twice", f"{unit} had made its room already")
            if found := victims.fault(view, unit, placement, named, self._is_small(view, unit)):
                raise Fault(*found)
        self._check_holds_are_kept(view, unit, placement, named)
        for job in {pod.labels["job"] for pod in running}:
            self._hits[job] += 1
            if self._hits[job] > _EVICTIONS_AT_MOST:
                raise Fault("eviction loop", f"{job} is evicted again and again")
        self._excuse(lambda plan: plan in mine)
        self._takes_room(view, unit, placement)
        if running or mine:
            guaranteed = rules.standing(view, unit, placement, surely=True) == rules.GUARANTEED
            by_uid = {pod.uid: node for pod, node in placement.items()}
            hosts = {pod.node for pod in named}
            others = view.quotas.keys() - {unit.namespace}
            reclaims = guaranteed and any(pod.namespace in others for pod in named)
            plan = Plan(by_uid, list(placement), unit.priority, guaranteed, hosts, reclaims)
            self._plans.append(plan)

    def _unit_of(self, view, placement):
        units = {view.units.get(pod) for pod in placement}
        if None in units or len(units) != 1:
            raise Fault("no unit", f"{list(placement)} are not the pods of one unit")
        [unit] = units
        if unit.gang and unit.gang.need(unit.gang.bound + list(placement)):
            raise Fault("partial gang", f"{list(placement)} are too few")
        return unit

    def _may_take(self, view, unit, placement, plan):
        guaranteed = rules.standing(view, unit, placement, surely=False) == rules.GUARANTEED
        if plan.reclaims and not (guaranteed and unit.namespace == plan.pods[0].namespace):
            return unit.priority >= CRITICAL  # or a borrower's replacement could retake it
        if plan.guaranteed:
            return unit.priority > plan.priority
        in_a_quota = plan.pods[0].namespace in view.quotas
        return unit.priority > plan.priority or (guaranteed and in_a_quota)

    def _check_holds_are_kept(self, view, unit, placement, gone):
        held = {
            pod: plan.nodes[pod.uid]
            for plan in self._plans
            if not self._may_take(view, unit, placement, plan)
            for pod in view.pending
            if pod.uid in plan.nodes and pod not in unit.pods
        }
        room = Room(view, view.leaving | set(gone), held)
        for node in set(placement.values()) & set(held.values()):
            if room.short(placement, node):
                raise Fault("room taken", f"{unit} takes what {list(held)} made on {node}")

    def _takes_room(self, view, unit, placement):
        def loses(plan):
            if any(pod.claim or pod.disk for pod in placement):  # a hold keeps neither
                return any(pod.claim or pod.disk for pod in plan.pods) or outranks(plan)
            return outranks(plan)

        def outranks(plan):
            meets = set(plan.nodes.values()) & set(placement.values())
            share_a_pool = {unit.namespace, plan.pods[0].namespace} <= view.quotas.keys()
            return (meets or share_a_pool) and self._may_take(view, unit, placement, plan)

        self._excuse(loses)

    # At rest

    def at_rest(self, leader):
        self._holds = holds = leader.holds()
        state = self.api.version, holds, leader, self._nodes_are_new()
        if state == self._last_judged:
            return
        self._last_judged, view = state, View(self.api, holds, self._known)
        _recount(view, leader)
        self._check_holds(view, holds)
        for unit in dict.fromkeys(view.units.values()):
            if self._is_small(view, unit):
                self._check_it_cannot_start(view, unit, leader)
        for plan in self._plans:
            if not all(pod.nominated for pod in view.pending if pod.uid in plan.nodes):
                raise Fault("evicted for nothing", f"{plan.pods} gave up the room that they made")

    def _nodes_are_new(self):
        return self.api.now <= self._nodes_came_at + NOT_LENT_FOR

    def _may_wait(self, view, unit, pods):
        borrows = rules.standing(view, unit, pods, surely=True) == rules.BORROWER
        return borrows and self._nodes_are_new()

    def _is_small(self, view, unit):
        return len(unit.pods) <= SMALL_UNIT and len(view.nodes) <= SMALL_CLUSTER

    def _check_it_cannot_start(self, view, unit, leader):
        for placement in rules.free_placements(view, unit):
            if not self._may_wait(view, unit, placement):
                raise Fault("could start", f"{placement}. {leader.why_not(unit.pods[0].uid)}")
        if self.must_evict and not any(pod.nominated for pod in unit.pods):
            tried = self._refused_at.get(unit.pods[0].key, 0)
            since = (pod for pod in view.bound if self._bound_at.get(pod.key, -1) >= tried)
            unit.bound_since_its_attempt = frozenset(since)
            for placement, evicted in rules.plans(view, unit):
                if not self._may_wait(view, unit, placement):
                    why_not = leader.why_not(unit.pods[0].uid)
                    raise Fault("could evict", f"{evicted} for {placement}. {why_not}")

    def _check_holds(self, view, holds):
        if strays := holds.keys() - {pod.uid for pod in view.units}:
            raise Fault("stale hold", f"{sorted(strays)} hold room, and are in no waiting unit")
        for pod in view.pending:
            if pod.nominated and pod.nominated != view.holds.get(pod):
                raise Fault("stale hold", f"{pod} is nominated to {pod.nominated}, and holds none")
        keeping = []
        for unit in dict.fromkeys(view.units[pod] for pod in view.holds):
            held = {pod: view.holds[pod] for pod in unit.pods if pod in view.holds}
            if unit.gang and unit.gang.need(unit.gang.bound + list(held)):
                raise Fault("stale hold", f"{held} are too few for their gang")
            if lost := [node for pod, node in held.items() if unusable(view, pod, node)]:
                raise Fault("stale hold", f"{unit} holds {lost}, which it cannot use")
            if not any(pod.nominated for pod in held):
                keeping.append(unit)
                self._check_kept_room(view, unit, held)
            elif not any(
                pod.node in held.values() or {pod.namespace, unit.namespace} <= view.quotas.keys()
                for pod in view.leaving
            ):
                raise Fault("stale hold", f"{held} are nominated, and wait for nobody")
        if len(keeping) > 1:
            raise Fault("kept room", f"{keeping} all keep room at once")

    def _check_kept_room(self, view, unit, held):
        waited = self.api.now - min(self._born[pod.uid] for pod in unit.pods)
        has_quota = any(
            namespace(q) == unit.pods[0].namespace for q in self.api.all("ElasticQuota")
        )
        if not (unit.is_minimum or has_quota) or waited < KEEPS_ROOM_AFTER - 1:
            raise Fault("kept room", f"{unit} keeps room, and is no gang that has waited long")
        may_leave = {
            pod
            for pod in view.bound
            if pod.owner.get("kind") in (None, "Job") and view.priority(pod) <= unit.priority
        }
        if problem := Room(view, view.leaving | may_leave).crowded(held):
            raise Fault("kept room", f"{held} count on pods that will stay: {problem}")


def _priorities(pods):
    return sorted((pod.priority for pod in pods), reverse=True)


def _recount(view, leader):
    def compare(what, berth, naive):
        if berth != naive:
            raise Fault("recount", f"{what}: Berth has {berth}, and a recount gives {naive}")

    on = {pod.node: [p for p in view.bound if p.node == pod.node] for pod in view.bound}
    sums = {node: (len(pods), dict(total(pods))) for node, pods in on.items()}
    compare("nodes' sums", leader.node_sums(), sums)
    names = {pod.uid: pod.name for pod in view.pending}
    units = {tuple(sorted(p.name for p in u.pods)): u.priority for u in view.units.values()}
    queued = {tuple(sorted(names.get(u, u) for u in uids)): p for uids, p in leader.units().items()}
    compare("units and their priorities", queued, units)
    stages = Counter("Unschedulable" if pod in view.units else "Gated" for pod in view.pending)
    compare("stages", leader.stages(), dict(stages))
    least, most = rules.Quotas(view).used, rules.Quotas(view, held=view.holds).used
    for team, reported in leader.quota_usage().items():
        for resource, amount in resources.whole_units(resources.amounts(reported)).items():
            if not least[team][resource] <= amount <= most[team][resource]:
                compare(f"{resource} used by {team}", amount, least[team][resource])
