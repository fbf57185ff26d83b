"""Rounds of cluster changes and pending pods, scheduled one pod at a time beside the reference.

Each decision is checked as it is made. What happened is kept as a script, so that it can be
played again with other batch sizes and workers.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from tests.differential import berth_engine
from tests.differential.compare import describe
from tests.reference import scheduler, volumes
from tests.reference.generator.changes import change
from tests.reference.generator.world import PREEMPTED, World
from tests.reference.objects import Cluster, key, name, priority
from workers.engine import Engine, Placed, tie_rank
from workers.model import KINDS, parse
from workers.plugins.volumes.storage import BindVolume


@dataclass
class Round:
    calls: list  # (method of the engine, *arguments), made before the pods are scheduled
    decisions: list


def uid(obj):
    return obj["metadata"]["uid"]


def edited(obj, section, **fields):
    return obj | {section: obj.get(section, {}) | fields}


class Story:
    def __init__(self, seed, tie_break):
        self.world = World(seed)
        self.dice, self.cluster = self.world.dice, self.world.cluster
        config = berth_engine.new_engine(self.world.config).config
        self.config = replace(config, tie_break=tie_break, seed=seed)
        self.engine = Engine(self.config)
        self.rounds = []
        self.wake_ups = 0
        self._calls = []
        self._told = Cluster()  # the cluster as the engine has been told it
        self._reserved = {}  # UID -> the pod as the API server still has it, unbound
        self._parked = {}  # UID -> key
        self._evicted = set()
        self._last_node = ""

    def play_round(self, pod_count):
        self._conclude_binds()
        self._conclude_evictions()
        for _ in range(self.dice.pick(0, 1, 1, 3, 10)):
            change(self.world, spared=self._unbound())
        self._tell()
        retries = self._woken()
        fresh = self.world.pending_pods(pod_count)
        for pod in fresh:
            self.cluster.put(pod)
        self._tell()
        calls, self._calls = self._calls, []
        self.rounds.append(
            Round(calls, [self._schedule(k) for k in retries + list(map(key, fresh))])
        )

    def _unbound(self):
        return self._reserved.keys() | self._parked.keys()

    def _pod(self, pod_key):
        return self.cluster.objects["Pod"][pod_key]

    def _begin(self, pod):
        return scheduler.begin(self.cluster, self.world.config, pod)

    def _call(self, method, *arguments):
        self._calls.append((method, *arguments))
        return getattr(self.engine, method)(*arguments)

    def _tell(self):
        """Deliver what has changed as watch events, in any order."""
        now = Cluster(self._reserved.get(uid(o), o) for o in self.cluster if o["kind"] in KINDS)
        events = [o for o in now if self._told.objects[o["kind"]].get(key(o)) is not o]
        self.dice.shuffle(events)
        for obj in events:
            version = str(self.dice.serial())
            self._call(
                "apply", parse(obj["kind"], edited(obj, "metadata", resourceVersion=version))
            )
        for obj in self._told:
            if key(obj) not in now.objects[obj["kind"]]:
                self._call("delete", obj["kind"], key(obj))
        self._told = now

    def _conclude_binds(self):
        """Most binds land, some fail, and some stay open for another round."""
        for pod in list(self._reserved.values()):
            fate = self.dice.pick(*["lands"] * 6, "fails", "open")
            if fate == "lands" or "volumes" in pod["spec"] or key(pod) in self._evicted:
                del self._reserved[uid(pod)]
            elif fate == "fails":
                self._call("release", uid(pod))
                self.cluster.remove(self._reserved.pop(uid(pod)))

    def _conclude_evictions(self):
        for victim in map(self._pod, sorted(self._evicted)):
            if self.dice.chance(0.5):
                self.cluster.remove(victim)
            else:
                victim = edited(victim, "metadata", deletionTimestamp=self.dice.timestamp())
                self.cluster.put(edited(victim, "status", conditions=[PREEMPTED]))
        self._evicted.clear()

    def _woken(self):
        """The parked pods to try again. All that now fit must have been woken.

        But one may wait behind a pod of its class, and is then due in a later round.
        """
        woken = {pod.uid for pod in self._call("woken")}
        retries, class_of = [], self.engine.state.classifier().class_of
        fits = {
            parked: (pod.namespace, class_of(pod).filter_key(), set(feasible))
            for parked, pod_key in self._parked.items()
            if (feasible := scheduler.schedule(self._begin(self._pod(pod_key))).feasible)
            for pod in [self.engine.get("Pod", pod_key)]
        }
        ahead = [kind for parked, kind in fits.items() if parked in woken]
        for parked, kind in fits.items():
            assert kind in ahead, f"{self._parked[parked]} fits, and was not woken"
        self.wake_ups += len(ahead)
        for parked, pod_key in list(self._parked.items()):
            if parked in woken:
                del self._parked[parked]
                if self.dice.chance(0.7):
                    retries.append(pod_key)
                else:
                    self.cluster.remove(self._pod(pod_key))
        return retries

    def _schedule(self, pod_key):
        pod = self._pod(pod_key)
        expected = scheduler.schedule(self._begin(pod))
        decision, verdict = berth_engine.decide(self.engine, pod)
        assert berth_engine.agrees(verdict, expected), (
            f"{pod_key}\n{describe(berth=verdict, reference=expected)}"
        )
        if isinstance(decision, Placed):
            assert decision.node == self._break_tie(pod, expected.best_nodes())
            self._write_volumes(pod, decision)
            self._reserved[uid(pod)] = pod
            self.cluster.put(edited(pod, "spec", nodeName=decision.node))
        else:
            self._park(pod, decision, expected)
        return decision

    def _break_tie(self, pod, nodes):
        if self.config.tie_break == "random":
            return max(nodes, key=lambda node: tie_rank(self.config.seed, key(pod), node))
        self._last_node = min(nodes, key=lambda node: (node <= self._last_node, node))
        return self._last_node

    def _write_volumes(self, pod, decision):
        node = self.cluster.get("Node", decision.node)
        _, taken, provision = volumes.plan_claims(self._begin(pod), node)
        assert decision.waits == bool(taken or provision)
        expected = set()
        for volume_name, claim in taken.items():
            volume = self.cluster.get("PersistentVolume", volume_name)
            holder = {k: claim["metadata"][k] for k in ("namespace", "name", "uid")}
            if volume["spec"].get("claimRef") != holder:
                expected.add((name(claim), volume_name))
                self.cluster.put(edited(volume, "spec", claimRef=holder))
        for claim in provision:
            selected = {volumes.SELECTED_NODE: decision.node}
            if claim["metadata"].get("annotations") != selected:
                expected.add((name(claim), decision.node))
                self.cluster.put(edited(claim, "metadata", annotations=selected))
        assert expected == {
            (write.claim.name, write.volume.name if isinstance(write, BindVolume) else write.node)
            for write in decision.writes
        }

    def _park(self, pod, decision, verdict):
        displaced = [
            other
            for other in self.cluster.all("Pod")
            if verdict.victims
            and scheduler.nomination(other) == verdict.nominated
            and priority(other) < priority(pod)
        ]
        assert {other.key for other in decision.displaced} == set(map(key, displaced))
        for other in displaced:
            self.cluster.put(edited(other, "status", nominatedNodeName=""))
        if verdict.nominated != scheduler.nomination(pod):
            self.cluster.put(edited(pod, "status", nominatedNodeName=verdict.nominated))
        self._evicted |= verdict.victims
        self._parked[uid(pod)] = key(pod)
