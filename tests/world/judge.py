"""What must always hold, checked at each write of the scheduler and whenever it comes to rest.

1. Every sum equals a recount, and the queue's stages add up to the unbound pods.
2. A small unit starts if and only if an exhaustive search can place it.
3. No victim is needless, or protected.
4. Evictions stop, and a unit that evicted starts unless it loses its nodes.
5. No hold outlives its unit, or counts on a pod that is stuck.
6. Queues' shares equal a recount (`shares`), and no limit is passed (`sharing`).
7. Kept room goes only to pods that end in time, and "starts by" comes true (`promises`).
8. A pod moves only in a whole plan, and its replacement has room (`moves`).
"""

from bisect import bisect, insort
from collections import Counter
from dataclasses import dataclass

from tests.reference import resources
from tests.reference.objects import annotations, dig, name
from tests.world import rules, victims
from tests.world.fault import Fault
from tests.world.fit import Room, unusable
from tests.world.moves import Moves
from tests.world.objects import CARDS, CRITICAL
from tests.world.promises import Promises
from tests.world.shares import LINGERS, Shares
from tests.world.view import STUCK_AFTER, Pod, View, total

SMALL_UNIT, SMALL_CLUSTER = 5, 6
NOT_LENT_FOR = 10  # seconds after nodes arrive
KEEPS_ROOM_AFTER = 300
_EVICTIONS_AT_MOST = 6  # plans that hit one job while nothing else happens


@dataclass
class Plan:
    """A unit has evicted, and nothing has happened since that would excuse it from starting."""

    nodes: dict  # by member's UID
    pods: list
    priority: int
    guaranteed: bool
    victims_nodes: set
    reclaims: bool = False
    moves: bool = False


class Judge:
    def __init__(self, api, min_run, moves_after):
        self.api, self._min_run = api, min_run
        self._shares, self._promises = Shares(api), Promises(api)
        self._moves = Moves(api, moves_after, min_run)
        self._moments = []  # at which time alone may change a verdict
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
        self._shares.new_leader()
        self._moves.seniority.clear()

    def holds_are(self, holds):
        """Before a cycle. Both these holds and those made during it may stand in the way."""
        self._holds, self._holds_now = holds(), holds

    def _view(self, latest=False):
        """With `latest`, the holds that have ended in this cycle are left out."""
        nominated = {
            pod["metadata"]["uid"]: node
            for pod in self.api.all("Pod")
            if (node := dig(pod, "status.nominatedNodeName"))
        }
        view = self._view_with(({} if latest else self._holds) | self._holds_now() | nominated)
        self._excuse_the_stuck(view)
        return view

    def _excuse_the_stuck(self, view):
        stuck = {pod.node for pod in view.leaving if view.is_stuck(pod)}
        self._excuse(lambda plan: plan.victims_nodes & stuck)

    def _view_with(self, holds):
        view, plan = View(self.api, holds, self._known), self._moves.plan
        view.shares, view.supply, view.min_run = self._shares.of, self._shares.supply, self._min_run
        view.starts_by, view.let_in = self._promises.told, self._promises.let_in
        view.seniority = self._moves.seniority
        coming = {move.pod.replacement(): holds[uid] for uid, move in plan.items() if uid in holds}
        owners = [move.pod.owner for move in plan.values()]
        view.holds |= coming
        view.replacements = {pod for pod in view.holds if pod.owner in owners} - {
            pod for pod in view.holds if pod.nominated and pod not in coming
        }
        return view

    def _changed(self, old, new):
        obj = new or old
        if obj["kind"] == "Node" and new and not dig(new, "spec.taints"):
            self._nodes_came_at = self.api.now
        elif obj["kind"] == "Node":
            self._excuse(lambda plan: name(obj) in {*plan.nodes.values(), *plan.victims_nodes})
            self._promises.excuse(lambda _, nodes: name(obj) in nodes)
            self._moves.is_excused = True
            self._supply_falls(self._view_with({}))
        elif obj["kind"] in ("ElasticQuota", "Queue", "Namespace"):
            self._excuse_all()
        elif obj["kind"] == "Pod":
            self._pod_changed(old and Pod(old), new and Pod(new))

    def _pod_changed(self, old, new):
        now = self.api.now
        if new and new.node and not (old and old.node):
            insort(self._moments, now + self._min_run)
        if not old:
            self._born[new.uid] = now
            self._moves.pod_made(new)
        elif not new or (new.leaving and not old.leaving):
            insort(self._moments, new.stops_by + STUCK_AFTER + 1 if new else now + LINGERS)
            self._excuse(lambda plan: plan.pods[0].labels["job"] == old.labels["job"])
            mates = {
                dig(p, "metadata.uid")
                for p in self.api.all("Pod")
                if dig(p, "metadata.labels.job") == old.labels["job"]
            }
            self._promises.excuse(lambda uid, _: uid in mates)
            self._moves.pod_left(old)
            self._moves.is_excused |= not any(plan.moves for plan in self._plans)
            if not new and self._shares.was_named(old.uid):
                self._shares.gone(old, self._view_with({}).queue(old))
        elif annotations(old.obj) != annotations(new.obj):
            self._excuse_all()

    def _excuse_all(self):
        self._excuse(lambda plan: True)
        self._promises.excuse()
        self._moves.is_excused = True

    def _supply_falls(self, view):
        """What is left may all be guaranteed to others."""
        if view.tree.guaranteed:
            self._excuse_all()

    def _excuse(self, test):
        self._plans = [plan for plan in self._plans if not test(plan)]

    # At each write

    def deciding(self, leader):
        """The shares stand for the whole batch."""
        if self.api.objects["Queue"]:
            self._shares.check(self._view, leader.shares(with_root=True), self._moves.plan)

    def binding(self, nodes):
        view = self._view()
        placement = {view.pods[key]: node for key, node in nodes.items()}
        unit = self._unit_of(view, placement)
        if problem := rules.obstacle(view, unit, placement, (), surely=False):
            raise Fault("does not fit", problem)
        self._check_holds_are_kept(view, unit, placement, ())
        self._moves.binding(view, unit, placement)
        self._promises.binding(
            self._view(latest=True),
            unit,
            placement,
            lambda pod: _may_pass(view, unit, placement, pod),
        )
        if unit.is_minimum and self._is_small(view, unit):
            chosen = _priorities(placement)[: unit.need]
            for better in rules.free_placements(view, unit):
                if _priorities(better) > chosen and not self._may_wait(view, unit, better):
                    raise Fault("wrong members", f"{better} have higher priorities")
        self._excuse(lambda plan: any(pod.uid in plan.nodes for pod in unit.pods))
        self._takes_room(view, unit, placement)
        self._bound_at |= dict.fromkeys(nodes, self.api.version)

    def refusing(self, key, message):
        self._refused_at[key] = self.api.version
        uid = self.api.objects["Pod"][key]["metadata"]["uid"]
        self._promises.refusing(uid, message, lambda: self._view(latest=True))
        if uid in self._promises.told:
            insort(self._moments, self._promises.told[uid] + 1)

    def planning_moves(self, preemptor, destinations):
        view = self._view()
        unit = view.units[view.pods[preemptor]]
        placement = {pod: pod.nominated for pod in unit.pods if pod.nominated}
        moved = {view.pods[key]: node for key, node in destinations.items()}
        if any(pod.uid in plan.nodes for plan in self._plans for pod in placement):
            raise Fault("evicts twice", f"{unit} had made its room already")
        self._moves.begin(view, self._unit_of(view, placement), placement, moved)
        self._check_holds_are_kept(view, unit, placement, moved)
        self._shares.named(moved, evicted=False)
        self._count_hits(moved)
        self._takes_room(view, unit, placement)
        self._plans.append(_plan(view, unit, placement, moved, moves=True))

    def moving(self, key, allowed):
        view = self._view()
        self._moves.evicting(view, view.pods[key].uid)
        if allowed:
            self._moves.evicted(view.pods[key].uid)
        else:
            self._moves.is_excused = True

    def moves_are_given_up(self):
        self._moves.give_up(self._view(), waits=any(plan.moves for plan in self._plans))
        self._excuse(lambda plan: plan.moves)

    def moves_are_over(self):
        if self._moves.is_excused or self._moves.spared(self._view()):
            self.moves_are_given_up()
        self._moves.plan = {}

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
        # A lone pod that no quota or queue concerns waits as it would under kube-scheduler.
        late = [pod for pod in named if pod.leaving and not view.is_worth_waiting_for(pod)]
        if late and (unit.gang or view.account(unit.pods[0])):
            raise Fault("stale hold", f"{unit} counts on {late}, which may never stop")
        self._check_holds_are_kept(view, unit, placement, named)
        self._count_hits(running)
        self._shares.named(named, evicted=False)
        self._shares.named(running, evicted=True)
        self._excuse(lambda plan: plan in mine)
        self._takes_room(view, unit, placement)
        if running or mine:
            self._plans.append(_plan(view, unit, placement, named))

    def _count_hits(self, victims):
        for job in {pod.labels["job"] for pod in victims}:
            self._hits[job] += 1
            if self._hits[job] > _EVICTIONS_AT_MOST:
                raise Fault("eviction loop", f"{job} is evicted again and again")

    def _unit_of(self, view, placement):
        units = {view.units.get(pod) for pod in placement}
        if None in units or len(units) != 1:
            raise Fault("no unit", f"{list(placement)} are not the pods of one unit")
        [unit] = units
        if unit.gang and unit.gang.need(unit.gang.bound + list(placement)):
            raise Fault("partial gang", f"{list(placement)} are too few")
        return unit

    def _may_take(self, view, unit, placement, plan):
        standing = rules.standing(view, unit, placement, surely=False)
        account = view.account(plan.pods[0])
        if standing == rules.GUARANTEED and account and not plan.guaranteed:
            return True
        within = standing in (rules.GUARANTEED, rules.ENTITLED)
        if plan.reclaims and not (within and view.account(unit.pods[0]) == account):
            return unit.priority >= CRITICAL  # or a borrower's replacement could retake it
        return unit.priority > plan.priority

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
            # A hold keeps no disk, and devices only between accounts.
            kept = view.account(unit.pods[0]) and view.account(plan.pods[0])
            if any(pod.disk or (pod.claim and not kept) for pod in placement):
                return any(pod.claim or pod.disk for pod in plan.pods) or outranks(plan)
            return outranks(plan)

        def outranks(plan):
            meets = set(plan.nodes.values()) & set(placement.values())
            share_a_pool = view.share_a_limit(unit.pods[0], plan.pods[0])
            return (meets or share_a_pool) and self._may_take(view, unit, placement, plan)

        self._excuse(loses)
        for holder, node in view.kept.items():
            meets = node in placement.values() or view.share_a_limit(unit.pods[0], holder)
            in_time = view.ends_in_time(placement, holder) and unit.priority <= view.priority(
                holder
            )
            if meets and not in_time and _may_pass(view, unit, placement, holder):
                self._promises.excuse()
        if not view.queue(unit.pods[0]):
            self._supply_falls(view)

    # At rest

    def at_rest(self, leader):
        self._holds = holds = leader.holds()
        passed = self._nodes_are_new(), bisect(self._moments, self.api.now)
        state = self.api.version, holds, leader, passed
        if state == self._last_judged:
            return
        self.deciding(leader)
        self._last_judged, view = state, self._view_with(holds)
        _recount(view, leader)
        self._check_holds(view, holds)
        self._promises.at_rest(view)
        self._moves.at_rest(view)
        if self._moves.is_excused:
            self._excuse(lambda plan: plan.moves)
        self._excuse_the_stuck(view)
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
        # A replacement waits for the pod before it, as a preemptor does for its victims.
        before = [pod for pod in view.leaving if pod.owner == unit.pods[0].owner]
        awaits = unit.pods[0] in view.replacements and not all(map(view.is_stuck, before))
        if self.must_evict and not (awaits or any(pod.nominated for pod in unit.pods)):
            tried = self._refused_at.get(unit.pods[0].key, 0)
            since = (pod for pod in view.bound if self._bound_at.get(pod.key, -1) >= tried)
            unit.bound_since_its_attempt = frozenset(since)
            for placement, evicted in rules.plans(view, unit):
                if not self._may_wait(view, unit, placement):
                    why_not = leader.why_not(unit.pods[0].uid)
                    raise Fault("could evict", f"{evicted} for {placement}. {why_not}")

    def _check_holds(self, view, holds):
        if strays := holds.keys() - {pod.uid for pod in view.units} - self._moves.plan.keys():
            raise Fault("stale hold", f"{sorted(strays)} hold room, and are in no waiting unit")
        for pod in view.pending:
            if pod.nominated and pod.nominated != view.holds.get(pod):
                raise Fault("stale hold", f"{pod} is nominated to {pod.nominated}, and holds none")
        keeping = []
        for unit in dict.fromkeys(
            view.units[pod] for pod in view.holds if pod not in view.replacements
        ):
            held = {pod: view.holds[pod] for pod in unit.pods if pod in view.holds}
            if unit.gang and unit.gang.need(unit.gang.bound + list(held)):
                raise Fault("stale hold", f"{held} are too few for their gang")
            if lost := [node for pod, node in held.items() if unusable(view, pod, node)]:
                raise Fault("stale hold", f"{unit} holds {lost}, which it cannot use")
            if not any(pod.nominated for pod in held):
                keeping.append(unit)
                self._check_kept_room(view, unit, held)
            elif view.deserted and view.account(unit.pods[0]):
                continue  # it waits for devices to be deallocated
            elif not any(
                pod.node in held.values() or view.counts_against(pod, unit.pods[0])
                for pod in view.bound
                if pod.leaving or pod.uid in self._moves.plan
            ):
                raise Fault("stale hold", f"{held} are nominated, and wait for nobody")
        # Only a higher priority gets a turn beside that of a unit which was promised a start.
        if len(keeping) > len({view.priority(unit.pods[0]) for unit in keeping}):
            raise Fault("kept room", f"{keeping} all keep room at once")

    def _check_kept_room(self, view, unit, held):
        waited = self.api.now - min(self._born[pod.uid] for pod in unit.pods)
        if not (unit.is_minimum or view.account(unit.pods[0])) or waited < KEEPS_ROOM_AFTER - 1:
            raise Fault("kept room", f"{unit} keeps room, and is no gang that has waited long")
        may_leave = {
            pod
            for pod in view.bound
            if pod.limit < float("inf")
            or pod.uid in self._moves.plan
            or (pod.owner.get("kind") in (None, "Job") and view.priority(pod) <= unit.priority)
        }
        if problem := Room(view, view.leaving | may_leave).crowded(held):
            raise Fault("kept room", f"{held} count on pods that will stay: {problem}")


def _plan(view, unit, placement, victims, moves=False):
    standing = rules.standing(view, unit, placement, surely=True)
    own = view.account(unit.pods[0])
    others = {view.account(pod) for pod in victims} - {own, None}
    within = standing in (rules.GUARANTEED, rules.ENTITLED)
    return Plan(
        {pod.uid: node for pod, node in placement.items()},
        list(placement),
        unit.priority,
        standing == rules.GUARANTEED,
        {pod.node for pod in victims},
        reclaims=not moves and within and any(other[0] == own[0] for other in others),
        moves=moves,
    )


def _may_pass(view, unit, placement, holder):
    """Whether the unit may take the room that is kept for the holder."""
    standing = rules.standing(view, unit, placement, surely=False)
    theirs = view.account(holder)
    prolonged = holder.uid in view.starts_by and theirs not in (None, view.account(unit.pods[0]))
    return (
        unit.priority > view.priority(holder)
        or any(pod.nominated or pod in view.replacements for pod in placement)
        or standing == rules.GUARANTEED
        or (standing == rules.ENTITLED and prolonged)
    )


def _priorities(pods):
    return sorted((pod.priority for pod in pods), reverse=True)


def _recount(view, leader):
    def compare(what, berth, naive):
        if berth != naive:
            raise Fault("recount", f"{what}: Berth has {berth}, and a recount gives {naive}")

    on = {pod.node: [p for p in view.bound if p.node == pod.node] for pod in view.bound}
    sums = {node: (len(pods), dict(total(pods))) for node, pods in on.items()}
    for _, requested in sums.values():
        requested.pop(CARDS, None)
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
