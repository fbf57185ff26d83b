"""A cluster in virtual time, with Berth as its scheduler and a judge of all that Berth does."""

import heapq
import logging
from contextlib import contextmanager
from itertools import count
from logging.handlers import BufferingHandler

from tests.reference.objects import annotations, dig, key, labels, name, terminating
from tests.world import objects
from tests.world.api import Api
from tests.world.controllers import Controllers
from tests.world.driver import Leader, configured
from tests.world.fault import Fault
from tests.world.judge import Judge

_CYCLES_AT_MOST = 2000  # in one instant. A search that pauses at every step takes hundreds.
_PREEMPTED = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
_MOVED = _PREEMPTED | {"reason": "EvictionByEvictionAPI"}


class World:
    """Whatever is done to it takes effect at the next `run`, which raises `Fault`."""

    def __init__(self, *things, min_run=600, moves_after=300, **leader_options):
        """`min_run` is how long a pod is safe from being reclaimed or moved."""
        leader_options.setdefault("config", configured(min_run, moves_after))
        self.api = Api()
        self.story = []
        self.evicted = []  # the victims' names
        self.moved = []
        self.refusals = {}  # by pod name, the latest reason and message
        self.dead = False
        self._events, self._order = [], count()
        self._leader_options = leader_options
        self._lease = []  # plans: the members' nodes by UID, and the victims
        self._moves = None  # the plan of moves in the Lease
        self._deletions_left = objects.NEVER
        self.controllers = Controllers(self.api, self.later)
        self.judge = Judge(self.api, min_run, moves_after)
        self.leader = Leader(self.api, self, **leader_options)
        self.api.watchers.append(lambda *event: self.leader.inbox.append(event))
        self.add(*objects.classes(), *things)

    # What happens to it

    def add(self, *things):
        """API objects, which replace those of the same name, and jobs."""
        self.judge.disturbed()
        for thing in things:
            if isinstance(thing, objects.Job):
                self._tell(f"submit {thing}")
                self.controllers.submit(thing)
                continue
            if summary := _summary(thing):
                self._tell(f"{thing['kind']} {key(thing)}: {summary}")
            if old := self.api.objects[thing["kind"]].get(key(thing)):
                self.api.patch(old, {"spec": None, "metadata": {"annotations": None}})
                self.api.patch(old, thing)
            else:
                self.api.create(thing)
        return self

    def remove_queue(self, queue):
        with self._step(f"Queue {queue} is removed"):
            self.api.delete(self.api.get("Queue", queue))

    def annotate(self, pod, notes):
        with self._step(f"{pod} is annotated {notes}"):
            self.api.patch(self.pod(pod), {"metadata": {"annotations": notes}})

    def cancel(self, job):
        with self._step(f"cancel {job}"):
            self.controllers.cancel(job)

    def finish(self, *pods):
        with self._step(f"{', '.join(pods)} succeed"):
            for pod in pods:
                self.controllers.succeed(self.pod(pod))

    def delete_pod(self, pod, replace=True):
        with self._step(f"delete {pod}{'' if replace else ' for good'}"):
            self.controllers.delete(self.pod(pod), replace)

    def kill_node(self, node):
        with self._step(f"{node} dies"):
            self.controllers.kill_node(self.api.get("Node", node))

    def remove_node(self, node):
        with self._step(f"{node} is removed"):
            self.controllers.remove_node(self.api.get("Node", node))

    def fail_over(self, after_deletions=None):
        """Now, or once the leader has deleted so many more victims and is about to delete one."""
        if after_deletions is not None:
            self._deletions_left = after_deletions
            return
        self._tell("a new leader takes over")
        self.dead, self._deletions_left = False, objects.NEVER
        self.judge.new_leader()
        plans = [(nodes, list(filter(None, map(self.api.latest, v)))) for nodes, v in self._lease]
        self._lease = [(nodes, victims) for nodes, victims in plans if victims]
        for _, victims in self._lease:
            self._evict(victims)
        resumed = [(nodes, [_uid(v) for v in victims]) for nodes, victims in self._lease]
        turns = self.leader.turns()
        self.leader = Leader(self.api, self, resumed, self._moves, turns, **self._leader_options)

    @contextmanager
    def _step(self, what):
        self._tell(what)
        self.judge.disturbed()
        yield

    # Time

    def later(self, delay, action):
        heapq.heappush(self._events, (self.api.now + delay, next(self._order), action))

    def run(self, seconds=60):
        end = self.api.now + seconds
        errors = BufferingHandler(capacity=10**6)
        errors.setLevel(logging.ERROR)
        logging.getLogger("berth").addHandler(errors)
        try:
            self._settle()
            while self.api.now < end:
                next_event = self._events[0][0] if self._events else end
                self.api.now = min(end, next_event, self.leader.next_timer())
                self._settle()
        except Exception as fault:
            fault.add_note("\n".join(self.story))
            raise
        finally:
            logging.getLogger("berth").removeHandler(errors)
            if (
                errors.buffer
            ):  # Berth survives a plugin's bug, which is the cause of whatever follows
                raise Fault("error in the log", errors.format(errors.buffer[0]))
        return self

    def _settle(self):
        for _ in range(_CYCLES_AT_MOST):
            while self._events and self._events[0][0] <= self.api.now:
                heapq.heappop(self._events)[-1]()
            self.judge.holds_are(self.leader.holds)
            if not self.leader.cycle():
                self.judge.at_rest(self.leader)
                return
            if self.dead:
                self.fail_over()
        raise Fault("busy", "the scheduler never comes to rest")

    # The leader's writes. Each is judged before it lands.

    def begin_batch(self):
        self.judge.deciding(self.leader)

    def bind(self, nodes, writes):
        self._tell(f"  bind {_pairs(nodes)}")
        self.judge.binding(nodes)
        for write in writes:
            self.write(*write)
        self._close_plans(nodes)
        for pod, node in nodes.items():
            job = self.controllers.jobs[labels(self.api.objects["Pod"][pod])["job"]]
            status = self.controllers.running(job) | {"nominatedNodeName": None}
            self.write("Pod", pod, {"spec": {"nodeName": node}, "status": status})

    def refuse(self, pod, reason, message):
        if pod not in self.api.objects["Pod"]:
            return
        pod_name, kept = pod.partition("/")[2], message.partition("Room is kept")[2]
        if kept != self.refusals.get(pod_name, ("", ""))[1].partition("Room is kept")[2]:
            self._tell(f"  {pod_name}: room is {f'kept{kept}' if kept else 'no longer kept.'}")
        self.judge.refusing(pod, message)
        self.refusals[pod_name] = reason, message

    def nominate(self, nodes, victims=(), displaced=()):
        pods = self.api.objects["Pod"]
        changes = dict.fromkeys(sorted(displaced), "") | nodes
        changes = {
            pod: node
            for pod, node in changes.items()
            if pod in pods and node != dig(pods[pod], "status.nominatedNodeName", "")
        }
        nominees = {pod: node for pod, node in nodes.items() if node}
        victims = [pods[victim] for victim in sorted(victims) if victim in pods]
        if victims:
            named = (name(v) + " (leaving)" * terminating(v) for v in victims)
            self._tell(f"  evict {', '.join(named)} for {_pairs(nominees)}")
        if news := {pod: n or "none" for pod, n in changes.items() if not (victims and n)}:
            self._tell(f"  nominate {_pairs(news)}")
        if victims:
            self.judge.evicting(nominees, [key(victim) for victim in victims])
        self._close_plans(changes)
        for pod, node in changes.items():
            self.write("Pod", pod, {"status": {"nominatedNodeName": node or None}})
        if victims:
            self._lease.append(({_uid(pods[pod]): n for pod, n in nominees.items()}, victims))
            self._evict(victims)

    def record_moves(self, record):
        """A plan that is given up first shrinks to the moves that were made. None ends it."""
        before, self._moves = self._moves, record
        if before and record and before.since == record.since:
            self._tell("  the plan of moves is given up")
            self.judge.moves_are_given_up()
        elif record:
            pods = {_uid(pod): key(pod) for pod in self.api.all("Pod")}
            destinations = {pods[move.uid]: move.destination for move in record.moves}
            self._tell(f"  plan to move {_pairs(destinations)}")
            self.judge.planning_moves(pods[record.preemptor], destinations)
        else:
            self._tell("  the plan of moves is over")
            self.judge.moves_are_over()

    def move(self, pod_key):
        """Through the Eviction API. False if that refuses."""
        pod = self.api.objects["Pod"][pod_key]
        if self._dies_before(pod):
            return True
        allowed = self.controllers.spend_budget(pod)
        self._tell(f"  move {name(pod)}{'' if allowed else ', which its budget refuses'}")
        self.judge.moving(pod_key, allowed)
        if allowed:
            self.moved.append(name(pod))
            self.controllers.delete(self.api.patch(pod, {"status": {"conditions": [_MOVED]}}))
        return allowed

    def write(self, kind, obj_key, patch):
        if obj := self.api.objects[kind].get(obj_key):
            self.api.patch(obj, patch)

    def _evict(self, victims):
        for victim in (each for each in victims if not terminating(each)):
            if self._dies_before(victim):
                return
            self.evicted.append(name(victim))
            self.controllers.delete(
                self.api.patch(victim, {"status": {"conditions": [_PREEMPTED]}})
            )

    def _dies_before(self, victim):
        if self._deletions_left <= 0:
            self._tell(f"  the leader dies before it deletes {name(victim)}")
            self.dead = True
        self._deletions_left -= 1
        return self.dead

    def _close_plans(self, pods):
        uids = {_uid(self.api.objects["Pod"][pod]) for pod in pods}
        self._lease = [plan for plan in self._lease if uids.isdisjoint(plan[0])]

    def _tell(self, what):
        self.story.append(f"{self.api.now:6g} s  {what}")

    # What a test may ask

    def pod(self, pod_name):
        [pod] = [pod for pod in self.api.all("Pod") if name(pod) == pod_name]
        return pod

    def running(self, job, role=None):
        """The nodes of the job's pods that are bound and not leaving."""
        pods = [p for p in self.controllers.pods(job) if role in (None, labels(p)["role"])]
        return sorted(filter(None, (dig(p, "spec.nodeName") for p in pods if not terminating(p))))


def _uid(obj):
    return obj["metadata"]["uid"]


def _pairs(nodes):
    return ", ".join(f"{pod.partition('/')[2]} -> {node}" for pod, node in nodes.items())


def _summary(thing):
    match thing["kind"]:
        case "Node":
            room, where = thing["status"]["allocatable"], list(labels(thing).values())[1:]
            return f"{room.get(objects.GPU, 0)} gpu, {room['cpu']} cpu, {' '.join(where)}"
        case "ElasticQuota":
            return str(thing["spec"]).replace(objects.GPU, "gpu").replace("'", "")
        case "Queue" | "Namespace":
            said = thing.get("spec", {}) | annotations(thing)
            closed = (
                {"state": state} if (state := dig(thing, "status.state", "Open")) != "Open" else {}
            )
            return str(said | closed).replace(objects.GPU, "gpu").replace("'", "")
        case "ResourceSlice":
            return f"{len(thing['spec']['devices'])} cards"
        case "PersistentVolume":
            return "free"
    return ""
